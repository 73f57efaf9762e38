"""Bayes by backprop (Blundell et al., 2015): w = mean + softplus(rho) * eps, and loss = mean NLL + KL / N.

The means are the network's own weights. Spreads are set by tensor, with a floor, so a weight that is exactly zero
has a spread and a finite KL. Under SGD, a prior of deviation s0 diverges once lr / (N s0^2) passes 2.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uqconvert.calibration.noise import NoiseLevels, limit_noise
from uqconvert.data.base import Data
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.graph.plan import Plan
from uqconvert.engine.graph.regions import Region
from uqconvert.engine.graph.rewriting import tensor_at
from uqconvert.engine.graph.survey import Survey
from uqconvert.engine.noise import Draw, Variation
from uqconvert.engine.sampler import Criterion, NetworkSampler
from uqconvert.methods.base import Handle, Setup
from uqconvert.methods.shared.members import with_own_rate
from uqconvert.methods.shared.posterior.buffers import typical_size
from uqconvert.methods.shared.posterior.coverage import covered_names, tensors_at, weights_plan
from uqconvert.methods.shared.posterior.following import Follower
from uqconvert.methods.shared.posterior.priors import MethodWithPrior, Prior, examples_in, known_size
from uqconvert.methods.shared.posterior.stored import scaled_levels
from uqconvert.model.predictor import Predictor
from uqconvert.options import documented, option
from uqconvert.training.loop import Recipe, Run

_DRAWS = 16
# rho is on a log scale, where the rate that suits the weights would leave it still.
_RHO_RATE_FACTOR, _HIGHEST_RHO_RATE = 100, 0.05
# Training makes up for some noise, so it may cost this many times more before than after.
_LEEWAY_BEFORE_TRAINING = 5.0


def _inverse_softplus(std: Tensor) -> Tensor:
    return std + (-torch.expm1(-std)).log()


class FactorisedWeights(Variation):
    def __init__(self, net: nn.Module, names: Sequence[str], prior: Prior, delta: float) -> None:
        super().__init__()
        self.covered, self.prior, self.rho = list(names), prior, nn.ParameterList()
        for index, weights in enumerate(tensors_at(net, names)):
            std = (delta * typical_size(weights)).minimum(prior.std[index])
            self.rho.append(nn.Parameter(torch.full_like(weights, _inverse_softplus(std).item())))

    def names(self) -> Sequence[str]:
        return self.covered

    def std(self, index: int) -> Tensor:
        return F.softplus(self.rho[index].to(self.prior.std[index].dtype))

    def tensors(self, net: nn.Module, draw: Draw) -> dict[str, Tensor]:
        drawn = {}
        for index, name in enumerate(self.covered):
            mean, std = tensor_at(net, name), self.std(index)
            drawn[name] = (mean + std * draw.normal(name, mean.shape, std)).to(mean.dtype)
        return drawn

    def weight_variances(self, net: nn.Module) -> dict[str, Tensor]:
        return {name: self.std(i).square().to(self.rho[i].dtype) for i, name in enumerate(self.covered)}

    def divergence(self, net: nn.Module) -> Tensor:
        """KL(posterior || prior), summed over the weights."""
        terms = []
        for index, mean in enumerate(tensors_at(net, self.covered)):
            ratio = (self.std(index) / self.prior.std[index]).clamp_min(1e-30)
            gap = self.prior.standardised(index, mean)
            terms.append(((ratio.square() + gap.square() - 1) / 2 - ratio.log()).sum())
        return torch.stack(terms).sum()


class VariationalSampler(NetworkSampler):
    """`penalised` says that the latest training pass was `loss`, which includes the KL."""

    def __init__(self, net: nn.Module, weights: FactorisedWeights, examples: int | None) -> None:
        super().__init__(net, [weights], samples=_DRAWS)
        self.examples, self.penalised = examples, False

    @property
    def weights(self) -> FactorisedWeights:
        weights = self.variations[0]
        assert isinstance(weights, FactorisedWeights)
        return weights

    def penalty(self) -> Tensor:
        return self.weights.divergence(self.net) / known_size("vi", self.examples)

    def loss(self, inputs: Inputs, criterion: Criterion) -> Tensor:
        penalty = self.penalty()
        self.penalised |= penalty.requires_grad
        return super().loss(inputs, criterion) + penalty

    def training_draw(self, inputs: Inputs) -> Tensor:
        self.penalised = False
        return super().training_draw(inputs)


class Penalty(Follower):
    """Adds the KL's gradient for a loop that computes its own loss from `model(x)`."""

    def __init__(self, sampler: VariationalSampler, optimizer: torch.optim.Optimizer) -> None:
        weights = sampler.weights
        super().__init__(weights, [*tensors_at(sampler.net, weights.covered), *weights.rho], optimizer)
        self.sampler = sampler

    def adjust_gradients(self) -> None:
        learning = [self.weights[index] for index in self.groups() if self.weights[index].requires_grad]
        if learning and not self.sampler.penalised:
            with torch.enable_grad():
                (self.sampler.penalty() * self.gradient_scale()).backward(inputs=learning)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        return None


@documented('model = uq.finetune(uq.convert(net, uq.VI()), "train/", val="val/")')
@dataclass(frozen=True, kw_only=True)
class VI(MethodWithPrior[VariationalSampler]):
    """Give each weight its own Gaussian, starting at the pretrained value, and fit them by Bayes by backprop."""

    name = "vi"
    needs_likelihood = "it fits the posterior of a likelihood"
    varies_weights = True
    sets_own_noise = True
    recipe = Recipe(optimizer="adam", lr=1e-4, epochs=1, max_gradient_norm=None)

    delta: float = option(
        0.2,
        "The starting spread, and the default prior's, as a share of each tensor's typical weight.",
        above=0,
    )
    dataset_size: int | None = option(
        None, "The number of training examples, which a loop of your own must give.", at_least=1
    )

    def plan(self, survey: Survey, region: Region) -> Plan:
        return weights_plan(survey, region, "mean and spread for each weight")

    def build(self, setup: Setup) -> VariationalSampler:
        setup.train_region()
        prior = self.prior(setup, self.delta)
        weights = FactorisedWeights(setup.net, covered_names(setup.plan), prior, self.delta)
        return VariationalSampler(setup.net, weights, self.dataset_size)

    def fit(self, model: Predictor[VariationalSampler], run: Run) -> None:
        sampler = model.sampler
        if not model.fitted.untrained_head:
            # Means that learn under a crushing noise are wrong once it is lowered.
            limit_noise(model, run.data, self.noise_levels(model, run.data), _LEEWAY_BEFORE_TRAINING)
        sampler.examples = self.dataset_size or examples_in(run)
        try:
            run.train()
        finally:
            sampler.examples = self.dataset_size
        model.remember(std_factor=1.0)

    def noise_levels(self, model: Predictor[VariationalSampler], data: Data) -> NoiseLevels:
        rhos = list(model.sampler.weights.rho)
        return scaled_levels(
            model, "std_factor", rhos, lambda _, rho, by: _inverse_softplus(F.softplus(rho) * by)
        )

    def param_groups(self, model: Predictor[VariationalSampler], lr: float) -> list[dict[str, Any]]:
        rate = max(min(lr * _RHO_RATE_FACTOR, _HIGHEST_RHO_RATE), lr)
        return with_own_rate(super().param_groups(model, lr), [model.sampler.weights], rate)

    def attach(self, model: Predictor[VariationalSampler], optimizer: torch.optim.Optimizer) -> Handle:
        sampler = model.sampler
        known_size(self.name, sampler.examples)
        return Penalty(sampler, optimizer)
