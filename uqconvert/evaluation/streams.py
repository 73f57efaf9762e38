"""Open a table or a file of texts a part at a time, with each example at the position of the user's own row."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from uqconvert.data.audio_data import holds_audio, open_recordings
from uqconvert.data.base import Batch, Data, DataSpec, Pass, held_out, runs_of
from uqconvert.data.image_data import ImageData
from uqconvert.data.images import is_input_name
from uqconvert.data.label_files import LabelFile, are_empty, as_label_file
from uqconvert.data.names import split_named
from uqconvert.data.preprocessing import (
    AudioPreprocessing,
    OutputsPreprocessing,
    TablePreprocessing,
    TextPreprocessing,
)
from uqconvert.data.sources import holds_columns, is_text
from uqconvert.data.tables import Table, is_table, joined, read_grid, read_parts, read_table
from uqconvert.data.text_data import TextData
from uqconvert.data.text_sources import Texts, holds_table, text_parts
from uqconvert.data.text_tables import label_columns, read_text_parts, read_text_table, text_columns
from uqconvert.evaluation.evaluating import name_of_data
from uqconvert.messages import listing, note
from uqconvert.model.groups import FOLDER
from uqconvert.model.opening import Columns, open_for, open_inputs, require_labels, target_columns
from uqconvert.model.uncertain import UncertainModel
from uqconvert.tasks.base import Task

_PURPOSE = "A search for wrong labels"
_SPELLINGS_OF_A_CLASS = 8


@dataclass(frozen=True)
class _Part:
    """Some examples, and the position of each in the user's data. Those of its `file` start at `start`.

    `table` has their rows with all the columns, if the data can be read again.
    """

    positions: Sequence[int]
    data: Data
    file: str | None = None
    start: int = 0
    table: Table | None = None


class Streamed(Data):
    """Each pass opens the parts again. `name_of` knows only the part that is being read."""

    def __init__(self, model: UncertainModel, parts: Callable[[], Iterator[_Part]]) -> None:
        self._model, self._open, rest = model, parts, parts()
        self._part, self._rows = next(rest), dict[int, int]()
        # The first pass goes on from here, since a pipe cannot be read twice.
        self._begun: Iterator[_Part] | None = chain([self._part], rest)
        first = self._part.data
        super().__init__(DataSpec(model.task.reader, first.preprocessing, first.class_names), first.labelled)

    @classmethod
    def of(cls, model: UncertainModel, data: Data, positions: Sequence[int]) -> "Streamed":
        """The examples at these rising positions of `data`, which they keep."""
        if isinstance(data, cls):
            return data.take(positions)
        return cls(model, partial(iter, [_Part(positions, data.at(positions))]))

    def cells(self, name: str) -> dict[int, str] | None:
        """Each position's cell in a column, or its image's folder. None if the data has no such thing."""
        if _cells_of(self._part, name) is None:
            return None
        found: dict[int, str] = {}
        for part in self._parts():
            if (own := _cells_of(part, name)) is None:
                return None
            found.update(zip(part.positions, own, strict=True))
        return found

    def _parts(self) -> Iterator[_Part]:
        parts, self._begun = self._begun or self._open(), None
        return parts

    @property
    def size(self) -> None:
        return None

    def batch_count(self, batch_size: int) -> None:
        return None

    def numbered(self, batch_size: int, turns: slice = slice(None)) -> Iterator[tuple[Sequence[int], Batch]]:
        turn, step = turns.start or 0, turns.step or 1
        for part in self._parts():
            self._part, self._rows = part, {at: row for row, at in enumerate(part.positions)}
            for rows, batch in part.data.numbered(batch_size, slice(turn, None, step)):
                yield [part.positions[row] for row in rows], batch
            turn = (turn - len(runs_of(len(part.positions), batch_size))) % step

    def name_of(self, position: int) -> str | None:
        """A row of numbers is named as `predict` names it."""
        part = self._part
        name = part.data.name_of(self._rows[position])
        return name or (part.file and f"{part.file}:{position - part.start + 1}")

    def example_at(self, position: int) -> Any:
        return self._part.data.example_at(self._rows[position])

    def take(self, indices: Sequence[int] | Tensor) -> "Streamed":
        """Each example comes once, in the data's order."""
        wanted = set(torch.as_tensor(indices).tolist())

        def parts() -> Iterator[_Part]:
            for part in self._parts():
                if rows := [row for row, at in enumerate(part.positions) if at in wanted]:
                    yield _Part(
                        [part.positions[row] for row in rows], part.data.take(rows), part.file, part.start
                    )

        return Streamed(self._model, parts)

    def hold_out(self, fraction: float, seed: int) -> tuple[Data, Data]:
        positions = self._positions()
        held = held_out(len(positions), fraction, seed)
        return self.take(positions[~held]), self.take(positions[held])

    def sample(self, examples: int) -> Data:
        positions = self._positions()
        return self.take(
            positions[torch.randperm(len(positions), generator=torch.Generator().manual_seed(0))[:examples]]
        )

    def _positions(self) -> Tensor:
        return torch.cat([torch.tensor(part.positions) for part in self._parts()])

    def _read(self, how: Pass) -> Iterator[Batch]:
        return chain.from_iterable(part.data._read(how) for part in self._parts())


