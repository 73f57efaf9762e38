"""From a score to minus the log of its p-value among familiar data."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from uqconvert.decisions.detectors.base import State

_KNOTS = 12
# The tail is the top tenth of the reference scores, or more of them where that would be too few.
_TAIL, _FEWEST_IN_TAIL = 0.1, 10
_SCORES_FOR_HALF_TRUST = 20


def fit_p_values(reference: Tensor) -> State:
    """A line through the quantiles of the reference scores, and then an exponential tail.

    Ranks alone would tie every score beyond the reference's largest, and those are the ones that matter.
    """
    reference = reference.double()
    tail = max(_TAIL, min(_FEWEST_IN_TAIL / len(reference), 0.5))
    levels = torch.linspace(0, -math.log(tail), _KNOTS, dtype=torch.float64)
    knots = reference.quantile(1 - (-levels).exp())
    # Scores that differ by rounding alone count as tied, and a tie adds nothing.
    rounding = 1e-5 * knots.abs().max()
    slopes = torch.where(knots.diff() > rounding, levels.diff() / knots.diff(), 0.0)
    scale = _tail_scale(reference, knots[-1], rounding)
    return {"knots": knots.float(), "slopes": torch.cat([slopes, 1 / scale[None]]).float()}


def _tail_scale(reference: Tensor, start: Tensor, rounding: Tensor) -> Tensor:
    """The mean of the exponential tail. A few scores give a noisy one, so it leans on the whole upper half."""
    excess = (reference - start)[reference > start + rounding]
    if not len(excess):
        return 0.1 * start.abs().clamp_min(1)
    # The median ignores a few outliers among the familiar data.
    own, middle = excess.quantile(0.5) / math.log(2), reference.quantile(0.5)
    trust = len(excess) / (len(excess) + _SCORES_FOR_HALF_TRUST)
    return own**trust * (reference - middle)[reference > middle].mean() ** (1 - trust)


def fisher_sum(parts: Sequence[State]) -> Callable[[Tensor], Tensor]:
    """From scores [rows, parts] to -sum w log p, [rows]. Each part has its `weight`, `knots` and `slopes`."""
    knots = torch.stack([part["knots"] for part in parts])
    widths, zero = F.pad(knots.diff(), (0, 1), value=math.inf), torch.zeros_like(knots)
    slopes = torch.cat([part["weight"] * part["slopes"] for part in parts])
    return lambda scores: (scores.unsqueeze(2) - knots).clamp(zero, widths).flatten(1) @ slopes
