"""The drift test, and the histograms of the calibration split that it compares new inputs with."""

import math
from bisect import bisect_right
from collections.abc import Collection, Mapping

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn import functional as F

from uqconvert.decisions.scores import Scores

Reference = Mapping[str, Tensor]
SCORES = ("ood_score", "confidence")
BINS = 20
_EXAMPLES_KEPT = 2048
# A predicted value says more about a person than a score does, so its edges keep this far from the extremes.
_FEWEST_IN_BIN = 5
# A float32 score changes with its batch. Two are tied if they differ by under these shares of their size and spread.
_TIED_BY_SIZE, _TIED_BY_SPREAD = 4e-6, 1e-5
# The permutation test ends once this many shuffles look as different as the data, or after the most.
_ENOUGH_SHUFFLES, _MOST_SHUFFLES = 20, 10_000


def drift_columns(scores: Scores) -> dict[str, Tensor]:
    """What the drift test compares: the first confidence, and the OOD score and the class where there are any."""
    columns = {
        "confidence": next(iter(scores.confidence.values())),
        "ood_score": scores.ood_score,
        "label": scores.predicted,
        "wrong": scores.loss,
    }
    return {name: values for name, values in columns.items() if values is not None}


def reference_from(scores: Scores) -> Reference:
    kept = torch.randperm(len(scores), generator=torch.Generator().manual_seed(0))[:_EXAMPLES_KEPT]
    figures = _histograms({name: values[kept] for name, values in drift_columns(scores).items()})
    return {**figures, **({} if scores.answer is None else _answer_counts(scores.answer[kept]))}


