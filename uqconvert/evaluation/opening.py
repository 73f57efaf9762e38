"""Open data the way that a converted model reads it."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from uqconvert.data.images import find_images
from uqconvert.data.names import plain
from uqconvert.data.preprocessing import TablePreprocessing
from uqconvert.data.sources import Data, DataSpec, open_data
from uqconvert.errors import UQError
from uqconvert.inference.predictor import Predictor
from uqconvert.inference.sampler import Sampler

Columns = str | Sequence[str]


def open_for(model: Predictor[Sampler], data: Any, split: str = "train", target: Columns = ()) -> Data:
    return open_data(
        data,
        DataSpec(model.task.reader, model.preprocessing, model.class_names, target_columns(model, target)),
        split,
    )


def target_columns(model: Predictor[Sampler], target: Columns) -> tuple[str, ...]:
    names = (target,) if isinstance(target, str) else tuple(target)
    for name in names:
        if plain(name) in map(plain, getattr(model.preprocessing, "columns", ())):
            raise UQError(f"The column {name!r} is one of the model's inputs.", "Name another as the target.")
    return names or getattr(model.preprocessing, "targets", ()) or model.schema.target


def open_unlabelled(model: Predictor[Sampler], data: Any) -> Data:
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
