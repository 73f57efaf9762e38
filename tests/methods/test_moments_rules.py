"""Each rule against sampling from the Gaussian that it was given."""

import pytest
import torch
from timm import layers
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from uqconvert.methods.moments import Gaussian
from uqconvert.methods.moments.gaussian import NoRule

DRAWS = 4000
SHAPE = (1, 4, 5, 6)


def random(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed + len(shape) + sum(shape)))


def seeded(make):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = make()
        for tensor in (*module.parameters(), *module.buffers()):
            if tensor.is_floating_point():
                tensor.data += 0.3 * torch.rand_like(tensor)
    return module.eval().requires_grad_(False)


def assigned(x, y):
    x = x.clone()
    x[:, :2] = y[:, 2:]
    x[:, 3] += 1
    x[..., 0] = 0
    return x


def tokens(x):
    return x.flatten(2).mT


MASK = random(5, 5) > -0.5
PLAIN = random(*SHAPE, seed=9)
ATTENTION = seeded(lambda: nn.MultiheadAttention(4, 2, batch_first=True))

# These hold for any amount of noise.
EXACT = {
    "linear": seeded(lambda: nn.Linear(6, 3)),
    "conv": seeded(lambda: nn.Conv2d(4, 6, 3, 2, 1, groups=2)),
    "conv1d": lambda x: F.conv1d(x.flatten(2), random(3, 4, 2), dilation=2),
    "transposed conv": seeded(lambda: nn.ConvTranspose2d(4, 3, 3, 2)),
    "same conv": seeded(lambda: layers.Conv2dSame(4, 3, 3, 2)),
    "standardised conv": seeded(lambda: layers.StdConv2d(4, 3, 3)),
    "batch norm": seeded(lambda: nn.BatchNorm2d(4)),
    "batch norm and relu": seeded(lambda: layers.BatchNormAct2d(4)),
    "relu": F.relu,
    "relu in place": lambda x: nn.ReLU(inplace=True)(x + 0),
    "leaky relu": nn.LeakyReLU(0.2),
    "prelu": seeded(lambda: nn.PReLU(4)),
    "abs": torch.abs,
    "square": lambda x: x * x,
    "cube": lambda x: x**3,
    "exp": lambda x: (x / 3).exp(),
    "doubled": lambda x: x + x,
    "constants": lambda x: 2 - (PLAIN - x) / 3 * PLAIN,
    "average pool": lambda x: F.avg_pool2d(x, 3, 2, 1),
    "average pool, valid cells": nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
    "adaptive pool": nn.AdaptiveAvgPool2d((3, 4)),
    "global pool": nn.AdaptiveAvgPool2d(1),
    "max of two": lambda x: F.max_pool2d(x, (1, 2), padding=(0, 1), ceil_mode=True),
    "nearest": nn.Upsample(scale_factor=2),
    "bilinear": lambda x: F.interpolate(x, (7, 11), mode="bilinear"),
    "bicubic": lambda x: F.interpolate(x, scale_factor=1.5, mode="bicubic", align_corners=True),
    "mean and sum": lambda x: x.mean(1, keepdim=True).sum(-1).cumsum(-1),
    "pad": lambda x: F.pad(F.pad(x, (1, 2), value=3.0), (1, 1, 1, 0), mode="reflect"),
    "moves": lambda x: x.roll(2, -1).permute(0, 2, 3, 1).contiguous().view(-1, 30, 4)[:, 1::2].flip(1),
    "split": lambda x: torch.stack([*x.chunk(2, 1)[::-1], x.split([2, 2], 1)[0]], 1).unbind(2)[1],
    "pixel shuffle": nn.PixelShuffle(2),
    "unfold": lambda x: F.unfold(x, 2, padding=1),
    "masks": lambda x: torch.where(PLAIN > 0, x, 2.0).masked_fill(PLAIN < -1, 5),
    "casts": lambda x: x.double().type_as(PLAIN).to(PLAIN),
    "einsum with a constant": lambda x: torch.einsum("bchw,dw,c->bdh", x, random(3, 6), random(4)),
    "add": lambda x, y: torch.sub(x, y, alpha=2),
    "multiply": lambda x, y: x * y[..., :1, :1],
    "addcmul": lambda x, y: torch.addcmul(PLAIN, x, y, value=2),
    "concatenate": lambda x, y: torch.cat([x, PLAIN.expand(len(x), -1, -1, -1), y], 1),
    "assign": assigned,
    "maximum": lambda x, y: torch.maximum(x, y),
    "minimum": lambda x, y: torch.min(x, y),
    "matmul": lambda x, y: x @ y.transpose(-1, -2),
    "einsum": lambda x, y: torch.einsum("bchw,bdhw->bcd", x, y),
}
# These are close at a standard deviation near 0.7.
CLOSE = {
    **{name: getattr(F, name) for name in ("gelu", "silu", "sigmoid", "tanh", "mish", "softplus", "elu")},
    "gelu by tanh": nn.GELU("tanh"),
    "hard swish": nn.Hardswish(),
    "hard sigmoid": nn.Hardsigmoid(),
    "relu6": nn.ReLU6(),
    "sine, by its pointwise tag": torch.sin,
    "glu": lambda x: F.glu(x, 1),
    "max pool": nn.MaxPool2d(3, 2, 1),
    "dilated max pool": nn.MaxPool2d(2, 1, dilation=2),
    "adaptive max pool": nn.AdaptiveMaxPool2d(2),
    "amax": lambda x: x[..., :2, :3].amax((2, 3), keepdim=True),
    "min along an axis": lambda x: x.min(1)[0],
}
# These are right to first order.
LINEARISED = {
    "layer norm": seeded(lambda: nn.LayerNorm(6)),
    "layer norm 2d": seeded(lambda: layers.LayerNorm2d(4)),
    "rms norm": seeded(lambda: nn.RMSNorm((5, 6))),
    "group norm": seeded(lambda: layers.GroupNormAct(4, 2, apply_act=False)),
    "instance norm": seeded(lambda: nn.InstanceNorm2d(4, affine=True)),
    "normalize": lambda x: F.normalize(x, dim=-1),
    "var": lambda x: x.var((2, 3), unbiased=False),
    "std": lambda x: torch.std_mean(x, -1)[0],
    "norm": lambda x: x.norm(p=2, dim=(2, 3), keepdim=True),
    "roots": lambda x: (x + 6).rsqrt().log(),
    "divide": lambda x, y: x / (y + 6),
    "softmax": nn.Softmax(-1),
    "log softmax": lambda x: x.log_softmax(1),
    "attention, queries": lambda x: F.scaled_dot_product_attention(x, *[expanded(PLAIN, x)] * 2),
    "attention, keys and values": lambda x, y: F.scaled_dot_product_attention(expanded(PLAIN, x), x, y, MASK),
    "causal attention": lambda x, y: F.scaled_dot_product_attention(expanded(PLAIN, x), x, y, is_causal=True),
}
ALL = EXACT | CLOSE | LINEARISED


