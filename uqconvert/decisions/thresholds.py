"""Split-conformal thresholds: for prediction sets, and for the flag on unfamiliar inputs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from uqconvert.messages import warn
from uqconvert.options import check_range
from uqconvert.tasks.base import Scorer
from uqconvert.tasks.prediction import Prediction


@dataclass(frozen=True)
class Thresholds:
    coverage: float | None = None
    set_bound: float | None = None
    false_alarm: float | None = None
    ood_bound: float | None = None
    # The draws that the bounds hold for, at seed 0. Each kind of device has its own generator.
    samples: int | None = None
    device: str = "cpu"

    @classmethod
    def fit(
        cls,
        scorer: Scorer[Any],
        batches: Iterable[tuple[Prediction, Tensor | None]],
        coverage: float | None,
        false_alarm: float | None,
    ) -> "Thresholds":
        misfits, unfamiliarities = [], []
        for prediction, targets in batches:
            assert targets is not None
            misfits.append(scorer.nonconformity(prediction, targets))
            unfamiliarities.append(scorer.uncertainty(prediction))
        set_bound = None if coverage is None else conformal_bound(torch.cat(misfits), coverage)
        ood_bound = (
            None if false_alarm is None else conformal_bound(torch.cat(unfamiliarities), 1 - false_alarm)
        )
        return cls(coverage, set_bound, false_alarm, ood_bound)

    def warn_unless_for(self, samples: int | None, seed: int, device: str) -> None:
        fitted = self.set_bound is not None or self.ood_bound is not None
        if fitted and (samples, seed, device) != (self.samples, 0, self.device):
            warn(
                f"The prediction sets and the flag were fitted at samples={self.samples or 'default'}, seed=0, on {self.device}. "
                "With other draws their rates are not guaranteed: use those, or calibrate again."
            )

    def apply(self, scorer: Scorer[Any], prediction: Prediction) -> Prediction:
        if self.set_bound is not None:
            prediction = replace(prediction, prediction_set=scorer.prediction_set(prediction, self.set_bound))
        if self.ood_bound is not None:
            prediction = replace(prediction, is_ood=scorer.uncertainty(prediction) > self.ood_bound)
        return prediction


def conformal_bound(scores: Tensor, level: float) -> float | None:
    """A new score from the same source is at most this with probability `level`. None if there are too few."""
    rank = math.ceil((len(scores) + 1) * level - 1e-9)
    return scores.cpu().kthvalue(rank).values.item() if rank <= len(scores) else None


def examples_needed(coverage: float | None, false_alarm: float | None) -> int:
    """The fewest scores that give both bounds."""
    needed = 0
    for name, value in (("coverage", coverage), ("false_alarm", false_alarm)):
        if value is not None:
            check_range(name, value, above=0, below=1)
            needed = max(needed, math.ceil(1 / (1 - value if name == "coverage" else value) - 1 - 1e-9), 1)
    return needed
