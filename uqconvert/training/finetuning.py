"""`finetune`: open the data, settle the recipe, and let the method fit."""

import copy
import hashlib
import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import torch
from torch import Tensor

from uqconvert import distributed
from uqconvert.data.base import Augment, Data
from uqconvert.errors import UQError
from uqconvert.evaluation.calibration import hold_draws
from uqconvert.evaluation.opening import Columns, open_for, open_training_data, require_labels
from uqconvert.evaluation.overlap import remember_training_data
from uqconvert.graph.inputs import Inputs
from uqconvert.hardware import resolve_device, resolve_precision
from uqconvert.inference.model import UncertainModel
from uqconvert.inference.noise import NoiseLayer
from uqconvert.inference.sampler import NetworkSampler
from uqconvert.inference.state import copy_of_state, is_finite, restore_state
from uqconvert.inference.thresholds import Thresholds
from uqconvert.messages import note
from uqconvert.options import check_range
from uqconvert.tasks.base import Evidence, Task
from uqconvert.training.loop import Recipe, Run, diverged
from uqconvert.training.resuming import Journal
from uqconvert.training.statistics import freeze_statistics, should_freeze
from uqconvert.training.synthesis import synthesise

# An epoch on synthesised inputs is this many steps on batches of this size.
_SYNTHETIC_STEPS, _SYNTHETIC_BATCH = 9, 8
_EXAMPLES_FOR_TASK = 4096


def finetune(
    model: UncertainModel,
    train: Any = None,
    epochs: int | None = None,
    val: Any = None,
    *,
    target: Columns = (),
    lr: float | None = None,
    batch_size: int | None = None,
    optimizer: Literal["sgd", "adam"] | None = None,
    distil: float | None = None,
    augment: Augment | None = None,
    patience: int | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
    precision: str | None = "auto",
    workers: int = 0,
    checkpoint: str | PathLike[str] | None = None,
    resume: bool = False,
    progress: bool = True,
    budget: float | None = None,
) -> UncertainModel:
    """Fit the method in place, and return the model in eval mode, on the device where it was.

    `train` is a folder, a CSV file, a Dataset, a DataLoader or a pair of tensors. Without labels the source
    is distilled on it, and with None on synthesised inputs. `val` sets the amount of noise and, with
    `patience`, stops early. `target` names a table's target columns.
    A setting left at None takes the method's default. `checkpoint` is a file that
    holds the state after each epoch, for `resume`. If the run fails, or passes `budget` seconds,
    the model is left as it was.
    """
    recipe = _recipe(
        model,
        epochs=epochs,
        lr=lr,
        batch_size=batch_size,
        optimizer=optimizer,
        distil=distil,
        augment=augment,
    )
    deadline = math.inf if budget is None else time.monotonic() + budget
    home, place = model.device, resolve_device(device)
    before, task = copy_of_state(model), copy.deepcopy(model.task)
    preprocessing, class_names = model.preprocessing, model.class_names
    try:
        model.eval().to(place)
        model.task = task.uncalibrated()
        data = None if train is None else open_training_data(model, train, target=target)
        held = (
            None
            if val is None
            else require_labels(open_training_data(model, val, "val", target), "Validation")
        )
        if recipe.trains and not recipe.epochs:
            if data is not None:
                remember_training_data(model, data)
            return _without_training(model, task, data, held)
        if patience is not None and held is None:
            raise UQError("patience stops early by the validation loss.", "Pass val= (--val) too.")
        if data is None:
            data, recipe = (
                _synthetic_data(model, recipe, seed, progress),
                replace(recipe, batch_size=_SYNTHETIC_BATCH, adapts_statistics=False),
            )
        identity = _identity(model, before, data, recipe, seed, patience, precision) if checkpoint else ""
        journal = Journal(model, Path(checkpoint) if checkpoint else None, identity, resume)
        teacher = _teacher(model, data, recipe)
        dtype = resolve_precision(precision, place, model.dtype)
        _fit(
            Run(
                model,
                data,
                held,
                recipe,
                seed,
                workers,
                dtype,
                patience,
                teacher,
                journal,
                progress,
                deadline,
            )
        )
    except BaseException:
        restore_state(model, before, resize=True)
        model.task, model.preprocessing, model.class_names = task, preprocessing, class_names
        raise
    finally:
        freeze_statistics(model, False)
        model.eval().to(home)
    model.thresholds = Thresholds()
    if train is not None:
        remember_training_data(model, data)
    model.record |= {"data_free": train is None, "calibrated": False, "untrained_head": False}
    return model