def expanded(tensor, like):
    return tensor.expand(len(like), -1, -1, -1)


def inputs_of(function, std):
    count = getattr(getattr(function, "__code__", None), "co_argcount", 1)
    count = 2 if count == 2 and function.__module__ == __name__ else 1
    return [
        Gaussian(random(*SHAPE, seed=i), std**2 * (0.5 + random(*SHAPE, seed=i + 2).sigmoid()))
        for i in range(count)
    ]


def errors(function, std):
    """Of the mean and of the standard deviation, as shares of the typical standard deviation."""
    inputs = inputs_of(function, std)
    draws = function(
        *(x.mean_ + x.var_.sqrt() * random(DRAWS, *SHAPE[1:], seed=i) for i, x in enumerate(inputs))
    )
    mean, var = function(*inputs).moments
    gaps = (mean[0] - draws.mean(0), var[0].sqrt() - draws.std(0))
    return [(gap.square().mean() / draws.var(0).mean()).sqrt().item() for gap in gaps]


@pytest.mark.parametrize("name", EXACT)
def test_exact_rules_match_sampling(name):
    assert max(errors(EXACT[name], 0.7)) < 0.035


@pytest.mark.parametrize("name", CLOSE)
def test_quadrature_and_maxima_are_close_to_sampling(name):
    assert max(errors(CLOSE[name], 0.7)) < 0.08


