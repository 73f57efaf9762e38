"""Pooling and resizing."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from uqconvert.methods.moments.gaussian import Gaussian, NoRule, Op, rule
from uqconvert.methods.moments.rules.arithmetic import larger
from uqconvert.methods.moments.rules.linear import axes_of
from uqconvert.methods.moments.rules.movement import moved

# Stands for minus infinity, whose differences would be NaN.
_LOWEST = -1e30


def _spatial_axes(op: Op) -> int:
    return next(count for count in (1, 2, 3) if f"{count}d" in op.__name__)


def _separable(op: Callable[[Tensor], Tensor], x: Gaussian, axes: int) -> Gaussian:
    """For a linear map that acts on each of the last `axes` by a matrix, which the op itself reveals."""
    mean, var, sizes = op(x.mean_), x.var_, x.shape[-axes:]
    of_ones = op(var.new_ones(1, 1, *sizes))[0, 0]
    for axis, size in enumerate(sizes):
        lines = torch.eye(size).to(var).view(size, 1, *(size if each == axis else 1 for each in range(axes)))
        response = op(lines.expand(size, 1, *sizes).contiguous())[:, 0]
        matrix = response.movedim(1 + axis, 1).reshape(size, of_ones.shape[axis], -1)[..., 0]
        var = (var.movedim(axis - axes, -1) @ (matrix / matrix.sum(0)).square()).movedim(-1, axis - axes)
    return Gaussian(mean, var * of_ones.square())


@rule("avg_pool1d", "avg_pool2d", "avg_pool3d", sums=True)
def average_pool(op: Op, x: Gaussian, *args: Any, **kwargs: Any) -> Gaussian:
    return _separable(lambda values: op(values, *args, **kwargs), x, _spatial_axes(op))


@rule("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", sums=True)
def adaptive_average_pool(op: Op, x: Gaussian, output_size: Any) -> Gaussian:
    axes = _spatial_axes(op)
    if set(_per_axis(output_size, axes)) == {1}:
        return x.mean(tuple(range(-axes, 0)), keepdim=True)
    return average_pool(op, x, output_size)


@rule("interpolate", sums=True)
def resize(op: Op, x: Gaussian, *args: Any, **kwargs: Any) -> Gaussian:
    if kwargs.get("mode", "nearest").startswith("nearest"):
        return moved(op, x, *args, **kwargs)
    return _separable(lambda values: op(values, *args, **kwargs), x, x.ndim - 2)


def _per_axis(value: int | Sequence[int], axes: int) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * axes if len(values) == 1 else values


def _largest_along(x: Gaussian, axis: int) -> Gaussian:
    """A knockout: each round keeps the larger of each pair."""
    while (size := x.shape[axis]) > 1:
        first, second, odd = x.split([size // 2, size // 2, size % 2], axis)
        x = torch.cat([larger(first, second), odd], axis) if size % 2 else larger(first, second)  # type: ignore[assignment,list-item]
    return x.squeeze(axis)


@rule("max_pool1d", "max_pool2d", "max_pool3d", sums=True)
def max_pool(
    op: Op,
    x: Gaussian,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Gaussian:
    axes = _spatial_axes(op)
    settings = (kernel_size, stride or kernel_size, padding, dilation)
    # timm's "same" pooling has padded with minus infinity already.
    x = Gaussian(x.mean_.clamp_min(_LOWEST), x.var_)
    outputs = op(x.mean_.new_zeros(1, 1, *x.shape[-axes:]), *settings, ceil_mode).shape
    for axis, size, step, pad, gap in zip(
        range(-axes, 0), *(_per_axis(s, axes) for s in settings), strict=True
    ):
        span = gap * (size - 1) + 1
        after = (outputs[axis] - 1) * step + span - pad - x.shape[axis]
        x = F.pad(x, [0, 0] * (-axis - 1) + [pad, after], value=_LOWEST)  # type: ignore[assignment,arg-type]
        x = _largest_along(x.unfold(axis, span, step)[..., ::gap], -1)
    return x


@rule("adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d", sums=True)
def adaptive_max_pool(op: Op, x: Gaussian, output_size: Any, return_indices: bool = False) -> Gaussian:
    axes = _spatial_axes(op)
    for axis, count in zip(range(-axes, 0), _per_axis(output_size, axes), strict=True):
        size = x.shape[axis]
        count = count or size
        bounds = [(i * size // count, math.ceil((i + 1) * size / count)) for i in range(count)]
        windows: Any = [_largest_along(x.narrow(axis, start, end - start), axis) for start, end in bounds]
        x = torch.stack(windows, axis)  # type: ignore[assignment]
    return x


@rule("amax", sums=True)
def largest(op: Op, x: Gaussian, dim: Any = None, keepdim: bool = False) -> Gaussian:
    for axis in sorted((axis % x.ndim for axis in axes_of(x, dim)), reverse=True):
        x = _largest_along(x, axis).unsqueeze(axis) if keepdim else _largest_along(x, axis)
    return x


@rule("amin", sums=True)
def smallest(op: Op, x: Gaussian, dim: Any = None, keepdim: bool = False) -> Gaussian:
    return -largest(op, -x, dim, keepdim)


class _Values(tuple[Any, ...]):
    """What `max` returns along an axis, less the indices, which have no mean."""

    @property
    def values(self) -> Gaussian:
        return self[0]

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(0) if index == 0 else self.indices

    @property
    def indices(self) -> Tensor:
        raise NoRule("the index of a maximum or minimum")


@rule("max", "min", sums=True)
def extreme(op: Op, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    is_max = op.__name__ == "max"
    if isinstance(dim, Gaussian | Tensor):
        return (torch.maximum if is_max else torch.minimum)(x, dim)  # type: ignore[arg-type]
    values = (largest if is_max else smallest)(op, x, dim, keepdim)
    return values if dim is None else _Values([values, None])