def _fit(run: Run) -> None:
    model = run.model
    with model.noise_off():
        model.task.before_training(_evidence(model, run.data, run.val))
    freeze_statistics(model, distributed.agreed(should_freeze(run)))
    model.method.fit(model, run)
    model.eval()
    if not all(map(is_finite, model.parameters())):
        raise diverged("The weights became NaN or infinite")
    if run.val is not None:
        model.method.tune(model, run.val)
    model.task.after_training(_evidence(model, run.data, run.val))


def _without_training(
    model: UncertainModel, before: Task, train: Data | None, val: Data | None
) -> UncertainModel:
    """The weights stay, and so does a calibration. Without one, the task still learns from the data."""
    if model.record.get("calibrated"):
        model.task = before
    elif model.sampler.is_fitted() and not model.method.lacks_spread_until_trained():
        if val is not None:
            model.method.tune(model, val)
        model.task.after_training(_evidence(model, train, val))
    return model


def _evidence(model: UncertainModel, train: Data | None, val: Data | None) -> Evidence:
    train = train if train is not None and train.labelled else None
    data = val or train
    draws = None if data is None else partial(hold_draws, model, data, _EXAMPLES_FOR_TASK)
    noise_layers: list[Any] = [layer for layer in model.modules() if isinstance(layer, NoiseLayer)]
    rates = [layer.p for layer in noise_layers if hasattr(layer, "p")]
    return Evidence(draws, val is not None, None if train is None else train.size, fmean(rates or [0.0]))


def _recipe(model: UncertainModel, **settings: Any) -> Recipe:
    if not isinstance(model, UncertainModel):
        raise UQError(
            f"A {type(model).__name__} cannot be fine-tuned.", "Pass the model that uq.convert returns."
        )
    default = model.method.recipe_for(model)
    recipe = replace(default, epochs=max(default.epochs, model.task.fewest_epochs(), 1))
    if settings["optimizer"] not in (None, "sgd", "adam"):
        raise UQError(f"There is no optimizer '{settings['optimizer']}'.", "Use sgd or adam.")
    if settings["augment"] not in (None, True, False, "strong"):
        raise UQError(f"augment={settings['augment']!r} is not valid.", "Use True, False or 'strong'.")
    if settings["optimizer"] not in (None, default.optimizer):
        recipe = replace(recipe, lr=default.lr * (0.1 if settings["optimizer"] == "adam" else 10))
    recipe = replace(recipe, **{name: value for name, value in settings.items() if value is not None})
    check_range("epochs", recipe.epochs, at_least=0)
    check_range("lr", recipe.lr, above=0)
    check_range("batch_size", recipe.batch_size, at_least=1)
    check_range("distil", recipe.distil, at_least=0, at_most=1)
    return replace(recipe, distil=0.0) if model.record.get("untrained_head") else recipe


def _synthetic_data(model: UncertainModel, recipe: Recipe, seed: int, show_progress: bool) -> Data:
    if not recipe.data_free:
        raise UQError(f"{model.method.name} needs training data.", "Pass it as --data, or to uq.finetune.")
    _require_trained_head(model)
    net = model.source_net() or model.sampler.source_net() or model.sampler
    inputs = synthesise(net, model.probe_inputs(), seed, show_progress)
    note(
        "No data was given, so the source is distilled on synthesised inputs. The result is data-free and uncalibrated."
    )
    rows = torch.arange(max(_SYNTHETIC_STEPS * _SYNTHETIC_BATCH, inputs.batch_size)) % inputs.batch_size
    return open_for(model, model.in_original_units(inputs.tensors()[0]).cpu()).take(rows)


def _require_trained_head(model: UncertainModel) -> None:
    if model.record.get("untrained_head"):
        raise UQError(
            "A new head can only learn from labels.", "Pass labelled data as --data, or to uq.finetune."
        )


def _teacher(model: UncertainModel, data: Data, recipe: Recipe) -> Callable[[Inputs], Tensor] | None:
    """The source or, where the model no longer holds it, the model as it is now with noise off."""
    if not recipe.trains or (data.labelled and not recipe.distil):
        return None
    _require_trained_head(model)
    net = model.source_net()
    teacher = copy.deepcopy(model.sampler) if net is None else NetworkSampler(net).eval()
    return torch.no_grad()(lambda inputs: teacher.centre(inputs, plain=False))


def _identity(model: UncertainModel, state: dict[str, Tensor], data: Data, *settings: Any) -> str:
    first_inputs, _ = next(iter(data.batches(2)))
    sums = [
        tensor.cpu().double().sum().item() for tensor in (*state.values(), *Inputs.of(first_inputs).tensors())
    ]
    rounded = [f"{value:.4g}" for value in sums]
    return hashlib.sha256(repr((model.method, model.task, data.size, settings, rounded)).encode()).hexdigest()
