"""Find and take over the calls to `F.dropout` in a module's own forward code."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

# Each function, and whether it drops whole channels.
DROPOUT_FUNCTIONS: dict[Callable[..., Any], bool] = {
    F.dropout: False,
    F.dropout1d: True,
    F.dropout2d: True,
    F.dropout3d: True,
}


def calling_module() -> nn.Module | None:
    """The module whose code is running. Hooks cannot tell: they would change what is traced."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code.co_argcount and isinstance(owner := frame.f_locals.get(code.co_varnames[0]), nn.Module):
            return owner
        frame = frame.f_back
    return None


def take_over_calls(owner: nn.Module, layers: dict[int, nn.Module]) -> None:
    """Run `layers[n]` in place of the n-th call to `F.dropout` in each pass through `owner`."""
    owner.taken_over = _Layers({str(call): layer for call, layer in layers.items()})
    owner.forward = _RedirectedForward(owner)


class _Layers(nn.Module):
    def __init__(self, layers: dict[str, nn.Module]) -> None:
        super().__init__()
        self._modules.update(layers)


class _RedirectedForward:
    def __init__(self, owner: nn.Module) -> None:
        self.owner = owner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _Redirect(self.owner):
            return type(self.owner).forward(self.owner, *args, **kwargs)


class _Redirect(TorchFunctionMode):
    def __init__(self, owner: nn.Module) -> None:
        super().__init__()
        self.owner, self.calls = owner, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in DROPOUT_FUNCTIONS and calling_module() is self.owner:
            layer = self.owner.get_submodule("taken_over")._modules.get(str(self.calls))
            self.calls += 1
            if layer is not None:
                return layer(args[0])
        return func(*args, **(kwargs or {}))
