"""What is read off a prediction of classes: its figures, its sets and its printed form."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from uqconvert import metrics
from uqconvert.data.targets import Names
from uqconvert.tasks.base import Scorer
from uqconvert.tasks.classes.likelihoods import IGNORED, Categorical, PixelCategorical
from uqconvert.tasks.measures import PIXELS_KEPT_PER_IMAGE, Measures, mean, pixel_sample
from uqconvert.tasks.prediction import ClassPrediction, Draws, LabelledDraws

UNCERTAINTIES = ("entropy", "aleatoric", "epistemic")
_SCORES = ("max_probability", "entropy", "mutual_information", "energy")


@dataclass(frozen=True, kw_only=True)
class ClassMeasures(Measures):
    main_uncertainty = "entropy"

    confidence: Tensor
    # 1 - confidence, summed from the other classes: near 1 a float32 confidence has few values left.
    error_probability: Tensor
    entropy: Tensor
    disagreement: Tensor
    energy: Tensor
    brier: Tensor | None = None
    correct: Tensor | None = None

    def uncertainties(self) -> dict[str, Tensor]:
        return dict(
            zip(_SCORES, (self.error_probability, self.entropy, self.epistemic, self.energy), strict=True)
        )

    def summary(self) -> dict[str, float]:
        spread = {
            "entropy": mean(self.entropy),
            "mutual_information": mean(self.epistemic),
            "disagreement": mean(self.disagreement),
        }
        if (correct := self.correct) is None or self.brier is None:
            return spread
        return {
            "accuracy": mean(correct),
            "nll": mean(self.losses),
            "brier": mean(self.brier),
            "ece": metrics.calibration_error(self.confidence, correct),
            "ece_equal_mass": metrics.calibration_error(self.confidence, correct, equal_mass=True),
            "aurc": metrics.aurc(-self.error_probability, correct),
            **spread,
            "mutual_information_correct": mean(self.epistemic[correct]),
            "mutual_information_errors": mean(self.epistemic[~correct]),
            "error_auroc": metrics.auroc(self.epistemic, ~correct),
        }


@dataclass(frozen=True, kw_only=True)
class PixelMeasures(ClassMeasures):
    """Each image's means and areas count every pixel. The other figures keep a sample of them, to bound memory."""

    by_example = ("image_means", "areas")

    image_means: Tensor
    areas: Tensor | None = None

    @property
    def examples(self) -> int:
        return len(self.image_means)

    def uncertainties_by_example(self) -> dict[str, Tensor]:
        return dict(zip(_SCORES, self.image_means.T, strict=True))

    def summary(self) -> dict[str, float]:
        if self.areas is None:
            return super().summary()
        true, predicted, overlap = self.areas.sum(0).double()
        miou = (overlap / (true + predicted - overlap))[true > 0].mean()
        return {"miou": miou.item(), **super().summary(), "accuracy": (overlap.sum() / true.sum()).item()}


