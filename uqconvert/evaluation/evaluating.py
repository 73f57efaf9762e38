"""`evaluate`: the scores of a model, its decisions and its source, and the differences between them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from os import PathLike
from typing import Any

from torch import nn

from uqconvert.data.base import Data, DataSpec
from uqconvert.data.sources import open_data
from uqconvert.engine.sampler import Request, Sampler
from uqconvert.errors import UQError
from uqconvert.evaluation.results import Evaluation, without_epistemic
from uqconvert.evaluation.scored import score
from uqconvert.messages import warn
from uqconvert.model.groups import Groups, columns_named, groups_of
from uqconvert.model.identity import identity_of
from uqconvert.model.loop import measure
from uqconvert.model.opening import open_for, open_unlabelled, require_labels
from uqconvert.model.predictor import Predictor
from uqconvert.tasks.measures import Measures

Rows = dict[str, dict[str, float]]
_MASK_VALUES, _MOST_SUBGROUPS = 256, 200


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
    groups: Any = None,
    by: Any = None,
) -> dict[str, Any]:
    """Score `model` on labelled `data`, and return the scores as JSON.

    They are under "model" and, if the `source` network is given or the model still holds it, under "source".
    "difference" is the first minus the second, with paired bootstrap intervals. "decisions" scores what
    `calibrate` stored, and says whether each promise held on this data.

    `groups` is as for `calibrate`, and by default what that was given. With `by`, a column or one id for each example,
    the decisions are also scored for each of its values.

    `ood` maps names to unfamiliar data. For segmentation, `anomalies` lists the mask values that are out of
    distribution. `samples`, `seed` and `precision` are as for `model.predict`, and `progress` shows a bar.

        print(uq.evaluate(model, "test/", ood={"textures": "textures/"})["decisions"])
    """
    test = require_labels(open_test(model, data, bool(anomalies), groups, by), "Evaluation")
    together, subgroups = _groups(model, test, groups), None if by is None else groups_of(test, by, "by")
    if subgroups is not None and len(subgroups.names) > _MOST_SUBGROUPS:
        raise UQError(
            f"by has {len(subgroups.names)} different values.",
            f"Give at most {_MOST_SUBGROUPS}, such as sites or age bands.",
        )
    others = {name: open_unlabelled(model, each, name) for name, each in (ood or {}).items()}
    request, original = model.request(samples, seed, precision), model.source_model(source)
    # A calibrated source has the outputs that it had before, so one pass scores both.
    is_source = model.title == "source" and model.deterministic and model.plan.head is None and source is None
    before_task = original.task if original is not None and is_source and not anomalies else None
    own = score(
        model, test, others, anomalies, request, "Scoring" * progress, together, subgroups, before_task
    )
    beside = Request(precision=request.precision)
    name = _name_of(model, beside_source=original is not None)
    found: dict[str, Any] = {"model": own.metrics()}
    if original is not None:
        title = "Scoring the source" * progress
        is_itself = name == "source" and source is None
        before = (
            own
            if is_itself
            else own.beside or score(original, test, others, anomalies, beside, title, together)
        )
        found |= {"source": before.metrics().without_epistemic(), "difference": own.minus(before)}
    if not model.has_epistemic:
        found["model"] = found["model"].without_epistemic()
    if (partner := model.partner_model()) is not None:
        alone = score(partner, test, others, anomalies, beside, "Scoring the partner" * progress)
        found["partner"] = alone.metrics().without_epistemic()
    return Evaluation(
        architecture=model.origin.architecture.describe(),
        data=name_of_data(data),
        task=model.task.name,
        method=model.plan.method,
        views=model.views,
        name=name,
        examples=own.known.examples,
        date=date.today().isoformat(),
        checksum=identity_of(model),
        decisions=own.decisions,
        **own.breakdown,
        **found,
    ).to_json()


def _groups(model: Predictor[Sampler], test: Data, given: Any) -> Groups | None:
    if given is not None or not model.policy.decides:
        return None if given is None else groups_of(test, given)
    stored = model.calibration.groups if model.calibration else None
    try:
        return groups_of(test, stored)
    except UQError as error:
        if stored is None:
            raise
        warn(
            f"The model was calibrated in groups. {error.cause} Only exact copies count as one in the verdicts."
        )
        return groups_of(test, None)


def open_test(
    model: Predictor[Sampler], data: Any, with_anomalies: bool, groups: Any = None, by: Any = None
) -> Data:
    """Masks `with_anomalies` may hold values that are none of the model's classes."""
    if not with_anomalies:
        stored = model.calibration.groups if model.calibration else None
        return open_for(model, data, "test", ids=columns_named(stored if groups is None else groups, by))
    if not model.task.scores_pixels:
        raise UQError(
            "anomalies are mask values, so they need a segmentation model.",
            "Use ood= (--ood) for whole inputs.",
        )
    reader = replace(model.task.reader, outputs=_MASK_VALUES)
    return open_data(data, DataSpec(reader, model.preprocessing, None, device=model.device), "test")


def name_of_data(data: Any) -> str | None:
    return str(data) if isinstance(data, str | PathLike) else None


def _name_of(model: Predictor[Sampler], beside_source: bool) -> str:
    """A source says what was done to it, since it stands beside the source as it came."""
    if not model.deterministic:
        return model.title
    retrained, calibrated = beside_source and model.source_net() is None, model.calibration is not None
    return model.title + " + fine-tune" * retrained + f" + {model.task.calibration}" * calibrated


def score_rows(
    model: Predictor[Sampler], data: Data, show_progress: bool = False, measured: Sequence[Measures] = ()
) -> Rows:
    """One row, and a second for the calibrated model if it has been calibrated. They may be `measured` already."""
    tasks = {model.title: model.state.task}
    if model.calibration is not None:
        tasks[f"{model.title} + {model.task.calibration}"] = model.task
    measured = measured or measure(
        model, data, list(tasks.values()), title=f"Scoring {model.title}" * show_progress
    )
    partner = model.partner_model()
    return ({} if partner is None else score_rows(partner, data)) | {
        row: each.summary() if model.has_epistemic else without_epistemic(each.summary(), math.nan)
        for row, each in zip(tasks, measured, strict=True)
    }
