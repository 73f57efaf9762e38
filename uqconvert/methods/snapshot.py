"""Snapshot ensembles (Huang et al., 2017): cosine cycles in one run, and a member at the end of each."""

from dataclasses import dataclass

import torch

from uqconvert.engine.graph.plan import Plan
from uqconvert.engine.graph.regions import Region
from uqconvert.engine.graph.survey import Survey
from uqconvert.errors import MAX_MEMBERS, UQError
from uqconvert.methods.base import Handle, Setup
from uqconvert.methods.shared.members import region_tensor_names
from uqconvert.methods.shared.posterior.coverage import tensors_at
from uqconvert.methods.shared.posterior.following import Follower, next_snapshot
from uqconvert.methods.shared.posterior.stored import Samples
from uqconvert.methods.shared.stacking import CombinedMembers, ForkSampler, edits_for_copies
from uqconvert.model.opening import require_labels
from uqconvert.model.predictor import Predictor
from uqconvert.model.trainers import FittedBy
from uqconvert.options import documented, option
from uqconvert.training.loop import Recipe, Run, cosine


@dataclass(frozen=True)
class Cycles:
    """`count` cycles over `steps` steps, whose lengths differ by one step at most."""

    count: int
    steps: int

    def start_of(self, cycle: int) -> int:
        return -(-cycle * self.steps // self.count)

    def cycle_of(self, step: int) -> int:
        return step * self.count // self.steps

    def rate(self, share_done: float) -> float:
        step = round(share_done * self.steps)
        start, end = (self.start_of(self.cycle_of(step) + ahead) for ahead in (0, 1))
        return cosine((step - start) / (end - start))


class Snapshots(Follower):
    """Keeps the weights before each restart of the user's schedule, and the present ones. They replace any earlier members.

    Until the rate first rises after a fall, it keeps them at growing intervals, so any schedule gives an ensemble.
    """

    progress = ("steps", "kept", "due", "rate", "has_fallen", "has_restarted")

    def __init__(self, sampler: ForkSampler, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(sampler.sets, tensors_at(sampler.net, sampler.sets.names()), optimizer)
        self.sampler = sampler
        self.steps, self.kept, self.due, self.rate = 0, 0, 1, 0.0
        self.has_fallen = self.has_restarted = False

    def after_step(self) -> None:
        sampler, rate = self.sampler, max(float(group["lr"]) for group in self.groups().values())
        if not self.steps:
            sampler.sets.clear()
            sampler.shares = sampler.shares.new_empty(0)
        restarts = self.has_fallen and rate > self.rate
        if restarts or (self.steps >= self.due and not self.has_restarted):
            self.kept, self.due = self.kept + 1, next_snapshot(self.steps, sampler.members)
        self.has_fallen = rate < self.rate or (self.has_fallen and not restarts)
        self.steps, self.rate, self.has_restarted = self.steps + 1, rate, self.has_restarted or restarts
        # No step is known to be the last of a cycle, so each one overwrites the newest member.
        sampler.sets.store(self.kept % sampler.members)


@documented('model = uq.finetune(uq.convert(net, uq.Snapshot(members=4)), "train/")')
@dataclass(frozen=True, kw_only=True)
class Snapshot(CombinedMembers[ForkSampler]):
    """Fine-tune with a learning rate that restarts, and keep the weights each time that it reaches zero."""

    name = "snapshot"
    needs_likelihood = "it weighs its members by their likelihood on one fixed output"
    varies_weights = True
    recipe = Recipe(lr=0.02, epochs=2)
    how_to_fit = "Call uq.finetune(model, data) (--finetune), or model.attach(optimizer) for a step or more for each member."

    members: int = option(
        4, "The number of cycles, which share the epochs of --finetune.", at_least=2, at_most=MAX_MEMBERS
    )

    def plan(self, survey: Survey, region: Region) -> Plan:
        return Plan(edits_for_copies(survey, region, f"weights kept from {self.members} cycles"))

    def build(self, setup: Setup) -> ForkSampler:
        sampler = ForkSampler(setup, region_tensor_names(setup), self.members)
        sampler.variations[0] = Samples(setup.net, sampler.sets.names())
        sampler.steps_per_round = self.members
        return sampler

    def fit(self, model: Predictor[ForkSampler], run: Run) -> None:
        require_labels(run.data, "snapshot")
        if run.patience is not None:
            raise UQError(
                "The loss rises at each restart, so patience would cut the cycles short.", "Leave it out."
            )
        sampler = model.sampler
        cycles = Cycles(self.members, run.steps_per_epoch() * run.recipe.epochs)

        def keep_at_the_end_of_a_cycle(done: int, total: int) -> None:
            if done <= total and cycles.cycle_of(done) > cycles.cycle_of(done - 1):
                sampler.sets.store(cycles.cycle_of(done - 1))

        self.forget_shares(model, run)
        sampler.sets.clear()
        # Here the cycles are known, and one may be too short for its rate to fall.
        run.attach = lambda optimizer: Handle()
        run.train(schedule=cycles.rate, after_step=keep_at_the_end_of_a_cycle)

    def fitted_by(self, model: Predictor[ForkSampler]) -> FittedBy:
        return "attach"

    def attach(self, model: Predictor[ForkSampler], optimizer: torch.optim.Optimizer) -> Handle:
        return Snapshots(model.sampler, optimizer)
