"""The Gaussian around the network's mean output."""

from dataclasses import dataclass

import torch
from torch import Tensor

from uqconvert.inference.noise import seeded_generator
from uqconvert.methods.moments.gaussian import Gaussian
from uqconvert.tasks.prediction import Spread


@dataclass(frozen=True)
class OutputSpread(Spread):
    """Outputs of a last linear layer are correlated through its weights; any others are independent."""

    output: Gaussian
    draws: int
    key: tuple[int, int]
    per_input: bool

    def variance(self) -> Tensor:
        return self.output.var_

    def covariance(self) -> Tensor:
        if self.output.mixing is None:
            return super().covariance()
        weight, feature_var = self.output.mixing
        rows = self._rescaling()[:, :, None] * weight
        return (rows * feature_var[:, None]) @ rows.mT

    def deviations(self) -> Tensor:
        if self.output.mixing is None:
            return self._scaled_noise(self.output.var_)
        weight, feature_var = self.output.mixing
        return (self._scaled_noise(feature_var) @ weight.T) * self._rescaling()

    def _rescaling(self) -> Tensor:
        """What takes the last layer's plain variance to the corrected one."""
        assert self.output.mixing is not None
        weight, feature_var = self.output.mixing
        return _root(self.output.var_) / _root(feature_var @ weight.square().T)

    def _scaled_noise(self, var: Tensor) -> Tensor:
        """In pairs of opposite sign, which cancel the first-order error of an average."""
        shape = ((self.draws + 1) // 2, len(var) if self.per_input else 1, *var.shape[1:])
        generator = seeded_generator(*self.key, "moments", device=var.device)
        noise = torch.randn(shape, generator=generator, device=var.device).to(var.dtype)
        return torch.stack([noise, -noise], 1).flatten(0, 1)[: self.draws] * _root(var)


def _root(var: Tensor) -> Tensor:
    """With a finite gradient at zero."""
    return var.clamp_min(1e-30).sqrt()
