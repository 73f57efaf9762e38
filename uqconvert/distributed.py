"""What changes when torchrun has started several processes. With one, every function here is the identity."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from uqconvert.errors import UQError

Value = TypeVar("Value")


def processes() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if processes() > 1 else 0


def uses_nccl() -> bool:
    return processes() > 1 and "nccl" in dist.get_backend()


def take_own_gpu() -> None:
    """Every process starts on GPU 0. One that the user has moved elsewhere stays there."""
    if torch.cuda.current_device() == 0:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


@contextmanager
def joined() -> Iterator[None]:
    """Join the processes that torchrun describes in the environment, each on its own GPU if there are any."""
    if torch.cuda.is_available():
        take_own_gpu()
    # Imported later, it would keep the group in default arguments, and gloo's threads could then abort the exit.
    importlib.import_module("torch.distributed.nn")
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    # In torch 2.8, gloo's C++ code greets on standard output, which is for results.
    output = os.dup(1)
    try:
        os.dup2(2, 1)
        dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo")
    finally:
        os.dup2(output, 1)
        os.close(output)
    try:
        yield
    finally:
        dist.destroy_process_group()


def gathered(value: Value) -> list[Value]:
    """Each process's value, in the order of their ranks."""
    values: list[Any] = [value] * processes()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def stacked(own: Tensor) -> Tensor:
    """Each process's tensor, [processes, ...], in one exchange. `gathered` takes two, and pickles."""
    rows = own.new_zeros(processes(), *own.shape)
    rows[rank()] = own
    if len(rows) > 1:
        dist.all_reduce(rows)
    return rows


def own_turns() -> slice:
    return slice(rank(), None, processes())


def in_turn(own: Iterator[Value]) -> Iterator[Value]:
    """The whole of a stream, in order, of which each process makes its `own_turns`. Bad input stops them all."""
    if processes() == 1:
        yield from own
        return
    while True:
        made, fault = [], None
        try:
            made = list(islice(own, 1))
        except UQError as error:
            fault = error.cause, error.remedy
        turns = gathered((made, fault))
        for values, fault in turns:
            if fault is not None:
                raise UQError(*fault)
            yield from values
        if not any(values for values, _ in turns):
            return


def agreed(value: Value) -> Value:
    """The first process's value. Processes that decided differently would wait for each other for ever."""
    values = [value]
    if processes() > 1:
        dist.broadcast_object_list(values)
    return values[0]


def mean_over_processes(value: Tensor) -> Tensor:
    if processes() == 1:
        return value
    total = value.detach().clone()
    dist.all_reduce(total)
    return total / processes()


@dataclass(frozen=True)
class Shard:
    """This process holds `rows` of a training batch of `total`, from `start` on."""

    start: int
    rows: int
    total: int


_shard: ContextVar[Shard | None] = ContextVar("shard", default=None)
current_shard = _shard.get


@contextmanager
def sharing_batch(rows: int, device: torch.device) -> Iterator[None]:
    counts = stacked(torch.full((), rows, device=device)).tolist()
    token = _shard.set(Shard(sum(counts[: rank()]), rows, sum(counts)))
    try:
        yield
    finally:
        _shard.reset(token)


def batch_mean(total: Tensor, weight: Tensor | float) -> Tensor:
    """`total / weight`. Within `sharing_batch`, what makes the mean over processes that of the whole batch."""
    weight = weight.to(total) if isinstance(weight, Tensor) else total.new_full((), weight)
    return total / (weight if current_shard() is None else mean_over_processes(weight)).clamp_min(1e-6)
