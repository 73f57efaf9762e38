"""Score a segmentation whose masks mark some pixels as things that the model has never seen."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from uqconvert.data.sources import Data, DataSpec, open_data
from uqconvert.data.targets import Masks
from uqconvert.errors import UQError
from uqconvert.evaluation.scoring import collect
from uqconvert.inference.predictor import Predictor
from uqconvert.inference.sampler import Request, Sampler
from uqconvert.tasks.classes import Segmentation
from uqconvert.tasks.classes.scorers import ClassScorer
from uqconvert.tasks.measures import Measures, pixel_sample
from uqconvert.tasks.prediction import Draws

_MASK_VALUES = 256


def _segmentation(model: Predictor[Sampler]) -> Segmentation:
    if not isinstance(model.task, Segmentation):
        raise UQError(
            "anomalies are mask values, so they need a segmentation model.",
            "Use ood= (--ood) for whole inputs.",
        )
    return model.task


def open_with_anomalies(model: Predictor[Sampler], data: Any) -> Data:
    ignored = _segmentation(model).ignore_index
    return open_data(data, DataSpec(Masks(_MASK_VALUES, ignored), model.preprocessing, None), "test")


def measure_with_anomalies(
    model: Predictor[Sampler],
    data: Data,
    anomalies: Sequence[int],
    request: Request | None,
    precision: str | None,
    title: str,
) -> tuple[Measures, Measures]:
    """Of the other pixels and of the anomalous ones. Both are sampled at one rate, since AUPR depends on it."""
    task = _segmentation(model)

    def figures(draws: Iterator[Draws], masks: Tensor | None) -> tuple[int, list[Measures]]:
        assert masks is not None
        prediction = task.likelihood.combine(draws)
        masks = task.likelihood.resized(masks, prediction.log_probs)
        marked = torch.isin(masks, masks.new_tensor(list(anomalies)))
        ordinary = task.scorer.measure(prediction, masks.where(~marked, task.ignore_index))
        rate = len(ordinary.entropy) / max(int((~marked & (masks != task.ignore_index)).sum()), 1)
        kept = pixel_sample(int(marked.sum()), round(rate * int(marked.sum())))
        others = ClassScorer(task.likelihood).measure(prediction, None).rows(marked.flatten()).rows(kept)
        return len(masks), [ordinary, others]

    known, unfamiliar = collect(figures, model, data, request, precision, title)
    if not len(unfamiliar.example):
        raise UQError(f"No mask has the values {list(anomalies)}.", "Check which values mark the anomalies.")
    return known, unfamiliar
