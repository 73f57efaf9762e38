"""SWAG (Maddox et al., 2019): a Gaussian over the weights that SGD visits at a constant rate.

    w = mean + scale (sqrt(variance) z1 + D z2 / sqrt(K - 1)) / sqrt(2)

The K columns of D are deviations from the running mean, and one z2 serves the whole network.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from uqconvert.errors import MAX_MEMBERS
from uqconvert.hardware import without_autocast
from uqconvert.methods.base import Handle
from uqconvert.methods.shared.posterior.buffers import WideBuffers, widened
from uqconvert.methods.shared.posterior.coverage import tensors_at
from uqconvert.methods.shared.posterior.following import Follower, next_snapshot
from uqconvert.methods.shared.posterior.gaussian import (
    GaussianMethod,
    GaussianSampler,
    GaussianWeights,
    Noise,
)
from uqconvert.model.predictor import Predictor
from uqconvert.model.trainers import FittedBy
from uqconvert.options import documented, option
from uqconvert.torch_internals import foreach_add_, foreach_addcmul_, foreach_copy_, foreach_mul_, foreach_sub
from uqconvert.training.loop import Recipe, Run

# A run may start at a new head or an untrained network, whose early iterates would spoil the mean.
_LATE_POWER = 8


class LowRankWeights(GaussianWeights):
    """`columns` is a ring of the last `rank` deviations, of which `snapshots` have been taken."""

    snapshots: Tensor
    snapshot_due: Tensor

    def __init__(self, net: nn.Module, names: Sequence[str], norms: Sequence[str], rank: int) -> None:
        super().__init__(net, names, norms)
        self.rank = rank
        self.columns = WideBuffers(mean.new_zeros(rank, mean.numel()) for mean in self.mean.all())
        for name in ("snapshots", "snapshot_due"):
            self.register_buffer(name, torch.zeros_like(self.steps))

    def deviation(self, index: int, noise: Noise) -> Tensor:
        diagonal = self.variance[index].sqrt() * noise(self.covered[index], self.mean[index].shape)
        if not self.rank:
            return diagonal
        shares = (
            noise("low rank", (self.rank,)) / (self.snapshots.clamp(max=self.rank) - 1).clamp_min(1).sqrt()
        )
        with without_autocast(diagonal.device.type):
            return (diagonal + (shares @ self.columns[index]).view(diagonal.shape)) / math.sqrt(2)

    def add(self, weights: Sequence[Tensor], power: int) -> None:
        """Welford's update, which does not cancel as E[w^2] - E[w]^2 does. The start counts as an iterate.

        Iterate t has the weight (t + 1) ... (t + power), which is polynomial-decay averaging (Shamir and Zhang, 2013).
        """
        self.steps += 1
        step, means, variances = int(self.steps), self.mean.all(), self.variance.all()
        share = (power + 1) / (step + power + 1)
        gaps = foreach_sub([widened(weight) for weight in weights], means)
        foreach_add_(means, gaps, alpha=share)
        foreach_addcmul_(variances, gaps, gaps, value=share)
        foreach_mul_(variances, 1 - share)
        if self.rank and step >= self.snapshot_due:
            foreach_mul_(gaps, 1 - share)
            row = int(self.snapshots) % self.rank
            foreach_copy_([columns[row] for columns in self.columns.all()], [gap.flatten() for gap in gaps])
            self.snapshots += 1
            self.snapshot_due.fill_(next_snapshot(step, self.rank))


class Collector(Follower):
    def __init__(self, model: Predictor[Any], optimizer: torch.optim.Optimizer, power: int) -> None:
        net, gaussian = model.sampler.net, model.sampler.gaussian
        assert isinstance(gaussian, LowRankWeights)
        super().__init__(gaussian, tensors_at(net, gaussian.covered), optimizer)
        self.gaussian, self.power = gaussian, power
        gaussian.start_at(self.weights)

    def after_step(self) -> None:
        self.gaussian.add(self.weights, self.power)


@documented('model = uq.finetune(uq.convert(net, uq.SWAG(members=4)), "train/")')
@dataclass(frozen=True, kw_only=True)
class SWAG(GaussianMethod):
    """Fine-tune at a constant rate, and fit a diagonal plus low-rank Gaussian to the weights on the way."""

    name = "swag"
    varies_weights = True
    # The rate never falls, so it must be lower than the peak of a schedule.
    recipe = Recipe(lr=0.003, epochs=1)
    default_share, shares = 0.05, (0.008, 0.015, 0.025, 0.05, 0.1, 0.2)

    rank: int = option(
        8,
        "The deviations that are kept, each as large as the weights. 0 is diagonal.",
        at_least=0,
        at_most=MAX_MEMBERS,
    )

    def gaussian(self, net: nn.Module, names: Sequence[str], norms: Sequence[str]) -> GaussianWeights:
        return LowRankWeights(net, names, norms, self.rank)

    def train(self, run: Run) -> None:
        if not run.model.fitted.untrained_head:
            # This run starts at trained weights and keeps its rate, so all its iterates count the same.
            run.attach = partial(Collector, run.model, power=0)
        run.train(schedule=lambda done: 1.0)

    def fitted_by(self, model: Predictor[GaussianSampler]) -> FittedBy:
        return "attach"

    def attach(self, model: Predictor[GaussianSampler], optimizer: torch.optim.Optimizer) -> Handle:
        return Collector(model, optimizer, _LATE_POWER)