def _answer_counts(answers: Tensor) -> Reference:
    """How often each label is given, or for each column of values some edges and the count under each."""
    if answers.dtype == torch.bool:
        return {"label_counts": answers.sum(0)}
    if (bins := min(BINS, len(answers) // _FEWEST_IN_BIN)) < 2:
        return {}
    ranks = [step * len(answers) // bins for step in range(1, bins)]
    edges = torch.stack([_edges(column, ranks) for column in answers.T])
    return {"value_edges": edges, "value_counts": _counts_under(edges, answers)}


def _counts_under(edges: Tensor, values: Tensor) -> Tensor:
    """[columns, edges], of `values` that are [rows, columns]."""
    return (_comparable(values)[:, :, None] <= edges).sum(0)


def without_single_scores(reference: Reference) -> Reference:
    """The same reference, as histograms if it comes from a file of format 2, which kept each example's figures."""
    columns = [reference[name].double() for name in (*SCORES, "label", "wrong") if name in reference]
    is_binned = all(torch.equal(values, values.sort().values) for values in columns)
    return reference if is_binned else _histograms(reference)


def _histograms(figures: Reference) -> Reference:
    """Each column is sorted on its own, so that no row is an example. A score becomes the upper edge of its bin."""
    size = len(figures["confidence"])
    ranks = {min(math.ceil(step * (size + 1) / BINS), size) for step in range(1, BINS)}
    # The estimate of the accuracy counts the inputs below as many examples as were wrong.
    errors = {int(figures["wrong"].sum())} - {0} if "wrong" in figures else set()
    return {
        name: _binned(values, ranks | errors if name == "confidence" else ranks)
        if name in SCORES
        else values.sort().values
        for name, values in figures.items()
        if name != "is_ood"
    }


def _binned(scores: Tensor, ranks: set[int]) -> Tensor:
    """Bins end just above the scores of these ranks, so the share under each edge is exact. The last has no end."""
    ends = F.pad(_edges(scores, ranks), (0, 1), value=math.inf)
    return ends[torch.searchsorted(ends, _comparable(scores).sort().values)]


def _comparable(scores: Tensor) -> Tensor:
    return scores.double().where(~scores.isnan(), -math.inf)


def _edges(scores: Tensor, ranks: Collection[int]) -> Tensor:
    """For each rank, an edge above its score and all that are tied with it, so that rounding moves none across."""
    scores = _comparable(scores).sort().values
    finite = scores[scores.isfinite()]
    spread = finite.quantile(0.95) - finite.quantile(0.05) if len(finite) else 0.0
    is_tied = scores.diff() <= _TIED_BY_SIZE * scores[:-1].abs() + _TIED_BY_SPREAD * spread
    last_of_tie = scores[F.pad(~(is_tied & scores[:-1].isfinite()), (0, 1), value=True)]
    tops = last_of_tie[torch.searchsorted(last_of_tie, scores[[rank - 1 for rank in sorted(ranks)]])]
    values = finite.tolist()
    return scores.new_tensor([_edge_above(values, top) for top in tops.tolist()])


def _edge_above(finite: list[float], score: float) -> float:
    """A round number between this score and the next of the sorted `finite`, from which neither can be worked out."""
    if not math.isfinite(score):
        return score
    above, spacing = bisect_right(finite, score), (score - finite[0]) / len(finite)
    gap = finite[above] - score if above < len(finite) else max(spacing, 1e-3 * abs(score), 1e-12)
    step = 2.0 ** math.floor(math.log2(gap / 2))
    return round((score + gap / 2) / step) * step


class DriftTest:
    """Counts where the new inputs' scores fall among the reference's, in memory that does not grow with them.

    The reference's scores are rounded up to the edges of their bins. That can only lower each test's statistic.
    """

    def __init__(self, reference: Reference) -> None:
        self.reference, self.examples = reference, 0
        self.ordered = {name: reference[name].double().sort().values for name in SCORES if name in reference}
        # Cell k counts the new values that are above exactly k of the reference's.
        self.counts = {
            name: torch.zeros(len(each) + 1, dtype=torch.long) for name, each in self.ordered.items()
        }
        self.labels = torch.zeros(0, dtype=torch.long)
        self.answers = torch.zeros((), dtype=torch.long)

    def add(self, scores: Scores) -> None:
        figures, self.examples = drift_columns(scores), self.examples + len(scores)
        for name, ordered in self.ordered.items():
            cells = torch.searchsorted(ordered, _comparable(figures[name]))
            self.counts[name] += cells.bincount(minlength=len(ordered) + 1)
        if "label" in self.reference:
            counts = figures["label"].bincount(minlength=len(self.labels))
            counts[: len(self.labels)] += self.labels
            self.labels = counts
        if scores.answer is not None and "label_counts" in self.reference:
            self.answers = self.answers + scores.answer.sum(0)
        if scores.answer is not None and "value_edges" in self.reference:
            self.answers = self.answers + _counts_under(self.reference["value_edges"], scores.answer)

    def p_values(self) -> dict[str, float]:
        """The p-value of each test on its own. A small share of strange inputs shows in the tail, and a general shift in the others."""
        found = {name: self._shift(name) for name in self.ordered}
        if "ood_score" in self.ordered:
            found["unfamiliar_share"] = self._tail()
        if "label" in self.reference:
            found["classes"] = self._classes()
        if "label_counts" in self.reference:
            found["labels"] = self._shares(self.reference["label_counts"], self.answers)
        if "value_counts" in self.reference:
            columns = zip(self.reference["value_counts"], self.answers, strict=True)
            found["values"] = bonferroni([self._distance(old, new) for old, new in columns])
        return found

    def p_value(self) -> float:
        return bonferroni(self.p_values().values())

    def _shift(self, name: str) -> float:
        ordered = self.ordered[name]
        return self._distance(
            torch.searchsorted(ordered, ordered, right=True), self.counts[name].cumsum(0)[:-1]
        )

    def _distance(self, old: Tensor, new: Tensor) -> float:
        """The two-sample Kolmogorov-Smirnov test, on the counts under some edges."""
        size = len(self.ordered["confidence"])
        distance = (new / self.examples - old / size).abs().max().item()
        return float(
            scipy.special.kolmogorov(distance * math.sqrt(size * self.examples / (size + self.examples)))
        )

    def _tail(self) -> float:
        """The count in the reference's top bin, which starts at an order statistic, is beta-binomial, whatever the scores' law."""
        size = len(self.ordered["ood_score"])
        rank = min(math.ceil((BINS - 1) * (size + 1) / BINS), size)
        above = int(self.counts["ood_score"][rank:].sum())
        return float(scipy.stats.betabinom.sf(above - 1, self.examples, size + 1 - rank, rank))

    def _classes(self) -> float:
        """One class may have changed much, or many a little."""
        old = self.reference["label"].bincount(minlength=len(self.labels))
        new = F.pad(self.labels, (0, len(old) - len(self.labels)))
        return bonferroni([self._shares(old, new), _shuffled_pearson(old, new)])

    def _shares(self, old: Tensor, new: Tensor) -> float:
        """Fisher's exact test of each count. One that both samples have never or always cannot differ, and costs nothing."""
        size, total = len(self.ordered["confidence"]), old + new
        varies = (total > 0) & (total < size + self.examples)
        count, law = old[varies].numpy(), (size + self.examples, total[varies].numpy(), size)
        tails = scipy.stats.hypergeom.cdf(count, *law), scipy.stats.hypergeom.sf(count - 1, *law)
        return bonferroni((2 * np.minimum(*tails)).tolist())

    def estimated_accuracy(self) -> float | None:
        """Average thresholded confidence (Garg et al., 2022): the share above the confidence that leaves as many
        reference examples below it as were wrong."""
        if "wrong" not in self.reference:
            return None
        ordered, errors = self.ordered["confidence"], int(self.reference["wrong"].sum())
        if not errors or ordered[0] == ordered[-1]:
            return None
        return 1 - self._by_rank("confidence")[:errors].sum().item()

    def histogram(self, name: str) -> list[float]:
        """The share of new inputs in each of some bins that hold equal shares of the reference, from low to high."""
        shares = self._by_rank(name)
        bins = min(BINS, len(shares))
        return (torch.arange(len(shares)) * bins // len(shares)).bincount(shares).tolist()

    def _by_rank(self, name: str) -> Tensor:
        """The share of new inputs in each cell, with those of a bin or a tie spread evenly over its ranks."""
        ordered, shares = self.ordered[name], self.counts[name].double() / self.examples
        first, end = (torch.searchsorted(ordered, ordered, right=side) for side in (False, True))
        return torch.cat([shares[first] / (end - first), shares[-1:]])


def bonferroni(p_values: Collection[float]) -> float:
    """The p-value of several tests together, which holds however they depend on each other."""
    return min(len(p_values) * min(p_values), 1.0) if p_values else 1.0


def _shuffled_pearson(old: Tensor, new: Tensor) -> float:
    """Pearson's statistic as a sequential permutation test (Besag and Clifford, 1991), which rare classes do not upset."""
    seen = old + new > 0
    counts, total = old[seen].numpy(), (old + new)[seen].numpy()
    expected, dice = total * (counts.sum() / total.sum()), np.random.default_rng(0)
    as_far = np.zeros(0, bool)
    while len(as_far) < _MOST_SHUFFLES and as_far.sum() < _ENOUGH_SHUFFLES:
        tables = np.vstack([counts, dice.multivariate_hypergeometric(total, counts.sum(), size=200)])
        statistics = ((tables - expected) ** 2 / total).sum(1)
        as_far = np.append(as_far, statistics[1:] >= statistics[0] * (1 - 1e-9))
    if len(found := as_far.nonzero()[0]) >= _ENOUGH_SHUFFLES:
        return _ENOUGH_SHUFFLES / (int(found[_ENOUGH_SHUFFLES - 1]) + 1)
    return (len(found) + 1) / (len(as_far) + 1)
