"""Data that is already in memory, batched by indexing."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uqconvert.data.base import Batch, DataSpec, IndexedData, Pass
from uqconvert.data.finite import require_finite
from uqconvert.errors import UQError, brief
from uqconvert.graph.inputs import Inputs


class TensorData(IndexedData):
    def __init__(self, inputs: Any, targets: Tensor | None, spec: DataSpec) -> None:
        lengths = [len(tensor) if tensor.ndim else 0 for tensor in tensors_in((inputs, targets))]
        if len(set(lengths)) != 1:
            raise UQError(f"The tensors hold {lengths} examples.", "Give them the same first dimension.")
        require_finite((inputs, targets), range(lengths[0]), spec)
        super().__init__(spec, targets is not None, lengths[0], targets)
        self._tensors = (inputs, targets)

    def _read(self, how: Pass) -> Iterator[Batch]:
        for rows in self._batch_rows(how, torch.Generator().manual_seed(how.seed)):
            yield select(self._tensors, rows[how.own(len(rows))])


def select(value: Any, rows: Tensor) -> Any:
    return map_tensors(lambda tensor: tensor.index_select(0, rows.to(tensor.device)), value)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Inputs):
        return value.map(function)
    if isinstance(value, tuple):
        return tuple([map_tensors(function, each) for each in value])
    if isinstance(value, dict):
        return {key: map_tensors(function, each) for key, each in value.items()}
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, value)
    return found


def to_tensors(value: Any) -> Any:
    """Arrays and numbers as tensors, inside plain tuples and dicts. NumPy's float64 becomes float32."""
    if value is None or isinstance(value, Tensor):
        return value
    if isinstance(value, Mapping):
        return {key: to_tensors(each) for key, each in value.items()}
    if isinstance(value, tuple | list) and not _is_number_list(value):
        return tuple(map(to_tensors, value))
    try:
        array = np.asarray(value)
        tensor = torch.from_numpy(
            np.array(array, np.float32 if array.dtype == np.float64 else None, order="C")
        )
    except (TypeError, ValueError) as error:
        raise UQError(
            f"The data holds a {type(value).__name__} that is not numbers: {brief(error, 60)}.",
            "Give tensors or arrays, with classes as indices and text as tokens.",
        ) from error
    return tensor


def _is_number_list(value: Any) -> bool:
    first = value[0] if len(value) else None
    return isinstance(first, int | float | np.number) or (isinstance(first, list) and _is_number_list(first))
