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
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.noise import NoiseLayer
from uqconvert.engine.sampler import NetworkSampler
from uqconvert.engine.weights import is_finite, unique_tensors
from uqconvert.errors import UQError
from uqconvert.hardware import repeatable, resolve_device, resolve_precision
from uqconvert.messages import note
from uqconvert.model.loop import hold_draws
from uqconvert.model.opening import Columns, learn_schema, open_for, require_labels
from uqconvert.model.outputs import refuse_outputs
from uqconvert.model.overlap import remember
from uqconvert.model.state import CHOSEN_ON
from uqconvert.model.uncertain import UncertainModel, transaction
from uqconvert.options import check_range
from uqconvert.tasks.likelihood import TrainingSummary
from uqconvert.training.guard import keeping_source, warn_if_worse
from uqconvert.training.loop import Recipe, Run, diverged
from uqconvert.training.resuming import RunCheckpoint
from uqconvert.training.statistics import freeze_statistics, should_freeze
from uqconvert.training.synthesis import synthesise

# An epoch on synthesised inputs is this many steps on batches of this size.
_SYNTHETIC_STEPS, _SYNTHETIC_BATCH = 9, 8
_EXAMPLES_FOR_TASK, _EXAMPLES_FOR_SCALE = 4096, 256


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
    """Fit the method in place, and return `model` in eval mode, on the device where it was.

    `train` is a folder, a CSV file, a Dataset, a DataLoader or a pair of tensors. Without labels the source is distilled
    on it, and with None on synthesised inputs. `target` names a table's target columns. `val` sets the amount of noise
    and, with `patience`, stops the run after that many epochs without a gain.

    - `epochs`, `lr`, `batch_size`, `optimizer`, `augment` and `distil` (the share of the loss that matches the source)
      take the method's defaults where they are None.
    - `seed` decides the order and the noise. `device` and `precision` say where and how to compute, `workers` is the
      number of threads that decode files, or of processes that read a Dataset, and `progress` shows a bar.
    - `checkpoint` is a file that holds the state after each epoch, and `resume` goes on from it.

    If the run fails, or passes `budget` seconds, the model is left as it was.

        uq.finetune(model, "train/", epochs=5, val="val/")
    """
    refuse_outputs(model, "Fine-tuning")
    deadline = math.inf if budget is None else time.monotonic() + budget
    with transaction(model, "fine-tuned"):
        recipe = _recipe(
            model,
            epochs=epochs,
            lr=lr,
            batch_size=batch_size,
            optimizer=optimizer,
            distil=distil,
            augment=augment,
        )
        home, place, keeps_weights = model.device, resolve_device(device), recipe.trains and not recipe.epochs
        if not keeps_weights and not model.task.has_likelihood:
            _require_own_loss(model, train, distil)
            recipe = replace(recipe, distil=0.0)
        if not keeps_weights:
            model.update(calibration=None)
        # An update is often smaller than a float16 weight's last digit.
        widens = model.dtype == torch.float16 and recipe.trains and not keeps_weights
        (model.float() if widens else model).eval().to(place)
        given = None if train is None else learn_schema(model, train, target=target)
        if given is not None and not keeps_weights and not model.task.has_likelihood:
            require_labels(given, f"Fine-tuning a {model.task.name} model")
        held = None if val is None else require_labels(learn_schema(model, val, "val", target), "Validation")
        if keeps_weights:
            _without_training(model, given, held)
        else:
            if patience is not None and held is None:
                raise UQError("patience stops early by the validation loss.", "Pass val= (--val) too.")
            data = given or _synthetic_data(model, recipe, seed, progress)
            if given is None:
                recipe = replace(recipe, batch_size=_SYNTHETIC_BATCH, adapts_statistics=False)
            if epochs is None and recipe.fewest_steps and (steps := data.batch_count(recipe.batch_size)):
                recipe = replace(recipe, epochs=max(recipe.epochs, math.ceil(recipe.fewest_steps / steps)))
            identity = _identity(model, data, recipe, seed, patience, precision) if checkpoint else ""
            has_new_head = model.fitted.untrained_head or model.task.fewest_epochs > 0
            run = Run(
                model=model,
                data=data,
                val=held,
                recipe=recipe,
                seed=seed,
                workers=workers,
                precision=resolve_precision(precision, place, model.dtype),
                patience=patience,
                teacher=_teacher(model, data, recipe),
                checkpoint=RunCheckpoint(
                    model, Path(checkpoint) if checkpoint else None, identity, (given, held), resume
                ),
                show_progress=progress,
                deadline=deadline,
                param_groups=model.param_groups,
                attach=model.attach,
                # A new head must learn at any cost, and synthesised inputs say little about harm.
                checks_rate=lr is None and given is not None and not has_new_head,
            )
            with keeping_source(model), repeatable(place):
                _fit(model, run, real_data=given is not None)
            _check_result(model, data, held)
            model.update(fit=replace(model.fitted, data_free=train is None, untrained_head=False))
        if given is not None:
            remember(model, given)
        if held is not None and patience is not None and not keeps_weights:
            remember(model, held, CHOSEN_ON)
        return (model.half() if widens else model).eval().to(home)


