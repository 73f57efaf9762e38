"""A model whose inputs are another model's outputs: how it reads data, and takes its width from the first."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uqconvert.data.arrays import read_arrays
from uqconvert.data.base import Data, DataSpec, no_examples
from uqconvert.data.classes import are_numbers
from uqconvert.data.images import is_array_name
from uqconvert.data.label_files import by_own_names, class_labels, multiple_labels
from uqconvert.data.output_columns import classes_of, named_after, without_identifiers
from uqconvert.data.preprocessing.outputs import WHICH_COLUMNS, OutputsPreprocessing
from uqconvert.data.sources import open_data
from uqconvert.data.tables import Table, read_table
from uqconvert.data.targets import Names, Numbers, TargetReader
from uqconvert.data.tensors import TensorData, require_finite, to_tensors
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.probe import Probe, digest
from uqconvert.engine.sampler import Sampler
from uqconvert.errors import UQError
from uqconvert.model.predictor import Predictor
from uqconvert.model.uncertain import UncertainModel
from uqconvert.tasks import Task, task_class

Part = Table | Tensor
_BATCH_SIZE = 4096
# No real class is predicted for this many examples, and this share of them, without once being true.
_STRAY_ROWS, _STRAY_SHARE = 20, 0.05


class OutputsModel(UncertainModel):
    """What `from_outputs` returns. Its `predict` takes a table or a list as well as a tensor."""

    def inputs(self, x: Any) -> Inputs:
        known = self.preprocessing
        assert isinstance(known, OutputsPreprocessing)
        if isinstance(x, Inputs):
            if not known.sized:
                raise UQError("This model has seen no outputs, so their number is unknown.", "Calibrate it.")
            return super().inputs(x)
        if known.sized:
            return super().inputs(known(x))
        open_outputs(self, (x,), "test", (), "the data")
        return self.inputs(x)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A calibration brings its width with it."""
        super()._load_from_state_dict(state_dict, prefix, *rest)
        if isinstance(known := self.preprocessing, OutputsPreprocessing):
            resize(self, known, self._state.task)


def refuse_outputs(model: Any, job: str) -> None:
    if isinstance(model, OutputsModel):
        raise UQError(
            f"{job} needs a network's weights, and this model has only another model's outputs.",
            "Calibrate it as it is, or pass the PyTorch network itself to uq.convert.",
        )


def task_of_width(name: str, width: int) -> Task[Any]:
    """Outputs are never standardised."""
    options: dict[str, Any] = {"scaling": "none"}
    task = task_class("binary" if name == "classification" and width == 1 else name)(**options)
    return task.for_output(torch.zeros(2, width).squeeze(1))


def numbered_columns(width: int, names: Names = None) -> tuple[str, ...]:
    """One column stands for the second of two classes."""
    fits = names is not None and width in (1, len(names))
    return (names if names and fits else tuple(map(str, range(max(width, 2)))))[-width:]


def resize(model: Predictor[Sampler], known: OutputsPreprocessing, task: Task[Any]) -> None:
    ends = [0.02, 0.98] if known.holds == "probabilities" else [-3, 3]
    probe = Probe([{"shape": [2, len(known.columns)], "range": ends}], {}, made_up=True)
    with model.sampler.lock:
        model.origin = replace(model.origin, probe=probe, output=digest(probe.inputs().tensors()[0]))
        model.update(task=task, schema=replace(model.schema, preprocessing=known))


def open_outputs(
    model: Predictor[Sampler],
    data: Any,
    split: str,
    target: Sequence[str],
    name: str,
    labelled: bool = True,
    ids: tuple[str, ...] = (),
) -> Data:
    """The data's `preprocessing` is the model's, with all that this data adds to it."""
    before, task, names = model.preprocessing, model.state.task, model.class_names
    assert isinstance(before, OutputsPreprocessing)
    x, y = _outputs_and_labels(model, before, data, split, target)
    if not len(x):
        raise no_examples()
    known = replace(before, targets=tuple(target)) if target else before
    if isinstance(x, Table) and y is None:
        is_new = bool(target) and tuple(target) != before.targets
        found = tuple(target) or known.label_columns(x)[:1]
        if is_new or any(map(x.has, found)):
            y, known = x.only(found), replace(known, targets=found)
    y, table = y if labelled else None, x
    if isinstance(x, Table):
        x = x.without([each for each in ids if each not in known.columns])
        columns = known.columns_in(x) if known.sized else _first_columns(x, y, known, task.reader, names)
        known, x = replace(known, columns=columns, named=True), torch.from_numpy(x.numbers(columns))
    elif not known.sized:
        known = replace(known, columns=numbered_columns(x.shape[1] if x.ndim > 1 else 1, names))
    if not known.sized:
        known, task = replace(known, sized=True), task_of_width(task.name, len(known.columns))
    x, spec = known(x.detach()), DataSpec(task.reader, known, names, tuple(target), name, id_columns=ids)
    require_finite((x, None), range(len(x)), spec)
    names = _class_names(known, y, task.reader, names)
    targets, names = (None, names) if y is None else _targets(y, task.reader, names)
    opened = TensorData(x, targets, replace(spec, preprocessing=known.fitted_to(x), class_names=names))
    if not before.sized:
        if known.named and names and not model.class_names and targets is not None and targets.ndim == 1:
            _refuse_stray_column(x, targets, known)
        resize(model, known, task)
    return opened.with_ids(table) if isinstance(table, Table) else opened


