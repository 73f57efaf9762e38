"""Split-conformal bounds, and conformal risk control (Angelopoulos et al., 2022)."""

import math

import torch
from torch import Tensor

from uqconvert.decisions.binomial import binomial_cdf
from uqconvert.tasks.measures import TrueLabels

# A class is reported if its coverage is this far below the level, and chance would explain that this seldom.
_FAR_SHORT, _BY_CHANCE = 0.1, 0.05


def examples_needed(level: float) -> int:
    """The fewest that give a bound."""
    return max(math.ceil(1 / (1 - level) - 1 - 1e-9), 1)


def conformal_bound(scores: Tensor, level: float) -> float | None:
    """A new score from the same source is at most this with probability `level`. None if there are too few."""
    rank = math.ceil((len(scores) + 1) * level - 1e-9)
    return scores.cpu().kthvalue(rank).values.item() if rank <= len(scores) else None


def risk_bound(scores: Tensor, examples: Tensor, level: float) -> float | None:
    """The least bound under which a new example is expected to have a share `level` of its scores.

    Each example counts once, however many scores it has. With one each, this is `conformal_bound`.
    """
    _, index, counts = examples.unique(return_inverse=True, return_counts=True)
    allowed = (1 - level) * (len(counts) + 1) - 1 + 1e-9
    if allowed < 0:
        return None
    ordered, order = scores.sort(descending=True)
    missed = counts[index[order]].double().reciprocal().cumsum(0)
    return ordered[(missed <= allowed).sum()].item()


def class_bounds(true: TrueLabels, classes: int, level: float) -> tuple[list[float] | None, list[int]]:
    """A bound for each class, and the classes that share one because they are too rare for their own."""
    counts, needed = _examples_of_each_class(true, classes), examples_needed(level)
    pooled = (counts < needed).nonzero()[:, 0].tolist()
    others = [label for label in counts.argsort(stable=True).tolist() if counts[label] >= needed]

    def bound_of(labels: list[int]) -> float | None:
        rows = torch.isin(true.label, torch.tensor(labels))
        return risk_bound(true.score[rows], true.example[rows], level)

    # A pool that is itself too small takes in the next rarest class.
    while pooled and bound_of(pooled) is None and counts[pooled].sum() > 0 and others:
        pooled.append(others.pop(0))
    own = {label: bound for label in others if (bound := bound_of([label])) is not None}
    shared = bound_of(pooled) if pooled else None
    if (shared := max(own.values(), default=None) if shared is None else shared) is None:
        return None, []
    return [own.get(label, shared) for label in range(classes)], sorted(pooled)


def _examples_of_each_class(true: TrueLabels, classes: int) -> Tensor:
    return ((true.example * classes + true.label).unique() % classes).bincount(minlength=classes)


def classes_short_of(true: TrueLabels, bounds: Tensor, level: float) -> dict[int, float]:
    """The coverage of each class that falls far short of `level`, the lowest first."""
    covered, counts = (
        (true.score <= bounds[true.label]) | true.predicted,
        _examples_of_each_class(true, len(bounds)),
    )
    shares = true.label.bincount(covered.double(), len(bounds)) / true.label.bincount(minlength=len(bounds))
    return {
        label: shares[label].item()
        for label in shares.argsort().tolist()
        if shares[label] < level - _FAR_SHORT
        and binomial_cdf(round(float(shares[label] * counts[label])), int(counts[label]), level)
        < _BY_CHANCE / (counts > 0).sum()
    }
