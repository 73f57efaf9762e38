"""Cover a grid of cases by a few of its pairs. With UQCONVERT_TEST_GRID=full, every pair runs."""

import os
from collections import Counter

FULL = os.environ.get("UQCONVERT_TEST_GRID") == "full"


def pairs(rows, columns, each=1, fits=lambda row, column: True, whole=(), start=0):
    """Each row with `each` of the columns that it `fits`, and every column with some row.

    The rows in `whole` get all theirs. Two grids with another `start` get other pairs.
    """
    columns = [*list(columns)[start:], *list(columns)[:start]]
    uses, chosen = Counter(), []
    for row in rows:
        own = sorted((column for column in columns if fits(row, column)), key=uses.__getitem__)
        if not FULL and row not in whole:
            uses.update(own := own[:each])
        chosen += [(row, column) for column in own]
    for column in (column for column in columns if all(column != other for _, other in chosen)):
        chosen.append((next(row for row in rows if fits(row, column)), column))
    return chosen


def half(cases, start=0, always=()):
    """Every second case, for a property that mostly rests on shared code. A `start` of 1 gives the others."""
    return [case for at, case in enumerate(cases) if FULL or at % 2 == start or case in always]
