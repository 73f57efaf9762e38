"""Detectors that measure a Mahalanobis distance from the familiar data's features."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from uqconvert.decisions.detectors.base import Fitter, Scorer, State, StreamingDetector, at_unit_length
from uqconvert.decisions.detectors.gaussians import dimensions, fit_gaussians, nearest_centre, whitening
from uqconvert.decisions.detectors.pooling import FEWEST_POOLED, DistinctRows, Pool
from uqconvert.decisions.scores import HEAD, INPUT, STAGE, Scores
from uqconvert.errors import UQError

# The last stage is as specialised as the head, and hides what the first two show.
EARLY_STAGES = (f"{STAGE}1", f"{STAGE}2")


def _distance_of(rows_of: Callable[[Scores], Tensor], state: State) -> Scorer:
    whitened, distances = whitening(state), nearest_centre(state)
    return lambda observation: distances(whitened(rows_of(observation)))


@dataclass(frozen=True)
class Mahalanobis(StreamingDetector):
    """min over classes k of (h - m_k)' inv(S) (h - m_k), where h is the head's input at unit length.

    m_k is a class's mean, and S the shrunk covariance within classes. Mueller and Hein, "Mahalanobis++:
    Improving OOD Detection via Feature Normalization", 2025.
    """

    name = "mahalanobis"
    feature: str = HEAD

    def reads(self, offered: Sequence[str]) -> tuple[str, ...]:
        return (self.feature,) if self.feature in offered else ()

    def fitter(self, budget_bytes: int) -> Fitter:
        return _ClassFitter(self._rows, lambda pool: self._state(pool, budget_bytes))

    def score(self, state: State, observation: Scores) -> Tensor:
        return self.scorer(state)(observation)

    def scorer(self, state: State) -> Scorer:
        return _distance_of(self._rows, state)

    def _rows(self, observation: Scores) -> Tensor:
        return at_unit_length(observation.feature(self.feature))

    def _state(self, pool: Pool, budget_bytes: int) -> State:
        return fit_gaussians(pool, budget_bytes) | {"dimensions": dimensions(pool.rows).float()}


@dataclass(frozen=True)
class RelativeMahalanobis(Mahalanobis):
    """Mahalanobis++, less the same distance from one Gaussian fitted to all classes together.

    Ren et al., "A Simple Fix to Mahalanobis Distance for Improving Near-OOD Detection", 2021.
    """

    name = "relative-mahalanobis"

    def scorer(self, state: State) -> Scorer:
        whitened, distances = whitening(state), nearest_centre(state)

        def scores(observation: Scores) -> Tensor:
            white = whitened(self._rows(observation))
            background = white.square().sum(1) - (white @ state["between"].float().T).square().sum(1)
            return distances(white) - background / state["variance"]

        return scores

    def _state(self, pool: Pool, budget_bytes: int) -> State:
        state = fit_gaussians(pool, budget_bytes * 3 // 4)
        centres = state["centres"]
        if len(centres) < 2 or (pool.classes.bincount() >= FEWEST_POOLED).sum() < 2:
            raise UQError(
                f"The detector '{self.name}' needs several classes, with {FEWEST_POOLED} examples of each "
                "and room to store their means.",
                "Use detector='mahalanobis' or 'auto'.",
            )
        # The covariance of all classes is that within them plus that of their means, which has low rank.
        weighted = centres.double() * (state["shares"] / state["variance"]).sqrt()[:, None]
        _, singular, vectors = torch.linalg.svd(weighted, full_matrices=False)
        between = vectors * (singular / (1 + singular.square()).sqrt())[:, None]
        room = (budget_bytes - sum(tensor.nbytes for tensor in state.values())) // centres[0].nbytes
        return state | {"between": between[: max(room, 1)].to(centres.dtype).contiguous()}


@dataclass(frozen=True)
class EarlyFeatures(StreamingDetector):
    """(e - m)' inv(S) (e - m), where e joins the channel statistics of the first two stages, each at unit length.

    Where there are no such stages, e is the table's row, or else the head's input, with standardised columns
    and at its own length. After Lee et al., "A Simple Unified Framework for Detecting Out-of-Distribution
    Samples and Adversarial Attacks", 2018.
    """

    name = "early-features"

    def reads(self, offered: Sequence[str]) -> tuple[str, ...]:
        stages = tuple(name for name in EARLY_STAGES if name in offered)
        return stages or tuple(name for name in (INPUT, HEAD) if name in offered)[:1]

    def fitter(self, budget_bytes: int) -> Fitter:
        return _EarlyFitter(self, budget_bytes)

    def score(self, state: State, observation: Scores) -> Tensor:
        return self.scorer(state)(observation)

    def scorer(self, state: State) -> Scorer:
        return _distance_of(self.rows if "stages" in state else self._rows_of_format_2, state)

    def rows(self, observation: Scores) -> Tensor:
        rows = [observation.feature(name) for name in self.reads(list(observation.features)) or (HEAD,)]
        # A residual stream can grow a hundredfold, so at one common length the later stage would be all.
        return torch.cat(list(map(at_unit_length, rows)), 1) if has_stages(observation) else rows[0]

    def _rows_of_format_2(self, observation: Scores) -> Tensor:
        stages = [
            observation.feature(name) for name in sorted(observation.features) if name.startswith(STAGE)
        ]
        return at_unit_length(torch.cat(stages, 1)) if stages else self.rows(observation)


def has_stages(observation: Scores) -> bool:
    return any(name in observation.features for name in EARLY_STAGES)


@dataclass
class _ClassFitter:
    rows_of: Callable[[Scores], Tensor]
    finish: Callable[[Pool], State]
    sample: DistinctRows = field(default_factory=DistinctRows)

    def add(self, observation: Scores) -> None:
        self.sample.add(self.rows_of(observation), observation, observation.classes())

    def state(self) -> State:
        return self.finish(self.sample.pool(unit_length=True))


@dataclass
class _EarlyFitter:
    detector: EarlyFeatures
    budget_bytes: int
    stages: int = 0
    is_table: bool = False
    sample: DistinctRows = field(default_factory=DistinctRows)

    def add(self, observation: Scores) -> None:
        self.stages = sum(name in observation.features for name in EARLY_STAGES)
        self.is_table = not self.stages and INPUT in observation.features
        self.sample.add(self.detector.rows(observation), observation)

    def state(self) -> State:
        if self.is_table:
            pool, units = self.sample.table()
            state = fit_gaussians(pool, self.budget_bytes, standardise=True)
            # A constant column has the least variance, in which one unit is then one standard deviation.
            state["scale"] = (units / state["variance"].sqrt()).float().where(units > 0, state["scale"])
        else:
            state = fit_gaussians(self.sample.pool(self.stages > 0), self.budget_bytes, not self.stages)
        return state | {"stages": torch.tensor(self.stages)}
