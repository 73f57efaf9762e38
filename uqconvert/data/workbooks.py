"""The rows of an Excel file. openpyxl is imported on first use."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from uqconvert.data.table_formats import reading
from uqconvert.errors import UQError
from uqconvert.messages import listing, warn
from uqconvert.options import require_extra

_KIND = "an Excel workbook"
# XlsxWriter saves 0 for every formula, and with this asks Excel to work them out on opening.
_NOT_CALCULATED = b'fullCalcOnLoad="1"'


def sheet_rows(path: Path) -> Iterator[list[str]]:
    """The first visible sheet that has cells, as text. A formula gives the value that was saved with it."""
    require_extra("tables", "An Excel file", "openpyxl")
    from openpyxl.utils.escape import unescape

    with reading(path, _KIND), closing(_opened(path, data_only=True)) as book:
        sheets = [s for s in book.worksheets if s.sheet_state == "visible" and any(map(any, s.values))]
        if len(sheets) > 1:
            warn(
                f"Only the sheet {sheets[0].title!r} of {path} was read, and not {listing(s.title for s in sheets[1:])}."
            )
        for row in _with_saved_values(path, sheets[0]) if sheets else ():
            # Excel spells a carriage return _x000D_, and openpyxl leaves it so.
            yield ["" if cell.value is None else unescape(str(cell.value)) for cell in row] or [""]


def _opened(path: Path, data_only: bool) -> Any:
    import openpyxl

    with warnings.catch_warnings(action="ignore"):  # Of styles.
        book = openpyxl.load_workbook(path, read_only=True, data_only=data_only, keep_links=False)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some programs write wrong ones.
    return book


def _with_saved_values(path: Path, sheet: Any) -> Iterator[Any]:
    """The sheet's rows. The library gives either values or formulas, so those are read only as far as a cell is in doubt."""
    from openpyxl.cell.read_only import EMPTY_CELL

    with zipfile.ZipFile(path) as archive:
        is_stale = any(
            _NOT_CALCULATED in archive.read(n) for n in archive.namelist() if n.endswith("/workbook.xml")
        )
    unsaved, formulas = (None, 0) if is_stale else (None,), enumerate(_formula_rows(path, sheet.title))
    for number, row in enumerate(sheet.rows):
        # A formula whose value is an empty text has another type.
        if doubtful := [c for c in row if c is not EMPTY_CELL and c.data_type == "n" and c.value in unsaved]:
            written = next(cells for at, cells in formulas if at == number)
            for cell in (cell for cell in doubtful if written[cell.column - 1].data_type == "f"):
                raise UQError(
                    f"{path}, cell {cell.coordinate}, has a formula that was saved without its value.",
                    "Open the file in a spreadsheet program, recalculate it and save it. Or write the values themselves.",
                )
        yield row


def _formula_rows(path: Path, title: str) -> Iterator[Any]:
    with closing(_opened(path, data_only=False)) as book:
        yield from book[title].rows
