"""What `evaluate` and `compare` find, as typed values. They become JSON where they leave the package."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from uqconvert.errors import UQError, brief
from uqconvert.inference.predictor import title_of

# JSON has no NaN. A figure that is not defined, such as the mean over no errors, is None there.
Figure = Annotated[float, BeforeValidator(lambda value: math.nan if value is None else value)]
T = TypeVar("T")
Status = Literal["held", "unclear", "broken"]
# The figures and scores that need draws which differ.
_EPISTEMIC = (
    "mutual_information",
    "mutual_information_correct",
    "mutual_information_errors",
    "error_auroc",
    "disagreement",
    "epistemic",
)


class Value(BaseModel):
    model_config = ConfigDict(frozen=True)

    def to_json(self) -> dict[str, Any]:
        return without_nan(self.model_dump(exclude_unset=True))


class Named(Value, Generic[T]):
    """Beside its fields it has values by name, whose names depend on the task."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, T]

    @classmethod
    def of(cls, named: Mapping[str, T], **fields: Any) -> Self:
        return cls.model_validate({**named, **fields})

    @property
    def named(self) -> dict[str, T]:
        return self.__pydantic_extra__


class Separation(Value):
    """How well a score tells two sets apart. FPR95 has two conventions, named by which set is the positive one."""

    auroc: Figure
    aupr_in: Figure
    aupr_out: Figure
    fpr95_in_positive: Figure
    fpr95_out_positive: Figure


class UnfamiliarSet(Named[Separation]):
    __pydantic_extra__: dict[str, Separation]
    mean_epistemic: Figure


class Histogram(Value):
    score: str
    top: Figure
    known: list[Figure]
    ood: dict[str, list[Figure]]


class Reliability(Value):
    confidence: list[Figure]
    accuracy: list[Figure]


class RiskCoverage(Value):
    coverage: list[Figure]
    risk: list[Figure]


class Curves(Value):
    histogram: Histogram | None = None
    reliability: Reliability | None = None
    risk_coverage: RiskCoverage | None = None


class Scores(Named[Figure]):
    """One model's. In a ranking it has a name, and its costs are among the figures."""

    __pydantic_extra__: dict[str, Figure]
    name: str = ""
    views: bool = False
    ood: dict[str, UnfamiliarSet] = Field(default_factory=dict)
    curves: Curves = Curves()

    @property
    def is_baseline(self) -> bool:
        return self.name.startswith("source")

    def without_epistemic(self) -> Self:
        """For a model of one draw, whose zeros would claim that it is sure."""
        undefined = Separation(**dict.fromkeys(Separation.model_fields, math.nan))
        ood = {
            name: UnfamiliarSet.of(without_epistemic(each.named, undefined), mean_epistemic=math.nan)
            for name, each in self.ood.items()
        }
        curves = self.curves
        if curves.histogram is not None and curves.histogram.score in _EPISTEMIC:
            curves = curves.model_copy(update={"histogram": None})
        return self.model_copy(
            update={**without_epistemic(self.named, math.nan), "ood": ood, "curves": curves}
        )


def without_epistemic(named: Mapping[str, T], undefined: T) -> dict[str, T]:
    return {name: undefined if name in _EPISTEMIC else value for name, value in named.items()}


class Gap(Value):
    difference: Figure
    low: Figure
    high: Figure


class Difference(Named[Gap]):
    __pydantic_extra__: dict[str, Gap]
    ood: dict[str, dict[str, Gap]]


class Promise(Value):
    """A rate of failure. `p_value` is the chance of one this high if the promise is kept."""

    at_most: float
    measured: Figure
    p_value: float
    status: Status


class AcceptanceScores(Value):
    accepted: Figure
    deferred: Figure
    error_accepted: Figure
    error_deferred: Figure
    error_all: Figure
    tolerance: float | None
    promise: Promise
    curve: RiskCoverage


class Roc(Value):
    false_alarms: list[Figure]
    caught: list[Figure]


class Caught(Value):
    """What the decisions make of one set of unfamiliar inputs."""

    examples: int
    caught: Figure
    accepted: float | None
    ood_score: Separation
    curve: Roc


class FlagScores(Value):
    detector: str
    false_alarms: Figure
    promise: Promise
    ood: dict[str, Caught]
    ood_map: Separation | None


class ClassCoverage(Value):
    name: str
    examples: int
    coverage: Figure
    far_short: bool


class SetScores(Value):
    """For regression the sets are intervals, whose size is their width, and there are no classes."""

    coverage: Figure
    missed_per_example: Figure
    mean_size: Figure
    promise: Promise
    class_promise: Promise | None
    worst_class: ClassCoverage | None
    classes: list[ClassCoverage]


class Decisions(Value):
    """A part that the model was not calibrated for is None."""

    acceptance: AcceptanceScores | None = None
    flag: FlagScores | None = None
    sets: SetScores | None = None


class Described(Value):
    """What was scored, where that is known."""

    file: str | None = None
    architecture: str | None = None
    data: str | None = None


class Evaluation(Described):
    task: str
    method: str
    views: bool
    name: str | None = None
    examples: int
    decisions: Decisions = Decisions()
    model: Scores
    source: Scores | None = None
    partner: Scores | None = None
    difference: Difference | None = None

    @property
    def subject(self) -> str:
        return self.name or title_of(self.method, self.views)

    @property
    def rows(self) -> list[Scores]:
        own = self.model.model_copy(update={"name": self.subject, "views": self.views})
        others = {"source": None if self.subject == "source" else self.source, "partner alone": self.partner}
        return [*(each.model_copy(update={"name": name}) for name, each in others.items() if each), own]


class Ranking(Described):
    task: str = ""
    examples: int | None = None
    rows: list[Scores]
    failed: dict[str, str] = Field(default_factory=dict)
    winner: str | None
    best_method: str | None = None
    difference: Difference | None = None
    verdict: str = ""

    @property
    def subject(self) -> str:
        return self.winner or "source"


Result = Evaluation | Ranking


def shown_rows(result: Result) -> list[Scores]:
    """Beside a converted model, the source's JSON has zeros for what it lacks, since programs read them as numbers."""
    return [row.without_epistemic() if row.is_baseline and not row.views else row for row in result.rows]


def read_result(result: Mapping[str, Any] | Result) -> Result:
    try:
        return TypeAdapter(Result).validate_python(result)
    except ValidationError as error:
        raise UQError(
            f"This is not a result: {brief(error)}.", "Pass what uq.evaluate or uq.compare returns."
        ) from error


def without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_nan, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
