"""Put the scores of short and long texts on one scale.

A text's features are a mean over its tokens. The fewer those are, the farther that mean strays, and the more its
distance varies. Without this, short familiar texts would take all the false alarms, and long unfamiliar ones would pass.
"""

import torch
from torch import Tensor

_SPREADS = (0, 2, 4, 8, 16, 32, 64, 128)
_FEWEST_TEXTS = 30
# The trend is not followed beyond the lengths at which it was seen.
_SHARE_BEYOND = 0.02


def fit_trend(scores: Tensor, shares: Tensor) -> Tensor:
    """(a, b, c, least), such that familiar scores lie about a + b s, with a spread in proportion to 1 + c s.

    `scores` and `shares` are [texts]. s is a token's share of its text, and at least `least`.
    """
    least = shares.quantile(_SHARE_BEYOND)
    scores, shares = scores.double(), shares.clamp_min(least).double()
    # Scores that differ by rounding alone would be stretched into differences that count.
    if (
        len(scores) < _FEWEST_TEXTS
        or shares.min() == shares.max()
        or scores.std() <= 1e-4 * scores.abs().max()
    ):
        return torch.zeros(4)
    fits = []
    for c in _SPREADS:
        spread = 1 + c * shares
        terms = torch.stack([torch.ones_like(shares), shares], 1) / spread[:, None]
        line = torch.linalg.solve(terms.T @ terms, terms.T @ (scores / spread))
        # The NLL of a Laplace distribution, which a few far texts sway less than a Gaussian's.
        loss = (scores / spread - terms @ line).abs().mean().clamp_min(1e-30).log() + spread.log().mean()
        fits.append((loss.item(), [*line.tolist(), c, least.item()]))
    return torch.tensor(min(fits)[1])


def without_trend(scores: Tensor, shares: Tensor, trend: tuple[Tensor, ...]) -> Tensor:
    """`scores` is [texts, parts], `shares` [texts, 1], and each of the four values of `trend` [parts]."""
    a, b, c, least = trend
    shares = torch.maximum(shares, least)
    return (scores - torch.addcmul(a, b, shares)) / (1 + c * shares)
