"""Warn of a model that is worse than its source, or of data that does not fit the source."""

import math

from uqconvert.data.sources import Data
from uqconvert.evaluation.scoring import measure
from uqconvert.inference.predictor import Predictor
from uqconvert.inference.sampler import Sampler
from uqconvert.messages import warn
from uqconvert.tasks.classes import Classification

_TOLERATED_ACCURACY_LOSS = 0.01
_EXAMPLES_FOR_SANITY = 256


def warn_if_worse(source: dict[str, float], converted: dict[str, float]) -> None:
    if "accuracy" in source and converted["accuracy"] < source["accuracy"] - _TOLERATED_ACCURACY_LOSS:
        warn(
            f"Accuracy fell from {source['accuracy']:.1%} to {converted['accuracy']:.1%}. "
            "Try a lower --lr, less noise, a later --start or more data."
        )


def warn_if_near_chance(source: Predictor[Sampler], data: Data) -> None:
    if (
        not data.labelled
        or not isinstance(source.task, Classification)
        or data.size is None
        or data.size < 20
    ):
        return
    if data.size > _EXAMPLES_FOR_SANITY:
        data = data.hold_out(_EXAMPLES_FOR_SANITY / data.size, seed=0)[1]
    measures = measure(source, data)[0]
    accuracy, chance = measures.summary()["accuracy"], 1 / source.task.outputs
    if accuracy <= max(
        chance + 3 * math.sqrt(chance * (1 - chance) / measures.examples), min(2 * chance, 0.25), 0.05
    ):
        warn(
            f"The source gets {accuracy:.1%} of this data right, which is near chance ({chance:.1%}). The likely "
            "causes are another class order (--classes), other preprocessing (--input-size, --mean, --std), "
            "or classes that it was not trained on (--num-classes)."
        )
