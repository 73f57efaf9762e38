"""Whether a `BoxRule` kept its guarantees on labelled images."""

from collections.abc import Sequence

from torch import Tensor

from uqconvert.decisions.audit import p_value_of_misses, verdict
from uqconvert.decisions.boxes.rule import BoxRule, BoxScores, Key
from uqconvert.decisions.boxes.shares import Counts, p_value
from uqconvert.decisions.guarantees import EVERY, Guarantees
from uqconvert.decisions.results import BoxAudit, BoxShare, Verdict
from uqconvert.metrics import mean

SIZES = ("small", "medium", "large")


def audit_boxes(
    rule: BoxRule, asked: Guarantees, boxes: BoxScores, eligible: Tensor, names: Sequence[str] | None
) -> BoxAudit:
    boxes, listed, accepted, found = outcomes = rule.outcomes(boxes, eligible)
    objects = boxes.objects.sum().double()

    def name_of(key: Key) -> str:
        return key if isinstance(key, str) else names[key] if names else str(key)

    def precision(key: Key) -> BoxShare:
        counts = _counts(*outcomes.wrong(key))
        return _share(counts, None if rule.accept[key] is None else _limit(counts, asked.min_precision[key]))

    def recall(key: Key) -> BoxShare:
        counts = _counts(*outcomes.missed(key))
        return _share(counts, None if rule.find.get(key) is None else _limit(counts, asked.min_recall[key]))

    coverage, by_size = None, {}
    if rule.margin is not None and asked.coverage is not None:
        outside, rate = found & (boxes.error > rule.margin), 1 - asked.coverage
        counts = _counts(*outcomes.outside(rule.margin))
        failed, total = (each[counts.total > 0] for each in counts)
        chance = p_value_of_misses(failed, total, rate, rule.images)
        coverage = _share(counts, verdict(counts.pooled.item(), rate, chance))
        by_size = {name: 1 - mean(outside[found & (boxes.size == size)]) for size, name in enumerate(SIZES)}
    return BoxAudit(
        listed_per_image=mean(listed.sum(1)),
        accepted_per_image=mean(accepted.sum(1)) if rule.accept else None,
        objects_accepted=((accepted & boxes.right).sum() / objects).item() if rule.accept else None,
        precision={name_of(key): precision(key) for key in rule.accept},
        recall={name_of(key): recall(key) for key in dict.fromkeys([EVERY, *rule.find])},
        coverage=coverage,
        coverage_by_size=by_size,
    )


def _counts(failed: Tensor, total: Tensor) -> Counts:
    return Counts(failed[:, None].double(), total[:, None].double())


def _share(counts: Counts, promise: Verdict | None) -> BoxShare:
    pooled, by_image = (1 - each.pooled.item() for each in (counts, counts.each_image_once()))
    return BoxShare(pooled=pooled, by_image=by_image, promise=promise)


def _limit(counts: Counts, share: float) -> Verdict:
    """On the worse of the two averages. Either may show that it was broken, so their p-values are doubled."""
    both = counts, counts.each_image_once()
    chance = min(p_value(Counts(total - failed, total), share).item() for failed, total in both)
    measured = max(each.pooled.item() for each in both)
    return verdict(measured, 1 - share, min(2 * chance, 1.0), on_average=False)
