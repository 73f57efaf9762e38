"""MIMO (Havasi et al., 2021): M inputs enter one network, and M heads each answer for their own.

A first layer over M concatenated inputs is a sum of M layers, one for each. So each member gets a copy of the
source's layer, which keeps all of its settings. The same serves for a whole block.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from uqconvert.calibration.noise import NoiseLevels
from uqconvert.data.base import Data
from uqconvert.engine.graph.copying import scratch_copy
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.graph.plan import Edit, Plan
from uqconvert.engine.graph.regions import Region, blocks, channel_axis_of
from uqconvert.engine.graph.rewriting import Wrapper, is_within, join, module_at, replace_module, substituted
from uqconvert.engine.graph.survey import Site, Survey
from uqconvert.engine.graph.tracing import Leaf
from uqconvert.engine.noise import Draw, Variation
from uqconvert.engine.sampler import Criterion, NetworkSampler
from uqconvert.errors import MAX_MEMBERS, UQError
from uqconvert.messages import note
from uqconvert.methods.base import Method, Setup, usable
from uqconvert.methods.shared.members import mean_of, stacked, with_own_rate
from uqconvert.methods.shared.posterior.last_layer import (
    features_and_outputs,
    is_matrix,
    matrix_of,
    tensors_of,
)
from uqconvert.methods.shared.posterior.stored import scaled_levels
from uqconvert.model.predictor import Predictor
from uqconvert.options import documented, option
from uqconvert.training.loop import Recipe, Run
from uqconvert.training.statistics import freeze_statistics

# Statistics follow mixed inputs within a few steps, and the weights take far longer to suit them.
_LONG_RUN = 1000
# The kind of edit of a head that a regression can fit. That holds the square of the head's width in memory.
_LINEAR_HEAD, _WIDEST_HEAD = "linear-head", 4096
_EXAMPLES_TO_SEPARATE, _ROWS_TO_SEPARATE, _ROWS_PER_BATCH = 1024, 2**16, 4096
# Heads that recover less of the difference between their inputs than this have not been told apart.
_LEAST_RECOVERED = 0.5


@dataclass(frozen=True)
class Pairing:
    """Which rows of a batch pass through the network together, in one training step."""

    members: int
    input_repetition: float
    seed: int

    def rows(self, size: int) -> Tensor:
        """[members, size]. Each member meets every row once. A share of the columns hold one row only."""
        order = torch.randperm(size, generator=torch.Generator().manual_seed(self.seed))
        mixed = order[: max(round(size * (1 - self.input_repetition)), 2)]
        rows = torch.arange(size).repeat(self.members, 1)
        for member in range(1, self.members):
            rows[member, mixed] = mixed.roll(member)
        return rows


class Entrances(Wrapper, Leaf):
    """sum_m gate_m * copy_m(x_m). With no `pairing`, every member gets the same input.

    Each channel starts with all of one member's input. Equal gates would also be exact on a repeated input,
    but nothing could then tell the members apart, and a short fine-tune would never leave that saddle.
    """

    pairing: Pairing | None = None

    def __init__(self, inner: nn.Module, members: int, channels: int, trailing: int) -> None:
        super().__init__(inner)
        self.copies = nn.ModuleList(copy.deepcopy(inner) for _ in range(members - 1))
        gates = torch.arange(members)[:, None] == torch.randperm(channels) % members
        self.gates = nn.Parameter(gates.reshape(*gates.shape, *[1] * trailing).to(next(inner.parameters())))

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        inputs, modules = Inputs(args, kwargs), [self.inner, *self.copies]
        rows = None if self.pairing is None else self.pairing.rows(inputs.batch_size)
        terms = [
            (inputs if rows is None else inputs.rows(rows[member])).call(module) * self.gates[member]
            for member, module in enumerate(modules)
        ]
        return sum(terms[1:], terms[0])


class Heads(Variation):
    """Each member's own copy of the last layer's parameters."""

    def __init__(self, net: nn.Module, path: str, members: int) -> None:
        super().__init__()
        own = dict(module_at(net, path).named_parameters())
        self._names = [join(path, name) for name in own]
        self.values = nn.ParameterList(stacked(parameter, members) for parameter in own.values())

    def names(self) -> Sequence[str]:
        return self._names

    def tensors(self, net: nn.Module, draw: Draw) -> dict[str, Tensor]:
        return {name: draw.select(values) for name, values in zip(self._names, self.values, strict=True)}

    def centre(self, net: nn.Module) -> dict[str, Tensor]:
        return {name: mean_of(values) for name, values in zip(self._names, self.values, strict=True)}


class MIMOSampler(NetworkSampler):
    """Only the head varies with the draw, so all the rest runs once for the M answers."""

    input_repetition: float
    batch_repetition: int

    @property
    def heads(self) -> Heads:
        heads = self.variations[0]
        assert isinstance(heads, Heads)
        return heads

    def mixing(self, pairing: Pairing) -> AbstractContextManager[None]:
        """Within this block, the members get different rows of a batch."""
        entrances = next(module for module in self.net.modules() if isinstance(module, Entrances))
        return substituted([(entrances, "pairing", pairing)])

    def loss(self, inputs: Inputs, criterion: Criterion) -> Tensor:
        repeated = torch.arange(inputs.batch_size).repeat(self.batch_repetition)
        pairing = Pairing(self.members, self.input_repetition, int(torch.randint(2**31, ())))
        with self.runner.lock, self.mixing(pairing):
            outputs = self.training_draws(inputs.rows(repeated), range(self.members))
        rows = repeated[pairing.rows(len(repeated))]
        return torch.stack([criterion(*own) for own in zip(outputs, rows, strict=True)]).mean()


@torch.no_grad()
def separate_heads(sampler: MIMOSampler, path: str, batches: Iterable[Inputs]) -> float:
    """Fit each head, by ridge regression on mixed features, to what the source's gives for that member's input.

    Only the heads' differences from their mean are fitted, so the mean stays the source's head. Returns the share
    of the differences between the members' targets that the heads recover.
    """
    tensors = [*sampler.heads.values]
    source = matrix_of([values[0] for values in tensors]).cpu().double()
    mixed, own = (
        torch.cat(parts, -2).double() for parts in zip(*_mixed_and_own(sampler, path, batches), strict=True)
    )
    if not (mixed.isfinite().all() and own.isfinite().all()):
        return 1.0  # The first training step reports it.
    if (own == own[0]).all():
        raise UQError(
            "mimo tells its heads apart by mixing the inputs of a batch, and no batch has two that differ.",
            "Use a batch size of 2 or more, and more data.",
        )
    wanted, (rows, width) = (own - own.mean(0)) @ source.T, mixed.shape
    # The fewer the examples, the closer the heads stay. A bias is the last column, and is free.
    gram = mixed.T @ mixed / rows
    ridge = mixed.var(0, correction=0).mean() * (0.01 + 0.1 * width / rows) + 1e-9 * gram.trace() + 1e-30
    gram.diagonal()[: tensors[0][0, 0].numel()] += ridge
    changes = torch.linalg.solve(gram, mixed.T @ wanted / rows)
    for member, change in enumerate(changes):
        for values, part in zip(tensors, tensors_of(change.T, [each[0] for each in tensors]), strict=True):
            values[member] += part.to(values)
    return 1 - ((wanted - mixed @ changes).square().sum() / wanted.square().sum().clamp_min(1e-30)).item()


def _mixed_and_own(
    sampler: MIMOSampler, path: str, batches: Iterable[Inputs]
) -> Iterator[tuple[Tensor, Tensor]]:
    """The head's features for mixed inputs, [rows, width], and for each member's alone, [members, rows, width]."""
    examples = rows = 0
    for inputs in batches:
        pairing, size = Pairing(sampler.members, 0.0, seed=examples), inputs.batch_size
        alone, _ = features_and_outputs(sampler, path, inputs, plain=True)
        with sampler.runner.lock, sampler.mixing(pairing):
            mixed, _ = features_and_outputs(sampler, path, inputs, plain=True)
        kept = slice(None, None, len(mixed) // _ROWS_PER_BATCH | 1)
        own = torch.arange(len(mixed)).view(size, -1)[pairing.rows(size)].flatten(1)[:, kept]
        yield mixed[kept].cpu(), alone[own].cpu()
        examples, rows = examples + size, rows + own.shape[1]
        if examples >= _EXAMPLES_TO_SEPARATE or rows >= _ROWS_TO_SEPARATE:
            return


@documented('model = uq.finetune(uq.convert(net, uq.MIMO()), "train/")')
@dataclass(frozen=True, kw_only=True)
class MIMO(Method[MIMOSampler]):
    """Train one network to answer for several inputs at once, which are mixed at its last block.

    --start all mixes them at the first layer, as the paper does, which takes a far longer fine-tune.
    """

    name = "mimo"
    needs_likelihood = "it mixes several inputs, and needs a head for each"
    takes_graphs = False
    sets_own_noise = True
    default_start = "all"
    # Every batch of mixed inputs pulls the network away from the source in the same direction.
    recipe = Recipe(lr=0.01, epochs=1, distil=0.5, softening=1.0, trial_reach=6.0)

    members: int = option(2, "The number of inputs and of heads.", at_least=2, at_most=MAX_MEMBERS)
    input_repetition: float = option(
        0.6, "The share of training rows in which all members get the same input.", at_least=0, below=1
    )
    batch_repetition: int = option(
        1, "How many times each example stands in its batch.", at_least=1, at_most=64
    )

    def first_module(self, survey: Survey) -> str:
        """The last block that can mix. Every layer after it would have to learn to keep the inputs apart."""
        if not (self.start or self.include) and (head := survey.head()) is not None:
            for block in reversed(blocks(survey)):
                chosen = Region(block, (), self.exclude)
                with suppress(UQError):
                    if block.order < head.order and block in chosen:
                        return _entrance(survey, block, head).path
        return super().first_module(survey)

    def plan(self, survey: Survey, region: Region) -> Plan:
        layers, head = usable(survey.layers("linear", "conv"), region)[0], survey.head()
        if head is None or head not in layers[1:]:
            raise UQError(
                "mimo needs the head, and a layer before it, in the chosen part of the network.",
                "Widen start and include, or use batch-ensemble.",
            )
        entrance = _entrance(survey, layers[0], head)
        shape = entrance.output_shape or ()
        axis = channel_axis_of(survey, entrance, shape) % len(shape)
        settings = {"channels": shape[axis], "trailing": len(shape) - axis - 1}
        edits = (
            Edit(entrance.path, f"takes {self.members} inputs", settings),
            Edit(head.path, f"gives {self.members} outputs", kind=_LINEAR_HEAD * _is_linear(survey, head)),
        )
        return Plan(edits, notes=("The members are the same until a fine-tune.",))

    def needs_new_statistics(self) -> bool:
        return True

    def lacks_spread_until_trained(self) -> bool:
        return True

    def build(self, setup: Setup) -> MIMOSampler:
        net, (first, head) = setup.net, setup.plan.edits
        setup.train_region()
        module_at(net, head.path).requires_grad_(False)
        inner, norms = module_at(net, first.path), setup.region_norms()
        entrances = Entrances(inner, self.members, first.settings["channels"], first.settings["trailing"])
        replace_module(net, inner, entrances)
        inside = [path for path, module in inner.named_modules() if module in norms]
        sampler = MIMOSampler(net, [Heads(net, head.path, self.members)], members=self.members)
        sampler.adapting_norms = norms + [c.get_submodule(path) for c in entrances.copies for path in inside]
        sampler.input_repetition, sampler.batch_repetition = self.input_repetition, self.batch_repetition
        return sampler

    def fit(self, model: Predictor[MIMOSampler], run: Run) -> None:
        sampler, head = model.sampler, model.plan.edits[1]
        are_apart = any((values != values[0]).any() for values in sampler.heads.values)
        if not are_apart and head.kind == _LINEAR_HEAD:
            batches = (model.inputs(x) for x, _ in run.batches("heads", augment=True))
            are_apart = separate_heads(sampler, head.path, batches) >= _LEAST_RECOVERED
        if (steps := run.steps_per_epoch() * run.recipe.epochs) < _LONG_RUN:
            freeze_statistics(model, True)
            if not are_apart:
                note(
                    f"mimo's heads cannot tell their inputs apart yet. That takes thousands of steps, and this run has "
                    f"{steps}, so expect little epistemic signal. Use more data, a later --start or a longer --finetune."
                )
        run.train()
        model.remember(head_share=1.0)

    def noise_levels(self, model: Predictor[MIMOSampler], data: Data) -> NoiseLevels:
        """Shares of the heads' distance from their mean."""
        heads = [*model.sampler.heads.values]
        return scaled_levels(
            model, "head_share", heads, lambda _, values, by: mean_of(values).lerp(values, by)
        )

    def param_groups(self, model: Predictor[MIMOSampler], lr: float) -> list[dict[str, Any]]:
        """The loss is a mean over the members, which leaves each one's own weights 1 / M of a gradient."""
        own = [module for module in model.modules() if isinstance(module, Entrances | Heads)]
        return with_own_rate(super().param_groups(model, lr), own, lr * self.members)


