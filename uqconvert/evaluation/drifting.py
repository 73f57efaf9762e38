"""`drift`: whether new data still looks like the validation data."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from uqconvert.data.base import Data
from uqconvert.decisions.drift import DriftTest, bonferroni, without_single_scores
from uqconvert.decisions.policy import Policy
from uqconvert.decisions.scores import Scores
from uqconvert.errors import UQError
from uqconvert.evaluation.evaluating import name_of_data
from uqconvert.evaluation.independent import one_of_each_group, open_in_groups
from uqconvert.evaluation.records import Record, Shortlist, as_records
from uqconvert.evaluation.results import Drift, Listed
from uqconvert.metrics import mean
from uqconvert.model.deciding import Output
from uqconvert.model.loop import each_batch
from uqconvert.model.state import Calibration
from uqconvert.model.uncertain import UncertainModel, require_converted
from uqconvert.options import check_range

_LISTED = 12
_FEWEST_TO_TRUST = 50
_CLEAR = 0.01
_SIGNS = {
    "unfamiliar_share": "too many are unfamiliar",
    "ood_score": "they differ in how familiar they look",
    "confidence": "the model's confidence has changed",
    "classes": "the predicted classes come in other shares",
    "labels": "the predicted labels come in other shares",
    "values": "the predicted values have changed",
}


def drift(
    model: UncertainModel,
    data: Any,
    *,
    significance: float = 0.05,
    progress: bool = False,
    groups: Any = None,
) -> dict[str, Any]:
    """Test whether `data`, which needs no labels, is like the data that `model` was calibrated on.

    The result has `drifted`, which is whether `p_value` is under `significance`; `unfamiliar_share`, the share that the flag is raised
    for; `estimated_accuracy`, which has no guarantee; and a `sentence`. A figure that does not apply is None.
    `progress` shows a bar. `groups` is as for `calibrate`, and by default what that was given: one input of each is tested.

        if uq.drift(model, "today/")["drifted"]:
            print("Label some of today's inputs, and calibrate again.")
    """
    require_converted(model, "drift")
    check_range("significance", significance, above=0, below=1)
    calibration = calibration_for_drift(model)
    opened, policy = one_of_each_group(model, open_in_groups(model, data, groups), groups), calibration.policy
    test, strangest, flagged = DriftTest(without_single_scores(policy.reference)), Shortlist(_LISTED), 0
    for places, scores in unlabelled_scores(model, calibration, opened, "Testing for drift" * progress):
        test.add(scores)
        if scores.ood_score is not None and policy.ood_threshold is not None:
            rows = zip(
                places,
                scores.ood_score.tolist(),
                (scores.ood_score > policy.ood_threshold).tolist(),
                strict=True,
            )
            strangest.add(found := [place | {"score": score} for place, score, is_ood in rows if is_ood])
            flagged += len(found)
    return Drift(
        architecture=model.origin.architecture.describe(),
        data=name_of_data(data),
        **findings(test, flagged, policy, significance),
        histograms={name: test.histogram(name) for name in test.ordered},
        most_unfamiliar=[Listed(**each) for each in strangest.records()],
    ).to_json()


def calibration_for_drift(model: UncertainModel) -> Calibration:
    """The model's calibration. It raises if that has nothing to compare new inputs with."""
    if (calibration := model.calibration) is None or not calibration.policy.reference:
        raise UQError(
            "This model holds no summary of its validation data to compare with.",
            "Calibrate it with uq.calibrate, or `uqconvert calibrate FILE --val DIR`.",
        )
    if change := model.uncertified(model.request()):
        raise UQError(
            f"The model's scores cannot be compared with the stored ones. {change.cause}", change.remedy
        )
    return calibration


def findings(test: DriftTest, flagged: int, policy: Policy, significance: float) -> dict[str, Any]:
    """The verdict and its figures, with NaN for those that do not apply. `flagged` of the test's inputs are unfamiliar."""
    p_values, accuracy, reference = test.p_values(), test.estimated_accuracy(), test.reference
    drifted = (p_value := bonferroni(p_values.values())) < significance
    return {
        "drifted": drifted,
        "p_value": p_value,
        "unfamiliar_share": flagged / test.examples if "ood_score" in reference else math.nan,
        "estimated_accuracy": math.nan if accuracy is None else accuracy,
        "sentence": _sentence(test.examples, p_values, drifted),
        "examples": test.examples,
        "expected_unfamiliar_share": policy.guarantees.false_alarm or math.nan,
        "validation_accuracy": 1 - mean(reference["wrong"]) if "wrong" in reference else math.nan,
        "p_values": p_values,
    }


def scores_for_drift(output: Output, calibration: Calibration, ood_score: Tensor | None = None) -> Scores:
    """One batch's, on the CPU. An `ood_score` that is known already spares the detector."""
    task, output = calibration.task, replace(output, targets=None)
    prediction = output.predicted(task)
    prediction = prediction if ood_score is None else replace(prediction, ood_score=ood_score)
    return calibration.policy.scored(output.scores(task, prediction, task.confidences[:1])).kept()


def unlabelled_scores(
    model: UncertainModel, calibration: Calibration, data: Data, title: str
) -> Iterator[tuple[list[Record], Scores]]:
    """The `index` and `input` of each batch's examples, and the scores that the drift test reads."""

    def read(output: Output) -> tuple[list[Record], Scores]:
        places = as_records(
            {"index": list(output.positions), "input": list(map(data.name_of, output.positions))}
        )
        return places, scores_for_drift(output, calibration)

    return each_batch(model, data, read, sites=calibration.sites, title=title, shared=True)


def _sentence(examples: int, p_values: dict[str, float], drifted: bool) -> str:
    if not drifted:
        few = ", though so few can show only a large change" * (examples < _FEWEST_TO_TRUST)
        return f"These {examples:,} inputs look like the validation data{few}."
    sign = min(p_values, key=p_values.__getitem__)
    if sign == "ood_score" and p_values["unfamiliar_share"] < _CLEAR:
        # Both tests read one score, and this one says which way it moved.
        sign = "unfamiliar_share"
    return (
        f"These {examples:,} inputs do not look like the validation data "
        f"({_SIGNS[sign]}), so the model's guarantees do not cover them."
    )