def _cells_of(part: _Part, name: str) -> list[str] | None:
    if part.table is not None and part.table.has(name):
        return part.table.texts(name)
    if name == FOLDER and isinstance(part.data, ImageData):
        return [str(Path(part.data.name_of(row)).parent) for row in range(part.data.size)]
    return None


def stream_inputs(model: UncertainModel, data: Any, ids: tuple[str, ...] = ()) -> Data:
    """As `open_inputs`, in memory that does not grow with a table or a file of texts. `ids` are columns to keep."""
    are_paths = isinstance(data, list | tuple) and data and all(isinstance(each, PathLike) for each in data)
    sources = list(data) if are_paths else [data]
    if all(_has_rows(model, each) for each in sources) and _knows_columns(model):
        return Streamed(model, partial(_input_parts, model, sources))
    if len(sources) == 1 and (listed := _listed_images(model, sources[0])):
        opened = open_inputs(model, data)
        if listed.splits():
            note(f"Only the test rows of {listed.path} are read.")
        table = listed.only("test").table
        return Streamed(model, partial(iter, [_Part(table.positions.tolist(), opened, table=table)]))
    if ids and len(sources) == 1 and isinstance(known := model.preprocessing, AudioPreprocessing):
        spec = DataSpec(model.task.reader, known, model.class_names, id_columns=ids)
        if holds_audio(sources[0]):
            return open_recordings(sources[0], spec, "test", labelled=False)
    return open_inputs(model, data)


def stream_labelled(model: UncertainModel, data: Any, target: Columns) -> Data:
    """The rows of every split that has labels."""
    target = target_columns(model, target)
    if listed := _listed_images(model, data):
        return Streamed(model, partial(iter, list(_image_parts(model, listed, target))))
    known = model.preprocessing
    reads_text = isinstance(known, TextPreprocessing)
    if not _has_rows(model, data, target) or (reads_text and not holds_table(data)):
        return _labelled(model, data, target)
    if _knows_columns(model) and not _opens_its_own(model) and not _is_pipe(data):
        return Streamed(model, _labelled_parts(model, data, target))
    expected = (*getattr(known, "columns", ()), *target) if _knows_columns(model) else target
    table = read_text_table(data, expected).without(["split"]) if reads_text else read_table(data, expected)
    whole = _Part(table.positions.tolist(), _labelled(model, table, target), name_of_data(data))
    return Streamed(model, partial(iter, [whole]))


def _labelled(model: UncertainModel, data: Any, target: Columns, split: str = "train") -> Data:
    return require_labels(open_for(model, data, split, target, "the data"), _PURPOSE)


def _opens_its_own(model: UncertainModel) -> bool:
    return type(model.task).open is not Task.open


def _may_be_table(data: Any) -> bool:
    if not isinstance(data, str | PathLike):
        return False
    return (path := Path(data).expanduser()).exists() and not path.is_dir() and not is_input_name(path.name)


def _is_pipe(data: Any) -> bool:
    return _may_be_table(data) and not Path(data).expanduser().is_file()


def _has_rows(model: UncertainModel, data: Any, target: Sequence[str] = ()) -> bool:
    """Whether each example is a row of a table or a line of a file."""
    known = model.preprocessing
    if isinstance(known, TextPreprocessing):
        return _may_be_table(data) or (is_table(data) and is_text(data))
    takes_rows = known is None or isinstance(known, TablePreprocessing)
    return (
        takes_rows
        and not _opens_its_own(model)
        and (_may_be_table(data) or holds_columns(data, known, target))
    )


def _knows_columns(model: UncertainModel) -> bool:
    known = model.preprocessing
    return known.sized if isinstance(known, OutputsPreprocessing) else known is not None


def _listed_images(model: UncertainModel, data: Any) -> LabelFile | None:
    reads_rows = isinstance(model.preprocessing, TablePreprocessing | TextPreprocessing)
    if reads_rows or _opens_its_own(model) or not _may_be_table(data):
        return None
    return as_label_file(path, read_grid(path)) if (path := Path(data).expanduser()).is_file() else None


