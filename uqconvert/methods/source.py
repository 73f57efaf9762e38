"""A network as it is, behind the interface of a converted one."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import nn

from uqconvert.graph.copying import working_copy
from uqconvert.graph.inputs import Inputs
from uqconvert.graph.plan import Edit, Plan
from uqconvert.graph.regions import Region
from uqconvert.graph.survey import Survey
from uqconvert.inference.model import UncertainModel
from uqconvert.inference.sampler import NetworkSampler, Request, Sampler
from uqconvert.methods.base import Method, Setup
from uqconvert.tasks.prediction import Draws


@dataclass(frozen=True, kw_only=True)
class Source(Method):
    name = "source"
    default_start = "all"
    deterministic = True

    def plan(self, survey: Survey, region: Region) -> Plan:
        return Plan((Edit("", "kept as it is"),))

    def build(self, setup: Setup) -> Sampler:
        setup.train_region()
        return NetworkSampler(setup.net)


class _NoiselessSampler(NetworkSampler):
    """The source that a converted model gives back still has its noise layers, and they must stay off."""

    def draws(self, inputs: Inputs, request: Request) -> Iterator[Draws]:
        yield Draws(self.centre(inputs, request.plain)[None])


def source_model(model: UncertainModel, source: nn.Module | None = None) -> UncertainModel | None:
    """The source behind the same interface, uncalibrated. None if it is gone, or had another head."""
    if model.origin.output is None:
        return None
    net = model.source_net() if source is None else working_copy(source).to(model.device)
    if net is None:
        return None
    plan, task = replace(model.plan, method="source"), copy.deepcopy(model.task).for_source()
    return UncertainModel(
        _NoiselessSampler(net),
        Source(),
        task,
        plan,
        model.origin,
        model.preprocessing,
        model.class_names,
    )
