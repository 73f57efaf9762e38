"""The checks that end a conversion. A model that fails one is never returned."""

import torch
from torch import Tensor, fx

from uqconvert.errors import UQError, brief
from uqconvert.graph.inputs import Inputs
from uqconvert.graph.survey import Survey
from uqconvert.inference.agreement import agree
from uqconvert.inference.noise import NoiseLayer
from uqconvert.messages import warn
from uqconvert.model import UncertainModel
from uqconvert.tasks import Task
from uqconvert.tasks.classes import ClassTask

_SQUASHING = {"softmax", "softmax2d", "sigmoid", "sigmoid_", "expit"}
_RESHAPING = {
    "squeeze",
    "unsqueeze",
    "view",
    "reshape",
    "flatten",
    "getitem",
    "contiguous",
    "permute",
    "transpose",
    "interpolate",
    "upsample",
    "identity",
    "float",
    "to",
}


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
    if isinstance(task, ClassTask) and _ends_in_probabilities(found):
        raise UQError(
            "The network returns probabilities, and a second softmax on them would be wrong.",
            "Remove its final softmax or sigmoid, so that it returns logits.",
        )
    _warn_if_head_is_passed_over(found)


def _name_of(found: Survey, node: fx.Node) -> str:
    module = found.trace.module(node)
    name = getattr(node.target, "__name__", node.target) if module is None else type(module).__name__
    return str(name).lower()


def _warn_if_head_is_passed_over(found: Survey) -> None:
    """As when a network returns its features first, and its logits second."""
    head = found.head()
    later = [
        s
        for s in found.layers("linear")
        if head and s.use == "unused" and s.order > head.order and s.input_shape == tuple(found.output.shape)
    ]
    if later:
        warn(
            f"The network's first output is taken for its prediction, but it feeds {later[0].path}. "
            "If it holds features, return the logits first, or in a dict under 'logits'."
        )


def _ends_in_probabilities(found: Survey) -> bool:
    node = list(found.trace.graph.nodes)[-1]
    while node.all_input_nodes and (node.op == "output" or _name_of(found, node) in _RESHAPING):
        node = node.all_input_nodes[0]
    if _name_of(found, node) in _SQUASHING:
        return True
    output = found.output
    return (
        output.ndim > 1 and bool(output.min() >= 0) and bool(((output.float().sum(1) - 1).abs() < 1e-5).all())
    )


@torch.no_grad()
def check_conversion(model: UncertainModel, example: Inputs, expected: Tensor) -> None:
    """No hooks here: they switch off the very fast paths that can skip a layer."""
    name = model.method.name
    try:
        centre = model.sampler.centre(example)
    except (TypeError, AttributeError, RuntimeError) as error:
        raise UQError(
            f"The network fails once {name} has changed its layers: {brief(error)}.",
            "If its code depends on a block's type, choose the layers inside with include, or use another method.",
        ) from error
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
    if model.deterministic or not model.sampler.is_fitted() or model.method.lacks_spread_until_trained():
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
