"""Sums, products and maxima of two values, which are taken as independent unless they are the same one."""

from typing import Any

import torch
from torch import Tensor

from uqconvert.methods.moments.gaussian import Gaussian, NoRule, Op, rule
from uqconvert.methods.moments.rules.elementwise import rectified


def of_two_sources(mean: Tensor, var: Tensor) -> Gaussian:
    """Both operands have variance, which may come from the same noise."""
    result = Gaussian(mean, var)
    result.assumed, result.owns_var = True, var.shape == mean.shape
    return result


@rule("add")
def add(op: Op, x: Any, other: Any, *, alpha: float = 1) -> Gaussian:
    if x is other:
        return multiply(op, x, 1 + alpha)
    if isinstance(x, Gaussian) and isinstance(other, Gaussian):
        return of_two_sources(x.mean_.add(other.mean_, alpha=alpha), x.var_.add(other.var_, alpha=alpha**2))
    if isinstance(x, Gaussian):
        return Gaussian(x.mean_.add(other, alpha=alpha), x.var_)
    return add(op, other if alpha == 1 else other * alpha, x)


@rule("sub", "subtract")
def subtract(op: Op, x: Any, other: Any, *, alpha: float = 1) -> Gaussian:
    return add(op, x, other, alpha=-alpha)


@rule("neg", "negative")
def negate(op: Op, x: Gaussian) -> Gaussian:
    return Gaussian(-x.mean_, x.var_)


@rule("mul", "multiply")
def multiply(op: Op, x: Any, other: Any) -> Gaussian:
    if x is other:
        return x.square()
    x, other = (x, other) if isinstance(x, Gaussian) else (other, x)
    if not isinstance(other, Gaussian):
        return Gaussian(x.mean_ * other, x.var_ * (other * other))
    var = torch.addcmul(x.var_ * (other.var_ + other.mean_.square()), x.mean_.square(), other.var_)
    return of_two_sources(x.mean_ * other.mean_, var)


@rule("div", "divide", "true_divide", "truediv")
def divide(op: Op, x: Any, other: Any, *, rounding_mode: str | None = None) -> Gaussian:
    if rounding_mode is not None:
        raise NoRule("division with rounding")
    if isinstance(other, Gaussian):
        return other.reciprocal() * x
    return Gaussian(x.mean_ / other, x.var_ / other / other)


@rule("addcmul")
def add_product(op: Op, x: Any, tensor1: Any, tensor2: Any, *, value: float = 1) -> Any:
    return torch.add(x, tensor1 * tensor2, alpha=value)


@rule("lerp")
def interpolate_between(op: Op, start: Any, end: Any, weight: Any) -> Gaussian:
    return start * (1 - weight) + end * weight


def larger(a: Gaussian, b: Gaussian) -> Gaussian:
    """Clark's exact moments, as high + relu(low - high): a value far below the other then changes nothing."""
    a_leads = a.mean_ >= b.mean_
    gain, var, overtakes = rectified((a.mean_ - b.mean_).abs().clamp_max(1e9).neg(), a.var_ + b.var_)
    leader_var = torch.where(a_leads, a.var_, b.var_)
    return Gaussian(torch.maximum(a.mean_, b.mean_) + gain, var + leader_var * (1 - 2 * overtakes))


@rule("maximum")
def maximum(op: Op, x: Gaussian | Tensor, other: Gaussian | Tensor) -> Gaussian:
    result = larger(Gaussian.of(x), Gaussian.of(other))
    result.assumed = isinstance(x, Gaussian) and isinstance(other, Gaussian)
    return result


@rule("minimum")
def minimum(op: Op, x: Gaussian | Tensor, other: Gaussian | Tensor) -> Gaussian:
    return -maximum(op, -x, -other)
