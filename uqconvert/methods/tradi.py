"""TRADI (Franchi et al., 2020): Kalman filters track each weight's mean and variance while it trains.

With w the weight after a step, and d the step that the optimizer took:

    mean     = (1 - Km) (mean + d)       + Km w
    variance = (1 - Kv) (variance + d^2) + Kv (w - mean)^2
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from uqconvert.methods.base import Handle
from uqconvert.methods.shared.posterior.coverage import tensors_at
from uqconvert.methods.shared.posterior.following import Follower
from uqconvert.methods.shared.posterior.gaussian import (
    GaussianMethod,
    GaussianSampler,
    GaussianWeights,
    Noise,
)
from uqconvert.model.predictor import Predictor
from uqconvert.model.trainers import FittedBy
from uqconvert.options import documented, option
from uqconvert.torch_internals import (
    foreach_addcmul_,
    foreach_copy_,
    foreach_lerp_,
    foreach_mul_,
    foreach_sub_,
)
from uqconvert.training.loop import Recipe

_FEATURES = 10


def steady_gain(state_noise: float, observation_noise: float) -> float:
    """The gain that a scalar Kalman filter settles at. It does not depend on the data."""
    predicted = (state_noise + math.sqrt(state_noise**2 + 4 * state_noise * observation_noise)) / 2
    return predicted / (predicted + observation_noise)


_MEAN_GAIN, _VARIANCE_GAIN = steady_gain(1e-4, 10), steady_gain(5e-5, 10)


class IndependentWeights(GaussianWeights):
    def deviation(self, index: int, noise: Noise) -> Tensor:
        return self.variance[index].sqrt() * noise(self.covered[index], self.mean[index].shape)


class CorrelatedWeights(GaussianWeights):
    """Random Fourier features of each weight's value, so that the close weights of a tensor move together."""

    def deviation(self, index: int, noise: Noise) -> Tensor:
        mean = self.mean[index]
        position = mean / mean.std(correction=0).clamp_min(1e-12)
        frequencies, amplitudes, x, y = noise(self.covered[index], (4, _FEATURES))
        # The angle of a normal vector is uniform.
        phases = torch.atan2(y, x)
        waves = sum(
            amplitudes[i] * torch.cos(frequencies[i] * position + phases[i]) for i in range(_FEATURES)
        )
        return (self.variance[index] * (2 / _FEATURES)).sqrt() * waves


class Filters(Follower):
    """Measures each step as the change of the weights, which is right for every optimizer."""

    def __init__(
        self, gaussian: GaussianWeights, weights: list[Tensor], optimizer: torch.optim.Optimizer
    ) -> None:
        super().__init__(gaussian, weights, optimizer)
        self.gaussian = gaussian
        self.held: list[int] = []
        self.scratch: list[Tensor] = []
        gaussian.start_at(weights)

    def before_step(self) -> None:
        held = list(self.groups())
        if held != self.held or self.scratch[0].device != self.weights[held[0]].device:
            self.held, self.scratch = held, [torch.empty_like(self.gaussian.mean[index]) for index in held]
        foreach_copy_(self.scratch, [self.weights[index] for index in held])

    def after_step(self) -> None:
        means = [self.gaussian.mean[index] for index in self.held]
        variances = [self.gaussian.variance[index] for index in self.held]
        weights, scratch = [self.weights[index] for index in self.held], self.scratch
        foreach_sub_(scratch, weights)
        foreach_sub_(means, scratch)
        foreach_addcmul_(variances, scratch, scratch)
        foreach_copy_(scratch, weights)
        foreach_lerp_(means, scratch, _MEAN_GAIN)
        foreach_sub_(scratch, means)
        foreach_mul_(scratch, scratch)
        foreach_lerp_(variances, scratch, _VARIANCE_GAIN)
        self.gaussian.steps += 1

    def detach(self) -> None:
        super().detach()
        self.held, self.scratch = [], []


@documented('model = uq.finetune(uq.convert(net, uq.TRADI(members=4)), "train/")')
@dataclass(frozen=True, kw_only=True)
class TRADI(GaussianMethod):
    """Track each weight's mean and variance during a fine-tune, and draw networks from them.

    In a training loop of your own, model.attach(optimizer) is all that it needs.
    """

    name = "tradi"
    varies_weights = True
    recipe = Recipe(lr=0.002, epochs=1)
    default_share, shares = 0.15, (0.01, 0.025, 0.05, 0.1, 0.15, 0.25, 0.4)

    covariance: Literal["diagonal", "random-features"] = option(
        "diagonal", "Draw each weight on its own, or correlate the weights of a layer that have close values."
    )

    def gaussian(self, net: nn.Module, names: Sequence[str], norms: Sequence[str]) -> GaussianWeights:
        kind = IndependentWeights if self.covariance == "diagonal" else CorrelatedWeights
        return kind(net, names, norms)

    def fitted_by(self, model: Predictor[GaussianSampler]) -> FittedBy:
        return "attach"

    def attach(self, model: Predictor[GaussianSampler], optimizer: torch.optim.Optimizer) -> Handle:
        sampler = model.sampler
        return Filters(sampler.gaussian, tensors_at(sampler.net, sampler.gaussian.covered), optimizer)
