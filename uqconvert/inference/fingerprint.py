"""Notice that tensors have changed, without reading all of them."""

from collections.abc import Sequence

import torch
from torch import Tensor

_VALUES_PER_TENSOR = 4096


class Fingerprint:
    """Version counters miss edits through `.data` and BatchNorm's own updates, so values are sampled too."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.identity = _identity(tensors)
        self.views = [_sample(tensor.detach()) for tensor in tensors if tensor.numel()]
        self.values = self._read()

    def _read(self) -> Tensor:
        return torch.cat(self.views).nan_to_num() if self.views else torch.empty(0)

    def matches(self, tensors: Sequence[Tensor]) -> bool:
        return _identity(tensors) == self.identity and torch.equal(self._read(), self.values)


def _identity(tensors: Sequence[Tensor]) -> list[tuple[int, int, int]]:
    return [(t.data_ptr(), t.numel(), 0 if t.is_inference() else t._version) for t in tensors]


def _sample(tensor: Tensor) -> Tensor:
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    # An odd step, so that the sample does not stay in one column.
    step = extent // _VALUES_PER_TENSOR | 1
    return tensor.as_strided(((extent - 1) // step + 1,), (step,))
