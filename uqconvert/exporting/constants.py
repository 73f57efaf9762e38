"""While an export traces, compute all that does not depend on the input, and store each result once."""

import hashlib
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from uqconvert.torch_internals import (
    TRACED_TENSORS,
    outside_any_trace,
    pytree,
    version_of,
    without_torch_function,
)

_TRACED = (*TRACED_TENSORS, torch.SymInt, torch.SymFloat, torch.SymBool)
_LEAST_GROWTH = 4


class FixedConstants(TorchFunctionMode):
    """Seeded noise thereby becomes a constant of the graph, which no runtime can redraw or switch off."""

    def __init__(self) -> None:
        super().__init__()
        self.by_content: dict[Any, Tensor] = {}
        # The tensor is kept too, so that its id is not used again.
        self.by_identity: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for stand_in in types:
            if not issubclass(stand_in, Tensor):
                # Such as a mean with its variance. The ops that it is made of must come back here.
                with self:
                    return stand_in.__torch_function__(func, types, args, kwargs)
        if any(map(_is_traced, pytree.tree_leaves((args, kwargs)))) or _is_outer_product(func, args):
            args, kwargs = pytree.tree_map_only(Tensor, self._stored, (args, kwargs))
            return func(*args, **kwargs)
        with outside_any_trace():
            return func(*args, **kwargs)

    def _stored(self, tensor: Tensor) -> Tensor:
        if _is_traced(tensor):
            return tensor
        with outside_any_trace():
            identity = id(tensor), version_of(tensor)
            if identity not in self.by_identity:
                copy = tensor.detach().clone(memory_format=torch.contiguous_format)
                digest = hashlib.sha256(copy.view(-1).view(torch.uint8).numpy().data).digest()
                stored = self.by_content.setdefault((copy.shape, copy.dtype, digest), copy)
                self.by_identity[identity] = tensor, stored
            return self.by_identity[identity][1]


def _is_traced(value: Any) -> bool:
    if isinstance(value, slice):
        return any(map(_is_traced, (value.start, value.stop, value.step)))
    return isinstance(value, _TRACED) or (isinstance(value, torch.Size) and any(map(_is_traced, value)))


def _is_outer_product(func: Any, args: Any) -> bool:
    """Left to the runtime, so that the file holds rank-one factors and the weight that they share."""
    if getattr(func, "__name__", "") != "mul" or not all(isinstance(each, Tensor) for each in args):
        return False
    with without_torch_function():
        size = torch.broadcast_shapes(*(each.shape for each in args)).numel()
        return size >= _LEAST_GROWTH * sum(each.numel() for each in args)
