"""A duo under `mean_draws`: the source goes first, and only the inputs that it leaves unsettled meet the partner."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from uqconvert.engine.draws import Draws
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.sampler import Request
from uqconvert.engine.views import view_by_view
from uqconvert.methods.duo.pair import summed, times
from uqconvert.model.adaptive import DrawSome, LaterDraws, Rows, Stages
from uqconvert.model.uncertain import UncertainModel


class _Duo(Protocol):
    first: UncertainModel
    weights: Tensor
    scales: Tensor

    def source_draws(self, inputs: Inputs, request: Request) -> Iterator[Draws]: ...

    def combined(self, draws: Iterable[Draws]) -> Tensor: ...

    def source_logits(self, inputs: Inputs, request: Request) -> Tensor: ...

    def partner_logits(self, inputs: Inputs, request: Request) -> Tensor: ...


class _DuoStages(Stages):
    """The later draws are those of `source`, and then the `partner`'s logits."""

    def __init__(self, duo: _Duo, source: LaterDraws, partner: DrawSome, count: int) -> None:
        self.duo, self.source, self.partner = duo, source, partner
        self.few, self.count = source.few, count

    def first(self, inputs: Inputs, request: Request) -> list[Draws]:
        return self.source.first(inputs, request)

    def later(self, inputs: Inputs, request: Request) -> list[Draws]:
        return [*self.source.later(inputs, request), *self.partner(inputs, request)]

    def every(self, inputs: Inputs, request: Request) -> tuple[list[Draws], list[Draws]]:
        first, later = self.source.every(inputs, request)
        return first, [*later, *self.partner(inputs, request)]

    def _summed(self, source: Tensor, partner: Draws | None, pair: Tensor, rows: Rows) -> Draws:
        """A settled input has the `source`'s logits at its own temperature, and the uncertainty of `pair`."""
        scale = self.duo.scales[0]
        if partner is None:
            return summed(scale * source, scale * pair)
        both = torch.stack([source, rows.merged(source, partner.outputs.reshape(-1, *source.shape[1:]))])
        return summed(
            rows.chosen(times(self.duo.weights, both).sum(0), scale * source),
            rows.chosen(times(self.duo.scales, both), scale * pair, axis=1),
        )


class LaterDrawsAndPartner(_DuoStages):
    """For a source with draws or views of its own. The partner's pass counts as one more draw."""

    def __init__(self, duo: _Duo) -> None:
        source = LaterDraws(duo.source_draws, duo.first.count())
        super().__init__(duo, source, _as_draws(duo.partner_logits), source.count + 1)

    def finished(self, first: list[Draws], later: list[Draws], rows: Rows) -> Iterator[Draws]:
        source, each = self.duo.combined(self.source.finished(first, later[:-1], rows)), len(first) // 2
        pair = torch.stack([self.duo.combined(first[:each]), self.duo.combined(first[each:])])
        yield self._summed(source, later[-1] if later else None, pair, rows)


class LaterPartner(_DuoStages):
    """The source's whole prediction is one draw. With a number of `views`, each of them goes through both networks."""

    def __init__(self, duo: _Duo, views: int | None) -> None:
        source, partner = (_as_draws(each, views) for each in (duo.source_logits, duo.partner_logits))
        super().__init__(duo, LaterDraws(source, views or 1), partner, views or 2)

    def finished(self, first: list[Draws], later: list[Draws], rows: Rows) -> Iterator[Draws]:
        views = self.source.count
        for view in range(views):
            source = first[view % self.few].outputs[0]
            if later and view >= self.few:
                source = rows.merged(source, later[view - self.few].outputs[0])
            yield self._summed(
                source, later[view - views] if later else None, torch.stack([source] * 2), rows
            )


def _as_draws(logits: Callable[[Inputs, Request], Tensor], views: int | None = None) -> DrawSome:
    def once(inputs: Inputs, request: Request) -> Iterator[Draws]:
        yield Draws(logits(inputs, request)[None])

    return once if views is None else partial(view_by_view, once, views)
