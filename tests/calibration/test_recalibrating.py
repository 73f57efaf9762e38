"""`calibrate FILE` keeps a file's promises, or leaves the file as it was."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import run
from problems import Blobs
from torch import nn

import uqconvert as uq

FILE, ARCH = Path("live.safetensors"), ("--arch", "net.py:net")
STORED = {"max_error": 0.03, "assurance": 0.9, "coverage": 0.8, "per_class": True, "false_alarm": 0.1}


@pytest.fixture
def calibrate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text("from torch import nn\ndef net(): return nn.Linear(6, 4)\n")

    def command(data, *flags, file=FILE):
        np.savez("new.npz", x=data[0].numpy(), y=data[1].numpy())
        return run(capsys, "calibrate", file, "--val", "new.npz", *ARCH, *flags)

    return command


def store(**settings):
    uq.save(uq.calibrate(Blobs().source(), Blobs().data(2000, 1), **settings), FILE)
    return FILE.read_bytes()


def promises(path=FILE):
    found = uq.load(path, base=nn.Linear(6, 4)).calibration
    values, detector = vars(found.policy.guarantees) | vars(found.draws), found.policy.detector
    return {name: values[name] for name in (*STORED, "max_missed", "precision")} | {
        "detector": detector and detector.name
    }


@pytest.mark.parametrize(
    "settings",
    [
        STORED | {"detector": "mahalanobis", "precision": "bfloat16"},
        {"max_missed": 0.2, "false_alarm": None},
        {"coverage": None},
    ],
    ids=str,
)
def test_the_stored_promises_are_kept(calibrate, settings):
    content, before = store(**settings), promises()
    status, _, errors = calibrate(Blobs().data(2000, 2))
    assert status == 0 and promises() == before and FILE.read_bytes() != content and "Keeping" in errors


def test_a_promise_that_is_given_replaces_only_its_own_kind(calibrate):
    store(max_error=0.03, max_missed=0.2)
    assert calibrate(Blobs().data(2000, 2), "--coverage", 0.95)[0] == 0
    assert promises().items() >= {"max_error": 0.03, "max_missed": None, "coverage": 0.95}.items()
    assert calibrate(Blobs().data(2000, 2), "--reset")[0] == 0
    assert promises().items() >= {"max_error": None, "coverage": 0.9}.items()


@pytest.mark.parametrize(
    ("settings", "data", "remedy"),
    [
        ({"max_error": 0.03}, Blobs().data(100, 2), r"at least 131 labelled"),
        ({"max_error": 0.03}, Blobs().data(12, 2), r"at least 131 labelled"),
        ({"max_error": 0.03}, Blobs(distance=1.0).data(600, 2), r"wrong too often|give about \d+"),
        ({}, Blobs().data(30, 2), "at least 38 labelled"),
        (
            {"per_class": True},
            Blobs((0.33, 0.33, 0.33, 0.01)).data(400, 2),
            "at least 18 labelled examples of each",
        ),
        ({}, (Blobs().data(400, 2)[0], Blobs().data(400, 3)[1]), "near chance"),
    ],
)
def test_data_that_cannot_keep_them_leaves_the_file_as_it_was(calibrate, settings, data, remedy):
    content = store(**settings)
    status, out, errors = calibrate(data)
    assert (status, FILE.read_bytes()) == (2, content) and "Saved" not in out
    assert re.search(f"is left as it was.*({remedy})", errors)


def test_the_number_of_labels_that_it_names_is_usually_enough():
    with pytest.warns(uq.UQWarning, match="No answer will be accepted") as seen:
        uq.calibrate(Blobs().source(), Blobs().data(300, 5), max_error=0.01)
    (needed,) = (int(m[1]) for each in seen if (m := re.search(r"about (\d+)", str(each.message))))
    rules = (uq.calibrate(Blobs().source(), Blobs().data(needed, seed), max_error=0.01) for seed in range(20))
    assert needed < 5000 and sum(each.policy.acceptance.threshold is not None for each in rules) >= 12


def test_a_second_run_on_a_checkpoint_treats_its_earlier_file_the_same(calibrate):
    torch.save(Blobs().source().sampler.net.state_dict(), "net.pt")
    assert calibrate(Blobs().data(2000, 1), "--max-error", 0.03, file="net.pt")[0] == 0
    content = (path := Path("net.source.safetensors")).read_bytes()
    assert calibrate(Blobs().data(100, 2), file="net.pt")[0] == 2 and path.read_bytes() == content
    assert calibrate(Blobs().data(2000, 2), file="net.pt")[0] == 0 and promises(path)["max_error"] == 0.03


def test_python_says_when_a_call_drops_the_rule():
    model = uq.calibrate(Blobs().source(), Blobs().data(2000, 1), max_error=0.03)
    with pytest.warns(uq.UQWarning, match="Pass max_error=0.03"):
        uq.calibrate(model, Blobs().data(2000, 2))


@pytest.mark.parametrize("route", ["another file", "other weights", "a conversion"])
def test_no_other_route_replaces_a_file_that_accepts_answers(calibrate, capsys, route):
    content = store(max_error=0.03)
    uq.save(Blobs().source(), "plain.safetensors")
    torch.save(Blobs(distance=3).source().sampler.net.state_dict(), "net.pt")
    if route == "a conversion":
        status = run(capsys, "source", "net.pt", *ARCH, "-o", FILE)[0]
    else:
        file = "plain.safetensors" if route == "another file" else "net.pt"
        status = calibrate(Blobs().data(60, 2), "-o", FILE, file=file)[0]
    assert status == 2 and FILE.read_bytes() == content
