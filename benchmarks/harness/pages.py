"""Makes the tables of the docs from the JSON files in benchmarks/recorded.

A line `<!-- results: FILE TABLE -->` marks the table below it. That table's headings choose the columns.
After `<!-- results: FILE TABLE some-rows -->`, its first cells choose the rows too. A marker with no table
below it gets the whole recorded table.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
RECORDED = ROOT / "benchmarks" / "recorded"
MARKED = re.compile(r"^(<!-- results:(.*)-->)\n?((?:\|.*\n?)*)", re.MULTILINE)

Table = list[list[str]]  # the headings, then the rows


def line_of(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def cells_of(line: str) -> list[str]:
    return [cell.strip().replace(r"\|", "|") for cell in re.split(r"(?<!\\)\|", line)[1:-1]]


def write_record(name: str, about: dict[str, Any], tables: dict[str, Table]) -> None:
    text = json.dumps({**about, "tables": tables}, indent=2, ensure_ascii=False)
    # With one line for each row, a diff shows which rows changed.
    text = re.sub(
        r'\[\n(?: +".*\n)+ +\]', lambda row: json.dumps(json.loads(row[0]), ensure_ascii=False), text
    )
    (RECORDED / f"{name}.json").write_text(text + "\n", encoding="utf-8")


def selected(recorded: Table, shown: Table, some_rows: bool) -> Table:
    """The part of the recorded table that a page shows."""
    header, *rows = recorded
    unused, columns = dict(enumerate(header)), []
    for heading in shown[0]:
        if heading not in unused.values():
            raise ValueError(f"there is no column '{heading}' among {header}")
        columns.append(next(index for index, each in unused.items() if each == heading))
        del unused[columns[-1]]
    rows = [[row[index] for index in columns] for row in rows]
    if some_rows:
        names = dict.fromkeys(row[0] for row in shown[1:])
        if missing := names.keys() - {row[0] for row in rows}:
            raise ValueError(f"there are no rows {sorted(missing)}")
        rows = [row for name in names for row in rows if row[0] == name]
    return [shown[0], *rows]


def _table(marked: re.Match[str]) -> str:
    name, key, *option = marked[2].split()
    if option not in ([], ["some-rows"]):
        raise ValueError("only 'some-rows' may follow the file and the table")
    tables = json.loads((RECORDED / f"{name}.json").read_text(encoding="utf-8"))["tables"]
    if key not in tables:
        raise ValueError(f"there is no table '{key}' among {list(tables)}")
    shown = [cells_of(line) for number, line in enumerate(marked[3].splitlines()) if number != 1]
    header, *rows = selected(tables[key], shown or tables[key], bool(option))
    return "".join(f"{line_of(row)}\n" for row in (header, ["---"] * len(header), *rows))


def refreshed(page: Path) -> str:
    """The page's text, with each marked table made from its record."""

    def replace(marked: re.Match[str]) -> str:
        try:
            return f"{marked[1]}\n{_table(marked)}"
        except (ValueError, FileNotFoundError) as error:
            raise ValueError(f"{page.name}, {marked[1]}: {error}") from None

    return MARKED.sub(replace, page.read_text(encoding="utf-8"))


def update_docs() -> None:
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))):
        if (text := refreshed(page)) != page.read_text(encoding="utf-8"):
            page.write_text(text, encoding="utf-8")
            print(f"Updated {page.relative_to(ROOT)}")
