"""The two convex fits of a duo: a linear head on frozen features, and the weights of the sum."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from uqconvert.data.base import held_out
from uqconvert.tasks.base import Likelihood

# The precisions of a Gaussian prior on a head's weights, for features of unit mean variance. The strongest is first.
_PRECISIONS = (1000.0, 300.0, 100.0, 30.0, 10.0, 3.0, 1.0)
_HELD_OUT_SHARE, _STEPS = 0.2, 60
# A Gaussian prior on the weights of the sum, which leans to the source, keeps a small sample from erring.
_WEIGHT_PRECISION = 8.0


def _minimise(loss: Callable[[], Tensor], *values: Tensor) -> None:
    optimizer = torch.optim.LBFGS(values, max_iter=_STEPS, history_size=10, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        (value := loss()).backward()
        return value

    with torch.enable_grad():
        optimizer.step(closure)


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

        _minimise(loss, weight, bias)

    losses: dict[float, float] = {}
    for precision in _PRECISIONS:
        fit(x[~held], targets[~held], precision)
        losses[precision] = likelihood.loss(F.linear(x[held], weight, bias), targets[held]).item()
        if losses[precision] > min(losses.values()):
            break
    fit(x, targets, min(losses, key=losses.__getitem__))
    return (weight / scale).detach(), (bias - weight @ mean / scale).detach()


def weights_of_sum(both: Tensor, targets: Tensor, likelihood: Likelihood[Any]) -> Tensor:
    """`both` is the two networks' logits, each at its own temperature. Neither weight is negative."""
    start = torch.tensor([0.75, 0.25])
    roots = start.sqrt().requires_grad_(True)

    def loss() -> Tensor:
        weights = roots.square()
        prior = _WEIGHT_PRECISION * (weights - start).square().sum() / (2 * len(targets))
        return likelihood.loss(weights[0] * both[0] + weights[1] * both[1], targets) + prior

    _minimise(loss, roots)
    return roots.detach().square()
