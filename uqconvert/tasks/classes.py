"""The four tasks with classes."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from uqconvert.errors import UQError
from uqconvert.options import option
from uqconvert.tasks.base import Held
from uqconvert.tasks.categorical import IGNORED, Categorical, widened
from uqconvert.tasks.prediction import Draws, Prediction

_PIXELS_KEPT_PER_IMAGE = 1024
# The columns of the measure "image_means".
IMAGE_SCORES = ("doubt", "entropy", "epistemic", "energy")


def _misfit(task: str, output: Tensor) -> UQError:
    if output.ndim > 2:
        fitting = "'segmentation', if axis 1 holds the classes, or 'regression'"
    elif output.ndim == 1 or output.shape[1] == 1:
        fitting = "'binary' or 'regression'"
    else:
        fitting = "'classification', 'multilabel' or 'regression'"
    shape = ", ".join(["batch", *map(str, output.shape[1:])])
    return UQError(
        f"An output of shape [{shape}] does not fit the {task} task.", f"Set task (--task) to {fitting}."
    )


@dataclass(kw_only=True)
class Classification(Categorical):
    name = "classification"

    def accept(self, output: Tensor) -> None:
        if output.ndim != 2 or output.shape[1] < 2:
            raise _misfit(self.name, output)
        self.outputs = output.shape[1]


@dataclass(kw_only=True)
class Segmentation(Categorical):
    """Every figure of a prediction is a map. Masks of another size are resized to the output's."""

    name = "segmentation"
    ignore_index: int = option(255, "The mask value of pixels that have no label.")

    def accept(self, output: Tensor) -> None:
        if output.ndim < 3:
            raise _misfit(self.name, output)
        self.outputs = output.shape[1]

    def logits(self, outputs: Tensor) -> Tensor:
        # A single channel is foreground against background.
        logits = widened(outputs)
        return torch.cat([torch.zeros_like(logits), logits], 2) if self.outputs == 1 else logits

    def labels(self, targets: Tensor, like: Tensor) -> Tensor:
        masks = self.resized(targets, like)
        return super().labels(masks.where(masks != self.ignore_index, IGNORED), like)

    def resized(self, masks: Tensor, like: Tensor) -> Tensor:
        if masks.ndim == like.ndim - 1 and masks.shape[1:] != like.shape[2:]:
            masks = F.interpolate(masks[:, None].float(), like.shape[2:], mode="nearest-exact")[:, 0]
        return masks if masks.is_floating_point() else masks.long()

    def drop_in(self, prediction: Prediction) -> Tensor:
        return prediction.log_probs.diff(dim=1) if self.outputs == 1 else prediction.log_probs

    def curvature(self, outputs: Tensor) -> Tensor:
        full = super().curvature(self.logits(outputs[None])[0])
        return full[1:, 1:] if self.outputs == 1 else full

    def measure(self, prediction: Prediction, targets: Tensor | None) -> dict[str, Tensor]:
        """Overlaps and each image's means count every pixel. The other figures keep a sample of them, to bound memory."""
        measures = super().measure(prediction, targets)
        kept = pixel_sample(len(measures["entropy"]), _PIXELS_KEPT_PER_IMAGE * len(prediction.label))
        measures = {name: values[kept] for name, values in measures.items()}
        maps = (1 - prediction.confidence, prediction.entropy, prediction.epistemic, prediction.energy)
        measures["image_means"] = torch.stack([each.flatten(1).mean(1) for each in maps], 1)
        if targets is not None:
            labels, classes = self.labels(targets, prediction.log_probs), prediction.log_probs.shape[1]
            measures["areas"] = torch.stack(
                [_areas(*pair, classes) for pair in zip(labels, prediction.label, strict=True)]
            )
        return measures

    def summarise(self, measures: dict[str, Tensor]) -> dict[str, float]:
        if "areas" not in measures:
            return super().summarise(measures)
        true, predicted, overlap = measures["areas"].sum(0).double()
        miou = (overlap / (true + predicted - overlap))[true > 0].mean()
        return {
            "miou": miou.item(),
            **super().summarise(measures),
            "accuracy": (overlap.sum() / true.sum()).item(),
        }

    def thin(self, draws: Iterable[Draws], targets: Tensor) -> Held:
        thinned = []
        for chunk in draws:
            masks = self.resized(targets, chunk.outputs[0]).flatten(1)
            kept = pixel_sample(masks.shape[1])
            outputs = chunk.sampled().flatten(3)[..., kept]
            thinned.append(Draws(outputs, chunk.weight * len(chunk.outputs) / len(outputs)))
        return thinned, masks[:, kept]


