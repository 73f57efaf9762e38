"""Read a user's Dataset in worker processes, with random transforms that a seed decides."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from uqconvert.data.base import (
    Batch,
)
from uqconvert.data.collating import (
    Collate,
)
from uqconvert.data.prefetching import pin
from uqconvert.errors import UQError, brief

# What a loader that is made in place of a user's takes from it.
_LOADER_SETTINGS = (
    "num_workers",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "timeout",
    "pin_memory",
)


@dataclass(frozen=True)
class _Fetched:
    """What a worker sends. A DataLoader would pin tuples into lists, and bury our errors in a traceback."""

    outcome: Batch | UQError

    def pin_memory(self) -> "_Fetched":
        return _Fetched(pin(self.outcome))

    def get(self) -> Batch:
        if isinstance(self.outcome, UQError):
            # A copy, since a cycle through its traceback would keep the workers alive.
            raise copy(self.outcome)
        return self.outcome


@dataclass(frozen=True)
class SeededBatches:
    """Each batch seeds the dataset's random transforms itself, so it is the same in any worker."""

    dataset: Any
    collate: Collate
    rows: list[list[int]]
    seed: int

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, number: int) -> _Fetched:
        try:
            with seeded(self.seed, number):
                return _Fetched(self.collate([self.dataset[row] for row in self.rows[number]]))
        except UQError as error:
            return _Fetched(error)


def fetched_by_workers(
    batches: SeededBatches, settings: dict[str, Any], generator: torch.Generator
) -> Iterator[Batch]:
    """The batches in order, from a DataLoader with these `settings`."""
    settings = settings | {"worker_init_fn": partial(_start_worker, settings.get("worker_init_fn"))}
    loader = DataLoader(cast(Any, batches), None, collate_fn=_same, generator=generator, **settings)
    return (fetched.get() for fetched in _started(loader))


def _same(fetched: Any) -> Any:
    return fetched


def settings_of(loader: DataLoader) -> dict[str, Any]:
    return {name: getattr(loader, name) for name in _LOADER_SETTINGS}


def _start_worker(own_start: Callable[[int], None] | None, worker: int) -> None:
    """The user's code looks for its own dataset in the worker's info, which is frozen."""
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if own_start is not None:
        own_start(worker)


def _started(loader: DataLoader) -> Iterator[Any]:
    try:
        return iter(loader)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        if "pickle" not in str(error) and "local object" not in str(error):
            raise
        raise UQError(
            f"The dataset cannot be sent to worker processes: {brief(error)}.",
            "Define its class and its transforms at the top of a module, with no lambda, or use 0 workers.",
        ) from error


@contextmanager
def seeded(seed: int, step: int = 0) -> Iterator[None]:
    """Seed the global generators that a user's transforms draw from, then put them back."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    for_torch, for_numpy, for_python = np.random.SeedSequence([seed % 2**64, step]).generate_state(3).tolist()
    torch.default_generator.manual_seed(for_torch)
    np.random.seed(for_numpy)
    random.seed(for_python)
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
