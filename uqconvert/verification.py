"""The checks that end a conversion. A model that fails one is never returned."""

import torch
from torch import Tensor

from uqconvert.errors import UQError
from uqconvert.graph.inputs import Inputs
from uqconvert.graph.survey import Survey
from uqconvert.inference.agreement import agree
from uqconvert.inference.model import UncertainModel
from uqconvert.inference.noise import NoiseLayer
from uqconvert.tasks import Task

_SQUASHING = {"softmax", "sigmoid", "Softmax", "Softmax2d", "Sigmoid"}


def check_source(found: Survey, task: Task) -> None:
    output = found.output
    if output.ndim == 0 or len(output) != found.example.batch_size or not output.is_floating_point():
        raise UQError(
            f"For a batch of 2 the network returns {output.dtype} of shape {tuple(output.shape)}.",
            "It must take and return the batch on axis 0, with logits or values as floats.",
        )
    if not output.isfinite().all():
        raise UQError(
            "The source's output is not finite.",
            "Check its weights, and pass a real batch as example_input=.",
        )
    if task.name != "regression" and _ends_in_probabilities(found):
        raise UQError(
            "The network returns probabilities, and a second softmax on them would be wrong.",
            "Remove its final softmax or sigmoid, so that it returns logits.",
        )
    task.accept(output)


def _ends_in_probabilities(found: Survey) -> bool:
    for node in list(found.trace.graph.nodes)[-1].all_input_nodes:
        module = found.trace.module(node)
        if (
            type(module).__name__ if module is not None else getattr(node.target, "__name__", node.target)
        ) in _SQUASHING:
            return True
    output = found.output
    return (
        output.ndim > 1 and bool(output.min() >= 0) and bool(((output.float().sum(1) - 1).abs() < 1e-5).all())
    )


@torch.no_grad()
def check_conversion(model: UncertainModel, example: Inputs, expected: Tensor) -> None:
    """No hooks here: they switch off the very fast paths that can skip a layer."""
    name = model.method.name
    centre = model.sampler.centre(example)
    if model.plan.exact and not agree(centre, expected):
        if not agree(centre, model.sampler.centre(example)):
            raise UQError(
                "The source is random even in eval mode.",
                "Make it deterministic, or, if it calls F.dropout, use mc-dropout on the whole network.",
            )
        raise UQError(
            f"With noise off, the {name} model does not reproduce the source.",
            "Leave unusual layers out with exclude, or use another method.",
        )
    if (
        model.method.deterministic
        or not model.sampler.is_fitted()
        or model.method.lacks_spread_until_trained()
    ):
        return
    if not model.has_spread(example):
        raise UQError(
            f"Every draw of this {name} model is the same, so it would report no uncertainty.",
            "Add noise or members, convert a larger part of the network, or use another method such as mc-dropout.",
        )
    idle = [layer.site for layer in model.modules() if isinstance(layer, NoiseLayer) and not layer.calls]
    if idle and not model.sampler.parts():
        raise UQError(
            f"The converted layers {', '.join(idle[:5])} never run in prediction.",
            "Leave them out with exclude.",
        )
