"""An export takes other lengths and sizes than its example's, or says that it does not."""

import json
from pathlib import Path

import onnxruntime
import pytest
import torch
from grids import FULL
from text_models import backend, network, reviews, tagger
from tokenizers import Tokenizer
from torch import nn

import uqconvert as uq

# ONNX is translated from the same captured program.
ENDINGS = ["onnx", *["pt2"] * FULL]
TEXTS = [
    "fine",
    "Annas met in Parisville and the story was very dull and the film was a bad story " * 2,
    "a film",
]


def exported(path, x):
    tensors = list(x.values()) if isinstance(x, dict) else [x]
    if path.suffix == ".pt2":
        return torch.export.load(path).module()(*tensors)
    session = onnxruntime.InferenceSession(path)
    values = session.run(
        None, {end.name: t.numpy() for end, t in zip(session.get_inputs(), tensors, strict=True)}
    )
    return {end.name: torch.from_numpy(v) for end, v in zip(session.get_outputs(), values, strict=True)}


def assert_same(path, model, x, **choices):
    prediction = model.predict(x, **choices)
    for name, values in exported(path, x).items():
        torch.testing.assert_close(values, getattr(prediction, name), atol=1e-3, rtol=1e-2)


@pytest.mark.filterwarnings("ignore:.*(barely better|No answer|cover)")
def test_decisions_on_text_of_any_length_with_the_tokenizer_in_the_file(tmp_path):
    model = uq.convert(network(num_hidden_layers=1), "source", tokenizer=backend())
    uq.export(uq.calibrate(model, reviews(100)), path := tmp_path / "a.onnx", decisions=True)
    for texts in (TEXTS, TEXTS[:1]):
        assert_same(path, model, model.preprocess(texts))
    session = onnxruntime.InferenceSession(path)
    assert {tuple(end.shape) for end in session.get_inputs()} == {("batch", "length")}
    stored = json.loads(session.get_modelmeta().custom_metadata_map["uqconvert"])["tokenizer.json"]
    assert Tokenizer.from_str(stored).encode("fine").ids == [2, 8, 3]


@pytest.mark.parametrize("ending", ENDINGS)
def test_dropout_on_tokens_of_any_length_from_an_example_without_padding(tmp_path, ending):
    model = uq.convert(tagger(num_hidden_layers=1), "mc-dropout", tokenizer=backend())
    uq.export(model, path := tmp_path / f"a.{ending}", model.preprocess("fine"), samples=2)
    assert_same(path, model, model.preprocess(TEXTS), samples=2)


def test_a_file_with_noise_for_each_token_says_that_its_length_is_fixed(tmp_path):
    model = uq.load(Path(__file__).parents[1] / "saved/jobs/transformers-text.safetensors")
    with pytest.warns(uq.UQWarning, match=r"takes only inputs of \[batch, \d+\].*convert it again"):
        uq.export(model, tmp_path / "a.pt2", samples=2)
    assert_same(tmp_path / "a.pt2", model, model.probe_inputs().kwargs, samples=2)


def images(*head):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3), *head)


@pytest.mark.parametrize("ending", ENDINGS)
def test_images_of_any_size(tmp_path, ending):
    net = images(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))
    model = uq.convert(net, "abnn", example_input=torch.randn(2, 3, 24, 24))
    uq.export(model, path := tmp_path / f"a.{ending}", samples=2, dynamic_size=True)
    assert_same(path, model, torch.randn(3, 3, 41, 18), samples=2)


@pytest.mark.parametrize(
    ("head", "method", "message"),
    [
        ((nn.Flatten(), nn.Linear(324, 3)), "source", "only images of 24 x 24"),
        ((nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.Flatten()), "mc-dropout", "noise='channel'"),
    ],
)
def test_a_size_that_cannot_be_open_is_refused(tmp_path, head, method, message):
    model = uq.convert(images(*head), method, example_input=torch.randn(2, 3, 24, 24))
    with pytest.raises(uq.UQError, match=message):
        uq.export(model, tmp_path / "a.pt2", samples=2, dynamic_size=True)
    assert not list(tmp_path.iterdir())
