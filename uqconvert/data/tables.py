"""The one reader of tables, whole or in parts. It needs no torch, and imports pandas on first use."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from uqconvert.data import table_formats as formats
from uqconvert.data.delimited import delimited_rows
from uqconvert.data.headers import header_position
from uqconvert.data.names import plain
from uqconvert.data.numerals import in_ascii, parsed
from uqconvert.data.workbooks import sheet_rows
from uqconvert.errors import UQError
from uqconvert.messages import listing, note

JSON_SUFFIXES, _PARQUET_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".parquet", ".pq")
_EXCEL_SUFFIXES, _OTHER_WORKBOOKS = (".xlsx", ".xlsm"), (".xls", ".xlsb", ".ods", ".numbers")
BINARY_SUFFIXES = (*_PARQUET_SUFFIXES, *_EXCEL_SUFFIXES, *_OTHER_WORKBOOKS)
ROWS_IN_PART = 8192
_ROW_INDEX_HEADER = re.compile(r"(Unnamed: \d+|__index_level_\d+__)?")
_GAPS = ("", "nan", "na", "n/a", "null")


@dataclass
class EarlierParts:
    """What the parts of a table have settled so far: the decimal marks that were seen, and the columns of text."""

    marks: set[str] = field(default_factory=set)
    text: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Table:
    """Named columns of cells. `cells` is a DataFrame, indexed by the row numbers that a user sees.

    `positions` counts the same rows from 0, as pandas does. `classes` has the names of a column's class indices, where
    the data holds them. A table that is not `headed` is a grid, whose header is still among its rows.
    """

    source: str
    columns: tuple[str, ...]
    cells: Any
    positions: np.ndarray
    delimiter: str = ","
    classes: formats.Classes = field(default_factory=dict)
    headed: bool = True
    earlier: EarlierParts | None = None

    def __len__(self) -> int:
        return len(self.cells)

    @cached_property
    def _by_name(self) -> dict[str, list[int]]:
        found = defaultdict(list)
        for at, name in enumerate(self.columns):
            found[plain(name)].append(at)
        return dict(found)

    @property
    def row_numbers(self) -> list[int]:
        return self.cells.index.tolist()

    def has(self, name: str) -> bool:
        return plain(name) in self._by_name

    def position(self, name: str) -> int:
        found = self._by_name.get(plain(name), [])
        found = [at for at in found if self.columns[at] == name] or found
        if len(found) > 1:
            raise UQError(f"{self.source} has {len(found)} columns named {name!r}.", "Rename all but one.")
        if not found:
            raise UQError(f"{self.source} has no column {name!r}.", f"It has: {listing(self.columns, 30)}.")
        return found[0]

    def classes_of(self, name: str) -> tuple[str, ...]:
        """The data's own names for the class indices in a column, if it has any."""
        return self.classes.get(self.columns[self.position(name)], ())

    def rows(self, keep: Sequence[bool] | np.ndarray | slice) -> "Table":
        chosen = keep if isinstance(keep, slice) else np.asarray(keep, bool)
        return replace(self, cells=self.cells.iloc[chosen], positions=self.positions[chosen])

    def only(self, names: Sequence[str]) -> "Table":
        return self._at(list(map(self.position, names)))

    def without(self, names: Sequence[str]) -> "Table":
        left_out = {at for name in names for at in self._by_name.get(plain(name), ())}
        return self._at([at for at in range(len(self.columns)) if at not in left_out])

    def with_empty(self, names: Sequence[str]) -> "Table":
        """With an empty column for each of the `names` that it lacks."""
        if not (lacking := [name for name in names if not self.has(name)]):
            return self
        cells = self.cells.set_axis(range(len(self.columns)), axis=1)
        columns = (*self.columns, *lacking)
        return replace(self, columns=columns, cells=cells.reindex(columns=range(len(columns))))

    def _at(self, kept: Sequence[int]) -> "Table":
        return replace(self, columns=tuple(self.columns[at] for at in kept), cells=self.cells.iloc[:, kept])

    def values(self, name: str) -> list[Any]:
        """A column as Python values: strings from CSV, and also numbers, lists and dicts from others. A gap is None."""
        column = self.cells.iloc[:, self.position(name)]
        cells = zip(column.tolist(), column.isna().tolist(), strict=True)
        return [None if is_gap else cell if type(cell) is str else _python(cell) for cell, is_gap in cells]

    def texts(self, name: str, allow_empty: bool = False, between: str = ";") -> list[str]:
        """A column as stripped strings, with `between` between the items of a list."""
        texts = [_text(value, between) for value in self.values(name)]
        if not allow_empty and "" in texts:
            raise self._no_value(texts.index(""), name, "Fill it, or remove the row.")
        return texts

    def sentences(self, name: str) -> list[str]:
        """A column of texts. A list of words stands for its sentence, and no other list does."""
        for row, value in enumerate(self.values(name)):
            if isinstance(value, list) and not _are_words(value):
                raise UQError(
                    f"{self._place(row, self.position(name))} holds {value!r:.60}, which is neither a text nor its words.",
                    "Give each text a row of its own, or name another column with --text.",
                )
        return self.texts(name, between=" ")

    def _no_value(self, row: int, name: str, remedy: str) -> UQError:
        place, value = self._place(row, self.position(name)), self.values(name)[row]
        if isinstance(value, dict):
            return UQError(f"{place} holds {value!r:.60}, and not one value.", formats.ONE_A_LINE)
        return UQError(f"{place} is empty.", remedy)

    def numbers(self, names: Sequence[str], gaps: Collection[str] = ()) -> np.ndarray:
        """The named columns as float32, [rows, names]. Only those in `gaps` may have empty cells, which become NaN."""
        columns, blank = [self.position(name) for name in names], np.zeros((len(self), len(names)), bool)
        gaps = set(gaps)
        for at, name in enumerate(names):
            if name in gaps:
                blank[:, at] = [text.lower() in _GAPS for text in self.texts(name, allow_empty=True)]
        marks = self.earlier.marks if self.earlier else set()
        # With semicolons or decimal commas, 1.234 may be a thousand and more.
        values = None if self.delimiter == ";" or "," in marks else self._plain_numbers(columns, blank)
        if values is None:
            values = self._local_numbers(columns, marks)
        elif self.earlier and (values != values.round())[~blank].any():
            marks.add(".")
        for row, column in np.argwhere(~(np.abs(values) <= np.finfo(np.float32).max) & ~blank)[:1]:
            cell = self.texts(names[column], allow_empty=True)[row]
            remedy = "Put a number there, or remove the row or the column."
            if not cell:
                raise self._no_value(row, names[column], remedy)
            fault = f"holds {cell!r:.80}, which is not a finite number"
            raise UQError(f"{self._place(row, columns[column])} {fault}.", remedy)
        return values.astype(np.float32, order="C")

    def _plain_numbers(self, columns: list[int], blank: np.ndarray) -> np.ndarray | None:
        cells = self.cells.iloc[:, columns]
        kinds = (kind.categories.dtype if hasattr(kind, "categories") else kind for kind in cells.dtypes)
        if any(kind.kind in "mM" for kind in kinds):  # NumPy would count a date's nanoseconds.
            return None
        try:
            if blank.any():
                return np.where(blank, np.nan, cells.to_numpy(object)).astype(np.float64)
            return cells.to_numpy(dtype=np.float64)
        except (ValueError, TypeError, OverflowError):
            return None

    def _local_numbers(self, columns: list[int], marks: set[str]) -> np.ndarray:
        """Read each cell with a decimal point and with a decimal comma. The other cells settle a conflict."""
        cells = self.cells.iloc[:, columns].to_numpy(object)
        texts = list(map(in_ascii, cells.flat))
        point, comma = (parsed(texts, mark, group).reshape(cells.shape) for mark, group in (".,", ",."))
        only_point, only_comma = ~np.isnan(point) & np.isnan(comma), np.isnan(point) & ~np.isnan(comma)
        remedy = "Save the table with commas between cells, decimal points and no thousands separators."
        for row, column in np.argwhere(only_comma)[: marks == {"."}]:
            raise UQError(
                f"{self._place(row, columns[column])} has a decimal comma, and earlier rows have points.",
                remedy,
            )
        marks |= {mark for mark, only in ((".", only_point), (",", only_comma)) if only.any()}
        for row, column in np.argwhere((point != comma) & ~np.isnan(point + comma))[: len(marks) != 1]:
            raise UQError(
                f"{self._place(row, columns[column])} holds {cells[row, column]!r}, which may mean "
                f"{point[row, column]:g} or {comma[row, column]:g}.",
                remedy,
            )
        first, second = (comma, point) if "," in marks else (point, comma)
        return np.where(np.isnan(first), second, first)

    def _place(self, row: int, column: int) -> str:
        return f"{self.source}, row {self.cells.index[row]}, column {self.columns[column]!r},"


