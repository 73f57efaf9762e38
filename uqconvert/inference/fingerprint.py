"""Notice that tensors have changed: quickly from a sample of them, or surely from a checksum."""

from collections.abc import Mapping, Sequence

import torch
import xxhash
from torch import Tensor, nn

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


def tensors_of(model: nn.Module) -> list[Tensor]:
    """Its parameters and buffers, in a fraction of the time that `state_dict` takes."""
    kinds = (kind for module in model.modules() for kind in (module._parameters, module._buffers))
    return [tensor for kind in kinds for tensor in kind.values() if tensor is not None]


def checksum(tensors: Mapping[str, Tensor], text: str = "") -> str:
    """Of every byte, whatever the device and the layout in memory."""
    state = xxhash.xxh3_128(text.encode(errors="backslashreplace"))
    for name in sorted(tensors):
        tensor = tensors[name].detach().cpu()
        state.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        state.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data if tensor.numel() else b"")
    return state.hexdigest()


def _identity(tensors: Sequence[Tensor]) -> list[tuple[int, int, int]]:
    return [(t.data_ptr(), t.numel(), 0 if t.is_inference() else t._version) for t in tensors]


def _sample(tensor: Tensor) -> Tensor:
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    # An odd step, so that the sample does not stay in one column.
    step = extent // _VALUES_PER_TENSOR | 1
    return tensor.as_strided(((extent - 1) // step + 1,), (step,))
