"""The options of `hmc`, and the run of its chains."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from uqconvert.calibration.noise import NoiseLevels
from uqconvert.data.base import Data
from uqconvert.engine.graph.plan import Edit, Plan
from uqconvert.engine.graph.regions import Region
from uqconvert.engine.graph.survey import Survey
from uqconvert.engine.noise import seeded_generator
from uqconvert.errors import MAX_MEMBERS, UQError
from uqconvert.hardware import moved
from uqconvert.messages import note, progress, warn
from uqconvert.methods.base import Setup
from uqconvert.methods.hmc.chains import Chain, Hamiltonian, RandomWalk, effective_sample_size, r_hat
from uqconvert.methods.hmc.targets import HeadTarget, NetworkTarget, Target
from uqconvert.methods.hmc.tempering import fit_tempering
from uqconvert.methods.shared.posterior.coverage import (
    covered_names,
    require_new_head_covered,
    tensors_at,
    weights_plan,
)
from uqconvert.methods.shared.posterior.last_layer import features_and_outputs, head_link, matrix_of
from uqconvert.methods.shared.posterior.priors import MethodWithPrior, Prior, examples_in
from uqconvert.methods.shared.posterior.stored import StoredSampler, levels_towards_source
from uqconvert.methods.shared.posterior.without_training import (
    MethodWithoutTraining,
    elements,
    require_finite,
)
from uqconvert.model.opening import require_labels
from uqconvert.model.predictor import Predictor
from uqconvert.options import documented, option
from uqconvert.training.loop import Recipe, Run

_ON_FEATURES = "on-features"
# With little data the posterior is near the prior, and a wider one harms the predictions.
_PRIOR_WIDTH = 0.5
_MIXED_BELOW = 1.1
_MOST_BYTES = 8 * 2**30
_CPU_FLOPS = 5e10


class HMCSampler(StoredSampler):
    """`head` is the path of the last layer, if only its features are needed."""

    def __init__(self, setup: Setup, members: int, prior: Prior) -> None:
        super().__init__(setup.net.requires_grad_(False), covered_names(setup.plan), members)
        first = setup.plan.edits[0]
        self.prior, self.head = prior, first.path if first.kind == _ON_FEATURES else None


@documented('model = uq.finetune(uq.convert(net, uq.HMC(start="head")), "train/")')
@dataclass(frozen=True, kw_only=True)
class HMC(MethodWithPrior[HMCSampler], MethodWithoutTraining[HMCSampler]):
    """Sample the posterior of the last layer, or with --start all of a small network."""

    name = "hmc"
    needs_likelihood = "it samples from the posterior of a likelihood"
    takes_graphs = False
    varies_weights = True
    sets_own_noise = True
    default_start = "head"
    recipe = Recipe(epochs=1, trains=False)
    fits_new_head = True

    members: int = option(32, "The number of samples to keep.", at_least=2, at_most=MAX_MEMBERS)
    proposal: Literal["hamiltonian", "random-walk"] = option(
        "hamiltonian", "random-walk is Metropolis-Hastings, which needs no gradient and far more draws."
    )
    chains: int = option(2, "The number of independent chains.", at_least=1, at_most=64)
    warmup: int = option(
        100, "The draws in each chain that adapt the step size, and are dropped.", at_least=1
    )
    draws: int = option(150, "The draws in each chain after those.", at_least=4)
    steps: int = option(
        16, "The most leapfrog steps in a trajectory, or the random-walk proposals for each draw.", at_least=1
    )
    tempering: float | None = option(
        None,
        "The power of the likelihood; 1 gives the exact posterior. Default: fitted for a classifier's own head.",
        above=0,
        at_most=1,
    )
    max_tflop: float = option(100.0, "Refuse a run that needs more trillion operations than this.", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.members > self.chains * self.draws:
            raise UQError(
                f"{self.chains} chains of {self.draws} draws cannot give {self.members} members.",
                "Raise draws, or lower members.",
            )

    def plan(self, survey: Survey, region: Region) -> Plan:
        plan, head = weights_plan(survey, region, "samples of its weights"), survey.head()
        if (
            head is not None
            and [edit.path for edit in plan.edits] == [head.path]
            and head_link(survey) == "direct"
        ):
            tensors = sorted(plan.edits[0].settings["tensors"], key=lambda name: name != "weight")
            if set(tensors) <= {"weight", "bias"}:
                return Plan(
                    (
                        Edit(
                            head.path,
                            "samples of its weights, on features computed once",
                            {"tensors": tensors},
                            _ON_FEATURES,
                        ),
                    ),
                    plan.skips,
                )
        return plan

    def build(self, setup: Setup) -> HMCSampler:
        require_new_head_covered(self.name, setup.plan)
        return HMCSampler(setup, self.members, self.prior(setup, _PRIOR_WIDTH))

    @torch.no_grad()
    def fit(self, model: Predictor[HMCSampler], run: Run) -> None:
        require_labels(run.data, "hmc")
        self._check_size(model.sampler, run)
        target = _target(model.sampler, run)
        target.sampler.sets.clear()
        if self.tempering is not None:
            target.temper(self.tempering)
        elif isinstance(target, HeadTarget) and model.task.has_classes and self._is_about_source(model):
            fit_tempering(target, examples_in(run), run.seed)
            if target.tempering < 1:
                note(
                    f"The likelihood is tempered to the power {target.tempering:.3g}, which widens the posterior and "
                    "costs little on this data. --tempering 1 (tempering=1) gives the exact posterior."
                )
        with progress("Sampling", self.chains * (self.warmup + self.draws), run.show_progress) as show:

            def advance(status: str) -> None:
                run.check_time()
                show(status)

            chains = [self._run_chain(target, number, run.seed, advance) for number in range(self.chains)]
        watched = torch.stack([values for values, _, _ in chains])
        diagnostics = {
            "acceptance_rate": fmean(acceptance for _, acceptance, _ in chains),
            "step_size": fmean(step_size for _, _, step_size in chains),
            "r_hat": r_hat(watched).max().item(),
            "effective_sample_size": effective_sample_size(watched).min().item(),
        }
        model.remember(diagnostics=diagnostics | {"tempering": target.tempering}, sample_share=1.0)
        _report(**diagnostics)

    def noise_levels(self, model: Predictor[StoredSampler], data: Data) -> NoiseLevels | None:
        return levels_towards_source(model) if self._is_about_source(model) else None

    def _is_about_source(self, model: Predictor[StoredSampler]) -> bool:
        """A new head has no source to go back to, and a prior that the user chose is theirs."""
        return self.prior_std is None and self.prior_mean == "source" and model.plan.head is None

    def _run_chain(
        self, target: Target, number: int, seed: int, advance: Callable[[str], None]
    ) -> tuple[Tensor, float, float]:
        """Stores this chain's members. Returns what was watched, the acceptance rate and the step size."""
        chain, sets = (
            self._warmed_up(target, seeded_generator(seed, "hmc", number), advance),
            target.sampler.sets,
        )
        total, watched, accepted = self.chains * self.draws, [], 0.0
        for draw in range(number * self.draws, (number + 1) * self.draws):
            accepted += chain.advance(adapt=False)
            watched.append([chain.energy, *target.watched(chain.position).tolist()])
            if (draw + 1) * self.members // total > sets.count:
                sets.store(sets.count, dict(zip(sets.names(), target.weights(chain.position), strict=True)))
            advance(f"chain {number + 1} of {self.chains}")
        return torch.tensor(watched, dtype=torch.float64), accepted / self.draws, chain.step_size.value

    def _warmed_up(self, target: Target, generator: torch.Generator, advance: Callable[[str], None]) -> Chain:
        kind = Hamiltonian if self.proposal == "hamiltonian" else RandomWalk
        chain = kind(target.energy, target.start(generator), self.steps, generator)
        require_finite(torch.tensor(chain.energy), chain.gradient)
        for _ in range(self.warmup):
            chain.advance(adapt=True)
            advance("warming up")
        chain.step_size.settle()
        return chain

    def _check_size(self, sampler: HMCSampler, run: Run) -> None:
        operations, stored = _cost_of_one_pass(sampler, run)
        # A gradient costs about three passes, and a trajectory has half of `steps` on average.
        passes = 3 * (self.steps + 1) / 2 if self.proposal == "hamiltonian" else self.steps
        operations *= passes * self.chains * (self.warmup + self.draws)
        if operations > self.max_tflop * 1e12:
            raise UQError(
                f"This hmc run needs about {_rounded(operations / 1e12)} TFLOP, or {_rounded(operations / _CPU_FLOPS / 3600)} "
                f"hours on a small CPU. The limit is {self.max_tflop:g} TFLOP.",
                "Use start='head', less data or fewer draws; use laplace or sgmcmc; or raise max_tflop.",
            )
        if stored > _MOST_BYTES:
            raise UQError(
                f"This hmc run would hold about {math.ceil(stored / 2**30)} GiB of data in memory.",
                "Use less data, or laplace or sgmcmc, which stream it.",
            )


