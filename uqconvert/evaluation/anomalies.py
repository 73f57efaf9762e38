"""Score a segmentation whose masks mark some pixels as things that the model has never seen."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from uqconvert.data.sources import Data, DataSpec, open_data
from uqconvert.data.targets import Masks
from uqconvert.errors import UQError
from uqconvert.evaluation.outcomes import outcomes_of
from uqconvert.evaluation.scoring import Figures
from uqconvert.inference.predictor import Predictor
from uqconvert.inference.sampler import Sampler
from uqconvert.tasks.classes import Segmentation
from uqconvert.tasks.classes.scorers import ClassScorer
from uqconvert.tasks.measures import PIXELS_KEPT_PER_IMAGE, pixel_sample
from uqconvert.tasks.prediction import ClassPrediction, Prediction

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


def figures_with_anomalies(
    model: Predictor[Sampler], anomalies: Sequence[int], prediction: Prediction, masks: Tensor | None
) -> Figures:
    """Of the other pixels and of the anomalous ones. Both are sampled at one rate, since AUPR depends on it."""
    assert masks is not None and isinstance(prediction, ClassPrediction)
    task = _segmentation(model)
    masks = task.likelihood.resized(masks, prediction.log_probs)
    marked = torch.isin(masks, masks.new_tensor(list(anomalies)))
    counted, targets = marked | (masks != task.ignore_index), masks.where(~marked, task.ignore_index)
    ordinary = task.scorer.measure(prediction, targets)
    rate = len(ordinary.entropy) / max(int((counted & ~marked).sum()), 1)
    kept = pixel_sample(int(marked.sum()), round(rate * int(marked.sum())))
    others = ClassScorer(task.likelihood).measure(prediction, None).rows(marked.flatten()).rows(kept)
    outcomes = outcomes_of(model.calibration, prediction, targets) | {"has_anomaly": marked.flatten(1).any(1)}
    if prediction.ood_map is not None:
        kept = pixel_sample(int(counted.sum()), PIXELS_KEPT_PER_IMAGE * len(masks))
        outcomes["pixel_score"] = prediction.ood_map[counted][kept]
        outcomes["pixel_is_anomaly"] = marked[counted][kept]
    return Figures(len(masks), [ordinary, others], outcomes)