def _refuse_stray_column(x: Tensor, targets: Tensor, known: OutputsPreprocessing) -> None:
    """Among logits, nothing else tells a column such as an age from a class that the labels happen to lack."""
    if known.holds != "logits" or x.shape[1] == 1:
        return
    wins = x.argmax(1).bincount(minlength=x.shape[1]).index_fill(0, targets.to(x.device), 0)
    if wins.max() >= max(_STRAY_ROWS, _STRAY_SHARE * len(x)):
        raise UQError(
            f"The column {known.columns[int(wins.argmax())]!r} is the largest in {int(wins.max())} rows, but no label is its class.",
            "Leave it out (--ignore COLUMN) or, if it is a class, give all the class names (--classes, class_names=).",
        )


def _outputs_and_labels(
    model: Predictor[Sampler], known: OutputsPreprocessing, data: Any, split: str, target: Sequence[str]
) -> tuple[Part, Part | None]:
    x, y = data, None
    if isinstance(data, list | tuple) and data and all(isinstance(each, str | PathLike) for each in data):
        if len(data) > 1:
            parts = [_outputs_and_labels(model, known, each, split, target)[0] for each in data]
            return torch.cat(list(map(known, parts))), None
        x = data[0]
    elif isinstance(data, tuple) and len(data) in (1, 2):
        x, y = (*data, None)[:2]
    elif isinstance(data, list) and len(data) == 2 and getattr(data[0], "ndim", 0) == 2:
        x, y = data
    elif isinstance(data, torch.utils.data.Dataset | torch.utils.data.DataLoader):
        xs, ys = zip(
            *open_data(data, DataSpec(model.task.reader, None, None)).batches(_BATCH_SIZE), strict=True
        )
        x, y = torch.cat(xs), None if ys[0] is None else torch.cat(ys)
    if isinstance(x, str | PathLike) and is_array_name(str(x)):
        x, y = read_arrays(Path(x).expanduser(), split, named_targets=True)
    x = known.table_or_tensor(x, target)
    return torch.atleast_1d(x) if isinstance(x, Tensor) else x, None if y is None else _labels(y)


def _labels(y: Any) -> Part:
    """Classes are read as a table's column, since even numbers may be their names."""
    if hasattr(y, "columns"):
        return read_table(y)
    try:
        array = np.asarray(y.detach().cpu() if isinstance(y, Tensor) else y)
    except ValueError as error:
        raise UQError("The labels are rows of different lengths.", "Give a 0 or 1 for each class.") from error
    array = array.astype(int) if array.dtype == bool else array
    array = array[:, 0] if array.shape[1:] == (1,) else array
    return read_table({"label": array}) if array.ndim <= 1 else to_tensors(array)


def _classes_in(y: Part | None, reader: TargetReader) -> set[str]:
    """The classes that one column of labels names."""
    if not isinstance(y, Table) or len(y.columns) > 1 or isinstance(reader, Numbers):
        return set()
    return set(multiple_labels(y, y.columns)[0] if reader.several_columns else class_labels(y, y.columns[0]))


def _first_columns(
    table: Table, y: Part | None, known: OutputsPreprocessing, reader: TargetReader, names: Names
) -> tuple[str, ...]:
    names = names or (y.columns if isinstance(y, Table) and len(y.columns) > 1 else None)
    others = known.others_in(table, names or _classes_in(y, reader))
    if names and len(found := named_after(others, names)) == len(names):
        return tuple(found[name] for name in names)
    others = without_identifiers(table, others, known.holds)
    if not others:
        raise UQError(f"{table.source} has no column of {known.holds}.", WHICH_COLUMNS)
    if names and len(others) > 1:
        return replace(known, columns=names).columns_in(table)
    return tuple(classes_of(others, _classes_in(y, reader)) or others)


def _class_names(known: OutputsPreprocessing, y: Part | None, reader: TargetReader, names: Names) -> Names:
    """Columns that are named after classes give their order. A single column is that of the second."""
    columns, is_binary = known.columns, reader.classes > reader.outputs
    if names and len(names) != reader.classes:
        raise UQError(
            f"There are {len(names)} class names, and the {known.holds} are those of {reader.classes} classes.",
            "Give one name for each class.",
        )
    if not known.named:
        return names
    if names:
        if is_binary and not are_numbers(names) and list(named_after(columns, names)) == [names[0]]:
            raise UQError(
                f"The column {columns[0]!r} is named after {names[0]!r}, but one column is for the second class, {names[1]!r}.",
                "Give the class names in the other order.",
            )
        return names
    if isinstance(y, Table) and len(y.columns) > 1 and not isinstance(reader, Numbers):
        by_column = {column: name for name, column in named_after(columns, y.columns).items()}
    else:
        by_column = classes_of(columns, labels := _classes_in(y, reader))
        if is_binary and by_column:
            rest = sorted(labels - set(by_column.values()))
            return (*rest, *by_column.values()) if len(rest) == 1 else None
    return tuple(by_column[column] for column in columns) if len(by_column) == len(columns) else None


def _targets(y: Part, reader: TargetReader, names: Names) -> tuple[Tensor, Names]:
    if isinstance(y, Tensor):
        return reader.checked(y), names
    if not reader.several_columns and len(y.columns) == 1 and not (names and are_numbers(names)):
        y = by_own_names(y, y.columns[0], names)
        labels = class_labels(y, y.columns[0])
        # Indices need not cover the classes, and a binary label may be a probability.
        if all(label.replace(".", "", 1).isdecimal() and float(label) < reader.classes for label in labels):
            return reader.checked(torch.tensor(list(map(float, labels)))), names
    return reader.from_columns(y, y.columns, names, y)
