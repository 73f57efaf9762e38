"""One model's scores on test data and on unfamiliar inputs, as JSON."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from uqconvert import metrics
from uqconvert.data.sources import Data
from uqconvert.evaluation.anomalies import measure_with_anomalies
from uqconvert.evaluation.bootstrap import paired_differences
from uqconvert.evaluation.scoring import Measures, measure
from uqconvert.inference.model import UncertainModel
from uqconvert.inference.sampler import Request
from uqconvert.tasks import Task
from uqconvert.tasks.classes import IMAGE_SCORES

ANOMALOUS_PIXELS = "anomalous pixels"
_CLASS_SCORES = {
    "max_probability": "doubt",
    "entropy": "entropy",
    "mutual_information": "epistemic",
    "energy": "energy",
}
_REGRESSION_SCORES = {"epistemic": "epistemic", "variance": "variance"}
_COMPARED = ("miou", "accuracy", "rmse", "nll", "brier", "ece")
_CURVE_POINTS, _HISTOGRAM_BINS = 100, 30


@dataclass(frozen=True)
class Scored:
    """One model's measures on the test data, and on each unfamiliar set."""

    task: Task
    known: Measures
    unfamiliar: Mapping[str, Measures]

    def to_json(self) -> dict[str, Any]:
        ood = {name: ood_scores(*self._against(name)) for name in self.unfamiliar}
        for name, each in self.unfamiliar.items():
            ood[name]["mean_epistemic"] = each["epistemic"].mean().item()
        return {**self.task.summarise(self.known), "ood": ood, "curves": self._curves()}

    def _against(self, name: str) -> tuple[Measures, Measures]:
        pair = self.known, self.unfamiliar[name]
        return pair if name == ANOMALOUS_PIXELS else (_by_example(pair[0]), _by_example(pair[1]))

    def _curves(self) -> dict[str, Any]:
        column = _main_score(self.known)
        sets = {"": self.known[column], **{name: each[column] for name, each in self.unfamiliar.items()}}
        top = max(max(values.max().item() for values in sets.values()), 1e-12)
        shares = {
            name: (values.float().histc(_HISTOGRAM_BINS, 0, top) / len(values)).tolist()
            for name, values in sets.items()
        }
        curves: dict[str, Any] = {
            "histogram": {"score": column, "top": top, "known": shares.pop(""), "ood": shares}
        }
        if "correct" in self.known:
            _, confidence, accuracy = metrics.reliability(
                self.known["confidence"], self.known["correct"], equal_mass=True
            )
            coverage, risk = metrics.risk_coverage(-self.known["doubt"], self.known["correct"])
            kept = torch.linspace(0, len(risk) - 1, min(len(risk), _CURVE_POINTS)).round().long()
            curves["reliability"] = {"confidence": confidence.tolist(), "accuracy": accuracy.tolist()}
            curves["risk_coverage"] = {"coverage": coverage[kept].tolist(), "risk": risk[kept].tolist()}
        return curves

    def minus(self, other: "Scored") -> dict[str, Any]:
        scorers = [lambda known, task=each.task: _compared(task.summarise(known)) for each in (self, other)]
        result: dict[str, Any] = paired_differences([self.known], [other.known], scorers)
        result["ood"] = {
            name: paired_differences(self._against(name), other._against(name), [_main_auroc] * 2)
            for name in self.unfamiliar
            if name != ANOMALOUS_PIXELS
        }
        return result


def score(
    model: UncertainModel,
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
    return Scored(model.task, known, unfamiliar)


def ood_scores(known: Measures, unfamiliar: Measures) -> dict[str, Any]:
    """FPR95 has two conventions, named here by which set is the positive one."""
    scores = {}
    for name, column in (_CLASS_SCORES if "entropy" in known else _REGRESSION_SCORES).items():
        both = torch.cat([known[column], unfamiliar[column]])
        outside = torch.arange(len(both)) >= len(known[column])
        scores[name] = {
            "auroc": metrics.auroc(both, outside),
            "aupr_in": metrics.aupr(-both, ~outside),
            "aupr_out": metrics.aupr(both, outside),
            "fpr95_in_positive": metrics.fpr95(-both, ~outside),
            "fpr95_out_positive": metrics.fpr95(both, outside),
        }
    return scores


def _main_score(measures: Measures) -> str:
    return "entropy" if "entropy" in measures else "epistemic"


def _main_auroc(known: Measures, unfamiliar: Measures) -> dict[str, float]:
    both = torch.cat([known[_main_score(known)], unfamiliar[_main_score(known)]])
    return {"auroc": metrics.auroc(both, torch.arange(len(both)) >= len(known["example"]))}


def _compared(scores: Mapping[str, float]) -> dict[str, float]:
    return {name: scores[name] for name in _COMPARED if name in scores}


def _by_example(measures: Measures) -> Measures:
    """The mean of each uncertainty score over an input's pixels or labels."""
    if (means := measures.get("image_means")) is not None:
        return {"example": torch.arange(len(means)), **dict(zip(IMAGE_SCORES, means.T, strict=True))}
    examples, index, counts = measures["example"].unique(return_inverse=True, return_counts=True)

    def mean(values: Tensor) -> Tensor:
        return index.bincount(values.double()) / counts

    columns = {*_CLASS_SCORES.values(), *_REGRESSION_SCORES.values()} & measures.keys()
    return {"example": examples, **{name: mean(measures[name]) for name in columns}}


def without_nan(value: Any) -> Any:
    """JSON has no NaN. A figure that is not defined, such as the mean over no errors, is None."""
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_nan, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
