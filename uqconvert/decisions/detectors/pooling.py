"""Prepare familiar rows so that statistics of them give no single example back."""

import hashlib
from typing import NamedTuple

import torch
from torch import Tensor

from uqconvert.decisions.detectors.base import check_finite
from uqconvert.decisions.scores import Scores
from uqconvert.errors import UQError

# Every mean that is stored is of at least this many distinct examples.
FEWEST_POOLED = 20
_MOST_ROWS, _MOST_VALUES = 32_768, 2**26
# A value is lone if its squared z-score is over this, and it holds over a twentieth of its column's variance.
# Features are sparse, and that would cost much of what they show, so one of them must hold most of it.
_FAR_SQUARED, _LONE_SHARE_OF_FEATURE = 15, 0.5
# Rows are copies if they agree to this share of the data's spread, along each of some random directions.
_RESOLUTION, _DIRECTIONS = 1e-3, 8


class TooFewExamples(UQError):
    def __init__(self, count: int) -> None:
        super().__init__(
            f"To keep single examples private, the detector needs at least {FEWEST_POOLED} distinct examples, and has {count}.",
            "Pass more as train= (--train), or use detector='entropy'.",
        )


class Pool(NamedTuple):
    """`rows` is [rows, width]. `classes` and `examples` are [rows]; an image's pixels share one example."""

    rows: Tensor
    classes: Tensor
    examples: Tensor

    def at(self, index: Tensor) -> "Pool":
        return Pool(*(each[index] for each in self))

    def example_count(self) -> int:
        return len(self.examples.unique())


class DistinctRows:
    """A uniform sample of a stream's distinct rows, of bounded size: those with the smallest hashes.

    All that read one feature thereby pool the same rows. If one had a row more, the difference of their sums would be that row.
    """

    def __init__(self) -> None:
        self.most, self._examples = _MOST_ROWS, 0
        self._parts: list[Pool] = []
        self._keys: list[Tensor] = []
        self._held, self._largest_key = 0, torch.iinfo(torch.long).max

    def add(self, rows: Tensor, observation: Scores, classes: Tensor | None = None) -> None:
        """`rows` is [rows, width], and comes from `observation`."""
        if not len(rows):
            return
        rows = check_finite(rows).detach().cpu().contiguous()
        self.most = max(min(self.most, _MOST_VALUES // rows.shape[1]), FEWEST_POOLED)
        examples = torch.arange(len(rows)) if observation.group is None else observation.group.cpu()
        classes = torch.zeros_like(examples) if classes is None else classes.cpu()
        keys = torch.tensor([_hash(row.tobytes()) for row in rows.numpy()])
        wanted = keys <= self._largest_key
        self._parts.append(Pool(rows, classes, examples + self._examples).at(wanted))
        self._keys.append(keys[wanted])
        self._examples += int(examples.max()) + 1
        self._held += int(wanted.sum())
        if self._held > self.most * 5 // 4 or len(self._parts) > self.most:
            self._shrink()

    def _shrink(self) -> None:
        keys = torch.cat(self._keys)
        kept = _first_of_each(keys)[: self.most].sort().values
        joined, self._parts = Pool(*map(torch.cat, zip(*self._parts, strict=True))), []
        self._parts, self._keys, self._held = [joined.at(kept)], [keys[kept]], len(kept)
        if len(kept) == self.most:
            self._largest_key = int(keys[kept].max())

    def pool(self, unit_length: bool) -> Pool:
        """The sampled rows in float64, without copies or lone values. `unit_length` says that no row can lie far away."""
        pool = self._distinct()
        _replace_lone_values(pool.rows, _LONE_SHARE_OF_FEATURE if unit_length else 1 / FEWEST_POOLED)
        return pool

    def table(self) -> tuple[Pool, Tensor]:
        """As `pool`, for a table's rows, whose sparse columns are made constant. Also returns `_sparse_units`."""
        pool = self._distinct()
        units = _sparse_units(pool.rows)
        pool.rows[:, units > 0] = pool.rows.median(0).values[units > 0]
        _replace_lone_values(pool.rows, 1 / FEWEST_POOLED)
        return pool, units

    def _distinct(self) -> Pool:
        if not self._parts:
            raise TooFewExamples(0)
        self._shrink()
        pool = self._parts[0]
        pool = pool._replace(rows=pool.rows.double())
        pool = pool.at(_without_copies(pool.rows))
        if pool.example_count() < FEWEST_POOLED:
            raise TooFewExamples(pool.example_count())
        return pool


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little", signed=True)


def _first_of_each(keys: Tensor) -> Tensor:
    """The index of the first of each distinct key or row of keys, in the keys' rising order."""
    distinct, which = keys.unique(dim=0 if keys.ndim > 1 else None, return_inverse=True)
    return which.new_full((len(distinct),), len(keys)).scatter_reduce(
        0, which, torch.arange(len(keys)), "amin"
    )


def _without_copies(rows: Tensor) -> Tensor:
    """The indices of rows that differ by more than rounding, as one input's features do from batch to batch."""
    centred = rows - rows.median(0).values
    # The median deviation ignores far rows. It is zero in a column that is mostly one value.
    spread = centred.abs().median(0).values
    spread = spread.where(spread > 0, centred.abs().amax(0)).clamp_min(1e-3 * rows.abs().median(0).values)
    generator = torch.Generator().manual_seed(0)
    directions = torch.randn(rows.shape[1], _DIRECTIONS, generator=generator, dtype=rows.dtype)
    projected = centred @ (directions / spread.clamp_min(1e-30)[:, None]) / rows.shape[1] ** 0.5
    return _first_of_each((projected / _RESOLUTION).round()).sort().values


def _replace_lone_values(rows: Tensor, share: float) -> None:
    """A column's variance that comes from a few rows shows their values, and its covariances their other values.

    So such values become the column's median, in place.
    """
    limit, medians = max(_FAR_SQUARED, share * len(rows)), rows.median(0).values
    for columns in torch.arange(rows.shape[1]).split(256):
        while len(columns):
            values = rows[:, columns]
            squares = (values - values.mean(0)).square()
            lone = (squares > limit * squares.mean(0)) & (values != medians[columns])
            rows[:, columns] = values.where(~lone, medians[columns])
            columns = columns[lone.any(0)]


def _sparse_units(rows: Tensor) -> Tensor:
    """For a column that is nearly always one value, the power of ten above its other values' distance. Else 0.

    In standard deviations, a rare category lies so far out that its familiar rows would take all the false alarms.
    A column that one row sets gets no unit, which would tell of that row.
    """
    apart = (rows - rows.median(0).values).abs()
    others = (apart > 0).sum(0)
    units = 10 ** apart.where(apart > 0, torch.nan).nanmedian(0).values.log10().ceil()
    return units.where((others > 1) & (others * (_FAR_SQUARED + 1) < len(rows)), 0)


def column_scale(mean: Tensor, std: Tensor) -> Tensor:
    """What standardises each column. A constant column keeps its units."""
    return torch.where(std > 1e-6 * mean.abs(), std, 1.0)
