"""Levels of noise for the methods that have no one number for it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from uqconvert.evaluation.tuning import SHARES, NoiseLevels
from uqconvert.graph.rewriting import tensor_at
from uqconvert.inference.predictor import Predictor
from uqconvert.inference.sampler import Sampler
from uqconvert.methods.shared.posterior.stored import StoredSampler
from uqconvert.tasks.prediction import widened


def scaled_levels(
    model: Predictor[Sampler],
    name: str,
    tensors: Sequence[Tensor],
    scaled: Callable[[int, Tensor, float], Tensor],
) -> NoiseLevels:
    """Shares of the noise that `tensors` hold. `scaled(index, tensor, factor)` is one with its noise multiplied.

    They change in place, and the model remembers the share as `name`, so a later search can raise it again.
    """
    current, starts = model.fitted.facts.get(name, 1.0), [each.detach().clone() for each in tensors]

    @torch.no_grad()
    def apply(share: float) -> None:
        for index, (tensor, start) in enumerate(zip(tensors, starts, strict=True)):
            tensor.copy_(start if share == current else scaled(index, widened(start), share / current))
        model.remember(**{name: share})

    return NoiseLevels(name, SHARES, apply, 1.0, current)


def levels_towards_source(model: Predictor[StoredSampler]) -> NoiseLevels:
    """For stored samples around a network that was never trained: shares of their distance from its own values."""
    sets = model.sampler.sets
    own = [widened(tensor_at(model.sampler.net, each)) for each in sets.names()]
    stored = [sets.stored(each) for each in sets.names()]
    return scaled_levels(model, "sample_share", stored, lambda index, values, by: own[index].lerp(values, by))
