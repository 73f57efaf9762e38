"""The linear probe: a new head, fitted as a logistic regression on frozen features."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from uqconvert.data.base import held_out
from uqconvert.decisions.scores import HEAD
from uqconvert.engine.features import Feature, Features
from uqconvert.engine.graph.features import choose_features
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.graph.rewriting import module_at
from uqconvert.engine.graph.survey import survey
from uqconvert.engine.sampler import Request, Sampler
from uqconvert.errors import UQError
from uqconvert.model.loop import inferring
from uqconvert.model.predictor import Predictor
from uqconvert.tasks.likelihood import Likelihood

EXAMPLES_FOR_PROBE = 50_000
# The precisions of a Gaussian prior on a head's weights, for features of unit mean variance. The strongest is first.
_PRECISIONS = (1000.0, 300.0, 100.0, 30.0, 10.0, 3.0, 1.0)
_HELD_OUT_SHARE, _STEPS = 0.2, 60


@torch.no_grad()
def classifies_whole_inputs(model: Predictor[Sampler]) -> bool:
    return model.task.has_classes and model.sampler.centre(model.probe_inputs()).ndim <= 2


def fit_head(
    model: Predictor[Sampler],
    batches: Iterable[tuple[Inputs, Tensor | None]],
    remedy: str,
    precision: torch.dtype | None = None,
) -> None:
    """Set the new head of a `source` model. `remedy` is for a network whose features cannot be read."""
    net, edit, read = model.sampler.source_net(), model.plan.head, []
    assert net is not None and edit is not None
    sites = [site for site in choose_features(survey(net, model.probe_inputs())) if site.name == HEAD]
    if [(site.path, site.group) for site in sites] != [(edit.path, 1)]:
        raise UQError("The features that enter the new head cannot be read.", remedy)
    for inputs, targets in batches:
        assert targets is not None
        features = Features({HEAD: Feature(edit.path, sites[0].pooled)})
        with inferring(model, Request(precision=precision)):
            model.sampler.centre_and_features(inputs, False, features)
        read.append((features.values[HEAD].cpu(), targets.cpu()))
    x, y = map(torch.cat, zip(*read, strict=True))
    weight, bias = linear_probe(x, y, model.task.outputs, model.task.likelihood)
    head: Any = module_at(net, edit.path)
    with torch.no_grad():
        head.weight.copy_(weight.view_as(head.weight))
        head.bias.copy_(bias)


def linear_probe(
    features: Tensor, targets: Tensor, outputs: int, likelihood: Likelihood[Any]
) -> tuple[Tensor, Tensor]:
    """The weight and bias of a logistic regression, whose prior is chosen on a part of the data."""
    mean, scale = features.mean(0), features.var(0, correction=0).mean().sqrt().clamp_min(1e-12)
    x, held = (features - mean) / scale, held_out(len(features), _HELD_OUT_SHARE, seed=0)
    weight, bias = (
        torch.zeros(outputs, x.shape[1], requires_grad=True),
        torch.zeros(outputs, requires_grad=True),
    )

    def fit(x: Tensor, y: Tensor, precision: float) -> None:
        def loss() -> Tensor:
            prior = precision * weight.square().sum() + bias.square().sum()
            return likelihood.loss(F.linear(x, weight, bias), y) + prior / (2 * len(x))

        minimise(loss, weight, bias)

    losses: dict[float, float] = {}
    for precision in _PRECISIONS:
        fit(x[~held], targets[~held], precision)
        losses[precision] = likelihood.loss(F.linear(x[held], weight, bias), targets[held]).item()
        if losses[precision] > min(losses.values()):
            break
    fit(x, targets, min(losses, key=losses.__getitem__))
    return (weight / scale).detach(), (bias - weight @ mean / scale).detach()


def minimise(loss: Callable[[], Tensor], *values: Tensor, steps: int = _STEPS) -> None:
    optimizer = torch.optim.LBFGS(values, max_iter=steps, history_size=10, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        (value := loss()).backward()
        return value

    with torch.enable_grad():
        optimizer.step(closure)
