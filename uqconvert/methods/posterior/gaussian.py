"""A Gaussian over weights that is fitted by following an optimizer, as in TRADI and SWAG."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from uqconvert.data.sources import Data
from uqconvert.evaluation.calibration import choose_noise
from uqconvert.evaluation.scoring import batch_size_for
from uqconvert.graph.inputs import Inputs
from uqconvert.graph.layers import updates_statistics
from uqconvert.graph.plan import Edit, Plan
from uqconvert.graph.regions import Region
from uqconvert.graph.rewriting import module_at, tensor_at
from uqconvert.graph.survey import Survey
from uqconvert.inference.model import UncertainModel
from uqconvert.inference.noise import Draw, Variation
from uqconvert.inference.sampler import NetworkSampler, Request, Sampler
from uqconvert.limits import MAX_MEMBERS
from uqconvert.messages import warn
from uqconvert.methods.base import Method, Setup, usable
from uqconvert.methods.posterior.buffers import WideBuffers
from uqconvert.methods.posterior.coverage import covered_names, tensors_at, weights_plan
from uqconvert.methods.posterior.statistics import RefreshInputs, Tensors, matched_statistics, statistic_names
from uqconvert.methods.posterior.stored import Samples
from uqconvert.options import option
from uqconvert.tasks.prediction import Draws
from uqconvert.training.loop import Run

_OWN_STATISTICS = "statistics for each draw"
# Standard normal noise, from a site's name and a shape.
Noise = Callable[[str, Sequence[int]], Tensor]


class GaussianWeights(Variation):
    """Draws mean + scale * deviation. Training runs on the network's own weights.

    With `norms`, the draws are fixed by `seed`, and `statistics` has a set for each and a last one for the mean.
    """

    steps: Tensor
    refreshed_at: Tensor
    seed: Tensor

    def __init__(self, net: nn.Module, names: Sequence[str], norms: Sequence[str], scale: float) -> None:
        super().__init__()
        self.covered, self.norms = list(names), list(norms)
        weights = tensors_at(net, names)
        self.mean = WideBuffers(weights)
        self.variance = WideBuffers(map(torch.zeros_like, weights))
        self._scale = WideBuffers([torch.tensor(scale, device=weights[0].device)])
        self.statistics = Samples(net, statistic_names(norms))
        for name in ("steps", "refreshed_at", "seed"):
            self.register_buffer(name, torch.tensor(0, device=weights[0].device))

    @property
    def scale(self) -> Tensor:
        return self._scale[0]

    @abstractmethod
    def deviation(self, index: int, noise: Noise) -> Tensor:
        """One draw, with mean zero, for the tensor `covered[index]`."""

    def names(self) -> Sequence[str]:
        return [*self.covered, *self.statistics.names()]

    @torch.no_grad()
    def start_at(self, weights: Sequence[Tensor]) -> None:
        """Unless it has followed steps before, which it then goes on from."""
        if not self.steps:
            torch._foreach_copy_(self.mean.all(), list(weights))

    def means(self, net: nn.Module) -> Tensors:
        return {name: self.mean[i].to(tensor_at(net, name).dtype) for i, name in enumerate(self.covered)}

    def drawn(self, net: nn.Module, draw: Draw) -> Tensors:
        noise = self._noise(draw)
        return {
            name: torch.addcmul(self.mean[i], self.deviation(i, noise), self.scale).to(
                tensor_at(net, name).dtype
            )
            for i, name in enumerate(self.covered)
        }

    def _noise(self, draw: Draw) -> Noise:
        like = self.mean[0]
        if not self.norms:
            return lambda site, shape: draw.normal(site, shape, like)
        # Each device has its own generator, and the statistics must fit the draw on all of them.
        fixed, on_cpu = replace(draw, seed=int(self.seed)), torch.empty(0, device="cpu")
        return lambda site, shape: fixed.normal(site, shape, on_cpu).to(like)

    def tensors(self, net: nn.Module, draw: Draw) -> Tensors:
        if draw.seed is None:
            return {}
        return self.drawn(net, draw) | self.statistics.tensors(net, replace(draw, member=draw.index))

    def centre(self, net: nn.Module) -> Tensors:
        if net.training or not self.steps:
            return {}
        return self.means(net) | self.statistics.tensors(net, Draw(0, -1, 0))


class GaussianSampler(NetworkSampler):
    """Keeps the latest training inputs, so that the draws' statistics can follow a user's own loop."""

    def __init__(self, net: nn.Module, gaussian: GaussianWeights, draws: int) -> None:
        super().__init__(net, [gaussian], samples=draws, limit=draws if gaussian.norms else None)
        self.recent = RefreshInputs()

    @property
    def gaussian(self) -> GaussianWeights:
        gaussian = self.variations[0]
        assert isinstance(gaussian, GaussianWeights)
        return gaussian

    def is_fitted(self) -> bool:
        return bool(self.gaussian.steps)

    def training_draws(self, inputs: Inputs, members: Sequence[int]) -> list[Tensor]:
        if self.gaussian.norms:
            self.recent.add(inputs)
        return super().training_draws(inputs, members)

    def draws(self, inputs: Inputs, request: Request) -> Iterator[Draws]:
        self._catch_up()
        return super().draws(inputs, request)

    def centre(self, inputs: Inputs, plain: bool = True) -> Tensor:
        self._catch_up()
        return super().centre(inputs, plain)

    def _catch_up(self) -> None:
        gaussian = self.gaussian
        if gaussian.norms and not self.net.training and gaussian.refreshed_at != gaussian.steps:
            self.refresh(self.recent)

    def refresh(self, inputs: RefreshInputs) -> None:
        """Give each draw, and the mean, statistics that fit its weights."""
        gaussian, net = self.gaussian, self.net
        like = tensor_at(net, gaussian.covered[0])
        weights = [partial(gaussian.drawn, net, Draw(index, 0, 0)) for index in range(self.count(None))]
        weights.append(partial(gaussian.means, net))
        with self.runner.lock, torch.inference_mode(False), torch.autocast(like.device.type, enabled=False):
            if batches := inputs.usable(like):
                sets = matched_statistics(net, gaussian.norms, gaussian.covered, weights, batches)
            else:
                sets = []
                warn(
                    "With no inputs at hand, all draws share the running statistics. uq.calibrate gives each its own."
                )
            gaussian.statistics.clear()
            for index, tensors in enumerate(sets):
                gaussian.statistics.store(index, tensors)
            gaussian.refreshed_at.copy_(gaussian.steps)


@dataclass(frozen=True, kw_only=True)
class GaussianMethod(Method):
    """`scales` are the values that validation data chooses from."""

    scales: ClassVar[tuple[float, ...]]
    how_to_fit = "Call uq.finetune(model, data) (--data and --finetune), or model.attach(optimizer) before your own loop."

    members: int = option(
        8, "The number of draws. With BatchNorm they are fixed by the fit.", at_least=2, at_most=MAX_MEMBERS
    )
    scale: float | None = option(
        None, "A factor on the standard deviation of the weights. Default: 1, or chosen on --val.", above=0
    )

    @abstractmethod
    def gaussian(self, net: nn.Module, names: Sequence[str], norms: Sequence[str]) -> GaussianWeights: ...

    def plan(self, survey: Survey, region: Region) -> Plan:
        plan = weights_plan(survey, region, "Gaussian over its weights")
        covered = {edit.path for edit in plan.edits}
        first = min((site.order for site in survey.sites if site.path in covered), default=None)
        norms = [
            Edit(site.path, _OWN_STATISTICS)
            for site in usable(survey.layers("norm"), region)[0]
            if first is not None
            and site.order > first
            and updates_statistics(module_at(survey.net, site.path))
        ]
        return replace(plan, edits=(*plan.edits, *norms))

    def build(self, setup: Setup) -> Sampler:
        setup.train_region()
        norms = [edit.path for edit in setup.plan.edits if edit.action == _OWN_STATISTICS]
        gaussian = self.gaussian(setup.net, covered_names(setup.plan), norms)
        sampler = GaussianSampler(setup.net, gaussian, self.members)
        sampler.adapting_norms = [module_at(setup.net, path) for path in norms]
        return sampler

    def train(self, run: Run) -> None:
        run.train()

    def fit(self, model: UncertainModel, run: Run) -> None:
        sampler = sampler_of(model)
        sampler.gaussian.seed.fill_(run.seed % 2**62)
        self.train(run)
        sampler.recent = RefreshInputs()
        if sampler.gaussian.norms:
            batches = run.batches("statistics", augment=run.augment)
            sampler.refresh(RefreshInputs.first_of(model.inputs(x) for x, _ in batches))

    def tune(self, model: UncertainModel, val: Data) -> None:
        sampler = sampler_of(model)
        inputs = RefreshInputs.first_of(
            model.inputs(x) for x, _ in val.batches(batch_size_for(model), shuffle=True)
        )

        def set_scale(scale: float) -> None:
            sampler.gaussian.scale.fill_(scale)
            if sampler.gaussian.norms:
                sampler.refresh(inputs)

        with model.evaluating():
            if self.scale is None:
                choose_noise(model, val, "scale", self.scales, set_scale)
            elif not sampler.gaussian.statistics.count:
                set_scale(self.scale)


def sampler_of(model: UncertainModel) -> GaussianSampler:
    assert isinstance(model.sampler, GaussianSampler)
    return model.sampler
