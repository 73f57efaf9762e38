"""LoRA-Ensemble (Halbheer et al., 2024): member m computes W x + B_m A_m x, over the frozen W."""

import inspect
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uqconvert.calibration.noise import NoiseLevels
from uqconvert.data.base import Data
from uqconvert.engine.graph.plan import Edit, Plan, Skip
from uqconvert.engine.graph.regions import Region
from uqconvert.engine.graph.rewriting import Wrapper, join, module_at, replace_module, tensor_at
from uqconvert.engine.graph.survey import Site, Survey, survey
from uqconvert.engine.noise import Draw, NoiseLayer, Variation
from uqconvert.engine.sampler import NetworkSampler, Sampler
from uqconvert.errors import MAX_MEMBERS
from uqconvert.methods.base import Method, Setup, usable
from uqconvert.methods.shared.members import mean_of, stacked, with_own_rate
from uqconvert.methods.shared.posterior.last_layer import head_link
from uqconvert.methods.shared.posterior.stored import scaled_levels
from uqconvert.methods.shared.rank_one import widths
from uqconvert.model.loop import inputs_of, some_of
from uqconvert.model.predictor import Predictor
from uqconvert.options import documented, option
from uqconvert.training.loop import Recipe, Run
from uqconvert.training.probing import (
    EXAMPLES_FOR_PROBE,
    classifies_whole_inputs,
    head_feature,
    probe_with_gain,
    read_feature,
    set_head,
)

_CONVOLUTIONS = {nn.Conv1d: F.conv1d, nn.Conv2d: F.conv2d, nn.Conv3d: F.conv3d}
_HIGHEST_RANK, _SHARE_ADDED, _HEAD_RATE = 8, 0.045, 3
_PROBE_GAINS = (1.25, 1.5, 1.75, 2.0, 2.5, 3.0)
# The share of what the members have learnt beyond the probe. Only a model that began at a probe has one.
_SHARE = "update_share"
T = TypeVar("T")
_NEW_TASK = Recipe(
    optimizer="adam", lr=1e-3, epochs=3, batch_size=32, augment=False, max_gradient_norm=1.0, fewest_steps=90
)


class _Update(NoiseLayer):
    """Each member's A and B. B starts at zero, so every member starts as the source."""

    def __init__(self, site: str, layer: Any, members: int, rank: int, gain: float) -> None:
        super().__init__(site)
        shape = layer.weight.shape
        spread = gain * math.sqrt(2 / (shape[1:].numel() + rank))
        self.down = nn.Parameter(spread * torch.randn(members, rank, *shape[1:]))
        self.up = nn.Parameter(torch.zeros(members, shape[0], rank, *[1] * (len(shape) - 2)))
        self.convolve = next(
            (function for cls, function in _CONVOLUTIONS.items() if isinstance(layer, cls)), None
        )
        self.geometry = (layer.stride, layer.padding, layer.dilation) if self.convolve else ()

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        self.calls += 1
        if self.draw is None:  # The mean of the members' updates is one of a higher rank.
            down, up = self.down.flatten(0, 1), self.up.transpose(0, 1).flatten(1, 2) / len(self.up)
        else:
            down, up = self.draw.select(self.down), self.draw.select(self.up)
        apply = self.convolve or F.linear
        return y + apply(apply(x, down, None, *self.geometry), up)


class LowRankLayer(Wrapper):
    def __init__(self, layer: nn.Module, update: _Update) -> None:
        super().__init__(layer)
        self.update = update

    def forward(self, input: Tensor) -> Tensor:
        return self.update(input, self.inner(input))


