"""A user's own Dataset, DataLoader or list of batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, compress, count, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate
from torch.utils.data.sampler import BatchSampler, RandomSampler, SequentialSampler, WeightedRandomSampler

from uqconvert import distributed
from uqconvert.data.base import (
    MEMORY_BYTES,
    Batch,
    Data,
    DataSpec,
    IndexedData,
    Pass,
    count_batches,
    held_out,
    no_examples,
    runs_of,
)
from uqconvert.data.collating import (
    Collate,
    as_batch,
    collated,
    collated_by,
)
from uqconvert.data.prefetching import default_threads, map_ahead, pinned
from uqconvert.data.tensors import (
    NotFinite,
    map_tensors,
    require_finite,
    tensors_in,
)
from uqconvert.data.workers import (
    SeededBatches,
    fetched_by_workers,
    seeded,
    settings_of,
)
from uqconvert.errors import UQError
from uqconvert.messages import warn

_SEARCH_BATCH = 64


class DatasetData(IndexedData):
    """A map-style Dataset. `loader` is the DataLoader that it came from, whose batching and workers it keeps."""

    def __init__(
        self, dataset: Any, spec: DataSpec, loader: DataLoader | None = None, labelled: bool | None = None
    ) -> None:
        if len(dataset) == 0:
            raise no_examples()
        self._dataset, self._loader, self._spec = dataset, loader, spec
        self._collate: Collate = (
            partial(collated, spec) if loader is None else partial(collated_by, spec, loader.collate_fn)
        )
        if labelled is None:
            with seeded(0):
                labelled = self._collate([dataset[0]])[1] is not None
        super().__init__(spec, labelled, len(dataset), _listed_classes(dataset))

    def batch_count(self, batch_size: int) -> int:
        return super().batch_count(getattr(self._loader, "batch_size", None) or batch_size)

    def numbered(self, batch_size: int, turns: slice = slice(None)) -> Iterator[tuple[Sequence[int], Batch]]:
        runs = runs_of(self.size, getattr(self._loader, "batch_size", None) or batch_size)[turns]
        own = [self._rows[run.start : run.stop] for run in runs]
        batches = self._batches(own, Pass(batch_size), torch.Generator())
        return zip(runs, map(self._finished, batches), strict=True)

    def _read(self, how: Pass) -> Iterator[Batch]:
        if self._loader is not None:
            how = replace(
                how,
                batch_size=self._loader.batch_size or how.batch_size,
                shuffle=not isinstance(self._loader.sampler, SequentialSampler),
            )
        generator = torch.Generator().manual_seed(how.seed)
        own = [rows[how.own(len(rows))] for rows in self._batch_rows(how, generator)]
        return self._batches(own, how, generator)

    def _batches(self, own: Sequence[Tensor], how: Pass, generator: torch.Generator) -> Iterator[Batch]:
        for batch, rows in zip(self._fetched(own, how, generator), own, strict=True):
            require_finite(batch, rows, self._spec)
            yield batch

    def _fetched(self, own: Sequence[Tensor], how: Pass, generator: torch.Generator) -> Iterator[Batch]:
        """A Dataset's own code may not be safe in threads, so it runs in the caller's, or in the processes asked for."""
        listed = [rows.tolist() for rows in own]
        batches = SeededBatches(self._dataset, self._collate, listed, how.seed + (how.part << 32))
        if self._loader is not None:
            settings = settings_of(self._loader)
        elif how.workers and not isinstance(self._dataset, list | tuple):
            settings = {"num_workers": how.workers, "pin_memory": self._spec.device.type == "cuda"}
        else:
            threads = how.workers or default_threads(self._spec.device)
            return self._assembled(self._items(listed, batches.seed), threads)
        return fetched_by_workers(batches, settings, generator)

    def _items(self, listed: list[list[int]], seed: int) -> Iterator[list[Any]]:
        for number, rows in enumerate(listed):
            with seeded(seed, number):
                items = [self._dataset[row] for row in rows]
            yield items

    def _assembled(self, batches: Iterator[list[Any]], threads: int) -> Iterator[Batch]:
        """Any threads prepare the next batch, with the images that it has as paths or as PIL images."""
        spec = self._spec
        return map_ahead(
            lambda items: pinned(collated(spec, items, threads), spec.device), batches, min(threads, 1), 1
        )


class ThreadSafeData(DatasetData):
    """A Dataset that draws no random numbers, and that several threads may read at once."""

    def _fetched(self, own: Sequence[Tensor], how: Pass, generator: torch.Generator) -> Iterator[Batch]:
        threads, rows = how.workers or default_threads(self._spec.device), [each.tolist() for each in own]
        items = map_ahead(self._dataset.__getitem__, chain(*rows), threads, max([threads, *map(len, rows)]))
        return self._assembled((list(islice(items, len(each))) for each in rows), threads)


class _StreamedData(Data):
    """Data that comes in its own order. Only `take` and `hold_out` need random access."""

    def __init__(self, source: Iterable[Any], spec: DataSpec) -> None:
        self._source, self._spec = source, spec
        first = next(self._read(Pass(batch_size=1)), None)
        if first is None:
            raise no_examples()
        super().__init__(spec, labelled=first[1] is not None)

    def numbered(self, batch_size: int, turns: slice = slice(None)) -> Iterator[tuple[Sequence[int], Batch]]:
        def every_batch() -> Iterator[tuple[range, Batch]]:
            run = range(0)
            for batch in self.batches(batch_size):
                yield (run := range(run.stop, run.stop + len(tensors_in(batch)[0]))), batch

        return islice(every_batch(), turns.start, turns.stop, turns.step)

    def take(self, indices: Sequence[int] | Tensor) -> Data:
        return self._indexed.take(indices)

    def hold_out(self, fraction: float, seed: int) -> tuple[Data, Data]:
        return self._indexed.hold_out(fraction, seed)

    def _finite(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        seen = 0
        for batch in batches:
            rows = next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), 0)
            require_finite(batch, range(seen, seen + rows), self._spec)
            seen += rows
            yield batch

    @cached_property
    def _indexed(self) -> IndexedData:
        examples: list[Batch] = []
        used = 0
        for batch in self._read(Pass(batch_size=64)):
            tensors = tensors_in(batch)
            used += sum(tensor.nbytes for tensor in tensors)
            if used > MEMORY_BYTES and not isinstance(self._source, list | tuple):
                raise UQError(
                    f"A stream of over {MEMORY_BYTES / 2**30:g} GB cannot be split or resampled.",
                    "Give separate validation data, or a Dataset that can be indexed.",
                )
            examples += [_example(batch, row) for row in range(len(tensors[0]))]
        return DatasetData(examples, self._spec)


class IterableData(_StreamedData):
    """An IterableDataset of single examples."""

    @property
    def size(self) -> int | None:
        return _length(self._source)

    def batch_count(self, batch_size: int) -> int | None:
        return None if self.size is None else count_batches(self.size, batch_size)

    def _read(self, how: Pass) -> Iterator[Batch]:
        return _seeded_steps(lambda: self._finite(self._collated(how)), how)

    def _collated(self, how: Pass) -> Iterator[Batch]:
        batch_size, threads = how.batch_size, how.workers or default_threads(self._spec.device)
        stream = iter(self._source)
        items = list(islice(stream, batch_size))
        while items:
            following = list(islice(stream, batch_size))
            if len(following) == 1 < batch_size:
                items, following = items + following, []
            yield collated(self._spec, items, threads)
            items = following


class BatchedData(_StreamedData):
    """Ready-made batches, from a list or from a DataLoader over a stream."""

    @cached_property
    def size(self) -> int | None:
        if isinstance(self._source, list | tuple):
            return sum(
                len(tensors_in(batch)[0]) for batch in map(partial(as_batch, self._spec), self._source)
            )
        return None

    def batch_count(self, batch_size: int) -> int | None:
        return _length(self._source)

    def only_at(self, positions: Sequence[int]) -> Data:
        """A list stays in its batches, which may be padded to different lengths."""
        if not isinstance(self._source, list | tuple):
            return self.at(positions)
        wanted, batches = set(positions), []
        for run, batch in self.numbered(1):
            if rows := [row for row, position in enumerate(run) if position in wanted]:
                batches.append(_rows_of(batch, rows))
        return BatchedData(batches, self._spec)

    def hold_out(self, fraction: float, seed: int) -> tuple[Data, Data]:
        batches = (
            list(map(partial(as_batch, self._spec), self._source))
            if isinstance(self._source, list | tuple)
            else []
        )
        if len({tuple(tensor.shape[1:] for tensor in tensors_in(batch)) for batch in batches}) < 2:
            return super().hold_out(fraction, seed)
        # Batches that were padded to different lengths cannot be mixed, so they are held out whole.
        held, batches = held_out(len(batches), fraction, seed).tolist(), list(self._finite(batches))
        rest = [batch for batch, is_held in zip(batches, held, strict=True) if not is_held]
        return BatchedData(rest, self._spec), BatchedData(list(compress(batches, held)), self._spec)

    def _read(self, how: Pass) -> Iterator[Batch]:
        return _seeded_steps(lambda: self._finite(map(partial(as_batch, self._spec), self._source)), how)


class LoaderData(BatchedData):
    """A DataLoader that batches a map-style Dataset."""

    def __init__(self, loader: DataLoader, spec: DataSpec) -> None:
        self._loader = loader
        super().__init__(loader, spec)

    def _finite(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        try:
            yield from super()._finite(batches)
        except NotFinite as error:
            # The loader may shuffle, so the example is looked for in the order of its dataset.
            in_order = self._like_own(batch_size=_SEARCH_BATCH)
            for _ in self._through(in_order).take(self._rows).batches(_SEARCH_BATCH):
                pass
            remedy = "The dataset gave no such value when it was read again, so check its random transforms."
            raise NotFinite(error.cause, remedy) from error

    @cached_property
    def size(self) -> int:
        return len(self._rows)

    def numbered(self, batch_size: int, turns: slice = slice(None)) -> Iterator[tuple[Sequence[int], Batch]]:
        """Positions are those in its Dataset, since a shuffled loader has none of its own."""
        runs = list(BatchSampler(self._rows, self._loader.batch_size or batch_size, drop_last=False))[turns]
        loader = self._like_own(batch_sampler=runs)
        for run, batch in zip(
            runs,
            _seeded_steps(lambda: map(partial(as_batch, self._spec), loader), Pass(batch_size)),
            strict=True,
        ):
            require_finite(batch, run, self._spec)
            yield run, self._finished(batch)

    def at(self, positions: Sequence[int]) -> Data:
        return self._through(self._loader).take(positions)

    def _like_own(self, **batching: Any) -> DataLoader:
        own = self._loader
        return DataLoader(own.dataset, collate_fn=own.collate_fn, **batching, **settings_of(own))

    def _through(self, loader: DataLoader) -> DatasetData:
        """It reads nothing yet, since the dataset may work only in the loader's workers."""
        return DatasetData(loader.dataset, self._spec, loader, self.labelled)

    @cached_property
    def _rows(self) -> Sequence[int]:
        """What the sampler can draw: a loader may cover only one split of its dataset."""
        batcher: Any = self._loader.batch_sampler
        sampler = batcher.sampler if type(batcher) is BatchSampler else None
        if isinstance(sampler, SequentialSampler | RandomSampler | WeightedRandomSampler):
            return range(_length(self._loader.dataset) or 0)
        with seeded(0):
            batches = batcher if sampler is None else [sampler]
            return sorted({int(row) for batch in batches for row in batch})

    @cached_property
    def _indexed(self) -> IndexedData:
        if isinstance(self._loader.sampler, WeightedRandomSampler) or self._loader.batch_size is None:
            warn("Splitting or resampling this DataLoader leaves out its sampler: all examples count alike.")
        return self._through(self._loader).take(self._rows)


