"""Named columns of text with reference answers: read them from a table, and hold them as `Data`."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from typing import Any

import torch

from uqconvert.data.base import Batch, DataSpec, IndexedData, Pass
from uqconvert.data.named_texts import REFERENCE_HEADERS, named_texts, only_text
from uqconvert.data.preprocessing.base import Preprocessing
from uqconvert.data.splits import rows_of_split
from uqconvert.data.tables import Table
from uqconvert.data.text_sources import Texts
from uqconvert.errors import MAX_TEXT_CHARACTERS, UQError
from uqconvert.messages import note

References = tuple[str, ...]
# From texts to one example for each, in the form that the preprocessing's `batch` takes. Its `text` names it.
Encoder = Callable[[Texts], Sequence[Any]]
_LIST_IN_CELL = re.compile(r"""\[\s*(["'{].*)?\]|\{\s*["'](text|answer_start)["'].*\}""", re.DOTALL)
_STRING = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
# NumPy prints an array without commas, and Python would read that as one joined string.
_PRINTED_ARRAY = re.compile(rf"\[{_STRING}(?:\s+{_STRING})+\]")


def as_references(value: Any) -> References:
    """From one answer, a list of them, or either of SQuAD's forms. An empty one says that there is no answer."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping) and "text" in value:
        return as_references(value["text"])
    if isinstance(value, list | tuple):
        return tuple(each for item in value for each in as_references(item))
    if not isinstance(value, str | int | float) or value != value:
        raise UQError(f"{value!r:.60} is not a reference answer.", "Give a string, or a list of strings.")
    text = f"{value:.0f}" if isinstance(value, float) and value.is_integer() else str(value).strip()
    if len(text) > MAX_TEXT_CHARACTERS:
        raise UQError(
            f"A reference answer is past the limit of {MAX_TEXT_CHARACTERS:,} characters.", "Shorten it."
        )
    return (text,) if text else ()


class ReferenceData(IndexedData):
    """Examples of any length, each with its references or none at all. A batch's targets are a list."""

    preprocessing: Preprocessing

    def __init__(self, examples: Sequence[Any], references: Sequence[Any] | None, spec: DataSpec) -> None:
        super().__init__(spec, references is not None, len(examples))
        self._examples, self._references = examples, references
        self._lengths = torch.tensor([self.preprocessing.length(each) for each in examples])

    def how_to_label(self) -> str:
        return "Add a column of reference answers, or name it with --target (target=)."

    def name_of(self, position: int) -> str:
        return self._examples[int(self._rows[position])].text

    def _order(self) -> torch.Tensor:
        return self._lengths[self._rows].argsort(stable=True)

    def _read(self, how: Pass) -> Iterator[Batch]:
        for batch in self._batch_rows(how, torch.Generator().manual_seed(how.seed)):
            rows = batch[how.own(len(batch))].tolist()
            targets: Any = self._references and [self._references[row] for row in rows]
            yield self.preprocessing.batch([self._examples[row] for row in rows]), targets


def open_references(
    data: Any, spec: DataSpec, split: str, columns: Sequence[str], encode: Encoder, gaps: bool = False
) -> ReferenceData:
    """`data` and `gaps` are as for `named_texts`, and `spec.target` names the columns of the references.

    `data` may also be the tuple (such inputs, their references), or a list of pairs of a row and its references.
    """
    given, ignored = None, getattr(spec.preprocessing, "ignored", ())
    if isinstance(data, list) and all(_is_pair(each, columns) for each in data):
        data = tuple(map(list, zip(*data, strict=True)))
    if isinstance(data, tuple) and len(data) == 2 and not isinstance(data[1], str | Mapping | PathLike):
        data, given = data[0], list(map(as_references, data[1]))
    texts, table = named_texts(data, columns, spec.target, unread := (*ignored, *spec.id_columns), gaps)
    if given is not None and len(given) != len(texts.items):
        raise UQError(
            f"There are {len(texts.items)} inputs and {len(given)} targets.",
            "Give a reference answer, or a list of them, for each input.",
        )
    if table is not None and not columns:
        columns = only_text(table.without(unread), spec.target)
        spec = replace(spec, preprocessing=replace(spec.preprocessing, columns=columns))  # type: ignore[type-var]
    if given is None and table is not None:
        table, rows = rows_of_split(table, split, ignored), table.cells.index
        kept = rows.get_indexer(table.cells.index)
        texts = replace(texts, items=[texts.items[at] for at in kept], rows=table.cells.index.tolist())
        given = references_in(table.without([*columns, *ignored]), spec.target) if spec.wants_labels else None
    opened = ReferenceData(encode(texts), given, spec)
    return opened if table is None else opened.with_ids(table)


def _is_pair(item: Any, columns: Sequence[str]) -> bool:
    """Two strings are a row where the model reads two columns."""
    if not isinstance(item, list | tuple) or len(item) != 2:
        return False
    return len(columns) < 2 or not isinstance(item[0], str)


def references_in(table: Table, target: Sequence[str]) -> list[References] | None:
    """Each row's, from all the `target` columns or, without those, from one with a usual name. None if it has none."""
    columns = target if any(map(table.has, target)) else tuple(filter(table.has, REFERENCE_HEADERS))[:1]
    if target and columns and columns != target:
        raise UQError(
            f"{table.source} has no column {target[0]!r}.",
            f"If the references are in {columns[0]!r}, name that with --target (target=).",
        )
    rows = list(zip(*(_values(table, name) for name in columns), strict=True))
    blank = [all(value is None for value in row) for row in rows]
    if all(blank):
        return None
    if any(blank) and not target:
        note(
            f"{sum(blank)} rows of {table.source} have nothing in {columns[0]!r}, so it was read as unlabelled."
        )
        return None
    found = []
    for number, row, is_blank in zip(table.cells.index, rows, blank, strict=True):
        place = f"{table.source}, row {number},"
        if is_blank:
            raise UQError(
                f"{place} has nothing in {columns[0]!r}.",
                "Fill it, or remove the row. Write [] where the right answer is to give none.",
            )
        try:
            found.append(as_references([value for value in row if value is not None]))
        except UQError as error:
            raise UQError(f"{place} cannot be read. {error.cause}", error.remedy) from error
    return found


def _values(table: Table, name: str) -> list[Any]:
    """A column's lists as lists, and None for an empty cell."""
    cells = zip(table.values(name), table.texts(name, allow_empty=True), strict=True)
    return [value if isinstance(value, list | dict) else _parsed(cell) for value, cell in cells]


def _parsed(cell: str) -> Any:
    """A CSV file holds a list as JSON, or as Python or NumPy prints it."""
    if len(cell) <= MAX_TEXT_CHARACTERS and _LIST_IN_CELL.fullmatch(cell):
        listed = f"[{','.join(re.findall(_STRING, cell))}]" if _PRINTED_ARRAY.fullmatch(cell) else cell
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(listed)
    return cell or None
