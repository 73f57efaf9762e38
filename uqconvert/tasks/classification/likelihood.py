"""The likelihoods of the tasks with classes: losses, and the average of probabilities over draws."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import chain, islice

import torch
from torch import Tensor
from torch.nn import functional as F

from uqconvert.data.targets import BinaryLabels, ClassIndices, drawn_classes, has_fractions
from uqconvert.distributed import batch_mean
from uqconvert.engine.draws import Draws, narrowed, widened
from uqconvert.errors import UQError
from uqconvert.hardware import constants, require_none
from uqconvert.tasks.likelihood import Likelihood
from uqconvert.tasks.prediction import ClassPrediction

IGNORED = -100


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

    def prediction(self) -> ClassPrediction:
        sampled = self.log_sums["draws"].log_softmax(1)
        log_probs = self.log_sums["closed form"].log_softmax(1) if "closed form" in self.log_sums else sampled
        entropy = _entropy(log_probs, 1)
        epistemic = (_entropy(sampled, 1) - self.entropy / self.weight).clamp_min(0).minimum(entropy) * (
            self.count > 1
        )
        probs, votes = log_probs.exp(), torch.as_tensor(self.votes)
        confidence, label = probs.max(1)
        disagreement = (self.count**2 - votes.square().sum(1)) / max(self.count * (self.count - 1), 1)
        return ClassPrediction(
            entropy - epistemic,
            epistemic,
            probs=probs,
            log_probs=log_probs,
            entropy=entropy,
            label=label,
            confidence=confidence,
            disagreement=disagreement,
            energy=torch.as_tensor(self.energy / self.weight),
        )


def _of_one_draw(logits: Tensor) -> ClassPrediction:
    """What `_RunningMean` gives for one draw, [batch, classes, ...], in a quarter of its operators."""
    log_probs = logits.log_softmax(1)
    probs, entropy = log_probs.exp(), _entropy(log_probs, 1)
    confidence, label = probs.max(1)
    epistemic = entropy * 0  # It stays NaN for an input that gives NaN.
    return ClassPrediction(
        entropy.clone(),
        epistemic,
        probs=probs,
        log_probs=log_probs,
        entropy=entropy,
        label=label,
        confidence=confidence,
        disagreement=torch.zeros_like(entropy),
        energy=-logits.logsumexp(1),
    )


@dataclass(frozen=True)
class Categorical(Likelihood[ClassPrediction]):
    """The temperature divides each draw's logits, and any `offsets` are added, before their probabilities are averaged.

    `class_axis` is where the network's output, and a prediction's probabilities, have their classes.
    """

    name: str
    temperature: float = 1.0
    class_axis: int = 1
    spread_factor: float = field(default=1.0, kw_only=True)
    offsets: tuple[float, ...] = field(default=(), kw_only=True)

    def logits(self, outputs: Tensor) -> Tensor:
        """[draws, batch, classes, ...] from raw outputs [draws, batch, ...]."""
        return widened(outputs).movedim(self.class_axis % (outputs.ndim - 1) + 1, 2)

    def log_probs(self, prediction: ClassPrediction) -> Tensor:
        """[batch, classes, ...]"""
        return prediction.log_probs.movedim(self.class_axis, 1)

    def soft_labels(self, targets: Tensor, like: Tensor) -> Tensor | None:
        """Each class's share, in the shape of the logits `like`, if the targets are such shares."""
        if like.ndim != 2 or targets.shape != like.shape:
            return None
        return ClassIndices(like.shape[1]).shares(targets).to(like)

    def labels(self, targets: Tensor, like: Tensor) -> Tensor:
        """Class indices for logits `like`, [batch, classes, ...], with IGNORED where they are masked."""
        if (soft := self.soft_labels(targets, like)) is not None:
            return drawn_classes(soft, range(len(soft)))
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
        require_none(
            wrong,
            lambda: UQError(
                f"The data has the label {labels[wrong][0].item()}, but the model has {like.shape[1]} classes.",
                "Count classes from 0, or give the model a new head with --num-classes (num_classes=).",
            ),
        )
        # The check may be read later, and an index out of range would leave a GPU unusable.
        return labels.masked_fill(wrong, IGNORED)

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
        soft = self.soft_labels(targets, logits)
        return F.cross_entropy(
            logits, self.labels(targets, logits) if soft is None else soft, reduction="sum"
        )

    def divergence(
        self, outputs: Tensor, teacher: Tensor, class_weights: Tensor | None = None, softening: float = 1.0
    ) -> Tensor:
        logits, taught = (self.logits(each[None])[0] / softening for each in (outputs, teacher))
        return softening * _soft_cross_entropy(logits, taught.softmax(1), class_weights)

    def curvature(self, outputs: Tensor) -> Tensor:
        probs = self.logits(outputs[None])[0].softmax(1).movedim(1, -1).flatten(0, -2)
        return probs.sum(0).diag() - probs.T @ probs

    def combine(self, draws: Iterable[Draws]) -> ClassPrediction:
        chunks = iter(narrowed(draws, self.spread_factor))
        first, *second = islice(chunks, 2)
        if not second and first.spread is None and len(first.outputs) == 1:
            prediction = _of_one_draw(self.logits(self.tempered(widened(first.outputs)))[0])
        else:
            prediction = self._mean_of(chain([first], second, chunks))
        if self.class_axis == 1:
            return prediction
        probs, log_probs = (
            each.movedim(1, self.class_axis) for each in (prediction.probs, prediction.log_probs)
        )
        return replace(prediction, probs=probs, log_probs=log_probs)

    def _mean_of(self, chunks: Iterable[Draws]) -> ClassPrediction:
        mean = _RunningMean()
        for chunk in chunks:
            closed = chunk.spread.mean_logits(chunk.outputs[0], self.temperature) if chunk.spread else None
            closed = None if closed is None else self.logits(self._shifted(widened(closed))[None])[0]
            logits = self.logits(self.tempered(widened(chunk.sampled())))
            mean.add(logits, chunk.weight * len(chunk.outputs), closed)
        return mean.prediction()

    def drop_in(self, prediction: ClassPrediction) -> Tensor:
        return prediction.log_probs

    def without_noise(self, outputs: Tensor) -> Tensor:
        return self.tempered(outputs)

    def tempered(self, outputs: Tensor) -> Tensor:
        return self._shifted(outputs / self.temperature)

    def _shifted(self, outputs: Tensor) -> Tensor:
        return outputs + constants(self.offsets, outputs) if self.offsets else outputs


