"""Parts of the default detector that read the features' lengths, which the distances ignore."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from uqconvert.decisions.detectors.base import Detector, Fitter, State, StreamingDetector, lengths_of
from uqconvert.decisions.detectors.mahalanobis import EARLY_STAGES
from uqconvert.decisions.detectors.pooling import DistinctRows
from uqconvert.decisions.scores import HEAD, Scores

# Of a log length. After a norm layer a length hardly varies, and half precision alone would move it by more.
_LEAST_SPREAD = 0.02


@dataclass(frozen=True)
class Size(StreamingDetector):
    """The sum of the squared z-scores of the features' log lengths, so both too short and too long count."""

    name = "size"

    def reads(self, offered: Sequence[str]) -> tuple[str, ...]:
        return tuple(name for name in (*EARLY_STAGES, HEAD) if name in offered)

    def fitter(self, budget_bytes: int) -> Fitter:
        return _SizeFitter(self)

    def score(self, state: State, observation: Scores) -> Tensor:
        apart = self.rows(observation) - state["mean"]
        # Usual sizes tie, or the p-values would stretch differences of rounding.
        return ((apart * apart) @ state["precision"]).clamp_min(1)

    def rows(self, observation: Scores) -> Tensor:
        names = self.reads(list(observation.features))
        return torch.cat([lengths_of(observation.feature(name)) for name in names], 1).log()


@dataclass
class _SizeFitter:
    detector: Size
    sample: DistinctRows = field(default_factory=DistinctRows)

    def add(self, observation: Scores) -> None:
        self.sample.add(self.detector.rows(observation), observation)

    def state(self) -> State:
        rows = self.sample.pool(unit_length=False).rows
        return {
            "mean": rows.mean(0).float(),
            "precision": (rows.var(0) + _LEAST_SPREAD**2).reciprocal().float(),
        }


@dataclass(frozen=True)
class Margin(Detector):
    """Minus the top logit's lead over the mean logit, divided by the head's input's distance from the `mean` direction.

    The head's own weights thereby stand in for class means, where a class has too few examples to pool. After Liu and
    Qin, "Fast Decision Boundary based Out-of-Distribution Detector", 2024.
    """

    name = "margin"

    def score(self, state: State, observation: Scores) -> Tensor:
        assert observation.log_probs is not None
        rows, log_probs = observation.feature(HEAD), observation.log_probs.float().clamp_min(-1e4)
        apart = torch.addcmul(rows, lengths_of(rows), state["mean"], value=-1)
        return (log_probs.mean(1) - log_probs.amax(1)) / lengths_of(apart)[:, 0]
