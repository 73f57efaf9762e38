"""`calibrate`: fit the amount of noise, the temperature and the thresholds on validation data."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from uqconvert.data.datasets import LoaderData
from uqconvert.data.sources import Data
from uqconvert.evaluation.opening import Columns, open_training_data, require_labels
from uqconvert.evaluation.overlap import warn_if_trained_on
from uqconvert.evaluation.scoring import draws_on
from uqconvert.inference.model import UncertainModel
from uqconvert.inference.sampler import Request
from uqconvert.inference.thresholds import Thresholds, examples_needed
from uqconvert.messages import note, warn
from uqconvert.options import check_range
from uqconvert.tasks import Task
from uqconvert.tasks.base import Held
from uqconvert.tasks.prediction import joined

# Calibration keeps draws in memory, for a random part of the data if all of it would pass this many numbers.
_HELD_ELEMENTS = 2**26
# Differences in NLL under this, in nats, are within the noise of a validation set.
_NLL_MARGIN = 0.01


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
    """
    if samples is not None:
        check_range("samples", samples, at_least=1)
    needed = examples_needed(coverage, false_alarm)
    data = require_labels(open_training_data(model, val, "val", target), "Calibration")
    model.require_fitted()
    warn_if_trained_on(model, data)
    tuning, untouched = _halves(data, needed)
    model.method.tune(model, tuning)
    fit_task(model, tuning, samples)
    if untouched is not None:
        batches = (
            (model.task.combine(draws), y) for draws, y in draws_on(model, untouched, Request(samples))
        )
        fitted = Thresholds.fit(model.task, batches, coverage, false_alarm)
        model.thresholds = replace(fitted, samples=samples, device=model.device.type)
    return model


def _halves(data: Data, needed: int) -> tuple[Data, Data | None]:
    if needed and data.size is not None and data.size < 2 * needed:
        warn(
            f"No prediction sets or out-of-distribution flag were fitted: they take {2 * needed} examples, not {data.size}."
        )
        return data, None
    return data.hold_out(0.5, seed=0) if needed else (data, None)


def fit_task(model: UncertainModel, val: Data, samples: int | None = None) -> None:
    model.task.calibrate(hold_draws(model, val, samples=samples))
    model.record["calibrated"], model.thresholds = True, Thresholds()


def hold_draws(
    model: UncertainModel, val: Data, examples: float = math.inf, samples: int | None = None
) -> list[Held]:
    held, elements = [], 0
    if isinstance(val, LoaderData) and val.size > min(
        examples, _HELD_ELEMENTS / model.task.outputs / model.sampler.count(samples)
    ):
        # Only a part will be read, and a DataLoader's own order may be one class after another.
        val = val.take(torch.randperm(val.size, generator=torch.Generator().manual_seed(0)))
    for draws, targets in draws_on(model, val, Request(samples), shuffle=True):
        assert targets is not None
        chunks, kept = model.task.thin(draws, targets)
        held.append((list(joined(chunks)), kept))
        elements += sum(chunk.outputs.numel() for chunk in held[-1][0])
        examples -= len(targets)
        if elements > _HELD_ELEMENTS or examples <= 0:
            break
    return held


def held_nll(task: Task, held: Sequence[Held]) -> float:
    return (
        torch.cat([task.measure(task.combine(draws), targets)["nll"] for draws, targets in held])
        .mean()
        .item()
    )


def choose_noise(
    model: UncertainModel, val: Data, name: str, values: Sequence[float], apply: Callable[[float], None]
) -> float:
    """Apply the most noise whose calibrated NLL is as good as the best. `values` rise.

    A temperature can stand in for noise, so the lowest NLL alone would choose almost none, and with it no
    sign of what the model does not know.
    """
    losses: dict[float, float] = {}
    for value in values:
        apply(value)
        task, held = copy.deepcopy(model.task), hold_draws(model, val)
        task.calibrate(held, quiet=True)
        losses[value] = held_nll(task, held)
        if not losses[value] <= min(losses.values()) + _NLL_MARGIN:
            break
    best = min(losses.values())
    chosen = max((value for value, loss in losses.items() if loss <= best + _NLL_MARGIN), default=values[0])
    apply(chosen)
    model.record[name] = chosen
    note(f"Chose {name} = {chosen:g} by validation NLL ({losses[chosen]:.4f}).")
    return chosen
