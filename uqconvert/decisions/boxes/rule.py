"""`BoxRule`, and how its thresholds are certified: Learn-then-Test in a fixed sequence, and conformal risk control."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uqconvert.decisions.acceptance import answers_needed
from uqconvert.decisions.boxes.shares import Counts, loosest_passing
from uqconvert.decisions.conformal import above_ties, examples_needed, risk_threshold
from uqconvert.decisions.guarantees import EVERY, Guarantees
from uqconvert.decisions.results import as_percent
from uqconvert.decisions.scores import rounding_of
from uqconvert.messages import listing

# The key of a limit is a class's index, or `EVERY`.
Key = int | str
_THRESHOLDS = 400
# The walk starts where it expects at least this many times the fewest images that could pass.
_SPARE = 1.2
_LOWER_SHARES = [step / 100 for step in range(99, 0, -1)]


class BoxScores(NamedTuple):
    """All that the statistics know of some images. Each is [images, places], and an empty place has no `confidence`.

    A box is `right` if it was matched to an object, and `wrong` if not. One on a crowd is neither. `error` is how many
    of its own margins the worst side of a right box is off, and `size` is 0 to 2 as its object is small to large.
    A box is `shown` if it is listed without a limit on recall. `objects` is [images, classes], and counts the true ones.
    `unlabelled` has that shape too, and marks the classes that an image's set does not label.
    """

    confidence: Tensor
    label: Tensor
    shown: Tensor
    right: Tensor
    wrong: Tensor
    error: Tensor
    size: Tensor
    objects: Tensor
    unlabelled: Tensor

    def of_class(self, key: Key) -> Tensor:
        return (self.confidence > 0) & (key == EVERY or self.label == key)

    def objects_of(self, key: Key) -> Tensor:
        return self.objects.sum(1) if isinstance(key, str) else self.objects[:, key]

    def above(self, chosen: Tensor, thresholds: Tensor, weights: Tensor | None = None) -> Tensor:
        """[images, thresholds]: how many `chosen` boxes reach each, or the sum of their `weights`."""
        ordered, order = (-self.confidence).sort(1)
        sums = (chosen if weights is None else chosen * weights).gather(1, order).double().cumsum(1)
        reached = torch.searchsorted(ordered, (-thresholds).expand(len(ordered), -1).contiguous(), right=True)
        return torch.nn.functional.pad(sums, (1, 0)).gather(1, reached)

    def false_boxes(self, key: Key, thresholds: Tensor, eligible: Tensor) -> Counts:
        own = self.of_class(key) & eligible[:, None]
        return Counts(*(self.above(own & each, thresholds) for each in (self.wrong, self.right | self.wrong)))

    def missed_objects(self, key: Key, thresholds: Tensor) -> Counts:
        total = self.objects_of(key)[:, None].expand(-1, len(thresholds))
        return Counts(total - self.above(self.of_class(key) & self.right, thresholds), total)


class BoxOutcomes(NamedTuple):
    """What a rule made of labelled `boxes`, whose objects are those that it covers. `found` are the listed right ones.

    Each method gives two counts for each image: how many failed, and of how many.
    """

    boxes: BoxScores
    listed: Tensor
    accepted: Tensor
    found: Tensor

    def wrong(self, key: Key) -> tuple[Tensor, Tensor]:
        own = self.accepted & self.boxes.of_class(key) & (self.boxes.right | self.boxes.wrong)
        return (own & self.boxes.wrong).sum(1), own.sum(1)

    def missed(self, key: Key) -> tuple[Tensor, Tensor]:
        total = self.boxes.objects_of(key)
        return total - (self.found & self.boxes.of_class(key)).sum(1), total

    def outside(self, margin: float) -> tuple[Tensor, Tensor]:
        return (self.found & (self.boxes.error > margin)).sum(1), self.found.sum(1)


@dataclass(frozen=True)
class BoxRule:
    """Thresholds on the confidence, by the key of their limit. None is for a limit that could not be certified.

    Such a precision accepts nothing, and such a recall lists every box. `margin` is the factor on each box's own margins.
    `images` counts those that set it. No box of an `unlabelled` class is accepted, since none was tested.
    """

    accept: Mapping[Key, float | None] = field(default_factory=dict)
    find: Mapping[Key, float | None] = field(default_factory=dict)
    margin: float | None = None
    images: int = 0
    unlabelled: tuple[int, ...] = ()

    def decide(
        self, confidence: Tensor, label: Tensor, shown: Tensor, eligible: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Which boxes are listed, and which of those are accepted. `eligible` is [images], and false for a flagged one."""
        accepted, listed = torch.zeros_like(shown), shown
        for key, threshold in self.accept.items():
            if threshold is not None:
                reached = confidence >= threshold
                accepted = accepted | (reached if key == EVERY else reached & (label == key))
        for key, threshold in self.find.items():
            reached = confidence >= (threshold or 0.0)
            listed = reached if key == EVERY else (reached & (label == key)) | (listed & (label != key))
        if self.unlabelled:
            tested = self.covers(label)
            accepted, listed = accepted & tested, (listed & tested) | (shown & ~tested)
        accepted = accepted & eligible[:, None] & (confidence > 0)
        return (listed & (confidence > 0)) | accepted, accepted

    def outcomes(self, boxes: BoxScores, eligible: Tensor) -> "BoxOutcomes":
        listed, accepted = self.decide(*boxes[:3], eligible)
        classes = torch.arange(boxes.objects.shape[1], device=boxes.objects.device)
        found = listed & boxes.right & self.covers(boxes.label)
        return BoxOutcomes(
            boxes._replace(objects=boxes.objects * self.covers(classes)), listed, accepted, found
        )

    def covers(self, label: Tensor) -> Tensor:
        """Whether the guarantees are about each of these classes."""
        return ~(label[..., None] == label.new_tensor(self.unlabelled)).any(-1)

    def describe(self, asked: Guarantees, names: Sequence[Any] | None) -> list[str]:
        lines, both = [], "both overall and on average for each image"
        sure = f"with {as_percent(asked.assurance)} assurance"
        for key, threshold in self.accept.items():
            share, boxes = as_percent(asked.min_precision[key]), _named("boxes", key, names)
            lines.append(
                f"No {boxes} are accepted, since a precision of {share} could not be certified."
                if threshold is None
                else f"At least {share} of the accepted {boxes} are right, {both}, {sure}."
            )
        for key, threshold in self.find.items():
            share, objects = as_percent(asked.min_recall[key]), _named("objects", key, names)
            lines.append(
                f"A recall of {share} of the {objects} is NOT promised. Every box is listed, to find as many as the detector can."
                if threshold is None
                else f"At least {share} of the {objects} have a listed box, {both}, {sure}."
            )
        if self.margin is not None:
            share = as_percent(asked.coverage)
            lines.append(f"On average, {share} of the objects found lie between their inner and outer boxes.")
        if self.unlabelled:
            left_out = listing(names[label] if names else label for label in self.unlabelled)
            lines.append(
                f"Nothing is promised or accepted of the classes that the validation data does not label: {left_out}."
            )
        return lines


