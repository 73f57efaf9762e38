"""Which examples belong together, and so count as one piece of evidence."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from uqconvert.data.array_data import ArrayData
from uqconvert.data.base import Data, IndexedData
from uqconvert.data.boxes.data import BoxData
from uqconvert.data.image_data import ImageData
from uqconvert.errors import UQError
from uqconvert.messages import warn
from uqconvert.model.overlap import positions_and_hashes

ROWS, FOLDER = "rows", "folder"
# What a calibration records where it was given ids, which could name people.
IDS = "(ids)"


class Groups(NamedTuple):
    """The rising `positions` of some examples in their data, the number of each one's group, and the groups' `names`."""

    positions: np.ndarray
    ids: np.ndarray
    names: np.ndarray

    def one_of_each(self) -> list[int]:
        """The position of a random member of each group."""
        order = np.random.default_rng(0).permutation(len(self.ids))
        return np.sort(self.positions[order[np.unique(self.ids[order], return_index=True)[1]]]).tolist()

    def at(self, positions: Any) -> np.ndarray:
        return self.ids[np.searchsorted(self.positions, positions)]


def columns_named(*settings: Any) -> tuple[str, ...]:
    """The columns that values of `groups` or `by` may name."""
    return tuple(each for each in settings if isinstance(each, str) and each != ROWS)


def as_recorded(groups: Any) -> str | None:
    """What a calibration keeps of the argument `groups`."""
    return groups if isinstance(groups, str | None) else IDS


def without_groups_of(train: Data | None, val: Data, groups: Any) -> Data:
    """`val` without the groups that also occur in `train`, where `groups` names a column of both."""
    if train is None or not columns_named(groups):
        return val
    known, ids = set(train.column(groups) or ()), val.column(groups) or []
    if not (shared := known.intersection(ids)):
        return val
    cause = f"{len(shared)} of the {len(set(ids))} values of {groups!r} in the validation data are in the training data too"
    if not (kept := [position for position, each in enumerate(ids) if each not in shared]):
        raise UQError(
            f"{cause}, and a model looks better on groups that it has seen.",
            "Give each group to only one of the two. If each file numbers its own groups, make the numbers differ.",
        )
    warn(f"{cause}. A model looks better on those, so their {len(ids) - len(kept)} examples were left out.")
    return val.only_at(kept)


def groups_of(data: Data, given: Any, keyword: str = "groups") -> Groups | None:
    """`given` is as for `calibrate`'s `groups`, and `keyword` is its name in messages. None if no two examples share a group."""
    if isinstance(given, str) and given == ROWS and keyword == "groups":
        return None
    if given is None:
        positions, ids = positions_and_hashes(data)
        ids, positions = ids[positions.argsort()], np.sort(positions)
    else:
        is_indexed = isinstance(data, IndexedData)
        positions = np.arange(data.size or 0) if is_indexed else np.sort(positions_and_hashes(data)[0])
        ids = _checked(_named(data, given, keyword) if isinstance(given, str) else given, positions, keyword)
        ids = ids if isinstance(given, str) else ids[data.listed_at()]
    names, numbers = np.unique(ids, return_inverse=True)
    return None if len(names) == len(ids) and keyword == "groups" else Groups(positions, numbers, names)


def _named(data: Data, name: str, keyword: str) -> list[str]:
    if name == IDS:
        raise UQError("The calibration's ids are not stored.", "Give groups (--groups) again.")
    if (column := data.column(name)) is not None:
        return column
    if name == FOLDER and isinstance(data, ImageData | ArrayData | BoxData) and data.name_of(0):
        return [str(Path(data.name_of(position) or "").parent) for position in range(data.size)]
    raise UQError(
        f"{keyword}={name!r} names no column of this data{', and it has no folders' * (name == FOLDER)}.",
        "Name a column of the table, give one id for each example, or pass 'folder' for images.",
    )


def _checked(given: Any, positions: np.ndarray, keyword: str) -> np.ndarray:
    ids = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(ids, list | tuple | range) or len(ids) != len(positions):
        count = len(ids) if isinstance(ids, list | tuple | range) else f"a {type(given).__name__} in place of"
        raise UQError(
            f"{keyword} has {count} ids, and the data has {len(positions)} examples.",
            "Give one id for each example, in the data's order, or a column's name.",
        )
    texts = np.array([str(each) for each in ids])
    if len(missing := np.flatnonzero(np.isin(texts, ["", "nan", "None", "<NA>", "NaT"]))):
        raise UQError(f"Example {missing[0]} has no id in {keyword}.", "Give every example one.")
    return texts
