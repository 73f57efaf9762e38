"""The weights of a duo's sum."""

from typing import Any

import torch
from torch import Tensor

from uqconvert.tasks.base import Likelihood
from uqconvert.training.probing import minimise

# A Gaussian prior on the weights, which leans to the source, keeps a small sample from erring.
_WEIGHT_PRECISION = 8.0


def weights_of_sum(both: Tensor, targets: Tensor, likelihood: Likelihood[Any]) -> Tensor:
    """`both` is the two networks' logits, each at its own temperature. Neither weight is negative."""
    start = torch.tensor([0.75, 0.25])
    roots = start.sqrt().requires_grad_(True)

    def loss() -> Tensor:
        weights = roots.square()
        prior = _WEIGHT_PRECISION * (weights - start).square().sum() / (2 * len(targets))
        return likelihood.loss(weights[0] * both[0] + weights[1] * both[1], targets) + prior

    minimise(loss, roots)
    return roots.detach().square()
