"""One table reads the same from every format, whole or in parts."""

import csv
import io
import json
import re
import zipfile
from datetime import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from specs import data_spec

from uqconvert import UQError, UQWarning
from uqconvert.data import tables
from uqconvert.data.label_files import as_label_file
from uqconvert.data.preprocessing import TablePreprocessing
from uqconvert.data.sources import open_data
from uqconvert.data.tables import joined, read_grid, read_parts, read_table
from uqconvert.data.text_tables import read_text_table

FRAME = pd.DataFrame({"b": np.arange(30) / 4, "kind": ["no", "yes"] * 15, "A": np.arange(30)})
FORMS = ["csv", "tsv", "jsonl", "json", "parquet", "xlsx", "frame", "dict", "records", "dataset", "stream"]


def saved(folder, form, frame=FRAME):
    path = folder / f"table.{form}"
    if form in ("dataset", "stream"):
        from datasets import Dataset

        dataset = Dataset.from_dict(frame.to_dict("list"))
        return dataset if form == "dataset" else dataset.to_iterable_dataset()
    if form in ("frame", "dict", "records"):
        return frame if form == "frame" else frame.to_dict("list" if form == "dict" else form)
    {
        "csv": lambda: frame.to_csv(path, index=False),
        "tsv": lambda: frame.to_csv(path, index=False, sep="\t"),
        "jsonl": lambda: frame.to_json(path, orient="records", lines=True),
        "json": lambda: frame.to_json(path, orient="records", indent=1),
        "parquet": lambda: frame.to_parquet(path),
        "xlsx": lambda: frame.to_excel(path, startrow=2, startcol=1),
    }[form]()
    return path


def written(folder, text, name="table.csv"):
    (path := folder / name).write_text(text, encoding="utf-8")
    return path


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(tables, "ROWS_IN_PART", 7)


@pytest.mark.parametrize("form", FORMS)
def test_every_format_gives_the_same_examples(tmp_path, small_parts, form):
    data, known = saved(tmp_path, form), TablePreprocessing(("a", "b"), ("kind",))
    expected = FRAME[["A", "b"]].to_numpy().tolist()
    assert known(data).tolist() == expected
    for spec in (data_spec("binary", 1, known, None), data_spec("binary", 1, None, None, ("kind",))):
        ((x, y),) = (opened := open_data(data, spec)).batches(64)
        order = 1 if opened.preprocessing is known else -1
        assert [row[::order] for row in x.tolist()] == expected and y.tolist() == [0, 1] * 15
    tables, rows = zip(*known.parts(data), strict=True)
    assert len(rows) == 5 and torch.cat(rows).tolist() == expected
    assert [at for table in tables for at in table.positions] == list(range(30))


@pytest.mark.parametrize("form", ["jsonl", "parquet", "frame", "records", "dataset"])
def test_values_keep_their_lists_and_gaps(tmp_path, form):
    columns = {"q": [" Who? ", None], "answers": [["a", "b"], []], "spans": [{"at": [1]}, {"at": [2, 3]}]}
    table = read_text_table(saved(tmp_path, form, pd.DataFrame(columns, dtype=object)))
    assert {name: table.values(name) for name in columns} == columns


def test_a_row_of_a_frame_is_matched_by_its_names():
    known = TablePreprocessing(("a", "b"))
    assert known(FRAME.iloc[2]).tolist() == [[2, 0.5]]
    assert known(pd.Series([3.0, 4.0])).tolist() == [[3, 4]]
    assert TablePreprocessing(("a",))(pd.Series([3.0, 4.0], ["ann", "bob"])).tolist() == [[3], [4]]
    with pytest.raises(UQError, match="no column 'a'"):
        known(pd.Series({"c": 1.0, "d": 2.0}))


def test_dicts_of_tensors_are_not_taken_for_a_table():
    items = [{"a": torch.ones(2) * row, "label": row} for row in range(2)]
    ((x, y),) = open_data(
        items, data_spec("classification", 2, TablePreprocessing(("a", "b")), None)
    ).batches(8)
    assert x["a"].tolist() == [[0, 0], [1, 1]] and y.tolist() == [0, 1]


def test_a_date_is_no_number():
    with pytest.raises(UQError, match="column 'a', holds '2024"):
        read_table(pd.DataFrame({"a": [datetime(2024, 1, 2)]})).numbers(["a"])


def test_a_workbook_names_its_rows_and_the_sheets_that_were_not_read(tmp_path):
    book = openpyxl.Workbook()
    for title, rows in {"Data": [["Trial 3"], [], ["a", "y"], [1, 2], [3, None]], "Notes": [["x"]]}.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    with (
        pytest.warns(UQWarning, match="'Data' .* not Notes"),
        pytest.raises(UQError, match="row 5, column 'y', is empty"),
    ):
        read_table(tmp_path / "a.xlsx").numbers(["a", "y"])


