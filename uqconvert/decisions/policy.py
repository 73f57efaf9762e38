"""`Policy`: thresholds that are fitted on scores, decide on scores, and save as data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import torch
from pydantic import BaseModel, Field, NonNegativeInt
from torch import Tensor

from uqconvert.decisions.acceptance import FAMILIARITY, AcceptRule
from uqconvert.decisions.audit import SetAudit, audit_acceptance, audit_detector, with_evidence
from uqconvert.decisions.boxes.audit import audit_boxes
from uqconvert.decisions.boxes.rule import BoxRule, BoxScores, BoxSplit, fit_box_rule
from uqconvert.decisions.certifying import Split, fit_accept_rule
from uqconvert.decisions.conformal import SetThresholds, above_ties, conformal_threshold, fit_sets
from uqconvert.decisions.detectors.registry import FittedDetector, holds_examples_unasked
from uqconvert.decisions.drift import Reference, reference_from, without_single_scores
from uqconvert.decisions.guarantees import Guarantees, Part
from uqconvert.decisions.results import Audit, Trade, as_percent
from uqconvert.decisions.scores import Decision, Scores
from uqconvert.errors import UQError
from uqconvert.messages import warn

_NONE = Guarantees(coverage=None, false_alarm=None)


@dataclass(frozen=True)
class Policy:
    """`reference` sums up the calibration split, for the drift test. The default policy decides nothing."""

    guarantees: Guarantees = _NONE
    detector: FittedDetector | None = None
    ood_threshold: float | None = None
    sets: SetThresholds | None = None
    acceptance: AcceptRule | None = None
    reference: Reference = field(default_factory=dict, compare=False)
    trade: tuple[Trade, ...] = ()
    boxes: BoxRule | None = None

    @classmethod
    def fit(
        cls,
        tuning: Scores,
        calibration: Scores,
        guarantees: Guarantees,
        detector: FittedDetector | None = None,
        class_names: Sequence[Any] = (),
    ) -> Self:
        """Set every threshold on `calibration`, which must have tuned nothing, and not have fitted the `detector`.

        `tuning` only chooses the confidence and the order of the tests. The default detector is the uncertainty itself.
        """
        losses = (each.loss for each in (tuning, calibration) if each.loss is not None)
        if not all(((loss >= 0) & (loss <= 1)).all() for loss in losses):
            raise UQError(
                "A loss lies outside the range from 0 to 1.", "Scale or clip it in the task's loss."
            )
        detector = None if guarantees.false_alarm is None else detector or FittedDetector("entropy")
        policy = cls(guarantees, detector)
        calibration = policy.scored(calibration).independent()
        policy = replace(
            policy, sets=fit_sets(calibration, guarantees, class_names), reference=reference_from(calibration)
        )
        if detector is not None:
            policy = replace(policy, ood_threshold=policy._ood_threshold(calibration))
        if calibration.boxes:
            first = policy.box_split(tuning.independent()) if guarantees.accepts else None
            second = policy.box_split(calibration, set_the_flag=True)
            return replace(policy, boxes=fit_box_rule(first, second, guarantees, class_names))
        if not guarantees.accepts:
            return policy
        splits = policy._split(tuning.independent()), policy._split(calibration, set_the_flag=True)
        rule, trade = fit_accept_rule(*splits, guarantees, class_names)
        return replace(policy, acceptance=rule, trade=trade)

    @property
    def decides(self) -> bool:
        return any(each is not None for each in (self.detector, self.sets, self.acceptance, self.boxes))

    @property
    def confidences(self) -> tuple[str, ...]:
        """The names of those that `decide` needs."""
        return (
            ()
            if self.acceptance is None or self.acceptance.confidence == FAMILIARITY
            else (self.acceptance.confidence,)
        )

    def scored(self, scores: Scores) -> Scores:
        """`scores` with their `ood_score`, which is infinite for an unusable input, and with `ambiguous`."""
        needs_sets = self.guarantees.accepts and (
            self.acceptance is None or self.acceptance.needs_single_class
        )
        if needs_sets and self.sets is not None and (log_probs := scores.log_probs) is not None:
            in_set = -log_probs <= log_probs.new_tensor(self.sets.by_class or (self.sets.threshold,))
            others = torch.arange(log_probs.shape[1], device=log_probs.device) != log_probs.argmax(
                1, keepdim=True
            )
            scores = replace(scores, ambiguous=(in_set & others).any(1))
        if self.detector is None or scores.ood_score is not None:
            return scores
        found = self.detector.score(scores)
        return replace(
            scores, ood_score=found if scores.usable is None else found.where(scores.usable, math.inf)
        )

    def decide(self, scores: Scores) -> Decision:
        scores = self.scored(scores)
        is_ood = accepted = None
        if scores.ood_score is not None and self.ood_threshold is not None:
            is_ood = scores.ood_score > self.ood_threshold
        if self.acceptance is not None:
            accepted = self.acceptance.passes(
                confidences_of(scores)[self.acceptance.confidence], scores.predicted
            )
            if scores.ambiguous is not None:
                accepted = accepted & ~scores.ambiguous
            if (allowed := scores.usable if is_ood is None else ~is_ood) is not None:
                accepted = accepted & allowed
        return Decision(scores.ood_score, is_ood, accepted)

    def audit(
        self,
        scores: Scores,
        unfamiliar: Mapping[str, Scores] | None = None,
        class_names: Sequence[str] | None = None,
        is_familiar: Tensor | None = None,
    ) -> Audit:
        """Whether each guarantee held on labelled `scores`, and what the decisions make of `unfamiliar` sets.

        Only the rows that `is_familiar` marks, by default all, can raise a false alarm. The figures are of all rows,
        and a group is one piece of evidence in the verdicts.
        """
        scores = self.scored(scores)
        familiar = scores if is_familiar is None else scores.rows(is_familiar.nonzero()[:, 0])
        found = self._audit(scores, familiar, unfamiliar or {}, class_names)
        if scores.group is None:
            return found
        return with_evidence(
            found, self._audit(scores.independent(), familiar.independent(), {}, class_names)
        )

    def _audit(
        self,
        scores: Scores,
        familiar: Scores,
        unfamiliar: Mapping[str, Scores],
        class_names: Sequence[str] | None,
    ) -> Audit:
        asked, found = self.guarantees, Audit(acceptance=None, flag=None, sets=None)
        decision, examples = self.decide(scores), len(self.reference.get("confidence", ()))
        if self.acceptance is not None:
            confidence = confidences_of(scores)[self.acceptance.confidence]
            acceptance = audit_acceptance(asked, decision, confidence, scores, class_names)
            found = found.with_(acceptance=acceptance.with_(trade=list(self.trade)))
        if self.detector is not None and self.ood_threshold is not None:
            others = {name: self.decide(each) for name, each in unfamiliar.items()}
            alarms = self.decide(familiar).is_ood
            found = found.with_(
                flag=audit_detector(asked, self.detector.name, alarms, examples, decision, others)
            )
        if self.sets is not None and scores.sets:
            found = found.with_(sets=SetAudit(asked, self.sets, self.reference, scores).result(class_names))
        if self.boxes is not None and scores.boxes:
            found = found.with_(boxes=audit_boxes(self.boxes, asked, *self.box_split(scores), class_names))
        return found

    def _ood_threshold(self, calibration: Scores) -> float:
        scores, false_alarm = calibration.ood_score, self.guarantees.false_alarm
        assert scores is not None and false_alarm is not None and self.detector is not None
        threshold = conformal_threshold(scores, 1 - false_alarm)
        if threshold is None or not math.isfinite(threshold):
            raise UQError(
                "Too few of the validation examples can be read and scored to set the threshold for unfamiliar inputs.",
                "Give more, or pass false_alarm=None.",
            )
        if (scores == threshold).all():
            warn(
                f"The detector '{self.detector.name}' gives every validation example the same score, "
                "so its flag may never be raised." + " Use detector='auto'." * (self.detector.name != "auto")
            )
        return float(above_ties(threshold, scores))

    def _split(self, scores: Scores, set_the_flag: bool = False) -> Split:
        scores = self.scored(scores)
        eligible = torch.ones(len(scores), dtype=torch.bool)
        if scores.ood_score is not None and self.ood_threshold is not None:
            eligible = scores.ood_score <= self.ood_threshold
            if set_the_flag:
                # Given the threshold, the other examples under it are a fair sample of all under it. Its own is not.
                eligible[scores.ood_score.where(eligible, -math.inf).argmax()] = False
        if scores.ambiguous is not None:
            eligible &= ~scores.ambiguous
        return Split(scores, confidences_of(scores), eligible)

    def box_split(self, scores: Scores, set_the_flag: bool = False) -> BoxSplit:
        """The boxes, and the images whose boxes may be accepted. `set_the_flag` says that these scores set its threshold."""
        eligible = self._split(scores, set_the_flag).eligible
        return BoxSplit(
            BoxScores(**scores.boxes), eligible if scores.usable is None else eligible & scores.usable
        )

    def working_parts(self) -> frozenset[Part]:
        """The decisions that it does make, which its replacement must make too."""
        by_class = (self.sets and self.sets.by_class) or ()
        boxes = self.boxes or BoxRule()
        works: dict[Part, bool] = {
            "any": self.decides,
            "sets": self.sets is not None or boxes.margin is not None,
            "each class": self.guarantees.per_class and len(set(by_class)) == len(by_class) > 0,
            "acceptance": (self.acceptance is not None and self.acceptance.threshold is not None)
            or any(each is not None for each in boxes.accept.values()),
            "recall": any(each is not None for each in boxes.find.values()),
        }
        return frozenset(part for part in works if works[part])

    def describe(self, names: Sequence[str] | None = None, unit: str = "answers") -> list[str]:
        """Its guarantees, in a sentence each. `names` are the classes', and errors are counted in `unit`."""
        asked = self.guarantees
        lines = [] if self.boxes is None else self.boxes.describe(asked, names)
        if self.acceptance is not None and self.acceptance.threshold is None:
            what = "the limits" if asked.limits_classes else f"{as_percent(asked.max_error)} errors"
            lines.append(f"No answer is accepted, since {what} could not be certified.")
        elif self.acceptance is not None:
            claims = [
                f"At least {as_percent(share)} of {text.format(names[label] if names else label)}"
                for limits, text in (
                    (asked.min_recall, "the class {} is accepted as that or deferred"),
                    (asked.min_precision, "the answers accepted as {} are right"),
                )
                for label, share in limits.items()
            ]
            if asked.max_error is not None:
                claims.insert(0, f"At most {as_percent(asked.max_error)} of the accepted {unit} are wrong")
            lines += [f"{claim}, with {as_percent(asked.assurance)} assurance." for claim in claims]
        if self.detector is not None:
            share, name = as_percent(asked.false_alarm), self.detector.name
            lines.append(
                f"About {share} of familiar inputs are flagged as unfamiliar, by the detector '{name}'."
            )
        if self.sets is not None:
            share, where = as_percent(asked.set_level), " in each class" * asked.per_class
            lines.append(f"On average, the sets hold at least {share} of the true answers{where}.")
            if asked.per_class and (pooled := self.sets.pooled(names)):
                lines.append(f"Some classes share a threshold, and are covered only as a group: {pooled}.")
        return lines

    @property
    def holds_examples_unasked(self) -> bool:
        return self.detector is not None and holds_examples_unasked(self.detector.name, self.detector.state)

    def warn_if_it_holds_examples(self) -> None:
        """For a policy from a file of format 2, which is about to be written again. Only a new fit can mend it."""
        if self.holds_examples_unasked:
            warn(
                "An earlier release fitted this model's detector, and it may give single examples back. "
                "Calibrate the model again before you share it."
            )

    def to_json(self) -> dict[str, Any]:
        """The policy as JSON, apart from its `tensors`. Saved files and the metadata of exports hold these keys."""
        asked, rule = self.guarantees, self.acceptance
        thresholds = {name: getattr(asked, name) for name in ("false_alarm", "per_class", "max_missed")}
        thresholds |= dict(zip(("set_bound", "class_bounds"), self.sets or (None, None), strict=True))
        limits = {name: getattr(asked, name) for name in ("max_error", "assurance", "tolerance")}
        limits |= {name: dict(getattr(asked, name)) for name in ("min_recall", "min_precision")}
        return {
            "thresholds": {"coverage": asked.set_level, **thresholds},
            "flag": self.detector and {"detector": self.detector.name, "bound": self.ood_threshold},
            "acceptance": rule
            and limits | rule._asdict() | {"trade": [each.to_json() for each in self.trade]},
            **({} if self.boxes is None else {"boxes": self._boxes_json(self.boxes)}),
        }

    def _boxes_json(self, rule: BoxRule) -> dict[str, Any]:
        asked = self.guarantees
        limits = {"min_recall": asked.min_recall, "min_precision": asked.min_precision}
        by_key = {
            name: dict(each) for name, each in (limits | {"accept": rule.accept, "find": rule.find}).items()
        }
        fitted = {"margin": rule.margin, "images": rule.images, "unlabelled": list(rule.unlabelled)}
        return by_key | {"assurance": asked.assurance} | fitted

    def tensors(self) -> dict[str, Tensor]:
        states = {"flag": self.detector.state, "pixels": self.detector.pixel_state} if self.detector else {}
        groups = {**states, "reference": self.reference and without_single_scores(self.reference)}
        return {f"{group}.{name}": tensor for group, each in groups.items() for name, tensor in each.items()}

    @classmethod
    def from_json(cls, raw: Any, tensors: Mapping[str, Tensor]) -> Self:
        """The inverse of `to_json` and `tensors`. `raw` is not trusted."""
        read = _PolicyJson.model_validate(raw)
        sets, flag, rule = read.thresholds, read.flag, read.acceptance
        asked = sets.model_dump(exclude={"set_bound", "class_bounds"})
        if (boxes := read.boxes) is not None:
            asked |= boxes.model_dump(include={"min_recall", "min_precision", "assurance"}) | {
                "of_boxes": True
            }
        return cls(
            Guarantees(**asked, **rule.model_dump(exclude={*AcceptRule._fields, "trade"}) if rule else {}),
            None
            if flag is None
            else FittedDetector(flag.detector, under("flag.", tensors), under("pixels.", tensors)),
            None if flag is None else flag.bound,
            None if sets.set_bound is None else SetThresholds(sets.set_bound, sets.class_bounds),
            None if rule is None else AcceptRule(*(getattr(rule, name) for name in AcceptRule._fields)),
            under("reference.", tensors),
            () if rule is None else rule.trade,
            None if boxes is None else BoxRule(**boxes.model_dump(include=set(vars(BoxRule())))),
        )


