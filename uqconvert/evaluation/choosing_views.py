"""Choose a model's views greedily by validation NLL (Molchanov et al., 2020)."""

import torch

from uqconvert.data.base import Data
from uqconvert.evaluation.scoring import batches_of, inferring
from uqconvert.evaluation.tuning import held_nll, some_of
from uqconvert.inference.predictor import Predictor
from uqconvert.inference.sampler import Request, Sampler
from uqconvert.inference.trunk_cache import using
from uqconvert.inference.view import View, pool_of_views
from uqconvert.inference.views import Views, are_maps, undone
from uqconvert.messages import note
from uqconvert.tasks.prediction import Draws, LabelledDraws, joined

_EXAMPLES = 512
_MOST_VIEWS, _FEWEST_SIDE_TO_ZOOM = 9, 16


def choose_views(model: Predictor[Sampler], val: Data, samples: int | None) -> tuple[View, ...]:
    """They are tried with noise off, so each costs one pass whatever the method."""
    task, probe = model.state.task, model.probe_inputs()
    with inferring(model, Request()):
        has_maps = are_maps(model.sampler.centre(probe)[None], images := probe.tensors()[0])
    pool = pool_of_views(zooms=not has_maps and min(images.shape[-2:]) >= _FEWEST_SIDE_TO_ZOOM)
    batches, seen = [], 0
    for inputs, targets in batches_of(model, some_of(val, _EXAMPLES), shuffle=True):
        assert targets is not None
        with inferring(model, Request()), using(None):
            outputs = ((view, model.sampler.centre(inputs.map(view.apply), plain=False)) for view in pool)
            draws = (undone(Draws(each[None]), view, inputs.tensors()[0]) for view, each in outputs)
            batches.append(task.scorer.subsample(draws, targets))
        if (seen := seen + len(targets)) >= _EXAMPLES:
            break

    def held(chosen: list[int]) -> list[LabelledDraws]:
        return [
            LabelledDraws(list(joined(draws[at] for at in chosen)), targets) for draws, targets in batches
        ]

    # Fitted on the image as it is, since a harmful view would raise the temperature until it seemed to help.
    task, chosen = task.calibrated(held([0]), quiet=True), [0]
    with torch.no_grad():
        while len(chosen) < min(Views(model.sampler).count(samples), _MOST_VIEWS):
            others = (at for at in range(len(pool)) if at not in chosen)
            chosen.append(min(others, key=lambda at: held_nll(task, held([*chosen, at]))))
    views = tuple(pool[at] for at in chosen)
    flips, zooms = (sum(bool(getattr(view, name)) for view in views) for name in ("flip", "zoom"))
    note(f"Chose {len(views)} views by validation NLL: {flips} are flipped, and {zooms} zoomed.")
    return views
