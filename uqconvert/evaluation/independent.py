"""One input of each group, since the drift test and an audit need inputs that are independent."""

from typing import Any

import numpy as np

from uqconvert.data.base import Data
from uqconvert.errors import UQError
from uqconvert.evaluation.streams import Streamed, stream_inputs
from uqconvert.messages import note, warn
from uqconvert.model.groups import ROWS, Groups, columns_named, groups_of
from uqconvert.model.uncertain import UncertainModel

# Fewer are more likely to be one flat folder, or a folder for each day, than the parts that the calibration counted.
_FEWEST_ASSUMED = 20


def open_in_groups(model: UncertainModel, data: Any, groups: Any = None) -> Data:
    """As `stream_inputs`, with the column that `groups` or the calibration names."""
    return stream_inputs(model, data, columns_named(_stored(model) if groups is None else groups))


def one_of_each_group(model: UncertainModel, data: Data, groups: Any = None) -> Data:
    """A random input of each group, at its position in `data`. Without `groups`, they are as in the calibration."""
    found = _as_calibrated(model, data) if groups is None else _groups_in(data, groups)
    if found is None or len(found.names) == len(found.ids):
        return data
    note(f"The {len(found.ids):,} inputs are {len(found.names):,} groups, and one input of each is used.")
    return Streamed.of(model, data, found.one_of_each())


def _stored(model: UncertainModel) -> str | None:
    return model.calibration.groups if model.calibration else None


def _as_calibrated(model: UncertainModel, data: Data) -> Groups | None:
    if (stored := _stored(model)) is None:
        return None
    try:
        found = _groups_in(data, stored)
        if found is None or len(found.names) >= min(_FEWEST_ASSUMED, len(found.ids)):
            return found
        cause = f"By {stored!r}, these {len(found.ids):,} inputs would count as only {len(found.names)}."
    except UQError as error:
        cause = error.cause
    warn(
        f"The model was calibrated in groups. {cause} Each input is taken to be independent, which related ones are not. "
        f"Name the groups with groups= (--groups), or pass '{ROWS}' if there are none."
    )
    return None


def _groups_in(data: Data, given: Any) -> Groups | None:
    if not (isinstance(data, Streamed) and columns_named(given)):
        return groups_of(data, given)
    if (cells := data.cells(given)) is None:
        raise UQError(
            f"groups={given!r} names no column of this data.",
            "Name a column of a table that is saved in a file, or give one id for each input.",
        )
    names, numbers = np.unique(list(cells.values()), return_inverse=True)
    return Groups(np.array(list(cells)), numbers, names)
