"""Open data the way that a converted model reads it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from uqconvert.data.images import find_images
from uqconvert.data.names import plain
from uqconvert.data.preprocessing import TablePreprocessing
from uqconvert.data.sources import Data, DataSpec, open_data
from uqconvert.errors import UQError
from uqconvert.graph.inputs import Inputs
from uqconvert.inference.model import UncertainModel

Columns = str | Sequence[str]


def open_for(model: UncertainModel, data: Any, split: str = "train", target: Columns = ()) -> Data:
    task = model.task
    spec = DataSpec(
        task.name,
        task.outputs,
        model.preprocessing,
        model.class_names,
        _target_columns(model, target),
        getattr(task, "ignore_index", DataSpec.ignore_index),
    )
    return open_data(data, spec, split)


def _target_columns(model: UncertainModel, target: Columns) -> tuple[str, ...]:
    names = (target,) if isinstance(target, str) else tuple(target)
    for name in names:
        if plain(name) in map(plain, getattr(model.preprocessing, "columns", ())):
            raise UQError(f"The column {name!r} is one of the model's inputs.", "Name another as the target.")
    return names or getattr(model.preprocessing, "targets", ()) or tuple(model.record.get("target", ()))


def open_training_data(model: UncertainModel, data: Any, split: str = "train", target: Columns = ()) -> Data:
    """The first data that a model learns from fixes its class names, columns and scaling for good."""
    opened = open_for(model, data, split, target)
    if target:
        model.record["target"] = list(_target_columns(model, target))
    model.class_names = model.class_names or opened.class_names
    known = model.preprocessing or opened.preprocessing
    if isinstance(known, TablePreprocessing) and not known.targets:
        known = replace(known, targets=_target_columns(model, target))
    model.preprocessing = model.task.settle_scaling(known, opened, partial(_point_estimate, model))
    return opened


@torch.no_grad()
def _point_estimate(model: UncertainModel, x: Tensor) -> Tensor:
    with model.evaluating():
        outputs = model.sampler.centre(Inputs.of(x).to(model.device, model.dtype))
    return model.task.point_estimate(outputs).cpu()


def open_unlabelled(model: UncertainModel, data: Any) -> Data:
    """For unfamiliar inputs, whose folders name no class of the model's, and whose tables need no target."""
    if isinstance(table := model.preprocessing, TablePreprocessing) and (
        isinstance(data, str | PathLike) or hasattr(data, "columns")
    ):
        data = table(data)
    if isinstance(data, str | PathLike) and Path(data).is_dir():
        images = Path(data) / "images"
        data = find_images([images if images.is_dir() else Path(data)])
    return open_for(model, data, "test")


def require_labels(data: Data, purpose: str) -> Data:
    if not data.labelled:
        raise UQError(
            f"{purpose} needs labels, and this data has none.",
            "Use a folder with one subfolder for each class, or pairs of input and target.",
        )
    return data
