"""Settle the draws that a calibration is for, test-time augmentation included, and fit the temperature or the noise on them."""

from dataclasses import replace
from typing import NamedTuple

import torch

from uqconvert.calibration.noise import held_nll, with_chosen_spread
from uqconvert.calibration.settling import settling, staged
from uqconvert.data.base import Data
from uqconvert.engine.draws import Draws, LabelledDraws, joined
from uqconvert.engine.sampler import Request, Sampler
from uqconvert.engine.trunk_cache import using
from uqconvert.engine.view import View, pool_of_views
from uqconvert.engine.views import Views, are_maps, cache_of_views, undone
from uqconvert.messages import note
from uqconvert.model.loop import Replay, inferring, inputs_of, some_of
from uqconvert.model.predictor import Predictor
from uqconvert.model.state import Calibration, CertifiedDraws
from uqconvert.model.uncertain import UncertainModel
from uqconvert.options import check_range

_EXAMPLES = 512
_MOST_VIEWS, _FEWEST_SIDE_TO_ZOOM = 9, 16


class DrawSettings(NamedTuple):
    """The draws to certify, as the user asks for them."""

    samples: int | None = None
    mean_draws: float | None = None
    precision: str | None = None

    def check(self, model: Predictor[Sampler]) -> None:
        if self.samples is not None:
            check_range("samples", self.samples, at_least=1)
        if self.mean_draws is not None:
            staged(model, Request(self.samples), self.mean_draws)


def certify_draws(
    model: Predictor[Sampler], val: Data, asked: DrawSettings, views: tuple[View, ...] | None = None
) -> Request:
    """Choose the views, unless they are given, and the rule for `mean_draws`. Returns the request for those draws."""
    model.update(calibration=None)
    request = replace(model.request(asked.samples, precision=asked.precision), noise=True)
    if model.views:
        request = replace(request, views=views or choose_views(model, val, asked.samples))
    if asked.mean_draws is not None:
        request = settling(model, val, request, asked.mean_draws)
    draws = CertifiedDraws(
        asked.samples, model.precision_of(request), request.views, asked.mean_draws, request.settled_below
    )
    model.update(calibration=Calibration(model.task, replace(draws, skips=request.skips)))
    return request


def fit_temperature_on(outputs: Replay) -> list[LabelledDraws]:
    """Fit the spread between draws, and the temperature or the noise. Returns the draws that they were fitted on."""
    model, held = outputs.model, outputs.held()
    task, calibration = model.state.task, model.calibration
    assert calibration is not None
    if (
        task.has_likelihood
        and isinstance(model, UncertainModel)
        and not (model.deterministic or model.method.sets_own_noise)
    ):
        task = with_chosen_spread(task, held)
    model.update(calibration=replace(calibration, task=task.calibrated(held)))
    return held


def calibrate_task(
    model: Predictor[Sampler], val: Data, views: tuple[View, ...] | None = None
) -> list[LabelledDraws]:
    """A calibration with no policy, for the default draws. Returns the draws that it was fitted on."""
    return fit_temperature_on(Replay(model, val, certify_draws(model, val, DrawSettings(), views), room=0))


def choose_views(model: Predictor[Sampler], val: Data, samples: int | None) -> tuple[View, ...]:
    """Choose greedily by validation NLL (Molchanov et al., 2020). Each is tried with noise off, so it costs one pass."""
    task, probe = model.state.task, model.probe_inputs()
    with inferring(model, Request()):
        has_maps = are_maps(model.sampler.centre(probe)[None], images := probe.tensors()[0])
    pool = pool_of_views(zooms=not has_maps and min(images.shape[-2:]) >= _FEWEST_SIDE_TO_ZOOM)
    batches, seen = [], 0
    for inputs, targets in inputs_of(model, some_of(val, _EXAMPLES)):
        assert targets is not None
        with inferring(model, Request()), using(cache_of_views()):
            outputs = ((view, model.sampler.centre(inputs.map(view.apply), plain=False)) for view in pool)
            draws = (undone(Draws(each[None]), view, inputs.tensors()[0]) for view, each in outputs)
            batches.append(task.subsample(draws, targets))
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
