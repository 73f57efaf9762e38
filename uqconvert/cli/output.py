"""Results, on standard output."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_METRICS = {
    "miou": ("mIoU", "{:.2%}"),
    "accuracy": ("Accuracy", "{:.2%}"),
    "rmse": ("RMSE", "{:.4g}"),
    "nll": ("NLL", "{:.4f}"),
    "ece": ("ECE", "{:.4f}"),
    "coverage": ("Coverage", "{:.1%}"),
    "width": ("Width", "{:.4g}"),
    "mutual_information": ("Mutual information", "{:.5f}"),
    "epistemic": ("Epistemic variance", "{:.4g}"),
}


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
    shown = [name for name in _METRICS if any(name in scores for scores in rows.values())]

    def cell(name: str, value: float | None) -> str:
        return "-" if value is None or math.isnan(value) else _METRICS[name][1].format(value)

    cells = ([row, *(cell(name, scores.get(name)) for name in shown)] for row, scores in rows.items())
    print_table(["", *(_METRICS[name][0] for name in shown)], cells, title)
