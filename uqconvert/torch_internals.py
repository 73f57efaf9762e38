"""Every private name of PyTorch's that the package uses, so that a new release of it can break only this file."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.utils import prune
from torch.utils import _pytree
from torch.utils._python_dispatch import _disable_current_modes

pytree = _pytree
AnyBatchNorm, AnyInstanceNorm, NormWithStatistics = _BatchNorm, _InstanceNorm, _NormBase
AnyConv, AnyDropout = _ConvNd, _DropoutNd
TRACED_TENSORS = (FakeTensor, FunctionalTensor)
# The attributes in which a module keeps its parameters, buffers and children.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
COMPILED_INNER = "_orig_mod"
RESET_METHODS = ("reset_parameters", "_reset_parameters")

traced_assert = torch._assert
without_torch_function = torch._C.DisableTorchFunction
# One call for a list of tensors, in place where the name ends in an underscore.
foreach_sub, foreach_sub_, foreach_add_ = torch._foreach_sub, torch._foreach_sub_, torch._foreach_add_
foreach_mul_, foreach_addcmul_ = torch._foreach_mul_, torch._foreach_addcmul_
foreach_copy_, foreach_lerp_ = torch._foreach_copy_, torch._foreach_lerp_

_redispatching: ContextVar[tuple[Any, ...]] = ContextVar("redispatching", default=())


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The live table. Unlike the public iterators, it has the entries that are None or tied, and can be written."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_modules(module: nn.Module) -> dict[str, Any]:
    return module._modules


def detach_parameters(module: nn.Module, parameters: dict[str, Any]) -> None:
    """Give a shallow copy a table of its own."""
    module._parameters = parameters


def modules_of(model: nn.Module) -> list[nn.Module]:
    """Each parent before its children. It is several times quicker than `modules`, which builds every name."""
    found, seen = [model], {model}
    for module in found:
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                found.append(child)
    return found


def tensors_of(model: nn.Module) -> list[Tensor]:
    """Its parameters and buffers, in a fraction of the time that `state_dict` takes."""
    return tensors_in(modules_of(model))


def tensors_in(modules: list[nn.Module]) -> list[Tensor]:
    kinds = [kind for module in modules for kind in (module._parameters, module._buffers) if kind]
    return [tensor for kind in kinds for tensor in kind.values() if tensor is not None]


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def forward_pre_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_pre_hooks.values())


def step_post_hooks(optimizer: torch.optim.Optimizer) -> list[Callable[..., Any]]:
    return list(optimizer._optimizer_step_post_hooks.values())


def pruned_name(hook: prune.BasePruningMethod) -> str:
    return hook._tensor_name


def forget_compilation(module: nn.Module) -> None:
    module._compiled_call_impl = None


def convolving_method(cls: type) -> Any:
    return getattr(cls, "_conv_forward", None)


def layer_versions(state_dict: Mapping[str, Any]) -> Any:
    return getattr(state_dict, "_metadata", None)


def set_layer_versions(state_dict: Any, versions: Any) -> None:
    state_dict._metadata = versions


def version_of(tensor: Tensor) -> int:
    """How often it was written to. An inference tensor keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def is_erased(node: fx.Node) -> bool:
    return node._erased


@contextmanager
def outside_any_trace() -> Iterator[None]:
    with without_torch_function(), _disable_current_modes():
        yield


def cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def onednn_has_bfloat16() -> bool:
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


def onednn_packed_weight(*arguments: Any) -> Tensor:
    return torch.ops.mkldnn._reorder_convolution_weight(*arguments)


def onednn_convolution(*arguments: Any) -> Tensor:
    return torch.ops.mkldnn._convolution_pointwise.default(*arguments)


def onednn_convolution_onto(*arguments: Any) -> Tensor:
    """A convolution that adds its result to its first argument."""
    return torch.ops.mkldnn._convolution_pointwise_.binary(*arguments)


def redispatch(function: Any, types: tuple[type, ...], args: Any, kwargs: Any) -> Any:
    """Run the body of a Python function that has just handed itself to `__torch_function__`.

    It is NotImplemented where an older PyTorch gives no way in.
    """
    if public := getattr(torch.overrides, "redispatch_function", None):
        return public(function, types, args, kwargs)
    if function in _redispatching.get():
        return NotImplemented
    checks = {f"has_torch_function{kind}": lambda *_: False for kind in ("", "_unary", "_variadic")}
    body = FunctionType(
        function.__code__, function.__globals__ | checks, None, function.__defaults__, function.__closure__
    )
    body.__kwdefaults__ = function.__kwdefaults__
    token = _redispatching.set((*_redispatching.get(), function))
    try:
        return body(*args, **kwargs)
    finally:
        _redispatching.reset(token)
