"""Give every input two draws, and the others only to the inputs that those leave unsettled."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from uqconvert.graph.inputs import Inputs
from uqconvert.inference.sampler import Request
from uqconvert.inference.trunk_cache import TrunkCache, active_cache, using
from uqconvert.tasks import Task
from uqconvert.tasks.prediction import Draws, Spread, joined

FIRST_DRAWS = 2
DrawSome = Callable[[Inputs, Request], Iterator[Draws]]


def single_draws(chunks: Iterable[Draws]) -> list[Draws]:
    return [replace(chunk, outputs=outputs) for chunk in chunks for outputs in chunk.outputs.split(1)]


def unsettledness(task: Task, first: list[Draws]) -> Tensor:
    """`task` is uncalibrated, so that the temperature can be fitted under the rule."""
    return task.scorer.uncertainty(task.likelihood.combine(joined(first)))


def draws_as_needed(
    draw: DrawSome, inputs: Inputs, request: Request, count: int, task: Task
) -> Iterator[Draws]:
    """A settled input repeats its first draws in place of the later ones, so every batch has the same form."""
    assert request.settled_below is not None
    cache = active_cache() or TrunkCache()
    with using(cache):
        first = single_draws(draw(inputs, replace(request, only=range(FIRST_DRAWS))))
        unsettled = unsettledness(task, first) > request.settled_below
        rows, later = unsettled.nonzero()[:, 0], []
        if len(rows):
            rest = replace(request, only=range(FIRST_DRAWS, count), features=None)
            later = single_draws(draw(inputs.rows(rows), rest))
    taken, each = torch.where(unsettled, count, FIRST_DRAWS), len(first) // FIRST_DRAWS
    yield from (replace(chunk, taken=taken) for chunk in first)
    for index in range(each * (count - FIRST_DRAWS)):
        # An odd last draw is given twice at half the weight, so that both first draws count the same.
        halves = 2 if count % 2 and index >= each * (count - FIRST_DRAWS - 1) else 1
        for half in range(halves):
            base = first[(index + half * each) % len(first)]
            yield replace(_filled(base, later[index], rows) if later else base, weight=base.weight / halves)


def _filled(base: Draws, some: Draws, rows: Tensor) -> Draws:
    spread = _FilledSpread(base.spread, some.spread, rows) if base.spread and some.spread else None
    return replace(base, outputs=base.outputs.index_copy(1, rows, some.outputs), spread=spread)


@dataclass(frozen=True)
class _FilledSpread(Spread):
    base: Spread
    some: Spread
    rows: Tensor

    def variance(self) -> Tensor:
        return self.base.variance().index_copy(0, self.rows, self.some.variance())

    def covariance(self) -> Tensor:
        return self.base.covariance().index_copy(0, self.rows, self.some.covariance())

    def deviations(self) -> Tensor:
        return self.base.deviations().index_copy(1, self.rows, self.some.deviations())

    def mean_logits(self, logits: Tensor, temperature: float) -> Tensor | None:
        base, some = (
            self.base.mean_logits(logits, temperature),
            self.some.mean_logits(logits[self.rows], temperature),
        )
        return None if base is None or some is None else base.index_copy(0, self.rows, some)