def confidences_of(scores: Scores) -> Mapping[str, Tensor]:
    return {**scores.confidence, **({} if scores.ood_score is None else {FAMILIARITY: -scores.ood_score})}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


class _ThresholdsJson(BaseModel):
    coverage: float | None = None
    false_alarm: float | None = None
    per_class: bool = False
    max_missed: float | None = None
    set_bound: float | None = None
    class_bounds: tuple[float, ...] | None = None


class _FlagJson(BaseModel):
    detector: str
    bound: float | None


class _AcceptanceJson(BaseModel):
    max_error: float | None
    assurance: float
    tolerance: float | tuple[float, ...] | None
    min_recall: dict[NonNegativeInt, float] = {}
    min_precision: dict[NonNegativeInt, float] = {}
    confidence: str
    threshold: float | None
    by_class: tuple[float, ...] | None = None
    # The rules of formats 1 and 2 were certified without it.
    needs_single_class: bool = False
    trade: tuple[Trade, ...] = ()


_BoxKey = NonNegativeInt | Literal["*"]


class _BoxesJson(BaseModel):
    min_recall: dict[_BoxKey, float]
    min_precision: dict[_BoxKey, float]
    assurance: float
    accept: dict[_BoxKey, float | None]
    find: dict[_BoxKey, float | None]
    margin: float | None = Field(ge=0)
    images: NonNegativeInt
    unlabelled: tuple[NonNegativeInt, ...] = ()


class _PolicyJson(BaseModel):
    thresholds: _ThresholdsJson = _ThresholdsJson()
    flag: _FlagJson | None = None
    acceptance: _AcceptanceJson | None = None
    boxes: _BoxesJson | None = None
