"""Members that are stored copies of one network's trained part, over a trunk that they share."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from uqconvert.graph.inputs import Inputs
from uqconvert.graph.plan import Edit
from uqconvert.graph.regions import Region
from uqconvert.graph.rewriting import module_at
from uqconvert.graph.survey import Survey
from uqconvert.inference.runner import DrawPlan
from uqconvert.inference.sampler import Criterion, NetworkSampler, Request
from uqconvert.method import Setup
from uqconvert.methods.shared.members import WeightSets
from uqconvert.methods.shared.stacking import MemberSampler
from uqconvert.tasks.prediction import Draws


class ForkSampler(MemberSampler, NetworkSampler):
    """Training moves the network's own weights, which the method then stores as a member."""

    def __init__(self, setup: Setup, names: Sequence[str], members: int) -> None:
        setup.train_region()
        super().__init__(setup.net, [WeightSets(setup.net, names)], members=members)
        self.register_buffer("shares", self.sets.stored(names[0]).new_empty(0))
        self.adapting_norms = setup.region_norms()

    @property
    def sets(self) -> WeightSets:
        sets = self.variations[0]
        assert isinstance(sets, WeightSets)
        return sets

    def is_fitted(self) -> bool:
        return self.sets.count == self.members

    def shares_for(self, request: Request, shares: list[float]) -> list[float]:
        return [shares[index] for index in DrawPlan(self.members, self.members, 0, only=request.only).indices]

    def member_draws(self, inputs: Inputs, request: Request) -> Iterator[list[Draws]]:
        for chunk in NetworkSampler.draws(self, inputs, request):
            yield from ([Draws(outputs)] for outputs in torch.split(chunk.outputs, 1))

    def loss(self, inputs: Inputs, criterion: Criterion) -> Tensor:
        return criterion(self.training_draw(inputs))


def edits_for_copies(survey: Survey, region: Region, action: str) -> tuple[Edit, ...]:
    """One for each module in the region that has trainable parameters of its own."""
    sites = (site for site in survey.sites if site.call is None and site.use != "unused" and site in region)
    return tuple(
        Edit(site.path, action)
        for site in sites
        if any(p.requires_grad for p in module_at(survey.net, site.path).parameters(False))
    )
