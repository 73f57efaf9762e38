"""A method's plan for a surveyed network, with what holds for every method filled in."""

from dataclasses import replace

from torch import nn

from uqconvert.engine.graph.plan import Edit, Ending, Plan, Skip
from uqconvert.engine.graph.regions import frozen_names, is_wholly_frozen, region
from uqconvert.engine.graph.survey import Survey
from uqconvert.errors import UQError
from uqconvert.messages import listing
from uqconvert.methods.base import Method
from uqconvert.tasks import Task


def plan_for(method: Method, found: Survey, head: Edit | None, ending: Ending | None, task: Task) -> Plan:
    start = None if method.start or method.include else task.default_start(found.net)
    chosen = region(found, start or method.first_module(found), method.include, method.exclude)
    plan = method.plan(found, chosen)
    frozen = frozen_names(found.net)
    if not plan.edits:
        raise UQError(
            f"{method.name} would change nothing in the chosen part of this network.",
            "Widen start and include, or use mc-dropout, which fits any network."
            + bool(frozen)
            * " The source's frozen weights are left out, unless you pass --train-frozen (train_frozen=True).",
        )
    owners = {
        path
        for path, module in found.net.named_modules()
        if [*module.parameters(False), *module.buffers(False)] and not is_wholly_frozen(module)
    }
    in_region = [
        site.path for site in found.sites if site.call is None and site.use != "unused" and site in chosen
    ]
    return replace(
        plan,
        method=method.name,
        start=chosen.start.path,
        region=tuple(path for path in in_region if path in owners),
        leaves=tuple(Skip(path, reason) for path, reason in found.trace.opaque.items()),
        head=head,
        ending=ending,
        frozen=frozen,
        source_parameters=parameter_count(found.net),
    )


def _other_outputs(found: Survey, ending: Ending | None) -> list[str]:
    """A note on what the network returns beside its prediction."""
    keys = [key for key in found.other_outputs if ending is None or key not in dict(ending.beside)]
    if not keys:
        return []
    layers = [s.path for s in found.layers("linear", "conv") if s.use == "unused" and s.output_shape]
    heads = f" A second head is left unconverted: {listing(layers)}." if layers else ""
    return [
        f"Only the main output gets uncertainty. The others ({listing(map(repr, keys))}) get none.{heads}"
    ]


def parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
