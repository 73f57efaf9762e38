"""`calibrate`: fit the amount of noise, the temperature and the thresholds on validation data."""

from dataclasses import replace
from typing import Any

from uqconvert.data.sources import Data
from uqconvert.decisions.thresholds import Thresholds, examples_needed
from uqconvert.evaluation.opening import Columns, require_labels
from uqconvert.evaluation.scoring import draws_on
from uqconvert.evaluation.tuning import hold_draws
from uqconvert.fitting.overlap import warn_if_trained_on
from uqconvert.fitting.schema import learn_schema
from uqconvert.fitting.transaction import transaction
from uqconvert.inference.predictor import Predictor
from uqconvert.inference.sampler import Request, Sampler
from uqconvert.inference.state import Calibration
from uqconvert.messages import warn
from uqconvert.model import UncertainModel
from uqconvert.options import check_range


def calibrate(
    model: UncertainModel,
    val: Any,
    *,
    coverage: float | None = 0.9,
    false_alarm: float | None = 0.05,
    target: Columns = (),
    samples: int | None = None,
) -> UncertainModel:
    """Works in place. `val` must be labelled, and new to both the source and the fine-tune.

    Half of it sets the noise and the temperature. The other half, which tuned nothing, sets prediction sets
    that hold the truth for a share `coverage` of inputs, and a flag that a share `false_alarm` of familiar
    ones raise. With None for both, all of `val` tunes.
    `target` names a table's target columns. `samples` is the number of draws that predictions will use.
    If it fails, the model is left as it was.
    """
    if samples is not None:
        check_range("samples", samples, at_least=1)
    needed = examples_needed(coverage, false_alarm)
    with transaction(model, "calibrated"):
        model.update(calibration=None)
        data = require_labels(learn_schema(model, val, "val", target), "Calibration")
        model.require_fitted()
        warn_if_trained_on(model, data)
        tuning, untouched = _halves(data, needed)
        model.method.tune(model, tuning)
        calibrate_task(model, tuning, samples)
        if untouched is not None:
            task = model.task
            batches = (
                (task.likelihood.combine(draws), y)
                for draws, y in draws_on(model, untouched, Request(samples))
            )
            fitted = Thresholds.fit(task.scorer, batches, coverage, false_alarm)
            model.update(
                calibration=Calibration(task, replace(fitted, samples=samples, device=model.device.type))
            )
    return model


def _halves(data: Data, needed: int) -> tuple[Data, Data | None]:
    if needed and data.size is not None and data.size < 2 * needed:
        warn(
            f"No prediction sets or out-of-distribution flag were fitted: they take {2 * needed} examples, not {data.size}."
        )
        return data, None
    return data.hold_out(0.5, seed=0) if needed else (data, None)


def calibrate_task(model: Predictor[Sampler], val: Data, samples: int | None = None) -> None:
    """The temperature or the fitted noise alone, with no bounds."""
    model.update(calibration=Calibration(model.task.calibrated(hold_draws(model, val, samples=samples))))
