"""Several batches of inputs as one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from uqconvert.graph.inputs import Inputs


def elements(inputs: Inputs) -> int:
    return sum(tensor.numel() for tensor in inputs.tensors())


def can_join(batches: Sequence[Inputs]) -> bool:
    """Whether they differ in nothing but their rows."""
    layouts = {(each.signature(), tuple(t.shape[1:] for t in each.tensors())) for each in batches}
    return len(layouts) == 1 and all(
        t.shape[:1] == (each.batch_size,) for each in batches for t in each.tensors()
    )


def join_batches(batches: Sequence[Inputs]) -> Inputs:
    columns = zip(*(each.tensors() for each in batches), strict=True)

    def next_column(_: Tensor) -> Tensor:
        return torch.cat(next(columns))

    return batches[0].map(next_column)
