"""What `evaluate` and `compare` find, as typed values. They become JSON where they leave the package."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Generic, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from uqconvert.errors import UQError, brief
from uqconvert.inference.predictor import title_of

# JSON has no NaN. A figure that is not defined, such as the mean over no errors, is None there.
Figure = Annotated[float, BeforeValidator(lambda value: math.nan if value is None else value)]
T = TypeVar("T")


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


class Gap(Value):
    difference: Figure
    low: Figure
    high: Figure


class Difference(Named[Gap]):
    __pydantic_extra__: dict[str, Gap]
    ood: dict[str, dict[str, Gap]]


class Evaluation(Value):
    task: str
    method: str
    views: bool
    examples: int
    model: Scores
    source: Scores | None = None
    difference: Difference | None = None

    @property
    def subject(self) -> str:
        return title_of(self.method, self.views)

    @property
    def rows(self) -> list[Scores]:
        source = [] if self.source is None else [self.source.model_copy(update={"name": "source"})]
        return [*source, self.model.model_copy(update={"name": self.subject, "views": self.views})]


class Ranking(Value):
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
