import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from specs import data_spec

from uqconvert.data.preprocessing import TablePreprocessing
from uqconvert.data.sources import open_data
from uqconvert.data.tables import read_table
from uqconvert.errors import UQError

CLEAN = "Größe,wind speed,y\n1.5,-0.25,1200\n1234.5,3,1.234\n"
NAMES = ("Größe", "wind speed", "y")
VALUES = np.float32([[1.5, -0.25, 1200], [1234.5, 3, 1.234]])
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED_AS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned": "Größe   wind_speed  y\n   1.5  -0.25   1200\n1234.5   3   1.234\n",
    "decimal commas": GERMAN,
    "thousands": GERMAN.replace("1200", "1.200").replace("1234,5", "1\u00a0234,5"),
    "quoted thousands": CLEAN.replace("1200", '"1,200"'),
    "declared delimiter": "sep=;\n" + GERMAN,
    "windows": ("\ufeff" + CLEAN.replace("\n", "\r\n")).encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "title": "Trial 3, second run\nExported:;today\n\n" + GERMAN,
    "padded title": "Trial 3,,\n" + CLEAN,
    "letter case": CLEAN.upper(),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "row index": ",Größe,wind speed,y\n0,1.5,-0.25,1200\n1,1234.5,3,1.234\n",
    "other order": "y, Größe, wind speed\n1200, 1.5, -0.25\n1.234, 1234.5, 3\n",
    "joined files": CLEAN.replace("1200\n", "1200\nGröße,wind speed,y\n"),
    "bracketed negative": CLEAN.replace("-0.25", "(0.25)"),
    "trailing minus": CLEAN.replace("-0.25", "0.25-"),
    "typeset": CLEAN.replace("-0.25", "\u22120.25").replace("1.5", "\uff11\uff0e\uff15"),
    "fenced": f"```csv\n{CLEAN}```\n",
}


def write(folder, content):
    path = folder / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("expected", [(), ("y",)])
@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, form, expected):
    table = read_table(write(tmp_path, SAVED_AS[form]), expected)
    assert len(table.columns) == 3
    np.testing.assert_array_equal(table.numbers(NAMES), VALUES)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("title\n\na,y\n1,2\n\n3,\n", "row 6, column 'y', is empty"),
        ("a,y\n1,2\n3\n", "row 3, column 'y', is empty"),
        ("a,y\nn/a,2\n", "row 2, column 'a', holds 'n/a'"),
        ("a,y\n1,2\nnan,2\n", "row 3, column 'a', holds 'nan'"),
        ("a,y\n1,1e39\n", "row 2, column 'y', holds '1e39'"),
        ("a,y\n1,2\u00b2\n", "row 2, column 'y'"),
        ("a;y\n1.234;5\n", "may mean 1.234 or 1234"),
        ("a;y\n1,234;5.5\n2,5;1\n", "may mean 1234 or 1.234"),
        ("a,y\n1,5,2,5\n3,5,4,5\n", "row 2, has '2' in column 3, which has no name"),
        ("1,2\n3,4\n", "no header"),
        ("a,a,y\n1,2,3\n", "2 columns named 'a'"),
        ("b,y\n1,2\n", "no column 'a'. It has: b, y"),
        ("a,y\n", "no rows"),
        ("\n", "is empty"),
        ('a,y\n"1,2\n3,4\n', "unclosed quote"),
        (b"PK\x03\x04....", "workbook"),
    ],
)
def test_a_faulty_table_is_explained(tmp_path, content, message):
    with pytest.raises(UQError, match=message):
        read_table(write(tmp_path, content), ["y"]).numbers(["a", "y"])


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.text('ay1.,; "\n\t-', max_size=30))
def test_any_text_gives_numbers_or_a_message(tmp_path_factory, text):
    try:
        table = read_table(write(tmp_path_factory.getbasetemp(), text), ["y"])
        values = table.numbers(table.columns)
    except UQError:
        return
    assert len(values) and np.isfinite(values).all()


def test_the_csv_readers_import_neither_torch_nor_pandas():
    code = "import sys, uqconvert.data.label_files; sys.exit(bool({'torch', 'pandas'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_table_opens_unscaled_and_its_preprocessing_serves_other_files(tmp_path):
    data = open_data(write(tmp_path, GERMAN), data_spec("regression", 1, None, None, target=("Y",)))
    assert data.preprocessing == TablePreprocessing(NAMES[:2], ("y",), None, None)
    spec = data_spec("regression", 1, data.preprocessing, None)
    for each in (data, open_data(write(tmp_path, SAVED_AS["other order"]), spec)):
        [(x, y)] = each.batches(8)
        assert torch.equal(x, torch.tensor(VALUES[:, :2])) and torch.equal(y, torch.tensor(VALUES[:, 2:]))
    assert not open_data(write(tmp_path, "wind speed,Größe\n1,2\n"), spec).labelled


def test_targets_must_be_named_and_fit_the_model(tmp_path):
    with pytest.raises(UQError, match="--target"):
        open_data(write(tmp_path, CLEAN), data_spec("regression", 1, None, None))
    with pytest.raises(UQError, match="2 outputs"):
        open_data(write(tmp_path, CLEAN), data_spec("regression", 2, None, None, ("y",)))


def test_a_table_may_hold_classes(tmp_path):
    path = write(tmp_path, "a,kind\n1,yes\n2,no\n3,Yes\n")
    data = open_data(path, data_spec("binary", 1, None, None, ("kind",)))
    assert data.class_names == ("no", "yes")
    assert next(iter(data.batches(8)))[1].tolist() == [1.0, 0.0, 1.0]


def test_rows_of_any_kind_come_out_in_the_saved_order(tmp_path):
    prepare = TablePreprocessing(("a", "b"), ("y",), (1.0, 2.0), (2.0, 4.0))
    frame = pd.DataFrame({"B": [6], "note": ["text"], "a": [3.0]})
    for rows in (frame, {"b": 6, "a": 3}, write(tmp_path, "b,a\n6,3"), [3, 6], torch.tensor([[3, 6]])):
        assert prepare(rows).dtype == torch.float32 and prepare(rows).tolist() == [[3, 6]]
    x = prepare(frame).requires_grad_()
    prepare.standardise(x).sum().backward()
    assert prepare.standardise(x).tolist() == [[1, 1]] and x.grad.tolist() == [[0.5, 0.25]]
    for rows in (
        [[1, 2, 3]],
        [[1, np.nan]],
        {"a": [1, None], "b": [1, 2]},
        frame.assign(a=np.nan),
        [["x", 1]],
    ):
        with pytest.raises(UQError):
            prepare(rows)
