"""Scores for predictions, usable alone on tensors. `probs` is [examples, classes]."""

from typing import Any

import torch
from torch import Tensor

from uqconvert.errors import UQError

__all__ = ["accuracy", "auroc", "brier", "calibration_error", "ece", "nll"]


def _checked(probs: Any, labels: Any) -> tuple[Tensor, Tensor]:
    probs, labels = torch.as_tensor(probs).detach().cpu().double(), torch.as_tensor(labels).cpu().long()
    if probs.ndim != 2 or labels.shape != probs.shape[:1] or not len(probs):
        raise UQError(
            f"Probabilities of shape {tuple(probs.shape)} do not fit labels of shape {tuple(labels.shape)}.",
            "Pass [examples, classes] and [examples].",
        )
    if not (probs.min() >= 0 and (probs.sum(1) - 1).abs().max() < 0.02):
        raise UQError(
            "These are not probabilities: each row must sum to 1.", "Apply softmax to logits first."
        )
    if labels.min() < 0 or labels.max() >= probs.shape[1]:
        raise UQError(f"A label lies outside the {probs.shape[1]} classes.", "Count classes from 0.")
    return probs, labels


def accuracy(probs: Tensor, labels: Tensor) -> float:
    probs, labels = _checked(probs, labels)
    return (probs.argmax(1) == labels).double().mean().item()


def nll(probs: Tensor, labels: Tensor) -> float:
    """The mean negative log-likelihood in nats. A probability of 0 counts as the smallest float32."""
    probs, labels = _checked(probs, labels)
    return -probs.gather(1, labels[:, None]).clamp_min(torch.finfo(torch.float32).tiny).log().mean().item()


def brier(probs: Tensor, labels: Tensor) -> float:
    """The mean squared distance to the one-hot label, summed over classes."""
    probs, labels = _checked(probs, labels)
    return (probs - torch.nn.functional.one_hot(labels, probs.shape[1])).square().sum(1).mean().item()


def ece(probs: Tensor, labels: Tensor, bins: int = 15) -> float:
    """The expected calibration error of the top class, over bins of equal width."""
    probs, labels = _checked(probs, labels)
    confidence, predicted = probs.max(1)
    return calibration_error(confidence, predicted == labels, bins)


def calibration_error(confidence: Tensor, correct: Tensor, bins: int = 15) -> float:
    if bins < 1:
        raise UQError(f"bins={bins} is out of range.", "It must be at least 1.")
    confidence = confidence.double()
    # A bin holds its upper edge, so a confidence of 1 is in the last.
    index = ((confidence * bins).ceil().long() - 1).clamp(0, bins - 1)
    gaps = confidence.new_zeros(bins).index_add_(0, index, confidence - correct.double())
    return (gaps.abs().sum() / len(confidence)).item()


def auroc(scores: Tensor, positive: Tensor) -> float:
    """The chance that a positive outscores a negative, with ties as a half. NaN without both kinds."""
    positive = positive.bool()
    negatives, positives = scores[~positive].sort().values, scores[positive].contiguous()
    beaten = torch.searchsorted(negatives, positives) + torch.searchsorted(negatives, positives, right=True)
    return (beaten.double().sum() / (2 * len(negatives) * len(positives))).item()