def is_table(data: Any) -> bool:
    """Whether it is a table in memory: a DataFrame, a Hugging Face dataset, a dict, or named rows."""
    if isinstance(data, list | tuple):
        rows = [data] if formats.record_of(data) else data
        return bool(data) and all(formats.record_of(row) is not None for row in rows)
    return isinstance(data, Table | Mapping) or formats.is_frame(data) or formats.is_dataset(data)


def is_row(data: Any, names: Iterable[str]) -> bool:
    """Whether it is one row of a DataFrame, as a Series whose index has one of these column `names`."""
    if not hasattr(data, "iloc") or data.ndim != 1:
        return False
    return not set(map(plain, names)).isdisjoint(plain(name) for name in data.index if isinstance(name, str))


def read_table(
    data: Any, expected: Sequence[str] = (), usual: Sequence[str] = (), prose: bool = False
) -> Table:
    """Read a CSV, TSV, JSON Lines, Parquet or Excel file, or a table in memory.

    The `expected` column names, and after them the `usual` ones, help to find a header below a title.
    With `prose` the cells may hold sentences, so spaces do not separate them.
    """
    (grid,) = _grids(data, None, prose, (*expected, *usual))
    return with_header(grid, expected, usual)


def read_parts(
    data: Any, expected: Sequence[str] = (), usual: Sequence[str] = (), prose: bool = False
) -> Iterator[Table]:
    """The rows of `read_table`, some thousands at a time."""
    earlier = EarlierParts()
    for part in _headed(_grids(data, ROWS_IN_PART, prose, (*expected, *usual)), expected, usual):
        yield replace(part, earlier=earlier)


