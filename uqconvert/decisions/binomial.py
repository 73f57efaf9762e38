"""Exact tests of a count."""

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


def beta_binomial_tail(least: int, trials: int, a: float, b: float) -> float:
    """The chance of `least` successes or more, where their rate is itself drawn from Beta(a, b)."""
    counts = torch.arange(least, trials + 1, dtype=torch.float64)
    ways = math.lgamma(trials + 1) - (counts + 1).lgamma() - (trials - counts + 1).lgamma()
    posterior = (counts + a).lgamma() + (trials - counts + b).lgamma() - math.lgamma(trials + a + b)
    prior = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    return min((ways + posterior - prior).exp().sum().item(), 1.0)
