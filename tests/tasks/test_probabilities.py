"""Probabilities that fit the data: class offsets, unscaled scores, soft labels, and missed positives."""

import math
import warnings
from dataclasses import replace

import pytest
import scipy
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import TensorDataset

import uqconvert as uq
from uqconvert.data.targets import BinaryLabels, ClassIndices, LabelSets
from uqconvert.engine.draws import Draws, LabelledDraws
from uqconvert.tasks.classification.task import Binary, Classification
from uqconvert.tasks.classification.temperature import _Batch, _Fit, _Prior
from uqconvert.tasks.multilabel.task import Multilabel

NO_BOUNDS = {"coverage": None, "false_alarm": None}


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def linear(weight, bias=0.0):
    """With a first layer that changes nothing, for the methods that need two."""
    first, last = nn.Linear(weight.shape[1], weight.shape[1]), nn.Linear(weight.shape[1], len(weight))
    first.weight.data, first.bias.data = torch.eye(weight.shape[1]), torch.full([weight.shape[1]], 10.0)
    last.weight.data, last.bias.data = weight.clone(), bias - 10 * weight.sum(1)
    return nn.Sequential(first, nn.ReLU(), last).eval()


def rare(count, rate=0.03):
    y = (torch.rand(count, 1) < rate).float()
    return torch.randn(count, 4) + 1.5 * y * torch.eye(4)[0], y


def for_even_odds():
    return linear(1.5 * torch.eye(4)[:1], -1.125)


def mixed(count, mix):
    """The best logits for an even mix of classes, and labels in this `mix`."""
    y = torch.multinomial(torch.tensor(mix), count, replacement=True)
    return 2 * (torch.randn(count, len(mix)) + 2 * F.one_hot(y, len(mix))), y


def fitted(task, logits, y):
    outputs = logits.shape[1]
    return task(outputs=outputs).calibrated([LabelledDraws([Draws(logits[None])], y)], quiet=True)


def predicted(task, logits):
    return task.combine([Draws(logits[None])])


@pytest.mark.parametrize(
    ("mix", "has_offsets"), [([0.3, 0.2, 0.3, 0.2], False), ([0.45, 0.05, 0.45, 0.05], True)]
)
def test_a_difference_that_is_clear_but_slight_gets_no_offsets(mix, has_offsets):
    assert bool(fitted(Classification, *mixed(20_000, mix)).offsets) == has_offsets


def test_offsets_recover_the_log_of_the_class_mix():
    mix = [0.7, 0.2, 0.07, 0.03]
    logits, y = mixed(20000, mix)
    task = fitted(Classification, 2 * logits, y)
    assert task.temperature == pytest.approx(2, rel=0.05)
    assert task.offsets == pytest.approx([math.log(4 * share) for share in mix], abs=0.12)


@pytest.mark.parametrize("examples", [30, 300, 3000])
def test_data_that_fits_the_source_gets_no_offsets(examples):
    found = []
    for _ in range(20):
        logits = 2 * torch.randn(examples, 12) - 2
        flags = torch.bernoulli(logits.sigmoid())
        found += [
            fitted(Classification, *mixed(examples, [0.1] * 10)),
            fitted(Binary, logits[:, :1], flags[:, 0]),
            fitted(Multilabel, logits, flags),
        ]
    assert sum(bool(task.offsets) for task in found) <= 1


def test_an_absent_class_is_not_suppressed():
    assert not fitted(Classification, *mixed(3000, [1 / 3, 1 / 3, 1 / 3, 0])).offsets
    task = fitted(Classification, *mixed(3000, [0.8, 0.15, 0.05, 0]))
    assert task.offsets[3] == 0 and task.offsets[0] - task.offsets[2] == pytest.approx(math.log(16), abs=0.4)
    logits, _ = mixed(2000, [0.0, 0, 0, 1])
    assert (predicted(task, logits).label == 3).float().mean() > (logits.argmax(1) == 3).float().mean() - 0.03
    assert not fitted(Binary, torch.randn(2000, 1), torch.zeros(2000)).offsets


def test_only_the_labels_that_moved_get_an_offset():
    logits = 2 * torch.randn(3000, 5)
    y = torch.bernoulli((logits + torch.tensor([0, -3.0, 0, 1.0, -99])).sigmoid())
    offsets = fitted(Multilabel, logits[:, :4], y[:, :4]).offsets
    assert offsets == pytest.approx([0, -3, 0, 1], abs=0.2) and offsets[0] == offsets[2] == 0
    assert fitted(Multilabel, logits, y).offsets[4] == 0


