"""What every source of data offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self

import torch
from torch import Tensor

from uqconvert import distributed
from uqconvert.data.preprocessing import Preprocessing, TablePreprocessing
from uqconvert.data.tables import Table
from uqconvert.data.targets import WHITE, Masks, Numbers, TargetReader
from uqconvert.errors import UQError

Batch = tuple[Any, Tensor | None]
Augment = bool | Literal["strong"]
MEMORY_BYTES = 2**30
_MASKS_AT_ONCE = 8
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class DataSpec:
    """What the model expects. `target` names a table's target columns, and `name` is the data's in messages.

    Where the network takes one tensor, `argument` is its name for it and, if it is floats, `shape` is one example's.
    """

    reader: TargetReader
    preprocessing: Preprocessing | None
    class_names: tuple[str, ...] | None
    target: tuple[str, ...] = ()
    name: str = "the data"
    argument: str | None = None
    shape: tuple[int, ...] = ()
    # Columns of a table that identify its rows, and are never guessed to be inputs or labels.
    id_columns: tuple[str, ...] = ()
    # Where the model computes. For an accelerator, files are decoded ahead of it.
    device: torch.device = _CPU
    # False where any labels are to be left unread, as those of unfamiliar data are.
    wants_labels: bool = True


@dataclass(frozen=True)
class Pass:
    """How to go through the data once. Of each batch it reads one `part`, where processes share the work."""

    batch_size: int
    shuffle: bool = False
    augment: Augment = False
    seed: int = 0
    workers: int = 0
    part: int = 0
    parts: int = 1

    def own(self, rows: int) -> slice:
        """This process's rows of a batch. It takes them all where a part would have too few for batch statistics."""
        if rows < 2 * self.parts:
            return slice(None)
        return slice(rows * self.part // self.parts, rows * (self.part + 1) // self.parts)


class Batches(Protocol):
    """What a model can be run on. `Data` says what the two methods do."""

    def numbered(self, batch_size: int, turns: slice = ...) -> Iterator[tuple[Sequence[int], Batch]]: ...

    def batch_count(self, batch_size: int) -> int | None: ...


class Data(ABC):
    """Examples, with or without targets, to be read in batches any number of times."""

    def __init__(self, spec: DataSpec, labelled: bool) -> None:
        self.labelled = labelled
        self.class_names = spec.class_names
        self.preprocessing = spec.preprocessing
        self._reader = spec.reader

    @property
    @abstractmethod
    def size(self) -> int | None:
        """The number of examples, if it is known."""

    def batches(
        self,
        batch_size: int,
        *,
        shuffle: bool = False,
        augment: Augment = False,
        seed: int = 0,
        workers: int = 0,
        shared: bool = False,
    ) -> Iterable[Batch]:
        """One pass. Its order and augmentation depend on `seed` alone.

        With `shared`, each process gets its own rows of every batch.
        """
        if batch_size < 1 or workers < 0:
            raise UQError(
                f"Cannot read batches of {batch_size} with {workers} workers.",
                "Give a batch size of at least 1, and 0 or more workers.",
            )
        part = (distributed.rank(), distributed.processes()) if shared else (0, 1)
        how = Pass(batch_size, shuffle, augment, seed, workers, *part)
        return _Repeatable(lambda: map(self._finished, self._read(how)))

    def _finished(self, batch: Batch) -> Batch:
        x, y = batch
        return x, self._reader.as_classes(y) if isinstance(y, Tensor) else y

    def has_black_and_white_masks(self) -> bool:
        """Whether some pixel is 255 and none is 1. In other masks, a 1 usually ends the search at once."""
        has_white = False
        for _, y in self._read(Pass(_MASKS_AT_ONCE)):
            if not isinstance(y, Tensor) or (y == 1).any():
                return False
            has_white = has_white or bool((y == WHITE).any())
        return has_white

    @abstractmethod
    def numbered(self, batch_size: int, turns: slice = slice(None)) -> Iterator[tuple[Sequence[int], Batch]]:
        """One pass, or the batches that `turns` picks from it, with the position of each example."""

    def at(self, positions: Sequence[int]) -> "Data":
        """The examples that `numbered` gives these positions."""
        return self.take(positions)

    def only_at(self, positions: Sequence[int]) -> "Data":
        """The examples at these rising positions. Unlike `at`, it may keep ready-made batches as they are."""
        return self.at(positions)

    def how_to_label(self) -> str:
        """The remedy for a job that needs labels, where this data has none."""
        if isinstance(self.preprocessing, TablePreprocessing):
            return "Name the table's label column with --target (target=), or give a tuple (rows, labels)."
        if isinstance(self._reader, Masks):
            return "Use a folder with images/ and masks/ in it, or pairs of image and mask."
        if isinstance(self._reader, Numbers):
            return "List the files in a table beside their targets, or give pairs of input and target."
        return "Use a folder with one subfolder for each class, or pairs of input and target."

    def name_of(self, position: int) -> str | None:
        """The example's file or text, if it has one."""
        return None

    def example_at(self, position: int) -> Any:
        """The example as its preprocessing holds it, if a task can point into that, as into a text."""
        return None

    def listed_at(self) -> Sequence[int] | slice:
        """An index that takes a list with an item for each example from the order of the user's file to this data's."""
        return slice(None)

    def column(self, name: str) -> list[str] | None:
        """Each example's cell in one of the `id_columns`, if the data came from a table that has it."""
        return None

    @abstractmethod
    def batch_count(self, batch_size: int) -> int | None:
        """The number of batches in one pass, if it is known."""

    @abstractmethod
    def hold_out(self, fraction: float, seed: int) -> tuple["Data", "Data"]:
        """The rest, and the part held out. Each has at least one example."""

    def held_out(self, fraction: float, seed: int) -> Tensor:
        """A mask of the positions to hold out, for data of a known size."""
        return held_out(self.size or 0, fraction, seed)

    @abstractmethod
    def take(self, indices: Sequence[int] | Tensor) -> "Data":
        """The examples at these positions, which may repeat."""

    @abstractmethod
    def _read(self, how: Pass) -> Iterator[Batch]: ...


class IndexedData(Data):
    """Data with random access. A subset is a view that shares the storage."""

    def __init__(self, spec: DataSpec, labelled: bool, count: int, targets: Tensor | None = None) -> None:
        super().__init__(spec, labelled)
        if count == 0:
            raise no_examples()
        self._rows = torch.arange(count)
        self._id_columns, self._ids = spec.id_columns, dict[str, list[str]]()
        one_class_each = (
            targets is not None and not isinstance(spec.reader, Numbers) and targets.numel() == count
        )
        self._strata = targets.flatten().cpu() if targets is not None and one_class_each else None

    @property
    def size(self) -> int:
        return len(self._rows)

    def batch_count(self, batch_size: int) -> int:
        return count_batches(self.size, batch_size)

    def numbered(self, batch_size: int, turns: slice = slice(None)) -> Iterator[tuple[Sequence[int], Batch]]:
        order = self._order()
        for run in runs_of(self.size, batch_size)[turns]:
            positions = run if order is None else order[run.start : run.stop].tolist()
            (batch,) = self.take(positions).batches(batch_size)
            yield positions, batch

    def with_ids(self, table: Table) -> Self:
        """Keep the `id_columns` of the table that it was made from."""
        self._ids = {name: table.texts(name) for name in self._id_columns if table.has(name)}
        return self

    def column(self, name: str) -> list[str] | None:
        return [self._ids[name][row] for row in self._rows.tolist()] if name in self._ids else None

    def _order(self) -> Tensor | None:
        """The positions in the order that needs the least padding, if that is not their own."""
        return None

    def take(self, indices: Sequence[int] | Tensor) -> Self:
        positions = torch.as_tensor(indices, dtype=torch.int64, device="cpu")
        if len(positions) == 0:
            raise no_examples()
        subset = copy(self)
        subset._rows = self._rows[positions]
        return subset

    def hold_out(self, fraction: float, seed: int) -> tuple[Self, Self]:
        held = self.held_out(fraction, seed)
        return self.take((~held).nonzero()[:, 0]), self.take(held.nonzero()[:, 0])

    def held_out(self, fraction: float, seed: int) -> Tensor:
        return held_out(self.size, fraction, seed, None if self._strata is None else self._strata[self._rows])

    def _batch_rows(self, how: Pass, generator: torch.Generator) -> Sequence[Tensor]:
        rows = self._rows[torch.randperm(self.size, generator=generator)] if how.shuffle else self._rows
        full = count_batches(self.size, how.batch_size) - 1
        return rows.split([how.batch_size] * full + [self.size - full * how.batch_size])


def held_out(size: int, fraction: float, seed: int, classes: Tensor | None = None) -> Tensor:
    """Which of `size` examples to hold out, as a mask."""
    if not 0 < fraction < 1 or size < 2:
        raise UQError(
            f"Cannot hold out {fraction:g} of {size} examples.",
            "Give at least 2 examples and a fraction between 0 and 1, or separate data with --val.",
        )
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(size, generator=generator)
    if classes is not None:
        order = order[classes[order].argsort(stable=True)]
    # Even steps through examples grouped by class give every class its share.
    count = min(max(round(fraction * size), 1), size - 1)
    steps = (torch.arange(count) * size + torch.randint(size, (), generator=generator)) // count
    return torch.zeros(size, dtype=torch.bool).index_fill_(0, order[steps], True)


def count_batches(size: int, batch_size: int) -> int:
    """A last example on its own joins the batch before it, since BatchNorm cannot train on one."""
    full, left = divmod(size, batch_size)
    return max(full + (left > 1), 1)


def runs_of(size: int, batch_size: int) -> list[range]:
    return [range(start, min(start + batch_size, size)) for start in range(0, size, batch_size)]


def no_examples() -> UQError:
    return UQError("The data has no examples.", "Give at least one.")


@dataclass(frozen=True)
class _Repeatable:
    start: Callable[[], Iterator[Batch]]

    def __iter__(self) -> Iterator[Batch]:
        return self.start()
