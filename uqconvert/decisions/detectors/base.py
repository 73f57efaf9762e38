"""What an OOD detector must do, and how several are fitted in one pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from uqconvert.decisions.scores import Scores
from uqconvert.errors import UQError

State = dict[str, Tensor]
Scorer = Callable[[Scores], Tensor]
# The feature of a text that is one over its number of tokens: the share of each in the other features' means.
TOKEN_SHARE = "token-share"


@dataclass(frozen=True)
class Detector(ABC):
    """A score of unfamiliarity. A detector holds only its settings; all that it learns is in its state."""

    name: ClassVar[str]
    # Whether its state holds the features of single examples. Such a detector is used only when it is named.
    keeps_examples: ClassVar[bool] = False

    def reads(self, offered: Sequence[str]) -> tuple[str, ...]:
        """Which of the network's features it needs. The others are not computed."""
        return tuple(offered)

    def fit(self, batches: Iterable[Scores], budget_bytes: int) -> State:
        """Learn from familiar data, reading it once. The tensors must fit in `budget_bytes`."""
        return {}

    def standardised(self, state: State, reference: Iterable[Scores]) -> State:
        """A second step, on familiar examples that did not fit the state and do not set the bound."""
        return state

    @abstractmethod
    def score(self, state: State, observation: Scores) -> Tensor:
        """[rows] in float32, larger for the unfamiliar. A row's score depends on no other row."""

    def scorer(self, state: State) -> Scorer:
        """`score` with this state. It is made once, so it can do the work that depends on no input."""
        return partial(self.score, state)


def budget_for(model_bytes: int) -> int:
    """The most that a detector may add to a model's file."""
    return max(model_bytes // 10, 10_000_000)


def check_finite(rows: Tensor) -> Tensor:
    if not rows.isfinite().all():
        raise UQError(
            "The network gives NaN or infinite values on the familiar data.",
            "Remove or mend the examples that hold such values.",
        )
    return rows


def lengths_of(rows: Tensor) -> Tensor:
    """[rows, 1] from [rows, width]. None is zero."""
    return torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp_min(1e-12)


def at_unit_length(rows: Tensor) -> Tensor:
    return rows / lengths_of(rows)


def check_enough(rows: int) -> None:
    if rows < 2:
        raise UQError(
            f"The detector needs at least 2 familiar examples for each step of its fit, and has {rows}.",
            "Pass more data, or use detector='entropy'.",
        )


class Fitter(Protocol):
    """One fit in progress."""

    def add(self, observation: Scores) -> None: ...

    def state(self) -> State: ...


@dataclass(frozen=True)
class StreamingDetector(Detector):
    """A detector that is handed its batches, so that it can share a pass of the network with others."""

    @abstractmethod
    def fitter(self, budget_bytes: int) -> Fitter: ...

    def fit(self, batches: Iterable[Scores], budget_bytes: int) -> State:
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