@dataclass(frozen=True)
class ClassScorer(Scorer[ClassPrediction]):
    exported = ("probs", *UNCERTAINTIES)
    likelihood: Categorical

    def measure(self, prediction: ClassPrediction, targets: Tensor | None) -> ClassMeasures:
        log_probs = self.likelihood.log_probs(prediction)
        top = log_probs.argmax(1, keepdim=True)
        names = ("confidence", "entropy", "epistemic", "disagreement", "energy")
        measures = ClassMeasures(
            example=torch.arange(len(top), device=top.device)
            .view(-1, *[1] * (top.ndim - 2))
            .expand_as(top[:, 0]),
            error_probability=log_probs.scatter(1, top, -math.inf).logsumexp(1).exp(),
            **{name: getattr(prediction, name) for name in names},
        )
        if targets is None:
            return measures.map(lambda _, values: values.flatten())
        labels = self.likelihood.labels(targets, log_probs)
        true = log_probs.gather(1, labels.clamp_min(0)[:, None])[:, 0]
        brier = (2 * log_probs).exp().sum(1) - 2 * true.exp() + 1
        return replace(measures, nll=-true, brier=brier, correct=top[:, 0] == labels).rows(labels != IGNORED)

    def uncertainty(self, prediction: ClassPrediction) -> Tensor:
        return prediction.entropy.reshape(prediction.entropy.shape[0], -1).mean(1)

    def nonconformity(self, prediction: ClassPrediction, targets: Tensor) -> Tensor:
        return self.measure(prediction, targets).losses

    def prediction_set(self, prediction: ClassPrediction, bound: float) -> Tensor:
        """Whether each class is in the set."""
        return (-self.likelihood.log_probs(prediction) <= bound).movedim(1, self.likelihood.class_axis)

    def columns(self, prediction: ClassPrediction, names: Names) -> dict[str, list[Any]]:
        labels, found = prediction.label.tolist(), prediction.prediction_set
        return {
            "class": [_name_of(label, names) for label in labels],
            "label": labels,
            **{name: getattr(prediction, name).tolist() for name in ("confidence", *UNCERTAINTIES)},
            **({"prediction_set": _names_where(found, names)} if isinstance(found, Tensor) else {}),
        }


class LabelScorer(ClassScorer):
    def columns(self, prediction: ClassPrediction, names: Names) -> dict[str, list[Any]]:
        found = prediction.prediction_set
        return {
            "classes": _names_where(prediction.label, names),
            **{name: getattr(prediction, name).tolist() for name in ("probs", *UNCERTAINTIES)},
            **({"possible_classes": _names_where(found[:, 1], names)} if isinstance(found, Tensor) else {}),
        }


@dataclass(frozen=True)
class PixelScorer(ClassScorer):
    likelihood: PixelCategorical

    def measure(self, prediction: ClassPrediction, targets: Tensor | None) -> PixelMeasures:
        pixels, areas = super().measure(prediction, targets), None
        kept = pixel_sample(len(pixels.entropy), PIXELS_KEPT_PER_IMAGE * len(prediction.label))
        maps = (1 - prediction.confidence, prediction.entropy, prediction.epistemic, prediction.energy)
        if targets is not None:
            labels, classes = (
                self.likelihood.labels(targets, prediction.log_probs),
                prediction.log_probs.shape[1],
            )
            areas = torch.stack(
                [_areas(*pair, classes) for pair in zip(labels, prediction.label, strict=True)]
            )
        means = torch.stack([each.flatten(1).mean(1) for each in maps], 1)
        return PixelMeasures(**vars(pixels.rows(kept)), image_means=means, areas=areas)

    def subsample(self, draws: Iterable[Draws], targets: Tensor) -> LabelledDraws:
        chunks = []
        for chunk in draws:
            masks = self.likelihood.resized(targets, chunk.outputs[0]).flatten(1)
            kept = pixel_sample(masks.shape[1])
            chunks.append(chunk.replaced_by(chunk.sampled().flatten(3)[..., kept]))
        return LabelledDraws(chunks, masks[:, kept])

    def columns(self, prediction: ClassPrediction, names: Names) -> dict[str, list[Any]]:
        maps = {name: getattr(prediction, name) for name in ("confidence", *UNCERTAINTIES)}
        if isinstance(found := prediction.prediction_set, Tensor):
            maps["mean_set_size"] = found.sum(1).float()
        return {name: values.flatten(1).mean(1).tolist() for name, values in maps.items()}


def _areas(labels: Tensor, predicted: Tensor, classes: int) -> Tensor:
    """For one image and each class: the labelled pixels that are it, are called it, and both."""
    labels, predicted = labels[labels != IGNORED], predicted[labels != IGNORED]
    return torch.stack(
        [each.bincount(minlength=classes) for each in (labels, predicted, labels[labels == predicted])]
    )


def _name_of(index: int, names: Names) -> str:
    return names[index] if names else str(index)


def _names_where(chosen: Tensor, names: Names) -> list[list[str]]:
    return [[_name_of(index, names) for index in row.nonzero()[:, 0].tolist()] for row in chosen]
