"""Whether chains have mixed (Gelman et al., Bayesian Data Analysis, 3rd edition, 11.4 and 11.5).

Both figures take [chains, draws, quantities], and split each chain in two, which also shows a drift.
"""

import math

import torch
from torch import Tensor


def _halves(values: Tensor) -> Tensor:
    half = values.shape[1] // 2
    return torch.cat([values[:, :half], values[:, -half:]]).double()


def _variances(halves: Tensor) -> tuple[Tensor, Tensor]:
    """Within the halves, and over all of them. The floor keeps the figures of a stuck chain finite."""
    draws, within = halves.shape[1], halves.var(1).mean(0)
    pooled = (within * (draws - 1) / draws + halves.mean(1).var(0)).clamp_min(1e-300)
    return within.maximum(pooled * 1e-12), pooled


def r_hat(values: Tensor) -> Tensor:
    within, pooled = _variances(_halves(values))
    return (pooled / within).sqrt()


def effective_sample_size(values: Tensor) -> Tensor:
    halves = _halves(values)
    (within, pooled), (chains, draws, _) = _variances(halves), halves.shape
    spectrum = torch.fft.rfft(halves - halves.mean(1, keepdim=True), 2 * draws, dim=1)
    autocovariance = torch.fft.irfft(spectrum.abs().square(), dim=1)[:, :draws].mean(0) / (draws - 1)
    correlation = 1 - (within - autocovariance) / pooled
    # Geyer's rule: add up pairs of lags while their sums stay positive, and let none of them rise.
    pairs = correlation[: draws // 2 * 2].unflatten(0, (-1, 2)).sum(1).cummin(0).values.clamp_min(0)
    total = chains * draws
    return total / (2 * pairs.sum(0) - 1).clamp_min(1 / math.log10(max(total, 10)))
