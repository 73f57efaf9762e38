"""What the user asks a calibration to guarantee."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from uqconvert.decisions.acceptance import Answers, answers_needed, answers_to_certify
from uqconvert.errors import UQError
from uqconvert.messages import listing, warn
from uqconvert.options import check_range

Part = Literal["any", "sets", "each class", "acceptance", "recall"]
# The key of a limit on all of a detector's boxes, whatever their class.
EVERY = "*"
# Where little needs tuning, the tuning split is this small, until the rest is this many times what `max_error` needs.
_FEWEST_TUNING, _LEAST_TUNING_SHARE, _MOST_TUNING_SHARE, _AMPLE = 24, 0.05, 0.2, 10


class Unkept(UQError):
    """The validation data cannot keep a guarantee that is required."""


@dataclass(frozen=True, kw_only=True)
class Guarantees:
    """The fields are `calibrate`'s arguments. The `required` parts are not given up where the data is too little."""

    coverage: float | None = 0.9
    false_alarm: float | None = 0.05
    max_error: float | None = None
    assurance: float = 0.95
    tolerance: float | tuple[float, ...] | None = None
    per_class: bool = False
    max_missed: float | None = None
    # By class name as the user gives them, and by class index after `for_classes`.
    min_recall: Mapping[Any, float] = field(default_factory=dict)
    min_precision: Mapping[Any, float] = field(default_factory=dict)
    required: frozenset[Part] = frozenset()
    # Whether `coverage` counts only the labels that are present, as `max_missed` does.
    of_true_labels: bool = False
    # Whether the tuning split has only a temperature and the detector to fit.
    tunes_little: bool = False
    # Whether the limits and the coverage are of a detector's boxes.
    of_boxes: bool = False

    def __post_init__(self) -> None:
        for name in ("coverage", "false_alarm", "max_error", "assurance", "max_missed"):
            if (value := getattr(self, name)) is not None:
                check_range(name, value, above=0, below=1)
        for name in ("min_recall", "min_precision"):
            if not isinstance(limits := getattr(self, name), Mapping):
                object.__setattr__(self, name, limits := {EVERY: limits})
            for share in limits.values():
                check_range(name, share, above=0, below=1)
        if self.per_class and self.set_level is None:
            raise UQError(
                "per_class is for prediction sets, and none were asked for.", "Give coverage or max_missed."
            )

    def for_classes(self, names: Sequence[Any]) -> Self:
        """With the classes of its limits as indices. A key is a class's name or, failing that, its index."""

        for name in ("min_recall", "min_precision"):
            if EVERY in (limits := getattr(self, name)) and not self.of_boxes:
                raise UQError(
                    f"{name}={limits[EVERY]!r} names no class.",
                    f'Give it as {name}={{"defect": 0.98}}, or as --{name.replace("_", "-")} defect=0.98.',
                )
            if EVERY in limits and len(limits) > 1:
                raise UQError(
                    f"{name} is given both for all boxes and for single classes.",
                    "Give one or the other. --reset forgets those that a file holds.",
                )

        def index_of(key: Any) -> int | str:
            if key == EVERY:
                return EVERY
            if str(key) in (known := list(map(str, names))):
                return known.index(str(key))
            if key not in range(len(names)):
                raise UQError(f"The model has no class {key!r}.", f"Its classes are: {listing(names, 30)}.")
            return int(key)

        recall, precision = (
            {index_of(key): share for key, share in each.items()}
            for each in (self.min_recall, self.min_precision)
        )
        return replace(self, min_recall=recall, min_precision=precision)

    @property
    def limits_classes(self) -> bool:
        return bool(self.min_recall or self.min_precision)

    @property
    def accepts(self) -> bool:
        """Whether it asks for a rule to accept or defer."""
        return self.max_error is not None or self.limits_classes

    @property
    def set_level(self) -> float | None:
        return self.coverage if self.max_missed is None else 1 - self.max_missed

    @property
    def examples_needed(self) -> int:
        """The fewest that give the sets and the OOD detector their thresholds."""
        levels = [self.set_level, None if self.false_alarm is None else 1 - self.false_alarm]
        return max(
            [examples_needed(level) for level in levels if level is not None],
            default=self.accepts,
        )

    def calibration_share(self, size: float) -> float:
        """The share of `size` validation examples that is the calibration split. A test of an error rate needs many."""
        if not self.accepts:
            return 1 / 2
        if not self.tunes_little or self.limits_classes or math.isinf(size):
            return 2 / 3
        tuning = max(size - _AMPLE * self._answers_needed, _FEWEST_TUNING, _LEAST_TUNING_SHARE * size)
        return 1 - min(tuning / size, max(_MOST_TUNING_SHARE, _FEWEST_TUNING / size), 1 / 3)

    def labels_for(self, examples: float) -> int:
        """The fewest validation examples whose calibration split has this many."""
        sizes = range(1, 2 * math.ceil(examples) + 2)
        return sizes[
            bisect_left(sizes, examples - 1e-9, key=lambda size: size * self.calibration_share(size))
        ]

    @property
    def fewest_to_split(self) -> int:
        return max(self.labels_for(self.examples_needed), 2)

    @property
    def _answers_needed(self) -> int:
        rates = [
            self.max_error,
            *(1 - each for each in (*self.min_recall.values(), *self.min_precision.values())),
        ]
        return max((answers_needed(rate, self.assurance) for rate in rates if rate is not None), default=0)

    @property
    def examples_to_certify(self) -> int:
        """The validation examples that the rule to accept takes, even if no answer is wrong."""
        return self.labels_for((self._answers_needed + 2) / (1 - (self.false_alarm or 0)))

    def fall_short(self, part: Part, outcome: str, cause: str, remedy: str) -> None:
        """Warn of the `outcome` of a guarantee that cannot be kept, or raise if it is required."""
        if part in self.required:
            raise Unkept(cause, remedy)
        warn(f"{outcome} {cause} {remedy}".lstrip())

    def labels_to_certify(self, answers: Answers, given: int) -> int | None:
        """About how many labels `max_error` takes, if any number will do. The `given` ones did not, and have these `answers`."""
        assert self.max_error is not None
        if math.isinf(needed := answers_to_certify(answers, self.max_error, self.assurance)):
            return self.examples_to_certify if given < self.examples_to_certify else None
        labels = self.labels_for(needed * given / len(answers.loss))
        return rounded_up(max(labels, self.examples_to_certify, 1.25 * given))

    def labels_needed(self, answers: Answers, given: int) -> str:
        """`labels_to_certify` as a sentence of advice."""
        least = (
            f"A model that makes no errors would need at least {self.examples_to_certify} labelled examples."
        )
        if (labels := self.labels_to_certify(answers, given) or 0) > self.examples_to_certify:
            return f"{least} At the error rate seen here, give about {labels}."
        if given < self.examples_to_certify:
            return f"{least} Give more than that, to allow for errors."
        return f"{least} Here even the surest answers are wrong too often, so more labels may not help. Allow a higher rate."


def examples_needed(level: float) -> int:
    """The fewest that give a conformal threshold at this level."""
    return max(math.ceil(1 / (1 - level) - 1 - 1e-9), 1)


def rounded_up(count: float) -> int:
    """To two digits."""
    unit = 10 ** max(int(math.log10(count)) - 1, 0)
    return math.ceil(count / unit) * unit
