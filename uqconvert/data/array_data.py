"""NumPy files as data: one example in each file of a folder, or many in a file that is named alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from uqconvert.data.arrays import read_arrays
from uqconvert.data.base import DataSpec
from uqconvert.data.datasets import ThreadSafeData
from uqconvert.data.image_data import image_preprocessing
from uqconvert.data.images import is_array_name
from uqconvert.data.masks import read_mask, resize_masks
from uqconvert.data.preprocessing import ArrayPreprocessing, ImagePreprocessing
from uqconvert.data.targets import Masks
from uqconvert.data.tensors import to_tensors
from uqconvert.errors import UQError


@dataclass(frozen=True)
class _Examples:
    """A Dataset. `read` gives an example's array, and its own target if it has one."""

    count: int
    read: Callable[[int], tuple[Any, Any]]
    name: Callable[[int], str]
    spec: DataSpec
    targets: Tensor | None

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor | None]:
        (x, y), prepare, reader = self.read(row), _preprocessing(self.spec), self.spec.reader
        try:
            x = prepare(x)
            y = (
                self.targets[row]
                if self.targets is not None
                else None
                if y is None
                else reader.checked(to_tensors(y)[None])[0]
            )
        except UQError as error:
            raise UQError(f"{self.name(row)}: {error.cause}", error.remedy) from error
        if y is not None and isinstance(reader, Masks) and isinstance(prepare, ImagePreprocessing):
            y = resize_masks(y.numpy(), x.shape[1:]).long()
        return x, y


class ArrayData(ThreadSafeData):
    def name_of(self, position: int) -> str:
        return self._dataset.name(int(self._rows[position]))


def open_array_files(
    paths: Sequence[Path], spec: DataSpec, targets: Tensor | None = None, masks: Sequence[Path] = ()
) -> ArrayData:
    for path in paths:
        if not is_array_name(path.name):
            raise UQError(
                f"{path} is not an array, but the other files are.", "Give either images or arrays."
            )
    names, read = list(map(str, paths)), partial(_from_file, paths, masks, spec)
    return ArrayData(_Examples(len(paths), read, names.__getitem__, spec, targets), spec)


def _from_file(
    paths: Sequence[Path], masks: Sequence[Path], spec: DataSpec, row: int
) -> tuple[np.ndarray, Any]:
    x, y = read_arrays(paths[row])
    return x, read_mask(masks[row], spec.reader) if masks else y


def _from_array(x: np.ndarray, row: int) -> tuple[np.ndarray, None]:
    return x[row], None


def _name_in_array(path: Path, is_one: bool, row: int) -> str:
    return str(path) if is_one else f"{path}:{row + 1}"


def is_one_example(shape: tuple[int, ...], known: ArrayPreprocessing | ImagePreprocessing) -> bool:
    if isinstance(known, ArrayPreprocessing):
        return known.is_one_example(shape) or not shape
    return len(shape) < 3 or (len(shape) == 3 and (known.input_size[0] > 1 or 1 in (shape[0], shape[-1])))


def open_array(path: Path, spec: DataSpec, split: str) -> ArrayData:
    """Its first axis counts the examples, unless the whole is one."""
    x, y = read_arrays(path, split)
    if is_one := is_one_example(x.shape, _preprocessing(spec)):
        x, y = x[None], None if y is None else y[None]
    if y is not None and y.shape[:1] != x.shape[:1]:
        raise UQError(
            f"{path} holds {len(x)} inputs, and targets of shape {y.shape}.", "Give one target for each."
        )
    targets = None if y is None else spec.reader.checked(to_tensors(y))
    examples = _Examples(
        len(x), partial(_from_array, x), partial(_name_in_array, path, is_one), spec, targets
    )
    return ArrayData(examples, spec)


def _preprocessing(spec: DataSpec) -> ArrayPreprocessing | ImagePreprocessing:
    if isinstance(spec.preprocessing, ArrayPreprocessing):
        return spec.preprocessing
    if isinstance(spec.preprocessing, ImagePreprocessing):
        return image_preprocessing(spec)
    if not spec.shape:
        raise UQError(
            "The data is arrays, but this model does not take one array of floats.",
            "Give a Dataset or tensors.",
        )
    return ArrayPreprocessing(spec.shape)
