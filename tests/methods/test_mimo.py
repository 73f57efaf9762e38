"""MIMO against one network with a wide first layer and a wide head."""

import copy

import pytest
import torch
from networks import TinyResNet, batch, filled, mlp
from timm.layers import StdConv2dSame
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import uqconvert as uq
from uqconvert.methods.mimo import Pairing, separate_heads


def convnet(first):
    return filled(nn.Sequential(first, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 4)))


def wide_network(model):
    """The paper's form: the inputs stacked on the channel axis, and the heads side by side."""
    entrances, heads = model.sampler.net[0], model.sampler.variations[0].values
    pairs = list(zip([entrances.inner, *entrances.copies], entrances.gates, strict=True))
    weight = torch.cat([conv.weight * gate[..., None] for conv, gate in pairs], 1)
    bias = sum(conv.bias * gate.flatten() for conv, gate in pairs)

    def run(inputs):
        features = F.conv2d(torch.cat(inputs, 1), weight, bias, stride=2).relu().mean((2, 3))
        return F.linear(features, heads[0].flatten(0, 1), heads[1].flatten()).chunk(len(pairs), 1)

    return run


@pytest.mark.parametrize("repeats", [1, 2])
def test_prediction_and_loss_are_those_of_the_wide_network(repeats):
    x, y = batch((3, 6, 6), 8), torch.arange(8) % 4
    options = {"members": 3, "input_repetition": 0.25, "batch_repetition": repeats}
    model = uq.convert(convnet(nn.Conv2d(3, 6, 3, 2)), "mimo", example_input=x, **options)
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    wide = wide_network(model)
    assert_close(model.sample(x), torch.stack(wide([x] * 3)))
    torch.manual_seed(1)
    rows = Pairing(3, 0.25, int(torch.randint(2**31, ()))).rows(8 * repeats) % 8
    losses = [F.cross_entropy(logits, y[own]) for logits, own in zip(wide([*x[rows]]), rows, strict=True)]
    torch.manual_seed(1)
    assert_close(model.train().loss(x, y), sum(losses) / 3)


@pytest.mark.parametrize("size", [1, 3, 29, 100])
def test_every_member_meets_every_row_and_the_given_share_is_repeated(size):
    rows = Pairing(3, 0.6, seed=size).rows(size)
    assert torch.equal(rows.sort().values, torch.arange(size).expand(3, -1))
    assert (rows == rows[0]).all(0).sum() == {1: 1, 3: 1, 29: 17, 100: 60}[size]


@pytest.mark.parametrize(
    "first",
    [nn.Conv2d(3, 6, 3, groups=3), StdConv2dSame(3, 6, 3, 2), nn.ConvTranspose2d(3, 6, 2, 2)],
    ids=str,
)
def test_it_starts_exactly_at_the_source(first):
    source, x = convnet(first), batch((3, 6, 6))
    model = uq.convert(source, "mimo", example_input=x, members=3)
    with torch.no_grad(), model.noise_off():
        assert torch.equal(model.sample(x, fast=False)[0], source(x))


def test_each_head_learns_to_answer_for_its_own_input():
    x = batch((2,), 512)
    y = (x[:, 0] > 0).long()
    source = filled(nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2)))
    model = uq.convert(source, "mimo", input_repetition=0)
    uq.finetune(model, (x, y), epochs=8, lr=0.05, progress=False)
    model.sampler.net[0].pairing = pairing = Pairing(2, 0, seed=0)
    right = model.sample(x, fast=False).argmax(2) == y[pairing.rows(512)]
    assert right.float().mean(1).min() > 0.9


@pytest.mark.parametrize(("long_run", "adapts"), [(17, False), (16, True)])
def test_only_a_long_run_takes_the_statistics_of_mixed_inputs(monkeypatch, long_run, adapts):
    monkeypatch.setattr("uqconvert.methods.mimo._LONG_RUN", long_run)
    x = batch((2,), 1024)
    source = filled(nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))).eval()
    model = uq.convert(source, "mimo")
    uq.finetune(model, (x, (x[:, 0] > 0).long()), progress=False)
    assert torch.equal(model.sampler.net[1].running_var, source[1].running_var) != adapts


