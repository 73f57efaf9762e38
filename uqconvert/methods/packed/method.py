"""Packed-Ensembles (Laurent et al., 2023), cut out of a pretrained network."""

from dataclasses import dataclass, replace

from uqconvert.data.names import listing
from uqconvert.errors import UQError
from uqconvert.graph.frozen import frozen_names
from uqconvert.graph.plan import Plan
from uqconvert.graph.regions import Region
from uqconvert.graph.rewriting import module_at
from uqconvert.graph.survey import Survey
from uqconvert.inference.predictor import Predictor
from uqconvert.limits import MAX_MEMBERS
from uqconvert.messages import warn
from uqconvert.method import Method, Setup
from uqconvert.methods.packed.audit import audit
from uqconvert.methods.packed.network import PackedNetwork
from uqconvert.methods.packed.planning import SUBGROUPS, make_plan
from uqconvert.methods.packed.repair import repair
from uqconvert.methods.packed.sampler import PackedSampler
from uqconvert.options import documented, option
from uqconvert.training.loop import Recipe, Run

_DEFAULT_SHARE = 7 / 8


@documented('model = uq.finetune(uq.convert(net, uq.Packed(members=4)), "train/")')
@dataclass(frozen=True, kw_only=True)
class Packed(Method[PackedSampler]):
    """Cut narrow members out of the last stage, and run them side by side in grouped layers.

    The fine-tune refits what was cut, refreshes the norm statistics and distils the source. --start all packs
    the whole network, which costs more to run and takes a far longer fine-tune to regain its accuracy.
    """

    name = "packed"
    takes_graphs = False
    recipe = Recipe(lr=0.03, epochs=1, distil=0.5, softening=1.0, data_free=True)

    members: int = option(4, "The number of members.", at_least=2, at_most=MAX_MEMBERS)
    alpha: float | None = option(
        None, "The width of all members together, in source widths. Default: 7/8 for each member.", above=0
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
        return self.alpha == self.members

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
        run.train()


def _do_without_source(run: Run) -> None:
    """The teacher would be the model itself, which the cut has damaged."""
    cause = "This packed model was saved before its fine-tune, so it has no source to refit and distil from."
    if not run.data.labelled:
        raise UQError(cause, "Give it labelled data, or convert the source again and fine-tune that.")
    warn(f"{cause} It learns from the labels alone; converting the source again gives a better model.")
    run.teacher = None
