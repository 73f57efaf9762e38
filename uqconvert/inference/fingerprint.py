"""Notice that tensors have changed: quickly from a sample of them, or surely from a checksum."""

from collections.abc import Mapping, Sequence

import torch
import xxhash
from torch import Tensor

from uqconvert.torch_internals import version_of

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


def checksum(tensors: Mapping[str, Tensor], text: str = "") -> str:
    """Of every byte, whatever the device and the layout in memory."""
    state = xxhash.xxh3_128(text.encode(errors="backslashreplace"))
    for name in sorted(tensors):
        tensor = tensors[name].detach().cpu()
        tensor = tensor if tensor.layout == torch.strided else tensor.to_sparse_coo().coalesce().values()
        state.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        state.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data if tensor.numel() else b"")
    return state.hexdigest()


def _identity(tensors: Sequence[Tensor]) -> list[tuple[int, int, int]]:
    return [(t.data_ptr(), t.numel(), version_of(t)) for t in tensors]


def _sample(tensor: Tensor) -> Tensor:
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    # An odd step, so that the sample does not stay in one column.
    step = extent // _VALUES_PER_TENSOR | 1
    return tensor.as_strided(((extent - 1) // step + 1,), (step,))
