"""What every kind of preprocessing provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Preprocessing(ABC):
    """Turns a user's examples into the network's input. Its fields are JSON, and are saved with the model."""

    kind: ClassVar[str]
    # For scoring, where the size of an example is not fixed.
    batch_size: ClassVar[int | None] = None

    @classmethod
    @abstractmethod
    def of(cls, settings: dict[str, Any], assets: Mapping[str, bytes]) -> Self:
        """From what `to_dict` and `assets` gave, or from a user's settings."""

    @abstractmethod
    def __call__(self, example: Any) -> Any:
        """What `model.preprocess` gives."""

    @abstractmethod
    def read(self, paths: Sequence[Path]) -> Iterator[tuple[str, Any]]:
        """Each example in these files and folders, with a name for it, in the form that `batch` takes."""

    def length(self, example: Any) -> int:
        """Examples of like length share a batch, so that little of it is padding."""
        return 0

    def batch(self, examples: Sequence[Any]) -> Any:
        return torch.stack(list(examples))

    @abstractmethod
    def example(self) -> Any:
        """Any valid batch, for a conversion that was given none."""

    def standardise(self, x: Tensor) -> Tensor:
        """The last step, which the model applies itself, so that it is part of an export."""
        return x

    def in_original_units(self, x: Tensor) -> Tensor:
        return x

    @abstractmethod
    def describe(self) -> str: ...

    def to_dict(self) -> dict[str, Any]:
        settings = {
            key: list(value) if isinstance(value, tuple) else value for key, value in asdict(self).items()
        }
        return {"kind": self.kind} | settings

    def assets(self) -> dict[str, bytes]:
        """Data that is too large for the manifest, such as a vocabulary."""
        return {}


def random_values(*shape: int) -> Tensor:
    return torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
