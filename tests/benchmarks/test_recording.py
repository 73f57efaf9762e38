"""A run records its tables, and the docs show what is recorded."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks import __main__ as suite
from benchmarks.harness import pages
from benchmarks.harness.tables import print_table

PAGES = [pages.ROOT / "README.md", *sorted((pages.ROOT / "docs").rglob("*.md"))]
TABLE = [["Model", "NLL", "Cost", "NLL"], ["a", "0.1", "1", "0.3"], ["b|c", "0.2", "", "0.4"]]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_show_the_recorded_results(page):
    assert page.read_text() == pages.refreshed(page), "Run `python -m benchmarks --update-docs`."


@pytest.fixture
def record(tmp_path, monkeypatch):
    """Runs a benchmark with `--record made`, in a checkout that is `tmp_path`."""
    monkeypatch.setattr(pages, "RECORDED", tmp_path)
    monkeypatch.setattr(pages, "ROOT", tmp_path)

    def run(body=lambda _: print_table(TABLE[0], iter(TABLE[1:]))):
        module = SimpleNamespace(
            add_arguments=lambda parser: parser.add_argument("data", type=Path), run=body
        )
        monkeypatch.setattr(suite, "import_module", lambda _: module)
        suite.main(["uci", f"{tmp_path}/", "--record", "made"])
        return json.loads((tmp_path / "made.json").read_text())

    return run


def test_a_run_is_recorded_without_its_paths(record):
    made = record()
    assert made["command"] == "python -m benchmarks uci DATA --record made"
    assert made["tables"] == {"1": TABLE} and made["machine"]["threads"] >= 1


def test_a_run_that_fails_or_prints_nothing_keeps_the_old_record(record, tmp_path):
    before = record()
    with pytest.raises(ZeroDivisionError):
        record(lambda _: [print_table(["Model"], []), 1 / 0])
    with pytest.raises(SystemExit, match="no table"):
        record(lambda _: None)
    assert json.loads((tmp_path / "made.json").read_text()) == before


@pytest.mark.parametrize(
    ("option", "shown", "expected"),
    [
        ("", [], TABLE),
        ("", [["Model", "Cost"], ["a", "9"]], [["Model", "Cost"], ["a", "1"], ["b|c", ""]]),
        ("some-rows ", [["Model", "NLL", "NLL"], ["b|c"]], [["Model", "NLL", "NLL"], ["b|c", "0.2", "0.4"]]),
    ],
)
def test_a_page_shows_the_rows_and_columns_that_it_names(record, tmp_path, option, shown, expected):
    def page(table):
        rows = [table[0], ["---"] * len(table[0]), *table[1:]] if table else []
        return "\n".join(
            [f"Before\n\n<!-- results: made 1 {option}-->", *map(pages.line_of, rows), "\nAfter\n"]
        )

    record()
    (tmp_path / "README.md").write_text(page(shown))
    suite.main(["--update-docs"])
    assert (tmp_path / "README.md").read_text() == page(expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("other 1 -->", "other.json"),
        ("made 2 -->", "no table '2'"),
        ("made 1 all -->", "only 'some-rows'"),
        ("made 1 -->\n| ECE |", "no column 'ECE'"),
        ("made 1 some-rows -->\n| Model |\n| --- |\n| d |", "no rows ..d"),
    ],
)
def test_what_was_not_recorded_is_refused(record, tmp_path, text, cause):
    record()
    (tmp_path / "README.md").write_text(f"<!-- results: {text}\n")
    with pytest.raises(ValueError, match=f"README.md.*{cause}"):
        suite.main(["--update-docs"])
