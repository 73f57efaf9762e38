"""The default detector, which fuses several others."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from uqconvert.decisions.detectors.base import (
    TOKEN_SHARE,
    Detector,
    Fitter,
    RowSample,
    Scorer,
    State,
    StreamingDetector,
    check_enough,
    check_finite,
)
from uqconvert.decisions.detectors.clusters import NearestCluster
from uqconvert.decisions.detectors.mahalanobis import EARLY_STAGES, EarlyFeatures, Mahalanobis, has_stages
from uqconvert.decisions.detectors.neighbours import NearestNeighbours
from uqconvert.decisions.detectors.outputs import Entropy, Gen
from uqconvert.decisions.detectors.p_values import fisher_sum, fit_p_values
from uqconvert.decisions.detectors.pooling import TooFewExamples
from uqconvert.decisions.detectors.sizes import Margin, Size
from uqconvert.decisions.detectors.token_counts import fit_trend, without_trend
from uqconvert.decisions.scores import HEAD, INPUT, LATE, PARTNER, STAGE, Scores
from uqconvert.errors import UQError


class _Part(NamedTuple):
    detector: Detector
    weight: float
    share_of_budget: int


# Saved files hold these keys. Only those of format 2 have the banks, "neighbours" and "knn".
_PARTS = {
    "gen": _Part(Gen(), 1.5, 0),
    "entropy": _Part(Entropy(), 1.5, 0),
    "margin": _Part(Margin(), 3.0, 0),
    "head": _Part(Mahalanobis(), 1.0, 3),
    "neighbours": _Part(NearestNeighbours(bank=2048), 0.5, 1),
    "late": _Part(Mahalanobis(LATE), 1.0, 1),
    "early": _Part(EarlyFeatures(), 1.25, 1),
    "size": _Part(Size(), 1.0, 0),
    "knn": _Part(NearestNeighbours(), 1.25, 1),
    "partner": _Part(Mahalanobis(PARTNER), 2.5, 3),
    "clusters": _Part(NearestCluster(), 1.25, 1),
}
# The weights that differ where the network has stages or a partner, and where the entropy is a mean over words.
_WITH_STAGES, _WITH_PARTNER, _FOR_WORDS = {"early": 2.0}, {"gen": 3.0}, {"entropy": 0.5}
# In another light or place every pixel's features are far away, which hides the few pixels that are strange.
_FOR_PIXELS = {"head": 0.25, "size": 0.25}
# These parts see nothing but the head's input. They count in full once it varies in this many directions.
_BEHIND_THE_HEAD, _DIMENSIONS_FOR_FULL_WEIGHT, _LEAST_WEIGHT = ("gen", "entropy", "margin", "head"), 5, 0.02
# With fewer reference scores, the parts that read features flag familiar inputs at random, so they count for less.
_SCORES_FOR_FULL_WEIGHT = 15
_REFERENCE_ROWS, _BYTES_FOR_P_VALUES = 100_000, 1024


@dataclass(frozen=True)
class Auto(StreamingDetector):
    """Fisher's sum, -sum w_j log p_j, where p_j is a part's p-value on held-out familiar data.

    `_weights_for` names the parts. One that has too few examples to pool is left out. Fine-tuning on few classes can
    collapse the head's input onto a line, which shows nothing but the answer; the parts that depend on it then get a
    small weight w. After Dadalto et al., "Combine and Conquer: A Meta-Analysis on Data Shift and Out-of-Distribution
    Detection", 2024.
    """

    name = "auto"

    def reads(self, offered: Sequence[str]) -> tuple[str, ...]:
        unread = (LATE, f"{STAGE}3") if EARLY_STAGES[0] in offered else ()
        return tuple(name for name in offered if name not in unread)

    def fitter(self, budget_bytes: int) -> Fitter:
        return _PartsFitter(budget_bytes - _BYTES_FOR_P_VALUES)

    def standardised(self, state: State, reference: Iterable[Scores]) -> State:
        sample, parts, scores_of = RowSample(_REFERENCE_ROWS), _parts_in(state), None
        for observation in reference:
            device = observation.uncertainty.device
            scores_of = scores_of or _scores_of_parts({key: each.to(device) for key, each in state.items()})
            shares = [observation.feature(TOKEN_SHARE)] if TOKEN_SHARE in observation.features else []
            sample.add(check_finite(torch.cat([scores_of(observation), *shares], 1)))
        check_enough(len(rows := sample.rows()))
        scores, shares_of_tokens = rows.tensor_split([len(parts)], 1)
        if shares_of_tokens.numel():
            trend = torch.stack([fit_trend(column, shares_of_tokens[:, 0]) for column in scores.T], 1)
            state, scores = state | {"trend": trend}, without_trend(scores, shares_of_tokens, trend.unbind())
        for part, column in zip(parts, scores.T, strict=True):
            state = state | _prefixed(part, fit_p_values(column))
            if isinstance(_PARTS[part].detector, StreamingDetector):
                trust = min(len(scores) / _SCORES_FOR_FULL_WEIGHT, 1)
                state[f"{part}.weight"] = state[f"{part}.weight"] * trust
        if "size" in parts:
            # A size says nothing until it is extreme, and would only blur the other parts.
            state["size.slopes"][:-1] = 0
        return state

    def score(self, state: State, observation: Scores) -> Tensor:
        return self.scorer(state)(observation)

    def scorer(self, state: State) -> Scorer:
        if not all(f"{part}.knots" in state for part in _parts_in(state)):
            raise UQError("The detector 'auto' has no p-values yet.", "Call standardised after fit.")
        scores_of = _scores_of_parts(state)
        fused = fisher_sum([_state_of(part, state) for part in _parts_in(state)])
        if "trend" not in state:
            return lambda seen: fused(scores_of(seen))
        trend = state["trend"].unbind()
        return lambda seen: fused(without_trend(scores_of(seen), seen.feature(TOKEN_SHARE), trend))


def _weights_for(observation: Scores) -> dict[str, float]:
    """The parts that suit this network and task. Only pixels come in groups."""
    offered, staged = Auto().reads(list(observation.features)), has_stages(observation)
    has_classes = observation.log_probs is not None and observation.log_probs.shape[1] > 1
    # Without stages, `early` reads a row at its own length. That shows a far regression, but blurs classes.
    has_early = not has_classes or offered != (HEAD,)
    suits = {
        "gen": has_classes,
        "entropy": not has_classes,
        "margin": has_classes and staged,
        "head": HEAD in offered,
        "late": LATE in offered,
        "early": HEAD in offered and has_early,
        "size": staged or not has_early,
        "clusters": INPUT in offered,
        "partner": PARTNER in offered,
    }
    changed = (
        (_WITH_STAGES if staged else {})
        | (_WITH_PARTNER if PARTNER in offered else {})
        | (_FOR_WORDS if TOKEN_SHARE in offered else {})
        | (_FOR_PIXELS if observation.group is not None else {})
    )
    return {part: changed.get(part, _PARTS[part].weight) for part in suits if suits[part]}


def _parts_in(state: State) -> list[str]:
    return [part for part in _PARTS if f"{part}.weight" in state]


def _scores_of_parts(state: State) -> Callable[[Scores], Tensor]:
    """What gives [rows, parts]."""
    scorers = [_PARTS[part].detector.scorer(_state_of(part, state)) for part in _parts_in(state)]
    return lambda observation: torch.stack([scorer(observation) for scorer in scorers], 1)


def _prefixed(part: str, state: State) -> State:
    return {f"{part}.{key}": tensor for key, tensor in state.items()}


def _state_of(part: str, state: State) -> State:
    return {key.partition(".")[2]: tensor for key, tensor in state.items() if key.startswith(f"{part}.")}


@dataclass
class _PartsFitter:
    budget_bytes: int
    weights: dict[str, float] = field(default_factory=dict)
    fitters: dict[str, Fitter] = field(default_factory=dict)

    def add(self, observation: Scores) -> None:
        if not self.weights:
            self.weights = _weights_for(observation)
            shares = sum(_PARTS[part].share_of_budget for part in self.weights)
            # The margin keeps a copy of the head's mean.
            spare = self.budget_bytes - 4 * observation.features.get(HEAD, torch.empty(0, 0)).shape[1]
            for part in self.weights:
                detector, _, share = _PARTS[part]
                if isinstance(detector, StreamingDetector):
                    self.fitters[part] = detector.fitter(spare * share // shares)
        for fitter in self.fitters.values():
            fitter.add(observation)

    def state(self) -> State:
        if not self.weights:
            check_enough(0)
        state, weights = State(), dict(self.weights)
        for part in list(self.fitters):
            try:
                state |= _prefixed(part, self.fitters.pop(part).state())
            except TooFewExamples:
                del weights[part]
        if "margin" in weights and "head" in weights:
            state["margin.mean"] = state["head.mean"].clone()
            # The margin says what GEN does, but for a duo, whose partner's logits come from other features.
            if "partner" not in weights:
                del weights["gen"]
        else:
            weights.pop("margin", None)
        if "head" in weights:
            share = (state["head.dimensions"].item() - 1) / (_DIMENSIONS_FOR_FULL_WEIGHT - 1)
            for part in weights.keys() & _BEHIND_THE_HEAD:
                weights[part] *= min(max(share, _LEAST_WEIGHT), 1)
        return state | {f"{part}.weight": torch.tensor(weight) for part, weight in weights.items()}