def _named(what: str, key: Key, names: Sequence[Any] | None) -> str:
    return what if isinstance(key, str) else f"{what} of the class {names[key] if names else key}"


class BoxSplit(NamedTuple):
    """`eligible` is [images], and says whose boxes may be accepted."""

    boxes: BoxScores
    eligible: Tensor


def fit_box_rule(
    tuning: BoxSplit | None, calibration: BoxSplit, asked: Guarantees, names: Sequence[Any]
) -> BoxRule:
    """`tuning` lays out the thresholds, and is needed only for limits. `calibration` tests them."""
    accept, find = dict[Key, float | None](), dict[Key, float | None]()
    for key in asked.min_precision:
        assert tuning is not None
        accept[key] = _precise_threshold(tuning, calibration, key, asked, names)
    for key in asked.min_recall:
        assert tuning is not None
        find[key] = _finding_threshold(tuning.boxes, calibration.boxes, key, asked, names)
    boxes = calibration.boxes
    found = BoxRule(accept, find).decide(*boxes[:3], calibration.eligible)[0] & boxes.right
    unlabelled = tuple(boxes.unlabelled.any(0).nonzero()[:, 0].tolist())
    return BoxRule(accept, find, _margin(boxes.error, found, asked), int(found.any(1).sum()), unlabelled)


def _laid_out(confidence: Tensor) -> Tensor:
    """From strict to loose, closest together among the surest boxes, and ending with one that all reach."""
    ordered = confidence.sort(descending=True).values
    ranks = (torch.linspace(0, 1, _THRESHOLDS).square() * (len(ordered) - 1)).long()
    values = (ordered[ranks] if len(ordered) else ordered).unique_consecutive()
    return torch.cat([(values - rounding_of(values, values[:0])), values.new_zeros(1)])


