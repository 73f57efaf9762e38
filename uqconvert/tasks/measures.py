"""Metrics of each example, kept so that they can be summarised, resampled and compared in pairs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from uqconvert.metrics import mean

PIXELS_KEPT_PER_IMAGE = 1024


@dataclass(frozen=True, kw_only=True)
class Measures(ABC):
    """A map or a set of labels has several rows, and `example` says which input each row is of.
    Metrics that need targets are None without them."""

    # These columns have one row for each example, whatever the others have.
    by_example: ClassVar[tuple[str, ...]] = ()
    # The one of `uncertainties` that stands for all.
    main_uncertainty: ClassVar[str]

    example: Tensor
    epistemic: Tensor
    nll: Tensor | None = None

    @abstractmethod
    def summary(self) -> dict[str, float]: ...

    @abstractmethod
    def uncertainties(self) -> dict[str, Tensor]:
        """The scores that may tell unfamiliar rows from familiar ones."""

    def outcomes(self) -> tuple[Tensor, Tensor, Tensor] | None:
        """For curves of reliability and risk: each row's confidence, its probability of error, and whether it is right."""
        return None

    def uncertainties_by_example(self) -> dict[str, Tensor]:
        return {name: _mean_by_example(self.example, values) for name, values in self.uncertainties().items()}

    @property
    def examples(self) -> int:
        return len(self.example.unique())

    @property
    def losses(self) -> Tensor:
        assert self.nll is not None, "These measures were taken without targets."
        return self.nll

    def map(self, function: Callable[[str, Tensor], Tensor]) -> Self:
        return replace(
            self, **{name: function(name, each) for name, each in vars(self).items() if each is not None}
        )

    def cpu(self) -> Self:
        return self.map(lambda _, values: values.cpu())

    def rows(self, index: Tensor) -> Self:
        return self.map(lambda name, values: values if name in self.by_example else values[index])

    def resampled(self, counts: Tensor) -> Self:
        """Each example `counts` times, with all of its pixels or labels."""
        rows, examples = torch.repeat_interleave(counts[self.example]), torch.repeat_interleave(counts)
        return self.map(
            lambda name, values: values[examples[examples < len(values)] if name in self.by_example else rows]
        )

    def at_positions(self, positions: Tensor) -> Self:
        """With example i at `positions[i]`, as before the data was sorted."""
        moved = replace(self, example=positions[self.example])
        rows, examples = moved.example.argsort(stable=True), positions.argsort()
        return moved.map(lambda name, values: values[examples if name in self.by_example else rows])

    @classmethod
    def joined(cls, batches: Sequence[Self]) -> Self:
        return batches[0].map(lambda name, _: torch.cat([getattr(each, name) for each in batches]))


@dataclass(frozen=True, kw_only=True)
class LossMeasures(Measures):
    """For a task that has no metrics of its own."""

    main_uncertainty = "uncertainty"

    uncertainty: Tensor
    loss: Tensor | None = None

    def summary(self) -> dict[str, float]:
        return {} if self.loss is None else {"loss": mean(self.loss)}

    def uncertainties(self) -> dict[str, Tensor]:
        return {"uncertainty": self.uncertainty}


class Anomalies(NamedTuple):
    """A batch of masks in which some pixels are `marked` as unknown things. `targets` leaves those unlabelled."""

    targets: Tensor
    marked: Tensor
    # The pixels that are marked or labelled.
    counted: Tensor
    ordinary: Measures
    anomalous: Measures


def by_row(values: Tensor) -> Tensor:
    """[batch, all the rest]"""
    return values.reshape(values.shape[0], -1)


def finite_rows(values: Tensor) -> Tensor:
    return by_row(values).isfinite().all(1)


def pixel_sample(pixels: int, limit: int = PIXELS_KEPT_PER_IMAGE) -> Tensor:
    if pixels <= limit:
        return torch.arange(pixels)
    return torch.randint(pixels, (limit,), generator=torch.Generator().manual_seed(0))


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
    return torch.cat([_mean_by_example(each.example.cpu(), getattr(each, column).cpu()) for each in batches])


def _mean_by_example(example: Tensor, values: Tensor) -> Tensor:
    _, index, counts = example.unique(return_inverse=True, return_counts=True)
    return index.bincount(values.double()) / counts
