"""Find a table's header, which may stand below a title."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from uqconvert.data.names import plain
from uqconvert.errors import UQError
from uqconvert.messages import listing

_SAMPLE_ROWS = 200
_NUMBER = re.compile(r"[-+\d.,eE]*\d[.,]?")


def header_position(grid: Any, source: str, expected: Sequence[str], usual: Sequence[str]) -> int:
    """The first row of the DataFrame `grid` that is as wide as most, unless known names show that it belongs to a title."""
    cells, numbers = grid.head(_SAMPLE_ROWS).to_numpy(), grid.index[:_SAMPLE_ROWS].tolist()
    rows = cells[:, (cells != "").any(0)].tolist()
    widths = [sum(map(bool, row)) for row in rows]
    common = max(Counter(widths).items(), key=lambda pair: pair[::-1])[0]
    # A saved row index has no name, so its header is one cell short.
    full = next(at for at, row in enumerate(rows) if widths[at] + (not row[0]) >= common)
    wanted, known = set(map(plain, expected)), set(map(plain, (*expected, *usual)))
    names = [set(map(plain, row)) for row in rows[: full + 10]]

    def is_header(at: int) -> bool:
        """A cell of data may happen to say "question", so one name alone does not make a title of the rows above."""
        if at <= full or at + 1 == len(rows):
            return at <= full
        blanks_above, blanks_below = numbers[at] - numbers[at - 1], numbers[at + 1] - numbers[at]
        heads_numbers = any(
            plain(name) in known and _NUMBER.fullmatch(below)
            for name, below in zip(rows[at], rows[at + 1], strict=True)
        )
        return len(names[at] & known) > 1 or blanks_above > blanks_below or heads_numbers

    if hits := [at for at, row in enumerate(names) if row & wanted]:
        if headers := list(filter(is_header, hits)):
            return max(headers, key=lambda at: (len(names[at] & wanted), widths[at]))
        if len(hits) == 1:
            raise UQError(
                f"The header of {source} may be row {numbers[full]}, or row {numbers[hits[0]]}, "
                f"which holds {listing(map(repr, names[hits[0]] & wanted))}.",
                "Put a blank row below a title, or name the right column with --text or --target.",
            )
    if headers := [at for at, row in enumerate(names) if row & known and is_header(at)]:
        return next((at for at in headers if at >= full), headers[-1])
    if all(_NUMBER.fullmatch(cell) for cell in rows[full] if cell):
        raise UQError(
            f"{source} has no header: row {numbers[full]} holds only numbers.",
            "Put a name above every column.",
        )
    return full
