"""`Task`: what a network's outputs and the targets mean. Code outside `tasks/` knows only this class."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Generic, Self

import torch
from torch import Tensor, nn

from uqconvert.data.base import Data, DataSpec
from uqconvert.data.preprocessing.base import Preprocessing
from uqconvert.data.targets import BinaryLabels, ClassIndices, Names, Objects, TargetReader
from uqconvert.decisions.conformal import SetThresholds
from uqconvert.decisions.guarantees import Guarantees
from uqconvert.decisions.policy import Policy
from uqconvert.decisions.scores import Scores, TrueLabels, set_outcomes
from uqconvert.engine.draws import LabelledDraws
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.network import Network
from uqconvert.errors import UQError
from uqconvert.messages import warn
from uqconvert.options import check_options, check_range
from uqconvert.tasks.likelihood import Likelihood, P, TrainingSummary, WiderHead
from uqconvert.tasks.measures import Anomalies, LossMeasures, Measures


@dataclass(frozen=True, kw_only=True)
class Task(ABC, Generic[P]):
    """A kind of problem. It owes `combine`, `confidence`, `loss` and `columns`, and all else has a default.

    Its fields are JSON and are saved with the model: options, and what was fitted. Fitting gives a new task.
    """

    name: ClassVar[str]
    # The endings of the names of transformers classes, and the values of their `problem_type`, that imply it.
    implied_by: ClassVar[tuple[str, ...]] = ()
    # The ways to rank answers, the usual one first, and the fields of a prediction that an export gives.
    confidences: ClassVar[tuple[str, ...]] = ("confidence",)
    exported: ClassVar[tuple[str, ...]] = ()
    # The fields that `with_decisions` fills in, which an export with decisions gives too.
    exported_decisions: ClassVar[tuple[str, ...]] = ()
    # What the tolerance means, where an answer can be nearly right and `loss` needs one.
    tolerance_means: ClassVar[str | None] = None
    # Whether the outputs are logits of classes; whether each is a label of its own; whether they are maps of an image.
    has_classes: ClassVar[bool] = False
    has_independent_labels: ClassVar[bool] = False
    has_masks: ClassVar[bool] = False
    # Whether its predictions have `boxes`.
    has_boxes: ClassVar[bool] = False
    # Whether its answers are text, and so its predictions have `text` and `words`.
    has_words: ClassVar[bool] = False
    # Whether its `scores` have the detector's features, since the network does not run on one row for each example.
    has_own_features: ClassVar[bool] = False
    # What `max_error` is a share of, in sentences.
    error_unit: ClassVar[str] = "answers"
    # What `calibrated` fits, as the tables name it.
    calibration: ClassVar[str] = "calibration"
    # The axis of the network's output that its last layer sets.
    output_axis: ClassVar[int] = 1
    outputs: int = 0
    # Calibration's factor on each draw's distance from the mean of the draws.
    spread_factor: float = 1.0

    def __post_init__(self) -> None:
        check_options(self)
        check_range("spread_factor", self.spread_factor, above=0, at_most=1)

    @classmethod
    def restored(cls, fields: Mapping[str, Any]) -> "Task[Any]":
        """The task whose fields a file holds."""
        return cls(**fields)

    @abstractmethod
    def combine(self, draws: Iterable[Any]) -> P:
        """One batch's prediction from its draws: what `run` gives for each or, with a likelihood, chunks of `Draws`."""

    @abstractmethod
    def confidence(self, name: str, prediction: P) -> Tensor:
        """[batch], larger where an answer is likelier to be right. `name` is one of `confidences`."""

    @abstractmethod
    def loss(self, prediction: P, targets: Any, tolerance: float | None) -> Tensor:
        """[batch]: whether each answer is wrong or, as floats from 0 to 1, how wrong it is."""

    @abstractmethod
    def columns(self, prediction: P, names: Names) -> dict[str, list[Any]]:
        """Plain values for each input, as `uqconvert predict` prints them. `names` are the classes'."""

    def run(self, net: nn.Module, inputs: Inputs) -> Any:
        """One draw's output for a batch, in any form. A task with a likelihood takes the fast path in its place."""
        return net(*inputs.args, **inputs.kwargs)

    def draws(self, network: Network, inputs: Inputs) -> Iterator[Any]:
        """What `combine` gets for a batch. A task that writes its answer once, and then scores it, overrides this."""
        return network.each(partial(self.run, inputs=inputs))

    def training_loss(self, net: nn.Module, inputs: Inputs, targets: Any) -> Tensor:
        """[batch], or one number for the batch, under the draw that is active. It lets a task with no likelihood train."""
        raise UQError(f"The {self.name} task has no training_loss.", "Give it one, or a likelihood.")

    @property
    def can_train(self) -> bool:
        return self.has_likelihood or type(self).training_loss is not Task.training_loss

    def adapted(self, net: nn.Module) -> nn.Module:
        """The network to convert, made of a copy of the source: one that takes tensors and returns them."""
        return net

    def default_start(self, net: nn.Module) -> str | None:
        """The path in the adapted `net` that a conversion starts at, unless the user chooses. None leaves it to the method."""
        return None

    def for_user(self, prediction: P, names: Names) -> P:
        """Add the fields that are not tensors, such as `boxes`. An export skips this step."""
        return prediction

    def preprocessing(
        self, source: nn.Module, given: Any, tokenizer: Any, text: str | Sequence[str] = ()
    ) -> Preprocessing | None:
        """Make the preprocessing from these arguments of `convert`, before the network runs. None takes the usual one."""
        return None

    def for_preprocessing(
        self, net: nn.Module, preprocessing: Preprocessing | None
    ) -> tuple[Self, Preprocessing | None]:
        """Adjust the task and the preprocessing to each other, once the network has been surveyed and can be run."""
        return self, preprocessing

    def open(self, data: Any, spec: DataSpec, split: str) -> Data | None:
        """Open `data` with the task's own reader, with or without targets. None takes the usual readers."""
        return None

    @property
    def reader(self) -> TargetReader:
        """How targets are read. By default a batch's are a list of whatever the data holds."""
        return Objects(self.outputs)

    @property
    def likelihood(self) -> Likelihood[P]:
        raise UQError(
            f"The {self.name} task has no likelihood, which views and closed-form methods need.",
            "Use source, or a method such as mc-dropout or abnn, without views.",
        )

    @property
    def has_likelihood(self) -> bool:
        return type(self).likelihood is not Task.likelihood

    @property
    def has_one_class(self) -> bool:
        """Whether an answer is one class for a whole input."""
        return self.has_classes and isinstance(self.reader, ClassIndices | BinaryLabels)

    @property
    def tunes_little(self) -> bool:
        """Whether a small tuning split is enough, so that most validation examples can certify the error rate."""
        return self.has_one_class

    @property
    def chance_accuracy(self) -> float | None:
        """The accuracy of a guess, where a model that is near it is likely to be fed wrongly."""
        return None

    def for_output(self, output: Tensor) -> "Task[Any]":
        """Check that the source's main output suits this task, and take `outputs` from it."""
        return self

    def for_network(self, net: nn.Module, example: Inputs) -> Self:
        """Take what the source's code says of its outputs, such as their range."""
        return self

    def uncertainty(self, prediction: P) -> Tensor:
        """[batch], larger where the model is less sure."""
        return -_one_each(self.confidence(self.confidences[0], prediction), "confidence")

    def is_finite(self, prediction: P) -> Tensor:
        """[batch]: whether each answer is free of NaN and infinity."""
        return self.uncertainty(prediction).isfinite()

    def scores(self, prediction: P, targets: Any, tolerance: Any, confidences: Iterable[str]) -> Scores:
        """What a policy needs of a batch, with these `confidences`. Without `targets`, those of labels are left out."""
        judges = targets is not None and (tolerance is not None or self.tolerance_means is None)
        return Scores(
            uncertainty=self.uncertainty(prediction).float(),
            confidence={name: self.confidence(name, prediction).float() for name in confidences},
            loss=_one_each(self.loss(prediction, targets, tolerance), "loss") if judges else None,
            nonconformity=None if targets is None else self.nonconformity(prediction, targets),
        )

    @property
    def scores_pixels(self) -> bool:
        """Whether it has a map of OOD scores, and so `pixel_scores` and `measure_anomalies`."""
        return self.has_masks and not self.has_independent_labels

    def pixel_scores(self, prediction: P, features: Tensor, masks: Tensor | None) -> Scores:
        """A row for each position of `features`, [batch, *positions, width], with its image as its group."""
        raise NotImplementedError

    def nonconformity(self, prediction: P, targets: Any) -> TrueLabels | None:
        """The conformal score of each target. A task that gives these has prediction sets, and owes `prediction_set`."""
        return None

    def prediction_set(self, prediction: P, thresholds: SetThresholds) -> Any:
        """For each input, the answers whose conformal score is within the thresholds, and always the predicted one."""
        raise NotImplementedError

    def with_set_outcomes(self, scores: Scores, prediction: P, targets: Any, policy: Policy) -> Scores:
        """`scores`, with what became of the prediction's sets."""
        true = scores.nonconformity
        assert policy.sets is not None and true is not None
        hits = true.score <= policy.sets.threshold
        missed, total = (true.example[each].bincount(minlength=len(scores)) for each in (~hits, slice(None)))
        return replace(scores, sets=set_outcomes(missed, total, scores.uncertainty * torch.nan))

    def with_decisions(self, prediction: P, policy: Policy) -> P:
        """Add a decision for each part of an answer, such as a box or a segment. Those for whole inputs are filled in."""
        return prediction

    def checked(self, guarantees: Guarantees) -> Guarantees:
        """`guarantees`, if the task can give them. The default coverage is left out where it has no sets."""
        if not self.has_classes and (guarantees.per_class or guarantees.max_missed is not None):
            raise UQError(
                f"per_class and max_missed are for classes, and this is a {self.name} model.", "Use coverage."
            )
        if guarantees.limits_classes and not self.has_one_class:
            raise UQError(
                f"min_recall and min_precision are for answers of one class each, and this is a {self.name} model.",
                "Use max_missed with per_class." if self.has_classes else "Use max_error.",
            )
        needs_tolerance = guarantees.max_error is not None and self.tolerance_means is not None
        if guarantees.tolerance is not None:
            if not needs_tolerance:
                raise UQError(
                    "tolerance says which answers max_error counts as wrong, in regression and segmentation.",
                    "Leave it out.",
                )
            tolerance = guarantees.tolerance
            if isinstance(tolerance, tuple) and self.has_classes:
                raise UQError("A tolerance for each target is for regression.", "Give one number.")
            for each in tolerance if isinstance(tolerance, tuple) else [tolerance]:
                check_range("tolerance", each, at_least=0, **({"below": 1} if self.has_classes else {}))
        elif needs_tolerance:
            raise UQError(
                f"max_error needs to know when a {self.name} answer is wrong.",
                f"Give tolerance (--tolerance): {self.tolerance_means}.",
            )
        has_sets = type(self).nonconformity is not Task.nonconformity
        if not has_sets and guarantees.coverage not in (None, Guarantees().coverage):
            warn(f"A {self.name} model has no prediction sets, so coverage promises nothing. Use max_error.")
        return replace(guarantees, coverage=guarantees.coverage if has_sets else None)

    def judging_by(self, tolerance: Any) -> Self:
        """The task for a calibration with this `tolerance`, where its fit or its metrics count wrong answers."""
        return self

    def measure(self, prediction: P, targets: Any) -> Measures:
        """The metrics of each example, which `evaluate` sums up."""
        scores = self.scores(prediction, targets, None, ())
        examples = torch.arange(len(scores), device=scores.uncertainty.device)
        return LossMeasures(
            example=examples,
            epistemic=scores.uncertainty * torch.nan,
            uncertainty=scores.uncertainty,
            loss=scores.loss,
        )

    def measure_held(self, held: Sequence[LabelledDraws]) -> list[Measures]:
        return [self.measure(self.combine(draws), targets) for draws, targets in held]

    def measure_anomalies(self, prediction: P, masks: Tensor, values: Sequence[int]) -> Anomalies:
        """The metrics of the pixels that `masks` give these `values`, and of the others."""
        raise NotImplementedError

    def for_label_errors(self, draws: Callable[[], Sequence[LabelledDraws]]) -> Self:
        """The task that predicts in a search for wrong labels. `draws` gives those on some of the examples."""
        return self

    def label_errors(self, prediction: P, targets: Any, names: Names) -> dict[str, list[Any]]:
        """For each input a `score`, larger where its targets are likelier to be wrong, and the `given` and `suggested` ones."""
        raise UQError(
            f"The {self.name} task cannot tell wrong labels.", "Rank by uncertain or by unfamiliar."
        )

    def label_errors_in(
        self, prediction: P, targets: Any, names: Names, batch: Any, examples: Sequence[Any]
    ) -> dict[str, list[Any]]:
        """`label_errors`, with any columns that point into the `examples` that `batch` was made of."""
        return self.label_errors(prediction, targets, names)

    def found_in(
        self, prediction: P, names: Names, batch: Any, examples: Sequence[Any]
    ) -> dict[str, list[Any]]:
        """The columns that quote the `examples` which `batch` was made of, such as a text's entities."""
        return {}

    def subsample(self, draws: Iterable[Any], targets: Any) -> LabelledDraws:
        """As much of a batch's draws as `calibrated` needs: of a map, only some positions."""
        return LabelledDraws(list(draws), targets)

    def calibrated(self, batches: Sequence[LabelledDraws], quiet: bool = False) -> Self:
        """This task with its temperature or noise fitted on `batches`. Their NLL must not rise."""
        return self

    def uncalibrated(self) -> Self:
        return self

    @property
    def wider_head(self) -> WiderHead | None:
        return None

    @property
    def fewest_epochs(self) -> int:
        """The least that a fine-tune of default length must train, for the task's own sake."""
        return 0

    def with_scaling(
        self, preprocessing: Preprocessing | None, data: Data, network: Callable[[Tensor], Tensor]
    ) -> tuple[Self, Preprocessing | None]:
        """Choose the scaling of a table's inputs and targets on `data`. `network` gives the raw point estimate."""
        return self, preprocessing

    def before_training(self, summary: TrainingSummary) -> Self:
        """Settle what the loss depends on. The draws are with noise off."""
        return self

    def after_training(self, summary: TrainingSummary) -> Self:
        """Fit what a prediction needs besides the weights."""
        return self

    def warn_if_incomplete(self) -> None:
        """Warn if predictions lack a part that only data can give."""

    def with_known_noise(self, batches: Sequence[LabelledDraws]) -> Self:
        """A task that gives an NLL on `batches` with as little fitted to them as it can."""
        return self

    def for_source(self) -> Self:
        """The task that scores the source's own outputs, without what was fitted for the converted model."""
        return self.uncalibrated()

    def point_estimate(self, outputs: Tensor) -> Tensor:
        """The part of a draw's raw outputs that the source had too."""
        return self.likelihood.point_estimate(outputs) if self.has_likelihood else outputs

    def answer_for_drift(self, prediction: P) -> Tensor | None:
        """[batch, a fixed width]: labels as booleans, or values, which `drift` compares column by column."""
        return None


def _one_each(values: Any, member: str) -> Tensor:
    if not isinstance(values, Tensor) or values.ndim != 1:
        given = f"the shape {list(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
        raise UQError(
            f"The task's `{member}` gave {given}.", "Return a tensor with one value for each input."
        )
    return values
