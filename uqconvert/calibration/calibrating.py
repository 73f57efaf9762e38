"""`calibrate`: fit the amount of noise, the temperature and the rules for decisions on validation data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from uqconvert.calibration.checks import (
    warn_if_all_deferred,
    warn_if_all_the_same,
    warn_if_copies_are_flagged,
    warn_of_absent_classes,
)
from uqconvert.calibration.detection import Detection, fit_detector
from uqconvert.calibration.settling import always_made
from uqconvert.calibration.splitting import (
    has_equal_inputs_with_other_labels,
    independent_examples,
    require_kept_row_by_row,
    split,
    with_every_target,
)
from uqconvert.calibration.temperature import DrawSettings, certify_draws, fit_temperature_on
from uqconvert.data.base import Data
from uqconvert.decisions.guarantees import Guarantees
from uqconvert.decisions.policy import Policy
from uqconvert.decisions.scores import Scores
from uqconvert.hardware import resolve_device
from uqconvert.messages import warn
from uqconvert.model.deciding import Output
from uqconvert.model.groups import ROWS, as_recorded, columns_named, without_groups_of
from uqconvert.model.loop import Replay, each_batch, in_order, measures_of
from uqconvert.model.opening import Columns, learn_schema, require_labels
from uqconvert.model.outputs import OutputsModel
from uqconvert.model.overlap import seen_by
from uqconvert.model.state import CHOSEN_ON, TRAINED_ON, Calibration
from uqconvert.model.uncertain import UncertainModel, transaction
from uqconvert.tasks.base import Task
from uqconvert.tasks.measures import Measures
from uqconvert.training.guard import warn_if_worse

# A setting that is given also replaces the stored ones that would contradict it.
_REPLACES = {"coverage": "max_missed", "outliers": "detector"}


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
    tolerance: float | Sequence[float] | None = None,
    per_class: bool = False,
    max_missed: float | None = None,
    mean_draws: float | None = None,
    outliers: Any = None,
    target: Columns = (),
    samples: int | None = None,
    progress: bool = False,
    precision: str | None = None,
    device: str | torch.device | None = None,
    groups: Any = None,
    min_recall: Mapping[Any, float] | float | None = None,
    min_precision: Mapping[Any, float] | float | None = None,
) -> UncertainModel:
    """Fit the decisions of `model`, in place. If it fails, the model is left as it was.

    `val` must be a random sample, and new to both the source and the fine-tune. One part of it tunes the noise and the
    temperature. The rest, which tuned nothing, sets the bounds behind these promises about data like it:

    - `prediction_set` holds the truth for a share `coverage` of inputs or, with `per_class`, of each class.
      `max_missed` takes the place of `coverage`: the share of an input's true labels or pixels that its set may miss.
    - `is_ood` is raised for a share `false_alarm` of familiar inputs. The `detector` learns from `train`, which needs
      no labels, or else from a part of `val`. Given some `outliers`, the detector that catches most is chosen.
    - With probability `assurance`, at most `max_error` of the `accepted` answers are wrong. In regression an answer is
      wrong if it is off by more than `tolerance`, and in segmentation if more than that share of its pixels are.
    - With the same probability, `min_recall={"defect": 0.98}` of that class is accepted as it or deferred, and a share
      `min_precision` of the answers accepted as a class are right. For a detector each may be one number: the share
      of the objects that have a listed box, and of the accepted boxes that are right.

    `groups` says which examples are not independent: a column's name, one id for each example, or "folder". A group
    counts once. By default exact copies form one, and with "rows" none do. Without labels, only the flag and the
    drift test are fitted.

    Examples that the model was fine-tuned or stopped early on, or that are in `train`, are left out of `val`.

    The promises hold for `samples` draws in this `precision`, which `predict` then uses. With `mean_draws`, an input
    that two draws settle gets no more, so that this many are the mean. `device` is where to compute, by default where
    the model is. `target` names a table's target columns, and `progress` shows bars.

        model = uq.calibrate(uq.convert(net, "source"), "val/", train="train/", max_error=0.03)
    """
    guarantees = Guarantees(
        coverage=coverage,
        false_alarm=false_alarm,
        max_error=max_error,
        assurance=assurance,
        tolerance=tuple(np.ravel(tolerance).tolist()) if np.ndim(tolerance) else tolerance,  # type: ignore[arg-type]
        per_class=per_class,
        max_missed=max_missed,
        min_recall={} if min_recall is None else min_recall,  # type: ignore[arg-type]
        min_precision={} if min_precision is None else min_precision,  # type: ignore[arg-type]
    )
    before = model.policy.guarantees if isinstance(model, UncertainModel) else None
    draws = DrawSettings(samples, mean_draws, precision)
    detection = Detection(detector, train, outliers)
    fit_decisions(
        model,
        val,
        guarantees,
        detection,
        draws,
        groups=groups,
        target=target,
        device=device,
        progress=progress,
    )
    if before is not None and before.accepts and not guarantees.accepts:
        limit = "its limits" if before.limits_classes else f"max_error={before.max_error:g}"
        warn(f"The model no longer accepts or defers. Pass {limit} to keep that rule.")
    return model


def fit_decisions(
    model: UncertainModel,
    val: Any,
    guarantees: Guarantees,
    detection: Detection,
    draws: DrawSettings,
    *,
    groups: Any = None,
    target: Columns = (),
    device: str | torch.device | None = None,
    progress: bool = False,
    measured: bool = False,
    tune: Callable[[UncertainModel, Data], None] | None = None,
) -> tuple[Data, list[Measures]]:
    """Do what `calibrate` does, and return the validation examples that were used.

    With `measured`, it also returns their metrics without and with the calibration, which take no further pass.
    `tune` gets the tuning split in place of the method.
    """
    detection.check(guarantees.false_alarm)
    with transaction(model, "calibrated", changes_weights=lambda: not model.deterministic):
        home, before = model.device, model.calibration
        request = model.request() if before and before.policy.acceptance else None
        model.update(calibration=None)
        if device is not None:
            model.to(resolve_device(device))
        data = learn_schema(model, val, "val", target, columns_named(groups))
        guarantees = _guarantees_for(model, data, guarantees, detection)
        if data.labelled:
            model.update(task=model.state.task.judging_by(guarantees.tolerance))
        detection = detection.opened(model, columns_named(groups))
        model.require_fitted()
        draws.check(model)
        if before is not None and request is not None and data.labelled:
            warn_if_all_deferred(model, data, before, request)
        # Examples that only chose the model may still set a temperature, which guarantees nothing.
        uses = (TRAINED_ON, CHOSEN_ON) if guarantees.examples_needed else (TRAINED_ON,)
        if groups is None and isinstance(model, OutputsModel) and has_equal_inputs_with_other_labels(data):
            # Different inputs can have the same outputs, as under a decision tree.
            groups = ROWS
        given = data = without_groups_of(detection.train, data, groups)
        data = independent_examples(data, groups, seen_by(model, uses, detector=detection.train), guarantees)
        data = data if guarantees.tolerance is None else with_every_target(data)
        tuning, rest = split(data, guarantees)
        if data.labelled:
            (tune or model.method.tune)(model, tuning)
        sites = (
            ((), None) if rest is None or guarantees.false_alarm is None else detection.sites(model, tuning)
        )
        request = certify_draws(model, tuning, draws)
        outputs = Replay(
            model, tuning, request, always_made(sites[0], request), sites[1], "Tuning" * progress
        )
        if data.labelled:
            held = fit_temperature_on(outputs)
            if model.task.has_likelihood and not model.deterministic:
                warn_if_all_the_same(held, draws.samples)
            if not model.deterministic:
                warn_if_worse(model, tuning, unseen=True, held=held)
            del held
        calibration = model.calibration
        assert calibration is not None
        task = calibration.task if data.labelled or before is None else before.task
        calibration = replace(
            calibration, task=task, groups=as_recorded(groups), had_train=detection.train is not None
        )
        model.update(calibration=calibration)
        tasks = [model.state.task, model.task] * (measured and data.labelled)
        batches = [measures_of(tasks, each) for each in outputs] if tasks else []
        if rest is not None:
            batches += _fit_policy(outputs, rest, guarantees, detection, tasks)
        if groups is None and guarantees.accepts:
            require_kept_row_by_row(model, given)
        if groups is None:
            warn_if_copies_are_flagged(model, given)
        if device is not None:
            model.to(home)
    return data, in_order(batches)


def _guarantees_for(model: UncertainModel, data: Data, asked: Guarantees, detection: Detection) -> Guarantees:
    """`asked`, as this model and this data can give it."""
    task = model.task
    asked = task.checked(asked).for_classes(model.class_names or range(task.reader.classes))
    if data.labelled:
        has_choices = not model.deterministic or model.views or detection.outliers is not None
        return replace(asked, tunes_little=task.tunes_little and not has_choices)
    if asked.accepts or asked.per_class or asked.max_missed or asked.false_alarm is None or model.views:
        require_labels(data, "Calibration")
    if asked.coverage is not None:
        outcome, remedy = "Only the flag and the drift test were fitted.", "Give labels for prediction sets."
        asked.fall_short("sets", outcome, "The validation data has no labels.", remedy)
    return asked


def _fit_policy(
    tuning: Replay, data: Data, guarantees: Guarantees, detection: Detection, tasks: Sequence[Task]
) -> list[tuple[Sequence[int], list[Measures]]]:
    """Give the model its policy, from one pass over the calibration split `data`. Returns its measures under `tasks`."""
    model, calibration, detector = tuning.model, tuning.model.calibration, None
    assert calibration is not None
    if guarantees.false_alarm is not None:
        detector, (sites, pixel_site) = fit_detector(detection, tuning, guarantees.false_alarm)
        calibration = replace(calibration, sites=sites, pixel_site=pixel_site)
    task, scoring = calibration.task, Policy(detector=detector)
    confidences = task.confidences[: None if guarantees.accepts else 1]

    def scores_of(output: Output) -> Scores:
        scores = output.scores(task, output.predicted(task), confidences, guarantees.tolerance)
        kept = scoring.scored(scores).kept()
        if not guarantees.accepts or (log_probs := scores.log_probs) is None:
            return kept
        # Under one threshold for all classes, the two likeliest tell whether a set holds a second.
        by_class = guarantees.per_class or guarantees.max_missed is not None
        return replace(kept, log_probs=(log_probs if by_class else log_probs.topk(2).values).cpu())

    def read(output: Output) -> tuple[Scores, tuple[Sequence[int], list[Measures]]]:
        output = output.kept() if tasks else output
        return scores_of(output), measures_of(tasks, output)

    title = "Setting the thresholds" * bool(tuning.title)
    scores, measures = zip(
        *each_batch(model, data, read, tuning.request, sites=calibration.sites, title=title), strict=True
    )
    checks_classes = task.has_one_class and data.labelled
    first = Scores.joined(map(scores_of, tuning)) if guarantees.accepts or checks_classes else Scores()
    second, names = Scores.joined(scores), model.class_names or range(task.reader.classes)
    if checks_classes:
        warn_of_absent_classes([first, second], names)
    policy = Policy.fit(first, second, guarantees, detector, names)
    model.update(calibration=replace(calibration, policy=policy))
    return list(measures)


def stored_settings(calibration: Calibration | None, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `calibrate` that repeat `calibration`, apart from those that are `given` anew."""
    if calibration is None:
        return {}
    draws, policy, asked = calibration.draws, calibration.policy, calibration.policy.guarantees
    precision = None if draws.precision == "float32" or draws.lost_by else draws.precision
    stored: dict[str, Any] = {
        "samples": draws.samples,
        "mean_draws": draws.mean_draws,
        "precision": precision,
        "groups": calibration.groups,
    }
    if asked.accepts:
        stored |= {"max_error": asked.max_error, "assurance": asked.assurance, "tolerance": asked.tolerance}
    if policy.decides:
        stored |= {
            "coverage": asked.coverage if asked.max_missed is None else None,
            "max_missed": asked.max_missed,
            # A binary task's `max_missed` implies it, and `coverage` replaces both.
            "per_class": (asked.per_class and not (calibration.task.outputs == 1 and asked.max_missed))
            or None,
            "false_alarm": asked.false_alarm,
            # It keeps examples, and an earlier release could choose it unasked, so it is named anew each time.
            "detector": None
            if policy.detector is None or policy.detector.name == "knn"
            else policy.detector.name,
        }
    replaced = {*given, *(_REPLACES[name] for name in given if name in _REPLACES)}
    # None is kept where it switches off a decision that would be made by default.
    off = {"coverage"} if asked.set_level is None and "per_class" not in given else set()
    off |= {"false_alarm"} if given.keys().isdisjoint(Detection._fields) else set()
    return {
        name: value
        for name, value in stored.items()
        if name not in replaced and (value is not None or name in off)
    }
