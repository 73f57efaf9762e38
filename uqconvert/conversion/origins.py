"""What a converted model remembers of its source: the architecture, a probe, and the output on it."""

from dataclasses import replace

import torch
from torch import nn

from uqconvert.checkpoints.architectures import (
    describe_network,
)
from uqconvert.engine.graph.inputs import main_output
from uqconvert.engine.graph.rewriting import first_weight
from uqconvert.engine.graph.survey import Survey
from uqconvert.engine.making_up import made_up_probe
from uqconvert.engine.probe import Probe, digest
from uqconvert.errors import UQError, brief
from uqconvert.model.source import held_source
from uqconvert.model.state import Origin
from uqconvert.model.uncertain import UncertainModel
from uqconvert.tasks import Task


@torch.no_grad()
def origin_of(source: nn.Module, found: Survey, probe: Probe, task: Task, holds_source: bool) -> Origin:
    like = next((tensor for tensor in found.example.tensors() if tensor.is_floating_point()), found.output)
    inputs = probe.inputs().to(like.device, like.dtype)
    try:
        full = found.net(*inputs.args, **inputs.kwargs)
    except Exception as error:  # The network is the user's code.
        raise UQError(
            f"The network fails on random values in the range of the example: {brief(error)}.",
            "Pass a real batch as example_input=, and leave checks of the input out of forward.",
        ) from error
    structured = not isinstance(full, torch.Tensor)
    output = digest(task.point_estimate(main_output(full))) if holds_source else None
    return Origin(describe_network(source), probe, output, structured)


@torch.no_grad()
def renew_probe(model: UncertainModel) -> None:
    """Give a model from a file of format 2, whose probe is the user's example, a made-up one. Its predictions stay."""
    for part in (parts := model.sampler.parts()):
        renew_probe(part)
    origin = model.origin
    if origin.probe.made_up:
        return
    if parts:
        model.origin = replace(origin, probe=parts[0].origin.probe, output=parts[0].origin.output)
        return
    weight, net = first_weight(model), model.sampler.feature_net()
    with model.evaluating():
        probe = made_up_probe(model.sampler if net is None else net, model.probe_inputs())
        source = held_source(model.sampler.source_net(), origin, model.task, weight)
    output = origin.output
    if source is not None:
        output = digest(probe.inputs().to(weight.device, weight.dtype).call(source))
    elif output is not None:
        # The source is gone, so only the size of its output is still known.
        output = torch.full_like(output, torch.nan)
    model.origin = replace(origin, probe=probe, output=output)