def _require_own_loss(model: UncertainModel, train: Any, distil: float | None) -> None:
    """Without a likelihood the source cannot be distilled, so only labels can teach."""
    name = model.task.name
    if not model.task.can_train:
        raise UQError(
            f"The {name} task has no likelihood and no training_loss, so it cannot be fine-tuned.",
            "Use source, or a method that needs no training, such as mc-dropout.",
        )
    if train is None:
        raise UQError(
            f"A {name} model can be fine-tuned only on labelled data.",
            "Pass it as --data, or to uq.finetune. --finetune 0 leaves the weights as they are.",
        )
    if distil:
        raise UQError(f"A {name} model learns from its labels alone.", "Leave out distil.")


def _fit(model: UncertainModel, run: Run, real_data: bool) -> None:
    with model.noise_off():
        model.task = model.task.before_training(_summary(model, run.data, run.val))
    freeze_statistics(model, distributed.agreed(should_freeze(run, model.method.needs_new_statistics())))
    model.method.fit(model, run)
    freeze_statistics(model.eval(), False)
    if not all(map(is_finite, model.parameters())):
        raise diverged("The weights became NaN or infinite")
    _after_training(model, run.data if real_data else None, run.val)


def _without_training(model: UncertainModel, train: Data | None, val: Data | None) -> None:
    """The weights stay, and so does a calibration. Without one, the task still learns from the data."""
    if (
        model.calibration is None
        and model.sampler.is_fitted()
        and (not model.method.lacks_spread_until_trained() or model.has_spread())
    ):
        _after_training(model, train, val)
        _check_result(model, train, val)


def _after_training(model: UncertainModel, train: Data | None, val: Data | None) -> None:
    if val is not None:
        model.method.tune(model, val)
    elif train is not None:
        model.method.limit_noise(model, train)
    model.task = model.task.after_training(_summary(model, train, val))


def _check_result(model: UncertainModel, train: Data | None, val: Data | None) -> None:
    if (data := val or train) is not None:
        warn_if_worse(model, data, unseen=val is not None)


def _summary(model: UncertainModel, train: Data | None, val: Data | None) -> TrainingSummary:
    train = train if train is not None and train.labelled else None
    data = val or train
    draws = None if data is None else partial(hold_draws, model, data, _EXAMPLES_FOR_TASK)
    noise_layers: list[Any] = [layer for layer in model.modules() if isinstance(layer, NoiseLayer)]
    rates = [layer.p for layer in noise_layers if hasattr(layer, "p")]
    for_new_head = None
    if train is not None and model.fitted.untrained_head:
        for_new_head = partial(hold_draws, model, train, _EXAMPLES_FOR_SCALE)
    examples = None if train is None else train.size
    return TrainingSummary(draws, val is not None, examples, fmean(rates or [0.0]), for_new_head)


def _recipe(model: UncertainModel, **settings: Any) -> Recipe:
    default = model.method.recipe_for(model)
    recipe = replace(default, epochs=max(default.epochs, model.task.fewest_epochs, int(default.trains)))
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
    return replace(recipe, distil=0.0) if model.fitted.untrained_head else recipe


def _synthetic_data(model: UncertainModel, recipe: Recipe, seed: int, show_progress: bool) -> Data:
    if not recipe.data_free or model.origin.probe.whole:
        raise UQError(f"{model.method.name} needs training data.", "Pass it as --data, or to uq.finetune.")
    _require_trained_head(model)
    net = model.source_net() or model.sampler.source_net() or model.sampler
    inputs = synthesise(net, model.probe_inputs(), seed, show_progress)
    note(
        "No data was given, so the source is distilled on synthesised inputs. The result is data-free and uncalibrated."
    )
    rows = torch.arange(max(_SYNTHETIC_STEPS * _SYNTHETIC_BATCH, inputs.batch_size)) % inputs.batch_size
    x = inputs.tensors()[0].cpu()
    return open_for(model, model.preprocessing.in_original_units(x) if model.preprocessing else x).take(rows)


def _require_trained_head(model: UncertainModel) -> None:
    if model.fitted.untrained_head:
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


def _identity(model: UncertainModel, data: Data, *settings: Any) -> str:
    first_inputs, _ = next(iter(data.batches(2)))
    sums = [
        tensor.detach().cpu().double().sum().item()
        for tensor in (*unique_tensors(model).values(), *Inputs.of(first_inputs).tensors())
    ]
    rounded = [f"{value:.4g}" for value in sums]
    return hashlib.sha256(repr((model.method, model.task, data.size, settings, rounded)).encode()).hexdigest()
