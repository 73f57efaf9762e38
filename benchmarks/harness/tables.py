"""Markdown tables."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from benchmarks.harness.pages import Table, line_of

_collectors: list[list[Table]] = []


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Prints each row as soon as it is measured."""
    table = [list(map(str, header))]
    print(line_of(table[0]), line_of(["---"] * len(header)), sep="\n", flush=True)
    for row in rows:
        table.append(list(map(str, row)))
        print(line_of(table[-1]), flush=True)
    for tables in _collectors:
        tables.append(table)


@contextmanager
def printed_tables() -> Iterator[list[Table]]:
    """Collects the tables that are printed inside the block."""
    _collectors.append([])
    try:
        yield _collectors[-1]
    finally:
        _collectors.pop()


def share(values: Any) -> str:
    """The mean of some flags or shares, as a percentage."""
    return f"{torch.as_tensor(values).float().mean():.1%}"
