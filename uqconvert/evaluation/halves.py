"""Divide `compare`'s validation data into the half that calibrates and the half that ranks, with no group in both."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from uqconvert.data.base import Data, IndexedData, held_out
from uqconvert.decisions.seen import SeenExamples
from uqconvert.errors import UQError
from uqconvert.messages import note
from uqconvert.model.groups import ROWS, Groups, groups_of
from uqconvert.model.overlap import positions_and_hashes, without_seen

# A bootstrap over fewer groups than half of this shows differences that are not there.
_FEWEST_GROUPS = 20


class Halves(NamedTuple):
    """`groups` are those within `selection`, if it has any."""

    calibration: Data
    selection: Data
    groups: Groups | None = None


def halves_of(val: Data, groups: Any, seen: Mapping[str, SeenExamples]) -> Halves:
    """`groups` is as for `calibrate`. The examples that were `seen` are left out."""
    found, unseen = groups_of(val, groups), without_seen(val, seen)
    if found is None:
        return Halves(*unseen.hold_out(0.5, seed=0))
    if unseen is not val:
        positions, hashes = positions_and_hashes(val)
        kept = np.isin(found.positions, positions[np.isin(hashes, positions_and_hashes(unseen)[1])])
        numbers, ids = np.unique(found.ids[kept], return_inverse=True)
        found = Groups(found.positions[kept], ids, found.names[numbers])
    kind = "distinct inputs" if groups is None else "groups"
    cause = f"The {len(found.ids)} validation examples are {len(found.names)} {kind}"
    if len(found.names) < 2 or len(found.names) < _FEWEST_GROUPS <= len(found.ids):
        raise UQError(
            f"{cause}, which is too few to rank models by.",
            f'Give at least {_FEWEST_GROUPS}. If each example is a separate case, pass groups="{ROWS}" (--groups {ROWS}).',
        )
    note(f"{cause}. Each of those stays in one half, and is one piece of evidence.")
    # A group follows one of its members, so that the classes are shared out as evenly as they can be.
    members = found.one_of_each()
    chosen = (
        val.take(members).held_out(0.5, 0) if isinstance(val, IndexedData) else held_out(len(members), 0.5, 0)
    )
    selects = np.isin(found.ids, found.at(members)[chosen.numpy()])
    calibration, selection = (val.only_at(found.positions[each].tolist()) for each in (~selects, selects))
    return Halves(calibration, selection, groups_of(selection, found.ids[selects]))
