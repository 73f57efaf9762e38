"""A task from outside the package, with structured outputs and targets and no likelihood: finding a span in a signal."""

import json
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import uqconvert as uq
from uqconvert.extend import Prediction, Task, TrueLabels, option, register_task
from uqconvert.methods import METHODS

LENGTH = 12


@dataclass(frozen=True, kw_only=True)
class SpanPrediction(Prediction):
    ends: torch.Tensor  # The probability of each position, [batch, start and end, positions].
    span: torch.Tensor


@register_task
@dataclass(frozen=True, kw_only=True)
class Spans(Task):
    name = "toy-spans"
    sharpness: float = option(1.0, "A factor on the logits.", above=0)

    def combine(self, draws):
        logits = torch.stack([torch.stack([each["start"], each["end"]], 1) for each in draws])
        ends = (self.sharpness * logits).softmax(3).mean(0)
        return SpanPrediction(ends=ends, span=ends.argmax(2), confidence=ends.amax(2).prod(1))

    def confidence(self, name, prediction):
        return prediction.confidence

    def loss(self, prediction, targets, tolerance):
        """One less the overlap of the two spans."""
        given = [set(range(start, end + 1)) for start, end in prediction.span.tolist()]
        true = [set(each["positions"]) for each in targets]
        return torch.tensor([1 - len(a & b) / len(a | b) for a, b in zip(given, true, strict=True)])

    def columns(self, prediction, names):
        return {"span": prediction.span.tolist()}

    def nonconformity(self, prediction, targets):
        rows = torch.arange(len(targets))
        return TrueLabels(-prediction.ends[rows, 0, [min(each["positions"]) for each in targets]], rows)

    def prediction_set(self, prediction, thresholds):
        return -prediction.ends[:, 0] <= thresholds.threshold


class Edges(nn.Module):
    def __init__(self):
        super().__init__()
        self.copy, self.start, self.end = (nn.Linear(LENGTH, LENGTH, bias=False) for _ in range(3))
        eye = torch.eye(LENGTH)
        for layer, weight in zip(
            self.children(), (eye, eye - eye.roll(1, 0).tril(), eye - eye.roll(1, 1).triu()), strict=True
        ):
            layer.weight.data = 2 * weight

    def forward(self, x):
        x = self.copy(x)
        return {"start": self.start(x), "end": self.end(x)}


def signals(count, seed):
    generator = torch.Generator().manual_seed(seed)
    starts, lengths = (torch.randint(1, 6, [count], generator=generator).tolist() for _ in range(2))
    targets = [
        {"positions": list(range(at, at + size)), "by": "a model"}
        for at, size in zip(starts, lengths, strict=True)
    ]
    x = 0.5 * torch.rand(count, 1, generator=generator) * torch.randn(count, LENGTH, generator=generator)
    for row, target in zip(x, targets, strict=True):
        row[target["positions"]] += 1
    return x, targets


@pytest.mark.parametrize("method", ["source", "mc-dropout"])
def test_it_calibrates_saves_loads_and_keeps_its_guarantees(method, tmp_path):
    options = {"p": 0.02} if method == "mc-dropout" else {}
    model = uq.convert(
        Edges(), method, task="toy-spans", example_input=signals(2, 0)[0], sharpness=2, **options
    )
    uq.save(uq.calibrate(model, signals(1500, 1), max_error=0.08), tmp_path / "m.safetensors")
    loaded, (x, targets) = uq.load(tmp_path / "m.safetensors", base=Edges()), signals(1500, 2)
    p, before = loaded.predict(x), model.predict(x)
    assert loaded.task.sharpness == 2
    assert_close(
        (p.ends, p.accepted, p.is_ood, p.prediction_set),
        (before.ends, before.accepted, before.is_ood, before.prediction_set),
    )
    losses = loaded.task.loss(p, targets, None)
    assert losses[p.accepted].mean() <= 0.08 < losses.mean() and p.accepted.float().mean() > 0.3
    assert loaded.predict(x[:5] + 20).is_ood.all()
    found = json.loads(json.dumps(uq.evaluate(loaded, list(zip(x, targets, strict=True)), {"far": x + 20})))
    assert found["model"]["loss"] == pytest.approx(losses.mean().item())
    assert found["decisions"]["acceptance"]["error_accepted"] == pytest.approx(
        losses[p.accepted].mean().item()
    )
    assert found["decisions"]["sets"]["coverage"] == pytest.approx(0.9, abs=0.04)
    uq.write_report(found, tmp_path / "report.html")
    assert "<th>Loss</th>" in (tmp_path / "report.html").read_text()
    assert uq.drift(loaded, 2 * x)["drifted"] and uq.rank(loaded, x, "uncertain", 3)


def test_what_needs_a_likelihood_says_so(tmp_path):
    model = uq.convert(Edges(), "mc-dropout", task="toy-spans", example_input=signals(2, 0)[0])
    with pytest.raises(uq.UQError, match="has no likelihood"):
        uq.finetune(model, signals(20, 1))
    with pytest.raises(uq.UQError, match="does not export"):
        uq.export(model, tmp_path / "m.pt2")
    with pytest.raises(uq.UQError, match="already a task"):
        register_task(type("Other", (Spans,), {}))


