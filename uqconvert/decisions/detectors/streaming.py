"""Fit in memory that does not grow with the data, and fit several detectors in one pass."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from uqconvert.decisions.detectors.base import Detector, Observation, State


class Fitter(Protocol):
    """One fit in progress."""

    def add(self, observation: Observation) -> None: ...

    def state(self) -> State: ...


@dataclass(frozen=True)
class StreamingDetector(Detector):
    """A detector that is handed its batches, so that it can share a pass of the network with others."""

    @abstractmethod
    def fitter(self, budget_bytes: int) -> Fitter: ...

    def fit(self, batches: Iterable[Observation], budget_bytes: int) -> State:
        fitter = self.fitter(budget_bytes)
        for observation in batches:
            fitter.add(observation)
        return fitter.state()


class RowSample:
    """A seeded, uniform sample of at most `size` rows of a stream, on the processor."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._generator = torch.Generator().manual_seed(0)
        self._parts: list[Tensor] = []
        self._keys = torch.empty(0, dtype=torch.float64)

    def add(self, rows: Tensor) -> None:
        self._parts.append(rows.detach().to("cpu", copy=True))
        keys = torch.rand(len(rows), generator=self._generator, dtype=torch.float64)
        self._keys = torch.cat([self._keys, keys])
        if len(self._keys) >= 2 * self.size:
            self.rows()

    def rows(self) -> Tensor:
        """The rows with the smallest random keys, in their order of arrival."""
        if not self._parts:
            return torch.empty(0, 0)
        kept = self._keys.argsort()[: self.size].sort().values
        self._parts, self._keys = [torch.cat(self._parts)[kept]], self._keys[kept]
        return self._parts[0]
