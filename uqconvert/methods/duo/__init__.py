"""`duo`: the source and a second pretrained network."""

from uqconvert.methods.duo.method import Duo

__all__ = ["Duo"]
