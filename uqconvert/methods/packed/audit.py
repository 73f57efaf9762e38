"""Check a freshly packed network against the source, and count what it costs."""

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from uqconvert.errors import UQError, brief
from uqconvert.graph.inputs import Inputs
from uqconvert.inference.agreement import agree
from uqconvert.methods.packed.layers import outputs_first, role_of
from uqconvert.methods.packed.network import PackedNetwork

_REMEDY = "Start later, leave unusual layers out with exclude, or use batch-ensemble."


@torch.no_grad()
def audit(net: PackedNetwork, example: Inputs) -> str:
    """The last member must be the source with zeros for the weights that it lost. Returns the plan's note."""
    source = _with_zeros(net, member=-1)
    expected, before = _counted(source, example)
    try:
        # The first pass makes the graph, which must not be counted.
        example.call(net)
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError, AssertionError) as error:
        raise UQError(f"The network fails once it is packed: {brief(error)}.", _REMEDY) from error
    outputs, after = _counted(net, example)
    if not agree(outputs[-1], expected):
        raise UQError("A packed member does not compute what its part of the source does.", _REMEDY)
    sizes = [sum(parameter.numel() for parameter in each.parameters()) for each in (source, net)]
    return f"Parameters: {_change(*sizes)}. FLOPs for one input: {_change(before, after)}."


def _with_zeros(net: PackedNetwork, member: int) -> nn.Module:
    source = net.unpacked()
    for path, cut in net.blueprint.cuts.items():
        layer = source.get_submodule(path)
        if role_of(layer) == "dense":
            weight = outputs_first(layer, layer.get_parameter("weight"))
            rows, columns = (ids.unflatten(0, (-1, cut.groups))[member] for ids in (cut.rows, cut.columns))
            mask = torch.zeros_like(weight)
            for block_rows, block_columns in zip(rows, columns % weight.shape[1], strict=True):
                mask[block_rows] = torch.zeros_like(mask[0]).index_fill(0, block_columns.to(mask.device), 1)
            layer.weight = nn.Parameter(outputs_first(layer, weight * mask), requires_grad=False)
    return source


def _counted(net: nn.Module, example: Inputs) -> tuple[Tensor, int]:
    with FlopCounterMode(display=False) as counter:
        output = example.call(net)
    return output, counter.get_total_flops() // example.batch_size


def _change(before: int, after: int) -> str:
    return f"{before:,} before, {after:,} after ({after / max(before, 1):.2f} x)"
