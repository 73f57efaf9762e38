"""`calibrate`: fit the amount of noise, the temperature and the rules for decisions on validation data."""

import math
from dataclasses import replace
from typing import Any

from uqconvert.data.finite import NotFinite
from uqconvert.data.sources import Data
from uqconvert.decisions.detectors import detector_named
from uqconvert.decisions.thresholds import Thresholds
from uqconvert.errors import UQError
from uqconvert.evaluation.choosing_views import choose_views
from uqconvert.evaluation.opening import Columns, open_for, open_unlabelled, require_labels
from uqconvert.evaluation.tuning import hold_draws, with_chosen_spread
from uqconvert.fitting.bounding import fit_bounds
from uqconvert.fitting.detecting import fit_flag
from uqconvert.fitting.guard import warn_if_worse
from uqconvert.fitting.mean_draws import check_mean_draws, settling_bound
from uqconvert.fitting.overlap import warn_if_shared, warn_if_trained_on
from uqconvert.fitting.promises import Promises
from uqconvert.fitting.schema import learn_schema
from uqconvert.fitting.transaction import transaction
from uqconvert.inference.predictor import Predictor
from uqconvert.inference.sampler import Request, Sampler
from uqconvert.inference.state import Calibration
from uqconvert.inference.view import View
from uqconvert.messages import note, warn
from uqconvert.model import UncertainModel
from uqconvert.options import check_range
from uqconvert.tasks.prediction import LabelledDraws


def calibrate(
    model: UncertainModel,
    val: Any,
    train: Any = None,
    detector: str = "auto",
    *,
    coverage: float | None = 0.9,
    false_alarm: float | None = 0.05,
    max_error: float | None = None,
    assurance: float = 0.95,
    tolerance: float | None = None,
    per_class: bool = False,
    max_missed: float | None = None,
    mean_draws: float | None = None,
    outliers: Any = None,
    target: Columns = (),
    samples: int | None = None,
    progress: bool = False,
) -> UncertainModel:
    """Fit the decisions of `model`, in place. If it fails, the model is left as it was.

    `val` must be labelled, and new to both the source and the fine-tune. One part of it tunes the noise and the
    temperature. The rest, which tuned nothing, sets the bounds behind these promises about data like it:

    - `prediction_set` holds the truth for a share `coverage` of inputs or, with `per_class`, of each class.
      `max_missed` takes the place of `coverage`: the share of an input's true labels or pixels that its set may miss.
    - `is_ood` is raised for a share `false_alarm` of familiar inputs. The `detector` learns from `train`, which needs
      no labels, or else from a part of `val`. Given some `outliers`, the detector that catches most is chosen.
    - With probability `assurance`, at most `max_error` of the `accepted` answers are wrong. In regression an answer is
      wrong if it is off by more than `tolerance`, and in segmentation if more than that share of its pixels are.

    `target` names a table's target columns. `samples` is the number of draws that predictions will use.
    With `mean_draws`, an input that two draws settle gets no more, so that this many are the mean. `progress` shows bars.

        model = uq.calibrate(uq.convert(net, "source"), "val/", train="train/", max_error=0.03)
    """
    promises = Promises(
        coverage=coverage,
        false_alarm=false_alarm,
        max_error=max_error,
        assurance=assurance,
        tolerance=tolerance,
        per_class=per_class,
        max_missed=max_missed,
    )
    if samples is not None:
        check_range("samples", samples, at_least=1)
    _check_flag(detector, false_alarm, train, outliers)
    with transaction(model, "calibrated"):
        model.update(calibration=None)
        promises.check_for(model.task)
        data = require_labels(learn_schema(model, val, "val", target), "Calibration")
        familiar = None if train is None else _open_familiar(model, train)
        unfamiliar = None if outliers is None else open_unlabelled(model, outliers, "outliers")
        model.require_fitted()
        if mean_draws is not None:
            check_mean_draws(model, mean_draws, samples)
        warn_if_trained_on(model, data)
        if familiar is not None:
            warn_if_shared(familiar, data)
        tuning, unseen = _split(data, promises)
        model.method.tune(model, tuning)
        held = calibrate_task(model, tuning, samples, mean_draws)
        request = replace(model.request(samples), noise=True)
        if not model.deterministic:
            warn_if_worse(model, tuning, unseen=True, held=held)
        if unseen is not None:
            flag = (
                None
                if false_alarm is None
                else fit_flag(model, detector, familiar, tuning, unfamiliar, false_alarm, request, progress)
            )
            model.update(calibration=fit_bounds(model, flag, tuning, unseen, promises, request, progress))
    return model


def _check_flag(detector: str, false_alarm: float | None, train: Any, outliers: Any) -> None:
    detector_named(detector)
    if false_alarm is None and (train is not None or outliers is not None or detector != "auto"):
        raise UQError(
            "train, detector and outliers are for the flag, and false_alarm=None fits none.",
            "Leave out one or the other.",
        )
    if outliers is not None and detector != "auto":
        raise UQError(
            "The outliers choose the detector, and one is named too.", "Leave out one or the other."
        )


def _open_familiar(model: UncertainModel, train: Any) -> Data:
    """Its folders need not be the model's classes."""
    try:
        return open_for(model, train)
    except NotFinite:
        raise
    except UQError as error:
        data = open_unlabelled(model, train)
        note(f"The detector learns without labels. {error.cause}")
        return data


def _split(data: Data, promises: Promises) -> tuple[Data, Data | None]:
    if not promises.examples_needed:
        return data, None
    needed = max(math.ceil(promises.examples_needed / promises.unseen_share), 2)
    if data.size is None or data.size >= needed:
        return data.hold_out(promises.unseen_share, seed=0)
    if promises.max_error is not None:
        raise UQError(
            f"{data.size} validation examples are too few for any bound.",
            f"Give at least {max(needed, promises.examples_to_certify)}.",
        )
    warn(
        f"No prediction sets or out-of-distribution flag were fitted: they take {needed} examples, not {data.size}."
    )
    return data, None


def calibrate_task(
    model: Predictor[Sampler],
    val: Data,
    samples: int | None = None,
    mean_draws: float | None = None,
    views: tuple[View, ...] | None = None,
) -> list[LabelledDraws]:
    """The views (unless they are given), the rule for `mean_draws`, the spread, and the temperature or fitted noise.

    It sets no bounds, and returns the draws that it fitted on.
    """
    task = model.state.task
    views = (views or choose_views(model, val, samples)) if model.views else None
    calibration = Calibration(task, views=views)
    if mean_draws is not None:
        bound = settling_bound(model, val, mean_draws, Request(samples, views=views))
        calibration = replace(calibration, thresholds=Thresholds(samples=samples), settled_below=bound)
    model.update(calibration=calibration)
    held = hold_draws(model, val, samples=samples)
    if isinstance(model, UncertainModel) and not (model.deterministic or model.method.sets_own_noise):
        task = with_chosen_spread(task, held)
    model.update(calibration=replace(calibration, task=task.calibrated(held)))
    return held
