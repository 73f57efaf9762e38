"""From one batch's draws to its prediction, its scores and its decisions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from uqconvert.decisions.scores import Scores
from uqconvert.engine.features import Feature, Features
from uqconvert.engine.graph.features import FeatureSite
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.errors import UQError
from uqconvert.model.state import Calibration
from uqconvert.tasks.base import Task
from uqconvert.tasks.measures import finite_rows
from uqconvert.tasks.prediction import Prediction

# The name of the feature that keeps the head's input for each pixel.
PIXELS = "pixels"


@dataclass(frozen=True)
class Output:
    """One batch through the network. Its `draws` are made as they are read, and they fill in the `features`.

    `usable` is [batch], and false for an input that holds NaN or infinity. `positions` are those in the data.
    """

    draws: Iterable[Any]
    features: Features | None
    usable: Tensor | bool
    targets: Any = None
    positions: Sequence[int] = ()
    batch: Any = None
    # The targets as the data gave them. `targets` has one label drawn from each soft one.
    given: Any = None

    def kept(self) -> Self:
        """With all its draws made, so that it can be read again."""
        return replace(self, draws=list(self.draws), batch=None)

    @property
    def feature_values(self) -> dict[str, Tensor]:
        if self.features is not None and self.features.pending:
            raise UQError(
                "A layer that the detector reads does not run on some of the data.",
                "Use detector='entropy', which reads none.",
            )
        return {} if self.features is None else self.features.values

    def predicted(self, task: Task) -> Prediction:
        first = next(draws := iter(self.draws))
        prediction, taken = task.combine(chain([first], draws)), getattr(first, "taken", None)
        return prediction if taken is None else replace(prediction, draws=taken)

    def scores(
        self,
        task: Task,
        prediction: Prediction,
        confidences: Iterable[str] = (),
        tolerance: float | tuple[float, ...] | None = None,
    ) -> Scores:
        found = task.scores(prediction, self.targets, tolerance, confidences)
        recorded = {name: values for name, values in self.feature_values.items() if name != PIXELS}
        return replace(
            found,
            features=found.features if task.has_own_features else recorded,
            answer=task.answer_for_drift(prediction),
            usable=self.finite(task, prediction),
            # A task's own features may be those of one part of an input, whose score is not the whole's.
            ood_score=None if task.has_own_features else prediction.ood_score,
        )

    def finite(self, task: Task, prediction: Prediction) -> Tensor:
        """[batch]: whether both the input and the answer are free of NaN and infinity."""
        finite = task.is_finite(prediction)
        return finite if self.usable is True else finite & self.usable

    def decided(self, calibration: Calibration) -> Prediction:
        """The prediction, with the decisions of `calibration`."""
        task, policy = calibration.task, calibration.policy
        prediction = self.predicted(task)
        if not policy.decides:
            return prediction
        unlabelled = self if self.targets is None else replace(self, targets=None)
        scores = unlabelled.scores(task, prediction, policy.confidences)
        found: dict[str, Any] = policy.decide(scores)._asdict()
        if policy.sets is not None:
            sets = task.prediction_set(prediction, policy.sets)
            if isinstance(sets, Tensor) and scores.usable is not None:
                # Of an unusable input nothing is known, so nothing is ruled out.
                sets = sets | ~scores.usable.view(-1, *[1] * (sets.ndim - 1))
            found["prediction_set"] = sets
        if policy.detector is not None and task.scores_pixels and prediction.entropy is not None:
            found["ood_map"] = prediction.entropy if calibration.pixel_site is None else None
            if (pixels := self.feature_values.get(PIXELS)) is not None:
                small = policy.detector.score(task.pixel_scores(prediction, pixels, None), by_pixel=True)
                size = prediction.entropy.shape[1:]
                mode = "bilinear" if len(size) == 2 else "nearest"
                found["ood_map"] = F.interpolate(small.view(pixels.shape[:-1])[:, None], size, mode=mode)[
                    :, 0
                ]
        decided: Any = replace(prediction, **found)
        return task.with_decisions(decided, policy)


def features_for(
    inputs: Inputs, sites: Sequence[FeatureSite], pixel_site: FeatureSite | None, exporting: bool = False
) -> Features | None:
    padding = next((site.padding for site in sites if site.padding is not None), None)
    mask = inputs.kwargs.get("attention_mask") if padding is None else padding.mask(inputs)
    # A text that comes alone has no padding. An export cannot look, and an accelerator would be waited for.
    if sites and not exporting and isinstance(mask, Tensor) and mask.is_cpu and mask.all():
        mask = None

    def pooled(site: FeatureSite, x: Tensor) -> Tensor:
        return inputs.selected_of(site.pooled(x, mask))

    wanted = {site.name: Feature(site.path, partial(pooled, site), first=True) for site in sites}
    if pixel_site is not None:
        wanted[PIXELS] = Feature(pixel_site.path, pixel_site.by_pixel, first=True)
    return Features(wanted) if wanted else None


def usable_rows(inputs: Inputs) -> Tensor | bool:
    """The answers alone would not tell, since a fused ReLU can turn NaN into zero."""
    floats = [t for t in inputs.tensors() if t.is_floating_point() and t.layout == torch.strided]
    # In a graph, one value can reach every row.
    rows = (
        [t[None] for t in floats]
        if inputs.whole
        else [t for t in floats if t.shape[:1] == (inputs.batch_size,)]
    )
    return reduce(torch.logical_and, map(finite_rows, rows)) if rows else True
