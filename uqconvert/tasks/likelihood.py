"""A likelihood, which training and the closed-form methods ask a task for, and the training loss that it gives."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import scipy
from torch import Tensor, nn

from uqconvert.data.preprocessing.base import Preprocessing
from uqconvert.engine.draws import Draws, LabelledDraws
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.sampler import Criterion
from uqconvert.errors import UQError
from uqconvert.tasks.prediction import Prediction

P = TypeVar("P", bound=Prediction)


class Likelihood(ABC, Generic[P]):
    """What raw outputs mean. `outputs` are those of one draw, [batch, ...]."""

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor, class_weights: Tensor | None = None) -> Tensor:
        """The mean loss."""

    @abstractmethod
    def total_nll(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The negative log-likelihood, summed over the batch: what a posterior is made of."""

    @abstractmethod
    def divergence(
        self, outputs: Tensor, teacher: Tensor, class_weights: Tensor | None = None, softening: float = 1.0
    ) -> Tensor:
        """The loss for distilling a teacher's raw outputs, at the temperature `softening` where there are logits."""

    @abstractmethod
    def curvature(self, outputs: Tensor) -> Tensor:
        """The Hessian of `total_nll` in the outputs, summed over the batch: [outputs, outputs]."""

    @abstractmethod
    def combine(self, draws: Iterable[Draws]) -> P:
        """Average the draws into one prediction."""

    @abstractmethod
    def drop_in(self, prediction: P) -> Tensor:
        """The prediction in the form of the source's output."""

    @abstractmethod
    def without_noise(self, outputs: Tensor) -> Tensor:
        """The one raw output that there is with noise off, in the form of the source's output."""

    def validation_loss(self, drop_in: Tensor, targets: Tensor) -> Tensor:
        """The mean loss of a prediction in the form of the source's output."""
        return self.loss(drop_in, targets)

    def mask(self, inputs: Inputs, preprocessing: Preprocessing | None) -> Tensor | None:
        """The positions of the output that count, where some do not."""
        return None

    def masked(self, values: Tensor, mask: Tensor) -> Tensor:
        """Targets or a teacher's outputs, marked so that the losses pass over what `mask` leaves out."""
        return values

    def tempered(self, outputs: Tensor) -> Tensor:
        """The outputs divided by the temperature, where there is one."""
        return outputs

    def point_estimate(self, outputs: Tensor) -> Tensor:
        """The part of the outputs that the source had too."""
        return outputs


class WiderHead(Protocol):
    """Outputs that a task adds to the last layer."""

    @property
    def width(self) -> int: ...

    def start(self, old: nn.Module, new: nn.Module) -> None:
        """Fill a layer of `width` outputs so that it predicts as `old` did."""

    def check(self, layer: nn.Module, run: Callable[[], Tensor]) -> None:
        """Check that the started `layer` reaches the network's output, which `run` gives."""


@dataclass(frozen=True)
class TrainingSummary:
    """What a fine-tune tells the task. `draws` come from labelled data."""

    draws: Callable[[], Sequence[LabelledDraws]] | None
    on_validation_data: bool
    examples: int | None
    drop_rate: float
    # Only for a head that is new: draws on some of the training data.
    for_new_head: Callable[[], Sequence[LabelledDraws]] | None = None


def criterion_for(
    likelihood: Likelihood[Any],
    targets: Tensor | None,
    teacher: Tensor | None,
    mask: Tensor | None,
    distil: float,
    softening: float,
    draws: list[tuple[Tensor, Tensor | None]] | None = None,
) -> Criterion:
    if targets is None and teacher is None:
        raise UQError("The loss needs targets.", "Pass y, or a teacher's outputs as teacher=.")
    if mask is not None:
        targets, teacher = (
            None if each is None else likelihood.masked(each, mask) for each in (targets, teacher)
        )
    share = 0.0 if teacher is None else 1.0 if targets is None else distil

    def criterion(outputs: Tensor, rows: Tensor | None = None, class_weights: Tensor | None = None) -> Tensor:
        if draws is not None:
            draws.append((outputs, rows))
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


def mean_loss(outputs: Tensor, rows: Tensor | None = None, class_weights: Tensor | None = None) -> Tensor:
    """The criterion for a task whose `training_loss` stands in place of the outputs."""
    return outputs.mean()


def require_same_outputs(teacher: Tensor, *outputs: Tensor) -> None:
    """A teacher gives the model's raw outputs or, where the head was widened, those that the source had."""
    if all(teacher.numel() != each.numel() for each in outputs):
        raise UQError(
            f"The teacher's outputs have shape {tuple(teacher.shape)}, and the model's {tuple(outputs[0].shape)}.",
            "Pass the source's logits or values for the same batch.",
        )


def minimise_positive(function: Callable[[float], float], low: float, high: float) -> float:
    """Where a function with one minimum between `low` and `high` has it, searched on a log scale."""
    bounds, options = (math.log(low), math.log(high)), {"xatol": 5e-4}
    return math.exp(
        scipy.optimize.minimize_scalar(lambda at: function(math.exp(at)), bounds=bounds, options=options).x
    )