class MemberHead(Variation):
    """A new head for each member. They start apart, and their mean is the network's own."""

    def __init__(self, net: nn.Module, path: str, members: int) -> None:
        super().__init__()
        head: Any = module_at(net, path).requires_grad_(False)
        self.path, noise = path, torch.randn(members, *head.weight.shape).to(head.weight)
        self.weight = nn.Parameter(head.weight.detach() + 0.01 * (noise - noise.mean(0)))
        self.bias = nn.Parameter(stacked(head.bias, members))

    @torch.no_grad()
    def move_to(self, weight: Tensor, bias: Tensor) -> None:
        """Give the heads this mean. They stay as far apart as they were."""
        for values, mean in ((self.weight, weight), (self.bias, bias)):
            values.add_(mean.to(values).view_as(values[0]) - mean_of(values))

    def names(self) -> Sequence[str]:
        return [join(self.path, name) for name in ("weight", "bias")]

    def tensors(self, net: nn.Module, draw: Draw) -> dict[str, Tensor]:
        return dict(zip(self.names(), map(draw.select, (self.weight, self.bias)), strict=True))

    def centre(self, net: nn.Module) -> dict[str, Tensor]:
        return dict(zip(self.names(), (mean_of(self.weight), mean_of(self.bias)), strict=True))


class LoraSampler(NetworkSampler):
    def train(self, mode: bool = True) -> Self:
        """The backbone keeps its dropout off, so that its trunk gives the same values in every epoch."""
        super().train(mode)
        self.net.eval()
        return self

    def is_fitted(self) -> bool:
        return any(module.up.any() for module in self.modules() if isinstance(module, _Update))


@documented('model = uq.finetune(uq.convert(net, uq.LoraEnsemble(rank=4), num_classes=5), "train/")')
@dataclass(frozen=True, kw_only=True)
class LoraEnsemble(Method[Sampler]):
    """Give each member its own low-rank updates and head, on one frozen backbone.

    It is for a new task (--num-classes) with few labelled examples.
    """

    name = "lora-ensemble"
    recipe = Recipe(optimizer="adam", lr=1e-3, epochs=1, batch_size=32, augment=False, max_gradient_norm=1.0)

    members: int = option(4, "The number of members.", at_least=2, at_most=MAX_MEMBERS)
    rank: int | None = option(
        None,
        f"The rank of each update. Default: {_HIGHEST_RANK}, or less if the file would grow by 5%.",
        at_least=1,
        at_most=1024,
    )
    gain: float = option(2.0, "The size of each member's random start, as Xavier's gain.", above=0)

    def plan(self, survey: Survey, region: Region) -> Plan:
        sites, skips = usable(survey.layers("linear", "conv"), region)
        faults = {site.path: _fault(site, module_at(survey.net, site.path)) for site in sites}
        layers: dict[str, Any] = {
            path: module_at(survey.net, path) for path, fault in faults.items() if not fault
        }
        rank = self.rank or self._affordable_rank(survey, list(layers.values()))
        edits = (Edit(path, f"an update of rank {rank} for each member", {"rank": rank}) for path in layers)
        return Plan(tuple(edits), (*skips, *(Skip(path, fault) for path, fault in faults.items() if fault)))

    def _affordable_rank(self, survey: Survey, layers: list[Any]) -> int:
        head = survey.head()
        heads = 0 if head is None else sum(p.numel() for p in module_at(survey.net, head.path).parameters())
        allowed = _SHARE_ADDED * sum(p.numel() for p in survey.net.parameters()) / self.members
        each = sum(layer.weight[0].numel() + len(layer.weight) for layer in layers)
        # A head that leaves no room would do so at any rank.
        return min(max(int((allowed - heads * (heads < allowed / 2)) / max(each, 1)), 1), _HIGHEST_RANK)

    def build(self, setup: Setup) -> Sampler:
        net, head = setup.net, setup.plan.head
        heads = [] if head is None else [MemberHead(net, head.path, self.members)]
        edits = [edit for edit in setup.plan.edits if head is None or edit.path != head.path]
        for edit in edits:
            layer: Any = module_at(net, edit.path)
            update = _Update(edit.path, layer, self.members, edit.settings["rank"], self.gain)
            replace_module(net, layer, LowRankLayer(layer, update.to(layer.weight)))
        return (LoraSampler if edits else NetworkSampler)(net, heads, members=self.members)

    def recipe_for(self, model: Predictor[Sampler]) -> Recipe:
        return _NEW_TASK if model.origin.output is None else self.recipe

    def fit(self, model: Predictor[Sampler], run: Run) -> None:
        has_probe = _SHARE in model.fitted.facts or _start_from_probe(model, run)
        run.train()
        if has_probe:
            model.remember(**{_SHARE: 1.0})

    def noise_levels(self, model: Predictor[Sampler], data: Data) -> NoiseLevels | None:
        """Shares of the way from the probe, which the network's own head holds, to the trained members."""
        if _SHARE not in model.fitted.facts or (net := model.sampler.source_net()) is None:
            return None
        (heads,), ups = _heads(model), [each.up for each in model.modules() if isinstance(each, _Update)]
        starts: list[Any] = [*(tensor_at(net, name) for name in heads.names()), *(0.0 for _ in ups)]
        return scaled_levels(
            model,
            _SHARE,
            [heads.weight, heads.bias, *ups],
            lambda index, values, by: starts[index] + by * (values - starts[index]),
        )

    def limit_noise(self, model: Predictor[Sampler], train: Data) -> None:
        """Training data cannot show whether the members are better than the probe."""

    def param_groups(self, model: Predictor[Sampler], lr: float) -> list[dict[str, Any]]:
        return with_own_rate(super().param_groups(model, lr), _heads(model), lr * _HEAD_RATE)


