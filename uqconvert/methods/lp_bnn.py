"""LP-BNN (Franchi et al., 2023): BatchEnsemble whose r passes through a small VAE in each layer.

    h = relu(Enc (r_m - 1));    mu, log v = two linear maps of h
    z = mu + sqrt(v) * eps;     rhat = 1 + Dec z
    layer term = mean((rhat - r)^2) + 0.5 * sum(mu^2 + v - log v - 1)
    loss = task loss + vae_weight * (sum of the layer terms) / (layers + 1)

The encoder starts at the prior, so with noise off the model is the source. The decoder is linear, so the
reconstruction term is its exact mean over z.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.graph.plan import Edit
from uqconvert.engine.noise import Draw, Variation
from uqconvert.engine.sampler import Criterion, NetworkSampler, Sampler
from uqconvert.hardware import without_autocast
from uqconvert.methods.batch_ensemble import BatchEnsemble
from uqconvert.methods.shared.rank_one import Factors
from uqconvert.options import documented, option

_DRAWS_PER_MEMBER = 2


class LatentFactors(Factors):
    """rhat = 1 + Dec z, with z from the encoding of r. It starts at the prior, where rhat has mean 1."""

    def __init__(
        self, layer: nn.Module, members: int, spread: float, biased: bool, site: str, latent: int
    ) -> None:
        super().__init__(layer, members, spread, biased)
        self.site, inputs = site, self.r_offset.shape[1]
        self.encoder = nn.Linear(inputs, latent)
        self.to_mean, self.to_log_variance = nn.Linear(latent, latent), nn.Linear(latent, latent)
        self.decoder = nn.Linear(latent, inputs)
        for zero in (*self.to_mean.parameters(), *self.to_log_variance.parameters(), self.decoder.bias):
            nn.init.zeros_(zero)
        nn.init.normal_(self.decoder.weight, std=spread / math.sqrt(latent))

    def posterior(self, r_offset: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and log variance of z."""
        hidden = self.encoder(r_offset).relu()
        return self.to_mean(hidden), self.to_log_variance(hidden)

    def input_offset(self, draw: Draw | None) -> Tensor:
        # In bfloat16 the factors would be coarser than their noise.
        with without_autocast(self.r_offset.device.type):
            if draw is None:
                return self.decoder(self.posterior(self.r_offset)[0].mean(0))
            mean, log_variance = self.posterior(draw.select(self.r_offset))
            return self.decoder(mean + (log_variance / 2).exp() * draw.normal(self.site, mean.shape, mean))

    def penalty(self) -> Tensor:
        """Reconstruction plus KL. The decoder is linear, so the first has a closed-form mean over z."""
        mean, log_variance = self.posterior(self.r_offset)
        variance = log_variance.exp()
        error = (self.decoder(mean) - self.r_offset).square() + variance @ self.decoder.weight.square().T
        return error.mean() + 0.5 * (mean.square() + variance - log_variance - 1).sum()


class LatentSampler(NetworkSampler):
    vae_weight: float

    def loss(self, inputs: Inputs, criterion: Criterion) -> Tensor:
        layers = [module for module in self.modules() if isinstance(module, LatentFactors)]
        with without_autocast(layers[0].r_offset.device.type):
            penalty = torch.stack([layer.penalty() for layer in layers]).sum() / (len(layers) + 1)
        return super().loss(inputs, criterion) + self.vae_weight * penalty


@documented('model = uq.finetune(uq.convert(net, uq.LPBNN(members=4)), "train/")')
@dataclass(frozen=True, kw_only=True)
class LPBNN(BatchEnsemble):
    """BatchEnsemble with a small VAE over each layer's input factors, so that every member can be sampled."""

    name = "lp-bnn"

    latent: int = option(32, "The size of each layer's latent space.", at_least=1, at_most=4096)
    vae_weight: float = option(1.0, "The weight of the reconstruction and KL terms.", at_least=0)

    def factors(self, layer: nn.Module, edit: Edit) -> Factors:
        return LatentFactors(
            layer, self.members, self.spread, edit.settings["biased"], edit.path, self.latent
        )

    def sampler(self, net: nn.Module, variations: Sequence[Variation]) -> Sampler:
        sampler = LatentSampler(
            net, variations, members=self.members, samples=self.members * _DRAWS_PER_MEMBER
        )
        sampler.vae_weight = self.vae_weight
        return sampler
