"""Fit the rule that says which inputs get more than their first draws."""

from dataclasses import replace

import torch

from uqconvert.data.base import Data
from uqconvert.errors import UQError
from uqconvert.evaluation.scoring import draws_on, inferring
from uqconvert.evaluation.tuning import some_of
from uqconvert.inference.early_stopping import FIRST_DRAWS, single_draws, unsettledness
from uqconvert.inference.predictor import Predictor
from uqconvert.inference.sampler import Request, Sampler
from uqconvert.messages import note

_EXAMPLES = 2048


def check_mean_draws(model: Predictor[Sampler], mean_draws: float, samples: int | None) -> None:
    count = model.count(samples)
    with inferring(model, Request()):
        first, every = (
            single_draws(model.unchecked_draws(model.probe_inputs(), Request(samples, only=only)))
            for only in (range(FIRST_DRAWS), None)
        )
    each = len(first) // FIRST_DRAWS
    alike = each and [chunk.weight for chunk in every] == [chunk.weight for chunk in first[:each]] * count
    if count <= FIRST_DRAWS or not alike:
        raise UQError(
            f"mean_draws needs more than {FIRST_DRAWS} draws that are made one by one and count the same, "
            f"and this {model.title} model has none to save.",
            "Leave it out, or use views or a method such as abnn or mc-dropout.",
        )
    if not FIRST_DRAWS <= mean_draws < count:
        raise UQError(
            f"mean_draws={mean_draws} is out of range.",
            f"It must be at least {FIRST_DRAWS}, and below the model's {count} draws.",
        )


def settling_bound(model: Predictor[Sampler], data: Data, mean_draws: float, request: Request) -> float:
    """The uncertainty after the first draws that leaves as many inputs unsettled as `mean_draws` pays for."""
    task, count = model.state.task, model.count(request.samples)
    first = replace(request, only=range(FIRST_DRAWS), settled_below=None)
    batches = draws_on(model, some_of(data, _EXAMPLES), first)
    scores = torch.cat([unsettledness(task, list(draws)).float().cpu() for draws, _ in batches])
    share = (mean_draws - FIRST_DRAWS) / (count - FIRST_DRAWS)
    note(f"The least settled {share:.0%} of inputs get {count} draws, and the others {FIRST_DRAWS}.")
    return scores.quantile(1 - share).item()
