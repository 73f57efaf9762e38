"""Confidence intervals for the shares that an audit reports."""

from collections.abc import Iterator, Mapping, Sequence

import scipy
import torch
from torch import Tensor

from uqconvert.decisions.boxes.rule import BoxRule, BoxSplit, Key
from uqconvert.decisions.guarantees import EVERY
from uqconvert.decisions.policy import Policy
from uqconvert.decisions.scores import Decision, Scores

LEVEL = 0.95
# A share's name and, for each row, how many of how many count towards it.
_Share = tuple[str, Tensor, Tensor]


def share_interval(part: Tensor, total: Tensor, group: Tensor | None = None) -> tuple[float, float] | None:
    """The interval of part.sum() / total.sum(), for [rows] of which those in one `group` are not independent.

    For independent outcomes it is Clopper and Pearson's.
    """
    part, total = part.double().cpu(), total.double().cpu()
    if group is not None:
        part, total = (group.cpu().unique(return_inverse=True)[1].bincount(each) for each in (part, total))
    if not total.sum() > 0:
        return None
    return 1 - _upper_end(total - part, total), _upper_end(part, total)


def _upper_end(part: Tensor, total: Tensor) -> float:
    """Gaffke's bound: add a group that counts wholly, as an unseen one might, and weigh the groups at random.

    The added group is as large as a random row's. The weighted share is taken as the beta with its mean and variance.
    """
    added = (total.square().sum() / total.sum())[None]
    part, total = (torch.cat([each, added]) / (total.sum() + added) for each in (part, total))
    share = part.sum().item()
    if share > 1 - 1e-12:
        return 1.0
    variance = ((part - share * total).square().sum() / (1 + total.square().sum())).item()
    trials = share * (1 - share) / variance - 1
    return float(scipy.special.betaincinv(share * trials, (1 - share) * trials, (1 + LEVEL) / 2))


def intervals_of(
    policy: Policy,
    scores: Scores,
    unfamiliar: Mapping[str, Scores],
    names: Sequence[str] | None,
    is_familiar: Tensor | None,
) -> dict[str, list[float]]:
    """The ends of each share that `policy.audit` gives for the same arguments, by name, where any row tests it."""
    decision = policy.decide(scores)
    shares = list(_of_answers(policy, scores, decision, names))
    if decision.is_ood is not None:
        familiar = (
            torch.ones_like(decision.is_ood) if is_familiar is None else is_familiar.to(decision.is_ood)
        )
        shares.append(("false alarms", decision.is_ood & familiar, familiar))
    if policy.sets is not None and scores.sets:
        promised = scores.sets["promised"] * (counted := scores.sets["true"] > 0)
        shares.append(("coverage", promised - scores.sets["charged"].where(counted, 0), promised))
    if policy.boxes is not None and scores.boxes:
        shares += _of_boxes(policy.boxes, policy.box_split(scores), names)
    found = {name: share_interval(part, total, scores.group) for name, part, total in shares}
    for name, each in unfamiliar.items():
        if (caught := policy.decide(each).is_ood) is not None:
            found[f"caught of {name}"] = share_interval(caught, torch.ones_like(caught))
    return {name: list(ends) for name, ends in found.items() if ends is not None}


def _of_class(key: Key, names: Sequence[str] | None) -> str:
    return "" if isinstance(key, str) else f" of {names[key] if names else key}"


def _of_answers(
    policy: Policy, scores: Scores, decision: Decision, names: Sequence[str] | None
) -> Iterator[_Share]:
    if (accepted := decision.accepted) is None or scores.loss is None:
        return
    errors = scores.loss.where(accepted, 0).double()
    yield "accepted", accepted, torch.ones_like(accepted)
    yield "deferred", ~accepted, torch.ones_like(accepted)
    yield "errors among the accepted", errors, accepted
    for label in policy.guarantees.min_recall:
        own = scores.labels == label
        yield f"recall{_of_class(label, names)}", (1 - errors) * own, own
    for label in policy.guarantees.min_precision:
        own = accepted & (scores.predicted == label)
        yield f"precision{_of_class(label, names)}", (1 - errors) * own, own


def _of_boxes(rule: BoxRule, split: BoxSplit, names: Sequence[str] | None) -> Iterator[_Share]:
    boxes, _, accepted, _ = outcomes = rule.outcomes(*split)
    if rule.accept:
        yield "objects accepted", (accepted & boxes.right).sum(1), boxes.objects.sum(1)
    failures = {f"precision{_of_class(key, names)}": outcomes.wrong(key) for key in rule.accept}
    failures |= {f"recall{_of_class(key, names)}": outcomes.missed(key) for key in (EVERY, *rule.find)}
    if rule.margin is not None:
        failures["coverage"] = outcomes.outside(rule.margin)
    for name, (failed, total) in failures.items():
        yield name, total - failed, total
