"""Make one batch of a Dataset's examples."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate

from uqconvert.data.base import (
    Batch,
    DataSpec,
)
from uqconvert.data.image_data import image_preprocessing
from uqconvert.data.masks import resize_masks
from uqconvert.data.prefetching import map_ahead
from uqconvert.data.tensors import (
    inputs_and_target,
    to_tensors,
)
from uqconvert.errors import UQError, brief

Collate = Callable[[list[Any]], Batch]


def as_batch(spec: DataSpec, batch: Any) -> Batch:
    x, y = inputs_and_target(batch, spec.argument)
    return to_tensors(x), _targets(y, spec)


def _targets(y: Any, spec: DataSpec) -> Any:
    """Targets that are not stacked have one form, whatever held them: arrays become lists."""
    if spec.reader.stacks:
        return to_tensors(y)
    return y.tolist() if isinstance(y, Tensor | np.ndarray) else y


def collated_by(spec: DataSpec, collate: Callable[[list[Any]], Any], items: list[Any]) -> Batch:
    return as_batch(spec, collate(items))


def collated(spec: DataSpec, items: list[Any], threads: int = 0) -> Batch:
    pairs = [_with_bare_image(*inputs_and_target(item, spec.argument)) for item in items]
    # Two threads must not decode one PIL image.
    images = [id(each) for pair in pairs for each in pair if isinstance(each, Image.Image)]
    decodes = isinstance(pairs[0][0], Image.Image | Path) and len(set(images)) == len(images)
    prepared = map_ahead(partial(_prepared, spec), pairs, threads if decodes else 0, len(pairs))
    inputs, targets = zip(*prepared, strict=True)
    try:
        y: Any = None if targets[0] is None else _stack(targets) if spec.reader.stacks else list(targets)
        return to_tensors(default_collate(list(inputs))), y
    except (RuntimeError, TypeError, KeyError) as error:
        raise UQError(
            f"The examples cannot be put in one batch: {brief(error)}.",
            "Resize or pad them to one shape, or give a DataLoader with a collate_fn.",
        ) from error


def _stack(targets: Sequence[Any]) -> Any:
    return to_tensors(default_collate(list(targets)))


def _with_bare_image(x: Any, y: Any) -> tuple[Any, Any]:
    if isinstance(x, Mapping) and len(x) == 1 and isinstance(only := next(iter(x.values())), Image.Image):
        return only, y
    return x, y


def _prepared(spec: DataSpec, example: tuple[Any, Any]) -> Batch:
    x, y = example
    if isinstance(x, Image.Image | Path):
        x = image_preprocessing(spec)(x)
    if isinstance(y, Image.Image):
        y = resize_masks(np.asarray(y), x.shape[-2:]).long()
    return to_tensors(x), _targets(y, spec)
