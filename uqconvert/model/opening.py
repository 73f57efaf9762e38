"""Open data the way that a model reads it, and learn its class names, columns and scaling from the first that it is fitted on."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from uqconvert.data.audio_data import AudioData, holds_audio, open_recordings
from uqconvert.data.base import Data, DataSpec
from uqconvert.data.files import open_table
from uqconvert.data.graphs import open_graphs
from uqconvert.data.image_data import ImageData
from uqconvert.data.images import find_images, is_array_name
from uqconvert.data.names import plain
from uqconvert.data.preprocessing import (
    AudioPreprocessing,
    OutputsPreprocessing,
    TablePreprocessing,
    TextPreprocessing,
)
from uqconvert.data.preprocessing.text import IDS
from uqconvert.data.sources import open_data
from uqconvert.data.tables import read_table
from uqconvert.data.text_data import TextData, holds_text
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.sampler import Sampler
from uqconvert.errors import UQError
from uqconvert.model.class_order import text_order_if_it_fits
from uqconvert.model.mismatch import explaining, is_like, require_fitting
from uqconvert.model.outputs import open_outputs
from uqconvert.model.predictor import Predictor
from uqconvert.model.state import Schema
from uqconvert.model.tag_schemes import in_own_scheme

Columns = str | Sequence[str]
_NAMES = {"train": "the training data", "val": "the validation data", "test": "the test data"}


def open_for(
    model: Predictor[Sampler],
    data: Any,
    split: str = "train",
    target: Columns = (),
    name: str = "",
    ids: tuple[str, ...] = (),
) -> Data:
    """`name` is the data's in messages, and `ids` are a table's columns that identify its rows."""
    if IDS in model.origin.probe.kwargs and not isinstance(data, Data) and holds_text(data):
        model.require_preprocessing()
    columns, name = target_columns(model, target), name or _NAMES.get(split, "the data")
    if _are_outputs(model, data):
        return open_outputs(model, data, split, columns, name, ids=ids)
    probe = model.origin.probe
    shape = () if (only := probe.only_tensor) is None or "values" in only else tuple(only["shape"][1:])
    spec = DataSpec(
        model.task.reader,
        model.preprocessing,
        model.class_names,
        columns,
        name,
        model.argument,
        shape,
        ids,
        model.device,
    )
    if not isinstance(data, Data) and (own := model.task.open(data, spec, split)) is not None:
        return own
    if probe.whole and not isinstance(data, Data):
        return open_graphs(data, len(probe.args) + len(probe.kwargs), partial(_rows_for, model), spec)
    opened = open_data(data, spec, split)
    if opened is not data and isinstance(opened, TextData):
        return in_own_scheme(model, opened)
    if opened is not data and not isinstance(opened, AudioData | ImageData):
        _try_first_batch(model, opened)
    if isinstance(data, str | PathLike) and Path(data).expanduser().is_dir() and opened.labelled:
        names = text_order_if_it_fits(model, opened)
        return opened if names is None else open_data(data, replace(spec, class_names=names), split)
    return opened


def _are_outputs(model: Predictor[Sampler], data: Any) -> bool:
    return isinstance(model.preprocessing, OutputsPreprocessing) and not isinstance(data, Data)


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


def open_unlabelled(model: Predictor[Sampler], data: Any, name: str = "", ids: tuple[str, ...] = ()) -> Data:
    """For unfamiliar inputs, whose folders name no class of the model's, and whose tables need no target."""
    if _are_outputs(model, data):
        return open_outputs(
            model, data, "test", target_columns(model, ()), name or "the data", labelled=False
        )
    if (own := _opened_by_task(model, data, name)) is not None:
        return own
    if isinstance(audio := model.preprocessing, AudioPreprocessing) and holds_audio(data):
        return open_recordings(data, DataSpec(model.task.reader, audio, model.class_names), "test", False)
    if isinstance(text := model.preprocessing, TextPreprocessing) and holds_text(data):
        return TextData(text.examples_in(data), DataSpec(model.task.reader, text, model.class_names))
    if isinstance(table := model.preprocessing, TablePreprocessing) and (
        (isinstance(data, str | PathLike) and not is_array_name(str(data))) or hasattr(data, "columns")
    ):
        if ids:
            spec = DataSpec(model.task.reader, replace(table, targets=()), model.class_names, id_columns=ids)
            return open_table(read_table(data, table.columns), spec)
        data = table(data)
    if isinstance(data, str | PathLike) and Path(data).is_dir():
        images = Path(data) / "images"
        data = find_images([images if images.is_dir() else Path(data)])
    return open_for(
        model, data, "test", name=f"the unfamiliar data {name!r}" if name else "the unfamiliar data"
    )


def _opened_by_task(model: Predictor[Sampler], data: Any, name: str = "") -> Data | None:
    """No target column is named, so the data need have none."""
    spec = DataSpec(
        model.task.reader,
        model.preprocessing,
        model.class_names,
        name=name or "the data",
        device=model.device,
        wants_labels=False,
    )
    return None if isinstance(data, Data) else model.task.open(data, spec, "test")


def require_labels(data: Data, purpose: str) -> Data:
    if not data.labelled:
        raise UQError(f"{purpose} needs labels, and this data has none.", data.how_to_label())
    return data


def open_inputs(model: Predictor[Sampler], data: Any) -> Data:
    """Labels are not needed. Several files are read one after another."""
    if _are_outputs(model, data):
        return open_unlabelled(model, data)
    if (own := _opened_by_task(model, data)) is not None:
        return own
    preprocessing = model.preprocessing
    if isinstance(data, list | tuple) and data and all(isinstance(each, PathLike) for each in data):
        if isinstance(preprocessing, TablePreprocessing) and not is_array_name(str(data[0])):
            data = torch.cat([preprocessing(path) for path in data])
        elif isinstance(preprocessing, TextPreprocessing):
            texts = [example for _, example in preprocessing.read(data)]
            return TextData(texts, DataSpec(model.task.reader, preprocessing, model.class_names))
        elif len(data) == 1:
            data = data[0]
    return open_unlabelled(model, data)


def learn_schema(
    model: Predictor[Sampler],
    data: Any,
    split: str = "train",
    target: Columns = (),
    ids: tuple[str, ...] = (),
) -> Data:
    """Open `data`, and give the model the class names, columns and scaling that it still lacks."""
    opened, columns = open_for(model, data, split, target, ids=ids), target_columns(model, target)
    known = model.preprocessing or opened.preprocessing
    if isinstance(opened.preprocessing, OutputsPreprocessing):
        known = opened.preprocessing
    if isinstance(known, TablePreprocessing) and not known.targets:
        known = replace(known, targets=columns)
    if isinstance(known, TextPreprocessing) and not known.columns:
        known = opened.preprocessing
    task, known = model.state.task.with_scaling(known, opened, partial(_point_estimate, model))
    model.update(
        task=task,
        schema=Schema(
            known, model.class_names or opened.class_names, columns if target else model.schema.target
        ),
    )
    return opened


@torch.no_grad()
def _point_estimate(model: Predictor[Sampler], x: Tensor) -> Tensor:
    with model.evaluating():
        outputs = model.sampler.centre(Inputs.of(x).to(model.device, model.dtype))
    return model.task.point_estimate(outputs).cpu()