def _areas(labels: Tensor, predicted: Tensor, classes: int) -> Tensor:
    """For one image and each class: the labelled pixels that are it, are called it, and both."""
    labels, predicted = labels[labels != IGNORED], predicted[labels != IGNORED]
    return torch.stack(
        [each.bincount(minlength=classes) for each in (labels, predicted, labels[labels == predicted])]
    )


def pixel_sample(pixels: int, limit: int = _PIXELS_KEPT_PER_IMAGE) -> Tensor:
    if pixels <= limit:
        return torch.arange(pixels)
    return torch.randint(pixels, (limit,), generator=torch.Generator().manual_seed(0))


@dataclass(kw_only=True)
class Multilabel(Categorical):
    """Each label is its own choice between two classes, and has its own entropy. No class is favoured."""

    name = "multilabel"

    def accept(self, output: Tensor) -> None:
        if output.ndim != 2:
            raise _misfit(self.name, output)
        self.outputs = output.shape[1]

    def logits(self, outputs: Tensor) -> Tensor:
        logits = widened(outputs)
        return torch.stack([torch.zeros_like(logits), logits], 2)

    def loss(self, outputs: Tensor, targets: Tensor, class_weights: Tensor | None = None) -> Tensor:
        if targets.numel() != outputs.numel() or targets.min() < 0 or targets.max() > 1:
            raise UQError(
                f"Targets of shape {tuple(targets.shape)} do not fit the {self.name} task.",
                f"Pass a 0 or 1 for each of the outputs, {tuple(outputs.shape)}.",
            )
        positive = targets.reshape(outputs.shape).to(widened(outputs).dtype)
        return super().loss(outputs, torch.stack([1 - positive, positive], 1))

    def divergence(self, outputs: Tensor, teacher: Tensor, class_weights: Tensor | None = None) -> Tensor:
        return super().divergence(outputs, teacher)

    def curvature(self, outputs: Tensor) -> Tensor:
        probs = widened(outputs).reshape(len(outputs), -1).sigmoid()
        return (probs * (1 - probs)).sum(0).diag()

    def combine(self, draws: Iterable[Draws]) -> Prediction:
        prediction = super().combine(draws)
        return replace(prediction, probs=prediction.probs[:, 1])

    def drop_in(self, prediction: Prediction) -> Tensor:
        return prediction.log_probs[:, 1] - prediction.log_probs[:, 0]


@dataclass(kw_only=True)
class Binary(Multilabel):
    """One logit. `probs` has the shape of the output, and every other figure is one number an input."""

    name = "binary"

    def accept(self, output: Tensor) -> None:
        if output.ndim > 2 or output[0].numel() != 1:
            raise _misfit(self.name, output)
        self.outputs = 1

    def combine(self, draws: Iterable[Draws]) -> Prediction:
        prediction = super().combine(draws)
        names = ("aleatoric", "epistemic", "entropy", "label", "confidence", "disagreement", "energy")
        return replace(prediction, **{name: getattr(prediction, name).flatten() for name in names})

    def prediction_set(self, prediction: Prediction, bound: float) -> Tensor:
        return super().prediction_set(prediction, bound).flatten(1)

    def measure(self, prediction: Prediction, targets: Tensor | None) -> dict[str, Tensor]:
        return super().measure(replace(prediction, log_probs=prediction.log_probs.flatten(1)), targets)
