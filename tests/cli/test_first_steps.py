"""What a newcomer types first, and the remedies that they get."""

from pathlib import Path

import pytest
import speech_models
import text_models
from commands import run
from safetensors.torch import save_file
from toy_detector import NAMES, Grid, scenes, toy_model, write_coco, write_yolo

import uqconvert as uq
from uqconvert import options
from uqconvert.checkpoints.sources import load_source

pytestmark = pytest.mark.filterwarnings("ignore::uqconvert.UQWarning")


@pytest.fixture
def detector(tmp_path, monkeypatch):
    """The words that name a detector's checkpoint."""
    monkeypatch.chdir(tmp_path)
    save_file(Grid().state_dict(), "grid.safetensors")
    Path("net.py").write_text("from toy_detector import Grid")
    Path("names.txt").write_text("\n".join(NAMES))
    return [
        "grid.safetensors",
        "--arch",
        "net.py:Grid",
        "--task",
        "detection",
        "--resizing",
        "none",
        "--classes",
        "names.txt",
    ]


@pytest.mark.parametrize(("write", "name"), [(write_yolo, "data.yaml"), (write_coco, "annotations.json")])
def test_a_file_of_boxes_is_no_table(write, name, detector, capsys):
    file = write(Path("boxes"), scenes(8, 0)) / name
    status, out, errors = run(capsys, "calibrate", *detector, "--val", file)
    assert status == 0 and "On 8 validation examples" in out, errors
    if write is write_coco:
        status, _, errors = run(
            capsys, "source", *detector, "--data", file, "--finetune", 1, "-o", "b.safetensors"
        )
        assert status == 0, errors


def test_a_certified_recall_is_not_overwritten(detector, capsys):
    uq.save(uq.calibrate(toy_model(), scenes(80, 0), min_recall=0.3), "grid.source.safetensors")
    status, _, errors = run(capsys, "source", *detector)
    assert status == 2 and "certified recall" in errors


def test_an_option_that_is_found_by_default_can_be_turned_off(tmp_path, capsys):
    assert "--no-chat" in run(capsys, "calibrate", "--help")[1]
    text_models.folder(folder := tmp_path / "qa", text_models.network("BertForQuestionAnswering"))
    for flag, wanted in (("--unanswerable", True), ("--no-unanswerable", False)):
        status, _, errors = run(capsys, "source", folder, flag, "-o", file := tmp_path / "qa.safetensors")
        assert status == 0 and uq.load(file).task.unanswerable is wanted, errors


def test_an_exported_graph_is_not_called_damaged(tmp_path, capsys):
    (graph := tmp_path / "parts.onnx").write_bytes(b"\x08\x0a\x12\x07pytorch")
    status, _, errors = run(capsys, "predict", graph, tmp_path)
    assert status == 2 and "exported graph" in errors


def test_all_that_transcripts_need_is_asked_for_at_once_and_before_any_work(tmp_path, monkeypatch):
    speech_models.save_ctc(tmp_path)
    model = uq.convert(load_source(str(tmp_path)).net, "source")
    missing = ("soundfile", "soxr", "rapidfuzz")
    monkeypatch.setattr(
        options, "find_spec", lambda name, find=options.find_spec: None if name in missing else find(name)
    )
    with pytest.raises(uq.UQError, match="pip install soundfile soxr rapidfuzz"):
        uq.calibrate(model, tmp_path / "calls")