@register_task
@dataclass(frozen=True, kw_only=True)
class LearnedSpans(Spans):
    name, exported = "toy-learned-spans", ("span", "confidence")

    def training_loss(self, net, inputs, targets):
        output, ends = self.run(net, inputs), {"start": min, "end": max}
        return sum(
            F.cross_entropy(
                output[key], torch.tensor([end(t["positions"]) for t in targets]), reduction="none"
            )
            for key, end in ends.items()
        )


class Blurred(Edges):
    def __init__(self):
        super().__init__()
        self.copy = nn.Sequential(self.copy, nn.LayerNorm(LENGTH))
        self.copy[1].weight.data.fill_(0.1)

    def forward(self, x):
        ends = super().forward(x)
        return {"logits": torch.stack([*ends.values()], 1)} | ends


@pytest.mark.parametrize("method", sorted(set(METHODS) - {"source"}))
def test_each_method_learns_from_the_tasks_own_loss_or_says_why_not(method, tmp_path):
    x, targets = data = signals(256, 0)
    convert = partial(uq.convert, Blurred(), method, task=LearnedSpans.name, example_input=x[:2])
    if method not in ("abnn", "mc-dropout", "batch-ensemble", "lora-ensemble", "tradi", "swag", "lp-bnn"):
        with pytest.raises(uq.UQError, match=f"{method} cannot convert a toy-learned-spans model, since"):
            convert()
        return
    model = convert(start="all")
    before = model.loss_without_noise(model.inputs(x), targets)
    uq.finetune(model, data, 4, signals(64, 1), lr=0.02, batch_size=32, patience=2, progress=False)
    assert model.loss_without_noise(model.inputs(x), targets) < 0.97 * before
    uq.save(uq.calibrate(model, signals(200, 2)), tmp_path / "m.safetensors")
    assert_close(uq.load(tmp_path / "m.safetensors", base=Blurred()).predict(x).ends, model.predict(x).ends)


def test_it_exports_its_draws_and_decisions(tmp_path):
    x = signals(50, 0)[0]
    model = uq.convert(Blurred(), "mc-dropout", task=LearnedSpans.name, example_input=x[:2], p=0.02)
    uq.export(uq.calibrate(model, signals(600, 1), max_error=0.15), tmp_path / "m.pt2", decisions=True)
    found, p = torch.export.load(tmp_path / "m.pt2").module()(x), model.predict(x)
    assert_close((found["span"], found["confidence"], found["accepted"]), (p.span, p.confidence, p.accepted))


@pytest.mark.parametrize("in_place", [False, True])
def test_what_no_noise_reaches_runs_once_and_changes_no_draw(in_place):
    calls = []

    class Counted(nn.Linear):
        def forward(self, x):
            calls.append(len(x))
            return super().forward(x)

    class Net(Blurred):
        def __init__(self):
            super().__init__()
            self.trunk = Counted(LENGTH, LENGTH)

        def forward(self, x):
            x = self.trunk(x + 1)
            return super().forward(x.mul_(2) if in_place else x)

    x = signals(9, 0)[0]
    model = uq.convert(Net(), "mc-dropout", task=Spans.name, example_input=x[:2], start="copy", p=0.2)
    expected = model.sample(x, 5, fast=False).softmax(3).mean(0)
    calls.clear()
    assert_close(model.predict(x, 5).ends, expected)
    assert calls == [9] * (5 if in_place else 1)


def test_targets_have_one_form_whatever_holds_them():
    seen, x, y = [], signals(100, 0)[0], torch.arange(200).view(100, 2)

    @register_task
    @dataclass(frozen=True, kw_only=True)
    class Watching(Spans):
        name, nonconformity = "toy-watching", Task.nonconformity

        def loss(self, prediction, targets, tolerance):
            seen.extend(map(tuple, targets))
            assert isinstance(targets, list) and isinstance(targets[0][0], int)
            return torch.zeros(len(targets))

    model, pairs = (
        uq.convert(Edges(), "source", task=Watching.name, example_input=x[:2]),
        list(zip(x, map(tuple, y.tolist()), strict=True)),
    )
    for data in ((x, y), pairs, DataLoader(pairs, 32), DataLoader(TensorDataset(x, y), 32)):
        seen.clear()
        uq.evaluate(model, data)
        # Each batch is scored for the model and for its source.
        assert list(map(list, dict.fromkeys(seen))) == y.tolist()


@pytest.mark.parametrize("member", ["loss", "confidence"])
@pytest.mark.parametrize("spoil", [lambda t: t[:, None], torch.Tensor.tolist, torch.Tensor.sum])
def test_a_value_of_the_wrong_form_is_named(monkeypatch, member, spoil):
    right = getattr(Spans, member)
    model = uq.convert(Edges(), "source", task="toy-spans", example_input=signals(2, 0)[0])
    monkeypatch.setattr(Spans, member, lambda *arguments: spoil(right(*arguments)))
    with pytest.raises(uq.UQError, match=f"`{member}` gave"):
        uq.calibrate(model, signals(300, 1), max_error=0.2)
