"""Identities for channels, so that those which must be kept or cut together are known as one."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Channels:
    """The identity of each index along one axis of a tensor. Members lie side by side on that axis."""

    axis: int
    ids: np.ndarray


class Ledger:
    """Hands out identities, and records what the graph demands of them."""

    def __init__(self) -> None:
        self.count = 0
        self._ties: list[np.ndarray] = [np.empty((2, 0), dtype=int)]
        self._balanced: list[np.ndarray] = []
        # For each operation that cannot take a subset, the channels that it needs.
        self.needed: dict[str, np.ndarray] = {}

    def fresh(self, count: int) -> np.ndarray:
        self.count += count
        ids = np.arange(self.count - count, self.count)
        self.balance(ids)
        return ids

    def tie(self, first: np.ndarray, second: np.ndarray) -> None:
        self._ties.append(np.stack([first, second]))

    def balance(self, ids: np.ndarray) -> None:
        """Every member must keep the same number of these."""
        self._balanced.append(ids)

    def keep_whole(self, ids: np.ndarray, reason: str) -> None:
        self.needed[reason] = np.union1d(self.needed.get(reason, ids), ids)

    def units(self) -> np.ndarray:
        """For each identity, the lowest one that it is tied to."""
        units, pairs = np.arange(self.count), np.concatenate(self._ties, 1)
        while not np.array_equal(*units[pairs]):
            lowest = units[pairs].min(0)
            for side in pairs:
                np.minimum.at(units, side, lowest)
        return units

    def pools(self, units: np.ndarray, free: np.ndarray) -> list[np.ndarray]:
        """Sets of `free` units that can stand in for each other without changing any tensor's shape."""
        labels, used = np.zeros(self.count, dtype=int), 1
        for ids in filter(len, self._balanced):
            inside, copies = np.unique(units[ids], return_counts=True)
            _, refined = np.unique(labels[inside] * (copies.max() + 1) + copies, return_inverse=True)
            labels[inside] = used + refined
            used += refined.max() + 1
        return [free[labels[free] == label] for label in np.unique(labels[free])]
