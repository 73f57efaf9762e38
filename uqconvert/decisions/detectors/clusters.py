"""The distance to the nearest cluster of a table's rows. It follows curved and clustered data, and stores no example."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from uqconvert.decisions.detectors.base import Fitter, State, StreamingDetector
from uqconvert.decisions.detectors.pooling import FEWEST_POOLED, DistinctRows, column_scale
from uqconvert.decisions.scores import INPUT, Scores

_MOST_CLUSTERS, _STEPS = 512, 8


@dataclass(frozen=True)
class NearestCluster(StreamingDetector):
    """The distance to the nearest of some centres, each the mean of at least 20 distinct examples.

    It compares a table's rows, with standardised columns. The clusters come from bisecting k-means with a least size.
    """

    name = "nearest-cluster"

    def reads(self, offered: Sequence[str]) -> tuple[str, ...]:
        return (INPUT,) if INPUT in offered else ()

    def fitter(self, budget_bytes: int) -> Fitter:
        return _ClusterFitter(budget_bytes)

    def score(self, state: State, observation: Scores) -> Tensor:
        rows, centres = (
            (observation.feature(INPUT) - state["mean"]) / state["scale"],
            state["centres"].float(),
        )
        nearest = (2 * rows @ centres.T - centres.square().sum(1)).argmax(1)
        # The expanded square finds the centre, but cancels too much to give the distance.
        return (rows - centres[nearest]).square().sum(1).sqrt()


def clusters_of(rows: Tensor, fewest: int) -> list[Tensor]:
    """The indices of the rows [rows, width] in each cluster. Each has from `fewest` to twice that, less one."""
    done, waiting = [], [torch.arange(len(rows))]
    while waiting:
        if len(index := waiting.pop()) < 2 * fewest:
            done.append(index)
        else:
            waiting += [index[half] for half in _halves(rows[index], fewest)]
    return done


def _halves(rows: Tensor, fewest: int) -> tuple[Tensor, Tensor]:
    """2-means, in which each step cuts the line between the two means where that leaves the least variance."""
    rows = rows - rows.mean(0)
    direction, count = rows[rows.square().sum(1).argmax()], len(rows)
    for _ in range(_STEPS):  # Power iteration, towards the direction of most variance.
        direction = rows.T @ (rows @ direction)
        direction = direction / direction.norm().clamp_min(1e-30)
    sizes = torch.arange(fewest, count - fewest + 1)
    for _ in range(_STEPS):
        positions, order = (rows @ direction).sort(stable=True)
        between = positions.cumsum(0)[sizes - 1].square() / (sizes * (count - sizes))
        cut = int(sizes[between.argmax()])
        direction = rows[order[cut:]].mean(0) - rows[order[:cut]].mean(0)
    return order[:cut], order[cut:]


@dataclass
class _ClusterFitter:
    budget_bytes: int
    sample: DistinctRows = field(default_factory=DistinctRows)

    def add(self, observation: Scores) -> None:
        self.sample.add(observation.feature(INPUT), observation)

    def state(self) -> State:
        (rows, _, _), units = self.sample.table()
        mean = rows.mean(0)
        scale = units.where(units > 0, column_scale(mean, rows.std(0, correction=0)))
        rows = (rows - mean) / scale
        # The mean and the scale take the room of four centres in half precision.
        most = max(min(_MOST_CLUSTERS, self.budget_bytes // (2 * rows.shape[1]) - 4), 1)
        clusters = clusters_of(rows.float(), max(FEWEST_POOLED, math.ceil(len(rows) / most)))
        centres = torch.stack([rows[index].mean(0) for index in clusters])
        return {"mean": mean.float(), "scale": scale.float(), "centres": centres.half()}
