"""Recall and precision for each class, and the confusion matrix."""

from collections.abc import Sequence

import torch
from torch import Tensor

from uqconvert.decisions.results import ClassScores
from uqconvert.decisions.scores import Scores

# Beyond this, a confusion matrix is too large to read or to print as JSON.
_MOST_CLASSES_CONFUSED = 200


def class_scores(scores: Scores, accepted: Tensor | None, names: Sequence[str]) -> list[ClassScores]:
    """Each class's recall, precision and share accepted, in the order of `names`."""
    labels, predicted = scores.labels, scores.predicted
    assert labels is not None and predicted is not None
    right = labels == predicted

    def count(classes: Tensor) -> Tensor:
        return classes.bincount(minlength=len(names)).double()

    figures = {
        "examples": count(labels).long(),
        "recall": count(labels[right]) / count(labels),
        "precision": count(labels[right]) / count(predicted),
    }
    if accepted is not None:
        figures |= {
            "recall_with_deferred": count(labels[right | ~accepted]) / count(labels),
            "precision_accepted": count(labels[right & accepted]) / count(predicted[accepted]),
            "accepted": count(labels[accepted]) / count(labels),
        }
    rows = zip(*(each.tolist() for each in figures.values()), strict=True)
    return [
        ClassScores(name=name, **dict(zip(figures, row, strict=True)))
        for name, row in zip(names, rows, strict=True)
    ]


def confusion_matrix(scores: Scores, classes: int) -> list[list[int]] | None:
    """A row for each true class, and a column for each predicted one."""
    assert scores.labels is not None and scores.predicted is not None
    if classes > _MOST_CLASSES_CONFUSED:
        return None
    return (
        torch.bincount(scores.labels * classes + scores.predicted, minlength=classes**2)
        .view(classes, -1)
        .tolist()
    )
