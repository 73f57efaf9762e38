"""Packed-Ensembles (Laurent et al., 2023), cut out of a pretrained network."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.graph.plan import Plan
from uqconvert.engine.graph.regions import Region, frozen_names
from uqconvert.engine.graph.rewriting import module_at
from uqconvert.engine.graph.survey import Survey
from uqconvert.engine.noise import seeded_generator
from uqconvert.errors import MAX_MEMBERS, UQError, brief
from uqconvert.hardware import agree
from uqconvert.messages import listing, warn
from uqconvert.methods.base import Method, Setup
from uqconvert.methods.packed.layers import outputs_first, role_of
from uqconvert.methods.packed.network import PackedNetwork
from uqconvert.methods.packed.planning import SUBGROUPS, make_plan
from uqconvert.methods.packed.repair import repair
from uqconvert.methods.packed.sampler import PackedSampler
from uqconvert.model.predictor import Predictor
from uqconvert.options import documented, option
from uqconvert.training.loop import Recipe, Run

# A fine-tune on little data repairs next to nothing, so the cut itself must do no harm.
_DEFAULT_SHARE = 15 / 16
_REMEDY = "Start later, leave unusual layers out with exclude, or use batch-ensemble."


@documented('model = uq.finetune(uq.convert(net, uq.Packed(members=4)), "train/")')
@dataclass(frozen=True, kw_only=True)
class Packed(Method[PackedSampler]):
    """Cut narrow members out of the last stage, and run them side by side in grouped layers.

    The fine-tune refits what was cut, refreshes the norm statistics and distils the source. --start all packs
    the whole network, which costs more to run and takes a far longer fine-tune to regain its accuracy.
    """

    name = "packed"
    needs_likelihood = "it rewrites the network as one traced graph"
    takes_graphs = False
    recipe = Recipe(lr=0.03, epochs=1, distil=0.5, softening=1.0, data_free=True)

    members: int = option(4, "The number of members.", at_least=2, at_most=MAX_MEMBERS)
    alpha: float | None = option(
        None, "The width of all members together, in source widths. Default: 15/16 for each member.", above=0
    )
    gamma: int = option(1, "The number of subgroups in each member's hidden layers.", at_least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.alpha is not None and self.alpha > self.members:
            raise UQError(
                f"alpha={self.alpha:g} would make each of {self.members} members wider than the source.",
                f"Use at most alpha={self.members}, which cuts nothing, or more members.",
            )

    def plan(self, survey: Survey, region: Region) -> Plan:
        share = _DEFAULT_SHARE if self.alpha is None else self.alpha / self.members
        plan = make_plan(survey, region, self.members, share, self.gamma)
        frozen = [e.path for e in plan.edits if frozen_names(module_at(survey.net, e.path))]
        if frozen:
            raise UQError(
                f"packed replaces the layers that it works on, and the source has frozen {listing(frozen, 3)}.",
                "Start after them, allow it with --train-frozen (train_frozen=True), "
                "or use vi, swag or ensemble, which work on the trainable weights.",
            )
        if self.gamma > 1 and plan.edits and not any(edit.kind == SUBGROUPS for edit in plan.edits):
            warn(f"gamma={self.gamma} changes nothing here: no hidden layer is wide enough to split.")
        return plan

    def lacks_spread_until_trained(self) -> bool:
        """Even a cut may leave the members alike, where it takes only dead channels."""
        return True

    def build(self, setup: Setup) -> PackedSampler:
        return PackedSampler(PackedNetwork(setup.net, setup.plan, self.members), setup.plan.exact)

    def prepare(self, model: Predictor[PackedSampler]) -> None:
        sampler = model.sampler
        sampler.holds_source = True
        notes = [audit(sampler.net, model.probe_inputs())]
        if not model.plan.exact:
            notes.append("It needs a fine-tune, and the more layers are cut, the more accuracy is at stake.")
        if sampler.identical:
            notes.append("The members are identical until a fine-tune sets them apart.")
        model.plan = replace(model.plan, notes=(*model.plan.notes, *notes))

    def fit(self, model: Predictor[PackedSampler], run: Run) -> None:
        sampler = model.sampler
        if not sampler.exact and not sampler.trained:
            if sampler.holds_source:
                repair(sampler.net, (model.inputs(x) for x, _ in run.batches("repair")))
            else:
                _do_without_source(run)
            if not sampler.identical:
                first, _ = next(run.batches("repair"))
                with model.evaluating():
                    sampler.separate_if_alike(model.inputs(first), seeded_generator(run.seed, "separation"))
        run.train()


def _do_without_source(run: Run) -> None:
    """The teacher would be the model itself, which the cut has damaged."""
    cause = "This packed model was saved before its fine-tune, so it has no source to refit and distil from."
    if not run.data.labelled:
        raise UQError(cause, "Give it labelled data, or convert the source again and fine-tune that.")
    warn(f"{cause} It learns from the labels alone; converting the source again gives a better model.")
    run.teacher = None


@torch.no_grad()
def audit(net: PackedNetwork, example: Inputs) -> str:
    """The last member must be the source with zeros for the weights that it lost. Returns the plan's note."""
    source = _with_zeros(net, member=-1)
    expected, before = _counted(source, example)
    try:
        # The first pass makes the graph, which must not be counted.
        example.call(net)
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError, AssertionError) as error:
        raise UQError(f"The network fails once it is packed: {brief(error)}.", _REMEDY) from error
    outputs, after = _counted(net, example)
    if not agree(outputs[-1], expected):
        raise UQError("A packed member does not compute what its part of the source does.", _REMEDY)
    sizes = [sum(parameter.numel() for parameter in each.parameters()) for each in (source, net)]
    return f"Parameters: {_change(*sizes)}. FLOPs for one input: {_change(before, after)}."


def _with_zeros(net: PackedNetwork, member: int) -> nn.Module:
    source = net.unpacked()
    for path, cut in net.blueprint.cuts.items():
        layer = source.get_submodule(path)
        if role_of(layer) == "dense":
            weight = outputs_first(layer, layer.get_parameter("weight"))
            rows, columns = (ids.unflatten(0, (-1, cut.groups))[member] for ids in (cut.rows, cut.columns))
            mask = torch.zeros_like(weight)
            for block_rows, block_columns in zip(rows, columns % weight.shape[1], strict=True):
                mask[block_rows] = torch.zeros_like(mask[0]).index_fill(0, block_columns.to(mask.device), 1)
            layer.weight = nn.Parameter(outputs_first(layer, weight * mask), requires_grad=False)
    return source


def _counted(net: nn.Module, example: Inputs) -> tuple[Tensor, int]:
    with FlopCounterMode(display=False) as counter:
        output = example.call(net)
    return output, counter.get_total_flops() // example.batch_size


def _change(before: int, after: int) -> str:
    return f"{before:,} before, {after:,} after ({after / max(before, 1):.2f} x)"
