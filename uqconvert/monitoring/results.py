"""What `drift` and `rank` find."""

from typing import Any

from uqconvert.evaluation.results import Described, Figure, Value
from uqconvert.monitoring.records import Record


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
    """A list of dicts that remembers what they were ranked `by`, and among how many `examples`."""

    def __init__(
        self, records: Any = (), by: str = "", examples: int = 0, about: Described | None = None
    ) -> None:
        super().__init__(records)
        self.by, self.examples, self.about = by, examples, about or Described()
