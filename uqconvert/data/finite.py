"""Refuse examples that hold NaN or infinity, by their position in the data that the user gave."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from uqconvert.data.base import DataSpec
from uqconvert.errors import UQError
from uqconvert.torch_internals import pytree


class NotFinite(UQError):
    """One such example would spread to the weights, the bounds or the scores of all."""


def require_values(*tensors: Tensor) -> None:
    for tensor in tensors:
        if tensor.is_meta:
            raise UQError(
                "A tensor is on the meta device, where it has no values.",
                "Make it on the CPU or on the model's device.",
            )


def require_finite(batch: tuple[Any, Any], positions: Sequence[int] | Tensor, spec: DataSpec) -> None:
    """`positions` has the place of each row of the batch in the data."""
    for part, value in zip(("input", "target"), batch, strict=True):
        for path, tensor in pytree.tree_leaves_with_path(value):
            if not isinstance(tensor, Tensor):
                continue
            require_values(tensor)
            if not tensor.is_floating_point() or tensor.is_sparse:
                continue
            if part == "target" and tensor.ndim > 2 and spec.reader.allows_gaps:
                tensor = tensor.where(~tensor.isnan(), 0)
            # The sum is much the quicker, but it can also overflow.
            if tensor.ndim == 0 or tensor.sum().isfinite() or (finite := tensor.isfinite()).all():
                continue
            bad = ~finite.reshape(len(tensor), -1).all(1)
            row = int(bad.nonzero()[0])
            place = (~finite[row]).nonzero()[0].tolist()
            more = f", and so do at least {int(bad.sum()) - 1} more examples" if bad.sum() > 1 else ""
            raise NotFinite(
                f"Example {int(positions[min(row, len(positions) - 1)])} of {spec.name}, counting from 0, holds "
                f"{tensor[row][tuple(place)].item()} in its {part}{pytree.keystr(path)}"
                f"{f' at {place}' if place else ''}{more}.",
                "Remove such examples, or fill in their values.",
            )
