"""Sums of products: linear layers, convolutions, matmul and einsum, and sums and means along axes."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from uqconvert.methods.moments.gaussian import Gaussian, NoRule, Op, rule
from uqconvert.methods.moments.rules.arithmetic import of_two_sources

Operand = Gaussian | Tensor


def mean_of(x: Any) -> Any:
    return x.mean_ if isinstance(x, Gaussian) else x


def bilinear(
    op: Callable[[Tensor, Tensor], Tensor], a: Operand, b: Operand, mean: Tensor | None = None
) -> Gaussian:
    """`op` sums products of one element of `a` and one of `b`, so the same op on squares gives the variance."""
    mean = op(mean_of(a), mean_of(b)) if mean is None else mean
    if isinstance(a, Gaussian) and isinstance(b, Gaussian):
        return of_two_sources(mean, op(a.var_, b.var_ + b.mean_.square()) + op(a.mean_.square(), b.var_))
    if isinstance(a, Gaussian):
        return Gaussian(mean, op(a.var_, b.square()))
    return Gaussian(mean, op(a.square(), b.var_)) if isinstance(b, Gaussian) else Gaussian.of(mean)


def _layer(op: Op, x: Operand, weight: Operand, bias: Operand | None, axes_after_channel: int) -> Gaussian:
    result = bilinear(lambda a, b: op(a, b, None), x, weight, op(mean_of(x), mean_of(weight), mean_of(bias)))
    # Weights have noise of their own, and each unit of a linear layer has its own weights.
    result.assumed, result.independent = False, isinstance(x, Tensor) and x.ndim == 2
    if isinstance(bias, Gaussian):
        result.var_ = result.var_ + bias.var_.reshape(-1, *[1] * axes_after_channel)
    return result


@rule("linear", sums=True)
def linear(op: Op, x: Operand, weight: Operand, bias: Operand | None = None) -> Gaussian:
    result = _layer(F.linear, x, weight, bias, 0)
    if isinstance(x, Gaussian) and x.ndim == weight.ndim == 2:
        result.mixing = mean_of(weight), copy.copy(x)
        if x.fresh is not None and not x.independent:
            result.fresh = F.linear(x.fresh, mean_of(weight).square())
    return result


@rule("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", sums=True)
def convolution(op: Op, x: Operand, weight: Operand, bias: Any = None, *args: Any, **kwargs: Any) -> Gaussian:
    return _layer(lambda *operands: op(*operands, *args, **kwargs), x, weight, bias, weight.ndim - 2)


@rule("matmul", "mm", "bmm", "mv", "outer", "tensordot", sums=True)
def product(op: Op, x: Operand, other: Operand, *args: Any, **kwargs: Any) -> Gaussian:
    return bilinear(lambda a, b: op(a, b, *args, **kwargs), x, other)


@rule("addmm", "baddbmm")
def add_product(op: Op, x: Any, a: Any, b: Any, *, beta: float = 1, alpha: float = 1) -> Gaussian:
    result: Any = torch.add(x * beta, a @ b, alpha=alpha)
    result.independent = False
    return result


@rule("einsum", sums=True)
def einsum(op: Op, equation: str, *operands: Any) -> Gaussian:
    operands = tuple(operands[0]) if isinstance(operands[0], tuple | list) else operands
    if len(operands) == 2:
        return bilinear(lambda a, b: torch.einsum(equation, a, b), *operands)
    if sum(isinstance(each, Gaussian) for each in operands) > 1:
        raise NoRule("einsum of over two operands, with variance in several")
    squares = [each.var_ if isinstance(each, Gaussian) else each.square() for each in operands]
    return Gaussian(torch.einsum(equation, *map(mean_of, operands)), torch.einsum(equation, *squares))


@rule("sum", "cumsum", "fold", sums=True)
def total(op: Op, x: Gaussian, *args: Any, **kwargs: Any) -> Gaussian:
    return Gaussian(*(op(moment, *args, **kwargs) for moment in x.moments))


@rule("mean", sums=True)
def average(op: Op, x: Gaussian, *args: Any, **kwargs: Any) -> Gaussian:
    mean, var = (op(moment, *args, **kwargs) for moment in x.moments)
    return Gaussian(mean, var * (mean.numel() / max(x.numel(), 1)))


def axes_of(x: Gaussian, dim: Any) -> tuple[int, ...]:
    return (dim,) if isinstance(dim, int) else tuple(dim or range(x.ndim))


@rule("var", "std", sums=True)
def variance(
    op: Op,
    x: Gaussian,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: Any = None,
) -> Gaussian:
    axes = axes_of(x, dim)
    count = math.prod(x.shape[axis] for axis in axes)
    centred = Gaussian(x.mean_ - x.mean_.mean(axes, keepdim=True), x.var_)
    squares, noise = centred.square().sum(axes, keepdim=keepdim), x.var_.mean(axes, keepdim=keepdim)
    # Subtracting the sample's own mean takes away one element's worth of the noise.
    result = (squares - noise) / (count - (unbiased if correction is None else correction))
    return result.sqrt() if op.__name__ == "std" else result


@rule("var_mean", "std_mean", sums=True)
def variance_and_mean(op: Op, x: Gaussian, dim: Any = None, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    spread = variance(torch.std if op.__name__ == "std_mean" else torch.var, x, dim, *args, **kwargs)
    return spread, x.mean(axes_of(x, dim)).reshape(spread.shape)


@rule("norm", "linalg_vector_norm", sums=True)
def length(
    op: Op, x: Gaussian, p: Any = 2, dim: Any = None, keepdim: bool = False, **kwargs: Any
) -> Gaussian:
    p = kwargs.get("ord", 2 if p == "fro" else p)
    if p not in (1, 2):
        raise NoRule(f"the {p}-norm")
    if p == 1:
        return x.abs().sum(axes_of(x, dim), keepdim=keepdim)
    return x.square().sum(axes_of(x, dim), keepdim=keepdim).sqrt()
