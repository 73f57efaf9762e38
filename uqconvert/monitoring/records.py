"""A prediction as plain values, with a record for each input."""

import math
from collections.abc import Sequence
from typing import Any

from uqconvert.model import UncertainModel
from uqconvert.tasks.prediction import Prediction, present

Record = dict[str, Any]


def records_of(
    model: UncertainModel, prediction: Prediction, batch: Any = None, examples: Sequence[Any] = (None,)
) -> list[Record]:
    """The decision comes first, then the answer and its uncertainty. Entities need the `examples` in `batch`."""
    first, last = (
        {name: values.tolist() for name, values in present(prediction, *names).items()}
        for names in (("accepted", "is_ood"), ("ood_score", "draws"))
    )
    scorer, names = model.task.scorer, model.class_names
    columns = (
        first | scorer.found_in(prediction, names, batch, examples) | scorer.columns(prediction, names) | last
    )
    return as_records(columns)


def as_records(columns: dict[str, list[Any]]) -> list[Record]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def for_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: for_json(each) for key, each in value.items()}
    return [for_json(each) for each in value] if isinstance(value, list) else value
