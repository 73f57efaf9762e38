"""Cut texts that are longer than the network into overlapping windows, and join what it gives for them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

# Neighbours share at least this part of a window, so each token is tagged with half of that on both sides.
_OVERLAP = 1 / 4


@dataclass(frozen=True)
class Windows:
    """Window w holds the `columns[w]` of the text `rows[w]`, and -1 stands for padding. A short text has one window.

    Of the windows that hold a token, the one that has it farthest from its edge `owns` it.
    """

    shape: tuple[int, int]
    rows: Tensor
    columns: Tensor
    owns: Tensor
    # The value that pads each of the network's inputs.
    pads: Mapping[str, int]

    @classmethod
    def of(
        cls, real: Tensor, length: int, markup: tuple[int, int], pads: Mapping[str, int], side: str
    ) -> "Windows":
        """`real` is [texts, tokens]. Each window has `length` tokens, of which `markup` open and close every text."""
        rows, columns, owns = [], [], []
        for row, own in enumerate(real.cpu()):
            places = own.nonzero()[:, 0].tolist() or [0]
            for held, owned in _windows(range(places[0], places[-1] + 1), length, *markup):
                padding = [-1] * (length - len(held))
                rows.append(row)
                columns.append(held + padding if side == "right" else padding + held)
                owns.append([column in owned for column in columns[-1]])
        rows_, columns_, owns_ = (torch.tensor(each, device=real.device) for each in (rows, columns, owns))
        return cls((real.shape[0], real.shape[1]), rows_, columns_, owns_, pads)

    def cut(self, values: Tensor, pad: float = 0) -> Tensor:
        """[windows, length, ...] from [texts, tokens, ...]."""
        return _filled(values[self.rows[:, None], self.columns], self.columns >= 0, pad)

    def inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: self.cut(value, self.pads.get(name, 0)) if self.fits(value) else value
            for name, value in batch.items()
        }

    def targets(self, targets: Any, ignored: int) -> Any:
        """Each token's target counts once."""
        return _filled(self.cut(targets), self.owns, ignored) if self.fits(targets) else targets

    def fits(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.shape[:2] == self.shape

    def joined(self, values: Tensor, axis: int = 0) -> Tensor:
        """[texts, tokens] in place of [windows, length] at `axis`. Padding gets the values of its text's first window."""
        length = self.columns.shape[1]
        firsts = torch.searchsorted(self.rows, torch.arange(self.shape[0], device=self.rows.device))
        source = (firsts * length)[:, None].repeat(1, self.shape[1])
        window, place = self.owns.nonzero().T
        source[self.rows[window], self.columns[window, place]] = window * length + place
        return values.flatten(axis, axis + 1).index_select(axis, source.flatten()).unflatten(axis, self.shape)

    def mean(self, values: Tensor) -> Tensor:
        """[texts, width] from [windows, width], weighted by the tokens that each owns."""
        weights = self.owns.sum(1, keepdim=True).to(values.dtype)
        counts = self.rows.bincount().tolist()
        parts = zip(values.split(counts), weights.split(counts), strict=True)
        return torch.stack([(own * (weight / weight.sum())).sum(0) for own, weight in parts])

    def most(self, values: Tensor) -> Tensor:
        """[texts] from [windows]."""
        return values.new_zeros(self.shape[0]).scatter_reduce(0, self.rows, values, "amax")


def _filled(values: Tensor, kept: Tensor, other: float) -> Tensor:
    return values.masked_fill(~kept.view(*kept.shape, *[1] * (values.ndim - 2)), other)


def _windows(text: range, length: int, opening: int, closing: int) -> list[tuple[list[int], range]]:
    """A tagger's windows, which are full and evenly spaced."""
    if len(text) <= length:
        return [(list(text), text)]
    body, room = text[opening : len(text) - closing], max(length - opening - closing, 1)
    steps = math.ceil((len(body) - room) / (room - int(room * _OVERLAP)))
    starts = [body.start + (len(body) - room) * step // steps for step in range(steps + 1)]
    return list(windows_at(starts, room, body, text))


def windows_at(
    starts: Sequence[int], room: int, body: range, text: range
) -> Iterator[tuple[list[int], range]]:
    """The positions that each window holds, and those that it owns: up to the middle of its overlap with the next.

    It holds `room` tokens of the `body` from its start, between those of `text` that stand before and after the body.
    """
    edges = [text.start, *((earlier + room + later) // 2 for earlier, later in pairwise(starts)), text.stop]
    before, after = range(text.start, body.start), range(body.stop, text.stop)
    for start, owned in zip(starts, pairwise(edges), strict=True):
        yield [*before, *range(start, min(start + room, body.stop)), *after], range(*owned)