def read_grid(path: Path) -> Table:
    """Every row and column that is not blank. In CSV and Excel, no header is chosen yet."""
    (grid,) = _grids(path, None)
    return grid if grid.headed else grid._at(np.flatnonzero((grid.cells.to_numpy() != "").any(0)).tolist())


def with_header(grid: Table, expected: Sequence[str] = (), usual: Sequence[str] = ()) -> Table:
    """Name the columns from the header, and drop the title above it and a saved row index."""
    (table,) = _headed(iter([grid]), expected, usual)
    return table


def joined(parts: Sequence[Table]) -> Table:
    """Parts with the same columns, one below another."""
    import pandas as pd

    cells = pd.concat([part.cells.set_axis(range(len(part.columns)), axis=1) for part in parts])
    return replace(parts[0], cells=cells, positions=np.concatenate([part.positions for part in parts]))


def _grids(data: Any, size: int | None, prose: bool = False, names: Sequence[str] = ()) -> Iterator[Table]:
    """At least one part. With no `size`, exactly one."""
    if isinstance(data, Table):
        return iter([data])
    if formats.is_dataset(data):
        return _of_frames("The dataset", formats.dataset_frames(data, size), 0)
    if not isinstance(data, str | PathLike):
        frame = formats.frame_of(data)
        step = size or max(len(frame), 1)
        return _of_frames(
            "The table", ((frame.iloc[at : at + step], {}) for at in range(0, len(frame), step)), None
        )
    path = Path(data).expanduser()
    if (suffix := path.suffix.lower()) in _PARQUET_SUFFIXES:
        return _of_frames(str(path), formats.parquet_frames(path, size), 1)
    if suffix in JSON_SUFFIXES:
        return _of_frames(str(path), _json_frames(path, size), None)
    if suffix in _OTHER_WORKBOOKS:
        raise UQError(f"{path} is a workbook in a format that is not read.", "Save it as .xlsx or as CSV.")
    delimiter, rows = (
        (",", sheet_rows(path)) if suffix in _EXCEL_SUFFIXES else delimited_rows(path, prose, names)
    )
    return _of_rows(str(path), rows, delimiter, size)


def _json_frames(path: Path, size: int | None) -> Iterator[tuple[Any, formats.Classes]]:
    records, names = formats.json_records(path), dict[Any, None]()
    while rows := dict(islice(records, size)):
        frame = formats.frame_of(rows.values()).set_axis(list(rows))
        names |= dict.fromkeys(frame.columns)  # A key may be missing from all the rows of a later part.
        yield frame.reindex(columns=list(names)), {}


