"""The rows of a CSV or TSV file, as the `csv` module parses them."""

import csv
import re
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from uqconvert.data.names import plain
from uqconvert.data.text import read_lines
from uqconvert.errors import UQError
from uqconvert.messages import warn

# A tie goes to the earlier one: commas and spaces also occur inside cells.
_DELIMITERS = "\t;|, "
_SAMPLE_LINES, _TITLE_LINES = 200, 30
# A group that repeats for each character would take a hundred bytes for each.
_IN_QUOTES = r'"[^"]*(?:""[^"]*)*"'
_QUOTED_CELL = re.compile(rf"(?<![^{_DELIMITERS}\n]){_IN_QUOTES}(?![^{_DELIMITERS}\n])")
_QUOTED = "\0"  # Stands for such a cell. No text holds it.
_FENCE = re.compile(r"```\w*\n?")  # Around a table that was pasted from Markdown.
_LONGEST_CELL = 2**27


def delimited_rows(path: Path, prose: bool, names: Collection[str]) -> tuple[str, Iterator[list[str]]]:
    """The delimiter, and each row's cells. A blank line has none.

    With `prose`, the cells may hold sentences. `names` are some that the header may have.
    """
    lines = read_lines(path)
    head = list(islice(lines, _SAMPLE_LINES))
    if not "".join(head).strip():
        raise UQError(f"{path} is empty.", "Give a CSV file with a header and rows.")
    if not prose or "".join(head).lstrip().startswith("```"):
        lines = ("\n" if _FENCE.fullmatch(line) else line for line in chain(head, lines))
        head = list(islice(lines, _SAMPLE_LINES))
    choices = _DELIMITERS.strip(" ") if prose else _DELIMITERS
    if declared := re.fullmatch(r'"?sep=([^"\n])"?\n', head[0], re.IGNORECASE):
        choices, head[0] = declared[1], "\n"
    elif path.suffix.lower() == ".tsv" and "\t" in "".join(head):
        choices = "\t"
    head[0] = _with_row_names(head) or head[0]
    sample = [line for line in _QUOTED_CELL.sub(_QUOTED, "".join(head)).split("\n") if line.strip()]
    fits = {each: _fit(sample, each, prose, set(map(plain, names))) for each in choices}
    delimiter = max(fits, key=lambda each: fits[each][0])
    score, width = fits[delimiter]
    delimiter = delimiter if score > 0 or len(choices) == 1 else ","  # A single column has none.
    edges = [
        _labels([line.split(delimiter)[at].strip() for line in sample if '"' not in line]) for at in (0, -1)
    ]
    return delimiter, _rows(chain(head, lines), delimiter, width, edges, path)


