"""The noise around one draw's mean. Each kind has mean zero, and broadcasts against the residuals."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

LEVELS = (0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.975)
_NORMAL = NormalDist()
_KNOTS = tuple(map(_NORMAL.inv_cdf, LEVELS))
_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
_QUADRATURE_NODES = 24
# An exponential that underflows is many times slower than one that does not.
_LOWEST_EXPONENT = -80.0


def log_sum_exp(values: Tensor, axis: int) -> Tensor:
    top = values.detach().amax(axis, keepdim=True).clamp_min(torch.finfo(values.dtype).min)
    return (values - top).clamp_min(_LOWEST_EXPONENT).exp().sum(axis).log() + top.squeeze(axis)


def _normal_nodes(like: Tensor) -> tuple[Tensor, Tensor]:
    nodes, weights = np.polynomial.hermite_e.hermegauss(_QUADRATURE_NODES)
    return like.new_tensor(nodes), like.new_tensor(weights / weights.sum())


class Noise(ABC):
    @abstractmethod
    def variance(self) -> Tensor: ...

    @abstractmethod
    def log_prob(self, residuals: Tensor) -> Tensor: ...

    @abstractmethod
    def cdf(self, residuals: Tensor) -> Tensor: ...

    @abstractmethod
    def scaled(self, factor: Tensor) -> "Noise": ...

    @abstractmethod
    def quadrature(self) -> tuple[Tensor, Tensor]:
        """Residuals and weights, on a new last axis, whose weighted sums stand for expectations."""

    def blurred(self, variance: Tensor) -> "Noise":
        """With an independent Gaussian added. Stretching is exact for a Gaussian, and in variance for all."""
        return self.scaled((1 + variance / self.variance()).sqrt())

    def loss(self, residuals: Tensor, typical: Tensor) -> Tensor:
        """What training minimises. `typical` is the size of the residuals over the whole data."""
        return -self.log_prob(residuals)


@dataclass(frozen=True)
class Gaussian(Noise):
    std: Tensor

    def variance(self) -> Tensor:
        return self.std.square()

    def log_prob(self, residuals: Tensor) -> Tensor:
        return (residuals / self.std).square() * -0.5 - (self.std.log() + _LOG_ROOT_TWO_PI)

    def cdf(self, residuals: Tensor) -> Tensor:
        return torch.special.ndtr((residuals / self.std).clamp(-12, 12))

    def scaled(self, factor: Tensor) -> "Gaussian":
        return Gaussian(self.std * factor)

    def quadrature(self) -> tuple[Tensor, Tensor]:
        nodes, weights = _normal_nodes(self.std)
        return self.std[..., None] * nodes, weights


@dataclass(frozen=True)
class GaussianMixture(Noise):
    """The last axis counts the components."""

    log_weights: Tensor
    means: Tensor
    stds: Tensor

    def variance(self) -> Tensor:
        return (self.log_weights.exp() * (self.means.square() + self.stds.square())).sum(-1)

    def log_prob(self, residuals: Tensor) -> Tensor:
        return log_sum_exp(
            self.log_weights + Gaussian(self.stds).log_prob(residuals[..., None] - self.means), -1
        )

    def cdf(self, residuals: Tensor) -> Tensor:
        return (self.log_weights.exp() * Gaussian(self.stds).cdf(residuals[..., None] - self.means)).sum(-1)

    def scaled(self, factor: Tensor) -> "GaussianMixture":
        return GaussianMixture(
            self.log_weights, self.means * factor[..., None], self.stds * factor[..., None]
        )

    def blurred(self, variance: Tensor) -> "GaussianMixture":
        return GaussianMixture(
            self.log_weights, self.means, (self.stds.square() + variance[..., None]).sqrt()
        )

    def quadrature(self) -> tuple[Tensor, Tensor]:
        nodes, weights = Gaussian(self.stds).quadrature()
        return (self.means[..., None] + nodes).flatten(-2), (
            self.log_weights.exp()[..., None] * weights
        ).flatten(-2)


@dataclass(frozen=True)
class Quantiles(Noise):
    """A standard normal z, bent by a rising function that is straight between the quantiles at LEVELS.

    `slopes` has one entry for each piece, on the last axis: the gaps between the quantiles, and both tails.
    """

    slopes: Tensor

    @classmethod
    def with_tails(cls, slopes: Tensor) -> "Quantiles":
        """Few examples set the outermost gap, so a tail takes the mean slope of its half."""
        lower, upper = (half.mean(-1, keepdim=True) for half in slopes.chunk(2, -1))
        return cls(torch.cat([lower, slopes, upper], -1))

    @cached_property
    def _moments(self) -> Tensor:
        """The integrals of 1, z and z squared over each piece."""
        knots = zip(LEVELS, _KNOTS, map(_NORMAL.pdf, _KNOTS), strict=True)
        ends = [
            (0.0, 0.0, 0.0),
            *((level, -pdf, level - z * pdf) for level, z, pdf in knots),
            (1.0, 0.0, 1.0),
        ]
        return self.slopes.new_tensor(ends).diff(dim=0).T

    @cached_property
    def _intercepts(self) -> Tensor:
        steps = (self.slopes[..., :-1] - self.slopes[..., 1:]) * self.slopes.new_tensor(_KNOTS)
        intercepts = F.pad(steps.cumsum(-1), (1, 0))
        mass, first, _ = self._moments
        return intercepts - (intercepts * mass + self.slopes * first).sum(-1, keepdim=True)

    @cached_property
    def values(self) -> Tensor:
        """The quantiles at LEVELS."""
        return self._bend(self.slopes.new_tensor(_KNOTS))

    def _bend(self, z: Tensor) -> Tensor:
        piece = (z[:, None] > z.new_tensor(_KNOTS)).sum(-1)
        return self._intercepts[..., piece] + self.slopes[..., piece] * z

    def _unbend(self, residuals: Tensor) -> tuple[Tensor, Tensor]:
        """The z of each residual, and the slope there."""
        piece = (residuals[..., None] > self.values).sum(-1, keepdim=True)
        intercept, slope = (
            each.expand(*piece.shape[:-1], -1).gather(-1, piece)[..., 0]
            for each in (self._intercepts, self.slopes)
        )
        return (residuals - intercept) / slope, slope

    def variance(self) -> Tensor:
        a, b, (mass, first, second) = self._intercepts, self.slopes, self._moments
        return (a.square() * mass + 2 * a * b * first + b.square() * second).sum(-1)

    def log_prob(self, residuals: Tensor) -> Tensor:
        z, slope = self._unbend(residuals)
        return z.square() * -0.5 - slope.log() - _LOG_ROOT_TWO_PI

    def cdf(self, residuals: Tensor) -> Tensor:
        return torch.special.ndtr(self._unbend(residuals)[0])

    def scaled(self, factor: Tensor) -> "Quantiles":
        return Quantiles(self.slopes * factor[..., None])

    def quadrature(self) -> tuple[Tensor, Tensor]:
        # The pinball loss has one gradient between two quantiles, so one node for each gap is exact.
        edges = self.slopes.new_tensor((0.0, *LEVELS, 1.0))
        return self._bend(torch.special.ndtri((edges[1:] + edges[:-1]) / 2)), edges.diff()

    def loss(self, residuals: Tensor, typical: Tensor) -> Tensor:
        """The pinball loss, scaled to hold the mean as tightly as a Gaussian of width `typical` does."""
        errors = residuals[..., None] - self.values
        pinball = errors * (errors.new_tensor(LEVELS) - (errors < 0).to(errors.dtype))
        return pinball.sum(-1) / (typical * sum(map(_NORMAL.pdf, _KNOTS)))