@pytest.mark.parametrize(
    ("saved_as", "is_calculated", "expected"),
    [
        ("><f>A4</f><v/>", False, None),
        ("><f>A4</f><v/>", True, None),
        ("><f>A4</f><v>0</v>", False, None),
        ("><f>A4</f><v>0</v>", True, "0"),
        ("><f>A4</f><v>3</v>", False, "3"),
        (' t="str"><f>A4</f><v/>', True, ""),
        (' s="0">', False, ""),
    ],
)
def test_a_formula_needs_its_saved_value(tmp_path, saved_as, is_calculated, expected):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for row in [["a", "y"], [0, 0], [], [3, "=A4"]]:
        book.active.append(row)
    book.calculation.fullCalcOnLoad = not is_calculated
    book.save(content)
    with zipfile.ZipFile(content) as old, zipfile.ZipFile(path := tmp_path / "a.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, re.sub('(<c r="B4").*?(</c>)', rf"\1{saved_as}\2", old.read(name).decode()))
    if expected is None:
        with pytest.raises(UQError, match="cell B4, has a formula"):
            read_table(path)
    else:
        assert read_table(path).texts("y", allow_empty=True) == ["0", expected]


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.parquet", "as Parquet"), ("a.xlsx", "as an Excel"), ("a.xls", "Save it as .xlsx")],
)
def test_a_file_that_is_not_what_its_name_says_is_explained(tmp_path, name, message):
    with pytest.raises(UQError, match=message):
        read_table(written(tmp_path, "a,y\n1,2\n", name))


@pytest.mark.parametrize("form", ["jsonl", "parquet", "xlsx"])
def test_any_format_may_list_images(tmp_path, form):
    path = saved(tmp_path, form, pd.DataFrame({"label": [1, 0], "file": ["1.png", "2.png"]}))
    listed = as_label_file(path, read_grid(path))
    assert listed.image_column == "file" and listed.table.texts("label") == ["1", "0"]


def test_positions_are_those_of_pandas(tmp_path, small_parts):
    path = written(
        tmp_path, "a,y\n" + "".join(f"{n},1\n" + ["", "\n", ",\n", "a,y\n"][n % 4] for n in range(20))
    )
    table = joined(list(read_parts(path)))
    assert (
        pd.read_csv(path, dtype=str)["a"].iloc[table.positions].tolist()
        == table.texts("a")
        == list(map(str, range(20)))
    )


def test_parts_share_their_decimal_mark(tmp_path, small_parts):
    known = TablePreprocessing(("a", "b"))
    path = written(tmp_path, "a\tb\n1,5\t2\n" + "1.200\t3\n" * 20)
    assert torch.cat([rows for _, rows in known.parts(path)]).tolist() == [[1.5, 2]] + [[1200, 3]] * 20
    with pytest.raises(UQError, match="row 22, column 'a', has a decimal comma"):
        list(known.parts(written(tmp_path, "a\tb\n" + "1.200\t3\n" * 20 + "1,5\t2\n")))


def test_a_part_is_given_before_the_rest_is_read(tmp_path, small_parts):
    parts = read_parts(written(tmp_path, "a,y\n" + "1,2\n" * 300 + "1,2,3\n"))
    assert len(next(parts)) == 6
    with pytest.raises(UQError, match="row 302, has '3' in column 3"):
        list(parts)


def test_each_name_of_a_wide_table_is_compared_a_fixed_number_of_times(tmp_path, monkeypatch):
    calls, plain = [], tables.plain
    monkeypatch.setattr(tables, "plain", lambda name: calls.append(name) or plain(name))
    names = [f"Gene {number}" for number in range(500)]
    path = written(tmp_path, ",".join([*names, "y"]) + "\n" + ("1," * 500 + "2\n") * 3)
    opened = open_data(path, data_spec("regression", 1, None, None, ("y",)))
    assert opened.preprocessing.columns == tuple(names) and len(calls) < 30 * 500


CELLS = st.text('ab ,;|\t"\n', max_size=12).map(lambda text: f"a {text} b")


@pytest.mark.filterwarnings("ignore:.*stray quotation mark")
@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(CELLS, min_size=1, max_size=5), st.sampled_from(",;\t|"), st.sampled_from([1, -1, 0]))
def test_texts_come_back_as_the_csv_module_wrote_them(tmp_path_factory, texts, delimiter, order):
    # In a TSV file, quoted lines that each have a row's tabs count as rows.
    texts = [each.replace("\t", "") if delimiter == "\t" and "\n" in each else each for each in texts]
    rows, text = [["tweet", "mood"], *([each, "1"] for each in texts)], io.StringIO()
    rows = [row[::order] if order else row[:1] for row in rows]
    csv.writer(text, delimiter=delimiter if order else ",", lineterminator="\n").writerows(rows)
    path = written(tmp_path_factory.getbasetemp(), text.getvalue())
    assert read_text_table(path, ["tweet"]).texts("tweet") == texts


