"""Split-conformal thresholds, and conformal risk control (Angelopoulos et al., 2022)."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import scipy
import torch
from torch import Tensor

from uqconvert.decisions.guarantees import Guarantees, examples_needed, rounded_up
from uqconvert.decisions.scores import Scores, TrueLabels, rounding_of
from uqconvert.messages import listing, warn

# A class is reported if its coverage is this far below the level, and chance would explain that this seldom.
FAR_SHORT, _BY_CHANCE = 0.1, 0.05


class SetThresholds(NamedTuple):
    """On the conformal score of any target. Where there are any, those `by_class` take its place for true labels."""

    threshold: float
    by_class: tuple[float, ...] | None = None

    def pooled(self, names: Sequence[Any] | None) -> str:
        """The classes that have no threshold of their own, in words."""
        if self.by_class is None:
            return "all of them"
        counts = Counter(self.by_class)
        shared = (label for label, each in enumerate(self.by_class) if counts[each] > 1)
        return listing((names[label] if names else label for label in shared), 30)


def fit_sets(scores: Scores, asked: Guarantees, class_names: Sequence[Any] = ()) -> SetThresholds | None:
    """The thresholds of the prediction sets. `class_names` has one for each class, if the targets are classes."""
    if (level := asked.set_level) is None or (every := scores.nonconformity) is None:
        return None
    needed, true = asked.labels_for(examples_needed(level)), scores.targets
    # An example's pixels or targets are not independent, so together they count once.
    threshold = risk_threshold(every.score, every.example, level)
    if threshold is not None and (true is None or true.label is None):
        return SetThresholds(above_ties(threshold, every.score))
    by_class = None
    if threshold is not None and true is not None and true.label is not None:
        names = class_names or range(int(true.label.max()) + 1)
        if asked.per_class:
            by_class, pooled = class_thresholds(true, len(names), level)
            if pooled:
                rarest = max(min(int((true.label == label).sum()) for label in pooled), 1)
                asked.fall_short(
                    "each class",
                    "Some classes share a threshold, and are covered only as a group.",
                    f"These have too few examples for a threshold of their own: {listing(names[label] for label in pooled)}.",
                    f"Give at least {needed} labelled examples of each, which takes about "
                    f"{rounded_up(needed * len(scores) / rarest)} in all if they are as rare as here.",
                )
        else:
            own = asked.max_missed is not None or asked.of_true_labels
            shared = risk_threshold(true.score, true.example, level) if own else threshold
            by_class = None if shared is None else [shared] * len(names)
            if by_class and (short := _classes_short_of(true, torch.tensor(by_class), level)):
                shares = listing(f"{names[label]} ({share:.0%})" for label, share in short.items())
                warn(
                    f"The sets cover {level:.0%} on average, but far less of some classes: {shares}. "
                    "per_class=True (--per-class) covers each."
                )
    if threshold is None or by_class is None:
        cause, remedy = (
            "Too few validation examples have a true label.",
            f"Give at least {needed} that have one.",
        )
        asked.fall_short("sets", "No prediction sets were fitted.", cause, remedy)
        return None
    clear = None if set(by_class) == {threshold} else tuple(above_ties(by_class, every.score))
    return SetThresholds(above_ties(threshold, every.score), clear)


def above_ties(thresholds: Any, scores: Tensor) -> Any:
    """One threshold or a list of them, raised so that rounding puts none of the `scores` that tie with it above it."""
    values = torch.tensor(thresholds, dtype=torch.float64)
    return (values + rounding_of(values, scores)).tolist()


def conformal_threshold(scores: Tensor, level: float) -> float | None:
    """A new score from the same source is at most this with probability `level`. None if there are too few."""
    rank = math.ceil((len(scores) + 1) * level - 1e-9)
    return scores.cpu().kthvalue(rank).values.item() if rank <= len(scores) else None


def risk_threshold(scores: Tensor, examples: Tensor, level: float) -> float | None:
    """The least threshold under which a new example is expected to have a share `level` of its scores.

    Each example counts once, however many scores it has. With one each, this is `conformal_threshold`.
    """
    _, index, counts = examples.unique(return_inverse=True, return_counts=True)
    allowed = (1 - level) * (len(counts) + 1) - 1 + 1e-9
    if allowed < 0:
        return None
    ordered, order = scores.sort(descending=True)
    missed = counts[index[order]].double().reciprocal().cumsum(0)
    return ordered[(missed <= allowed).sum()].item()


def class_thresholds(true: TrueLabels, classes: int, level: float) -> tuple[list[float] | None, list[int]]:
    """A threshold for each class, and the classes that share one because they are too rare for their own."""
    counts, needed = _examples_of_each_class(true, classes), examples_needed(level)
    pooled = (counts < needed).nonzero()[:, 0].tolist()
    others = [label for label in counts.argsort(stable=True).tolist() if counts[label] >= needed]

    def threshold_of(labels: list[int]) -> float | None:
        rows = torch.isin(true.label, torch.tensor(labels))
        return risk_threshold(true.score[rows], true.example[rows], level)

    # A pool that is itself too small takes in the next rarest class.
    while pooled and threshold_of(pooled) is None and counts[pooled].sum() > 0 and others:
        pooled.append(others.pop(0))
    own = {label: threshold for label in others if (threshold := threshold_of([label])) is not None}
    shared = threshold_of(pooled) if pooled else None
    if (shared := max(own.values(), default=None) if shared is None else shared) is None:
        return None, []
    return [own.get(label, shared) for label in range(classes)], sorted(pooled)


def _examples_of_each_class(true: TrueLabels, classes: int) -> Tensor:
    return ((true.example * classes + true.label).unique() % classes).bincount(minlength=classes)


def _classes_short_of(true: TrueLabels, thresholds: Tensor, level: float) -> dict[int, float]:
    """The coverage of each class that falls far short of `level`, the lowest first."""
    covered, counts = (
        (true.score <= thresholds[true.label]) | true.predicted,
        _examples_of_each_class(true, len(thresholds)),
    )
    shares = true.label.bincount(covered.double(), len(thresholds)) / true.label.bincount(
        minlength=len(thresholds)
    )
    return {
        label: shares[label].item()
        for label in shares.argsort().tolist()
        if shares[label] < level - FAR_SHORT
        and scipy.stats.binom.cdf(round(float(shares[label] * counts[label])), int(counts[label]), level)
        < _BY_CHANCE / (counts > 0).sum()
    }