@pytest.mark.parametrize("name", LINEARISED)
def test_linearised_rules_match_sampling_of_small_noise(name):
    mean_error, deviation_error = errors(LINEARISED[name], 0.02)
    assert mean_error < 0.06
    # The scores of one query share its noise, which the rule ignores and the corrections make up for.
    assert deviation_error < (0.45 if "attention" in name else 0.05)


def test_attention_is_right_to_first_order_in_independent_scores():
    def biased(x):
        fixed = expanded(PLAIN, x)
        return F.scaled_dot_product_attention(fixed, fixed, fixed + 3, x[..., :5], scale=0.1)

    assert max(errors(biased, 0.02)) < 0.035


@pytest.mark.parametrize("name", [*ALL, "multi-head attention"])
def test_no_variance_gives_the_plain_output_and_finite_gradients(name):
    function = ALL.get(name, lambda x: ATTENTION(*[tokens(x)] * 3)[0])
    inputs = inputs_of(function, 0)
    expected = function(*(x.mean_ for x in inputs))
    leaves = [moment.requires_grad_() for x in inputs for moment in x.moments]
    mean, var = function(*inputs).moments
    assert_close(mean, expected, atol=1e-5, rtol=1e-4)
    assert 0 <= var.min() <= var.max() < 1e-10
    assert all(each.isfinite().all() for each in torch.autograd.grad(mean.sum() + var.sum(), leaves))


def test_noisy_weights_match_sampling():
    parts = [Gaussian(random(*shape), random(*shape, seed=1).sigmoid()) for shape in ((1, 5), (3, 5), (3,))]
    x, weight, bias = (g.mean_ + g.var_.sqrt() * random(5 * DRAWS, *g.shape) for g in parts)
    draws = x @ weight.mT + bias[:, None]
    assert_close(F.linear(*parts).var_, draws.var(0), rtol=0.05, atol=0)


@pytest.mark.parametrize("gradients", [False, True])
def test_relu_keeps_a_small_variance_beside_a_large_mean(gradients):
    mean = torch.tensor([1e4, 30.0, -30.0, -1e4], requires_grad=gradients)
    result = F.relu(Gaussian(mean, torch.full((4,), 1e-4)))
    assert_close(result.var_, torch.tensor([1e-4, 1e-4, 0, 0]), rtol=1e-4, atol=1e-12)


def test_relu_in_pieces_serves_any_layout():
    mean, var = random(3, 8, 40, 50), random(3, 8, 40, 50, seed=1).square()
    expected = F.relu(Gaussian(mean.clone().requires_grad_(), var))
    last = mean.contiguous(memory_format=torch.channels_last)
    for part in (slice(None), slice(None, None, 2)):
        result = F.relu(Gaussian(last[:, part], var[:, part]))
        assert_close(result.moments, tuple(moment[:, part] for moment in expected.moments))


@pytest.mark.parametrize(
    "function",
    [
        torch.fft.rfft,
        torch.sort,
        torch.argmax,
        torch.isnan,
        torch.round,
        torch.acos,
        torch.bernoulli,
        lambda x: x > 0,
        lambda x: x.long(),
        lambda x: x.data,
        lambda x: x.max(1)[1],
        lambda x: torch.atan2(PLAIN, x),
        lambda x: F.dropout(x, 0.5),
        lambda x: PLAIN.clone().__setitem__(0, x),
    ],
)
def test_an_op_with_no_rule_is_refused(function):
    with pytest.raises(NoRule):
        function(*inputs_of(F.relu, 1))
