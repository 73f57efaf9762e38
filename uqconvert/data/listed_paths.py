"""Find the files that a table lists. It needs no torch."""

from collections.abc import Sequence
from pathlib import Path
from unicodedata import normalize

from uqconvert.data.tables import Table
from uqconvert.errors import UQError

_ROWS_TRIED = 100


def listed_paths(table: Table, column: str, file: Path, usual: Sequence[str], kind: str) -> list[Path]:
    """The paths in a `column` of the table in `file`. Messages call them `kind`.

    They start at the file's folder, at a folder in it that has a `usual` name or the file's, or here.
    """
    names, home = [name.replace("\\", "/") for name in table.texts(column)], file.parent
    for root in (home, *(home / name for name in (*usual, file.stem)), Path()):
        if any(_spelled_on_disk(root, name).is_file() for name in names[:_ROWS_TRIED]):
            return [_spelled_on_disk(root, name) for name in names]
    raise UQError(
        f"The {kind} that {table.source} lists, such as {names[0]}, were not found.",
        "Write their paths relative to the table's folder.",
    )


def _spelled_on_disk(root: Path, name: str) -> Path:
    """macOS stores accents decomposed, and other systems as they were typed."""
    if name.isascii():
        return root / name
    paths = [root / name, *(root / normalize(form, name) for form in ("NFC", "NFD"))]
    return next((path for path in paths if path.is_file()), paths[0])
