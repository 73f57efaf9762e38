"""What every method provides, and the base of those that are made of converted models."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn

from uqconvert.calibration.noise import NoiseLevels, choose_noise, limit_noise
from uqconvert.data.base import Data
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.graph.layers import updates_statistics
from uqconvert.engine.graph.plan import Plan, Skip
from uqconvert.engine.graph.regions import Region, start_for_trainable
from uqconvert.engine.graph.rewriting import module_at, tensor_at
from uqconvert.engine.graph.survey import Site, Survey
from uqconvert.engine.sampler import Sampler
from uqconvert.model.predictor import HOW_TO_FIT, Predictor
from uqconvert.model.trainers import FittedBy
from uqconvert.model.uncertain import UncertainModel
from uqconvert.options import check_options, option
from uqconvert.tasks import Task
from uqconvert.training.loop import Recipe, Run

_NEW_HEAD_RATE = 10
S = TypeVar("S", bound=Sampler)


@dataclass(frozen=True)
class Setup:
    """What `build` works from, in `convert` and in `load` alike. `net` is ours to change, and is frozen."""

    net: nn.Module
    plan: Plan
    task: Task
    example: Inputs

    def region(self) -> list[nn.Module]:
        return [module_at(self.net, path) for path in self.plan.region]

    def region_norms(self) -> list[nn.Module]:
        """The norms in the region that can track batch statistics."""
        return [module for module in self.region() if updates_statistics(module)]

    def train_region(self) -> None:
        """Let the region's weights learn, apart from those that the source had frozen."""
        frozen = self.frozen()
        for module in self.region():
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(parameter.is_floating_point() and parameter not in frozen)

    def frozen(self) -> set[Tensor]:
        return {tensor_at(self.net, name) for name in self.plan.frozen}


class Handle:
    """What `attach` returns. This one does nothing, for the methods that need not follow the optimizer."""

    def detach(self) -> None:
        return None

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        return None


