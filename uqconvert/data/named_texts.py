"""Find the texts of named columns in a file, a table or a list of rows. It needs no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

from uqconvert.data.names import plain
from uqconvert.data.tables import Table
from uqconvert.data.text_sources import Texts, find_texts
from uqconvert.data.text_tables import records_table, text_columns
from uqconvert.errors import UQError
from uqconvert.messages import listing, warn

REFERENCE_HEADERS = ("answers", "answer", "references", "reference", "targets", "target", "labels", "label")


class _Parts(Texts):
    """The parts of a prompt, of which some may be empty."""

    def __post_init__(self) -> None:
        Texts([("".join(item),) for item in self.items], self.source, self.rows)


def named_texts(
    data: Any,
    columns: Sequence[str],
    target: Sequence[str] = (),
    ignored: Sequence[str] = (),
    gaps: bool = False,
) -> tuple[Texts, Table | None]:
    """The texts in these `columns`, or with none in the one column that holds text, and their table if there is one.

    `data` is a file, a DataFrame, a dict of columns, one row, or a list of rows. A row is a dict, a tuple in the
    order of `columns` or, for one column, a string. With `gaps`, some of a row's texts may be empty.
    """
    if isinstance(data, Mapping) and any(isinstance(value, str) for value in data.values()):
        data = [data]
    if isinstance(data, list | tuple) and len(data) == 1 and isinstance(data[0], PathLike):
        data = data[0]
    if isinstance(data, list | tuple) and data and all(isinstance(row, list | tuple) for row in data):
        if {len(row) for row in data} != {len(columns)}:
            raise _other_columns("The list", columns)
        rows = {at: dict(zip(columns, row, strict=True)) for at, row in enumerate(data)}
        found: Any = records_table("The list", rows)
    else:
        found = find_texts(data, (*columns, *target))
    if isinstance(found, Table):
        for name in (name for name in columns if plain(name) in map(plain, target)):
            raise UQError(f"The column {name!r} is one of the model's inputs.", "Name another as the target.")
        columns = columns or only_text(found.without(ignored), target)
        texts = _with_gaps(found, columns) if gaps and len(columns) > 1 else Texts.of_table(found, columns)
        return _as_written(texts, found, columns), found
    if not isinstance(found, Texts) or len(columns) > 1:
        raise _other_columns(found.source if isinstance(found, Texts) else str(data), columns)
    return found, None


def _as_written(texts: Texts, table: Table, columns: Sequence[str]) -> Texts:
    """Put back the white space around each text. It moves an answer's characters, and changes what follows a prompt."""
    rows = zip(texts.items, zip(*map(table.values, columns), strict=True), strict=True)
    items = [
        tuple(cell if text and isinstance(cell, str) else text for text, cell in zip(*row, strict=True))
        for row in rows
    ]
    return replace(texts, items=items)


def _with_gaps(table: Table, columns: Sequence[str]) -> Texts:
    cells, rows = [table.texts(name, allow_empty=True) for name in columns], table.cells.index.tolist()
    found = _Parts(list(zip(*cells, strict=True)), table.source, rows)
    for name, column in zip(columns, cells, strict=True):
        if empty := [row for row, cell in zip(rows, column, strict=True) if not cell]:
            warn(f"{table.source} has nothing in {name!r} in {len(empty)} rows ({listing(empty, 5)}).")
    return found


def only_text(table: Table, target: Sequence[str]) -> tuple[str, ...]:
    if table.has("prompt"):
        return ("prompt",)
    if len(found := text_columns(table, (), (*target, *REFERENCE_HEADERS))) > 1:
        raise UQError(
            f"{table.source} has text in {listing(map(repr, found))}.",
            f"Say how they make a prompt, as with --prompt '{{{found[0]}}} {{{found[1]}}}' (prompt=).",
        )
    return found


def _other_columns(source: str, columns: Sequence[str]) -> UQError:
    return UQError(
        f"{source} does not hold what the model reads: {listing(map(repr, columns)) or 'one text a row'}.",
        "Give a table with such columns, or a list of dicts with such keys.",
    )
