"""The linear probe: a new head, fitted as a logistic regression on frozen features."""

from collections.abc import Callable, Iterable, Sequence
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


def head_feature(model: Predictor[Sampler]) -> Feature | None:
    """What enters the new head, as one vector for each example. None if that cannot be read."""
    net, edit = model.sampler.source_net(), model.plan.head
    assert net is not None and edit is not None
    sites = [site for site in choose_features(survey(net, model.probe_inputs())) if site.name == HEAD]
    if [(site.path, site.group) for site in sites] != [(edit.path, 1)]:
        return None
    return Feature(edit.path, sites[0].pooled)


def read_feature(
    model: Predictor[Sampler],
    feature: Feature,
    batches: Iterable[tuple[Inputs, Tensor | None]],
    precision: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    """The feature's values [examples, width] with noise off, and the targets, on the CPU."""
    read = []
    for inputs, targets in batches:
        assert targets is not None
        features = Features({HEAD: feature})
        with inferring(model, Request(precision=precision)):
            model.sampler.centre_and_features(inputs, False, features)
        read.append((features.values[HEAD].cpu(), targets.cpu()))
    x, y = map(torch.cat, zip(*read, strict=True))
    return x, y


def fit_head(
    model: Predictor[Sampler],
    batches: Iterable[tuple[Inputs, Tensor | None]],
    remedy: str,
    precision: torch.dtype | None = None,
) -> None:
    """Set the new head of a `source` model. `remedy` is for a network whose features cannot be read."""
    if (feature := head_feature(model)) is None:
        raise UQError("The features that enter the new head cannot be read.", remedy)
    x, y = read_feature(model, feature, batches, precision)
    set_head(model, *linear_probe(x, y, model.task.outputs, model.task.likelihood))


@torch.no_grad()
def set_head(model: Predictor[Sampler], weight: Tensor, bias: Tensor) -> None:
    net, edit = model.sampler.source_net(), model.plan.head
    assert net is not None and edit is not None
    head: Any = module_at(net, edit.path)
    head.weight.copy_(weight.view_as(head.weight))
    head.bias.copy_(bias)


def linear_probe(
    features: Tensor, targets: Tensor, outputs: int, likelihood: Likelihood[Any]
) -> tuple[Tensor, Tensor]:
    """The weight and bias of a logistic regression, whose prior is chosen on a part of the data."""
    return probe_with_gain(features, targets, outputs, likelihood, ())[:2]


def probe_with_gain(
    features: Tensor, targets: Tensor, outputs: int, likelihood: Likelihood[Any], gains: Sequence[float]
) -> tuple[Tensor, Tensor, float]:
    """`linear_probe`, where each prior is also tried with its logits times each of `gains`. Returns the best gain too.

    A strong prior often ranks the classes better than a weak one, and loses only by being too unsure.
    """
    mean, scale = features.mean(0), features.var(0, correction=0).mean().sqrt()
    # Features that differ by rounding alone would get huge weights.
    scale = scale.clamp_min(1e-3 * mean.square().mean().sqrt() + 1e-12)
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

    losses: dict[tuple[float, float], float] = {}
    for precision in _PRECISIONS:
        fit(x[~held], targets[~held], precision)
        logits = F.linear(x[held], weight, bias).detach()
        for gain in (1.0, *gains):
            losses[precision, gain] = likelihood.loss(gain * logits, targets[held]).item()
        if losses[precision, 1.0] > min(loss for (_, gain), loss in losses.items() if gain == 1):
            break
    precision, gain = min(losses, key=losses.__getitem__)
    fit(x, targets, precision)
    return (weight / scale).detach(), (bias - weight @ mean / scale).detach(), gain


def minimise(loss: Callable[[], Tensor], *values: Tensor, steps: int = _STEPS) -> None:
    optimizer = torch.optim.LBFGS(values, max_iter=steps, history_size=10, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        (value := loss()).backward()
        return value

    with torch.enable_grad():
        optimizer.step(closure)
