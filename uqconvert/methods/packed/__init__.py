"""Packed-Ensembles.

`planning` picks the layers, `flow` follows their channels and `selection` deals these out to the members.
`network` packs the `layers` and runs the graph from `rewrite`. `repair` begins the fine-tune.
"""

from uqconvert.methods.packed.method import Packed

__all__ = ["Packed"]