@pytest.mark.parametrize(("task", "outputs"), [(Classification, 3), (Multilabel, 3), (Binary, 1)])
def test_the_gradient_by_hand_is_autograd_s(task, outputs):
    logits, y = torch.randn(4, 20, outputs), torch.rand(20, 3).softmax(1)[:, :outputs]
    log_t, offsets = torch.tensor(0.4, requires_grad=True), torch.randn(outputs, requires_grad=True)
    scaled, weights = logits / log_t.exp() + offsets, torch.tensor([2.0, 1, 1, 1]).view(4, 1, 1) / 5
    if task is Classification:
        loss = -(y * (weights * scaled.softmax(2)).sum(0).log()).sum()
    else:
        loss = F.binary_cross_entropy((weights * scaled.sigmoid()).sum(0), y, reduction="sum")
    batch = _Batch(task(outputs=outputs).likelihood, [Draws(logits[:1], 2.0), Draws(logits[1:])], y)
    nll, slope, slopes = batch.gradient(_Fit(0.0, math.exp(0.4), _Prior(), offsets.detach()))
    found = nll, slope, slopes[:, 0] if task is Classification else slopes[1]
    assert_close(found, (loss, *torch.autograd.grad(loss, (log_t, offsets))), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("method", ["source", "mc-dropout", "laplace"])
def test_a_source_for_even_odds_says_the_true_rate_wherever_it_goes(method, tmp_path):
    model = uq.convert(for_even_odds(), method, task="binary")
    if method == "laplace":
        uq.finetune(model, rare(300, 0.5), progress=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error", uq.UQWarning)
        uq.calibrate(model, rare(3000), **NO_BOUNDS)
    x, _ = rare(5000)
    probs = model.predict(x).probs
    assert probs.mean().item() == pytest.approx(0.03, abs=0.008)
    assert model(x).sigmoid().mean().item() == pytest.approx(0.03, abs=0.008)
    uq.save(model, tmp_path / "model.safetensors")
    assert_close(uq.load(tmp_path / "model.safetensors", for_even_odds()).predict(x).probs, probs)
    if method == "mc-dropout":  # Its export adds them as the source's does, and takes far longer.
        return
    uq.export(model, tmp_path / "model.pt2", samples=2)
    exported = torch.export.load(tmp_path / "model.pt2").module()(x[:9])
    assert_close(exported["probs"], model.predict(x[:9], 2).probs, atol=1e-4, rtol=1e-3)


def test_joined_models_keep_their_offsets_and_a_duo_fits_its_own():
    parts = [uq.convert(linear(w * torch.eye(4)[:1]), "source", task="binary") for w in (1.0, 2.0)]
    duo = uq.convert(for_even_odds(), "duo", partner=nn.Sequential(nn.Linear(4, 1)), task="binary")
    *parts, duo = (uq.calibrate(each, rare(3000), **NO_BOUNDS) for each in (*parts, duo))
    for model in (uq.convert(parts, "ensemble"), duo):
        assert model.predict(rare(5000)[0]).probs.mean().item() == pytest.approx(0.03, abs=0.008)


@pytest.mark.parametrize("offsets", [(1.0,), (0.0, math.nan, 0.0)])
def test_offsets_from_a_damaged_file_are_refused(offsets):
    with pytest.raises(uq.UQError, match="offsets"):
        replace(Classification(outputs=3), offsets=offsets)


@pytest.mark.parametrize("temperature", [0.05, 0.01, 0.001])
@pytest.mark.parametrize(("examples", "within"), [(20, 1.2), (1000, 1.01)])
def test_cosines_get_the_temperature_that_they_need(temperature, examples, within):
    logits, y = mixed(4000, [0.1] * 10)
    cosines, best = 0.2 + temperature * logits, F.cross_entropy(logits, y)
    found = [fitted(Classification, cosines[rows], y[rows]) for rows in torch.randint(4000, (10, examples))]
    assert sum(F.nll_loss(predicted(task, cosines).log_probs, y) for task in found) / 10 < within * best


def test_cosines_with_no_errors_are_sharpened_too():
    logits, _ = mixed(30, [0.1] * 10)
    assert 1e-4 < fitted(Classification, logits / 100, logits.argmax(1)).temperature < 0.02


def test_cosines_under_a_sigmoid_get_a_zero_too():
    logits = 3 * torch.randn(2000, 3) - 3
    cosines, y = 0.25 + logits / 100, torch.bernoulli(logits.sigmoid())
    probs = predicted(fitted(Multilabel, cosines, y), cosines).probs
    assert (probs - logits.sigmoid()).abs().mean() < 0.015


@pytest.mark.parametrize("size", [0.3, 2])
def test_a_few_examples_do_not_sharpen_an_honest_network(size):
    logits = size * torch.randn(100, 15, 4)
    labels = torch.distributions.Categorical(logits=logits).sample()
    found = sorted(fitted(Classification, *each).temperature for each in zip(logits, labels, strict=True))
    assert found[2] > 0.6


@pytest.mark.parametrize(("task", "outputs"), [(Classification, 3), (Multilabel, 3), (Binary, 1)])
def test_the_temperature_uses_the_soft_nll(task, outputs):
    logits = 3 * torch.randn(400, outputs)
    shares = (logits / 2).softmax(1) if task is Classification else (logits / 2).sigmoid()
    found = fitted(task, logits, shares)
    assert found.temperature == pytest.approx(2, rel=0.02)
    loss = F.cross_entropy if task is Classification else F.binary_cross_entropy_with_logits
    (measures,) = found.measure_held([LabelledDraws([Draws(logits[None])], shares)])
    assert_close(measures.losses.mean(), loss(logits / found.temperature, shares))
    assert_close(found.likelihood.total_nll(logits, shares), loss(logits, shares, reduction="sum"))


@pytest.mark.parametrize("reader", [ClassIndices(3), LabelSets(3), BinaryLabels(1)])
def test_a_drawn_label_follows_the_shares_whatever_its_batch(reader):
    shares = torch.tensor([0.2, 0.0, 0.8])[: reader.outputs].expand(2000, -1)
    drawn = reader.drawn(shares, range(2000))
    assert torch.equal(drawn[:50], torch.cat([reader.drawn(shares[:1], [at]) for at in range(50)]))
    flags = F.one_hot(drawn, 3) if isinstance(reader, ClassIndices) else drawn
    for count, share in zip(flags.sum(0).tolist(), shares[0].tolist(), strict=True):
        assert scipy.stats.binomtest(int(count), 2000, share).pvalue > 0.01


@pytest.mark.parametrize(
    ("task", "outputs", "form"),
    [
        ("classification", 3, tuple),
        ("classification", 3, TensorDataset),
        ("multilabel", 3, tuple),
        ("binary", 1, tuple),
    ],
)
def test_soft_labels_fine_tune_calibrate_and_evaluate(task, outputs, form):
    net = linear(2 * torch.eye(4)[:outputs])

    def voted(count):
        logits = net(x := torch.randn(count, 4)).detach()
        shares = logits.softmax(1) if task == "classification" else logits.sigmoid()
        return (x, shares) if form is tuple else form(x, shares)

    model = uq.finetune(uq.convert(net, "laplace", task=task), voted(200), progress=False)
    uq.finetune(uq.convert(net, "batch-ensemble", task=task), voted(64), epochs=1, progress=False)
    uq.calibrate(model, voted(2000), false_alarm=None)
    x, shares = (test := voted(3000))[:]
    if task != "classification":
        shares = torch.stack([1 - shares, shares], 1)
    # The chance that one voter agrees, which is well under that of the majority.
    agreement = shares.gather(1, model.predict(x).label.view_as(shares[:, :1])).mean().item()
    result = uq.evaluate(model, test)
    assert result["model"]["accuracy"] == pytest.approx(agreement, abs=0.025) and agreement < 0.85
    assert result["decisions"]["sets"]["coverage"] == pytest.approx(0.9, abs=0.03)


def test_vote_shares_are_read_from_a_table(tmp_path):
    x, _ = rare(400)
    rows = torch.cat([x, (for_even_odds()(x).detach() / 2).sigmoid()], 1).tolist()
    (tmp_path / "val.csv").write_text("\n".join(["a,b,c,d,votes", *(",".join(map(str, r)) for r in rows)]))
    model = uq.convert(for_even_odds(), "source", task="binary", scaling="none")
    uq.calibrate(model, tmp_path / "val.csv", target="votes", **NO_BOUNDS)
    assert model.task.temperature == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize("row", [[0.5, 0.2, 0.1], [1.5, -0.5, 0.0], [1.0, 1.0, 0.0]])
def test_a_row_that_is_no_distribution_is_refused(row):
    with pytest.raises(uq.UQError, match="sum to 1"):
        ClassIndices(3).checked(torch.tensor([row] * 2))


def test_max_missed_on_a_binary_task_counts_positives():
    model, (x, y), missed = uq.convert(for_even_odds(), "source", task="binary"), rare(20000, 0.1), []
    for _ in range(8):
        sets = (
            uq.calibrate(model, rare(3000, 0.1), max_missed=0.1, false_alarm=None).predict(x).prediction_set
        )
        missed.append([1 - sets[y[:, 0] == label, label].float().mean().item() for label in (0, 1)])
    negatives, positives = torch.tensor(missed).mean(0)
    assert 0.06 < positives < 0.12 and negatives < 0.12
    promise = uq.evaluate(model, (x, y))["decisions"]["sets"]["promise"]
    assert promise["measured"] == pytest.approx(missed[-1][1], abs=1e-3)
    with pytest.raises(uq.UQError, match="too few examples"):
        uq.calibrate(model, rare(400), max_missed=0.02, false_alarm=None)