def _entrance(survey: Survey, first: Site, head: Site) -> Site:
    """The smallest module around the first layer that all of the input passes through."""
    if len(survey.example.tensors()) > 1:
        raise UQError("mimo mixes one input tensor, and this network takes several.", "Use batch-ensemble.")
    around = [
        site
        for site in survey.sites
        if site.call is None and is_within(first.path, site.path) and not is_within(head.path, site.path)
    ]
    for site in sorted(around, key=lambda site: -len(site.path)):
        if site.use == "called" and _has_batch_first(site) and _carries_everything(survey, site):
            return site
    raise UQError(
        f"mimo cannot mix its inputs at {first.path}: some of the input goes around it, it runs twice, "
        "or its first axis is not the batch.",
        "Set start to a layer or block that all of the input passes through, or use batch-ensemble.",
    )


def _is_linear(survey: Survey, head: Site) -> bool:
    """Whether the head is a matrix of moderate width, with a bias at most, on features that have the batch first."""
    parameters = dict(module_at(survey.net, head.path).named_parameters())
    return (
        list(parameters) in (["weight"], ["weight", "bias"])
        and parameters["weight"][0].numel() <= _WIDEST_HEAD
        and head.use == "called"
        and is_matrix(survey.net, head.path)
        and _has_batch_first(head)
    )


