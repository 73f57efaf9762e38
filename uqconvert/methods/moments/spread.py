"""The distribution around the network's mean output.

It is Gaussian, but for the share of a dropout just before the last layer, which keeps its two values: a Gaussian
would miss the rare loss of a strong feature.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from uqconvert.engine.draws import Spread
from uqconvert.engine.noise import drawn, seeded_generator
from uqconvert.methods.moments.gaussian import Gaussian

# Keeps the scale of a share that is zero finite.
_TINY = 1e-14


@dataclass(frozen=True)
class OutputSpread(Spread):
    """Outputs of a last linear layer are correlated through its weights; any others are independent.

    The noise of a dropout just before that layer keeps its two values. A Gaussian would miss the rare loss of
    a strong feature, and with it much of the mutual information.
    """

    output: Gaussian
    draws: int
    key: tuple[int, int]
    per_input: bool
    # Then all tokens get the same noise, so that padding cannot change it.
    per_token: bool = False

    def variance(self) -> Tensor:
        return self.output.var_

    def covariance(self) -> Tensor:
        if self.output.mixing is None:
            return super().covariance()
        weight, features = self.output.mixing
        fresh, inherited, scale = self._shares(weight, features)
        rows = scale[:, :, None] * weight
        return (weight * fresh[:, None]) @ weight.T + (rows * inherited[:, None]) @ rows.mT

    def deviations(self) -> Tensor:
        generator = seeded_generator(*self.key, "moments")
        if self.output.mixing is None:
            return self._normal(self.output.var_, generator)
        weight, features = self.output.mixing
        fresh, inherited, scale = self._shares(weight, features)
        deviations = (self._normal(inherited, generator) @ weight.T) * scale
        if features.drop_rate is None:
            return deviations
        noise = self._two_valued(fresh, features.drop_rate, generator)
        size = _root(fresh)
        return deviations + (noise * size.where(features.mean_ >= 0, -size)) @ weight.T

    def _shares(self, weight: Tensor, features: Gaussian) -> tuple[Tensor, Tensor, Tensor]:
        """The features' variance from dropout and from before it, and what corrects the second at the output."""
        fresh = torch.zeros_like(features.var_) if features.drop_rate is None else features.fresh
        assert fresh is not None
        inherited, squared = (features.var_ - fresh).clamp_min(0) + _TINY, weight.square().T
        return fresh, inherited, _root(self.output.var_ - fresh @ squared) / _root(inherited @ squared)

    def _shape(self, draws: int, like: Tensor) -> tuple[int, ...]:
        sizes = (1, *like.shape[2:]) if self.per_token else like.shape[1:]
        return draws, len(like) if self.per_input else 1, *sizes

    def _normal(self, var: Tensor, generator: torch.Generator) -> Tensor:
        """In pairs of opposite sign, which cancel the first-order error of an average."""
        noise = drawn(torch.randn, self._shape((self.draws + 1) // 2, var), generator, var.device)
        return torch.stack([noise, -noise], 1).flatten(0, 1)[: self.draws].to(var.dtype) * _root(var)

    def _two_valued(self, like: Tensor, rate: Tensor, generator: torch.Generator) -> Tensor:
        """Mean 0 and variance 1. It is stratified: each feature is dropped in its share of the draws."""
        uniform = drawn(torch.rand, self._shape(self.draws + 1, like), generator, like.device)
        kept = (uniform[1:].argsort(0) + uniform[0]) / self.draws >= rate
        return (kept.to(like.dtype) - (1 - rate)) / (rate * (1 - rate)).sqrt()


def _root(var: Tensor) -> Tensor:
    """The square root, with a finite gradient at zero."""
    return var.clamp_min(1e-30).sqrt()