def _rounded(value: float) -> str:
    return f"{value:.2g}" if value < 10 else f"{value:,.0f}"


def _target(sampler: HMCSampler, run: Run) -> Target:
    """Augmentation is drawn once, since the energy must not change between steps."""
    model, prior, head = run.model, sampler.prior, sampler.head
    batches = (
        (model.inputs(x), moved(y, model.device)) for x, y in run.batches(augment=True) if y is not None
    )
    if head is None:
        return NetworkTarget(sampler, prior, model.task, batches)
    return HeadTarget(sampler, prior, model.task, head, batches)


def _cost_of_one_pass(sampler: HMCSampler, run: Run) -> tuple[float, float]:
    """The operations of one energy, and the bytes of data that it reads, judged from one example."""
    head, examples = sampler.head, examples_in(run)
    example = run.model.inputs(next(run.batches())[0]).rows(slice(1))
    if head is None:
        # Without gradients, torch runs attention in a kernel that the counter does not see.
        with torch.enable_grad(), FlopCounterMode(display=False) as counter:
            sampler.centre(example.map(lambda t: t.clone().requires_grad_(t.is_floating_point())))
        return counter.get_total_flops() * examples, 4 * elements(example) * examples
    features, _ = features_and_outputs(sampler, head, example, plain=True)
    outputs, width = matrix_of(tensors_at(sampler.net, sampler.sets.names())).shape
    return 2 * outputs * width * (len(features) * examples + outputs + width), features.nbytes * examples


def _report(acceptance_rate: float, step_size: float, r_hat: float, effective_sample_size: float) -> None:
    note(
        f"Acceptance rate {acceptance_rate:.2f} at step size {step_size:.3g}; "
        f"highest R-hat {r_hat:.3f}; lowest effective sample size {effective_sample_size:.0f}."
    )
    if r_hat > _MIXED_BELOW:
        warn(
            f"The chains have not mixed (R-hat {r_hat:.2f}), so the samples are not yet the posterior's. "
            "Raise warmup, draws and steps."
        )
