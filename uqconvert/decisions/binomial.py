"""The exact binomial test."""

import math

import torch


def binomial_cdf(successes: int, trials: int, rate: float) -> float:
    """The chance of at most this many."""
    counts = torch.arange(min(successes, trials) + 1, dtype=torch.float64)
    ways = math.lgamma(trials + 1) - (counts + 1).lgamma() - (trials - counts + 1).lgamma()
    return min(
        (ways + counts * math.log(rate) + (trials - counts) * math.log1p(-rate)).logsumexp(0).exp().item(),
        1.0,
    )
