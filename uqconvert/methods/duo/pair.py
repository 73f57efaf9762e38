"""A duo's draw: the weighted sum of two networks' logits, with each network's own logits around it."""

from dataclasses import dataclass

from torch import Tensor

from uqconvert.engine.draws import Draws, Spread


@dataclass(frozen=True)
class _Pair(Spread):
    offsets: Tensor

    def variance(self) -> Tensor:
        return self.offsets.square().mean(0)

    def deviations(self) -> Tensor:
        return self.offsets

    def mean_logits(self, logits: Tensor, temperature: float) -> Tensor:
        return logits / temperature


def summed(total: Tensor, pair: Tensor) -> Draws:
    """A draw that predicts `total`, [batch, ...], and whose epistemic uncertainty is that of `pair`, [2, batch, ...]."""
    return Draws(total[None], spread=_Pair(pair - total))


def times(factors: Tensor, both: Tensor) -> Tensor:
    """`factors` is [2], and `both` is [2, batch, ...]."""
    return factors.to(both.dtype).view(2, *[1] * (both.ndim - 1)) * both
