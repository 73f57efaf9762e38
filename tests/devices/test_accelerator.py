"""Every method and task on this machine's GPU, or on the simulated device. They need no network."""

import copy
import os
from dataclasses import replace
from functools import partial

import networks
import pytest
import speech_models
import text_models
import torch
import toy_detector
import writers
from commands import image_folders, run
from every_task import JOBS
from grids import FULL, pairs
from method_table import CASES, FIRST_CASE_OF_METHOD, WITH_CODE_FOR_TASKS, Case, fitted
from networks import TinyResNet, batch, filled, labelled, mlp, small_cnn, vit
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import uqconvert as uq
from benchmarks.harness.counting import counted
from uqconvert.checkpoints.pretrained import from_folder
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.graph.tracing import trace
from uqconvert.engine.weights import Fingerprint, checksum, unique_tensors
from uqconvert.hardware import generator_states, resolve_device
from uqconvert.model.loop import batch_size_for

DEVICE = resolve_device(os.environ.get("UQCONVERT_TEST_DEVICE", "auto"))
pytestmark = pytest.mark.skipif(DEVICE.type == "cpu", reason="no accelerator")
SHAPE, METHODS = (3, 8, 8), {"source": Case("source"), **FIRST_CASE_OF_METHOD}
QUICK = {"epochs": 1, "batch_size": 12, "progress": False}
# The simulated device takes its time for each operator of each draw.
FEW_DRAWS = {} if FULL else {"samples": 2}


def serves(method, name):
    # The tagger has no BatchNorm.
    return JOBS[name].is_for(METHODS[method]) and (method, name) != ("mcbn", "tokens")


# Every method on some task, and every task with some method. Those with code of their own for tasks get one more.
SERVED = {*pairs(METHODS, JOBS, 1, serves), *pairs(WITH_CODE_FOR_TASKS, JOBS, 1, serves, start=2)}


def assert_same(actual, expected):
    assert_close(actual.cpu(), expected.cpu(), atol=0.02 * expected.abs().max().item(), rtol=0)


@pytest.mark.parametrize(("method", "name"), sorted(SERVED))
def test_a_model_that_is_fitted_on_the_device_draws_the_same_on_the_processor(
    method, name, tmp_path, recwarn
):
    job, case = JOBS[name], METHODS[method]
    net, x = job.net().to(DEVICE), job.inputs()
    model = uq.convert(net, method, example_input=x, task=job.task, **case.options_for(job.net()))
    uq.finetune(model, job.data(), device=DEVICE, **QUICK)
    tolerance = {"tolerance": 0.5} if model.task.tolerance_means else {}
    uq.calibrate(model, job.data(40, seed=3), max_error=0.9, **tolerance, **FEW_DRAWS)
    assert model.device == model.predict(x).aleatoric.device == DEVICE
    assert uq.evaluate(model, job.data(8))["model"]["nll"] is not None
    uq.save(model, tmp_path / "model.safetensors")
    loaded = uq.load(tmp_path / "model.safetensors", base=job.make())
    assert_same(model.sample(x), loaded.sample(x))
    assert loaded.predict(x).is_ood is not None
    assert not [each for each in recwarn if "There is no accepted" in str(each.message)]
    expected = loaded.sample(x, seed=3)
    assert_same(loaded.to(DEVICE).sample(x, seed=3), expected)


@pytest.mark.parametrize(
    "name", [name for name in CASES if FULL or name not in METHODS or name in WITH_CODE_FOR_TASKS]
)
def test_a_model_from_the_processor_draws_the_same_on_the_device(name):
    model, x = fitted(CASES[name], filled(TinyResNet() if FULL else small_cnn()), SHAPE), batch(SHAPE)
    moved = copy.deepcopy(model).to(DEVICE)
    assert_same(moved.sample(x, seed=3), model.sample(x, seed=3))
    assert (moved.source_net() is None) == (model.source_net() is None)
    assert_close(moved.half().predict(x).probs.cpu(), model.predict(x).probs, atol=0.03, rtol=0)


@pytest.mark.parametrize("method", ["moments", "lora-ensemble", *["abnn", "mc-dropout"] * FULL])
def test_a_transformer_is_fine_tuned_on_the_device_and_comes_back(method):
    net = filled(vit())
    model = uq.finetune(uq.convert(net, method), labelled(net, (3, 32, 32), 24), device=DEVICE, **QUICK)
    assert model.device.type == "cpu" and model.has_spread()