@dataclass(frozen=True, kw_only=True)
class Method(ABC, Generic[S]):
    """The options of a method, and its steps: `plan`, `build`, `prepare`, `fit`, `tune`.

    A method's own fields, made by `option`, also give its command's flags. Its docstring is the help.
    `S` is the type of its sampler, which its hooks find as `model.sampler`.
    """

    name: ClassVar[str]
    default_start: ClassVar[str] = "last"
    recipe: ClassVar[Recipe] = Recipe()
    how_to_fit: ClassVar[str] = HOW_TO_FIT
    # Whether its draws differ in the source's own weights, so that it has only the trainable ones to work on.
    varies_weights: ClassVar[bool] = False
    # Whether the amount of noise is `tune`'s or the user's. If not, calibration may narrow the draws' outputs.
    sets_own_noise: ClassVar[bool] = False
    # False for a method that must run the network on single examples, or read a layer's rows as examples.
    takes_graphs: ClassVar[bool] = True
    # Why it cannot serve a task that has no likelihood, such as writing text, if it cannot.
    needs_likelihood: ClassVar[str | None] = None

    start: str | None = option(
        None, "Convert from this module on, in execution order; or all, last (stage) or head."
    )
    include: tuple[str, ...] = option((), "Convert only the modules whose paths match this glob.")
    exclude: tuple[str, ...] = option((), "Leave the modules whose paths match this glob as they are.")
    train_frozen: bool = option(False, "Treat the weights that the source has frozen like all others.")

    views: bool = option(False, "Give each draw its own view of the image: a flip, a small shift.")

    def __post_init__(self) -> None:
        check_options(self)

    def first_module(self, survey: Survey) -> str:
        if self.start or self.include:
            return self.start or "all"
        return start_for_trainable(survey, self.default_start) if self.varies_weights else self.default_start

    @abstractmethod
    def plan(self, survey: Survey, region: Region) -> Plan:
        """The edits, skips and notes. The engine fills in the rest."""

    @abstractmethod
    def build(self, setup: Setup) -> S:
        """Apply the plan. A buffer that only fitting can size starts empty, and `load` resizes it."""

    def prepare(self, model: Predictor[S]) -> None:
        """Work that ends a conversion and that `load` need not repeat."""

    def lacks_spread_until_trained(self) -> bool:
        """Whether these options start every draw at the same function."""
        return False

    def fitted_by(self, model: Predictor[S]) -> FittedBy:
        """What it takes to fit the model in a training loop of the user's."""
        return "gradients" if self.recipe.trains else "finetune"

    def recipe_for(self, model: Predictor[S]) -> Recipe:
        """The defaults for fine-tuning this model."""
        return self.recipe

    def needs_new_statistics(self) -> bool:
        """Whether training changes what the norms see so much that the source's statistics cannot serve."""
        return False

    def fit(self, model: Predictor[S], run: Run) -> None:
        run.train()

    def noise_levels(self, model: Predictor[S], data: Data) -> NoiseLevels | None:
        """How to set the amount of noise, unless the user has. `data` is for a level that needs some inputs."""
        return None

    def tune(self, model: Predictor[S], val: Data) -> None:
        """Set the amount of noise on validation data."""
        if (levels := self.noise_levels(model, val)) is not None:
            choose_noise(model, val, levels.name, levels.values, levels.apply, levels.start)

    def limit_noise(self, model: Predictor[S], train: Data) -> None:
        """Without validation data: lower an amount of noise that does gross harm."""
        if (levels := self.noise_levels(model, train)) is not None:
            limit_noise(model, train, levels)

    def param_groups(self, model: Predictor[S], lr: float) -> list[dict[str, Any]]:
        """Weight decay would pull pretrained weights towards zero, so there is none."""
        head = set(new_head_parameters(model))
        learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = [
            {"params": [p for p in learning if p not in head], "lr": lr, "weight_decay": 0.0},
            {"params": [p for p in learning if p in head], "lr": lr * _NEW_HEAD_RATE, "weight_decay": 0.0},
        ]
        return [group for group in groups if group["params"]]

    def attach(self, model: Predictor[S], optimizer: torch.optim.Optimizer) -> Handle:
        return Handle()


def new_head_parameters(model: Predictor[Sampler]) -> list[nn.Parameter]:
    """The parameters of a head that `num_classes` or the task put in place of the source's."""
    net = getattr(model.sampler, "net", None)
    if model.plan.head is None or net is None:
        return []
    return list(module_at(net, model.plan.head.path).parameters())


def usable(sites: Sequence[Site], region: Region) -> tuple[list[Site], list[Skip]]:
    """The sites in the region that act on the prediction, and a skip for each that does not."""
    chosen = [site for site in sites if site in region]
    skips = [
        Skip(site.path, "it does not feed the output in eval mode") for site in chosen if site.use == "unused"
    ]
    return [site for site in chosen if site.use != "unused"], skips


@dataclass(frozen=True)
class Composition:
    """`method` has the options that gathering settled, if there were any."""

    parts: Sequence[UncertainModel]
    plan: Plan
    method: "CompositeMethod[Any] | None" = None


@dataclass(frozen=True, kw_only=True)
class CompositeMethod(Method[S]):
    # Whether a part's views become the views of the whole.
    shares_views: ClassVar[bool] = True

    @abstractmethod
    def gather(self, sources: Sequence[Any], convert: Callable[..., UncertainModel]) -> Composition | None:
        """The parts, from the user's `sources` by `convert(source, method)`. None asks for `plan` and `build`."""

    @abstractmethod
    def compose(self, parts: Sequence[UncertainModel]) -> S:
        """What `build` is, for the parts from `gather`."""

    def prepare_composed(self, model: Predictor[S], example_input: Any) -> None:
        """What `prepare` is, for a model from `compose`. `example_input` is the user's, or None."""
