"""Inputs and their predictions as plain records, and shortlists of the records with the highest scores."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from uqconvert.model.uncertain import UncertainModel
from uqconvert.tasks.prediction import Context, Prediction, Record, as_records, records_in

__all__ = ["Record", "Shortlist", "as_records", "records_of"]
# Two inputs are near copies if their squared distance is under this share of that between two random ones.
_NEAR = 0.05
_SPARE = 256


def records_of(
    model: UncertainModel, prediction: Prediction, batch: Any = None, examples: Sequence[Any] = (None,)
) -> list[Record]:
    """The rows of a prediction from the loop over data. Entities need the `examples` in `batch`."""
    return records_in(
        prediction, Context(model.task, model.class_names, model.preprocessing, batch, examples)
    )


class Shortlist:
    def __init__(self, length: int) -> None:
        self.length = length
        self._kept: list[tuple[Record, Tensor | None]] = []
        self._count = 0
        self._sums: Tensor | float = 0.0

    def add(self, records: Sequence[Record], features: Tensor | None = None) -> None:
        """Each record has an `index` and a `score`. With `features`, only the highest of some near copies is kept."""
        if features is not None:
            self._count += len(features)
            self._sums = self._sums + torch.stack(
                [features.double().sum(0), features.double().square().sum(0)]
            )
        rows = [None] * len(records) if features is None else [row.clone() for row in features]
        self._kept += zip(records, rows, strict=True)
        if len(self._kept) > 4 * self.length + _SPARE:
            # A later input may turn out to be a copy of several that are kept, so some are kept in reserve.
            self._kept = self._best(2 * self.length)

    def records(self) -> list[Record]:
        return [record for record, _ in self._best(self.length)]

    def _best(self, length: int) -> list[tuple[Record, Tensor | None]]:
        ordered = sorted(self._kept, key=lambda each: (-_or_highest(each[0]["score"]), each[0]["index"]))
        if not ordered or not isinstance(self._sums, Tensor):
            return ordered[:length]
        mean, square = self._sums / self._count
        variance = (square - mean.square()).clamp_min(0)
        # A feature that hardly varies would otherwise count as much as any other.
        scale = (variance + 0.1 * variance.mean()).clamp_min(1e-30)
        points = ((torch.stack([row for _, row in ordered if row is not None]) - mean) / scale.sqrt()).float()
        radius = math.sqrt(_NEAR * 2 * (variance / scale).sum().item())
        chosen: list[int] = []
        for row, point in enumerate(points):
            if len(chosen) < length and ((points[chosen] - point).norm(dim=1) > radius).all():
                chosen.append(row)
        return [ordered[row] for row in chosen]


def _or_highest(score: float) -> float:
    return math.inf if math.isnan(score) else score