@pytest.mark.parametrize("options", [{"head": "quantile"}, {"head": "mixture"}, {"scaling": "standard"}])
def test_the_options_of_regression(options):
    job = JOBS["regression"]
    model = uq.convert(job.net().to(DEVICE), "mc-dropout", task="regression", **options)
    uq.calibrate(uq.finetune(model, job.data(), device=DEVICE, **QUICK), job.data(seed=3), **FEW_DRAWS)
    prediction, (x, y) = model.predict(job.inputs(48, 2)), job.data()
    low, high = prediction.interval(0.9)
    assert (low < high).all() and prediction.distribution.log_prob(y).isfinite().all()
    assert_same(low, model.cpu().predict(x).interval(0.9)[0])


def test_many_draws_and_noise_for_each_input_are_the_same():
    model, x = uq.convert(filled(mlp()), "mc-dropout", p=0.3), batch((6,))
    moved = copy.deepcopy(model).to(DEVICE)
    for settings in ({"samples": 200}, {"per_input": True}):
        assert_same(moved.sample(x, **settings), model.sample(x, **settings))


def test_the_source_of_a_file_without_its_checksum_is_kept():
    net = filled(TinyResNet())
    model = uq.convert(net, "mc-dropout", example_input=batch(SHAPE))
    model.origin = replace(model.origin, weights=None)
    assert "source" in uq.evaluate(model.to(DEVICE), labelled(net, SHAPE))


def test_random_numbers_from_the_devices_generator_are_not_frozen():
    class Noisy(nn.Module):
        def forward(self, x):
            return x + torch.randn(6, device=DEVICE)

    net = nn.Sequential(Noisy(), nn.Linear(6, 2)).to(DEVICE)
    before = generator_states(DEVICE)
    traced = trace(net, Inputs.of(batch((6,)).to(DEVICE)))
    assert "random numbers" in traced.opaque["0"]
    assert all(map(torch.equal, before, generator_states(DEVICE)))


def test_scoring_takes_larger_batches():
    model = uq.convert(filled(small_cnn()), "source", preprocessing={"input_size": 224})
    assert (batch_size_for(model), batch_size_for(model.to(DEVICE))) == (8, 64)


def test_metrics_take_tensors_from_the_device():
    probs, labels = batch((4,), 50).softmax(1), torch.arange(50) % 4
    for name in uq.metrics.__all__:
        of_classes = name in ("accuracy", "brier", "ece", "nll")
        arguments = (probs, labels) if of_classes else (probs[:, 0], labels == 0)
        metric = getattr(uq.metrics, name)
        assert_close(metric(*(each.to(DEVICE) for each in arguments)), metric(*arguments))


