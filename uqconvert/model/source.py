"""The source, to be scored beside a converted model: from that model's own weights, or handed in."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from uqconvert.engine.graph.copying import working_copy
from uqconvert.engine.graph.endings import reach_logits
from uqconvert.engine.graph.inputs import main_output
from uqconvert.engine.noise import NoiseLayer
from uqconvert.engine.probe import digest
from uqconvert.engine.weights import checksum, unique_tensors
from uqconvert.errors import UQError, brief
from uqconvert.hardware import ROUNDED_FLOAT32, within
from uqconvert.model.state import Origin
from uqconvert.tasks import Task
from uqconvert.tasks.likelihood import Likelihood
from uqconvert.torch_internals import tensors_of

_SAME = 1e-4
_REMEDY = "Pass the network that was converted, or one with the same inputs and outputs."


def weights_checksum(net: nn.Module | None) -> str | None:
    """A checksum of the network's tensors without those of its noise layers, whose rates a calibration changes."""
    if net is None:
        return None
    added = {id(t) for layer in net.modules() if isinstance(layer, NoiseLayer) for t in tensors_of(layer)}
    return checksum({name: t for name, t in unique_tensors(net).items() if id(t) not in added})


@torch.no_grad()
def held_source(held: nn.Module | None, origin: Origin, task: Task, weight: Tensor) -> nn.Module | None:
    """A copy of the network `held`, if it still computes what the source did."""
    if held is None or (expected := origin.output) is None:
        return None
    net = copy.deepcopy(held).to(weight)
    net = _PointEstimate(net, task.likelihood) if task.wider_head else net
    net.eval()

    def output_on(device: torch.device) -> Tensor:
        return digest(origin.probe.inputs().to(device, weight.dtype).call(net.to(device)))

    if within(output := output_on(weight.device), expected, _SAME):
        return net
    if not within(output, expected, ROUNDED_FLOAT32):
        return None
    # A brief fine-tune can move the output as little as TensorFloat-32 does, here or where it was converted.
    if origin.weights is not None:
        return net if origin.weights == weights_checksum(held) else None
    return net.to(weight.device) if within(output_on(torch.device("cpu")), expected, _SAME) else None


class _PointEstimate(nn.Module):
    """A network with a wider head, cut down to the outputs that the source had."""

    def __init__(self, net: nn.Module, likelihood: Likelihood[Any]) -> None:
        super().__init__()
        self.net, self.likelihood = net, likelihood

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.likelihood.point_estimate(main_output(self.net(*args, **kwargs)))


@torch.no_grad()
def like_the_source(source: nn.Module, origin: Origin, task: Task, weight: Tensor) -> nn.Module:
    """A copy on the device of `weight` that returns logits, as the one in the converted model does."""
    net = task.adapted(working_copy(source)).to(weight.device)
    own = next((p.dtype for p in net.parameters() if p.is_floating_point()), weight.dtype)
    probe = origin.probe.inputs().to(weight.device, own)
    if task.has_classes:
        reach_logits(net, probe)
    try:
        output = probe.call(net)
    except Exception as error:  # The network is the user's code.
        raise UQError(f"The source fails on the model's inputs: {brief(error)}.", _REMEDY) from error
    if origin.output is not None and digest(output).shape != origin.output.shape:
        raise UQError(f"The source returns {tuple(output.shape)}, which is not what the model does.", _REMEDY)
    return net
