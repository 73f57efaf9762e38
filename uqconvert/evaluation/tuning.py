"""Keep a model's draws on validation data, and choose its amount of noise by them."""

import math
from collections.abc import Callable, Sequence

import torch

from uqconvert.data.datasets import LoaderData
from uqconvert.data.sources import Data
from uqconvert.evaluation.scoring import draws_on
from uqconvert.inference.predictor import Predictor
from uqconvert.inference.sampler import Sampler
from uqconvert.messages import note
from uqconvert.tasks import Task
from uqconvert.tasks.prediction import LabelledDraws, joined

# Calibration keeps draws in memory, for a random part of the data if all of it would pass this many numbers.
_HELD_ELEMENTS = 2**26
# Differences in NLL under this, in nats, are within the noise of a validation set.
_NLL_MARGIN = 0.01


def hold_draws(
    model: Predictor[Sampler],
    val: Data,
    examples: float = math.inf,
    samples: int | None = None,
    noise: bool = True,
) -> list[LabelledDraws]:
    held, elements, scorer = [], 0, model.task.scorer
    if isinstance(val, LoaderData) and val.size > min(
        examples, _HELD_ELEMENTS / model.task.outputs / model.sampler.count(samples)
    ):
        # Only a part will be read, and a DataLoader's own order may be one class after another.
        val = val.take(torch.randperm(val.size, generator=torch.Generator().manual_seed(0)))
    for draws, targets in draws_on(model, val, model.request(samples), shuffle=True):
        assert targets is not None
        chunks, kept = scorer.subsample(draws, targets)
        held.append(LabelledDraws(list(joined(chunks)), kept))
        elements += sum(chunk.outputs.numel() for chunk in held[-1].draws)
        examples -= len(targets)
        if elements > _HELD_ELEMENTS or examples <= 0:
            break
    return held


def held_nll(task: Task, held: Sequence[LabelledDraws]) -> float:
    return torch.cat([task.measure(draws, targets).losses for draws, targets in held]).mean().item()


def choose_noise(
    model: Predictor[Sampler], val: Data, name: str, values: Sequence[float], apply: Callable[[float], None]
) -> float:
    """Apply the most noise whose calibrated NLL is as good as the best. `values` rise.

    A temperature can stand in for noise, so the lowest NLL alone would choose almost none, and with it no
    sign of what the model does not know.
    """
    losses: dict[float, float] = {}
    for value in values:
        apply(value)
        held = hold_draws(model, val)
        losses[value] = held_nll(model.task.calibrated(held, quiet=True), held)
        if not losses[value] <= min(losses.values()) + _NLL_MARGIN:
            break
    best = min(losses.values())
    chosen = max((value for value, loss in losses.items() if loss <= best + _NLL_MARGIN), default=values[0])
    apply(chosen)
    model.remember(**{name: chosen})
    note(f"Chose {name} = {chosen:g} by validation NLL ({losses[chosen]:.4f}).")
    return chosen