def _heads(model: Predictor[Sampler]) -> list[MemberHead]:
    return [module for module in model.sampler.modules() if isinstance(module, MemberHead)]


def _in_time(batches: Iterable[T], run: Run) -> Iterator[T]:
    for batch in batches:
        run.check_time()
        yield batch


def _start_from_probe(model: Predictor[Sampler], run: Run) -> bool:
    """Move new heads to the linear probe. Returns whether there is such a probe."""
    if not (model.fitted.untrained_head and _heads(model) and model.task.has_likelihood):
        return False
    classifies = classifies_whole_inputs(model)
    if not (classifies or _head_gives_values(model)) or (feature := head_feature(model)) is None:
        return False
    batches = inputs_of(
        model, some_of(run.data, EXAMPLES_FOR_PROBE), "Reading the features" * run.show_progress
    )
    x, y = read_feature(model, feature, _in_time(batches, run), run.precision)
    gains = _PROBE_GAINS if classifies else ()
    weight, bias, gain = probe_with_gain(x, y, model.task.outputs, model.task.likelihood, gains)
    set_head(model, gain * weight, gain * bias)
    # The members start without the gain, since a head that is sure of the training data leaves them little to learn.
    _heads(model)[0].move_to(weight, bias)
    return True


def _head_gives_values(model: Predictor[Sampler]) -> bool:
    """Whether the head's outputs are themselves a regression's, with one value for each input and target."""
    net = model.sampler.source_net()
    if net is None or model.task.has_classes or model.task.wider_head is not None:
        return False
    found = survey(net, model.probe_inputs())
    return found.output.ndim <= 2 and head_link(found) == "direct"


def _fault(site: Site, layer: Any) -> str | None:
    if site.use != "called":
        return "its parent reads its weight and never calls it"
    if not isinstance(layer, (nn.Linear, *_CONVOLUTIONS)) or getattr(layer, "groups", 1) != 1:
        return "it is a grouped or transposed convolution, or no standard layer"
    if inspect.getattr_static(layer, "forward") not in [
        vars(cls)["forward"] for cls in (nn.Linear, *_CONVOLUTIONS)
    ]:
        axis = site.channel_axis or -1
        plain = tuple(shape and shape[axis] for shape in (site.input_shape, site.output_shape)) == widths(
            layer
        )
        return None if plain and isinstance(layer, nn.Linear) else "it has forward code of its own"
    return None
