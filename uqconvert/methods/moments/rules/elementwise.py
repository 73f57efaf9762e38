"""Functions of one element: exact for ReLU, exp and squares, by quadrature or to first order for the rest."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uqconvert.methods.moments.gaussian import POINTWISE, Gaussian, NoRule, Op, gaussians_in, rule

# Keeps the root of a variance of zero, and its gradient, finite.
FLOOR = 1e-14
# exp(-18) is below float32's rounding, and still far from the denormal numbers that slow a convolution.
_LOWEST_EXPONENT = -18.0
# Without gradients, ReLU works on pieces of this many elements a thread, which stay in the cache.
_PIECE = 2**15
# Five points cannot find a jump or a pole.
_JUMPING = frozenset(
    {"round", "floor", "ceil", "trunc", "frac", "sign", "sgn", "hardshrink", "threshold", "tan", "digamma"}
    | {"asin", "acos", "acosh", "atanh", "logit", "erfinv", "lgamma"}
)
_POINTS, _WEIGHTS = np.polynomial.hermite_e.hermegauss(5)
_OFF_CENTRE = [
    (x.item(), (w / _WEIGHTS.sum()).item()) for x, w in zip(_POINTS, _WEIGHTS, strict=True) if abs(x) > 0.1
]


def rectified(mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean and variance of max(x, 0), and the chance that x > 0."""
    width = (2 * var + FLOOR).sqrt()
    ratio = mean / width
    above = (1 + ratio.erf()) / 2
    density = (-ratio.clamp(-5, 5).square()).clamp_min(_LOWEST_EXPONENT).exp() / (2 * math.sqrt(math.pi))
    new_mean = mean * above + width * density
    # In this form no two terms of the size of mean^2 cancel.
    return new_mean, (var * above + new_mean * (mean - new_mean)).clamp_min(0), above


def _rectified_in_pieces(mean: Tensor, var: Tensor) -> Gaussian:
    """`rectified`, with no temporary tensor larger than a piece."""
    new_mean, new_var = torch.empty_like(mean), torch.empty_like(mean)
    order = sorted(range(mean.ndim), key=new_mean.stride().__getitem__, reverse=True)
    size = _PIECE * torch.get_num_threads()
    pieces = (each.permute(order).reshape(-1).split(size) for each in (mean, var, new_mean, new_var))
    floor, half, zero = mean.new_tensor([FLOOR, 0.5, 0]).unbind()
    for m, v, new_m, new_v in zip(*pieces, strict=True):
        width = torch.add(floor, v, alpha=2).sqrt_()
        ratio = m / width
        density = torch.addcmul(zero, ratio, ratio, value=-1).clamp_min_(_LOWEST_EXPONENT).exp_()
        above = torch.add(half, ratio.erf_(), alpha=0.5, out=ratio)
        torch.mul(m, above, out=new_m).addcmul_(width, density, value=0.5 / math.sqrt(math.pi))
        torch.sub(m, new_m, out=new_v).mul_(new_m).addcmul_(v, above).clamp_min_(0)
    return Gaussian(new_mean, new_var)


@rule("relu")
def relu(op: Op, x: Gaussian) -> Gaussian:
    if any(moment.requires_grad for moment in x.moments) or not x.is_cpu or not x.numel():
        return Gaussian(*rectified(*x.moments)[:2])
    return _rectified_in_pieces(*x.moments)


def _leaky(x: Gaussian, slope: float | Tensor) -> Gaussian:
    """slope * x + (1 - slope) * relu(x), where x and relu(x) have the covariance var * P(x > 0)."""
    mean, var, above = rectified(*x.moments)
    rest = 1 - slope
    var = rest**2 * var + x.var_ * (slope**2 + 2 * slope * rest * above)
    return Gaussian(slope * x.mean_ + rest * mean, var.clamp_min(0))


@rule("leaky_relu")
def leaky_relu(op: Op, x: Gaussian, negative_slope: float = 0.01) -> Gaussian:
    return _leaky(x, negative_slope)


@rule("abs")
def absolute(op: Op, x: Gaussian) -> Gaussian:
    return _leaky(x, -1.0)


@rule("prelu")
def prelu(op: Op, x: Gaussian, weight: Tensor) -> Gaussian:
    if isinstance(weight, Gaussian):
        raise NoRule("prelu with variance in its slope")
    return _leaky(x, weight.reshape(-1, *[1] * (x.ndim - 2)))


@rule("exp")
def exponential(op: Op, x: Gaussian) -> Gaussian:
    mean = (x.mean_ + x.var_ / 2).exp()
    return Gaussian(mean, mean.square() * x.var_.expm1())


@rule("square")
def square(op: Op, x: Gaussian) -> Gaussian:
    squared = x.mean_.square()
    return Gaussian(squared + x.var_, x.var_ * (4 * squared + 2 * x.var_))


@rule(POINTWISE, "gelu", "silu", "mish", "sigmoid", "tanh", "softplus", "log_sigmoid", "elu", "selu", "celu")
@rule("hardswish", "hardsigmoid", "hardtanh", "relu6", "clamp", "clamp_min", "clamp_max", "clip")
def by_quadrature(op: Op, x: Gaussian, *args: Any, **kwargs: Any) -> Gaussian:
    """Gauss-Hermite quadrature of the op itself. Sums are taken around op(mean), so nothing large cancels."""
    if op.__name__ in _JUMPING:
        raise NoRule(op.__name__)
    if gaussians_in((args, kwargs)):
        raise NoRule(f"{op.__name__} with variance in more than its first argument")
    centre, deviation = op(x.mean_, *args, **kwargs), x.var_.clamp_min(1e-30).sqrt()
    if not isinstance(centre, Tensor) or not centre.is_floating_point():
        raise NoRule(op.__name__)
    shift, power = torch.zeros_like(centre), torch.zeros_like(centre)
    for point, weight in _OFF_CENTRE:
        change = op(torch.add(x.mean_, deviation, alpha=point), *args, **kwargs) - centre
        shift.add_(change, alpha=weight)
        power.addcmul_(change, change, value=weight)
    return Gaussian(centre + shift, power.addcmul_(shift, shift, value=-1).clamp_min(0))


def _first_order(mean: Tensor, slope: Tensor, x: Gaussian) -> Gaussian:
    """For functions with a pole or a bounded domain, which a quadrature point could cross."""
    return Gaussian(mean, torch.where(x.var_ > 0, slope.square() * x.var_, 0))


@rule("pow")
def power(op: Op, x: Gaussian, exponent: Any) -> Gaussian:
    if isinstance(exponent, Gaussian):
        return (exponent * (math.log(x) if isinstance(x, int | float) else x.log())).exp()
    if isinstance(exponent, int | float) and exponent >= 0 and exponent == int(exponent):
        return square(op, x) if exponent == 2 else by_quadrature(torch.pow, x, exponent)
    return _first_order(x.mean_**exponent, exponent * x.mean_ ** (exponent - 1), x)


@rule("sqrt", "rsqrt", "reciprocal")
def named_power(op: Op, x: Gaussian) -> Gaussian:
    return power(op, x, {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1}[op.__name__])


@rule("log", "log2", "log10", "log1p")
def logarithm(op: Op, x: Gaussian) -> Gaussian:
    base = {"log2": 2, "log10": 10}.get(op.__name__, math.e)
    return _first_order(op(x.mean_), 1 / (math.log(base) * (x.mean_ + (op.__name__ == "log1p"))), x)


@rule("glu")
def gated(op: Op, x: Gaussian, dim: int = -1) -> Gaussian:
    value, gate = x.chunk(2, dim)
    return value * gate.sigmoid()
