"""Results, on standard output."""

import csv
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from uqconvert.evaluation.results import read_result
from uqconvert.report.tables import scores_table, tables_of, verdict_of


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]], title: str | None = None) -> None:
    """Cells are plain text, so a name with brackets or control characters is shown and not obeyed."""
    if title:
        print(title)
    table = Table(*header, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    Console(width=None if sys.stdout.isatty() else 1000).print(table)


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def print_scores(rows: Mapping[str, Mapping[str, Any]], title: str) -> None:
    print_table(*scores_table(rows, title))


def print_result(result: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result))
        return
    for table in tables_of(found := read_result(result)):
        print_table(*table)
        print()
    print(verdict_of(found))


def print_csv_row(cells: Iterable[Any]) -> None:
    csv.writer(sys.stdout, lineterminator="\n").writerow(
        _as_text(cell) if isinstance(cell, str) else cell for cell in cells
    )


def _as_text(cell: str) -> str:
    """A spreadsheet would run text that starts like a formula, and turn text like 007 or 1-2 into a number or date."""
    cell = printable(cell)
    looks_numeric = any(map(str.isdigit, cell)) and not cell.strip("0123456789.,:/+-eE% ")
    return f"'{cell}" if looks_numeric or cell.lstrip().startswith(("=", "+", "-", "@")) else cell
