"""Open data the way that a converted model reads it."""

from os import PathLike
from pathlib import Path
from typing import Any

from uqconvert.data.images import find_images
from uqconvert.data.sources import Data, DataSpec, open_data
from uqconvert.errors import UQError
from uqconvert.inference.model import UncertainModel


def open_for(model: UncertainModel, data: Any, split: str = "train") -> Data:
    task = model.task
    spec = DataSpec(
        task.name,
        task.outputs,
        model.preprocessing,
        model.class_names,
        getattr(model.preprocessing, "targets", ()),
        getattr(task, "ignore_index", DataSpec.ignore_index),
    )
    return open_data(data, spec, split)


def open_training_data(model: UncertainModel, data: Any, split: str = "train") -> Data:
    """The first labelled data that a model learns from fixes its class names, for every later split."""
    opened = open_for(model, data, split)
    model.class_names = model.class_names or opened.class_names
    return opened


def open_unlabelled(model: UncertainModel, data: Any) -> Data:
    """For unfamiliar inputs, whose folders name no class of the model's."""
    if isinstance(data, str | PathLike) and Path(data).is_dir():
        images = Path(data) / "images"
        data = find_images([images if images.is_dir() else data])
    return open_for(model, data, "test")


def require_labels(data: Data, purpose: str) -> Data:
    if not data.labelled:
        raise UQError(
            f"{purpose} needs labels, and this data has none.",
            "Use a folder with one subfolder for each class, or pairs of input and target.",
        )
    return data