@pytest.mark.parametrize(("width", "noted"), [(32, False), (1, True)])
def test_a_short_run_says_when_the_heads_cannot_tell_their_inputs_apart(caplog, width, noted):
    x = batch((2,), 256)
    model = uq.convert(
        filled(nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, 2))), "mimo", members=3
    )
    with caplog.at_level("INFO", "uqconvert"):
        uq.finetune(model, (x, (x[:, 0] > 0).long()), progress=False)
    assert ("this run has 4" in caplog.text) == noted


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("maps", [False, True])
def test_separated_heads_answer_for_their_own_inputs_and_their_mean_is_the_source(maps, bias):
    """The layers are linear and each member's channels span the input, so an exact answer exists."""
    layers = (nn.Conv1d(2, 48, 1, bias=False), nn.Conv1d(48, 3, 1, bias=bias))
    source = filled(nn.Sequential(*layers, *[nn.Flatten()] * (not maps)))
    x, new = (batch((2, 5 if maps else 1), 200, seed=seed) for seed in (1, 2))
    model = uq.convert(source, "mimo", example_input=x, task="segmentation" if maps else "classification")
    sampler, pairing = model.sampler, Pairing(2, 0, seed=5)
    assert separate_heads(sampler, "1", map(model.inputs, x.split(50))) > 0.99
    with torch.no_grad():
        assert_close(model.sample(new).mean(0), source(new), atol=1e-5, rtol=1e-4)
        with sampler.mixing(pairing):
            answers = model.sample(new, fast=False)
        wanted = source(new)[pairing.rows(200)]
    # What the heads share is the source's answer to the mixture. They differ as their inputs do.
    errors = (answers[0] - answers[1]) - (wanted[0] - wanted[1])
    assert errors.norm() < 0.05 * (wanted[0] - wanted[1]).norm()


def test_heads_that_are_apart_are_not_separated_again():
    x = batch((6,), 64)
    model, data = uq.convert(filled(mlp()), "mimo", example_input=x), (x, torch.arange(64) % 4)
    before = uq.finetune(model, data, progress=False).sample(x)
    assert_close(uq.finetune(model, data, lr=1e-12, progress=False).sample(x), before)


@pytest.mark.parametrize(
    ("options", "entrance"),
    [({}, "layer2.0"), ({"start": "all"}, "conv1"), ({"exclude": ("layer2",)}, "layer1.1")],
)
def test_the_inputs_are_mixed_at_the_last_block_unless_the_user_chooses(options, entrance):
    model = uq.convert(filled(TinyResNet()), "mimo", example_input=batch((3, 8, 8)), **options)
    assert model.plan.edits[0].path == entrance


def test_a_later_start_mixes_at_the_whole_block_and_all_before_the_head_runs_once():
    source, x, y = filled(TinyResNet()), batch((3, 8, 8), 12), torch.arange(12) % 4
    model = uq.convert(source, "mimo", example_input=x, start="layer2")
    assert [edit.path for edit in model.plan.edits] == ["layer2.0", "fc"]
    uq.finetune(model, (x, y), epochs=1, progress=False)
    assert_close(model.sampler.net.layer1.state_dict(), source.layer1.state_dict())
    calls = []
    for layer in (model.sampler.net.conv1, model.sampler.net.layer2[0].inner.conv2):
        layer.register_forward_hook(lambda *_: calls.append(1))
    for step in (lambda: model.predict(x), lambda: model.train().loss(x, y)):
        step()
        calls.clear()
        step()
        assert len(calls) == 2


def test_a_branch_whose_gain_is_still_zero_counts_as_a_way_around():
    model = uq.convert(nn.Sequential(Forked(), nn.Linear(6, 4)), "mimo", example_input=batch((6,)))
    assert model.plan.edits[0].path == "0"


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.shortcut, self.branch, self.gain = nn.Linear(6, 6), nn.Linear(6, 6), nn.Parameter(torch.zeros(6))

    def forward(self, x):
        return self.shortcut(x) + self.gain * self.branch(x)


class Around(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(6, 6), nn.Linear(6, 4)

    def forward(self, x, more=None):
        return self.head(self.first(x) + x)


@pytest.mark.parametrize(
    ("source", "inputs", "options", "message"),
    [
        (Around(), 1, {}, "goes around"),
        (Around(), 2, {}, "takes several"),
        (mlp(), 1, {"start": "head"}, "a layer before it"),
        (mlp(), 1, {"exclude": ("6",)}, "needs the head"),
    ],
)
def test_a_network_whose_inputs_cannot_be_mixed_is_refused(source, inputs, options, message):
    with pytest.raises(uq.UQError, match=message):
        uq.convert(filled(copy.deepcopy(source)), "mimo", example_input=(batch((6,)),) * inputs, **options)
