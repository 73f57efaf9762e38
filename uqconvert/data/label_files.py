"""A table of image paths and labels. It needs no torch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from uqconvert.data.images import is_input_name
from uqconvert.data.listed_paths import listed_paths
from uqconvert.data.names import plain
from uqconvert.data.splits import only_split, splits_of
from uqconvert.data.tables import Table, with_header
from uqconvert.errors import UQError
from uqconvert.messages import listing, warn

LABEL_HEADERS = ("label", "labels", "class", "classes", "class name", "target", "category", "tags", "y")
_PATH_HEADERS = ("path", "file", "filename", "file name", "filepath", "image", "image path", "img")
_MISSING = ("n/a", "#n/a", "nan", "null", "na")
_SHARE = re.compile(r"0(\.\d*)?|1(\.0*)?|\d(\.\d*)?e-\d+")


@dataclass(frozen=True)
class LabelFile:
    path: Path
    table: Table
    image_column: str

    def splits(self) -> set[str | None]:
        return splits_of(self.table)

    def only(self, split: str) -> "LabelFile":
        """The rows of one split, if a column named `split` assigns them."""
        return replace(self, table=only_split(self.table, split)) if self.splits() else self

    def images(self) -> list[Path]:
        return listed_paths(self.table, self.image_column, self.path, ["images"], "images")

    def label_columns(self, target: Sequence[str], several: bool) -> tuple[str, ...]:
        """The columns that hold the labels: none in a bare list of images."""
        others = [name for name in self.table.columns if name != self.image_column and plain(name) != "split"]
        named = [name for name in others if plain(name) in LABEL_HEADERS]
        columns = tuple(target or named or others)
        if len(columns) > 1 and not several:
            raise UQError(
                f"The labels of {self.path} could be in any of {listing(columns)}.", "Name one with --target."
            )
        return () if several and are_empty(self.table, columns) else columns


def are_empty(table: Table, columns: Sequence[str]) -> bool:
    """An empty cell means no class, but a wholly empty column means that nobody has labelled the rows."""
    return not any(any(table.texts(name, allow_empty=True)) for name in columns)


def as_label_file(path: Path, grid: Table) -> LabelFile | None:
    """The file as a list of images, with or without a header; None if no column holds image paths."""
    is_image = np.frompyfunc(_is_image, 1, 1)(grid.cells.head(200).to_numpy(object)).astype(bool)
    first, column = int(is_image.any(axis=1).argmax()), int(is_image.sum(axis=0).argmax())
    if 2 * is_image[first:, column].sum() <= len(is_image) - first:
        return None
    if grid.headed:
        return LabelFile(path, grid, grid.columns[column])
    *above, row = grid.cells.head(first + 1).to_numpy().tolist()
    needed = min(2, sum(map(bool, row)))
    headers = [i for i, cells in enumerate(above) if cells[column] and sum(map(bool, cells)) >= needed]
    if not headers:
        rows = grid.rows(slice(first, None))
        return LabelFile(
            path,
            replace(rows, positions=rows.positions - rows.positions[0], headed=True),
            grid.columns[column],
        )
    known = [i for i in headers if {*_PATH_HEADERS, *LABEL_HEADERS} & set(map(plain, above[i]))]
    at = (known or headers)[-1]
    name = above[at][column]
    return LabelFile(path, with_header(grid.rows(slice(at, None)), [name]), name)


def _is_image(cell: object) -> bool:
    return isinstance(cell, str) and is_input_name(cell)


def class_labels(table: Table, column: str) -> list[str]:
    """One class name for each row. Spellings that differ only as retyping makes them are one class."""
    texts = table.texts(column)
    for row, text in zip(table.cells.index, texts, strict=True):
        if text.casefold() in _MISSING:
            raise UQError(
                f"{table.source}, row {row}, column {column!r}, holds {text!r}, which marks a missing label.",
                "Fill it, remove the row, or give the class another name.",
            )
    spelling = _one_spelling(texts)
    return [spelling[text] for text in texts]


def by_own_names(table: Table, column: str, names: Sequence[str] | None) -> Table:
    """Replace the indices of a ClassLabel column by the data's names for them, if the model's `names` have those."""
    own = table.classes_of(column)
    if not own or not names or are_placeholders(names) or are_placeholders(own):
        return table

    def named(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(named, value))
        return own[value] if isinstance(value, int) and 0 <= value < len(own) else value

    values = table.values(column)
    if (renamed := list(map(named, values))) == values:
        return table
    if not set(map(plain, own)) <= set(map(plain, names)):
        warn(
            f"The labels of {table.source} are taken as indices of the model's classes ({listing(names, 4)}). "
            f"The data's own names for them are {listing(own, 4)}."
        )
        return table
    cells = table.cells.copy()
    cells.isetitem(table.position(column), np.fromiter(renamed, object))
    return replace(table, cells=cells)


def are_placeholders(names: Sequence[str]) -> bool:
    """Whether class names only number the outputs, as transformers' default ones do."""
    return all(re.fullmatch(rf"(?i)(label_)?{at}", name) for at, name in enumerate(names))


def rows_of_flags(table: Table, column: str, width: int) -> np.ndarray | None:
    """[rows, width], if each cell lists a 0, a 1 or a share for every class, as [0, 1, 1] does."""
    rows = []
    for text in table.texts(column, allow_empty=True):
        flags = re.findall(r"[^\s;|,\[\]]+", text.lower().replace("true", "1").replace("false", "0"))
        if len(flags) != width or width < 2 or not all(map(_SHARE.fullmatch, flags)):
            return None
        rows.append(flags)
    return np.array(rows, np.float32)


def class_names_in(table: Table, column: str) -> set[str]:
    """The classes of a column, whose rows may include an unlabelled split."""
    return set(_one_spelling(table.texts(column, allow_empty=True)).values()) - {""}


def multiple_labels(table: Table, columns: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Class names, and which rows have them: from a 0/1 column for each class, or a column of lists."""
    if len(columns) > 1:
        flags = table.numbers(columns)
        for row, column in np.argwhere((flags != 0) & (flags != 1))[:1]:
            place = f"{table.source}, row {table.cells.index[row]}, column {columns[column]!r},"
            raise UQError(f"{place} is neither 0 nor 1.", "Name the label columns with --target.")
        return list(columns), flags
    texts = table.texts(columns[0], allow_empty=True)
    if not any(texts):
        raise UQError(
            f"Column {columns[0]!r} of {table.source} is empty, so these rows have no labels.",
            "Fill it. For rows that truly have no class, give a 0/1 column for each class.",
        )
    separator = "[;|,]" if any(re.search("[;|,]", text) for text in texts) else r"\s"
    rows = [[name for part in re.split(separator, text) if (name := part.strip(" []'\""))] for text in texts]
    spelling = _one_spelling([name for row in rows for name in row])
    index = {name: i for i, name in enumerate(sorted(set(spelling.values())))}
    flags = np.zeros((len(rows), len(index)), np.float32)
    for flag, row in zip(flags, rows, strict=True):
        flag[[index[spelling[name]] for name in row]] = 1
    return list(index), flags


def _one_spelling(texts: list[str]) -> dict[str, str]:
    """Map each text to its class's name. Single letters keep their case, as in a set of characters."""
    chosen: dict[str, str] = {}
    names = {text: re.sub(r"^([+-]?\d+)[.,]0+$", r"\1", text) for text in dict.fromkeys(texts)}
    return {text: chosen.setdefault(plain(name) if name[1:] else name, name) for text, name in names.items()}
