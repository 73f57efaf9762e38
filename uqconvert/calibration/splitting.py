"""Choose the validation examples that count, and divide them into the tuning split and the calibration split."""

import math
from collections.abc import Mapping
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from uqconvert.data.base import Data
from uqconvert.decisions.guarantees import Guarantees, Unkept
from uqconvert.decisions.scores import Scores
from uqconvert.decisions.seen import SeenExamples
from uqconvert.engine.sampler import Sampler
from uqconvert.errors import UQError
from uqconvert.messages import note, warn
from uqconvert.model.deciding import Output
from uqconvert.model.groups import FOLDER, ROWS, groups_of
from uqconvert.model.loop import each_batch
from uqconvert.model.overlap import without_seen
from uqconvert.model.predictor import Predictor

# From this share of copies on, counting each input once may change what the data is like.
_MANY_COPIES = 0.1
# Under this share, the copies are not worth another pass.
_FEW_COPIES = 0.002
# The significance at which the rows, with their copies, overrule a rule.
_ROW_BY_ROW = 0.2
_BATCH_SIZE = 64
_IF_INDEPENDENT = f'If equal inputs are separate cases, as in a table of categories, pass groups="{ROWS}" (--groups {ROWS}).'


def independent_examples(
    data: Data, groups: Any, seen: Mapping[str, SeenExamples], guarantees: Guarantees
) -> Data:
    """One random example of each group, which puts a group on one side of every split, and none that was `seen`."""
    if not guarantees.examples_needed or (found := groups_of(data, groups)) is None:
        return without_seen(data, seen)
    count, rows = len(found.names), len(found.ids)
    kind = "distinct inputs" if groups is None else "groups"
    cause = f"The {rows} validation examples are {count} {kind}, and each of those counts once."
    remedy = _IF_INDEPENDENT if groups is None else "Check that groups names what belongs together."
    if isinstance(groups, str) and groups == FOLDER:
        remedy = (
            "Each folder is one group, so give each part its own, as in val/defect/part17/. "
            f"If no two examples belong together, pass --groups {ROWS}."
        )
    needed = [guarantees.fewest_to_split, guarantees.examples_to_certify]
    if any(count < each <= rows for each in needed):
        raise Unkept(f"{cause} That is too few.", f"Give at least {max(needed)} {kind}. {remedy}")
    if groups is None and count <= (1 - _MANY_COPIES) * rows:
        warn(f"{cause} The guarantees then weigh a common input like a rare one. {remedy}")
    else:
        note(cause)
    try:
        return without_seen(data.only_at(found.one_of_each()), seen)
    except UQError as error:
        raise UQError(error.cause, f"{error.remedy} {remedy}") from error


def has_equal_inputs_with_other_labels(data: Data) -> bool:
    """For data whose inputs are rows of numbers."""
    if not data.labelled:
        return False
    x, y = (torch.cat(each).cpu().double() for each in zip(*data.batches(_BATCH_SIZE), strict=True))
    both = torch.cat([x.reshape(len(x), -1), y.reshape(len(x), -1).nan_to_num()], 1)
    return len(both.unique(dim=0)) > len(x.unique(dim=0))


def require_kept_row_by_row(model: Predictor[Sampler], data: Data) -> None:
    """Copies may be an accident of the data, or show that an input is common. The rule must hold on either reading."""
    if (copies := groups_of(data, None)) is None or len(copies.names) > (1 - _FEW_COPIES) * len(copies.ids):
        return
    calibration = model.calibration
    assert calibration is not None
    task, policy = calibration.task, calibration.policy

    def read(output: Output) -> Scores:
        scores = output.scores(task, output.predicted(task), policy.confidences, policy.guarantees.tolerance)
        return policy.scored(scores).kept()

    found = policy.audit(Scores.joined(each_batch(model, data, read, sites=calibration.sites)))
    for each in found.limits():
        if each.measured > each.at_most and each.p_value < _ROW_BY_ROW:
            raise Unkept(
                f"The rule keeps its limit of {each.at_most:.1%} if copies of an input count once, "
                f"but row by row it has {each.measured:.1%}.",
                f"If the copies are an accident, remove them. {_IF_INDEPENDENT}",
            )


def with_every_target(data: Data) -> Data:
    """The rows without gaps, since a target that was not measured may be wrong. A map's gaps are part of its task."""
    complete, rows = list[int](), 0
    for positions, (_, y) in data.numbered(_BATCH_SIZE):
        if positions and (not isinstance(y, Tensor) or y.ndim != 2):
            return data
        if positions and y is not None:
            complete += compress(positions, (~y.isnan().any(1)).tolist())
            rows += len(positions)
    if len(complete) == rows:
        return data
    if not complete:
        raise UQError(
            "max_error judges all the targets of a row, and every row has a gap.",
            "Give complete rows, or leave it out.",
        )
    note(
        f"{rows - len(complete)} validation examples lack a target, so they cannot certify an error rate and were left out."
    )
    return data.only_at(sorted(complete))


def split(data: Data, guarantees: Guarantees) -> tuple[Data, Data | None]:
    """The tuning split, and the calibration split if there is to be one."""
    if not guarantees.examples_needed:
        return data, None
    needed = guarantees.fewest_to_split
    if data.size is None or data.size >= needed:
        return data.hold_out(guarantees.calibration_share(data.size or math.inf), seed=0)
    cause = f"{data.size} validation examples are too few for any guarantee."
    if guarantees.accepts:
        raise Unkept(cause, f"Give at least {max(needed, guarantees.examples_to_certify)} labelled examples.")
    outcome = "No prediction sets or out-of-distribution flag were fitted."
    guarantees.fall_short("any", outcome, cause, f"Give at least {needed} labelled examples.")
    return data, None
