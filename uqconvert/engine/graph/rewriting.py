"""Change a network: replace a module or resize its head for good, or substitute its tensors for one pass."""

import copy
import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from uqconvert.engine.graph.plan import Edit
from uqconvert.errors import UQError
from uqconvert.torch_internals import own_buffers, own_modules, own_parameters

Slot = tuple[nn.Module, str]
_MISSING = object()


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def is_within(path: str, ancestor: str) -> bool:
    return not ancestor or path == ancestor or path.startswith(ancestor + ".")


class Wrapper(nn.Module):
    """Stands where `inner` stood. A parent that reads the old layer's attributes still finds them."""

    inner: nn.Module

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner
        self.training = inner.training

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "inner" or name.startswith("_"):
                raise
            return getattr(self.inner, name)


def first_argument(net: nn.Module) -> str | None:
    """The name of its input, behind any wrappers of ours."""
    parameters = list(inspect.signature(type(net).forward).parameters.values())[1:2]
    if parameters and parameters[0].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD:
        return parameters[0].name
    return first_argument(inner) if isinstance(inner := own_modules(net).get("inner"), nn.Module) else None


class OwnForward:
    """Stands as one module's `forward`, around the one that it had, which may be another of these."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.before = module, vars(module).get("forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.before is not None:
            return self.before(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)


def call_after(change: nn.Module, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `layer`, with `change` applied to its first argument."""
    if args:
        return layer(change(args[0]), *args[1:], **kwargs)
    name = next(iter(kwargs))
    return layer(**kwargs | {name: change(kwargs[name])})


def module_at(net: nn.Module, path: str) -> nn.Module:
    """The source's module at a plan's path, looking through wrappers."""
    module = net
    for name in filter(None, path.split(".")):
        while isinstance(module, Wrapper) and name not in own_modules(module):
            module = module.inner
        module = module.get_submodule(name)
    while isinstance(module, Wrapper):
        module = module.inner
    return module


def replace_module(net: nn.Module, old: nn.Module, new: nn.Module) -> None:
    """Put `new` everywhere that `old` is registered, so that a layer used twice stays shared."""
    for parent in list(net.modules()):
        for name, child in own_modules(parent).items():
            if child is old and parent is not new:
                own_modules(parent)[name] = new


def slots_of(net: nn.Module, names: Iterable[str]) -> dict[str, list[Slot]]:
    """Every place that holds each named tensor: more than one if it is tied."""
    holders: dict[int, list[Slot]] = {}
    for module in net.modules():
        for attribute, tensor in (*own_parameters(module).items(), *own_buffers(module).items()):
            if tensor is not None:
                holders.setdefault(id(tensor), []).append((module, attribute))
    slots = {}
    for name in names:
        path, _, attribute = name.rpartition(".")
        module = module_at(net, path)
        slots[name] = holders.get(id(getattr(module, attribute)), [(module, attribute)])
    return slots


def first_weight(net: nn.Module) -> Tensor:
    """A tensor with the network's device and precision."""
    for own in (own_parameters, own_buffers):
        for module in net.modules():
            for tensor in own(module).values():
                if tensor is not None and tensor.is_floating_point():
                    return tensor
    return torch.empty(0)


def tensor_at(net: nn.Module, name: str) -> Tensor:
    path, _, attribute = name.rpartition(".")
    return getattr(module_at(net, path), attribute)


@contextmanager
def substituted(values: Iterable[tuple[nn.Module, str, Any]]) -> Iterator[None]:
    """Give modules other attributes for a while. A parent that reads `child.weight` sees them too."""
    undo = []
    try:
        for module, name, value in values:
            # An instance attribute hides the parameter of that name, which stays registered.
            undo.append((vars(module), name, vars(module).get(name, _MISSING)))
            vars(module)[name] = value
        yield
    finally:
        for attributes, name, value in reversed(undo):
            if value is _MISSING:
                del attributes[name]
            else:
                attributes[name] = value


def resize_head(net: nn.Module, edit: Edit) -> tuple[nn.Module, nn.Module]:
    """Put a freshly initialised layer of the same kind in its place. Returns the old and the new."""
    old, outputs = module_at(net, edit.path), int(edit.settings["outputs"])
    if getattr(old, "groups", 1) != 1:
        raise UQError(
            f"The last layer, {edit.path}, is a grouped convolution.",
            "Replace the head yourself before converting.",
        )
    new = copy.deepcopy(old)
    shape = list(old.get_parameter("weight").shape)
    shape[1 if getattr(old, "transposed", False) else 0] = outputs
    like = old.get_parameter("weight")
    new.weight = nn.Parameter(torch.randn(shape).to(like) * 0.01)
    new.bias = nn.Parameter(like.new_zeros(outputs))
    setattr(new, "out_features" if isinstance(old, nn.Linear) else "out_channels", outputs)
    replace_module(net, old, new)
    return old, new
