"""What `evaluate`, `compare`, `drift` and `rank` find, as typed values. They become JSON where they leave the package."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Generic, Self, TypeVar

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from uqconvert.decisions.results import Audit, ClassScores, Figure, RiskCoverage, Separation, Value
from uqconvert.errors import UQError, brief
from uqconvert.evaluation.records import Record
from uqconvert.model.predictor import title_of

T = TypeVar("T")
ANOMALOUS_PIXELS = "anomalous pixels"
# The figures and scores that need draws which differ.
_EPISTEMIC = (
    "mutual_information",
    "mutual_information_correct",
    "mutual_information_errors",
    "error_auroc",
    "disagreement",
    "epistemic",
)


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


class Curves(Value):
    histogram: Histogram | None = None
    reliability: Reliability | None = None
    risk_coverage: RiskCoverage | None = None


class Metrics(Named[Figure]):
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


class Described(Value):
    """What was scored, where that is known."""

    file: str | None = None
    architecture: str | None = None
    data: str | None = None


class Subgroup(Audit):
    """The decisions on the examples that share one value of `by`."""

    examples: int
    error: Figure


class Evaluation(Described):
    task: str
    method: str
    views: bool
    name: str | None = None
    examples: int
    date: str | None = None
    # `identity_of` the model that was scored.
    checksum: str | None = None
    decisions: Audit = Audit()
    # The 95% interval of each of the decisions' shares, by name.
    intervals: dict[str, Annotated[list[float], Field(min_length=2, max_length=2)]] = Field(
        default_factory=dict
    )
    classes: list[ClassScores] | None = None
    confusion: list[list[int]] | None = None
    by: dict[str, Subgroup] | None = None
    model: Metrics
    source: Metrics | None = None
    partner: Metrics | None = None
    difference: Difference | None = None

    @property
    def subject(self) -> str:
        return self.name or title_of(self.method, self.views)

    @property
    def rows(self) -> list[Metrics]:
        own = self.model.model_copy(update={"name": self.subject, "views": self.views})
        others = {"source": None if self.subject == "source" else self.source, "partner alone": self.partner}
        return [*(each.model_copy(update={"name": name}) for name, each in others.items() if each), own]


class Ranking(Described):
    task: str = ""
    examples: int | None = None
    rows: list[Metrics]
    failed: dict[str, str] = Field(default_factory=dict)
    winner: str | None
    best_method: str | None = None
    difference: Difference | None = None
    verdict: str = ""

    @property
    def subject(self) -> str:
        return self.winner or "source"


Result = Evaluation | Ranking


def read_result(result: Mapping[str, Any] | Result) -> Result:
    try:
        return TypeAdapter(Result).validate_python(result)
    except ValidationError as error:
        raise UQError(
            f"This is not a result: {brief(error)}.", "Pass what uq.evaluate or uq.compare returns."
        ) from error


class Listed(Value):
    index: int
    input: str | None
    score: float | None


class Drift(Described):
    """`histograms` has the new inputs' shares in bins that hold equal shares of the validation data."""

    drifted: bool
    p_value: float
    unfamiliar_share: Figure
    estimated_accuracy: Figure
    sentence: str
    examples: int
    expected_unfamiliar_share: Figure
    validation_accuracy: Figure
    p_values: dict[str, float]
    histograms: dict[str, list[float]]
    most_unfamiliar: list[Listed]


class RankedInputs(list[Record]):
    """A list of dicts that remembers what they were ranked `by`, and among how many `examples`.

    A sample for an audit also has the size that is `needed`, and `advice` that says so in words.
    """

    def __init__(
        self,
        records: Any = (),
        by: str = "",
        examples: int = 0,
        about: Described | None = None,
        needed: int | None = None,
        advice: str = "",
    ) -> None:
        super().__init__(records)
        self.by, self.examples, self.about = by, examples, about or Described()
        self.needed, self.advice = needed, advice
