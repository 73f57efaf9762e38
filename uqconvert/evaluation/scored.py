"""One model's measures on test data and on unfamiliar inputs, and the scores that follow from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from uqconvert import metrics
from uqconvert.data.sources import Data
from uqconvert.evaluation.anomalies import measure_with_anomalies
from uqconvert.evaluation.bootstrap import paired_differences
from uqconvert.evaluation.results import (
    Curves,
    Difference,
    Histogram,
    Reliability,
    RiskCoverage,
    Scores,
    Separation,
    UnfamiliarSet,
)
from uqconvert.evaluation.scoring import measure
from uqconvert.inference.predictor import Predictor
from uqconvert.inference.sampler import Request, Sampler
from uqconvert.tasks.classes.scorers import ClassMeasures
from uqconvert.tasks.measures import Measures

ANOMALOUS_PIXELS = "anomalous pixels"
_COMPARED = ("miou", "accuracy", "rmse", "nll", "brier", "ece")
_CURVE_POINTS, _HISTOGRAM_BINS = 100, 30


@dataclass(frozen=True)
class Scored:
    known: Measures
    unfamiliar: Mapping[str, Measures]

    def scores(self, **more: Any) -> Scores:
        ood = {}
        for name, each in self.unfamiliar.items():
            separations = {score: separation(*pair) for score, pair in self._pairs(name).items()}
            ood[name] = UnfamiliarSet.of(separations, mean_epistemic=each.epistemic.mean().item())
        return Scores.of(self.known.summary(), ood=ood, curves=self._curves(), **more)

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
        if not isinstance(known, ClassMeasures) or known.correct is None:
            return Curves(histogram=histogram)
        _, confidence, accuracy = metrics.reliability(known.confidence, known.correct, equal_mass=True)
        coverage, risk = metrics.risk_coverage(-known.error_probability, known.correct)
        kept = torch.linspace(0, len(risk) - 1, min(len(risk), _CURVE_POINTS)).round().long()
        return Curves(
            histogram=histogram,
            reliability=Reliability(confidence=confidence.tolist(), accuracy=accuracy.tolist()),
            risk_coverage=RiskCoverage(coverage=coverage[kept].tolist(), risk=risk[kept].tolist()),
        )

    def minus(self, other: "Scored") -> Difference:
        ood = {}
        for name in (name for name in self.unfamiliar if name != ANOMALOUS_PIXELS):
            own, others = (each._pairs(name)[self.known.main_uncertainty] for each in (self, other))
            ood[name] = paired_differences(partial(_auroc, own), partial(_auroc, others), list(map(len, own)))
        examples = int(self.known.example.max()) + 1
        return Difference.of(paired_differences(self._compared, other._compared, [examples]), ood=ood)

    def _compared(self, counts: Tensor) -> dict[str, float]:
        scores = self.known.resampled(counts).summary()
        return {name: scores[name] for name in _COMPARED if name in scores}


def score(
    model: Predictor[Sampler],
    test: Data,
    ood: Mapping[str, Data],
    anomalies: Sequence[int] = (),
    request: Request | None = None,
    precision: str | None = None,
    title: str = "",
) -> Scored:
    unfamiliar = {
        name: measure(model, each, (), request, precision, title, labelled=False)[0]
        for name, each in ood.items()
    }
    if anomalies:
        known, unfamiliar[ANOMALOUS_PIXELS] = measure_with_anomalies(
            model, test, anomalies, request, precision, title
        )
    else:
        known = measure(model, test, (), request, precision, title)[0]
    return Scored(known, unfamiliar)


def separation(known: Tensor, unfamiliar: Tensor) -> Separation:
    both, outside = _joined(known, unfamiliar)
    return Separation(
        auroc=metrics.auroc(both, outside),
        aupr_in=metrics.aupr(-both, ~outside),
        aupr_out=metrics.aupr(both, outside),
        fpr95_in_positive=metrics.fpr95(-both, ~outside),
        fpr95_out_positive=metrics.fpr95(both, outside),
    )


def _joined(known: Tensor, unfamiliar: Tensor) -> tuple[Tensor, Tensor]:
    return torch.cat([known, unfamiliar]), torch.arange(len(known) + len(unfamiliar)) >= len(known)


def _auroc(sets: tuple[Tensor, Tensor], *counts: Tensor) -> dict[str, float]:
    return {"auroc": metrics.auroc(*_joined(*map(torch.repeat_interleave, sets, counts)))}
