"""Give a network's last layer another number of outputs."""

import copy

import torch
from torch import nn

from uqconvert.errors import UQError
from uqconvert.graph.plan import Edit
from uqconvert.graph.rewriting import module_at, replace_module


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