def _input_parts(model: UncertainModel, sources: Sequence[Any]) -> Iterator[_Part]:
    known, start = model.preprocessing, 0
    for source in sources:
        parts: Iterator[tuple[Sequence[int], Data, Table | Texts]]
        if isinstance(known, TextPreprocessing):
            found = text_parts(source, known.columns)
            parts = ((positions, _unlabelled_texts(model, known, part), part) for positions, part in found)
        else:
            assert isinstance(known, TablePreprocessing)
            parts = (
                (part.positions.tolist(), open_inputs(model, rows), part)
                for part, rows in known.parts(source)
            )
        for positions, data, part in parts:
            table = part if isinstance(part, Table) and not _is_pipe(source) else None
            yield _Part([start + at for at in positions], data, name_of_data(source), start, table)
        start += positions[-1] + 1


def _unlabelled_texts(model: UncertainModel, known: TextPreprocessing, part: Table | Texts) -> Data:
    if _opens_its_own(model):
        return open_inputs(model, part.without(["split"]) if isinstance(part, Table) else part)
    return TextData(known.examples_in(part), DataSpec(model.task.reader, known, model.class_names))


def _image_parts(model: UncertainModel, listed: LabelFile, target: Sequence[str]) -> Iterator[_Part]:
    labels = listed.label_columns(target, model.task.reader.several_columns)
    tables = {split: listed.only(split).table for split in sorted(map(str, listed.splits() or {"train"}))}
    labelled = [split for split, table in tables.items() if not are_empty(table, labels)] or list(tables)
    _note_left_out(listed.table, set(tables).difference(labelled))
    for split in labelled:
        yield _Part(tables[split].positions.tolist(), _labelled(model, listed.path, target, split))


def _labelled_parts(model: UncertainModel, data: Any, target: Sequence[str]) -> Callable[[], Iterator[_Part]]:
    """A first pass finds a row of each class. Those are opened with every part, so all parts map their labels alike."""
    known = model.preprocessing
    assert isinstance(known, TablePreprocessing | TextPreprocessing)
    read = partial(
        read_text_parts if isinstance(known, TextPreprocessing) else read_parts,
        data,
        (*known.columns, *target),
    )
    rest = read()
    head = list(islice(rest, 2))
    inputs, labels = _columns(model, head[0], target)
    if head[1:] and head[0].has("split") and not any(map(head[0].has, labels)):
        # JSON Lines may start with a split that has no labels, and so no key for them.
        later = (_columns(model, part, target)[1] for part in read())
        labels = next(filter(None, later), labels)
    seen: set[tuple[str, str]] = set()
    examples, splits, labelled = [], set[str | None](), set[str | None]()
    most = _SPELLINGS_OF_A_CLASS * max(model.task.reader.classes, len(labels))
    for part in chain(head, rest):
        own, is_new = _splits(part), [False] * len(part)
        part = part.with_empty(labels) if part.has("split") and head[1:] else part
        for name in labels:
            for row, cell in enumerate(part.texts(name, allow_empty=True)):
                if cell and not (cell == "-1" and name in part.classes):  # A dataset hides its labels so.
                    labelled.add(own[row])
                    found = {
                        (name, each) for each in (re.split("[;|,]", cell) if model.task.has_classes else [""])
                    }
                    if len(seen) < most and not found <= seen:
                        seen |= found
                        is_new[row] = True
        splits.update(own)
        examples += [part.only((*inputs, *labels)).rows(is_new)] if len(head) > 1 and any(is_new) else []
    labelled = labelled or splits
    _note_left_out(head[0], splits - labelled)
    whole = head if len(head) == 1 else None

    def parts() -> Iterator[_Part]:
        for part in whole or read():
            if len(part := part.rows([split in labelled for split in _splits(part)])):
                opened = _labelled(model, joined([part.only((*inputs, *labels)), *examples]), labels)
                yield _Part(part.positions.tolist(), opened.take(range(len(part))), name_of_data(data))

    return parts


def _columns(
    model: UncertainModel, table: Table, target: Sequence[str]
) -> tuple[Sequence[str], Sequence[str]]:
    """The names of the table's input columns, and those of its label columns."""
    known, names = model.preprocessing, model.class_names or ()
    if isinstance(known, TextPreprocessing):
        inputs = text_columns(table := table.without(known.ignored), known.columns, target, names)
        return inputs, label_columns(table, inputs, target, names, model.task.reader.several_columns)
    assert isinstance(known, TablePreprocessing)
    if isinstance(known, OutputsPreprocessing):
        target = target or known.label_columns(table)[:1]
    return known.columns_in(table.without(target)), target


def _splits(table: Table) -> list[str | None]:
    if not table.has("split"):
        return [None] * len(table)
    cells = table.texts("split", allow_empty=True)
    return list(map({cell: split_named(cell) or cell for cell in set(cells)}.get, cells))


def _note_left_out(table: Table, splits: set[Any]) -> None:
    if splits:
        note(f"These splits of {table.source} have no labels, and are left out: {listing(sorted(splits))}.")
