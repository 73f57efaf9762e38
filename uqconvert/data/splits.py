"""The column `split` of a table, which assigns its rows to train, val and test."""

from collections.abc import Sequence

from uqconvert.data.names import split_named
from uqconvert.data.tables import Table
from uqconvert.errors import UQError
from uqconvert.messages import listing


def splits_of(table: Table) -> set[str | None]:
    return set(map(split_named, table.texts("split"))) if table.has("split") else set()


def rows_of_split(table: Table, split: str, ignored: Sequence[str] = ()) -> Table:
    """The rows of one split, if a column named `split` assigns them to several."""
    return table if len(splits_of(table.without(ignored))) < 2 else only_split(table, split)


def only_split(table: Table, split: str) -> Table:
    """The rows that the column `split` assigns to this one. It raises if there are none."""
    names, splits = table.texts("split"), splits_of(table)
    if None in splits or split not in splits:
        raise UQError(
            f"The split column of {table.source} holds {listing(sorted(set(names)))}.",
            f"Use only train, val and test there, with some rows in {split}.",
        )
    return table.rows([split_named(name) == split for name in names])