@pytest.mark.parametrize("expected", [(), ("message",)])
@pytest.mark.parametrize("cell", ["question", "Review", "label"])
@pytest.mark.parametrize("header", ["message", "message,intent"])
def test_a_cell_that_says_a_usual_name_is_no_header(tmp_path, header, cell, expected):
    rows = (
        ["a bad film,complaint", f"a good one,{cell}", "fine,thanks"]
        if "," in header
        else ["a film", cell, "fine"]
    )
    table = read_text_table(written(tmp_path, "\n".join([header, *rows])), expected)
    assert table.columns == tuple(header.split(",")) and len(table) == 3


@pytest.mark.parametrize("title", ["Reviews\n", "Reviews, May\n", "Reviews, May\nBy: A; B\n\n"])
@pytest.mark.parametrize("delimiter", [",", "\t", ";", "; "])
def test_a_title_above_texts_is_left_out(tmp_path, title, delimiter):
    path = written(tmp_path, title + "text,label\na film,1\nthe story,0\n".replace(",", delimiter))
    assert read_text_table(path).texts("text") == ["a film", "the story"]


def test_unquoted_commas_do_not_make_a_title_of_the_header(tmp_path):
    with pytest.raises(UQError, match="row 2, has 'very good' in column 2"):
        read_text_table(written(tmp_path, "review\ngood, very good\nbad, very bad\n"))


def test_a_header_in_doubt_is_named(tmp_path):
    with pytest.raises(UQError, match="may be row 1, or row 3, which holds 'question'"):
        read_text_table(written(tmp_path, "tweet\na film\nQuestion\nfine\n"), ["question"])
    assert read_text_table(written(tmp_path, "My texts\n\nquestion\nfine\n"), ["question"]).row_numbers == [4]


@pytest.mark.parametrize("end", ['a "good one,1\n', "good one,1\n"])
def test_a_stray_quote_is_named_with_its_row(tmp_path, end):
    with pytest.raises(UQError, match="row 3, has an unclosed quote"):
        read_text_table(written(tmp_path, f'text,label\nfine,1\n"a film,1\nbad,0\n{end}'))


def test_two_stray_quotes_in_a_lone_column_are_not_passed_over(tmp_path):
    merged, bare = '"a film\nbad\nthe 12"\n', 'a "good" one\n'
    with pytest.warns(UQWarning, match="row 3, has a quoted cell of 3 lines"):
        assert len(read_text_table(written(tmp_path, f'text\n"a ""good"" one"\n{merged}'))) == 2
        for rows in (bare + merged, merged + bare):
            with pytest.raises(UQError, match="quotation marks belong to the texts"):
                read_text_table(written(tmp_path, f"text\n{rows}"))


def test_quotes_that_may_hide_rows_are_reported_and_others_are_kept(tmp_path):
    with pytest.warns(UQWarning, match="row 2, has a quoted cell of 3 lines"):
        read_text_table(written(tmp_path, 'text,score\n"a film,7\nbad,2\ngood one",9\n'))
    table = read_text_table(written(tmp_path, 'text,label\n"Fine" is a word,1\n"good, fine" ,0\n'))
    assert table.texts("text") == ['"Fine" is a word', "good, fine"]


@pytest.mark.parametrize("name", ["a.tsv", "a.csv"])
def test_a_ragged_tsv_file_keeps_its_labels_out_of_the_text(tmp_path, name):
    start = 'text\tlabel\ngood, fine\t1\n"bad, dull\nok, so so\t0\n'
    with pytest.warns(UQWarning, match="row 3, has 1 of 2 cells"):
        table = read_text_table(written(tmp_path, start, name))
    assert table.texts("text") == ["good, fine", '"bad, dull', "ok, so so"]
    assert table.values("label") == ["1", "", "0"]
    with pytest.raises(UQError, match="row 5, has '1' in column 3"), pytest.warns(UQWarning):
        read_text_table(written(tmp_path, start + "a\ttab\t1\n", name))


def test_a_key_may_be_missing_from_a_whole_part(tmp_path, small_parts):
    lines = [{"text": "a", "label": 1}] + [{"text": "b"}] * 10
    path = written(tmp_path, "\n".join(map(json.dumps, lines)), "a.jsonl")
    assert joined(list(read_parts(path))).texts("label", allow_empty=True) == ["1"] + [""] * 10
