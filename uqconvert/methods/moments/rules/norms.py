"""Norms. Those that use the input's own statistics are linearised, statistics included."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from uqconvert.methods.moments.gaussian import Gaussian, NoRule, Op, rule

Operand = Gaussian | Tensor


def _standardised(x: Any, axes: Sequence[int], eps: float, centre: bool = True) -> Any:
    """z = (x - mean) / s has the Jacobian (I - (1 + z z') / D) / s. Without centring, the 1 is left out."""

    def average(values: Tensor) -> Tensor:
        return values.mean(tuple(axes), keepdim=True)

    mean, var = x.moments if isinstance(x, Gaussian) else (x, None)
    mean = mean - average(mean) if centre else mean
    if var is None:
        return mean * (average(mean.square()) + eps).rsqrt()
    count, noise = math.prod(x.shape[axis] for axis in axes), average(var)
    precision = 1 / (average(mean.square()) + noise * (1 - centre / count) + eps)
    z = mean * precision.sqrt()
    z2 = z.square()
    through_statistics = z2 * average(z2 * var)
    if centre:
        through_statistics = through_statistics + noise + 2 * z * average(z * var)
    var = var + (through_statistics - 2 * var * (z2 + centre)) / count
    return Gaussian(z, var.clamp_min(0) * precision)


def _affine(x: Any, weight: Any, bias: Any) -> Any:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _per_channel(x: Operand, *values: Operand | None) -> list[Any]:
    return [None if each is None else each.reshape(-1, *[1] * (x.ndim - 2)) for each in values]


@rule("batch_norm")
def batch_norm(
    op: Op,
    x: Any,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Gaussian:
    if training or running_var is None:
        raise NoRule("batch_norm on the statistics of the batch")
    centre, scale, weight, bias = _per_channel(x, running_mean, (running_var + eps).rsqrt(), weight, bias)
    if isinstance(weight, Gaussian) or isinstance(bias, Gaussian):
        # Neighbours share their channel's gain, but it is independent of the input: the product is exact.
        result = _affine((x - centre) * scale, weight, bias)
        result = Gaussian(*result.moments)
        result.independent = False
        return result
    scale = scale if weight is None else scale * weight
    shift = -centre * scale if bias is None else bias - centre * scale
    return Gaussian(torch.addcmul(shift, x.mean_, scale), x.var_ * scale.square())


@rule("layer_norm", sums=True)
def layer_norm(
    op: Op,
    x: Operand,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Gaussian:
    return _affine(_standardised(x, range(-len(normalized_shape), 0), eps), weight, bias)


@rule("rms_norm", sums=True)
def rms_norm(
    op: Op, x: Operand, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None
) -> Gaussian:
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    return _affine(_standardised(x, range(-len(normalized_shape), 0), eps, centre=False), weight, None)


@rule("group_norm", sums=True)
def group_norm(
    op: Op, x: Operand, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Gaussian:
    groups = _standardised(x.reshape(len(x), num_groups, -1), [2], eps)
    return _affine(groups.reshape(x.shape), *_per_channel(x, weight, bias))


@rule("instance_norm", sums=True)
def instance_norm(
    op: Op,
    x: Operand,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Gaussian:
    if use_input_stats:
        return group_norm(op, x, x.shape[1], weight, bias, eps)
    return batch_norm(op, x, running_mean, running_var, weight, bias, eps=eps)


@rule("normalize", sums=True)
def unit_length(
    op: Op, x: Gaussian, p: float = 2, dim: int = 1, eps: float = 1e-12, out: None = None
) -> Gaussian:
    if p != 2 or not isinstance(dim, int):
        raise NoRule("normalize, other than by the 2-norm along one axis")
    return _standardised(x, [dim], eps**2 / x.shape[dim], centre=False) / math.sqrt(x.shape[dim])
