"""Asymmetric duos (Zhou et al., 2025): the sum of two networks' logits, with weights fitted on validation data."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from uqconvert.calibration.noise import losses_of
from uqconvert.checkpoints.sources import load_source
from uqconvert.data.base import Data
from uqconvert.engine.draws import Draws, LabelledDraws
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.graph.plan import Edit, Plan
from uqconvert.engine.graph.regions import Region
from uqconvert.engine.graph.survey import Survey
from uqconvert.engine.sampler import Request
from uqconvert.errors import UQError
from uqconvert.messages import note, warn
from uqconvert.methods.base import CompositeMethod, Composition, Setup
from uqconvert.methods.duo.partners import (
    converted_partner,
    default_partner,
    describe_partner,
    has_same_weights,
)
from uqconvert.methods.duo.sampler import DuoSampler
from uqconvert.methods.ensemble.joining import copy_for_joining
from uqconvert.methods.source import Source
from uqconvert.model.loop import inferring, inputs_of, some_of
from uqconvert.model.opening import require_labels
from uqconvert.model.predictor import Predictor
from uqconvert.model.trainers import FittedBy
from uqconvert.model.uncertain import UncertainModel
from uqconvert.options import documented, option
from uqconvert.tasks.likelihood import Likelihood
from uqconvert.tasks.measures import rise
from uqconvert.training.loop import Recipe, Run
from uqconvert.training.probing import EXAMPLES_FOR_PROBE, classifies_whole_inputs, fit_head, minimise

_EXAMPLES_BEFORE_TRAINING, _EXAMPLES_FOR_WEIGHTS = 4096, 10_000
_ERRORS = 1.645
# A Gaussian prior on the weights, which leans to the source, keeps a small sample from erring.
_WEIGHT_PRECISION = 8.0


class _Given(str):
    """A module's name, which carries the module until it has been converted."""

    net: nn.Module


@documented('model = uq.finetune(uq.convert(net, uq.Duo(partner="resnet18")), "train/", val="val/")')
@dataclass(frozen=True, kw_only=True)
class Duo(CompositeMethod[DuoSampler]):
    """Pair the source with a second pretrained network, and sum their logits with weights fitted on --val.

    A partner with other classes gets a new head from --data. --finetune also trains its last stage.
    """

    name = "duo"
    needs_likelihood = "it adds two networks' logits, class by class"
    takes_graphs = False
    shares_views = False
    sets_own_noise = True
    recipe = Recipe(optimizer="adam", lr=1e-3, epochs=0, augment=False, trains=False, trial_reach=1.0)
    how_to_fit = "Its partner needs a head: call uq.finetune(model, data), or pass --data."

    partner: str | None = option(
        None,
        "A checkpoint, a timm name or hf-hub:NAME. Default: the source's published weights, or a small network.",
    )
    partner_arch: str | None = option(
        None, "The architecture of a partner's checkpoint: NAME or FILE.py:FACTORY."
    )
    partner_size: int | None = option(
        None,
        "The shorter side of the partner's images. Default: the source's, and at least 96.",
        at_least=1,
        at_most=4096,
    )

    def __post_init__(self) -> None:
        given: Any = self.partner
        if isinstance(given, nn.Module):
            net, given = given, _Given(type(given).__name__)
            given.net = net
        object.__setattr__(self, "partner", str(given) if isinstance(given, PathLike | str) else given)
        super().__post_init__()
        if isinstance(given, _Given):
            object.__setattr__(self, "partner", given)

    def gather(self, sources: Sequence[Any], convert: Callable[..., UncertainModel]) -> Composition:
        if len(sources) != 1:
            raise UQError(
                f"duo takes one source, and {len(sources)} were given.",
                "Give the other as --partner (partner=).",
            )
        (given,) = sources
        source = copy_for_joining(given) if isinstance(given, UncertainModel) else convert(given, Source())
        _check_source(source)
        name, net = self._partner(source)
        trained_part = Source(
            start=self.start or (None if self.include else self.default_start),
            include=self.include,
            exclude=self.exclude,
            train_frozen=self.train_frozen,
        )
        partner = converted_partner(source, net, trained_part, self.partner_size, convert)
        if partner.origin.output is not None and has_same_weights(source, net):
            raise UQError(
                "The partner has the source's own weights, so it would add nothing.",
                "Choose another network.",
            )
        counts = [sum(parameter.numel() for parameter in part.parameters()) for part in (source, partner)]
        plan = Plan(
            (Edit("partner", "a second network, whose logits are added"),),
            notes=(*source.plan.notes, describe_partner(name, source, partner)),
            source_parameters=counts[0],
            added_parameters=counts[1],
        )
        # A file keeps the partner's name, and no path to it.
        return Composition([source, partner], plan, replace(self, partner=name, partner_arch=None))

    def _partner(self, source: UncertainModel) -> tuple[str, nn.Module]:
        if self.partner is None:
            return default_partner(source)
        if not isinstance(self.partner, _Given):
            loaded = load_source(self.partner, arch=self.partner_arch)
            return Path(self.partner).name if loaded.path else self.partner, loaded.net
        if isinstance(self.partner.net, UncertainModel):
            raise UQError(
                "The partner is a converted model.", "Pass a plain network, or join the two with ensemble."
            )
        return str(self.partner), self.partner.net

    def fitted_by(self, model: Predictor[DuoSampler]) -> FittedBy:
        return "gradients" if model.sampler.is_fitted() else "finetune"

    def compose(self, parts: Sequence[UncertainModel]) -> DuoSampler:
        return DuoSampler(*parts)

    def plan(self, survey: Survey, region: Region) -> Plan:
        raise UQError("A duo is made of two networks.", "Convert it with uq.convert.")

    def build(self, setup: Setup) -> DuoSampler:
        raise UQError("This duo has lost its two networks.", "Convert it again.")

    def recipe_for(self, model: Predictor[DuoSampler]) -> Recipe:
        """A partner that came with its head needs no data."""
        return replace(self.recipe, trains=model.sampler.second.origin.output is not None)

    def fit(self, model: Predictor[DuoSampler], run: Run) -> None:
        require_labels(run.data, "duo")
        sampler = model.sampler
        sampler.is_weighted.fill_(False)
        if sampler.second.origin.output is None and not (sampler.is_fitted() and run.recipe.epochs):
            _fit_head(model, run)
        if run.recipe.epochs:
            run.train(title="Training the partner's last stage")

    def tune(self, model: Predictor[DuoSampler], val: Data) -> None:
        sampler, task, batches = model.sampler, model.state.task, []
        for inputs, targets in inputs_of(model, some_of(val, _EXAMPLES_FOR_WEIGHTS)):
            assert targets is not None
            with inferring(model, Request()):
                batches.append((sampler.both(inputs, Request()).float().cpu(), targets.cpu()))
        both, targets = (
            torch.cat(each, axis) for each, axis in zip(zip(*batches, strict=True), (1, 0), strict=True)
        )
        held = [[LabelledDraws([Draws(logits[None])], targets)] for logits in both]
        tasks = [task.calibrated(each, quiet=True) for each in held]
        # The difference leaves out any class offsets. The sum gets its own.
        ends = torch.stack([each.likelihood.tempered(torch.tensor([[0.0], [1.0]]))[:, 0] for each in tasks])
        scales = ends[:, 1] - ends[:, 0]
        weights = scales * weights_of_sum(
            torch.stack([s * z for s, z in zip(scales, both, strict=True)]), targets, task.likelihood
        )
        if not (sampler.is_weighted and torch.equal(sampler.weights, weights.to(sampler.weights))):
            sampler.weights, sampler.scales = weights.to(sampler.weights), scales.to(sampler.scales)
            sampler.is_weighted.fill_(True)
            note(f"The source's logits weigh {weights[0]:.2f}, and the partner's {weights[1]:.2f}.")
            _compare_alone(*map(losses_of, tasks, held))


