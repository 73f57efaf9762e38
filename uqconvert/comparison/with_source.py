"""`evaluate`: the scores of a model and of its source, and the differences between them."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from uqconvert.evaluation.anomalies import open_with_anomalies
from uqconvert.evaluation.opening import open_for, open_unlabelled, require_labels
from uqconvert.evaluation.results import score, without_nan
from uqconvert.inference.model import UncertainModel
from uqconvert.inference.sampler import Request
from uqconvert.methods.source import source_model


def evaluate(
    model: UncertainModel,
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
    others = {name: open_unlabelled(model, each) for name, each in (ood or {}).items()}
    own = score(model, test, others, anomalies, Request(samples, seed), precision, "Scoring" * progress)
    result = {
        "task": model.task.name,
        "method": model.method.name,
        "views": model.method.views,
        "examples": len(own.known["areas"] if "areas" in own.known else own.known["example"].unique()),
        "model": own.to_json(),
    }
    if (original := source_model(model, source)) is not None:
        before = score(
            original, test, others, anomalies, Request(), precision, "Scoring the source" * progress
        )
        result |= {"source": before.to_json(), "difference": own.minus(before)}
    return without_nan(result)
