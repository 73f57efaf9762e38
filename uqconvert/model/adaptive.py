"""Give every input a first stage of work, and the rest only to the inputs that it leaves unsettled."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from uqconvert.engine.draws import Draws, Spread, joined
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.sampler import Request, Sampler
from uqconvert.engine.trunk_cache import TrunkCache, active_cache, using
from uqconvert.tasks import Task

FIRST_DRAWS = 2
DrawSome = Callable[[Inputs, Request], Iterator[Draws]]


@dataclass(frozen=True)
class Rows:
    """The inputs that get the later draws. Those draws hold the rows `index` or, if that is None, every row."""

    unsettled: Tensor
    index: Tensor | None

    def merged(self, base: Tensor, later: Tensor, axis: int = 0) -> Tensor:
        if self.index is not None:
            return base.index_copy(axis, self.index, later)
        return self.chosen(later, base, axis)

    def chosen(self, unsettled: Tensor, settled: Tensor, axis: int = 0) -> Tensor:
        """Both hold every row."""
        return torch.where(self.unsettled.view(-1, *[1] * (settled.ndim - axis - 1)), unsettled, settled)


class Stages(ABC):
    """A prediction's work in two parts. The first is `few` draws, and with the later one there are `count`."""

    few: int
    count: int

    @abstractmethod
    def first(self, inputs: Inputs, request: Request) -> list[Draws]: ...

    @abstractmethod
    def later(self, inputs: Inputs, request: Request) -> list[Draws]:
        """It needs nothing of the first stage, so `inputs` may be any rows of the batch."""

    def every(self, inputs: Inputs, request: Request) -> tuple[list[Draws], list[Draws]]:
        """Both stages for every row."""
        return self.first(inputs, request), self.later(inputs, request)

    @abstractmethod
    def finished(self, first: list[Draws], later: list[Draws], rows: Rows) -> Iterator[Draws]:
        """The draws of the whole batch. `later` is empty if every input is settled."""


class StagedSampler(Sampler):
    """A sampler that can skip more than draws."""

    @abstractmethod
    def stages(self, request: Request, views: bool) -> Stages: ...


@dataclass
class LaterDraws(Stages):
    """A settled input repeats its first draws in place of the later ones, so every batch has the same form."""

    draw: DrawSome
    count: int

    def __post_init__(self) -> None:
        self.few = min(FIRST_DRAWS, self.count)

    def first(self, inputs: Inputs, request: Request) -> list[Draws]:
        return single_draws(self.draw(inputs, replace(request, only=range(self.few))))

    def later(self, inputs: Inputs, request: Request) -> list[Draws]:
        rest = replace(request, only=range(self.few, self.count), features=None)
        return single_draws(self.draw(inputs, rest)) if self.count > self.few else []

    def every(self, inputs: Inputs, request: Request) -> tuple[list[Draws], list[Draws]]:
        """From one call, so that the trunk runs once."""
        made = single_draws(self.draw(inputs, request))
        cut = len(made) // self.count * self.few
        return made[:cut], made[cut:]

    def finished(self, first: list[Draws], later: list[Draws], rows: Rows) -> Iterator[Draws]:
        each, others = len(first) // self.few, self.count - self.few
        yield from first
        for index in range(each * others):
            # An odd last draw is given twice at half the weight, so that both first draws count the same.
            halves = 2 if others % 2 and index >= each * (others - 1) else 1
            for half in range(halves):
                base = first[(index + half * each) % len(first)]
                filled = _filled(base, later[index], rows) if later else base
                yield replace(filled, weight=base.weight / halves)

    def saves_work(self, inputs: Inputs, request: Request) -> bool:
        """Whether there are later draws, and all are made one by one and count the same."""
        first, every = self.first(inputs, request), single_draws(self.draw(inputs, request))
        weights = [chunk.weight for chunk in first[: len(first) // self.few]]
        return self.count > self.few and [chunk.weight for chunk in every] == weights * self.count


def single_draws(chunks: Iterable[Draws]) -> list[Draws]:
    return [replace(chunk, outputs=outputs) for chunk in chunks for outputs in chunk.outputs.split(1)]


def unsettledness(task: Task, first: list[Draws]) -> Tensor:
    """`task` is uncalibrated, so that the temperature can be fitted under the rule."""
    return task.uncertainty(task.combine(joined(first)))


def draws_as_needed(
    stages: Stages, inputs: Inputs, request: Request, task: Task, exporting: bool = False
) -> Iterator[Draws]:
    """With `exporting` it makes every draw and chooses by `where`, which an ONNX export turns into a branch."""
    assert request.settled_below is not None
    with using(None if exporting else active_cache() or TrunkCache()):
        first, later = stages.every(inputs, request) if exporting else (stages.first(inputs, request), [])
        unsettled = unsettledness(task, first) > request.settled_below
        rows = Rows(unsettled, None if exporting else unsettled.nonzero()[:, 0])
        if rows.index is not None and len(rows.index):
            later = stages.later(inputs.rows(rows.index), request)
    taken = torch.where(unsettled, stages.count, stages.few)
    return (replace(chunk, taken=taken) for chunk in stages.finished(first, later, rows))


def _filled(base: Draws, some: Draws, rows: Rows) -> Draws:
    spread = _FilledSpread(base.spread, some.spread, rows) if base.spread and some.spread else None
    return replace(base, outputs=rows.merged(base.outputs, some.outputs, 1), spread=spread)


@dataclass(frozen=True)
class _FilledSpread(Spread):
    base: Spread
    some: Spread
    rows: Rows

    def variance(self) -> Tensor:
        return self.rows.merged(self.base.variance(), self.some.variance())

    def covariance(self) -> Tensor:
        return self.rows.merged(self.base.covariance(), self.some.covariance())

    def deviations(self) -> Tensor:
        return self.rows.merged(self.base.deviations(), self.some.deviations(), 1)

    def mean_logits(self, logits: Tensor, temperature: float) -> Tensor | None:
        own = logits if self.rows.index is None else logits[self.rows.index]
        base, some = self.base.mean_logits(logits, temperature), self.some.mean_logits(own, temperature)
        return None if base is None or some is None else self.rows.merged(base, some)
