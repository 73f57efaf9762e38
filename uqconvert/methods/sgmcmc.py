"""SGLD (Welling and Teh, 2011) and SGHMC (Chen et al., 2014), with cyclical steps (Zhang et al., 2020).

    v = (1 - a) v - lr g + sqrt(2 lr a T / N) eps;    w = w + v

g is the gradient of the mean loss plus the prior's share, and a = 1 is SGLD. This is SGD with momentum 1 - a
on a noisy gradient, so the noise is a hook on `torch.optim.SGD`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from uqconvert.engine.graph.plan import Plan
from uqconvert.engine.graph.regions import Region
from uqconvert.engine.graph.survey import Survey
from uqconvert.errors import MAX_MEMBERS, UQError
from uqconvert.messages import note
from uqconvert.methods.base import Handle, Setup
from uqconvert.methods.shared.posterior.coverage import (
    covered_names,
    require_new_head_covered,
    tensors_at,
    weights_plan,
)
from uqconvert.methods.shared.posterior.following import Follower, next_snapshot
from uqconvert.methods.shared.posterior.priors import MethodWithPrior, Prior, examples_in, known_size
from uqconvert.methods.shared.posterior.stored import StoredSampler
from uqconvert.model.predictor import Predictor
from uqconvert.model.trainers import FittedBy
from uqconvert.options import documented, option
from uqconvert.training.loop import Recipe, Run, cosine

_PRIOR_WIDTH = 0.2
# One step may go this share of the way to the prior's mean. A narrow prior would otherwise diverge.
_LARGEST_PULL = 0.1


@dataclass(frozen=True)
class SamplingCycles:
    """`count` cosine cycles in `steps` steps."""

    steps: int
    count: int

    def rate(self, done: float) -> float:
        return cosine(round(done * self.steps) * self.count % self.steps / self.steps)

    def sampling_steps(self, samples: int) -> set[int]:
        """Evenly spaced over the second halves of the cycles, where steps are small, and counted from 1."""
        late = [
            s + 1 for s in range(self.steps) if 2 * (s * self.count % self.steps + self.count) > self.steps
        ]
        late = late if len(late) >= samples else list(range(1, self.steps + 1))
        return {late[math.ceil((index + 1) * len(late) / samples) - 1] for index in range(samples)}


class ChainSampler(StoredSampler):
    """`planned` holds the steps to sample at, while `finetune` runs and knows how many there are."""

    def __init__(
        self, net: nn.Module, names: Sequence[str], members: int, prior: Prior, examples: int | None
    ) -> None:
        super().__init__(net, names, members)
        self.prior, self.examples = prior, examples
        self.planned: set[int] | None = None


class Langevin(Follower):
    """Makes an SGD optimizer sample. Its samples replace those of an earlier chain."""

    progress = ("steps", "taken", "due", "slowing", "rates")

    def __init__(self, sampler: ChainSampler, optimizer: torch.optim.Optimizer, temperature: float) -> None:
        self.sampler, self.temperature = sampler, temperature
        self.examples = known_size("sgmcmc", sampler.examples)
        super().__init__(sampler.sets, tensors_at(sampler.net, sampler.sets.names()), optimizer)
        self.steps = self.taken = self.due = 0
        # By the position of each tensor: a fixed factor on its step size, and its rate in the last step.
        self.slowing: dict[int, float] = {}
        self.rates: dict[int, float] = {}

    def adjust_gradients(self) -> None:
        for index, group in self.groups().items():
            if (gradient := self.weights[index].grad) is not None and group["lr"] > 0:
                self._keep_temperature(index, float(group["lr"]))
                gradient.mul_(self._slowing(index, group)).add_(
                    self._force(index, group) * self.gradient_scale()
                )

    def _slowing(self, index: int, group: dict[str, Any]) -> float:
        if index not in self.slowing:
            highest = float(max(group["lr"], group.get("initial_lr", 0), group.get("max_lr", 0)))
            limit = _LARGEST_PULL * self.examples * self.sampler.prior.std[index].item() ** 2
            self.slowing[index] = min(limit / highest, 1.0)
        return self.slowing[index]

    def _force(self, index: int, group: dict[str, Any]) -> Tensor:
        """The prior's gradient and the noise, in the units of the gradient of a mean loss."""
        prior, slowing = self.sampler.prior, self.slowing[index]
        pull = prior.standardised(index, self.weights[index]) / prior.std[index] * (slowing / self.examples)
        friction = (1 - group["momentum"]) / (1 - group["dampening"] if group["momentum"] else 1)
        variance = 2 * friction * slowing * self.temperature / (self.examples * self.rates[index])
        return pull.add_(torch.randn_like(pull), alpha=math.sqrt(variance))

    def _keep_temperature(self, index: int, rate: float) -> None:
        """SGD's buffer is v / lr, and v must go as sqrt(lr), or each new cycle would start with a jump."""
        buffer = self.optimizer.state.get(self.weights[index], {}).get("momentum_buffer")
        if buffer is not None and self.rates.get(index, rate) != rate:
            buffer.mul_(math.sqrt(self.rates[index] / rate))
        self.rates[index] = rate

    def after_step(self) -> None:
        self.steps += 1
        sets, members, planned = self.sampler.sets, self.sampler.members, self.sampler.planned
        if self.steps >= self.due if planned is None else self.steps in planned:
            if not self.taken:
                sets.clear()
            sets.store(self.taken % members)
            self.taken, self.due = self.taken + 1, next_snapshot(self.steps, members)