def _check_source(source: UncertainModel) -> None:
    if source.fitted.untrained_head:
        raise UQError(
            "duo needs a source that is trained for these classes.", "For a new task, use lora-ensemble."
        )
    if not classifies_whole_inputs(source):
        raise UQError(
            f"duo sums the logits of whole inputs' classes, and this is a {source.task.name} model.",
            "Join two such networks with ensemble.",
        )


def _fit_head(model: Predictor[DuoSampler], run: Run) -> None:
    data = some_of(run.data, _EXAMPLES_BEFORE_TRAINING if run.recipe.epochs else EXAMPLES_FOR_PROBE)
    title = "Reading the partner's features" * run.show_progress

    def batches() -> Iterator[tuple[Inputs, Tensor | None]]:
        for inputs, targets in inputs_of(model, data, title):
            run.check_time()
            yield model.sampler.partner_inputs(inputs), targets

    fit_head(model.sampler.second, batches(), "Choose another partner.", run.precision)
    model.sampler.has_head.fill_(True)


def _compare_alone(source: Tensor, partner: Tensor) -> None:
    gain = rise(partner, source)
    if gain.mean > _ERRORS * gain.error:
        warn(
            f"The partner alone is better than your model: on the validation data its NLL is {partner.mean():.3f}, "
            f"where the source's is {source.mean():.3f}, each with a temperature. Consider building on the partner instead."
        )


def weights_of_sum(both: Tensor, targets: Tensor, likelihood: Likelihood[Any]) -> Tensor:
    """`both` is the two networks' logits, each at its own temperature. Neither weight is negative."""
    start = torch.tensor([0.75, 0.25])
    roots = start.sqrt().requires_grad_(True)

    def loss() -> Tensor:
        weights = roots.square()
        prior = _WEIGHT_PRECISION * (weights - start).square().sum() / (2 * len(targets))
        return likelihood.loss(weights[0] * both[0] + weights[1] * both[1], targets) + prior

    minimise(loss, roots)
    return roots.detach().square()
