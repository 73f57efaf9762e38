"""BatchEnsemble against M separate layers, each of which scales its input and its output."""

import copy

import pytest
import torch
from networks import TinyResNet, batch, filled, labelled, mlp
from timm.layers import Conv2dSame, ScaledStdConv2d, StdConv2dSame
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import uqconvert as uq
from uqconvert.methods.shared.members import MemberNorm
from uqconvert.methods.shared.rank_one import Factors, balanced_noise

LAYERS = {
    "linear": (lambda: nn.Linear(4, 6), (4,)),
    "tokens": (lambda: nn.Linear(4, 6, bias=False), (4, 4)),
    "dilated": (lambda: nn.Conv1d(4, 6, 3, 2, 2, 2, padding_mode="circular"), (4, 9)),
    "grouped": (lambda: nn.Conv2d(4, 6, 3, 1, 1, groups=2, padding_mode="reflect"), (4, 5, 5)),
    "depthwise": (lambda: nn.Conv2d(4, 8, 3, groups=4, bias=False), (4, 5, 5)),
    "3d": (lambda: nn.Conv3d(4, 6, 2, padding="valid"), (4, 3, 3, 3)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), (4, 3, 3)),
    "same": (lambda: Conv2dSame(4, 6, 3, 2), (4, 6, 6)),
    "standardised": (lambda: StdConv2dSame(4, 6, 3, 2, bias=True), (4, 6, 6)),
    "scaled": (lambda: ScaledStdConv2d(4, 6, 3, groups=2, bias=False), (4, 5, 5)),
}


def factors_of(model):
    return [module for module in model.modules() if isinstance(module, Factors)]


def separate_member(layer, factors, member, x):
    along = (-1, *[1] * len(getattr(layer, "kernel_size", ())))
    r, s = (1 + offset[member].view(along) for offset in (factors.r_offset, factors.s_offset))
    unbiased = copy.deepcopy(layer)
    unbiased.bias = None
    bias = factors.shift[member] + (0 if layer.bias is None else layer.bias)
    return unbiased(x * r) * s + bias.view(along)


@pytest.mark.parametrize("name", LAYERS)
def test_each_member_is_a_separate_layer_with_the_same_gradients(name):
    make, shape = LAYERS[name]
    layer, x = filled(make()), batch(shape, 3)
    model = uq.convert(
        nn.Sequential(layer, nn.Flatten()), "batch-ensemble", example_input=x, members=3, spread=0.5
    )
    with torch.no_grad(), model.noise_off():
        assert torch.equal(model.sample(x, fast=False)[0], layer(x).flatten(1))
    (factors,) = factors_of(model)
    factors.shift.data.normal_()
    expected = torch.stack([separate_member(layer, factors, member, x).flatten(1) for member in range(3)])
    assert_close(model.sample(x), expected, atol=1e-4, rtol=1e-4)
    y = torch.arange(3)
    loss = F.cross_entropy(expected.flatten(0, 1), y.repeat(3))
    gradients = [
        torch.autograd.grad(each, [*factors.parameters()]) for each in (model.train().loss(x, y), loss)
    ]
    assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("members", [2, 3, 7, 1024])
def test_the_factors_have_the_given_spread_and_a_mean_of_exactly_one(members):
    torch.manual_seed(0)
    noise = balanced_noise(members, 2000, 0.3)
    assert not noise.mean(0).any()
    assert noise.std().item() == pytest.approx(0.3, rel=0.05)


class Reader(nn.Module):
    """Reads its layers' weights without calling them."""

    def __init__(self):
        super().__init__()
        self.plain, self.standardised = nn.Linear(6, 6, bias=False), StdConv2dSame(6, 4, 1)

    def forward(self, x):
        return F.linear(F.linear(x, self.plain.weight), self.standardised.weight.flatten(1))


def test_a_layer_that_is_read_directly_acts_or_is_listed():
    source, x = filled(Reader()), batch((6,))
    model = uq.convert(source, "batch-ensemble", example_input=x, start="all")
    assert [skip.path for skip in model.plan.skips] == ["standardised"]
    (factors,) = factors_of(model)
    assert factors.shift is None
    hidden = source.plain(x * (1 + factors.r_offset[1])) * (1 + factors.s_offset[1])
    assert_close(model.sample(x)[1], F.linear(hidden, source.standardised.weight.flatten(1)))


def tied():
    net = nn.Sequential(nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 6))
    net[2].weight = net[0].weight
    return net


def transformer():
    block = nn.TransformerEncoderLayer(6, 2, 8, dropout=0, batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (1, 6)), block, nn.Flatten(), nn.Linear(6, 4))


@pytest.mark.parametrize(("make", "layers"), [(tied, 2), (transformer, 4)])
def test_every_converted_layer_changes_the_prediction(make, layers):
    x = batch((6,))
    model = uq.convert(filled(make()), "batch-ensemble", example_input=x, start="all")
    assert len(factors_of(model)) == layers
    for parameter in (p for factors in factors_of(model) for p in factors.parameters()):
        before = model.sample(x)
        parameter.data[1, 0] += 1
        after = model.sample(x)
        assert_close(after[0], before[0])
        assert not torch.allclose(after[1], before[1])


def test_the_trunk_runs_once_in_prediction_and_in_training():
    x = batch((3, 8, 8))
    model = uq.convert(filled(TinyResNet()), "batch-ensemble", example_input=x, start="layer2")
    calls = []
    model.sampler.net.conv1.register_forward_hook(lambda *_: calls.append(1))
    for step in (lambda: model.predict(x), lambda: model.train().loss(x, torch.arange(5) % 4)):
        step()
        calls.clear()
        step()
        assert len(calls) == 1


def test_the_factors_have_their_own_rate_and_no_decay():
    model = uq.convert(filled(mlp()), "batch-ensemble", factor_rate=3)
    shared, own = model.param_groups(0.5)
    assert (shared["lr"], own["lr"], own["weight_decay"]) == (0.5, 1.5, 0)
    assert set(own["params"]) == {p for factors in factors_of(model) for p in factors.parameters()}
    assert len(uq.convert(filled(mlp()), "batch-ensemble", train="members").param_groups()) == 1


@pytest.mark.parametrize("norms", ["shared", "member"])
def test_only_a_norm_of_its_own_tracks_a_members_statistics(norms):
    source = filled(mlp())
    model = uq.convert(source, "batch-ensemble", start="all", norms=norms, spread=0.3)
    x, y = labelled(source, (6,))
    model.train().loss(x, y)
    assert torch.equal(model.sampler.net[1].running_mean, source[1].running_mean)
    own = [module for module in model.modules() if isinstance(module, MemberNorm)]
    assert len(own) == (2 if norms == "member" else 0)
    for member in range(4 if own else 0):
        seen = separate_member(source[0], factors_of(model)[0], member, x).mean(0)
        assert_close(own[0].running_mean[member], source[1].running_mean.lerp(seen, 0.1))
