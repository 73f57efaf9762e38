"""The drift test over the latest inputs. It holds counts, and nothing of a single input."""

import math
import threading
from collections import deque
from copy import copy
from dataclasses import dataclass
from functools import reduce
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from uqconvert.decisions.drift import DriftTest, without_single_scores
from uqconvert.decisions.policy import Policy
from uqconvert.decisions.results import for_json
from uqconvert.decisions.scores import Scores
from uqconvert.evaluation.drifting import findings

_BLOCKS = 10
_SIGNIFICANCE = 0.05


@dataclass
class _Block:
    test: DriftTest
    flagged: int = 0

    def __add__(self, other: "_Block") -> "_Block":
        first, second, test = self.test, other.test, copy(self.test)
        classes = max(len(first.labels), len(second.labels))
        test.examples, test.answers = first.examples + second.examples, first.answers + second.answers
        test.counts = {name: counts + second.counts[name] for name, counts in first.counts.items()}
        test.labels = reduce(
            Tensor.add, (F.pad(each.labels, (0, classes - len(each.labels))) for each in (first, second))
        )
        return _Block(test, self.flagged + other.flagged)


class RecentInputs:
    """Inputs are counted in blocks of a tenth of the `window`. A block is dropped once the later ones fill that."""

    def __init__(self, policy: Policy, window: int) -> None:
        self._policy, self._window = policy, window
        self._reference = without_single_scores(policy.reference)
        self._blocks, self._lock = deque([self._empty()]), threading.Lock()
        self._seen = 0
        self._report: tuple[int, dict[str, Any] | None] = (0, None)

    def _empty(self) -> _Block:
        return _Block(DriftTest(self._reference))

    def add(self, scores: Scores) -> None:
        blocks, threshold = self._blocks, self._policy.ood_threshold
        with self._lock:
            if blocks[-1].test.examples >= math.ceil(self._window / _BLOCKS):
                blocks.append(self._empty())
            blocks[-1].test.add(scores)
            if scores.ood_score is not None and threshold is not None:
                blocks[-1].flagged += int((scores.ood_score > threshold).sum())
            while sum(each.test.examples for each in blocks) - blocks[0].test.examples >= self._window:
                blocks.popleft()
            self._seen += len(scores)

    def report(self) -> dict[str, Any] | None:
        """The verdict and figures of `uq.drift`, or None before the first input. They are worked out again only after new ones."""
        with self._lock:
            if (seen := self._seen) == self._report[0]:
                return self._report[1]
            whole = sum(self._blocks, self._empty())
        found = for_json(findings(whole.test, whole.flagged, self._policy, _SIGNIFICANCE))
        self._report = seen, found
        return found
