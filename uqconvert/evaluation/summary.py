"""The source and the converted model side by side, with and without calibration."""

import math

from uqconvert.data.sources import Data
from uqconvert.evaluation.scoring import measure
from uqconvert.inference.model import UncertainModel
from uqconvert.messages import warn

Rows = dict[str, dict[str, float]]
_TOLERATED_ACCURACY_LOSS = 0.01
_EXAMPLES_FOR_SANITY = 256


def score_rows(name: str, model: UncertainModel, data: Data, show_progress: bool = False) -> Rows:
    """One row, and a second for the calibrated model if it has been calibrated."""
    tasks = {name: model.task.uncalibrated()}
    if model.record.get("calibrated"):
        tasks[f"{name} + {model.task.calibration}"] = model.task
    measured = measure(model, data, list(tasks.values()), title=f"Scoring {name}" * show_progress)
    return {row: task.summarise(each) for (row, task), each in zip(tasks.items(), measured, strict=True)}


def warn_if_worse(source: dict[str, float], converted: dict[str, float]) -> None:
    if "accuracy" in source and converted["accuracy"] < source["accuracy"] - _TOLERATED_ACCURACY_LOSS:
        warn(
            f"Accuracy fell from {source['accuracy']:.1%} to {converted['accuracy']:.1%}. "
            "Try a lower --lr, less noise, a later --start or more data."
        )


def warn_if_near_chance(source: UncertainModel, data: Data) -> None:
    if not data.labelled or source.task.name != "classification" or data.size is None or data.size < 20:
        return
    if data.size > _EXAMPLES_FOR_SANITY:
        data = data.hold_out(_EXAMPLES_FOR_SANITY / data.size, seed=0)[1]
    correct = measure(source, data)[0]["correct"]
    accuracy, chance = correct.float().mean().item(), 1 / source.task.outputs
    if accuracy <= max(
        chance + 3 * math.sqrt(chance * (1 - chance) / len(correct)), min(2 * chance, 0.25), 0.05
    ):
        warn(
            f"The source gets {accuracy:.1%} of this data right, which is near chance ({chance:.1%}). The likely "
            "causes are another class order (--classes), other preprocessing (--input-size, --mean, --std), "
            "or classes that it was not trained on (--num-classes)."
        )