def loader_data(loader: DataLoader, spec: DataSpec) -> Data:
    if isinstance(loader.sampler, DistributedSampler) and distributed.processes() > 1:
        raise UQError(
            "The DataLoader has a DistributedSampler, and the examples would be shared out a second time.",
            "Pass its Dataset, or a DataLoader over all of it.",
        )
    streamed = isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None
    if not spec.reader.stacks and loader.collate_fn is default_collate:
        # The default would turn the examples' own structures inside out.
        loader = copy(loader)
        loader.collate_fn = partial(collated, spec)
    return BatchedData(loader, spec) if streamed else LoaderData(loader, spec)


def _example(batch: Batch, row: int) -> Batch:
    return map_tensors(lambda tensor: tensor[row], batch)


def _listed_classes(dataset: Any) -> Tensor | None:
    """The labels that torchvision's datasets list, which make stratifying cheap."""
    targets = getattr(dataset, "targets", None)
    if isinstance(targets, list) and all(isinstance(target, int) for target in targets):
        return torch.tensor(targets)
    return targets if isinstance(targets, Tensor) else None


def _length(source: Any) -> int | None:
    try:
        return len(source) if isinstance(source, Sized) else None
    except TypeError:  # A DataLoader over a stream has the method, but no length.
        return None


def _seeded_steps(start: Callable[[], Iterator[Batch]], how: Pass) -> Iterator[Batch]:
    with seeded(how.seed):
        stream = start()
    for number in count(1):
        with seeded(how.seed, number):
            batch = next(stream, None)
        if batch is None:
            return
        yield batch if how.parts == 1 else _rows_of(batch, how.own(len(tensors_in(batch)[0])))


def _rows_of(batch: Batch, rows: slice | list[int]) -> Batch:
    size = len(tensors_in(batch)[0])
    return map_tensors(lambda t: t[rows] if t.ndim and len(t) == size else t, batch)
