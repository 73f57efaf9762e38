"""A model's tensors, each stored once, and the way back."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from uqconvert.errors import UQError

# Where a calibrated model's `state_dict` holds what is no weight.
CALIBRATION_KEY = "_calibration"


def unique_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The live weights of `state_dict`. A tied one stands under its first name only."""
    state = model.state_dict(keep_vars=True)
    first_names = {id(tensor): name for name, tensor in reversed(state.items())}
    weights = (
        (name, t)
        for name, t in state.items()
        if isinstance(t, Tensor) and CALIBRATION_KEY not in name.split(".")
    )
    return {name: tensor for name, tensor in weights if first_names[id(tensor)] == name}


def is_finite(tensor: Tensor) -> bool:
    """By the extremes, which takes one read and no memory."""
    return not tensor.numel() or bool(torch.stack(tensor.detach().aminmax()).isfinite().all())


def copy_of_state(model: nn.Module) -> dict[str, Tensor]:
    return {
        name: t.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, t in unique_tensors(model).items()
    }


def restore_state(model: nn.Module, state: Mapping[str, Tensor], resize: bool = False) -> None:
    """Strict. An empty buffer, or with `resize` any buffer, takes the shape of the saved one."""
    live = unique_tensors(model)
    faults = [f"{name} is missing" for name in live if name not in state]
    faults += [f"{name} is not expected" for name in state if name not in live]
    for name, tensor in live.items():
        flexible = not isinstance(tensor, nn.Parameter) and (resize or not tensor.numel())
        if name in state and state[name].shape != tensor.shape and not flexible:
            faults.append(f"{name} has shape {tuple(state[name].shape)}, not {tuple(tensor.shape)}")
    if faults:
        more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise UQError(
            f"The saved weights do not fit the network: {'; '.join(faults[:3])}{more}.",
            "Pass the architecture that was converted, as base= or --arch.",
        )
    with torch.no_grad():
        for name, tensor in live.items():
            if tensor.shape == state[name].shape:
                tensor.copy_(state[name])
            else:
                tensor.data = state[name].to(tensor, copy=True)
    clear_caches(model)


def clear_caches(model: nn.Module) -> None:
    """Some layers keep what they compute from their weights, until their mode is set."""
    for module in model.modules():
        if not module.training and type(module).train is not nn.Module.train:
            module.eval()
