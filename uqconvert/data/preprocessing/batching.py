"""Batch examples by length, and give their results back in the examples' own order."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

from uqconvert.data.preprocessing.base import Preprocessing

T = TypeVar("T")
_BATCHES_SORTED_TOGETHER = 64


def runs_to_sort(preprocessing: Preprocessing, examples: Iterable[T], batch_size: int) -> Iterator[list[T]]:
    """Runs of the examples: long ones where they differ in length, and otherwise one batch each."""
    size, rest = batch_size * (_BATCHES_SORTED_TOGETHER if preprocessing.batch_size else 1), iter(examples)
    return iter(lambda: list(islice(rest, size)), [])


def by_length(
    preprocessing: Preprocessing,
    examples: Sequence[Any],
    batch_size: int,
    answer: Callable[[list[int], Any], Sequence[T]],
) -> list[T]:
    """`answer` takes some positions and their batch, and gives one result for each."""
    order = sorted(range(len(examples)), key=lambda at: preprocessing.length(examples[at]))
    results: dict[int, T] = {}
    for start in range(0, len(order), batch_size):
        positions = order[start : start + batch_size]
        batch = preprocessing.batch([examples[at] for at in positions])
        results.update(zip(positions, answer(positions, batch), strict=True))
    return [results[at] for at in range(len(examples))]
