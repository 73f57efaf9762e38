"""Quantise a model's copy within a calibration, so that every guarantee is fitted on what the int8 graph gives."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from uqconvert.calibration.calibrating import fit_decisions, stored_settings
from uqconvert.calibration.detection import Detection
from uqconvert.calibration.temperature import DrawSettings
from uqconvert.data.base import Data
from uqconvert.data.tensors import only_input
from uqconvert.decisions.guarantees import Guarantees, Unkept
from uqconvert.decisions.policy import Policy
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.graph.rewriting import first_weight
from uqconvert.errors import UQError
from uqconvert.files.export.axes import OpenAxes, open_where_they_differ
from uqconvert.files.export.int8.comparing import IN_FLOAT32, Quantised, require_not_worse
from uqconvert.messages import note, warn
from uqconvert.model.groups import columns_named
from uqconvert.model.loop import each_batch, in_order, inferring, measures_of, some_of
from uqconvert.model.mismatch import on_device
from uqconvert.model.opening import Columns, learn_schema, require_labels
from uqconvert.model.state import Calibration
from uqconvert.model.uncertain import UncertainModel
from uqconvert.model.windowing import in_windows
from uqconvert.training.guard import unguarded

# Each draw has ranges of its own, which are measured in float32.
_RANGE_EXAMPLES, _RANGE_EXAMPLES_FOR_DRAWS, _RANGE_BATCH = 32, 16, 4
# Ranges and means of fewer would be unreliable, and would show too much of each.
_FEWEST_EXAMPLES = 8


class Validation(NamedTuple):
    """These arguments of `calibrate`."""

    val: Any
    train: Any
    groups: Any
    target: Columns
    progress: bool


def uncalibrated(model: UncertainModel) -> UncertainModel:
    other = copy.copy(model)
    other.update(calibration=None)
    return other


def quantise(model: UncertainModel, axes: OpenAxes, samples: int | None, given: Validation) -> Quantised:
    """Make the portable copy `model` run int8 graphs, and calibrate it again. It raises if that is clearly worse."""
    from uqconvert.files.export.int8.network import give_int8_runners

    _require_train_again(model.calibration, given.train)
    guarantees, detection, draws, groups = _as_calibrated(model, samples, given)
    plain = uncalibrated(model)
    if not (runners := give_int8_runners(model, partial(plain.predict, axes.example, draws.samples))):
        raise UQError(
            f"A {model.title} model cannot be quantised, since its layers carry more than one value each.",
            IN_FLOAT32,
        )
    if guarantees.false_alarm is not None:
        with inferring(plain, request := replace(plain.request(), noise=False)):
            plain.output(plain.inputs(axes.example), request, *detection.sites(plain)).kept()
    shapes = [_inputs_met(model, runners, [model.inputs(each)]) for each in (axes.example, *axes.others)]
    model.takes_windows = True
    val = require_labels(
        learn_schema(model, given.val, "val", given.target, columns_named(groups)), "An int8 export"
    )
    original, batches = copy.deepcopy(model), list[Inputs]()

    def set_ranges(_: UncertainModel, tuning: Data) -> None:
        """On the tuning split, so that no example that shapes the graph also sets a bound."""
        has_draws = model.sampler.count(draws.samples) > 1
        batches.extend(
            _some_batches(model, tuning, axes, _RANGE_EXAMPLES_FOR_DRAWS if has_draws else _RANGE_EXAMPLES)
        )
        note(f"Quantising, with ranges from {sum(each.batch_size for each in batches)} validation examples.")
        met = _inputs_met(model, runners, [*map(model.inputs, batches)])
        for number, runner in enumerate(runners):
            example, *others = (each[number][0] for each in shapes)
            runner.quantise(open_where_they_differ(example, others), met[number])
        if not any(each.has_integers for each in runners):
            raise UQError(
                "This network has no layer to quantise, since its head and a table's first layer stay in float32.",
                IN_FLOAT32,
            )

    try:
        with unguarded():
            data, (_, calibrated) = fit_decisions(
                model,
                val,
                guarantees,
                detection,
                draws,
                groups=groups,
                progress=given.progress,
                measured=True,
                tune=set_ranges,
            )
        _require_features_read(original.policy, model.policy)
    except Unkept as error:
        raise UQError(
            f"Nothing was written, since the int8 graph cannot keep the model's promises on this data. {error.cause}",
            error.remedy,
        ) from error
    model.takes_windows = False
    task = original.task if original.calibration else model.task
    request, title = original.request(draws.samples, precision="float32"), "Scoring float32" * given.progress
    (before,) = in_order(each_batch(original, data, partial(measures_of, [task]), request, title=title))
    require_not_worse(before, calibrated, model.task.has_classes)
    return Quantised(model, original, axes, batches, (before, calibrated))


def _as_calibrated(
    model: UncertainModel, samples: int | None, given: Validation
) -> tuple[Guarantees, Detection, DrawSettings, Any]:
    """What `model` was calibrated for, and its groups."""
    settings: dict[str, Any] = {"coverage": None, "false_alarm": None}
    settings |= stored_settings(model.calibration, {})
    settings.pop("precision", None)
    stored, groups = settings.pop("samples", None), settings.pop("groups", None)
    draws = DrawSettings(stored if samples is None else samples, settings.pop("mean_draws", None))
    detection = Detection(settings.pop("detector", "auto"), given.train)
    detection.check(settings["false_alarm"])
    if model.policy.detector is not None and model.policy.detector.name != detection.detector:
        warn(f"The int8 graph has the detector '{detection.detector}', since 'knn' would hold examples.")
    names = model.class_names
    for kind in ("min_recall", "min_precision"):
        # By name, since a class may be called "0" without being the first.
        settings[kind] = {
            names[at] if names else at: share for at, share in getattr(model.policy.guarantees, kind).items()
        }
    guarantees = Guarantees(**settings, required=model.policy.working_parts())
    return guarantees, detection, draws, groups if given.groups is None else given.groups


def _require_train_again(calibration: Calibration | None, train: Any) -> None:
    if train is not None or calibration is None or calibration.policy.detector is None:
        return
    needs = "The int8 graph's detector must learn again, from the same data."
    if calibration.had_train:
        raise UQError(f"This model was calibrated with train. {needs}", "Pass train (--train) again.")
    if calibration.had_train is None:
        raise UQError(
            f"This model's file does not say whether it was calibrated with train. {needs}",
            "Pass train (--train) or, if it had none, calibrate it again first.",
        )


def _require_features_read(before: Policy, after: Policy) -> None:
    """With too few examples to pool, `auto` falls back on the prediction alone."""
    states = (each.detector.state if each.detector else {} for each in (before, after))
    had, has = (any(key.endswith(("centres", "bank")) for key in state) for state in states)
    if had and not has:
        raise Unkept(
            "Its detector would have too few examples to learn from, and would read only the prediction.",
            "Give more val (--val), or train (--train), which needs no labels.",
        )


def _inputs_met(
    model: UncertainModel, runners: Sequence[Any], batches: Sequence[Inputs]
) -> list[list[Inputs]]:
    """What each network gets for `batches`. A partner or a member may have preprocessing of its own."""
    for runner in runners:
        runner.inputs.clear()
    with inferring(model, model.request(precision="float32")):
        for inputs in batches:
            model.sampler.centre(inputs, plain=False)
    return [list(runner.inputs) for runner in runners]


def _some_batches(model: UncertainModel, data: Data, axes: OpenAxes, count: int) -> list[Inputs]:
    """As the file takes them: before a table's scaling, and with keywords in the example's order."""
    batches: list[Inputs] = []
    for x, _ in some_of(data, count).batches(_RANGE_BATCH):
        inputs = on_device(
            only_input(x, model.argument) if isinstance(x, Mapping) else x, first_weight(model)
        )
        if windows := model.windows(inputs):
            inputs = in_windows(windows, inputs).rows(slice(_RANGE_BATCH))
        if inputs.kwargs.keys() != axes.example.kwargs.keys() or not axes.takes(
            inputs := replace(inputs, kwargs={key: inputs.kwargs[key] for key in axes.example.kwargs})
        ):
            raise UQError(
                f"The export would take inputs of {axes.describe()}, and the validation data has others.",
                "Pass a batch like it as example_input or, for images, dynamic_size (--dynamic-size).",
            )
        batches.append(inputs)
        if sum(each.batch_size for each in batches) >= count:
            return batches
    if (found := sum(each.batch_size for each in batches)) < _FEWEST_EXAMPLES:
        raise UQError(
            f"Only {found} validation examples are left to set the ranges of the int8 graph, which takes {_FEWEST_EXAMPLES}.",
            "Give more.",
        )
    return batches
