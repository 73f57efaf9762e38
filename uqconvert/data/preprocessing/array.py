"""What turns an array, such as a signal or a volume, into a model's input."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from uqconvert.data.arrays import read_arrays
from uqconvert.data.preprocessing import checks
from uqconvert.data.preprocessing.base import Preprocessing, random_values, scaling_in_words
from uqconvert.errors import MAX_PROBE_ELEMENTS, UQError


@dataclass(frozen=True)
class ArrayPreprocessing(Preprocessing):
    """`shape` is one example's, with its channels first. They are standardised, and nothing is resized."""

    kind = "array"
    shape: tuple[int, ...]
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def __post_init__(self) -> None:
        shape = checks.as_tuple(self.shape)
        whole = shape and all(isinstance(size, int) and size > 0 for size in shape)
        if not whole or math.prod(shape) > MAX_PROBE_ELEMENTS:
            raise checks.invalid(
                "shape", self.shape, f"whole numbers, for at most {MAX_PROBE_ELEMENTS:,} values"
            )
        # One number stays one, since a flat input may have very many channels.
        count = max(len(checks.as_tuple(each)) for each in (self.mean, self.std))
        mean, std = checks.mean_and_std(self.mean, self.std, shape[0] if count > 1 else 1, "channel")
        checks.set_fields(self, shape=shape, mean=mean, std=std)

    @classmethod
    def of(cls, settings: dict[str, Any], assets: Mapping[str, bytes]) -> Self:
        return cls(**{"shape": (), **checks.known_settings(settings, cls)})

    def example(self) -> Tensor:
        return random_values(*self.shape)

    def is_one_example(self, shape: Sequence[int]) -> bool:
        """A single channel needs no axis of its own."""
        return self.shape in (tuple(shape), (1, *shape))

    def __call__(self, example: Any) -> Tensor:
        """An array or its file as a float tensor of `shape`."""
        is_file = isinstance(example, str | PathLike)
        array = read_arrays(Path(example))[0] if is_file else np.asarray(example)
        if not self.is_one_example(array.shape) or array.dtype.kind not in "biuf":
            raise UQError(
                f"{example if is_file else 'The array'} holds {array.dtype} of shape {array.shape}, and the model takes {self.shape}.",
                "Save each example in that shape, with its channels first. Nothing is resized or padded.",
            )
        x = torch.from_numpy(np.array(array, np.float32, order="C")).view(self.shape)
        mean, std = (torch.tensor(each).view(-1, *[1] * (x.ndim - 1)) for each in (self.mean, self.std))
        return (x - mean) / std

    def describe(self) -> str:
        return f"arrays of {'x'.join(map(str, self.shape))}, {scaling_in_words(self.mean, self.std)}"
