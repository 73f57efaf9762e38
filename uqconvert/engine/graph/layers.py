"""What kind of layer a module is. Only this file knows timm's and torchvision's classes."""

import sys
from typing import Literal

import torch
from torch import Tensor, nn

from uqconvert.engine.graph.rewriting import substituted
from uqconvert.torch_internals import (
    AnyConv,
    AnyDropout,
    NormWithStatistics,
    convolving_method,
    own_modules,
    own_parameters,
)

Kind = Literal["norm", "linear", "conv", "dropout"]

_TORCH_NORMS = (NormWithStatistics, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_TIMM_NORM_FILES = {
    f"timm.layers.{name}" for name in ("norm", "norm_act", "evo_norm", "filter_response_norm")
}


def _imported(library: str, *names: str) -> tuple[type[nn.Module], ...]:
    """A library's classes, if it is in use. No layer has them otherwise, and its import takes seconds."""
    return tuple(cls for name in names if (cls := getattr(sys.modules.get(library), name, None)))


def _frozen_norms() -> tuple[type[nn.Module], ...]:
    return _imported("torchvision.ops", "FrozenBatchNorm2d") + _imported(
        "timm.layers.norm_act", "FrozenBatchNormAct2d"
    )


def kind_of(module: nn.Module) -> Kind | None:
    if isinstance(module, nn.Linear):
        return "linear"
    if isinstance(module, AnyConv):
        return "conv"
    if isinstance(module, AnyDropout):
        return "dropout"
    if isinstance(module, (*_TORCH_NORMS, *_frozen_norms())):
        return "norm"
    if any(cls.__module__ in _TIMM_NORM_FILES for cls in type(module).__mro__):
        return "norm"
    return None


def has_statistics(module: nn.Module) -> bool:
    return isinstance(getattr(module, "running_var", None), Tensor)


def updates_statistics(module: nn.Module) -> bool:
    """Whether train mode makes this norm use, and track, the statistics of the batch."""
    return has_statistics(module) and isinstance(module, NormWithStatistics)


def is_plain_batch_norm(module: nn.Module) -> bool:
    """Whether its forward is known to be a plain batch norm, then `drop` and `act` if it has them."""
    plain = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, *_frozen_norms())
    fused = _imported("timm.layers", "BatchNormAct2d", "SyncBatchNormAct")
    return type(module) in (*plain, *fused) and has_statistics(module)


def is_plain_linear(module: nn.Module) -> bool:
    """Whether the output is linear in `weight`, which is false for standardised weights."""
    plain: tuple[type[nn.Module], ...] = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    plain += _imported("timm.layers", "Linear", "Conv2dSame")
    plain += (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
    return any(type(module).forward is cls.forward for cls in plain) and (
        convolving_method(type(module)) in (None, *map(convolving_method, plain))
    )


def is_standardised_conv(module: nn.Module) -> bool:
    """timm's convolutions that normalise each output channel's weights."""
    return isinstance(module, nn.Conv2d) and type(module).__module__ == "timm.layers.std_conv"


def fused_layers(module: nn.Module) -> dict[str, nn.Module]:
    """The dropout and activation that a timm norm applies after its affine step, in order."""
    children = {name: own_modules(module).get(name) for name in ("drop", "act")}
    return {
        name: child
        for name, child in children.items()
        if child is not None and not isinstance(child, nn.Identity)
    }


def gain_shape(module: nn.Module) -> tuple[int, ...] | None:
    """The shape of a norm's scale, also when it was built without one. None if it cannot take one."""
    weight = getattr(module, "weight", None)
    if isinstance(weight, Tensor):
        return tuple(weight.shape)
    if "weight" not in own_parameters(module):
        return None
    for name in ("normalized_shape", "num_features", "num_channels"):
        if (size := getattr(module, name, None)) is not None:
            return (size,) if isinstance(size, int) else tuple(size)
    return None


def acts_as_norm(module: nn.Module, x: Tensor) -> bool:
    """Recognise a norm of unknown class by what it does: it ignores its input's scale, and `weight` is its gain."""
    weight = getattr(module, "weight", None)
    if not isinstance(weight, Tensor) or weight.squeeze().ndim != 1 or any(module.children()):
        return False
    if has_statistics(module):
        return True
    try:
        small, large = (_with_gain(module, x * scale, torch.ones_like(weight)) for scale in (8, 16))
        silent, other = (_with_gain(module, value, torch.zeros_like(weight)) for value in (x, -x))
    except (TypeError, RuntimeError):
        return False
    return (
        small.shape == x.shape
        and torch.allclose(small, large, atol=0.03, rtol=0.03)
        and torch.equal(silent, other)
    )


def channel_axis(module: nn.Module, x: Tensor) -> int:
    """The axis of `x` that a layer's weights run along: 1 or -1."""
    if isinstance(module, (AnyConv, NormWithStatistics, nn.GroupNorm, *_frozen_norms())):
        return 1
    shape = gain_shape(module)
    if isinstance(module, nn.Linear) or shape is None or x.ndim < 3:
        return -1
    channels = max(shape)
    if (x.shape[1] == channels) != (x.shape[-1] == channels):
        return 1 if x.shape[1] == channels else -1
    # Both axes have the right size, and a class name proves nothing: change one gain and look.
    gain = x.new_ones(shape)
    before = _with_gain(module, x, gain)
    gain.view(-1)[0] = 3
    return -1 if torch.equal(before[..., 1:], _with_gain(module, x, gain)[..., 1:]) else 1


def _with_gain(module: nn.Module, x: Tensor, gain: Tensor) -> Tensor:
    with substituted([(module, "weight", gain)]):
        return module.forward(x.clone())
