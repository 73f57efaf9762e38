"""What the tasks with classes share: averaging probabilities over draws, and the temperature."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from uqconvert import metrics
from uqconvert.distributed import batch_mean
from uqconvert.errors import UQError
from uqconvert.messages import warn
from uqconvert.options import check_range
from uqconvert.tasks.base import Held, Task
from uqconvert.tasks.prediction import Draws, Prediction
from uqconvert.tasks.search import minimise_positive

IGNORED = -100
_TEMPERATURES = (0.05, 50.0)
# An NLL above this share of a uniform guess's means that the outputs say next to nothing about the labels.
_NEAR_GUESSING = 0.98


def widened(outputs: Tensor) -> Tensor:
    return outputs.to(torch.promote_types(outputs.dtype, torch.float32))


def _entropy(log_probs: Tensor, axis: int) -> Tensor:
    return -(log_probs.exp() * log_probs.clamp_min(-1e4)).sum(axis)


class _RunningMean:
    """Sums over draws, so that memory does not grow with their number. Logits are [draws, batch, classes, ...]."""

    def __init__(self) -> None:
        self.weight, self.count = 0.0, 0
        self.log_sums: dict[str, Tensor] = {}
        self.entropy: Tensor | float = 0.0
        self.energy: Tensor | float = 0.0
        self.votes: Tensor | float = 0.0

    def add(self, logits: Tensor, weight: float, mean_logits: Tensor | None) -> None:
        log_probs, share = logits.log_softmax(2), weight / len(logits)
        self._add_log("draws", log_probs.logsumexp(0), share)
        if mean_logits is not None:
            self._add_log("closed form", mean_logits.log_softmax(1), weight)
        self.entropy = self.entropy + share * _entropy(log_probs, 2).sum(0)
        self.energy = self.energy - share * logits.logsumexp(2).sum(0)
        winners = logits.detach().argmax(2, keepdim=True)
        self.votes = self.votes + torch.zeros_like(logits).scatter_(2, winners, 1.0).sum(0)
        self.weight, self.count = self.weight + weight, self.count + len(logits)

    def _add_log(self, name: str, log_sum: Tensor, share: float) -> None:
        log_sum = log_sum + math.log(share)
        self.log_sums[name] = (
            torch.logaddexp(self.log_sums[name], log_sum) if name in self.log_sums else log_sum
        )

    def prediction(self) -> Prediction:
        sampled = self.log_sums["draws"].log_softmax(1)
        log_probs = self.log_sums["closed form"].log_softmax(1) if "closed form" in self.log_sums else sampled
        entropy = _entropy(log_probs, 1)
        epistemic = (_entropy(sampled, 1) - self.entropy / self.weight).clamp_min(0).minimum(entropy) * (
            self.count > 1
        )
        probs, votes = log_probs.exp(), torch.as_tensor(self.votes)
        confidence, label = probs.max(1)
        disagreement = (self.count**2 - votes.square().sum(1)) / max(self.count * (self.count - 1), 1)
        return Prediction(
            entropy - epistemic,
            epistemic,
            probs,
            log_probs,
            entropy,
            label,
            confidence,
            disagreement,
            energy=self.energy / self.weight,
        )


@dataclass(kw_only=True)
class Categorical(Task):
    """The temperature divides each draw's logits before their probabilities are averaged."""

    temperature: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("temperature", self.temperature, above=0)

    def logits(self, outputs: Tensor) -> Tensor:
        """[draws, batch, classes, ...] from raw outputs [draws, batch, ...]."""
        return widened(outputs)

    def labels(self, targets: Tensor, like: Tensor) -> Tensor:
        """Class indices for logits `like`, [batch, classes, ...], with IGNORED where there is none."""
        shape = like.shape[:1] + like.shape[2:]
        if targets.numel() != shape.numel() or (
            targets.is_floating_point() and (targets != targets.round()).any()
        ):
            raise UQError(
                f"Targets of shape {tuple(targets.shape)} and type {targets.dtype} do not fit the {self.name} task.",
                f"Pass whole class indices of shape {tuple(shape)}, or convert with another task.",
            )
        labels = targets.reshape(shape).long()
        wrong = (labels != IGNORED) & ((labels < 0) | (labels >= like.shape[1]))
        if wrong.any():
            raise UQError(
                f"The data has the label {labels[wrong][0].item()}, but the model has {like.shape[1]} classes.",
                "Count classes from 0, or give the model a new head with --num-classes (num_classes=).",
            )
        return labels

    def loss(self, outputs: Tensor, targets: Tensor, class_weights: Tensor | None = None) -> Tensor:
        logits = self.logits(outputs[None])[0]
        if targets.shape == logits.shape and targets.is_floating_point():
            return _soft_cross_entropy(logits, targets, class_weights)
        labels = self.labels(targets, logits)
        weights = None if class_weights is None else class_weights.to(logits)
        counted = (labels != IGNORED) * (1 if weights is None else weights[labels.clamp_min(0)])
        return batch_mean(F.cross_entropy(logits, labels, weights, reduction="sum"), counted.sum())

    def total_nll(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logits = self.logits(outputs[None])[0]
        return F.cross_entropy(logits, self.labels(targets, logits), reduction="sum")

    def divergence(self, outputs: Tensor, teacher: Tensor, class_weights: Tensor | None = None) -> Tensor:
        logits, teacher_logits = self.logits(outputs[None])[0], self.logits(teacher[None])[0]
        return _soft_cross_entropy(logits, teacher_logits.softmax(1), class_weights)

    def softened_divergence(
        self, outputs: Tensor, teacher: Tensor, class_weights: Tensor | None, softening: float
    ) -> Tensor:
        return softening * self.divergence(
            widened(outputs) / softening, widened(teacher) / softening, class_weights
        )

    def curvature(self, outputs: Tensor) -> Tensor:
        probs = widened(outputs).softmax(1).movedim(1, -1).flatten(0, -2)
        return probs.sum(0).diag() - probs.T @ probs

    def combine(self, draws: Iterable[Draws]) -> Prediction:
        mean = _RunningMean()
        for chunk in draws:
            closed = chunk.spread.mean_logits(chunk.outputs[0], self.temperature) if chunk.spread else None
            closed = None if closed is None else self.logits(closed[None])[0]
            mean.add(
                self.logits(chunk.sampled()) / self.temperature, chunk.weight * len(chunk.outputs), closed
            )
        return mean.prediction()

    def drop_in(self, prediction: Prediction) -> Tensor:
        return prediction.log_probs

    def without_noise(self, outputs: Tensor) -> Tensor:
        return outputs / self.temperature

    def measure(self, prediction: Prediction, targets: Tensor | None) -> dict[str, Tensor]:
        names = ("confidence", "entropy", "epistemic", "disagreement", "energy")
        measures = {name: getattr(prediction, name) for name in names}
        # 1 - confidence, summed from the other classes: near 1 a float32 confidence has few values left.
        top = prediction.log_probs.argmax(1, keepdim=True)
        measures["doubt"] = prediction.log_probs.scatter(1, top, -math.inf).logsumexp(1).exp()
        rows = torch.arange(len(top), device=top.device)
        measures["example"] = rows.view(-1, *[1] * (top.ndim - 2)).expand_as(measures["doubt"])
        if targets is None:
            return {name: values.flatten() for name, values in measures.items()}
        labels = self.labels(targets, prediction.log_probs)
        true = prediction.log_probs.gather(1, labels.clamp_min(0)[:, None])[:, 0]
        measures["nll"] = -true
        measures["brier"] = (2 * prediction.log_probs).exp().sum(1) - 2 * true.exp() + 1
        measures["correct"] = prediction.log_probs.argmax(1) == labels
        return {name: values[labels != IGNORED] for name, values in measures.items()}

    def summarise(self, measures: dict[str, Tensor]) -> dict[str, float]:
        def mean(values: Tensor) -> float:
            return values.double().mean().item()

        spread = {
            "mutual_information": mean(measures["epistemic"]),
            "disagreement": mean(measures["disagreement"]),
        }
        if "correct" not in measures:
            return {"entropy": mean(measures["entropy"]), **spread}
        correct = measures["correct"]
        return {
            "accuracy": mean(correct),
            "nll": mean(measures["nll"]),
            "brier": mean(measures["brier"]),
            "ece": metrics.calibration_error(measures["confidence"], correct),
            "ece_equal_mass": metrics.calibration_error(measures["confidence"], correct, equal_mass=True),
            "aurc": metrics.aurc(-measures["doubt"], correct),
            "entropy": mean(measures["entropy"]),
            **spread,
            "mutual_information_correct": mean(measures["epistemic"][correct]),
            "mutual_information_errors": mean(measures["epistemic"][~correct]),
            "error_auroc": metrics.auroc(measures["epistemic"], ~correct),
        }

    def calibrate(self, held: Sequence[Held], quiet: bool = False) -> None:
        def measured(temperature: float, name: str) -> float:
            task = replace(self, temperature=temperature)
            columns = [task.measure(task.combine(draws), targets)[name] for draws, targets in held]
            return torch.cat(columns).cpu().double().mean().item()

        if measured(1.0, "correct") == 1:
            if not quiet:
                warn(
                    "No temperature was fitted: with no errors in the validation data, it would fall to zero. Use more, or unseen, data."
                )
            self.temperature = 1.0
            return
        best = minimise_positive(lambda temperature: measured(temperature, "nll"), *_TEMPERATURES)
        losses = {temperature: measured(temperature, "nll") for temperature in (1.0, self.temperature, best)}
        self.temperature = min(losses, key=losses.__getitem__)
        classes = self.logits(held[0][0][0].outputs[:1, :1]).shape[2]
        if not quiet and losses[self.temperature] > _NEAR_GUESSING * math.log(classes):
            warn(
                "The model is barely better than a guess on the validation data, so the temperature fitted to it "
                "may flatten every prediction. Check the labels, their class order and the preprocessing, and "
                "calibrate again."
            )

    def unfamiliarity(self, prediction: Prediction) -> Tensor:
        return prediction.entropy.reshape(len(prediction.entropy), -1).mean(1)

    def nonconformity(self, prediction: Prediction, targets: Tensor) -> Tensor:
        return self.measure(prediction, targets)["nll"]

    def prediction_set(self, prediction: Prediction, bound: float) -> Tensor:
        """Whether each class is in the set, [batch, classes, ...]."""
        return -prediction.log_probs <= bound

    def tempered(self, outputs: Tensor) -> Tensor:
        return outputs / self.temperature

    def uncalibrated(self) -> Self:
        return replace(self, temperature=1.0)


def _soft_cross_entropy(logits: Tensor, probs: Tensor, class_weights: Tensor | None) -> Tensor:
    if class_weights is not None:
        probs = probs * class_weights.to(logits).view(-1, *[1] * (logits.ndim - 2))
    return batch_mean(-(probs * logits.log_softmax(1)).sum(), probs.sum())