def _precise_threshold(
    tuning: BoxSplit, calibration: BoxSplit, key: Key, asked: Guarantees, names: Sequence[Any]
) -> float | None:
    own = (
        tuning.boxes.of_class(key)
        & tuning.eligible[:, None]
        & ~tuning.boxes.unlabelled.gather(1, tuning.boxes.label)
    )
    thresholds, scale = _laid_out(tuning.boxes.confidence[own]), len(calibration.eligible) / len(own)
    boxes = tuning.boxes.above(own, thresholds)
    images = (boxes > 0).sum(0)
    # Few of the surest boxes are wrong, so their confidences estimate how many better than their labels do.
    expected = tuning.boxes.above(own, thresholds, 1 - tuning.boxes.confidence).sum(0) / boxes.sum(0)
    # A walk that starts with few images, or few boxes in each, would fail for want of them, and end there.
    power = images**0.75 / (((boxes > 0) / boxes.clamp_min(1)).sum(0) / images).sqrt()

    def certified(share: float) -> float | None:
        enough = images * scale >= min(
            _SPARE * answers_needed(1 - share, asked.assurance), int(images.max()) * scale
        )
        start = int(((1 - share - expected) * power).nan_to_num(-1).where(enough, -math.inf).argmax())
        passed = loosest_passing(Counts(*(each[:, start:] for each in counts)), 1 - share, asked.assurance)
        return None if passed is None else thresholds[start + passed].item()

    counts = calibration.boxes.false_boxes(key, thresholds, calibration.eligible)
    if (threshold := certified(share := asked.min_precision[key])) is None:
        best, what = _best_below(share, certified), _named("boxes", key, names)
        asked.fall_short(
            "acceptance",
            f"No {what} will be accepted.",
            f"A precision of {as_percent(share)} cannot be certified with {as_percent(asked.assurance)} assurance. "
            + _best_of("precision", best),
            _more_images(1 - share, asked, f"sure {what}"),
        )
    return threshold


def _finding_threshold(
    tuning: BoxScores, calibration: BoxScores, key: Key, asked: Guarantees, names: Sequence[Any]
) -> float | None:
    thresholds = _laid_out(tuning.confidence[tuning.of_class(key) & tuning.right]).flip(0)
    counts = calibration.missed_objects(key, thresholds)

    def certified(share: float) -> float | None:
        passed = loosest_passing(counts, 1 - share, asked.assurance, crowds_fail=True)
        return None if passed is None else thresholds[passed].item()

    if (threshold := certified(share := asked.min_recall[key])) is None:
        best = _best_below(share, certified)
        objects, most = _named("objects", key, names), 1 - counts.pooled[0].item()
        floor = f"With all its boxes, the detector finds {most:.1%} of the {objects}. " * (
            not math.isnan(most)
        )
        asked.fall_short(
            "recall",
            "Every box will be listed, and no recall is promised.",
            f"A recall of {as_percent(share)} cannot be certified with {as_percent(asked.assurance)} assurance. {floor}"
            + _best_of("recall", best),
            "Ask for less, or use a better detector."
            if most < share
            else _more_images(1 - share, asked, objects),
        )
    return threshold


def _best_below(share: float, certified: Callable[[float], float | None]) -> float | None:
    """The highest whole percentage that passes, by bisection."""
    lower = [each for each in _LOWER_SHARES if each < share]
    at = bisect_left(lower, True, key=lambda each: certified(each) is not None)
    return lower[at] if at < len(lower) else None


def _best_of(what: str, best: float | None) -> str:
    return (
        f"These images certify no {what}."
        if best is None
        else f"The best that these images certify is {best:g}."
    )


def _more_images(rate: float, asked: Guarantees, what: str) -> str:
    least = asked.labels_for(answers_needed(rate, asked.assurance))
    return f"Ask for less, or give more images. It takes at least {least} that have {what}, if there are no errors."


def _margin(error: Tensor, found: Tensor, asked: Guarantees) -> float | None:
    """The larger of the factors that cover an image's objects on average, and all objects together."""
    if (level := asked.coverage) is None:
        return None
    errors, images = error[found], found.nonzero()[:, 0]
    if (by_image := risk_threshold(errors, images, level)) is None:
        asked.fall_short(
            "sets",
            "No inner and outer boxes were fitted.",
            "The detector finds an object in too few validation images.",
            f"Give at least {asked.labels_for(examples_needed(level))} in which it does.",
        )
        return None
    # The next image counts as one of the mean size, all of whose objects are missed.
    rank = math.ceil(level * len(errors) * (1 + 1 / len(images.unique())) - 1e-9)
    return float(above_ties(max(by_image, errors.kthvalue(min(rank, len(errors))).values.item()), errors))