def test_the_commands(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(filled(small_cnn()).state_dict(), "net.pt")
    image_folders(tmp_path / "data", count=10, side=8), image_folders(tmp_path / "train", count=6, side=8)
    arch, file = ("--arch", f"{networks.__file__}:small_cnn"), "net.abnn.safetensors"
    for command in (
        ("abnn", "net.pt", "--input-size", 8, "--finetune", 1),
        ("calibrate", "net.pt", "--input-size", 8, "--val", "data", "--views", "--mean-draws", 3),
        ("calibrate", file, "--val", "data", "--train", "train"),
        ("predict", file, "data"),
        ("evaluate", file, "--data", "data", "--ood", "data/a", "--report", "report.html"),
        ("drift", file, "data"),
        *(("rank", file, "data", "--by", by) for by in ("label-error", "uncertain")),
        (
            "compare",
            "net.pt",
            "--input-size",
            8,
            "--data",
            "train",
            "--val",
            "data",
            "--method",
            "swag",
        ),
    ):
        status, _, errors = run(capsys, *command, *arch, "--device", DEVICE)
        assert not status, errors


def test_an_export_matches_the_device(tmp_path):
    model, x = uq.convert(filled(mlp()).to(DEVICE), "mc-dropout", p=0.3), batch((6,))
    uq.export(model, tmp_path / "model.pt2", samples=3)
    assert_same(torch.export.load(tmp_path / "model.pt2").module()(x)["probs"], model.predict(x, 3).probs)


def structured(name, method, folder):
    """A model of a task without a likelihood, its labelled data, and some inputs."""
    if name == "detection":
        scenes = toy_detector.scenes(48, 0)
        return toy_detector.toy_model(method), scenes, [image for image, _ in scenes[:3]]
    if name in ("whisper", "ctc"):
        net = from_folder(
            (speech_models.save_whisper if name == "whisper" else speech_models.save_ctc)(folder)
        )
        sounds = [speech_models.sound(seed, 0.5) for seed in range(6)]
        return uq.convert(net, method), [(each, "one two") for each in sounds], sounds[:2]
    rows = text_models.questions(12)
    if name == "span":
        net, options = text_models.network("BertForQuestionAnswering"), {"tokenizer": text_models.tokenizer()}
    else:
        rows = [row | {"answers": ["zebra"]} for row in writers.questions(12)]
        net, options = (
            writers.writer(),
            {"tokenizer": writers.tokenizer(), "prompt": writers.PROMPT, "max_new_tokens": 2},
        )
    return uq.convert(net, method, **options), rows, rows[:3]


@pytest.mark.parametrize("name", ["span", "generation", "whisper", "ctc", "detection"])
def test_a_task_without_a_likelihood_is_fitted_and_scored_on_the_device(name, tmp_path):
    model, data, inputs = structured(name, "batch-ensemble", tmp_path)
    uq.finetune(model.to(DEVICE), data[:4], device=DEVICE, **QUICK)
    uq.calibrate(model, data[4:], **FEW_DRAWS, **{"min_precision": 0.5} if name == "detection" else {})
    test = data[4:12]
    assert uq.evaluate(model, test)["model"] and uq.rank(model, test, "label-error", 1) is not None
    there = model.predict(model.preprocess(inputs)).confidence
    assert there.device == model.device
    here = model.cpu().predict(model.preprocess(inputs)).confidence
    assert_close(there.cpu(), here, atol=0.05, rtol=0)


@pytest.mark.parametrize("method", ["abnn", *["lora-ensemble", "swag"] * FULL])
def test_a_seed_repeats_a_fine_tune(method):
    net, shape = filled(TinyResNet()), (3, 32, 32) if FULL else SHAPE
    data = labelled(net, shape, 24)
    first, second = (uq.finetune(uq.convert(net, method), data, device=DEVICE, **QUICK) for _ in range(2))
    assert checksum(unique_tensors(first)) == checksum(unique_tensors(second))
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_label_out_of_range_leaves_the_device_usable():
    model, x = uq.convert(filled(mlp()), "batch-ensemble").to(DEVICE), batch((6,), 12)
    with pytest.raises(uq.UQError, match="99"):
        uq.finetune(model, DataLoader([*zip(x, [0] * 11 + [99], strict=True)], 12), device=DEVICE, **QUICK)
    assert model.loss(x, torch.zeros(12, dtype=torch.long)).isfinite().item()


@pytest.mark.parametrize("method", ["abnn", "tradi"])
def test_the_host_waits_no_more_for_many_draws_than_for_few(method):
    x, waits = batch(SHAPE).to(DEVICE), []
    model = fitted(FIRST_CASE_OF_METHOD[method], filled(small_cnn()), SHAPE).to(DEVICE)
    for samples in (2, model.count()):
        model.predict(x, samples)
        waits.append(counted(partial(model.predict, x, samples), DEVICE))
    assert waits[0].operators < waits[1].operators and 0 < waits[0].waits == waits[1].waits
    assert waits[0].copies == waits[1].copies


@pytest.mark.parametrize("method", ["source", "batch-ensemble"])
def test_looking_for_edits_takes_one_wait_and_finds_them(method, monkeypatch):
    net, x = nn.Sequential(nn.Linear(300, 300), nn.ReLU(), nn.Linear(300, 2)), torch.randn(60, 300)
    model = uq.convert(net, method, **{} if method == "source" else {"start": "all"})
    model, x = uq.calibrate(model, (x, net(x).argmax(1))).to(DEVICE), x.to(DEVICE)
    model.predict(x)
    with_looking = counted(partial(model.predict, x), DEVICE)
    with monkeypatch.context() as patch:
        patch.setattr("uqconvert.engine.weights.Fingerprint.is_of", lambda *_: True)
        assert with_looking.waits == counted(partial(model.predict, x), DEVICE).waits + 1
    next(model.sampler.net.parameters()).data[5].neg_()
    with pytest.warns(uq.UQWarning, match="dropped"):
        assert model.predict(x).is_ood is None


@pytest.mark.parametrize("method", ["mc-dropout", "abnn"])
def test_the_noise_of_activations_stays_on_the_device(method):
    options = {"noise": "element", "start": "all"}
    here, x = uq.convert(filled(small_cnn()), method, example_input=batch(SHAPE), **options), batch(SHAPE)
    there, on_device = copy.deepcopy(here).to(DEVICE), x.to(DEVICE)
    for seed, side in ((0, 8), (1, 8), (1, 12), (0, 8)):
        other = batch((3, side, side))
        assert_same(there.sample(other, seed=seed), here.sample(other, seed=seed))
    assert counted(partial(there.predict, on_device), DEVICE).copies == 1  # The look for edits.


def test_looking_for_edits_brings_back_little_of_a_stack_of_members():
    stack = torch.randn(4, 64, 64, 9).to(DEVICE)
    fingerprint = Fingerprint([stack])
    assert counted(partial(fingerprint.matches, [stack]), DEVICE).copied_bytes < stack.nbytes / 100
    stack.data[3, 5, 7, 1:2].neg_()
    assert not fingerprint.matches([stack])
