"""The network that a user hands in as the source, to be scored beside a converted model."""

import torch
from torch import Tensor, nn

from uqconvert.errors import UQError, brief
from uqconvert.graph.copying import working_copy
from uqconvert.graph.endings import reach_logits
from uqconvert.inference.probe import digest
from uqconvert.inference.state import Origin
from uqconvert.tasks import Task
from uqconvert.tasks.classes import ClassTask

_REMEDY = "Pass the network that was converted, or one with the same inputs and outputs."


@torch.no_grad()
def like_the_source(source: nn.Module, origin: Origin, task: Task, weight: Tensor) -> nn.Module:
    """A copy on the device of `weight` that returns logits, as the one in the converted model does."""
    net = working_copy(source).to(weight.device)
    own = next((p.dtype for p in net.parameters() if p.is_floating_point()), weight.dtype)
    probe = origin.probe.inputs().to(weight.device, own)
    if isinstance(task, ClassTask):
        reach_logits(net, probe)
    try:
        output = probe.call(net)
    except Exception as error:  # The network is the user's code.
        raise UQError(f"The source fails on the model's inputs: {brief(error)}.", _REMEDY) from error
    if origin.output is not None and digest(output).shape != origin.output.shape:
        raise UQError(f"The source returns {tuple(output.shape)}, which is not what the model does.", _REMEDY)
    return net
