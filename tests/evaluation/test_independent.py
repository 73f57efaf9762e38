"""`drift` and an audit take one input of each group."""

import json
import os
import threading
from pathlib import Path

import networks
import numpy as np
import pandas as pd
import pytest
import speech_models
import text_models
import torch
from commands import run
from networks import filled, mlp, small_cnn
from PIL import Image
from torch import nn

import uqconvert as uq

pytestmark = pytest.mark.filterwarnings("error:The model was calibrated in groups")
COLUMNS = list("abcdef")


def visits(patients, each, seed):
    """A patient's rows are nearly the same."""
    dice = np.random.default_rng(seed)
    x = dice.normal(size=(patients, 6)).repeat(each, 0) + 0.01 * dice.normal(size=(patients * each, 6))
    return pd.DataFrame(x, columns=COLUMNS).assign(
        patient=np.arange(patients).repeat(each), y=x[:, :4].argmax(1)
    )


@pytest.fixture(scope="module")
def clinic():
    model = uq.convert(filled(mlp()), "source", preprocessing={"columns": COLUMNS})
    return uq.calibrate(model, visits(600, 2, 0), target="y", groups="patient")


def parts(root, count, seed):
    dice = np.random.default_rng(seed)
    for number in range(count):
        (folder := root / "abcd"[number % 4] / f"part{number}").mkdir(parents=True)
        pixels = dice.integers(250, size=(8, 8, 3), dtype=np.uint8)
        for camera in range(2):
            Image.fromarray(pixels + camera).save(folder / f"{camera}.png")
    return root


def test_related_inputs_raise_no_more_false_alarms(clinic):
    days = [visits(30, 12, seed) for seed in range(1, 21)]
    assert sum(uq.drift(clinic, day)["drifted"] for day in days) <= 2
    assert sum(uq.drift(clinic, day, groups="rows")["drifted"] for day in days) >= 10
    days[0][COLUMNS] *= 4
    assert uq.drift(clinic, days[0])["drifted"]


def test_an_audit_has_one_random_row_of_each_group_at_its_own_position(clinic, tmp_path):
    day = visits(60, 4, 1)
    day.to_csv(file := tmp_path / "day.csv", index=False)
    day[:120].to_csv(first := tmp_path / "first.csv", index=False)
    day[120:].to_csv(second := tmp_path / "second.csv", index=False)
    found = uq.rank(clinic, file, "audit")
    rows = [each["index"] for each in found]
    assert sorted(day.patient[rows]) == list(range(60)) and {row % 4 for row in rows} == {0, 1, 2, 3}
    assert [each["input"] for each in found] == [f"{file}:{row + 1}" for row in rows]
    x = torch.tensor(day[COLUMNS].to_numpy(), dtype=torch.float32)
    for data, groups in (([first, second], None), (day[COLUMNS], day.patient), (x, day.patient)):
        assert sorted(
            day.patient[[each["index"] for each in uq.rank(clinic, data, "audit", groups=groups)]]
        ) == list(range(60))
    with pytest.raises(uq.UQError, match="groups is for an audit"):
        uq.rank(clinic, file, "unfamiliar", groups="patient")


def test_groups_that_cannot_be_found_are_not_guessed(clinic):
    day = visits(5, 10, 1)
    for data, cause in ((day, "as only 5"), (day[COLUMNS], "names no column")):
        with pytest.warns(uq.UQWarning, match=cause):
            assert uq.drift(clinic, data)["examples"] == 50
    assert uq.drift(clinic, day, groups="patient")["examples"] == 5
    assert uq.drift(clinic, visits(5, 1, 1))["examples"] == 5
    with pytest.raises(uq.UQError, match="names no column"):
        uq.drift(clinic, day, groups="ward")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="It has no named pipes.")
def test_a_pipe_is_read_once(clinic, tmp_path):
    os.mkfifo(pipe := tmp_path / "day.csv")
    threading.Thread(target=pipe.write_text, args=[visits(30, 2, 1).to_csv(index=False)], daemon=True).start()
    with pytest.warns(uq.UQWarning, match="calibrated in groups"):
        assert uq.drift(clinic, pipe)["examples"] == 60


def test_texts_and_recordings_have_groups_too(tmp_path):
    reviews = pd.DataFrame(text_models.reviews(80), columns=["text", "label"])
    model = uq.calibrate(
        uq.convert(text_models.network(), "source", tokenizer=text_models.tokenizer()), reviews
    )
    found = uq.rank(model, reviews.assign(author=np.arange(80) // 8), "audit", groups="author")
    assert sorted(each["index"] // 8 for each in found) == list(range(10))
    assert all(each["input"] == reviews.text[each["index"]] for each in found)

    paths = speech_models.write_recordings(tmp_path / "clips", 6)
    table = speech_models.write_table(tmp_path / "calls.csv", paths, speaker=list("aabbcc"))
    net = nn.Sequential(nn.Linear(4000, 4), nn.ReLU(), nn.Linear(4, 2))
    model = uq.convert(net, "source", preprocessing={"sample_rate": 16000, "seconds": 0.25})
    with pytest.warns(uq.UQWarning, match="cut"):
        found = uq.rank(model, table, "audit", groups="speaker")
    assert sorted(paths.index(Path(each["input"])) // 2 for each in found) == [0, 1, 2]


def test_the_commands_follow_a_calibration_by_folder(tmp_path, capsys):
    model = uq.convert(filled(small_cnn()), "source", preprocessing={"input_size": 8})
    uq.save(
        uq.calibrate(model, parts(tmp_path / "val", 80, 0), groups="folder"),
        file := tmp_path / "m.safetensors",
    )
    given = (
        file,
        parts(today := tmp_path / "today", 24, 1),
        "--arch",
        f"{networks.__file__}:small_cnn",
        "--json",
    )
    assert json.loads(run(capsys, "drift", *given)[1])["examples"] == 24
    assert json.loads(run(capsys, "drift", *given, "--groups", "rows")[1])["examples"] == 48
    _, out, errors = run(capsys, "rank", *given, "--by", "audit")
    files, listed = sorted(today.rglob("*.png")), list(map(json.loads, out.splitlines()))
    assert (
        len({Path(each["input"]).parent for each in listed}) == len(listed) == 24
        and "audit/defect/part17" in errors
    )
    assert {each["input"] for each in listed} <= set(map(str, files))
    pd.DataFrame({"file": files}).to_csv(table := tmp_path / "today.csv", index=False)
    assert uq.drift(model, table)["examples"] == 24
