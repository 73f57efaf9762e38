"""Deep ensembles (Lakshminarayanan et al., 2017): several models joined, or one forked and fine-tuned."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from uqconvert.data.base import Data
from uqconvert.data.preprocessing import ImagePreprocessing
from uqconvert.engine.graph.plan import Plan
from uqconvert.engine.graph.regions import Region
from uqconvert.engine.graph.rewriting import module_at
from uqconvert.engine.graph.survey import Survey
from uqconvert.engine.noise import seeded_construction, seeded_generator
from uqconvert.errors import MAX_MEMBERS, UQError
from uqconvert.messages import note
from uqconvert.methods.base import CompositeMethod, Composition, Setup
from uqconvert.methods.ensemble import diversity
from uqconvert.methods.ensemble.joining import JoinedSampler, copy_for_joining, plan_join
from uqconvert.methods.shared.members import region_tensor_names
from uqconvert.methods.shared.stacking import (
    NEEDS_VALIDATION,
    CombinedMembers,
    ForkSampler,
    MemberSampler,
    edits_for_copies,
)
from uqconvert.methods.source import Source
from uqconvert.model.opening import require_labels
from uqconvert.model.predictor import Predictor
from uqconvert.model.trainers import FittedBy
from uqconvert.model.uncertain import UncertainModel
from uqconvert.options import documented, option
from uqconvert.training.loop import Recipe, Run

_SOURCES_OF_DIVERSITY = ("order", "init", "bagging", "features", "boosting")
_FORKS = 3
_FRESH_RATE = 5
# Harder images give the forks something to learn, and the source keeps what it knew from data that they lack.
_IMAGE_RECIPE = Recipe(lr=0.02, epochs=2, distil=0.5, augment="strong")


@documented('model = uq.calibrate(uq.convert([first, second], uq.Ensemble()), "val/")')
@dataclass(frozen=True, kw_only=True)
class Ensemble(CombinedMembers[MemberSampler], CompositeMethod[MemberSampler]):
    """Join several checkpoints or converted models, or fork one checkpoint into fine-tuned members.

    Forks are less diverse than networks that were trained apart. Each fork gets all the epochs of --finetune.
    """

    name = "ensemble"
    needs_likelihood = "it weighs its members by their likelihood on one fixed output"
    varies_weights = True
    recipe = Recipe(lr=0.02, epochs=1)

    members: int | None = option(
        None, f"The number of forks. Default: {_FORKS}.", at_least=2, at_most=MAX_MEMBERS
    )
    diversity: tuple[str, ...] = option(
        ("order",), f"What makes forks differ: any of {', '.join(_SOURCES_OF_DIVERSITY)}."
    )
    feature_share: float = option(0.8, "With features, the share that each fork sees.", above=0, below=1)
    own_crops: bool = option(
        True, "Let each joined model crop the first one's input as its own preprocessing would."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.diversity:
            if name not in _SOURCES_OF_DIVERSITY:
                raise UQError(f"diversity={name!r} is not valid.", f"Use {', '.join(_SOURCES_OF_DIVERSITY)}.")

    def gather(self, sources: Sequence[Any], convert: Callable[..., UncertainModel]) -> Composition | None:
        if len(sources) < 2:
            return None
        if len(sources) > MAX_MEMBERS:
            raise UQError(f"There are {len(sources)} models to join.", f"Give at most {MAX_MEMBERS}.")
        if self.members not in (None, len(sources)) or set(self.diversity) - {"order"}:
            raise UQError(
                f"members and diversity are for forks of one network, and {len(sources)} were given.",
                "Leave them out to join the networks, or pass only one.",
            )
        start = self.start or (None if self.include else self.default_start)
        plain = Source(
            start=start, include=self.include, exclude=self.exclude, train_frozen=self.train_frozen
        )
        parts = [copy_for_joining(s) if isinstance(s, UncertainModel) else convert(s, plain) for s in sources]
        parts = [part.to(parts[0].device, parts[0].dtype) for part in parts]
        return Composition(parts, plan_join(parts, [NEEDS_VALIDATION] * (self.combine == "stacking")))

    def compose(self, parts: Sequence[UncertainModel]) -> MemberSampler:
        return JoinedSampler(parts, self.own_crops)

    def prepare_composed(self, model: Predictor[MemberSampler], example_input: Any) -> None:
        """Each part applies its own temperature, so the whole starts without one."""
        parts = model.sampler.parts()
        model.class_names = next((part.class_names for part in parts if part.class_names), None)
        model.preprocessing = next((part.preprocessing for part in parts if part.preprocessing), None)

    def plan(self, survey: Survey, region: Region) -> Plan:
        edits = edits_for_copies(survey, region, f"weights forked into {self.members or _FORKS} members")
        if edits and "features" in self.diversity:
            edits += (diversity.plan_mask(survey, region),)
        return Plan(edits, notes=("Forks are less diverse than networks that were trained apart.",))

    def build(self, setup: Setup) -> MemberSampler:
        names = region_tensor_names(setup)
        names += [diversity.add_mask(setup.net, e) for e in setup.plan.edits if e.kind == diversity.MASKED]
        return ForkSampler(setup, names, self.members or _FORKS)

    def fitted_by(self, model: Predictor[MemberSampler]) -> FittedBy:
        return "gradients" if model.sampler.parts() else "finetune"

    def recipe_for(self, model: Predictor[MemberSampler]) -> Recipe:
        forks_images = isinstance(model.preprocessing, ImagePreprocessing) and not model.sampler.parts()
        return _IMAGE_RECIPE if forks_images else self.recipe

    def param_groups(self, model: Predictor[MemberSampler], lr: float) -> list[dict[str, Any]]:
        groups = super().param_groups(model, lr)
        return [group | {"lr": lr * _FRESH_RATE} for group in groups] if "init" in self.diversity else groups

    def needs_new_statistics(self) -> bool:
        return bool({"init", "features"} & set(self.diversity))

    def fit(self, model: Predictor[MemberSampler], run: Run) -> None:
        # With nothing but one teacher to learn from, the members would only come to agree.
        require_labels(run.data, "ensemble")
        self.forget_shares(model, run)
        if isinstance(model.sampler, ForkSampler):
            _Forking(self, model.sampler, run).train_all()
        elif isinstance(model.sampler, JoinedSampler):
            model.sampler.require_learners()
            run.train()


def _sources_for(method: Ensemble, run: Run) -> set[str]:
    sources = set(method.diversity) - {"order"}
    if sources or diversity.order_can_differ(run.data, run.recipe.batch_size):
        return sources
    note("The data is one batch, or comes in one fixed order, so the forks differ by bagging.")
    return {"bagging"}


class _Forking:
    """One fine-tune of every fork in turn. Forks that were fitted before go on from their own weights."""

    def __init__(self, method: Ensemble, sampler: ForkSampler, run: Run) -> None:
        self.method, self.model, self.run, self.sampler = method, run.model, run, sampler
        self.sets = self.sampler.sets
        self.origin = None if self.sampler.is_fitted() else self.sets.own_values()
        self.sources = _sources_for(method, run)
        self.data = diversity.countable(run.data) if {"bagging", "boosting"} & self.sources else run.data
        self.losses: Tensor | float = 0.0

    def train_all(self) -> None:
        for member in range(self.sampler.members):
            with seeded_construction(seeded_generator(self.run.seed, "fork", member).initial_seed()):
                data = self._data_for(member)
                self._start(member)
            if self.run.train(data=data, title=f"Member {member + 1} of {self.sampler.members}"):
                self.sets.store(member)

    def _data_for(self, member: int) -> Data:
        if "boosting" in self.sources and member:
            self.sets.load(self.sets.values(member - 1))
            self.losses = self.losses + diversity.example_losses(self.model, self.data)
            return diversity.boosted(self.data, torch.as_tensor(self.losses))
        return diversity.bootstrap(self.data) if "bagging" in self.sources else self.data

    def _start(self, member: int) -> None:
        self.sets.load(self.origin or self.sets.values(member))
        if self.origin is None:
            return
        if "init" in self.sources:
            diversity.reinitialise([module_at(self.sampler.net, path) for path in self.model.plan.region])
        for module in self.sampler.modules():
            if isinstance(module, diversity.FeatureMask):
                module.choose(self.method.feature_share)
