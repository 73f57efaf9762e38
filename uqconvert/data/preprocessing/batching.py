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
    named: Sequence[tuple[str, Any]],
    batch_size: int,
    answer: Callable[[list[tuple[str, Any]], Any], Sequence[T]],
) -> list[T]:
    """`answer` takes some of the named examples and their batch, and gives one result for each."""
    order = sorted(range(len(named)), key=lambda at: preprocessing.length(named[at][1]))
    results: dict[int, T] = {}
    for start in range(0, len(order), batch_size):
        some = [named[at] for at in order[start : start + batch_size]]
        batch = preprocessing.batch([example for _, example in some])
        results.update(zip(order[start : start + batch_size], answer(some, batch), strict=True))
    return [results[at] for at in range(len(named))]
