"""The training loss of one draw: against targets, against a teacher's outputs, or a blend of both."""

from typing import Any

from torch import Tensor

from uqconvert.errors import UQError
from uqconvert.inference.mismatch import require_same_outputs
from uqconvert.inference.sampler import Criterion
from uqconvert.tasks.base import Likelihood


def criterion_for(
    likelihood: Likelihood[Any],
    targets: Tensor | None,
    teacher: Tensor | None,
    mask: Tensor | None,
    distil: float,
    softening: float,
) -> Criterion:
    if targets is None and teacher is None:
        raise UQError("The loss needs targets.", "Pass y, or a teacher's outputs as teacher=.")
    if mask is not None:
        targets, teacher = (
            None if each is None else likelihood.masked(each, mask) for each in (targets, teacher)
        )
    share = 0.0 if teacher is None else 1.0 if targets is None else distil

    def criterion(outputs: Tensor, rows: Tensor | None = None, class_weights: Tensor | None = None) -> Tensor:
        terms = []
        if targets is not None and share < 1:
            labels = targets if rows is None else targets[rows]
            terms.append((1 - share) * likelihood.loss(outputs, labels, class_weights))
        if teacher is not None and share > 0:
            taught = teacher if rows is None else teacher[rows]
            require_same_outputs(taught, outputs, likelihood.point_estimate(outputs))
            terms.append(share * likelihood.divergence(outputs, taught, class_weights, softening))
        return sum(terms[1:], terms[0])

    return criterion
