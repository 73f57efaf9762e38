"""Count what a call asks of its device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
# Their result, or its shape, depends on values, which the host has to read.
_READING = (
    aten._local_scalar_dense,
    aten.is_nonzero,
    aten.equal,
    aten.nonzero,
    aten.masked_select,
    aten._unique2,
)


@dataclass
class Counts:
    """`copies` go between the host and a device. In `waits` the host stops until the device has done all its work."""

    operators: int = 0
    copies: int = 0
    waits: int = 0
    copied_bytes: int = 0


class _Counter(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.kind, self.counts = device.type, Counts()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket
        self.counts.operators += 1
        if name in (aten._to_copy, aten.copy_):
            source = args[name is aten.copy_]
            if source.device != result.device:
                self.counts.copies += 1
                self.counts.copied_bytes += source.nbytes
                self.counts.waits += not ((kwargs or {}).get("non_blocking") or any(args[2:]))
        elif name in _READING or (name is aten.index and any(map(_is_mask, args[1]))):
            self.counts.waits += args[0].device.type == self.kind
        return result


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype == torch.bool


def counted(work: Callable[[], Any], device: torch.device) -> Counts:
    """Views count as operators. On a CPU nothing is copied, and the waits are the reads at which a GPU would wait."""
    with _Counter(device) as counter:
        work()
    return counter.counts
