"""Fit the rule that accepts answers, say why there is none, and show what other error rates would accept."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uqconvert.decisions.acceptance import (
    AcceptRule,
    Answers,
    answers_needed,
    best_confidence,
    certified_threshold,
    lowest_certifiable,
)
from uqconvert.decisions.class_limits import CLOSED, ClassAnswers, certified_by_class
from uqconvert.decisions.guarantees import Guarantees, rounded_up
from uqconvert.decisions.results import Trade
from uqconvert.decisions.scores import Scores
from uqconvert.messages import listing, note

_ROUND_RATES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2, 0.3, 0.5)
_RATES_ON_EACH_SIDE, _MOSTLY = 2, 0.5
_NOTHING = "No answer will be accepted."


class Split(NamedTuple):
    """A split's scores, all its `confidences` by name, and which answers are `eligible` at all."""

    scores: Scores
    confidences: Mapping[str, Tensor]
    eligible: Tensor

    def answers(self, name: str) -> Answers:
        assert self.scores.loss is not None
        return Answers(self.confidences[name][self.eligible], self.scores.loss[self.eligible])

    def class_answers(self, name: str) -> ClassAnswers:
        assert self.scores.predicted is not None and self.scores.labels is not None
        confidence = self.confidences[name].nan_to_num(-math.inf, math.inf, -math.inf)
        return ClassAnswers(confidence, self.scores.predicted, self.scores.labels, self.eligible)


def fit_accept_rule(
    tuning: Split, calibration: Split, asked: Guarantees, names: Sequence[Any]
) -> tuple[AcceptRule, tuple[Trade, ...]]:
    """The rule, and the trade between `max_error` and the share accepted. `names` has one for each class."""
    assert tuning.scores.loss is not None
    name, sizes = (
        best_confidence(tuning.confidences, tuning.scores.loss),
        (len(tuning.scores), len(calibration.scores)),
    )
    first, second = tuning.answers(name), calibration.answers(name)
    both = Answers(*map(torch.cat, zip(first, second, strict=True)))

    def rule_for(guarantees: Guarantees) -> AcceptRule:
        if guarantees.limits_classes:
            splits = tuning.class_answers(name), calibration.class_answers(name)
            by_class = certified_by_class(*splits, guarantees, len(names))
            is_open = by_class is not None and min(by_class) < CLOSED
            return (
                AcceptRule(name, min(by_class), by_class) if by_class and is_open else AcceptRule(name, None)
            )
        assert guarantees.max_error is not None
        return AcceptRule(name, certified_threshold(first, second, guarantees.max_error, asked.assurance))

    def share_of(rule: AcceptRule) -> float:
        passes = rule.passes(calibration.confidences[name], calibration.scores.predicted)
        return (passes & calibration.eligible).sum().item() / sizes[1]

    def labels_at(rate: float) -> int | None:
        """Where the answers err too often, the estimate is only a floor. No rate takes fewer labels than a looser one."""
        assert asked.max_error is not None
        looser = (each for each in _rates_around(asked.max_error) if each >= rate)
        found = [replace(asked, max_error=each).labels_to_certify(both, sum(sizes)) for each in looser]
        return None if None in found else max(filter(None, found))

    def trade_at(rate: float) -> Trade:
        share = share_of(rule_for(replace(asked, max_error=rate)))
        needed = 0 if share else labels_at(rate)
        more = None if needed is None else needed and rounded_up(needed - sum(sizes))
        return Trade(max_error=rate, accepted=share, more_labels=more)

    rule = rule_for(asked)
    if rule.threshold is not None:
        note(
            f"Answers are ranked by {name}, and {share_of(rule):.0%} of the {sizes[1]} examples that set the threshold are accepted."
        )
    if asked.limits_classes:
        _explain_classes(rule, calibration.class_answers(name), asked, names, sum(sizes))
    elif rule.threshold is None:
        assert asked.max_error is not None
        lowest = lowest_certifiable(first, second, asked.max_error, asked.assurance)
        asked.fall_short(
            "acceptance",
            _NOTHING,
            f"These {sum(sizes)} validation examples cannot certify an error rate of {asked.max_error:g} with "
            f"{asked.assurance:.0%} assurance. "
            + (
                "They certify no rate."
                if lowest is None
                else f"The lowest rate that they can certify is {lowest:g}."
            ),
            asked.labels_needed(both, sum(sizes)) + _if_mostly_ambiguous(calibration.scores, asked),
        )
    return rule, () if asked.max_error is None else tuple(map(trade_at, _rates_around(asked.max_error)))


def _if_mostly_ambiguous(scores: Scores, asked: Guarantees) -> str:
    if scores.ambiguous is None or (share := scores.ambiguous.float().mean().item()) < _MOSTLY:
        return ""
    if asked.set_level is None:
        return f" {share:.0%} of the answers are never accepted, since they are cut at the length limit or empty."
    return f" {share:.0%} of the prediction sets hold several classes, which are never accepted, so a lower coverage may help."


def _rates_around(rate: float) -> list[float]:
    below, above = (
        [each for each in _ROUND_RATES if each < rate],
        [each for each in _ROUND_RATES if each > rate],
    )
    return [*below[-_RATES_ON_EACH_SIDE:], rate, *above[:_RATES_ON_EACH_SIDE]]


def _explain_classes(
    rule: AcceptRule, answers: ClassAnswers, asked: Guarantees, names: Sequence[Any], given: int
) -> None:
    """Name the classes that have too few examples for their limits, or else say that the limits are out of reach."""
    counts = [
        (
            f"{keyword} of {names[label]}",
            int((values == label).sum()),
            answers_needed(1 - share, asked.assurance),
        )
        for keyword, limits, values in (
            ("min_recall", asked.min_recall, answers.labels),
            ("min_precision", asked.min_precision, answers.predicted[answers.eligible]),
        )
        for label, share in limits.items()
    ]
    if short := [(what, count, needed) for what, count, needed in counts if count < needed]:
        labels = max(1.25 * given * needed / max(count, 1) for _, count, needed in short)
        asked.fall_short(
            "acceptance",
            _NOTHING if rule.threshold is None else "Every answer of such a class will be deferred.",
            "The calibration split has too few examples of a class: "
            f"{listing(f'{what} has {count} and needs {needed}' for what, count, needed in short)}.",
            f"Give about {rounded_up(labels)} labelled examples, if the class is as rare as here, or ask for less.",
        )
    elif rule.threshold is None:
        asked.fall_short(
            "acceptance",
            _NOTHING,
            f"These {given} validation examples cannot certify all the limits at once with {asked.assurance:.0%} assurance.",
            "Give more labelled examples, or ask for less.",
        )