def _labels(cells: list[str]) -> set[str]:
    """The cells of a column that is not quoted and has few different ones."""
    found = set(cells) - {""}
    return found if _QUOTED not in found and len(found) <= max(len(cells) // 2, 3) else set()


def _with_row_names(head: list[str]) -> str | None:
    """The header with a cell for the rows' numbers, which R's write.table quotes and gives none."""
    if not (found := re.match(r'"\d+"([\t;|, ])', "".join(head[1:2]))) or not head[0].startswith('"'):
        return None
    header, *rows = (_QUOTED_CELL.sub(_QUOTED, line).count(found[1]) for line in head if line.strip())
    is_short = set(rows) == {header + 1} and all(re.match(r'"\d+"|$', line) for line in head[1:])
    return f'""{found[1]}{head[0]}' if is_short else None


def _fit(lines: list[str], delimiter: str, prose: bool, names: set[str]) -> tuple[int, int]:
    """How many more rows fit under a header than do not, for the best header; and that header's width.

    A mark inside the cells, such as a decimal comma, splits the rows as well as the delimiter does, but not the header.
    """
    rows = [line.split() if delimiter == " " else line.split(delimiter) for line in lines]
    filled = [line.rstrip(f"{delimiter} ").count(delimiter) + 1 for line in lines]
    best = (0, 1)
    for at, header in enumerate(rows[:_TITLE_LINES]):
        width, below = len(header), range(at + 1, len(rows))
        if width < 2 or (at and not below):
            continue
        if at and prose and names.isdisjoint(map(plain, header)):
            # Below a header of one name, "good; very good" is a sentence and no second header.
            is_sentence = any(cell != cell.strip() or len(cell.split()) > 2 for cell in header)
            if is_sentence or not names.isdisjoint(map(plain, lines[:at])):
                continue
        if delimiter == " ":
            score = (len(below) + 1) * all(len(rows[row]) == width for row in below)
        else:
            fitting = sum(len(rows[row]) > 1 and filled[row] <= width for row in below)
            # A first line that is split shows the delimiter, though the rows under it be faulty.
            score = max(1 + 2 * fitting - len(below), at == 0 and any(len(rows[row]) > 1 for row in below))
        best = max(best, (score, width), key=lambda pair: pair[0])
    return best


def _rows(
    lines: Iterator[str], delimiter: str, width: int, edges: Sequence[set[str]], path: Path
) -> Iterator[list[str]]:
    """A quotation mark that opens a text, and not a cell, would make one cell of all the rows up to the next.

    `edges` has the labels that start other rows, and those that end them.
    """
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    taken: list[str] = []
    again: deque[str] = deque()

    def take() -> str | None:
        taken.append(line := again.popleft() if again else next(lines, ""))
        return line or None

    def parser() -> Iterator[list[str]]:
        return csv.reader(iter(take, None), delimiter=delimiter, skipinitialspace=True, strict=True)

    reader, number, warned, full, any_short = parser(), 0, False, 0, False
    lone_column = _LoneColumn(path) if width == 1 else None
    while True:
        number += 1
        taken.clear()
        try:
            row: list[str] | None = next(reader)
        except StopIteration:
            return
        except csv.Error:
            reader, row = parser(), None
        first = taken[0]
        counts = {line.count(delimiter) for line in taken if line.strip()} if '"' in first else set()
        are_rows = width > 1 and counts == {width - 1}
        if row is None and not taken[1:] and (unescaped := _with_backslashes(first, delimiter, width)):
            row = unescaped
        elif delimiter == "\t" and (row is None or are_rows):  # Many TSV files quote nothing.
            again.extendleft(reversed(taken[1:]))
            row = _as_written(first, delimiter)
        elif row is None:
            (row,) = csv.reader([first.rstrip("\n") + "\n"], delimiter=delimiter, skipinitialspace=True)
            if row[-1].endswith("\n"):
                raise UQError(
                    f"{path}, row {number}, has an unclosed quote: {first.strip()!r:.60}.",
                    'Put the whole cell in quotation marks, and write those within it twice, as in """a"" b".',
                )
            row = written if len(written := _as_written(first, delimiter)) == len(row) else row
        elif (
            taken[1:] and min(counts, default=0) >= max(width - 1, 1) and _hides_rows(taken, delimiter, edges)
        ):
            raise UQError(
                f"{path}, row {number}, has a quoted cell of {len(taken)} lines that start or end as other rows do: "
                f"{first.strip()!r:.60}.",
                "Look for a stray quotation mark. If they are one cell, save the table as JSON Lines or Parquet.",
            )
        elif are_rows and taken[1:] and not warned and not re.search(r"[,;|]\s", "".join(taken)):
            warned = True
            warn(
                f"{path}, row {number}, has a quoted cell of {len(taken)} lines that each look like a row. "
                "If they are rows, look for a stray quotation mark."
            )
        if lone_column is not None:
            lone_column.check(number, taken)
        full += len(row) == width and row[-1] != ""
        # One full row and then a lone cell may be two lines of a title.
        if len(row) < width and full > (len(row) == 1) and not any_short and any(map(str.strip, row)):
            any_short = True
            warn(
                f"{path}, row {number}, has {len(row)} of {width} cells. In every such row the last ones are "
                "taken to be empty, so if another one is missing, the rest are in the wrong columns."
            )
        yield row if first.strip(" \n") else []


@dataclass
class _LoneColumn:
    """In a file of one column, no delimiter shows whether a quoted cell of several lines is one text or several.

    A program that quotes cells quotes all that hold a quotation mark. So a bare one shows that the marks are the texts' own.
    """

    path: Path
    spanning: str = ""
    bare: int = 0

    def check(self, number: int, lines: Sequence[str]) -> None:
        """`lines` are those of the row with this `number`."""
        is_first = len(lines) > 1 and not self.spanning
        if is_first:
            self.spanning = f"{self.path}, row {number}, has a quoted cell of {len(lines)} lines"
        if len(lines) == 1 and '"' in lines[0] and not re.fullmatch(_IN_QUOTES, lines[0].strip()):
            self.bare = number
        if self.spanning and self.bare:
            raise UQError(
                f"{self.spanning}, but row {self.bare} shows that the quotation marks belong to the texts.",
                "Save it as a .txt file with one text a line and no header, or as JSON Lines.",
            )
        if is_first:
            warn(
                f"{self.spanning}. It is read as one text, like any later one. "
                "If the lines are rows, look for a stray quotation mark."
            )


def _hides_rows(lines: list[str], delimiter: str, edges: Sequence[set[str]]) -> bool:
    """Whether most of the lines of a quoted cell start, or most end, with a cell that other rows have there."""
    rows = [line.split(delimiter) for line in lines if line.strip()]
    starts, ends = (
        [row[0] in edges[0] for row in rows[1:]],
        [row[-1].rstrip() in edges[1] for row in rows[:-1]],
    )
    return any(found and 2 * sum(found) >= len(found) for found in (starts, ends))


def _with_backslashes(line: str, delimiter: str, width: int) -> list[str] | None:
    """The cells of a line from R, Spark or MySQL, which put a backslash before a quotation mark in a cell."""
    marked = line.replace('\\"', '""')
    if marked == line or '"' in _QUOTED_CELL.sub("", marked):
        return None
    (row,) = csv.reader([marked], delimiter=delimiter, skipinitialspace=True)
    return row if len(row) == width else None


def _as_written(line: str, delimiter: str) -> list[str]:
    cells = map(str.strip, line.split(delimiter))
    return [cell[1:-1].replace('""', '"') if re.fullmatch(_IN_QUOTES, cell) else cell for cell in cells]
