"""Open data the way that a converted model reads it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from uqconvert.data.graphs import open_graphs
from uqconvert.data.image_data import ImageData
from uqconvert.data.images import find_images, is_array_name
from uqconvert.data.names import plain
from uqconvert.data.preprocessing import TablePreprocessing, TextPreprocessing
from uqconvert.data.preprocessing.text import IDS
from uqconvert.data.sources import Data, DataSpec, open_data
from uqconvert.data.text_data import TextData, holds_text
from uqconvert.errors import UQError
from uqconvert.evaluation.class_order import text_order_if_it_fits
from uqconvert.graph.inputs import Inputs
from uqconvert.inference.mismatch import explaining, is_like, require_fitting
from uqconvert.inference.predictor import Predictor
from uqconvert.inference.sampler import Sampler

Columns = str | Sequence[str]
_NAMES = {"train": "the training data", "val": "the validation data", "test": "the test data"}


def open_for(
    model: Predictor[Sampler], data: Any, split: str = "train", target: Columns = (), name: str = ""
) -> Data:
    """`name` is the data's in messages."""
    if IDS in model.origin.probe.kwargs and not isinstance(data, Data) and holds_text(data):
        model.require_preprocessing()
    columns, name = target_columns(model, target), name or _NAMES.get(split, "the data")
    probe = model.origin.probe
    shape = () if (only := probe.only_tensor) is None or "values" in only else tuple(only["shape"][1:])
    spec = DataSpec(
        model.task.reader, model.preprocessing, model.class_names, columns, name, model.argument, shape
    )
    if probe.whole and not isinstance(data, Data):
        return open_graphs(data, len(probe.args) + len(probe.kwargs), partial(_rows_for, model), spec)
    opened = open_data(data, spec, split)
    if opened is not data and not isinstance(opened, ImageData | TextData):
        _try_first_batch(model, opened)
    if isinstance(data, str | PathLike) and Path(data).expanduser().is_dir() and opened.labelled:
        names = text_order_if_it_fits(model, opened)
        return opened if names is None else open_data(data, replace(spec, class_names=names), split)
    return opened


@torch.no_grad()
def _rows_for(model: Predictor[Sampler], graph: Inputs) -> int:
    with model.evaluating(), explaining(model, inputs := model.inputs(graph)):
        return len(model.sampler.centre(inputs))


def _try_first_batch(model: Predictor[Sampler], data: Data) -> None:
    """Data of another type or width is refused before any work is done on it."""
    inputs = model.inputs(next(iter(data.batches(2)))[0])
    if not is_like(inputs, known := model.probe_inputs()):
        if isinstance(data.preprocessing, TablePreprocessing) and known.tensors()[0].ndim == 2:
            raise data.preprocessing.wrong_count(known.tensors()[0].shape[1])
        require_fitting(model, inputs)


def target_columns(model: Predictor[Sampler], target: Columns) -> tuple[str, ...]:
    names = (target,) if isinstance(target, str) else tuple(target)
    for name in names:
        if plain(name) in map(plain, getattr(model.preprocessing, "columns", ())):
            raise UQError(f"The column {name!r} is one of the model's inputs.", "Name another as the target.")
    return names or getattr(model.preprocessing, "targets", ()) or model.schema.target


def open_unlabelled(model: Predictor[Sampler], data: Any, name: str = "") -> Data:
    """For unfamiliar inputs, whose folders name no class of the model's, and whose tables need no target."""
    if isinstance(text := model.preprocessing, TextPreprocessing) and holds_text(data):
        return TextData(text.examples_in(data), DataSpec(model.task.reader, text, model.class_names))
    if isinstance(table := model.preprocessing, TablePreprocessing) and (
        (isinstance(data, str | PathLike) and not is_array_name(str(data))) or hasattr(data, "columns")
    ):
        data = table(data)
    if isinstance(data, str | PathLike) and Path(data).is_dir():
        images = Path(data) / "images"
        data = find_images([images if images.is_dir() else Path(data)])
    return open_for(
        model, data, "test", name=f"the unfamiliar data {name!r}" if name else "the unfamiliar data"
    )


def require_labels(data: Data, purpose: str) -> Data:
    if not data.labelled:
        raise UQError(
            f"{purpose} needs labels, and this data has none.",
            "Add a label column, or name it with --target. Tags come from a CoNLL file."
            if isinstance(data, TextData)
            else "Use a folder with one subfolder for each class, or pairs of input and target.",
        )
    return data
