"""What every task provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from uqconvert.data.base import Data
from uqconvert.data.preprocessing import Preprocessing
from uqconvert.options import check_options
from uqconvert.tasks.prediction import Draws, Prediction

# The draws for one batch of validation data, with its targets.
Held = tuple[list[Draws], Tensor]


@dataclass(frozen=True)
class Evidence:
    """What a fine-tune tells the task. `draws` come from labelled data, `unseen` if it is for validation."""

    draws: Callable[[], Sequence[Held]] | None
    unseen: bool
    examples: int | None
    drop_rate: float


@dataclass(kw_only=True)
class Task(ABC):
    """Its fields are JSON and are saved with the model: options, and whatever calibration fits."""

    name: ClassVar[str]
    # What `calibrate` fits, as the tables name it.
    calibration: ClassVar[str] = "temperature"
    outputs: int = 0

    def __post_init__(self) -> None:
        check_options(self)

    @abstractmethod
    def accept(self, output: Tensor) -> None:
        """Check that the source's output suits this task, and set `outputs` from it."""

    def head_width(self) -> int | None:
        """The number of outputs that the last layer must grow to, if it must."""
        return None

    def fewest_epochs(self) -> int:
        """The least that a fine-tune of default length must train, for the task's own sake."""
        return 0

    def start_head(self, old: nn.Module, new: nn.Module) -> None:  # noqa: B027
        """Fill a layer of `head_width` outputs so that it predicts as `old` did."""

    def check_head(self, layer: nn.Module, run: Callable[[], Tensor]) -> None:  # noqa: B027
        """Check that the started `layer` reaches the network's output, which `run` gives."""

    def point_estimate(self, outputs: Tensor) -> Tensor:
        """The part of one draw's raw outputs that the source had too."""
        return outputs

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor, class_weights: Tensor | None = None) -> Tensor:
        """The mean loss of one draw, [batch, ...]."""

    def total_nll(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The negative log-likelihood of one draw, summed over the batch: what a posterior is made of."""
        return self.loss(outputs, targets) * len(outputs)

    @abstractmethod
    def divergence(self, outputs: Tensor, teacher: Tensor, class_weights: Tensor | None = None) -> Tensor:
        """The loss for distilling a teacher's raw outputs."""

    def softened_divergence(
        self, outputs: Tensor, teacher: Tensor, class_weights: Tensor | None, softening: float
    ) -> Tensor:
        """`divergence` at a higher temperature, where the task has one."""
        return self.divergence(outputs, teacher, class_weights)

    @abstractmethod
    def curvature(self, outputs: Tensor) -> Tensor:
        """The Hessian of `total_nll` in the outputs, summed over the batch: [outputs, outputs]."""

    @abstractmethod
    def combine(self, draws: Iterable[Draws]) -> Prediction: ...

    @abstractmethod
    def drop_in(self, prediction: Prediction) -> Tensor:
        """The prediction in the form of the source's output."""

    @abstractmethod
    def without_noise(self, outputs: Tensor) -> Tensor:
        """As `drop_in`, for the one raw output that there is with noise off."""

    @abstractmethod
    def measure(self, prediction: Prediction, targets: Tensor | None) -> dict[str, Tensor]:
        """Figures for each example, which `summarise` reduces. With targets, "nll" is among them."""

    @abstractmethod
    def summarise(self, measures: dict[str, Tensor]) -> dict[str, float]: ...

    def thin(self, draws: Iterable[Draws], targets: Tensor) -> Held:
        """As much of a batch's draws as calibration needs to keep."""
        return list(draws), targets

    def settle_scaling(
        self, preprocessing: Preprocessing | None, data: Data, network: Callable[[Tensor], Tensor]
    ) -> Preprocessing | None:
        """The preprocessing for a model that learns from `data`. `network` is its raw point estimate."""
        return preprocessing

    def before_training(self, evidence: Evidence) -> None:  # noqa: B027
        """Settle what the loss depends on. The draws are with noise off."""

    def after_training(self, evidence: Evidence) -> None:  # noqa: B027
        """Fit what a prediction needs besides the weights."""

    def warn_if_incomplete(self) -> None:  # noqa: B027
        """Warn if predictions lack a part that only data can give."""

    @abstractmethod
    def calibrate(self, held: Sequence[Held], quiet: bool = False) -> None:
        """Fit in place. The NLL on `held` must not rise."""

    @abstractmethod
    def unfamiliarity(self, prediction: Prediction) -> Tensor:
        """One number for each input, higher for those that are out of distribution."""

    @abstractmethod
    def nonconformity(self, prediction: Prediction, targets: Tensor) -> Tensor:
        """The conformal score of each target, flattened."""

    @abstractmethod
    def prediction_set(self, prediction: Prediction, bound: float) -> Any:
        """The targets whose conformal score is at most `bound`."""

    def tempered(self, outputs: Tensor) -> Tensor:
        """Raw outputs that hold as much of the calibration as they can, for the `uncalibrated` task to read."""
        return outputs

    @abstractmethod
    def uncalibrated(self) -> Self:
        """A copy without what `calibrate` fitted."""

    def for_source(self) -> Self:
        """A copy that scores the source's own outputs, without what was fitted for the converted model."""
        return self.uncalibrated()
