"""Warn of validation data, or of draws, that a calibration cannot make good on."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from uqconvert.data.base import Data
from uqconvert.decisions.scores import Scores
from uqconvert.engine.draws import LabelledDraws
from uqconvert.engine.sampler import Request
from uqconvert.messages import listing, warn
from uqconvert.model.deciding import Output
from uqconvert.model.groups import ROWS, groups_of
from uqconvert.model.loop import each_batch, some_of
from uqconvert.model.state import Calibration
from uqconvert.model.uncertain import UncertainModel

_LOOKED_AT, _MEAN_PER_CLASS_TO_MISS = 64, 10


def warn_if_all_the_same(held: Sequence[LabelledDraws], samples: int | None) -> None:
    """With little noise, a few draws may drop no unit at all."""
    first = [draws[0].outputs[0] for draws, _ in held]
    if (samples or 0) > 1 and all(
        chunk.spread is None and bool((chunk.outputs == one).all())
        for (draws, _), one in zip(held, first, strict=True)
        for chunk in draws
    ):
        warn(
            f"With the noise that was chosen, all {samples} draws are the same, so the epistemic uncertainty is zero. Give more samples."
        )


def warn_if_all_deferred(model: UncertainModel, data: Data, before: Calibration, request: Request) -> None:
    """The inputs that a person had to look at are the labels that are at hand, and they are no fair sample."""
    if "acceptance" not in before.policy.working_parts():
        return
    count, few = 0, some_of(data, _LOOKED_AT)
    for accepted in each_batch(
        model, few, lambda each: each.decided(before).accepted, request, sites=before.sites
    ):
        if accepted is None or accepted.any():
            return
        if (count := count + len(accepted)) >= _LOOKED_AT:
            break
    warn(
        f"The model deferred all {count} validation examples that were tried. If they were picked because it deferred "
        "them, no promise will hold: the sample must be random. `rank --by audit` draws one."
    )


def warn_if_copies_are_flagged(model: UncertainModel, data: Data) -> None:
    """A common input, such as a blank image, counts once in the threshold, but raises the flag each time."""
    calibration = model.calibration
    assert calibration is not None
    policy, promised = calibration.policy, calibration.policy.guarantees.false_alarm
    if promised is None or policy.ood_threshold is None or (copies := groups_of(data, None)) is None:
        return
    rows, distinct = len(copies.ids), len(copies.names)
    # Two standard errors of a threshold that half of the inputs set.
    chance = 2 * math.sqrt(promised * (1 - promised) / (distinct / 2))
    if rows - distinct <= chance * rows:
        return

    def read(output: Output) -> Tensor:
        flagged = output.decided(calibration).is_ood
        assert flagged is not None
        return flagged.cpu()

    share = torch.cat([*each_batch(model, data, read, sites=calibration.sites)]).float().mean().item()
    if share > promised + chance:
        warn(
            f"The flag keeps to {promised:.1%} of familiar inputs if copies count once, but it is raised for {share:.1%} "
            f"of the validation rows, since inputs that repeat are flagged. "
            f'If they are familiar, count every row with groups="{ROWS}" (--groups {ROWS}).'
        )


def warn_of_absent_classes(splits: Sequence[Scores], names: Sequence[Any]) -> None:
    labels = torch.cat([each.labels for each in splits if each.labels is not None])
    absent = (labels.bincount(minlength=len(names)) == 0).nonzero()[:, 0].tolist()
    # With few examples of each, some classes are absent by chance, and the promises allow for that.
    if absent and len(labels) >= _MEAN_PER_CLASS_TO_MISS * len(names):
        warn(
            f"The validation data has no example of {listing(names[label] for label in absent)}. No promise covers "
            "such a class, and its inputs may be flagged as unfamiliar. Add some if it can occur."
        )
