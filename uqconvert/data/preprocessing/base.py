"""What every kind of preprocessing provides, and how the examples in files stream through one."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import count, islice, takewhile
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
_BATCHES_SORTED_TOGETHER = 64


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

    def read(self, paths: Sequence[Path]) -> Iterator[tuple[str, Any]]:
        """Where a file holds many examples: each of them, with a name for it, in the form that `batch` takes."""
        raise NotImplementedError

    @property
    def reads_files(self) -> bool:
        """Whether it has a `read`. If not, its inputs are opened as `Data`."""
        return type(self).read is not Preprocessing.read

    def length(self, example: Any) -> int:
        """Examples of like length share a batch, so that little of it is padding."""
        return 0

    def batch(self, examples: Sequence[Any]) -> Any:
        return torch.stack(list(examples))

    def without_padding(self, batch: Any) -> list[Any]:
        """`batch` in parts that have no padding, for a network whose answers padding would change."""
        return [batch]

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


def scaling_in_words(mean: Sequence[float], std: Sequence[float], channel_order: str = "rgb") -> str:
    means, stds = (",".join(f"{value:g}" for value in values) for values in (mean, std))
    return f"mean {means}, std {stds}{', BGR' * (channel_order == 'bgr')}"


def random_values(*shape: int) -> Tensor:
    return torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))


@dataclass
class StreamedFiles:
    """`named` has the name and the example at each position of the run that is being read."""

    preprocessing: Preprocessing
    paths: Sequence[Path]
    named: dict[int, tuple[str, Any]] = field(default_factory=dict)

    def batch_count(self, batch_size: int) -> None:
        return None

    def numbered(self, batch_size: int, turns: slice = slice(None)) -> Iterator[tuple[Sequence[int], Any]]:
        for positions in islice(self._positions(batch_size), turns.start, None, turns.step):
            yield positions, (self.preprocessing.batch([self.named[at][1] for at in positions]), None)

    def _positions(self, batch_size: int) -> Iterator[list[int]]:
        examples = enumerate(self.preprocessing.read(self.paths))
        run = batch_size * (_BATCHES_SORTED_TOGETHER if self.preprocessing.batch_size else 1)
        while named := dict(islice(examples, run)):
            self.named = named
            order = sorted(named, key=lambda at: self.preprocessing.length(self.named[at][1]))
            yield from (order[start : start + batch_size] for start in range(0, len(order), batch_size))


def in_file_order(batches: Iterable[Mapping[int, T]]) -> Iterator[list[T]]:
    """Each result, by its position, as soon as all those before it have come."""
    waiting: dict[int, T] = {}
    done = 0
    for batch in batches:
        waiting |= batch
        ready = [waiting.pop(at) for at in takewhile(waiting.__contains__, count(done))]
        done += len(ready)
        yield ready
