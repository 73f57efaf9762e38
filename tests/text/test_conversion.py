"""Networks that read text: their tokenizers, their padding, their heads, and those that are refused."""

import copy
import logging
import shutil

import pytest
import torch
import torchvision
import transformers
from grids import FULL, half
from method_table import CASES, fit
from text_models import backend, folder, network, reviews, tagger, tokenizer
from torch import nn
from torch.nn import functional as F

import uqconvert as uq
from uqconvert.checkpoints.sources import load_source

TEXTS = ["a good film", "the story was very dull and the film was a bad story", "fine"]
# They need one input tensor, and BatchNorm.
REFUSED = ("mimo", "mcbn")
ON_TEXT = [name for name, case in CASES.items() if "vit" in case.networks and (FULL or name == case.method)]


def test_a_list_of_texts_becomes_the_batch_that_transformers_makes():
    model = uq.convert(network(), "mc-dropout", tokenizer=tokenizer())
    pairs = list(zip(TEXTS, reversed(TEXTS), strict=True))
    for texts in (TEXTS, pairs):
        ours, theirs = model.preprocess(texts), tokenizer()(texts, padding=True, return_tensors="pt")
        assert ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)


def test_the_tokenizer_comes_with_the_model_and_is_saved_in_the_file(tmp_path):
    net = transformers.AutoModelForSequenceClassification.from_pretrained(folder(tmp_path / "m", network()))
    model = uq.convert(net, "mc-dropout")
    uq.save(model, tmp_path / "a.safetensors")
    shutil.rmtree(tmp_path / "m")
    loaded = uq.load(tmp_path / "a.safetensors")
    assert loaded.preprocessing == model.preprocessing and loaded.preprocessing.max_length == 40
    assert torch.equal(
        loaded.predict(loaded.preprocess(TEXTS)).probs, model.predict(model.preprocess(TEXTS)).probs
    )
    assert copy.deepcopy(loaded).preprocess("fine")["input_ids"].tolist() == [[2, 8, 3]]


@pytest.mark.parametrize("form", ["folder", "file", "tokenizers"])
def test_a_tokenizer_can_be_given_in_several_forms(tmp_path, form):
    backend().save(str(tmp_path / "tokenizer.json"))
    given = {
        "folder": folder(tmp_path / "m", network()),
        "file": tmp_path / "tokenizer.json",
        "tokenizers": backend(),
    }
    model = uq.convert(network(), "mc-dropout", tokenizer=given[form])
    assert model.preprocess(["fine"])["input_ids"].tolist() == [[2, 8, 3]]


def test_a_folder_without_a_tokenizer_gives_none_and_text_is_refused(tmp_path):
    network().save_pretrained(tmp_path)
    model = uq.convert(load_source(str(tmp_path)).net, "mc-dropout")
    assert model.preprocessing is None
    for use in (model.preprocess, lambda texts: uq.calibrate(model, texts)):
        with pytest.raises(uq.UQError, match="tokenizer") as error:
            use(TEXTS)
        assert "input-size" not in str(error.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"preprocessing": {"input_size": 224}}, "reads text"),
        ({"tokenizer": backend(), "preprocessing": {"max_length": 41}}, "at most the model's own, 40"),
        ({"tokenizer": str.split}, "cannot be stored as data"),
        ({"tokenizer": backend(), "text": ("a", "b", "c")}, "one column, or two"),
    ],
)
def test_settings_that_do_not_fit_text_are_refused(settings, message):
    with pytest.raises(uq.UQError, match=message):
        uq.convert(network(), "mc-dropout", **settings)


def test_another_models_tokenizer_is_refused():
    with pytest.raises(uq.UQError, match="embeddings for only 20"):
        uq.convert(network(vocab_size=20, max_position_embeddings=20), "mc-dropout", tokenizer=backend())


@pytest.mark.parametrize("name", ["Roberta", "DistilBert", "GPT2"])
def test_other_families_take_their_longest_text_and_any_padding(name):
    model = uq.convert(network(f"{name}ForSequenceClassification"), "mc-dropout", tokenizer=backend())
    with pytest.warns(uq.UQWarning, match="were cut"):
        together = model.predict(model.preprocess(["a good film", "bad " * 100]))
    assert torch.allclose(together.probs[:1], model.predict(model.preprocess("a good film")).probs, atol=1e-5)


class Recurrent(nn.Module):
    """It reads the last position, as XLNet does, and has the batch on axis 1 inside."""

    def __init__(self, masks=True):
        super().__init__()
        self.embed, self.drop, self.head = nn.Embedding(40, 8), nn.Dropout(0.3), nn.Linear(8, 2)
        self.masks = masks

    def forward(self, input_ids, attention_mask):
        x = self.drop(self.embed(input_ids.T))
        return self.head(x[-1] + (x * attention_mask.T[..., None] if self.masks else x).sum(0))


def test_padding_goes_on_the_side_where_the_network_ignores_it():
    model = uq.convert(Recurrent(), "mc-dropout", tokenizer=backend())
    assert model.preprocessing.padding_side == "left"
    together, alone = (model.predict(model.preprocess(texts)).probs[0] for texts in (TEXTS, TEXTS[:1]))
    assert torch.allclose(together, alone, atol=1e-5)


