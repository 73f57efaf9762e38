"""The rule of `mean_draws`: what a settled input skips, and the uncertainty up to which an input is settled."""

from dataclasses import replace

import torch

from uqconvert.data.base import Data
from uqconvert.decisions.scores import PARTNER, rounding_of
from uqconvert.engine.graph.features import FeatureSite
from uqconvert.engine.sampler import Request, Sampler
from uqconvert.errors import UQError
from uqconvert.messages import note, warn
from uqconvert.model.adaptive import FIRST_DRAWS, LaterDraws, StagedSampler, unsettledness
from uqconvert.model.loop import inferring, inputs_of, some_of
from uqconvert.model.predictor import Predictor

_EXAMPLES = 2048


def staged(model: Predictor[Sampler], request: Request, mean_draws: float) -> Request:
    """`request`, with what this model's settled inputs can skip. It raises if that cannot give `mean_draws`."""
    if isinstance(model.sampler, StagedSampler):
        has_draws = model.views or _has_draws_to_skip(model.sampler.parts()[0], Request())
        request = replace(request, skips="both" if has_draws else "partner")
    elif not _has_draws_to_skip(model, Request(request.samples)):
        raise UQError(
            f"mean_draws needs more than {FIRST_DRAWS} draws that are made one by one and count the same, "
            f"and this {model.title} model has none to save.",
            "Leave it out, or use views or a method such as abnn or mc-dropout.",
        )
    stages = model.stages(request)
    if not stages.few <= mean_draws < stages.count:
        partner = ", of which the partner is one" * (request.skips != "draws" and not model.views)
        raise UQError(
            f"mean_draws={mean_draws} is out of range.",
            f"It must be at least {stages.few}, and below the model's {stages.count} draws{partner}.",
        )
    return request


def _has_draws_to_skip(model: Predictor[Sampler], request: Request) -> bool:
    with inferring(model, request):
        draws = LaterDraws(model.unchecked_draws, model.count(request.samples))
        return draws.saves_work(model.probe_inputs(), request)


def settling(model: Predictor[Sampler], data: Data, request: Request, mean_draws: float) -> Request:
    """`request`, with the threshold that leaves as many inputs of `data` unsettled as `mean_draws` pays for."""
    request, batches = staged(model, request, mean_draws), []
    stages = model.stages(request)
    for inputs, _ in inputs_of(model, some_of(data, _EXAMPLES)):
        with inferring(model, request):
            batches.append(unsettledness(model.state.task, stages.first(inputs, request)).float().cpu())
    share = (mean_draws - stages.few) / (stages.count - stages.few)
    partner = ", without the partner" * (request.skips != "draws")
    note(
        f"The least settled {share:.0%} of inputs get {stages.count} draws, and the others {stages.few}{partner}."
    )
    threshold = (scores := torch.cat(batches)).nanquantile(1 - share)
    # An input at the very threshold, such as a copy of one of these, would be settled in some batches only.
    return replace(request, settled_below=(threshold + rounding_of(threshold, scores)).item())


def always_made(sites: tuple[FeatureSite, ...], request: Request) -> tuple[FeatureSite, ...]:
    """The features that every input has under `request`."""
    kept = tuple(site for site in sites if site.name != PARTNER or request.skips == "draws")
    if kept != sites:
        warn(
            "Under mean_draws the OOD detector cannot read the partner's features, so it catches about as many unfamiliar "
            "inputs as with the source alone. Leave out mean_draws where that matters most."
        )
    return kept
