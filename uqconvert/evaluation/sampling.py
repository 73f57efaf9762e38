"""The random sample that a new calibration needs, and its size.

The size is the largest that any guarantee asks for: ten times the fewest examples for the sets and the OOD detector,
enough to certify `max_error` four times in five, and twice the fewest examples of a class that has a limit.
"""

import math

import scipy
import torch

from uqconvert.data.base import Data
from uqconvert.decisions.acceptance import answers_needed
from uqconvert.decisions.drift import DriftTest
from uqconvert.decisions.guarantees import Guarantees, rounded_up
from uqconvert.decisions.policy import Policy
from uqconvert.decisions.results import as_percent
from uqconvert.evaluation.drifting import unlabelled_scores
from uqconvert.evaluation.records import Shortlist
from uqconvert.evaluation.results import Described, RankedInputs
from uqconvert.metrics import mean
from uqconvert.model.groups import FOLDER
from uqconvert.model.uncertain import UncertainModel

# At the least size a conformal threshold is the most extreme score, so it would vary widely between samples.
_TIMES_THE_LEAST = 10
_POWER = 0.8


def audit_sample(
    model: UncertainModel, data: Data, top: int | None, about: Described, title: str
) -> RankedInputs:
    """It leaves out the model's answers, since a person who sees them tends to agree."""
    calibration = model.calibration_for(model.request())
    policy, lots = calibration.policy, torch.empty(0)
    asked = policy.guarantees if policy.decides else Guarantees()
    # The size is known only at the end, and is largest if every answer is wrong.
    test, drawn = DriftTest(policy.reference), Shortlist(top or _labels_needed(model, policy, asked, 1.0))
    for places, scores in unlabelled_scores(model, calibration, data, title):
        test.add(scores)
        positions = [place["index"] for place in places]
        if max(positions) >= len(lots):
            # A number for each position makes the sample the same in any batches, and a larger one extends a smaller.
            dice = torch.Generator().manual_seed(0)
            lots = torch.rand(max(positions) * 5 // 4 + 1, generator=dice, dtype=torch.float64)
        drawn.add(
            [place | {"score": lot} for place, lot in zip(places, lots[positions].tolist(), strict=True)]
        )
    accuracy, wrong = test.estimated_accuracy(), policy.reference.get("wrong")
    error = 1 - accuracy if accuracy is not None else None if wrong is None else mean(wrong)
    needed = _labels_needed(model, policy, asked, error)
    found = drawn.records()[: top or needed]
    purpose = "A new calibration"
    if asked.max_error is not None:
        purpose = f"Certifying {as_percent(asked.max_error)} errors again"
        purpose += "" if error is None else f", where an estimated {error:.0%} of all answers are wrong,"
    advice = f"{purpose} takes about {needed:,} labelled inputs, drawn at random."
    if len(found) < needed:
        more = "Gather more inputs" if test.examples < needed else "Leave out top (--top) to list enough"
        advice += f" Only {len(found):,} are listed. {more}."
    if calibration.groups == FOLDER:
        advice += " The calibration counts each folder once, so keep each input in its own, as in audit/defect/part17/."
    return RankedInputs(found, "audit", test.examples, about, needed, advice)


def _labels_needed(model: UncertainModel, policy: Policy, asked: Guarantees, error: float | None) -> int:
    needed = sample_size(asked, error, model.task.reader.classes)
    if not asked.limits_classes:
        return needed
    if asked.of_boxes:
        # Not every image has a box that counts, and some boxes are wrong.
        return max(needed, rounded_up(_TIMES_THE_LEAST * asked.examples_to_certify))
    # Only a class's own examples test its limit, and twice the fewest leave room for an error or two.
    labels = policy.reference["label"]
    rarest = min(int((labels == each).sum()) for each in (*asked.min_recall, *asked.min_precision))
    return max(needed, rounded_up(2 * asked.examples_to_certify * len(labels) / max(rarest, 1)))


def sample_size(asked: Guarantees, error: float | None, classes: int) -> int:
    """About how many labels keep these guarantees, if a share `error` of all answers is wrong. It is only advice."""
    times = max(_TIMES_THE_LEAST, 2 * classes * asked.per_class)
    size = float(asked.labels_for(times * asked.examples_needed))
    if (limit := asked.max_error) is not None:
        # Aim at a threshold whose answers err at half the limit, and size a one-sided test of that proportion.
        error = max(limit / 2 if error is None else error, limit / 4)
        rate, (sure, power) = min(error, limit / 2), scipy.special.ndtri([asked.assurance, _POWER])
        spread = sure * math.sqrt(limit * (1 - limit)) + power * math.sqrt(rate * (1 - rate))
        times_least = max((spread / (limit - rate)) ** 2 / answers_needed(limit, asked.assurance), 1)
        # A rule of thumb: the error rate of the surest answers grows with the cube of their share.
        size = max(size, asked.examples_to_certify * times_least / (rate / error) ** (1 / 3))
    return rounded_up(size)
