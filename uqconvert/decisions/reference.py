"""A few figures for each of some validation examples, kept so that later data can be compared with them."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from uqconvert.tasks.base import Scorer
from uqconvert.tasks.prediction import Prediction

Reference = Mapping[str, Tensor]
_EXAMPLES_KEPT = 2048


def figures_of(
    scorer: Scorer, prediction: Prediction, targets: Tensor | None = None, tolerance: float | None = None
) -> Reference:
    """One value for each example. `prediction` has its decisions."""
    figures = {
        "confidence": scorer.confidence(scorer.confidences[0], prediction),
        "ood_score": prediction.ood_score,
        "is_ood": prediction.is_ood,
    }
    if prediction.label is not None and prediction.label.ndim == 1:
        figures["label"] = prediction.label
    if targets is not None and (tolerance is not None or not scorer.needs_tolerance):
        figures["wrong"] = scorer.wrong(prediction, targets, tolerance)
    return {name: values.cpu() for name, values in figures.items() if values is not None}


def reference_from(batches: Sequence[Reference]) -> Reference:
    columns = {name: torch.cat([each[name] for each in batches]) for name in batches[0]}
    kept = torch.randperm(len(columns["confidence"]), generator=torch.Generator().manual_seed(0))[
        :_EXAMPLES_KEPT
    ]
    return {name: values[kept] for name, values in columns.items()}