def _has_batch_first(site: Site) -> bool:
    return all(axes == [0] for axes in site.batch_axes.values()) and all(
        s and s[0] == 2 for s in (site.input_shape, site.output_shape)
    )


@torch.no_grad()
def _carries_everything(survey: Survey, site: Site) -> bool:
    """Hold the module's output still: then another input must change nothing."""
    net = scratch_copy(survey.net)
    _open_silent_branches(net)
    seen: list[Any] = []

    def hold(module: nn.Module, args: Any, output: Any) -> Any:
        seen.append(copy.deepcopy(output))
        return copy.deepcopy(seen[0]) if len(seen) == 2 else None

    net.get_submodule(site.path).register_forward_hook(hold)
    expected = survey.example.call(net)
    if len(seen) != 1 or not isinstance(seen[0], Tensor):
        return False
    other = survey.example.map(lambda x: x.flip(0) / 2 + 0.5 if x.is_floating_point() else x.flip(0, -1))
    return torch.equal(other.call(net), expected)


def _open_silent_branches(net: nn.Module) -> None:
    """A gain of zero hides a branch that training would bring to life."""
    for module in net.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if name != "bias" and not parameter.any():
                setattr(module, name, nn.Parameter(torch.full_like(parameter, 0.1), requires_grad=False))
