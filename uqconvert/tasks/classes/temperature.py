"""Fit a temperature."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from uqconvert.messages import warn
from uqconvert.tasks.classes.likelihoods import Categorical
from uqconvert.tasks.classes.scorers import ClassScorer
from uqconvert.tasks.measures import mean
from uqconvert.tasks.prediction import LabelledDraws
from uqconvert.tasks.search import minimise_positive

_TEMPERATURES = (0.05, 50.0)
# An NLL above this share of a uniform guess's means that the outputs say next to nothing about the labels.
_NEAR_GUESSING = 0.98


def fit_temperature(likelihood: Categorical, batches: Sequence[LabelledDraws], quiet: bool) -> float:
    def measured(temperature: float, name: str) -> float:
        combine, scorer = replace(likelihood, temperature=temperature).combine, ClassScorer(likelihood)
        return mean(torch.cat([getattr(scorer.measure(combine(draws), y), name) for draws, y in batches]))

    if measured(1.0, "correct") == 1:
        if not quiet:
            warn(
                "No temperature was fitted: with no errors in the validation data, it would fall to zero. Use more, or unseen, data."
            )
        return 1.0
    best = minimise_positive(lambda temperature: measured(temperature, "nll"), *_TEMPERATURES)
    losses = {
        temperature: measured(temperature, "nll") for temperature in (1.0, likelihood.temperature, best)
    }
    chosen = min(losses, key=losses.__getitem__)
    classes = likelihood.logits(batches[0].draws[0].outputs[:1, :1]).shape[2]
    if not quiet and losses[chosen] > _NEAR_GUESSING * math.log(classes):
        warn(
            "The model is barely better than a guess on the validation data, so the temperature fitted to it "
            "may flatten every prediction. Check the labels, their class order and the preprocessing, and "
            "calibrate again."
        )
    return chosen