def test_a_network_that_reads_its_padding_always_gets_the_same(tmp_path):
    with pytest.raises(uq.UQError, match="Padding changes this network's own result.*max_length"):
        uq.convert(Recurrent(masks=False), "mc-dropout", tokenizer=backend())
    model = uq.convert(
        Recurrent(masks=False), "mc-dropout", tokenizer=backend(), preprocessing={"max_length": 24}
    )
    uq.save(model, tmp_path / "m.safetensors")
    model = uq.load(tmp_path / "m.safetensors", base=Recurrent(masks=False))
    assert model.preprocess(TEXTS[:1])["input_ids"].shape == (1, 24)
    together, alone = (model.predict(model.preprocess(texts)).probs[0] for texts in (TEXTS, TEXTS[:1]))
    assert torch.allclose(together, alone, atol=1e-5)


@pytest.mark.filterwarnings("ignore::uqconvert.UQWarning")
@pytest.mark.parametrize("name", half(ON_TEXT, 1, (*REFUSED, "abnn", "moments", "laplace")))
def test_every_method_learns_from_text_and_padding_changes_nothing(tmp_path, name):
    case = CASES[name]
    if case.method in REFUSED:
        with pytest.raises(uq.UQError):
            uq.convert(network(), case.method, tokenizer=backend(), **case.options)
        return
    model = fit(
        uq.convert(network(), case.method, tokenizer=backend(), **case.options_for(network())), reviews(48)
    )
    together = model.predict(model.preprocess(TEXTS))
    uq.save(model, tmp_path / "a.safetensors")
    alone = (loaded := uq.load(tmp_path / "a.safetensors")).predict(loaded.preprocess(TEXTS[:1]))
    assert together.epistemic.max() > 0
    for field in ("probs", "epistemic"):
        assert torch.allclose(getattr(together, field)[:1], getattr(alone, field), atol=1e-5)


@pytest.mark.parametrize("choices", [{}, {"fast": False}, {"per_input": True}])
@pytest.mark.parametrize("length", [1, 7, 40])
def test_padding_changes_nothing_whatever_the_example_was(choices, length):
    ids = torch.randint(1, 30, (4, 40), generator=torch.Generator().manual_seed(0))
    example, x = ({"input_ids": ids[:, :n], "attention_mask": torch.ones(4, n).long()} for n in (length, 7))
    model = uq.convert(network(), "mc-dropout", example_input=example)
    padded = {name: F.pad(value, (0, 5)) for name, value in x.items()}
    assert torch.allclose(model.sample(x, **choices), model.sample(padded, **choices), atol=1e-4)


@pytest.mark.parametrize("name", ["BertModel", "BertForMaskedLM"])
def test_an_encoder_gets_a_head_that_learns_and_is_saved(tmp_path, name):
    net = network(name, initializer_range=0.05)
    with pytest.raises(uq.UQError, match=f"{name} is .*not classes.*--num-classes"):
        uq.convert(net, "mc-dropout", tokenizer=backend())
    before = copy.deepcopy(net.state_dict())
    model = uq.convert(net, "mc-dropout", tokenizer=backend(), num_classes=2)
    uq.finetune(
        model, reviews(200), 10, optimizer="adam", lr=0.005, batch_size=16, precision=None, progress=False
    )
    uq.save(model, tmp_path / "a.safetensors")
    loaded = uq.load(tmp_path / "a.safetensors")
    assert loaded.class_names == ("negative", "positive")
    assert uq.evaluate(loaded, reviews(50, seed=1))["model"]["accuracy"] > 0.9
    torch.testing.assert_close(net.state_dict(), before)


@pytest.mark.parametrize(
    ("net", "task"),
    [
        (tagger, "tokens"),
        (lambda: network(problem_type="multi_label_classification"), "multilabel"),
        (lambda: network(labels=["score"], problem_type="regression"), "regression"),
    ],
)
def test_a_class_that_names_its_task_sets_it(caplog, net, task):
    with caplog.at_level(logging.INFO, "uqconvert"):
        assert uq.convert(net(), "mc-dropout").task.name == task
    assert f"The task is {task}" in caplog.text


@pytest.mark.parametrize(
    ("net", "what"),
    [
        (
            lambda: torchvision.models.detection.maskrcnn_resnet50_fpn(weights_backbone=None),
            "detector of masks",
        ),
        (lambda: network("Wav2Vec2Model", conv_dim=(8,) * 7), "encoder with no head"),
    ],
)
def test_what_is_not_supported_is_named_and_no_setting_gets_past(net, what):
    net = net()
    for settings in ({}, {"task": "segmentation"}, {"num_classes": 3}):
        with pytest.raises(uq.UQError, match=what) as error:
            uq.convert(net, "mc-dropout", **settings)
        assert not any(word in str(error.value) for word in ("--input-size", "segmentation", "example_input"))


def test_a_detector_is_refused_before_its_weights_are_fetched():
    with pytest.raises(uq.UQError, match="detector of masks"):
        load_source("torchvision:maskrcnn_resnet50_fpn")
