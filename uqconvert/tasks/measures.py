"""Figures for each example, kept so that they can be summarised and resampled."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

PIXELS_KEPT_PER_IMAGE = 1024


@dataclass(frozen=True, kw_only=True)
class Measures(ABC):
    """A map or a set of labels has several rows, and `example` says which input each row is of.
    Figures that need targets are None without them."""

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

    def uncertainties_by_example(self) -> dict[str, Tensor]:
        _, index, counts = self.example.unique(return_inverse=True, return_counts=True)
        return {
            name: index.bincount(values.double()) / counts for name, values in self.uncertainties().items()
        }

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


class TrueLabels(NamedTuple):
    """A row for each label that a set should hold: its conformal score, its example, its class, and whether it is predicted."""

    score: Tensor
    example: Tensor
    label: Tensor
    predicted: Tensor


def mean(values: Tensor) -> float:
    return values.cpu().double().mean().item()


def pixel_sample(pixels: int, limit: int = PIXELS_KEPT_PER_IMAGE) -> Tensor:
    if pixels <= limit:
        return torch.arange(pixels)
    return torch.randint(pixels, (limit,), generator=torch.Generator().manual_seed(0))