def _of_frames(
    source: str, frames: Iterable[tuple[Any, formats.Classes]], first: int | None
) -> Iterator[Table]:
    """The rows are numbered from `first`, or else by the frames' own index."""
    done = 0
    for frame, classes in frames:
        if not len(frame):
            continue
        positions = np.arange(done, done := done + len(frame))
        cells = frame if first is None else frame.set_axis(positions + first)
        yield Table(
            source, tuple(str(name).strip() for name in frame.columns), cells, positions, classes=classes
        )
    if not done:
        raise UQError(f"{source} has no rows.", "Give a table with data in it.")


def _of_rows(source: str, rows: Iterable[list[str]], delimiter: str, size: int | None) -> Iterator[Table]:
    import pandas as pd

    def grid() -> Table:
        cells = np.full((len(kept), width), "", object)
        for into, (_, _, row) in zip(cells, kept, strict=True):
            into[: len(row)] = row
        frame = pd.DataFrame(cells, [each[0] for each in kept], dtype=object, copy=False)
        names = tuple(str(number + 1) for number in range(width))
        return Table(source, names, frame, np.array([each[1] for each in kept]), delimiter, headed=False)

    kept: list[tuple[int, int, list[str]]] = []
    position = width = 0
    for number, written in enumerate(rows, 1):
        position += bool(written)
        row = list(map(str.strip, written))
        while row and not row[-1]:
            row.pop()
        if not row:
            continue
        if size and len(kept) >= formats.rows_that_fit(size, width):
            yield grid()
            kept = []
        kept.append((number, position, row))
        width = max(width, len(row))
    if not kept:
        raise UQError(f"{source} has only empty cells.", "Give a table with a header and rows.")
    yield grid()


def _headed(grids: Iterator[Table], expected: Sequence[str], usual: Sequence[str]) -> Iterator[Table]:
    first = next(grids)
    if first.headed:
        for grid in chain([first], grids):
            indices = [name for name in grid.columns if name and _ROW_INDEX_HEADER.fullmatch(name)]
            indices = [name for name in indices if name not in expected]
            yield grid.without(indices) if indices else grid
        return
    at = header_position(first.cells, first.source, expected, usual)
    header, header_row = first.cells.iloc[at].tolist(), first.cells.index[at]
    start, done = first.positions[at] + 1, 0
    leftmost = int((first.cells.to_numpy()[at:] != "").any(0).argmax())
    named = [column for column, name in enumerate(header) if not _ROW_INDEX_HEADER.fullmatch(name)]
    if at:
        note(f"The header of {first.source} is row {header_row}. The rows above it were left out as a title.")
    if leftmost not in named:
        note(f"The first column of {first.source} has no name, and was left out as a row index.")
    for grid in chain([first.rows(slice(at + 1, None))], grids):
        names = np.array(header + [""] * (len(grid.columns) - len(header)), object)
        body = grid.rows((grid.cells.to_numpy() != names).any(1))  # Joined files repeat their header.
        unnamed = [column for column in np.flatnonzero(names == "") if column != leftmost]
        for row, column in np.argwhere(body.cells.to_numpy()[:, unnamed] != "")[:1]:
            raise UQError(
                f"{grid.source}, row {body.cells.index[row]}, has {body.cells.iat[row, unnamed[column]]!r:.60} "
                f"in column {body.columns[unnamed[column]]}, which has no name.",
                f"Name the column in row {header_row}, or quote cells that contain {grid.delimiter!r}.",
            )
        if len(body):
            done += len(body)
            yield replace(
                body._at(named), columns=tuple(names[named]), positions=body.positions - start, headed=True
            )
    if not done:
        raise UQError(f"{first.source} has no rows below its header.", "Give a table with data in it.")


def _python(value: Any) -> Any:
    """Arrow and pandas give lists as arrays, at any depth."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _python(each) for key, each in value.items()}
    return list(map(_python, value)) if isinstance(value, list | tuple) else value


def _are_words(items: list[Any]) -> bool:
    """A few words may have a space in them, as New York does."""
    if not all(isinstance(item, str | bytes) for item in items):
        return False
    return sum(len(item.split()) > 1 for item in items) <= max(len(items) // 2, 1)


def _text(value: Any, between: str) -> str:
    if isinstance(value, bytes):  # Some programs write Parquet's strings without marking them as such.
        return value.decode(errors="replace").strip()
    if isinstance(value, list):
        return between.join(_text(each, between) for each in value).strip()
    return "" if value is None or isinstance(value, dict) else str(value).strip()
