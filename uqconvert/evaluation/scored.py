"""One model's measures on test data and on OOD inputs, its metrics, and their paired differences from another's."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from uqconvert.data.base import Data
from uqconvert.decisions.audit import risk_curve, separation, together
from uqconvert.decisions.by_class import class_scores, confusion_matrix
from uqconvert.decisions.intervals import intervals_of
from uqconvert.decisions.policy import Policy
from uqconvert.decisions.results import Audit
from uqconvert.decisions.scores import Scores
from uqconvert.engine.sampler import Request, Sampler
from uqconvert.errors import UQError
from uqconvert.evaluation.results import (
    ANOMALOUS_PIXELS,
    Curves,
    Difference,
    Gap,
    Histogram,
    Metrics,
    Reliability,
    Subgroup,
    UnfamiliarSet,
)
from uqconvert.metrics import auroc, mean, reliability
from uqconvert.model.deciding import Output
from uqconvert.model.groups import Groups
from uqconvert.model.loop import each_batch, in_order
from uqconvert.model.predictor import Predictor
from uqconvert.model.state import Calibration
from uqconvert.tasks.base import Task
from uqconvert.tasks.measures import PIXELS_KEPT_PER_IMAGE, Measures, pixel_sample

_COMPARED = ("miou", "wer", "accuracy", "rmse", "nll", "brier", "ece", "loss")
_HISTOGRAM_BINS = 30
_RESAMPLES = 200
_LEVEL = 0.95
# Metrics, from how many times each example of each set is counted.
_Resampled = Callable[..., Mapping[str, float]]


@dataclass(frozen=True)
class Scored:
    known: Measures
    unfamiliar: Mapping[str, Measures]
    decisions: Audit
    # More fields of an `Evaluation`, and each example's group, in the order of `known`.
    breakdown: Mapping[str, Any] = field(default_factory=dict)
    group: Tensor | None = None
    # The measures of the same outputs under another task.
    beside: "Scored | None" = None

    def metrics(self, **more: Any) -> Metrics:
        ood = {}
        for name, each in self.unfamiliar.items():
            separations = {score: separation(*pair) for score, pair in self._pairs(name).items()}
            ood[name] = UnfamiliarSet.of(separations, mean_epistemic=each.epistemic.mean().item())
        return Metrics.of(self.known.summary(), ood=ood, curves=self._curves(), **more)

    def _pairs(self, name: str) -> dict[str, tuple[Tensor, Tensor]]:
        known, other = (
            each.uncertainties() if name == ANOMALOUS_PIXELS else each.uncertainties_by_example()
            for each in (self.known, self.unfamiliar[name])
        )
        return {score: (known[score], other[score]) for score in known}

    def _curves(self) -> Curves:
        known, score = self.known, self.known.main_uncertainty
        sets = {name: each.uncertainties()[score] for name, each in {"": known, **self.unfamiliar}.items()}
        top = max(max(values.max().item() for values in sets.values()), 1e-12)
        shares = {
            name: (values.float().histc(_HISTOGRAM_BINS, 0, top) / len(values)).tolist()
            for name, values in sets.items()
        }
        histogram = Histogram(score=score, top=top, known=shares.pop(""), ood=shares)
        if (outcomes := known.outcomes()) is None:
            return Curves(histogram=histogram)
        confidence, error_probability, correct = outcomes
        _, confidence, accuracy = reliability(confidence, correct, equal_mass=True)
        return Curves(
            histogram=histogram,
            reliability=Reliability(confidence=confidence.tolist(), accuracy=accuracy.tolist()),
            risk_coverage=risk_curve(-error_probability, correct),
        )

    def minus(self, other: "Scored") -> Difference:
        ood = {}
        for name in (name for name in self.unfamiliar if name != ANOMALOUS_PIXELS):
            own, others = (each._pairs(name)[self.known.main_uncertainty] for each in (self, other))
            ood[name] = paired_differences(partial(_auroc, own), partial(_auroc, others), list(map(len, own)))
        examples = int((self.known.example if self.group is None else self.group).max()) + 1
        return Difference.of(paired_differences(self._compared, other._compared, [examples]), ood=ood)

    def _compared(self, counts: Tensor) -> dict[str, float]:
        scores = self.known.resampled(counts if self.group is None else counts[self.group]).summary()
        return {name: scores[name] for name in _COMPARED if name in scores}


def score(
    model: Predictor[Sampler],
    test: Data,
    ood: Mapping[str, Data],
    anomalies: Sequence[int] = (),
    request: Request | None = None,
    title: str = "",
    groups: Groups | None = None,
    by: Groups | None = None,
    beside: Task | None = None,
) -> Scored:
    """Measure `model` and audit its decisions, in one pass over each set, and again for each subgroup `by`.

    The task `beside` measures the same outputs too, where there are no `anomalies`.
    """
    request = request or model.request()
    calibration = model.calibration_for(request)

    def on(data: Data, labelled: bool) -> tuple[list[Measures], Scores, list[Tensor], list[int]]:
        read = partial(_read, calibration, labelled, anomalies, beside)
        where: dict[str, Any] = {
            "sites": calibration.sites,
            "pixel_site": calibration.pixel_site if anomalies else None,
        }
        measures, scores, pixels = zip(
            *each_batch(model, data, read, request, title=title, shared=True, **where), strict=True
        )
        positions = [position for own, _ in measures for position in own]
        return (
            in_order(measures),
            Scores.joined(scores),
            list(map(torch.cat, zip(*pixels, strict=True))),
            positions,
        )

    others = {name: on(each, labelled=False) for name, each in ood.items()}
    (known, *more), scores, pixels, positions = on(test, labelled=True)
    if groups is not None:
        scores = replace(scores, group=torch.from_numpy(groups.at(positions)))
    if anomalies and not len(more[0].example):
        raise UQError(f"No mask has the values {list(anomalies)}.", "Check which values mark the anomalies.")
    # To flag an image that holds an anomaly is no false alarm.
    is_familiar = ~pixels[0] if anomalies else None
    audit = calibration.policy.audit(
        scores, {name: each[1] for name, each in others.items()}, model.class_names, is_familiar
    )
    if audit.flag is not None and pixels[1:] and (marked := pixels[2]).any() and not marked.all():
        audit = audit.with_(flag=audit.flag.with_(ood_map=separation(pixels[1][~marked], pixels[1][marked])))
    unfamiliar = {name: each[0][0] for name, each in others.items()}
    unfamiliar |= {ANOMALOUS_PIXELS: more[0]} if anomalies else {}
    policy, breakdown = calibration.policy, dict[str, Any]()
    flagged = {name: each[1] for name, each in others.items()}
    breakdown["intervals"] = intervals_of(policy, scores, flagged, model.class_names, is_familiar)
    if model.task.has_one_class:
        names = model.class_names or list(map(str, range(model.task.reader.classes)))
        breakdown["classes"] = class_scores(scores, policy.decide(scores).accepted, names)
        breakdown["confusion"] = confusion_matrix(scores, len(names))
    if by is not None:
        ids = torch.from_numpy(by.at(positions))
        breakdown["by"] = {
            str(by.names[each]): _subgroup(
                policy, scores.rows((ids == each).nonzero()[:, 0]), model.class_names
            )
            for each in ids.unique().tolist()
        }
    group = None if groups is None else torch.from_numpy(groups.at(sorted(positions)))
    second = None
    if beside is not None:
        second = Scored(more[0], {name: each[0][1] for name, each in others.items()}, Audit(), group=group)
    return Scored(known, unfamiliar, audit, breakdown, group, second)


def _subgroup(policy: Policy, scores: Scores, names: Sequence[str] | None) -> Subgroup:
    error = math.nan if scores.loss is None else mean(scores.loss)
    return Subgroup(examples=len(scores), error=error, **dict(policy.audit(scores, class_names=names)))


def _read(
    calibration: Calibration, labelled: bool, anomalies: Sequence[int], beside: Task | None, output: Output
) -> tuple[tuple[Sequence[int], list[Measures]], Scores, list[Tensor]]:
    """A batch's measures and scores. With `anomalies`: which images have one, some pixels' OOD scores, and which those are."""
    output = output if beside is None else output.kept()
    task, policy, prediction = calibration.task, calibration.policy, output.decided(calibration)
    targets, pixels = output.targets if labelled else None, []
    if labelled and anomalies:
        targets, marked, counted, *measures = task.measure_anomalies(prediction, output.targets, anomalies)
        pixels = [marked.flatten(1).any(1)]
        if prediction.ood_map is not None:
            kept = pixel_sample(int(counted.sum()), PIXELS_KEPT_PER_IMAGE * len(marked))
            pixels += [prediction.ood_map[counted][kept], marked[counted][kept]]
    else:
        measures = [task.measure(prediction, targets)]
        measures += [] if beside is None else [beside.measure(output.predicted(beside), targets)]
    output = replace(output, targets=targets if policy.decides or task.has_one_class else None)
    scores = output.scores(task, prediction, policy.confidences, policy.guarantees.tolerance)
    if targets is not None and policy.sets is not None:
        scores = task.with_set_outcomes(scores, prediction, targets, policy)
    scores = replace(policy.scored(scores), nonconformity=None, targets=None).kept()
    return (output.positions, [each.cpu() for each in measures]), scores, [each.cpu() for each in pixels]


def _auroc(sets: tuple[Tensor, Tensor], *counts: Tensor) -> dict[str, float]:
    return {"auroc": auroc(*together(*map(torch.repeat_interleave, sets, counts)))}


def paired_differences(first: _Resampled, second: _Resampled, sizes: Sequence[int]) -> dict[str, Gap]:
    """first - second for each score, with a 95% interval. `sizes` counts the examples in each set."""
    generator = torch.Generator().manual_seed(0)

    def differences(counts: list[Tensor]) -> dict[str, float]:
        a, b = first(*counts), second(*counts)
        return {name: a[name] - b[name] for name in a}

    found = differences([torch.ones(size, dtype=torch.long) for size in sizes])
    samples = [
        differences(
            [torch.randint(size, (size,), generator=generator).bincount(minlength=size) for size in sizes]
        )
        for _ in range(_RESAMPLES)
    ]
    result = {}
    for name, value in found.items():
        values = torch.tensor([sample[name] for sample in samples])
        low, high = values.nanquantile(torch.tensor([1 - _LEVEL, 1 + _LEVEL]) / 2).tolist()
        result[name] = Gap(difference=value, low=low, high=high)
    return result
