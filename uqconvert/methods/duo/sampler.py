"""Two networks whose logits are summed. How far they disagree is the epistemic uncertainty."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from uqconvert.decisions.scores import HEAD, PARTNER
from uqconvert.engine.draws import Draws, widened
from uqconvert.engine.features import Features
from uqconvert.engine.graph.features import FeatureSite, choose_features
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.graph.rewriting import first_weight
from uqconvert.engine.graph.survey import survey
from uqconvert.engine.sampler import Request, Sampler
from uqconvert.engine.views import Views
from uqconvert.messages import warn
from uqconvert.methods.duo.pair import summed, times
from uqconvert.methods.duo.stages import LaterDrawsAndPartner, LaterPartner
from uqconvert.methods.shared.derived_inputs import derived
from uqconvert.model.adaptive import StagedSampler, Stages
from uqconvert.model.uncertain import UncertainModel


class DuoSampler(StagedSampler):
    """`weights` multiply the two networks' logits in the sum, and `scales` when each stands alone."""

    weights: Tensor
    scales: Tensor
    has_head: Tensor
    is_weighted: Tensor

    def __init__(self, source: UncertainModel, partner: UncertainModel) -> None:
        super().__init__()
        self.first, self.second = source.requires_grad_(False), partner
        has_head, like = partner.origin.output is not None, first_weight(source)
        # A new head may have learnt next to nothing, so it counts only once validation data has weighed it.
        self.register_buffer("weights", torch.tensor([0.5, 0.5] if has_head else [1.0, 0.0]).to(like))
        self.register_buffer("scales", torch.ones(2).to(like))
        self.register_buffer("has_head", torch.tensor(has_head, device=source.device))
        self.register_buffer("is_weighted", torch.tensor(False, device=source.device))
        self.eval()

    def parts(self) -> Sequence[Any]:
        return [self.first, self.second]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.first.eval()
        return self

    def count(self, samples: int | None) -> int:
        return 1

    def is_fitted(self) -> bool:
        return bool(self.has_head)

    def warn_if_incomplete(self) -> None:
        if not self.is_weighted:
            until = "the two count the same" if self.weights[1] else "the answers are the source's own"
            warn(f"The weights of a duo need validation data (--val, or uq.calibrate). Until then, {until}.")

    def partner_inputs(self, inputs: Inputs) -> Inputs:
        return derived(inputs, self.first.preprocessing, self.second.preprocessing)

    def source_draws(self, inputs: Inputs, request: Request) -> Iterator[Draws]:
        """The default draws of a source that has some, or `request.only` those."""
        with _recording(request, partner=False) as features:
            own = self.first.request(seed=request.seed, plain=request.plain, features=features)
            own = replace(own, samples=None, settled_below=None, only=request.only)
            yield from self.first.unchecked_draws(inputs, own)

    def combined(self, draws: Iterable[Draws]) -> Tensor:
        """The logits that some of the source's draws give together, under its own calibration."""
        likelihood = self.first.task.likelihood
        return widened(likelihood.drop_in(likelihood.combine(draws)))

    def source_logits(self, inputs: Inputs, request: Request) -> Tensor:
        if request.noise and self.first.has_epistemic:
            return self.combined(self.source_draws(inputs, replace(request, only=None)))
        with _recording(request, partner=False) as features:
            logits = self.first.sampler.centre_and_features(inputs, request.plain, features)
        return widened(self.first.task.likelihood.tempered(logits))

    def partner_logits(self, inputs: Inputs, request: Request) -> Tensor:
        with _recording(request, partner=True) as features:
            own = self.partner_inputs(inputs)
            return widened(self.second.sampler.centre_and_features(own, request.plain, features))

    def both(self, inputs: Inputs, request: Request) -> Tensor:
        """The logits of each, [2, batch, ...]."""
        logits = self.source_logits(inputs, request)
        return torch.stack([logits, self.partner_logits(inputs, request).reshape(logits.shape)])

    def draws(self, inputs: Inputs, request: Request) -> Iterator[Draws]:
        both = self.both(inputs, request)
        yield summed(times(self.weights, both).sum(0), times(self.scales, both))

    def stages(self, request: Request, views: bool) -> Stages:
        if request.skips == "both" and not views:
            return LaterDrawsAndPartner(self)
        return LaterPartner(self, Views(self).count(request.samples) if views else None)

    def centre(self, inputs: Inputs, plain: bool = True) -> Tensor:
        return self.centre_and_features(inputs, plain, None)

    def centre_and_features(self, inputs: Inputs, plain: bool, features: Features | None) -> Tensor:
        if self.training:  # Only the partner learns, so a trial step is judged by it alone.
            return self.second.sampler.centre(self.partner_inputs(inputs))
        return times(
            self.weights, self.both(inputs, Request(plain=plain, noise=False, features=features))
        ).sum(0)

    def training_draw(self, inputs: Inputs) -> Tensor:
        return self.second.sampler.training_draw(self.partner_inputs(inputs))

    def full_output(self, inputs: Inputs) -> Any:
        return self.first.sampler.full_output(inputs)

    def source_net(self) -> nn.Module | None:
        return self.first.sampler.source_net()

    def partner(self) -> Sampler:
        return _PartnerAlone(self)

    def partner_features(self) -> tuple[FeatureSite, ...]:
        sites = choose_features(survey(self.second.sampler.net, self.second.probe_inputs()))
        return tuple(replace(site, name=PARTNER) for site in sites if site.name == HEAD)


@contextmanager
def _recording(request: Request, partner: bool) -> Iterator[Features | None]:
    """The features that `request` still wants of one network. Their values go to `request` at the end."""
    every = request.pending_features
    wanted = (
        {name: each for name, each in every.wanted.items() if (name == PARTNER) == partner} if every else {}
    )
    yield (own := Features(wanted) if wanted else None)
    if every is not None and own is not None:
        every.values.update(own.values)


class _PartnerAlone(Sampler):
    deterministic = True

    def __init__(self, duo: DuoSampler) -> None:
        super().__init__()
        self.duo, self.lock = duo, duo.lock

    def train(self, mode: bool = True) -> Self:
        """The duo keeps its own mode."""
        self.training = mode
        return self

    def count(self, samples: int | None) -> int:
        return 1

    def draws(self, inputs: Inputs, request: Request) -> Iterator[Draws]:
        yield Draws(self.centre(inputs, request.plain)[None])

    def centre(self, inputs: Inputs, plain: bool = True) -> Tensor:
        return self.duo.scales[1] * self.duo.second.sampler.centre(self.duo.partner_inputs(inputs), plain)

    def training_draw(self, inputs: Inputs) -> Tensor:
        return self.centre(inputs)
