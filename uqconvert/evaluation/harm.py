"""How much worse one set of predictions is than another, example by example."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from uqconvert.tasks.measures import Measures


class Rise(NamedTuple):
    """A mean of paired differences, and its standard error."""

    mean: float
    error: float


def rise(before: Tensor, after: Tensor) -> Rise:
    """A value of `after` that is not finite is an endless rise."""
    count = min(len(before), len(after))
    gaps = after[:count] - before[:count]
    if not after.isfinite().all():
        return Rise(math.inf, 0.0)
    return Rise(gaps.mean().item(), gaps.std().item() / math.sqrt(count) if count > 1 else 0.0)


def by_example(batches: Sequence[Measures], column: str) -> Tensor:
    """Each input's mean over its pixels or labels, since those are not independent."""
    means = []
    for measures in batches:
        _, index, counts = measures.example.cpu().unique(return_inverse=True, return_counts=True)
        means.append(index.bincount(getattr(measures, column).cpu().double()) / counts)
    return torch.cat(means)
