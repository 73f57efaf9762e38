"""Put the scores of short and long texts on one scale.

A text's features are a mean over its tokens. The fewer those are, the farther that mean strays, and the more its
distance varies. Without this, short familiar texts would take all the false alarms, and long unfamiliar ones would pass.
"""

import torch
from torch import Tensor

_SPREADS = (0, 2, 4, 8, 16, 32, 64, 128)
_FEWEST_TEXTS = 30
# The trend is not followed into the longest texts, where it was hardly seen, nor into the shortest fifth,
# where it would excuse almost anything.
_QUANTILES = (0.02, 0.8)


def fit_trend(scores: Tensor, shares: Tensor) -> Tensor:
    """(a, b, c, least, most), such that familiar scores lie about a + b s, with a spread in proportion to 1 + c s.

    `scores` and `shares` are [texts]. s is a token's share of its text, held between `least` and `most`.
    """
    least, most = shares.quantile(torch.tensor(_QUANTILES)).tolist()
    scores, shares = scores.double(), shares.clamp(least, most).double()
    # Scores that differ by rounding alone would be stretched into differences that count.
    if (
        len(scores) < _FEWEST_TEXTS
        or shares.min() == shares.max()
        or scores.std() <= 1e-4 * scores.abs().max()
    ):
        return torch.zeros(5)
    fits = []
    for c in _SPREADS:
        spread = 1 + c * shares
        terms = torch.stack([torch.ones_like(shares), shares], 1) / spread[:, None]
        line = torch.linalg.solve(terms.T @ terms, terms.T @ (scores / spread))
        # The NLL of a Laplace distribution, which a few far texts sway less than a Gaussian's.
        loss = (scores / spread - terms @ line).abs().mean().clamp_min(1e-30).log() + spread.log().mean()
        fits.append((loss.item(), [*line.tolist(), c, least, most]))
    return torch.tensor(min(fits)[1])


def without_trend(scores: Tensor, shares: Tensor, trend: tuple[Tensor, ...]) -> Tensor:
    """`scores` is [texts, parts], `shares` [texts, 1], and each of the five values of `trend` [parts]."""
    a, b, c, least, most = trend
    shares = shares.clamp(least, most)
    return (scores - torch.addcmul(a, b, shares)) / (1 + c * shares)
