"""`evaluate`: the scores of a model and of its source, and the differences between them."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from uqconvert.data.base import Data
from uqconvert.evaluation.anomalies import open_with_anomalies
from uqconvert.evaluation.opening import open_for, open_unlabelled, require_labels
from uqconvert.evaluation.results import Evaluation
from uqconvert.evaluation.scored import score
from uqconvert.evaluation.scoring import measure
from uqconvert.inference.predictor import Predictor
from uqconvert.inference.sampler import Sampler

Rows = dict[str, dict[str, float]]


def evaluate(
    model: Predictor[Sampler],
    data: Any,
    ood: Mapping[str, Any] | None = None,
    *,
    source: nn.Module | None = None,
    anomalies: Sequence[int] = (),
    samples: int | None = None,
    seed: int = 0,
    precision: str | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Scores as JSON: under "model" and, if it is given or the model still holds it, under "source".

    "difference" is the first minus the second, with paired bootstrap intervals. For segmentation,
    `anomalies` lists the mask values that are out of distribution.
    """
    test = require_labels(
        open_with_anomalies(model, data) if anomalies else open_for(model, data, "test"), "Evaluation"
    )
    others = {name: open_unlabelled(model, each, name) for name, each in (ood or {}).items()}
    own = score(model, test, others, anomalies, model.request(samples, seed), precision, "Scoring" * progress)
    beside: dict[str, Any] = {}
    if (original := model.source_model(source)) is not None:
        before = score(original, test, others, anomalies, None, precision, "Scoring the source" * progress)
        beside = {"source": before.scores(), "difference": own.minus(before)}
    return Evaluation(
        task=model.task.name,
        method=model.plan.method,
        views=model.views,
        examples=own.known.examples,
        model=own.scores(),
        **beside,
    ).to_json()


def score_rows(model: Predictor[Sampler], data: Data, show_progress: bool = False) -> Rows:
    """One row, and a second for the calibrated model if it has been calibrated."""
    tasks = {model.title: model.state.task}
    if model.calibration is not None:
        tasks[f"{model.title} + {model.task.calibration}"] = model.task
    measured = measure(model, data, list(tasks.values()), title=f"Scoring {model.title}" * show_progress)
    return {row: each.summary() for row, each in zip(tasks, measured, strict=True)}
