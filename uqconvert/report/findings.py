"""The decisions' scores and a drift test in plain words, for the terminal and for the page alike."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from uqconvert.decisions.guarantees import EVERY
from uqconvert.decisions.results import (
    AcceptanceScores,
    Audit,
    BoxAudit,
    FlagScores,
    SetScores,
    Verdict,
    as_percent,
)
from uqconvert.evaluation.results import Drift, Evaluation, Result
from uqconvert.report.box_findings import box_promises, box_shares
from uqconvert.tasks import TASKS

Tone = Literal["good", "bad", "neutral"]
_TONES: dict[str, Tone] = {"held": "good", "unclear": "neutral", "broken": "bad"}
_OUTCOMES = {
    "held": "held",
    "unclear": "could not be confirmed on so few examples or groups",
    "broken": "was broken",
}
_MOST_CAUGHT, _FEW_CAUGHT = 0.8, 0.5
_ERRORS, _ERROR_RATE = "errors among the accepted", "the error rate"
# A promise that held says little if its interval allows this many times the failures.
_TIMES_THE_PROMISE = 3


class Finding(NamedTuple):
    figure: str
    title: str
    detail: str
    tone: Tone = "neutral"
    # The figure's name among a result's `intervals`, and that interval in words.
    share: str = ""
    interval: str = ""


class Headline(NamedTuple):
    text: str
    tone: Tone


def percent(share: float) -> str:
    return "-" if math.isnan(share) else f"{share:.1%}"


def _promised(promise: Verdict, claim: str) -> str:
    by_chance = promise.status == "held" and promise.measured > promise.at_most
    return f"The promise of {claim} {_OUTCOMES[promise.status]}{', within chance' * by_chance}."


def findings_of(result: Result) -> list[Finding]:
    if not isinstance(result, Evaluation):
        return []
    found = result.decisions
    findings = [
        *(_of_acceptance(found.acceptance, _unit_of(result)) if found.acceptance else ()),
        *(_of_boxes(found.boxes) if found.boxes else ()),
        *(_of_flag(found.flag) if found.flag else ()),
        *(_of_sets(found.sets) if found.sets else ()),
    ]
    return [
        each._replace(interval=" to ".join(map(percent, result.intervals.get(each.share, ()))))
        for each in findings
    ]


def _unit_of(result: Evaluation) -> str:
    return TASKS[result.task].error_unit if result.task in TASKS else "answers"


def _of_acceptance(scores: AcceptanceScores, unit: str) -> Iterator[Finding]:
    everyone = f"If all were answered, {percent(scores.error_all)} would be wrong."
    yield Finding(
        percent(scores.accepted),
        "answered automatically",
        everyone,
        "neutral" if scores.accepted else "bad",
        "accepted",
    )
    if scores.accepted and scores.promise is None:
        yield Finding(
            percent(scores.error_accepted),
            f"of those {unit} are wrong",
            "No promise was made of this.",
            share=_ERRORS,
        )
    elif scores.accepted and scores.promise is not None:
        promised = _promised(scores.promise, f"at most {as_percent(scores.promise.at_most)}")
        yield Finding(
            percent(scores.error_accepted),
            f"of those {unit} are wrong",
            promised,
            _TONES[scores.promise.status],
            _ERRORS,
        )
    for name, share, promise in _class_limits(scores):
        promised = _promised(promise, f"at least {as_percent(1 - promise.at_most)}")
        yield Finding(
            percent(1 - promise.measured), name.removeprefix("the "), promised, _TONES[promise.status], share
        )
    if scores.deferred:
        detail = f"The model would have been wrong on {percent(scores.error_deferred)} of these."
        yield Finding(percent(scores.deferred), "deferred to a person", detail, share="deferred")


def _of_boxes(found: BoxAudit) -> Iterator[Finding]:
    counts = f"An image has {found.listed_per_image:.1f} listed boxes"
    if found.objects_accepted is not None:
        detail = f"{counts}, of which {found.accepted_per_image:.1f} are accepted."
        tone: Tone = "neutral" if found.accepted_per_image else "bad"
        yield Finding(
            percent(found.objects_accepted),
            "of the objects have an accepted box",
            detail,
            tone,
            "objects accepted",
        )
    for name, title, each in box_shares(found):
        detail = f"As a mean over images it is {percent(each.by_image)}."
        if name == "coverage":
            sizes = (f"{size} {percent(share)}" for size, share in found.coverage_by_size.items())
            detail += f" By the object's size: {', '.join(sizes)}."
        if each.promise is None:
            yield Finding(percent(each.pooled), title, f"{detail} No promise was made of this.", share=name)
        else:
            promised = _promised(each.promise, as_percent(1 - each.promise.at_most))
            yield Finding(
                percent(each.pooled), title, f"{detail} {promised}", _TONES[each.promise.status], name
            )


def _class_limits(scores: AcceptanceScores | None) -> list[tuple[str, str, Verdict]]:
    """Those that some examples tested, in words and by the name of their share."""
    if scores is None:
        return []
    limits = [
        *(
            (f"the recall of {name}, with those deferred", f"recall of {name}", each)
            for name, each in scores.min_recall.items()
        ),
        *(
            (f"the precision of the accepted {name}", f"precision of {name}", each)
            for name, each in scores.min_precision.items()
        ),
    ]
    return [limit for limit in limits if not math.isnan(limit[2].measured)]


def _of_flag(scores: FlagScores) -> Iterator[Finding]:
    for name, each in scores.ood.items():
        accepted = (
            "" if each.accepted is None else f" Of all of them, {percent(each.accepted)} were answered."
        )
        tone: Tone = (
            "good" if each.caught >= _MOST_CAUGHT else "bad" if each.caught < _FEW_CAUGHT else "neutral"
        )
        detail = f"These {each.examples:,} inputs are unfamiliar, and should be flagged.{accepted}"
        yield Finding(percent(each.caught), f"of {name} caught", detail, tone, f"caught of {name}")
    promised = _promised(scores.promise, f"about {as_percent(scores.promise.at_most)}")
    detail = f"These are test inputs that were flagged as unfamiliar. {promised}"
    yield Finding(
        percent(scores.false_alarms), "false alarms", detail, _TONES[scores.promise.status], "false alarms"
    )
    if scores.ood_map is not None:
        detail = "It ranks an anomalous pixel above an ordinary one this often. Guessing gives 50%."
        yield Finding(percent(scores.ood_map.auroc), "AUROC of the map of scores", detail)


def _of_sets(scores: SetScores) -> Iterator[Finding]:
    promise, kind = scores.promise, "sets" if scores.classes else "intervals"
    size = (
        f"A set has {scores.mean_size:.2f} classes"
        if scores.classes
        else f"An interval is {scores.mean_size:.4g} wide"
    )
    detail = f"{size} on average. {_promised(promise, as_percent(1 - promise.at_most))}"
    yield Finding(
        percent(1 - promise.measured), f"coverage of the {kind}", detail, _TONES[promise.status], "coverage"
    )
    if (worst := scores.worst_class) is None:
        return
    if scores.class_promise is not None:
        detail = _promised(scores.class_promise, f"{as_percent(1 - promise.at_most)} in each class")
        tone = _TONES[scores.class_promise.status]
    else:
        detail = "No promise was made for single classes." + " Calibrate with --per-class." * worst.far_short
        tone = "bad" if worst.far_short else "neutral"
    yield Finding(percent(worst.coverage), f"coverage of the worst class, {worst.name}", detail, tone)


def _promises(found: Audit) -> dict[str, Verdict]:
    named = {
        _ERROR_RATE: found.acceptance.promise if found.acceptance and found.acceptance.accepted else None,
        **{name: promise for name, _, promise in _class_limits(found.acceptance)},
        **box_promises(found.boxes),
        "false alarms": found.flag.promise if found.flag else None,
        "coverage": found.sets.promise if found.sets else None,
        "coverage of each class": found.sets.class_promise if found.sets else None,
    }
    return {name: promise for name, promise in named.items() if promise is not None}


def broken_promises(found: Audit) -> list[str]:
    return [name for name, promise in _promises(found).items() if promise.status == "broken"]


def _barely_tested(result: Evaluation) -> Iterator[str]:
    limits = _class_limits(result.decisions.acceptance)
    shares = {_ERROR_RATE: _ERRORS} | {name: share for name, share, _ in limits}
    for name, promise in _promises(result.decisions).items():
        if ends := result.intervals.get(share := shares.get(name, name)):
            worst = ends[1] if share in (_ERRORS, "false alarms") else 1 - ends[0]
            if worst > _TIMES_THE_PROMISE * promise.at_most:
                yield name


def _untested(found: Audit) -> list[str]:
    """The classes whose recall is promised, and of which the data has no example."""
    recalls = {
        **(found.acceptance.min_recall if found.acceptance else {}),
        **{name: each.promise for name, each in (found.boxes.recall if found.boxes else {}).items()},
    }
    return [
        "any object" if name == EVERY else name
        for name, promise in recalls.items()
        if promise is not None and math.isnan(promise.measured)
    ]


def headline_of(result: Result) -> Headline | None:
    """None for a model that makes no decisions."""
    if not isinstance(result, Evaluation) or result.decisions == Audit():
        return None
    scores, promises, opening = result.decisions.acceptance, _promises(result.decisions), ""
    boxes = result.decisions.boxes
    if idle := scores is not None and not scores.accepted:
        opening = "The model answers none of these inputs by itself. "
    elif idle := boxes is not None and boxes.accepted_per_image == 0:
        opening = "The model accepts no box in these images. "
    elif scores is not None:
        opening = (
            f"The model answers {percent(scores.accepted)} of these inputs by itself, "
            f"and {percent(scores.error_accepted)} of those {_unit_of(result)} are wrong. "
        )
    broken, unclear = (
        " and on ".join(name for name, promise in promises.items() if promise.status == status)
        for status in ("broken", "unclear")
    )
    if broken:
        advice = "It is probably unlike the validation data. Calibrate on labelled data like it before relying on the model."
        return Headline(f"{opening}The promise on {broken} was broken on this data. {advice}", "bad")
    doubts = []
    if unclear:
        doubts.append(f"There are too few examples to confirm the promise on {unclear}.")
    elif barely := " and on ".join(_barely_tested(result)):
        doubts.append(
            f"No promise was broken, but so few examples or groups say little about the promise on {barely}."
        )
    if absent := " or ".join(_untested(result.decisions)):
        doubts.append(f"The data has no example of {absent}, so that promise of recall was not tested.")
    if doubts:
        return Headline(opening + " ".join(doubts), "bad" if idle else "neutral")
    return Headline(
        f"{opening}{'Every promise held on this data.' * bool(promises)}", "bad" if idle else "good"
    )


def findings_of_drift(result: Drift) -> list[Finding]:
    chance = "Data like the validation data looks this different at most this often."
    findings = [
        Finding(f"{max(result.p_value, 1e-12):.2g}", "p-value", chance, "bad" if result.drifted else "good")
    ]
    if not math.isnan(result.unfamiliar_share):
        detail = f"About {as_percent(result.expected_unfamiliar_share)} are flagged when nothing has changed."
        raised = result.drifted and result.p_values["unfamiliar_share"] < 0.01
        findings.append(
            Finding(
                percent(result.unfamiliar_share),
                "flagged as unfamiliar",
                detail,
                "bad" if raised else "neutral",
            )
        )
    if not math.isnan(result.estimated_accuracy):
        detail = (
            "This is an estimate from the model's confidence, with no guarantee. "
            f"On the validation data, accuracy was {percent(result.validation_accuracy)}."
        )
        findings.append(Finding(percent(result.estimated_accuracy), "estimated accuracy", detail))
    return findings
