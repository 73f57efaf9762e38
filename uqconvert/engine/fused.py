"""A convolution with its BatchNorm, residual add and ReLU in one step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uqconvert.torch_internals import (
    onednn_convolution,
    onednn_convolution_onto,
    onednn_has_bfloat16,
    onednn_packed_weight,
)

# More than the views of one batch.
_REPEATS = 8


class ReorderedWeight:
    """A weight in oneDNN's layout for the latest shape of input. Any other layout is converted in each call,
    which can take ten times as long as the convolution.

    The layout seldom depends on the number of rows, which `mean_draws` changes in every call. So after the first batch,
    a new number of rows must last before it gets its own.
    """

    def __init__(self, weight: Tensor, geometry: tuple[Any, ...], shape: Sequence[int]) -> None:
        self.weight, self.geometry = weight, geometry
        self.latest = self._pack(shape)
        self.rows, self.repeats, self.for_example = 0, 0, True

    def _pack(self, shape: Sequence[int]) -> tuple[tuple[int, ...], Tensor]:
        packed = onednn_packed_weight(self.weight, *self.geometry, list(shape))
        return tuple(shape), packed

    def for_input(self, x: Tensor) -> Tensor:
        shape, packed_for = tuple(x.shape), self.latest[0]
        self.rows, self.repeats = len(x), self.repeats + 1 if len(x) == self.rows else 0
        if shape != packed_for and (
            self.for_example or self.repeats >= _REPEATS or shape[1:] != packed_for[1:]
        ):
            self.latest, self.for_example = self._pack(shape), False
        return self.latest[1]


@dataclass(frozen=True)
class FoldedWeights:
    """`packed` is `weight` in oneDNN's layout. Where the norm has not been folded in, `scale` is its gain, and
    that and `bias` are [channels, 1, 1]."""

    weight: Tensor
    bias: Tensor | None
    scale: Tensor | None = None
    packed: ReorderedWeight | None = None


class FusedConv(nn.Module):
    """Reads the live tensors of `conv` and `norm` in `fold`. A draw substitutes `current`."""

    current: FoldedWeights | None = None
    owns_residual = False

    def __init__(
        self, conv: nn.Conv2d, norm: nn.Module | None, relu: bool, input_shape: tuple[int, ...]
    ) -> None:
        super().__init__()
        self.conv, self.norm, self.relu = conv, norm, relu
        self.input_shape = input_shape
        self.geometry: tuple[Any, ...] = (
            list(conv.padding),
            list(conv.stride),
            list(conv.dilation),
            conv.groups,
        )
        self._fixed: dict[tuple[torch.dtype, bool], FoldedWeights] = {}

    def _dtype(self) -> torch.dtype:
        device = self.conv.weight.device.type
        return (
            torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.conv.weight.dtype
        )

    def _scale_and_bias(self) -> tuple[Tensor | None, Tensor | None]:
        if self.norm is None:
            return None, self.conv.bias
        norm: nn.BatchNorm2d = self.norm  # type: ignore[assignment]
        assert norm.running_var is not None and norm.running_mean is not None
        scale = (
            norm.running_var.to(torch.promote_types(norm.running_var.dtype, torch.float32)) + norm.eps
        ).rsqrt()
        scale = scale if norm.weight is None else scale * norm.weight
        bias = scale * (-norm.running_mean if self.conv.bias is None else self.conv.bias - norm.running_mean)
        return scale, bias if norm.bias is None else bias + norm.bias

    @torch.no_grad()
    def fold(self, pack: bool, with_norm: bool = True) -> FoldedWeights:
        scale, bias = self._scale_and_bias() if with_norm else (None, None)
        weight = self.conv.weight.detach() if scale is None else self.conv.weight * scale.view(-1, 1, 1, 1)
        weight = weight.to(self._dtype(), memory_format=torch.channels_last)
        packed = (
            ReorderedWeight(weight, self.geometry, self.input_shape) if pack and _has_kernel(weight) else None
        )
        return FoldedWeights(weight, None if bias is None else bias.detach().to(weight.dtype), None, packed)

    @torch.no_grad()
    def fold_lazily(self) -> FoldedWeights:
        """For a draw that changes only the norm: `forward` scales the weight or the output, whichever is smaller."""
        scale, bias = self._scale_and_bias()
        assert scale is not None and bias is not None
        fixed = self._fixed_weights(with_norm=False)
        return FoldedWeights(fixed.weight, bias.view(-1, 1, 1), scale.view(-1, 1, 1), fixed.packed)

    def _fixed_weights(self, with_norm: bool) -> FoldedWeights:
        key = (self._dtype(), with_norm)
        if key not in self._fixed:
            with torch.inference_mode(False):
                self._fixed[key] = self.fold(True, with_norm)
        return self._fixed[key]

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        weights = self.current or self._fixed_weights(with_norm=True)
        x, scale, bias = x.to(weights.weight.dtype), weights.scale, weights.bias
        if scale is not None and bias is not None:
            positions = x.numel() // (x.shape[-3] * self.conv.stride[0] * self.conv.stride[1])
            if positions < 2 * weights.weight.shape[1:].numel():
                y = self._convolve(
                    x, FoldedWeights(weights.weight, None, None, weights.packed), None, relu=False
                )
                return _finish(torch.addcmul(bias.to(y), y, scale.to(y), out=y), residual, self.relu)
            weights = FoldedWeights((weights.weight * scale[:, None]).to(x.dtype), bias.to(x.dtype).view(-1))
        return self._convolve(x, weights, residual, self.relu)

    def _convolve(self, x: Tensor, weights: FoldedWeights, residual: Tensor | None, relu: bool) -> Tensor:
        tracked = torch.is_grad_enabled() and (
            x.requires_grad or (residual is not None and residual.requires_grad)
        )
        if tracked or x.ndim != 4 or not _has_kernel(x):
            padding, stride, dilation, groups = self.geometry
            if relu and not tracked and groups == 1 and weights.bias is not None and _has_cudnn(x):
                how = weights.bias, stride, padding, dilation, groups
                if residual is None:
                    return torch.cudnn_convolution_relu(x, weights.weight, *how)
                if self._fits(residual, x):
                    return torch.cudnn_convolution_add_relu(x, weights.weight, residual, 1, *how)
            y = F.conv2d(x, weights.weight, weights.bias, stride, padding, dilation, groups)
            return _finish(y, residual, relu)
        arguments = (
            weights.weight if weights.packed is None else weights.packed.for_input(x),
            weights.bias,
            *self.geometry,
        )
        if residual is None:
            return onednn_convolution(x, *arguments, "relu" if relu else "none", [], "")
        if self.owns_residual and self._fits(residual, x):
            return onednn_convolution_onto(
                residual, x, *arguments, "add", None, "relu" if relu else None, [], None
            )
        return _finish(onednn_convolution(x, *arguments, "none", [], ""), residual, relu)

    def _fits(self, residual: Tensor, x: Tensor) -> bool:
        """Whether it has the output's type, layout and shape, which the trace saw for one size of input only."""
        conv = self.conv
        axes = zip(x.shape[2:], self.geometry[0], conv.dilation, conv.kernel_size, conv.stride, strict=True)
        sides = [(side + 2 * pad - gap * (size - 1) - 1) // step + 1 for side, pad, gap, size, step in axes]
        return (
            residual.dtype == x.dtype
            and residual.shape == (len(x), conv.out_channels, *sides)
            and all(each.is_contiguous(memory_format=torch.channels_last) for each in (residual, x))
        )


def _finish(y: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    if residual is not None:
        y = y.add_(residual) if residual.shape == y.shape else y + residual
    return y.relu_() if relu else y


def _has_cudnn(x: Tensor) -> bool:
    is_nvidias = x.is_cuda and torch.version.hip is None and torch.backends.cudnn.enabled
    return is_nvidias and x.ndim == 4 and x.dtype != torch.float64


def _has_kernel(x: Tensor) -> bool:
    if x.device.type != "cpu" or not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    return x.dtype == torch.float32 or (x.dtype == torch.bfloat16 and onednn_has_bfloat16())