def _soft_cross_entropy(logits: Tensor, probs: Tensor, class_weights: Tensor | None) -> Tensor:
    if class_weights is not None:
        probs = probs * class_weights.to(logits).view(-1, *[1] * (logits.ndim - 2))
    return batch_mean(-(probs * logits.log_softmax(1)).sum(), probs.sum())


class Bernoulli(Categorical):
    """Each label is its own choice between two classes, and has its own entropy. No class is favoured."""

    def logits(self, outputs: Tensor) -> Tensor:
        logits = widened(outputs)
        return torch.stack([torch.zeros_like(logits), logits], 2)

    def soft_labels(self, targets: Tensor, like: Tensor) -> Tensor | None:
        if targets.numel() != like[:, 0].numel() or not has_fractions(targets):
            return None
        positive = BinaryLabels(1).checked(targets).reshape(like[:, 0].shape).to(like)
        return torch.stack([1 - positive, positive], 1)

    def loss(self, outputs: Tensor, targets: Tensor, class_weights: Tensor | None = None) -> Tensor:
        if targets.numel() != outputs.numel() or targets.min() < 0 or targets.max() > 1:
            raise UQError(
                f"Targets of shape {tuple(targets.shape)} do not fit the {self.name} task.",
                f"Pass a number from 0 to 1 for each of the outputs, {tuple(outputs.shape)}.",
            )
        positive = targets.reshape(outputs.shape).to(widened(outputs).dtype)
        return super().loss(outputs, torch.stack([1 - positive, positive], 1))

    def divergence(
        self, outputs: Tensor, teacher: Tensor, class_weights: Tensor | None = None, softening: float = 1.0
    ) -> Tensor:
        return super().divergence(outputs, teacher, None, softening)

    def curvature(self, outputs: Tensor) -> Tensor:
        probs = widened(outputs).reshape(len(outputs), -1, math.prod(outputs.shape[2:])).sigmoid()
        return (probs * (1 - probs)).sum((0, 2)).diag()

    def combine(self, draws: Iterable[Draws]) -> ClassPrediction:
        prediction = super().combine(draws)
        return replace(prediction, probs=prediction.probs[:, 1])

    def drop_in(self, prediction: ClassPrediction) -> Tensor:
        return prediction.log_probs[:, 1] - prediction.log_probs[:, 0]


class SingleBernoulli(Bernoulli):
    """`probs` has the shape of the output, and every other figure is one number an input."""

    def log_probs(self, prediction: ClassPrediction) -> Tensor:
        return prediction.log_probs.flatten(1)

    def combine(self, draws: Iterable[Draws]) -> ClassPrediction:
        prediction = super().combine(draws)
        names = ("aleatoric", "epistemic", "entropy", "label", "confidence", "disagreement", "energy")
        return replace(prediction, **{name: getattr(prediction, name).flatten() for name in names})
