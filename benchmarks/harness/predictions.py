"""Each example's prediction or scores, where `uq.evaluate` gives only their summary."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

import uqconvert as uq
from uqconvert.extend import Data, Scores
from uqconvert.model.deciding import Output
from uqconvert.model.loop import each_batch, in_order


def predictions_on(model: uq.UncertainModel, data: Data) -> Iterator[tuple[Any, Tensor | None]]:
    """Each batch's prediction, with the model's decisions, and its targets."""
    calibration = model.calibration_for(model.request())
    return each_batch(
        model, data, lambda each: (each.decided(calibration), each.targets), sites=calibration.sites
    )


def judged(
    model: uq.UncertainModel, data: Data, keep: Callable[[Any], Any]
) -> tuple[Scores, list[Any], list[Any]]:
    """From one pass: the scores, the measures without and with the temperature, and what `keep` lists of a prediction.

    All are in the data's order.
    """
    calibration, task = model.calibration_for(model.request()), model.task

    def read(output: Output) -> tuple[Any, ...]:
        output = output.kept()
        prediction = output.decided(calibration)
        measures = [
            each.measure(output.predicted(each), output.targets) for each in (task.uncalibrated(), task)
        ]
        return (
            output.positions,
            calibration.policy.scored(output.scores(task, prediction, task.confidences)).kept(),
            measures,
            keep(prediction),
        )

    positions, scores, measures, listed = zip(
        *each_batch(model, data, read, sites=calibration.sites), strict=True
    )
    order = torch.tensor([at for each in positions for at in each]).argsort()
    joined, kept = in_order(zip(positions, measures, strict=True)), [*chain(*listed)]
    return Scores.joined(scores).rows(order), joined, [kept[at] for at in order]


def scores_on(model: uq.UncertainModel, data: Data) -> Scores:
    """With every confidence, and the OOD score."""
    calibration, task = model.calibration_for(model.request()), model.task

    def read(output: Output) -> Scores:
        scores = output.scores(task, output.predicted(task), task.confidences)
        return replace(model.policy.scored(scores), nonconformity=None, targets=None).kept()

    return Scores.joined(each_batch(model, data, read, sites=calibration.sites))
