"""Gaussians with one shared covariance: shrunk, and stored at a rank that fits and that shows no single example."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from uqconvert.decisions.detectors.base import State
from uqconvert.decisions.detectors.clusters import clusters_of
from uqconvert.decisions.detectors.pooling import FEWEST_POOLED, Pool, column_scale

_LEAST_SHRINKAGE = 1e-3
# Class means that would take more of the budget than this give way to one mean.
_SHARE_FOR_MEANS = 0.7
# With as many directions as rows, the directions would span each row.
ROWS_PER_DIRECTION = 10
# No row may hold more than this share of the variance along any mix of the stored directions.
_MOST_LEVERAGE = 0.5
_MOST_FITS = 3


def _groups(pool: Pool, most: int) -> Tensor:
    """The group of each row: its class, unless there would be more than `most` groups.

    The rows of rare classes are clustered, so that each group still pools enough examples.
    """

    def examples_in(groups: Tensor) -> Tensor:
        pairs = (pool.examples * (size := int(groups.max()) + 1) + groups).unique()
        return (pairs % size).bincount(minlength=size)

    classes, counts = pool.classes.clone(), examples_in(pool.classes)
    rare, spare = (
        (counts[classes] < FEWEST_POOLED).nonzero()[:, 0],
        most - int((counts >= FEWEST_POOLED).sum()),
    )
    if len(rare) and spare > 0:
        fewest = max(FEWEST_POOLED, math.ceil(len(rare) / spare))
        for number, index in enumerate(clusters_of(pool.rows[rare].float(), fewest), len(counts)):
            classes[rare[index]] = number
    # A cluster of pixels may come from too few images.
    counts = examples_in(classes)
    groups = torch.where(counts[classes] >= FEWEST_POOLED, classes + 1, 0)
    if 0 < examples_in(groups)[0] < FEWEST_POOLED:
        # The rest are too few even together, so the smallest other group joins them.
        smallest = counts.where(counts >= FEWEST_POOLED, len(groups) + 1).argmin()
        groups[classes == smallest] = 0
    names, groups = groups.unique(return_inverse=True)
    return groups if len(names) <= most else torch.zeros_like(groups)


def _spectrum(residuals: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The falling eigenvalues of the rows' second moment, and up to `rank` eigenvectors as rows."""
    count, width = residuals.shape
    product = residuals @ residuals.T if count < width else residuals.T @ residuals
    # LAPACK can fail to converge where many eigenvalues are zero.
    shift = product.diagonal().mean()
    product.diagonal().add_(shift)
    values, vectors = torch.linalg.eigh(product)
    values, vectors = (values.flip(0) - shift).clamp_min(0), vectors[:, -rank:].T.flip(0)
    if count < width:
        vectors = torch.linalg.qr((vectors @ residuals).T).Q.T
    return values / count, vectors


def _pooled_spectrum(residuals: Tensor, rank: int, floor: float) -> tuple[Tensor, Tensor]:
    """As `_spectrum`, with only directions that pool several rows. There may be none.

    A row that lies apart from all others would get a direction of its own, so it is left out.
    """
    for fits_left in reversed(range(_MOST_FITS)):
        values, vectors = _spectrum(residuals, rank)
        totals = len(residuals) * values[: len(vectors)].clamp_min(1e-6 * floor)
        leverages = ((residuals @ vectors.T).square() / totals).cumsum(1)
        # Rows near the limit would pass it in the next fit.
        kept = leverages[:, -1] <= 0.8 * _MOST_LEVERAGE
        if not fits_left or leverages.max() <= _MOST_LEVERAGE or kept.sum() < FEWEST_POOLED:
            break
        residuals = residuals[kept]
    return values, vectors[leverages.amax(0) <= _MOST_LEVERAGE]


def dimensions(rows: Tensor) -> Tensor:
    """How many directions the rows really vary in: (sum of eigenvalues)^2 / sum of their squares."""
    centred = rows - rows.mean(0)
    product = centred @ centred.T if len(rows) < rows.shape[1] else centred.T @ centred
    return product.trace().square() / product.square().sum().clamp_min(1e-300)


def shrinkage(values: Tensor, width: int, count: int) -> float:
    """How far to move a covariance with these eigenvalues towards a multiple of the identity.

    Chen, Wiesel, Eldar and Hero, "Shrinkage Algorithms for MMSE Covariance Estimation", 2010.
    """
    trace, squares = values.sum().item(), values.square().sum().item()
    spread = (count + 1) * (squares - trace**2 / width)
    return min((squares + trace**2) / spread, 1.0) if spread > 0 else 1.0


def fit_gaussians(pool: Pool, budget_bytes: int, standardise: bool = False) -> State:
    """The directions of most variance are kept, and all others share one variance (probabilistic PCA)."""
    rows, (count, width) = pool.rows, pool.rows.shape
    mean, std = rows.mean(0), rows.std(0, correction=0)
    scale = column_scale(mean, std) if standardise else torch.ones_like(mean)
    # Each vector is stored in half precision at least, with up to two float32 beside it.
    room = max(budget_bytes - 8 * width - 64, 0) // (2 * width + 8)
    groups = _groups(pool, int(_SHARE_FOR_MEANS * room))
    counts = groups.bincount()
    means = rows.new_zeros(len(counts), width).index_add_(0, groups, rows) / counts[:, None]
    floor = max(1e-6 * (std / scale).square().mean().item(), 1e-12)
    values, vectors = _pooled_spectrum(
        means[groups].sub_(rows).div_(scale),
        max(min(count // ROWS_PER_DIRECTION, room - len(means)), 1),
        floor,
    )
    rank, share = len(vectors), max(shrinkage(values, width, count), _LEAST_SHRINKAGE)
    ridge = max(share * values.sum().item() / width, floor)
    rest = (1 - share) * values[rank:].sum() / max(width - rank, 1) + ridge
    gains = (rest / ((1 - share) * values[:rank] + ridge)).sqrt() - 1
    if not rank:  # Runtimes differ on empty tensors.
        vectors, gains = rows.new_zeros(1, width), rows.new_zeros(1)
    dtype = torch.float32 if 2 * (rank + len(means)) <= room else torch.float16
    state = {
        "mean": mean.float(),
        "scale": scale.float(),
        "directions": vectors.to(dtype).contiguous(),
        "gains": gains.float(),
        "variance": rest.float(),
        "shares": (counts / count).float(),
        "pooled": torch.tensor(pool.example_count()),
    }
    centres = whitening(state)(means.float()).to(dtype)
    return state | {"centres": centres, "squares": centres.float().square().sum(1)}


def whitening(state: State) -> Callable[[Tensor], Tensor]:
    """From rows to the same about the mean of all, where each class has `variance` in every direction."""
    # No stored direction has less variance than the rest, so each is shortened.
    directions = state["directions"].float() * (-state["gains"]).clamp_min(0).sqrt()[:, None]
    mean, scale = state["mean"], state["scale"]

    def whitened(rows: Tensor) -> Tensor:
        rows = (rows - mean) / scale
        return torch.addmm(rows, F.linear(rows, directions), directions, alpha=-1)

    return whitened


def nearest_centre(state: State) -> Callable[[Tensor], Tensor]:
    """From whitened rows to their squared Mahalanobis distance from the nearest class."""
    centres, halves, variance = state["centres"].float(), -state["squares"] / 2, state["variance"]

    def distances(white: Tensor) -> Tensor:
        # The expanded square finds the class, but cancels too much to give the distance.
        apart = white - (centres[F.linear(white, centres, halves).argmax(1)] if len(centres) > 1 else centres)
        return (apart * apart).sum(1) / variance

    return distances
