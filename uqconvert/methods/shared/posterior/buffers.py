"""Buffers that shadow a network's weights."""

from collections.abc import Callable, Iterable
from typing import Self

import torch
from torch import Tensor, nn


def widened(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))


def typical_size(weights: Tensor) -> Tensor:
    """The root mean square, with a floor for tensors that are all zero."""
    fan_in = weights[0].numel() if weights.ndim else 1
    return widened(weights).square().mean().sqrt().clamp_min(0.1 / max(fan_in, 100) ** 0.5)


class WideBuffers(nn.Module):
    """A list of buffers that stay in float32 under `half()`, where small variances would become zero."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        for index, tensor in enumerate(tensors):
            self.register_buffer(str(index), widened(tensor).clone())

    def __getitem__(self, index: int) -> Tensor:
        return getattr(self, str(index))

    def all(self) -> list[Tensor]:
        return list(self.buffers())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_precision(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.itemsize >= 4 else tensor.to(moved.device)

        return super()._apply(keeping_precision, recurse)