@documented('model = uq.finetune(uq.convert(net, uq.SGMCMC()), "train/")')
@dataclass(frozen=True, kw_only=True)
class SGMCMC(MethodWithPrior[ChainSampler]):
    """Sample weights from the posterior by SGD with noise, in cycles of large and small steps."""

    name = "sgmcmc"
    needs_likelihood = "it samples from the posterior of a likelihood"
    varies_weights = True
    recipe = Recipe(lr=0.006, epochs=1, max_gradient_norm=None)
    how_to_fit = "Call uq.finetune(model, data) (--data and --finetune) for at least two steps."

    members: int = option(8, "The number of samples to keep.", at_least=2, at_most=MAX_MEMBERS)
    dynamics: Literal["sghmc", "sgld"] = option("sghmc", "With momentum, or without.")
    friction: float = option(0.1, "For sghmc, the share of the momentum lost in a step.", above=0, at_most=1)
    temperature: float = option(1.0, "1 samples the Bayesian posterior; less, a colder one.", above=0)
    cycles: int = option(4, "The number of cosine cycles of the step size.", at_least=1)
    dataset_size: int | None = option(
        None, "The number of training examples, which a loop of your own must give.", at_least=1
    )

    def plan(self, survey: Survey, region: Region) -> Plan:
        return weights_plan(survey, region, f"{self.members} samples of its weights")

    def build(self, setup: Setup) -> ChainSampler:
        names = covered_names(setup.plan)
        require_new_head_covered(self.name, setup.plan)
        for weights in tensors_at(setup.net, names):
            weights.requires_grad_(True)
        return ChainSampler(
            setup.net, names, self.members, self.prior(setup, _PRIOR_WIDTH), self.dataset_size
        )

    def fit(self, model: Predictor[ChainSampler], run: Run) -> None:
        if run.recipe.optimizer != "sgd" or run.patience is not None:
            raise UQError(
                "sgmcmc runs its own dynamics, for all of its cycles.", "Leave out optimizer and patience."
            )
        sampler, steps = model.sampler, run.steps_per_epoch() * run.recipe.epochs
        if steps < 2:
            raise UQError("One step gives sgmcmc only one sample.", "Use more epochs, or smaller batches.")
        cycles = SamplingCycles(steps, min(self.cycles, steps))
        momentum = 0 if self.dynamics == "sgld" else 1 - self.friction
        sampler.examples, sampler.planned = (
            self.dataset_size or examples_in(run),
            cycles.sampling_steps(self.members),
        )
        try:
            run.lower_rate_if_harmful(run.data)
            optimizer = torch.optim.SGD(run.param_groups(run.recipe.lr), momentum=momentum)
            run.train(optimizer=optimizer, schedule=cycles.rate, title="Sampling")
        finally:
            sampler.examples, sampler.planned = self.dataset_size, None
        note(f"Kept {sampler.sets.count} samples of {self.dynamics} at temperature {self.temperature:g}.")

    def fitted_by(self, model: Predictor[ChainSampler]) -> FittedBy:
        return "attach"

    def attach(self, model: Predictor[ChainSampler], optimizer: torch.optim.Optimizer) -> Handle:
        if not isinstance(optimizer, torch.optim.SGD) or any(g["maximize"] for g in optimizer.param_groups):
            raise UQError(
                f"sgmcmc cannot sample the posterior with the steps of this {type(optimizer).__name__}.",
                "Minimise with torch.optim.SGD: with momentum it gives SGHMC, and without it SGLD. For transformers, set optim='sgd'.",
            )
        return Langevin(model.sampler, optimizer, self.temperature)
