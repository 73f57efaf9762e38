"""Gaussians with one shared covariance: fitted from a stream, shrunk, and stored at the rank that fits."""

import torch
from torch import Tensor
from torch.nn import functional as F

from uqconvert.decisions.detectors.base import State, check_enough, check_finite

# Rarer classes are pooled into one. A class of one example would leave no variance around its mean.
FEWEST_IN_A_CLASS = 2
_LEAST_SHRINKAGE = 1e-3
# Class means that would take more of the budget than this give way to one mean.
_SHARE_FOR_MEANS = 0.7


class Moments:
    """Each class's count and sum, and the second moment of all rows, in float64.

    While there are fewer rows than columns, the rows themselves are the smaller summary and are kept instead.
    """

    def __init__(self) -> None:
        self.count = 0
        self._rows: list[Tensor] = []
        self._classes: list[Tensor] = []
        self._scatter: Tensor | None = None

    def add(self, rows: Tensor, classes: Tensor) -> None:
        if not len(rows):
            return
        rows, classes = check_finite(rows).detach().cpu().double(), classes.cpu()
        if not self.count:
            # Sums about a point near the mean do not cancel.
            self._origin, self.width = rows.mean(0), rows.shape[1]
            self._counts, self._sums, self._squares = rows.new_zeros(0), rows[:0], rows.new_zeros(self.width)
        if (new := int(classes.max()) + 1 - len(self._counts)) > 0:
            self._counts, self._sums = F.pad(self._counts, (0, new)), F.pad(self._sums, (0, 0, 0, new))
        rows = rows - self._origin
        self.count += len(rows)
        self._counts += classes.bincount(minlength=len(self._counts))
        self._sums.index_add_(0, classes, rows)
        self._squares += rows.square().sum(0)
        self._rows.append(rows)
        self._classes.append(classes)
        if self.count > self.width:
            pending = torch.cat(self._rows)
            if self._scatter is None:
                self._scatter = rows.new_zeros(self.width, self.width)
            self._scatter.addmm_(pending.T, pending)
            self._rows, self._classes = [], []

    def mean(self) -> Tensor:
        return self._origin + self._sums.sum(0) / self.count

    def std(self) -> Tensor:
        return (self._squares / self.count - (self.mean() - self._origin).square()).clamp_min(0).sqrt()

    def groups(self, most: int) -> Tensor:
        """The group of each class: its own, unless it is rare or there would be more than `most` groups."""
        common = self._counts >= FEWEST_IN_A_CLASS
        own = int(common.sum())
        if own + bool(self._counts[~common].any()) > most:
            return torch.zeros_like(common, dtype=torch.long)
        return torch.where(common, common.cumsum(0) - 1, own if self._counts[~common].any() else 0)

    def means(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Each group's count and mean."""
        counts = groups.bincount(self._counts)
        sums = self._sums.new_zeros(len(counts), self.width).index_add_(0, groups, self._sums)
        return counts, self._origin + sums / counts[:, None]

    def spectrum(self, groups: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        """The covariance within groups of the rows over `scale`: falling eigenvalues, and eigenvectors as rows."""
        counts, means = self.means(groups)
        means = means - self._origin
        if self._scatter is None:
            residuals = (torch.cat(self._rows) - means[groups[torch.cat(self._classes)]]) / scale
            _, singular, vectors = torch.linalg.svd(residuals, full_matrices=False)
            return singular.square() / self.count, vectors
        within = (self._scatter - (means.T * counts) @ means) / scale.outer(scale)
        values, vectors = torch.linalg.eigh(within / self.count)
        return values.flip(0).clamp_min(0), vectors.T.flip(0)

    def dimensions(self) -> Tensor:
        """How many directions the rows really vary in: (sum of eigenvalues)^2 / sum of their squares."""
        mean = self.mean() - self._origin
        if self._scatter is None:
            centred = torch.cat(self._rows) - mean
            product = centred @ centred.T
        else:
            product = self._scatter - self.count * mean.outer(mean)
        return product.trace().square() / product.square().sum().clamp_min(1e-300)


def column_scale(mean: Tensor, std: Tensor) -> Tensor:
    """What standardises each column. A constant column keeps its units."""
    return torch.where(std > 1e-6 * mean.abs(), std, 1.0)


def shrinkage(values: Tensor, width: int, count: int) -> float:
    """How far to move a covariance with these eigenvalues towards a multiple of the identity.

    Chen, Wiesel, Eldar and Hero, "Shrinkage Algorithms for MMSE Covariance Estimation", 2010.
    """
    trace, squares = values.sum().item(), values.square().sum().item()
    spread = (count + 1) * (squares - trace**2 / width)
    return min((squares + trace**2) / spread, 1.0) if spread > 0 else 1.0


def fit_gaussians(moments: Moments, budget_bytes: int, standardise: bool = False) -> State:
    """The directions of most variance are kept, and all others share one variance (probabilistic PCA)."""
    check_enough(moments.count)
    width, mean = moments.width, moments.mean()
    scale = column_scale(mean, moments.std()) if standardise else torch.ones_like(mean)
    # Each vector is stored in half precision at least, with up to two float32 beside it.
    room = max(budget_bytes - 8 * width - 64, 0) // (2 * width + 8)
    groups = moments.groups(int(_SHARE_FOR_MEANS * room))
    counts, means = moments.means(groups)
    values, vectors = moments.spectrum(groups, scale)
    rank = max(min(len(values), moments.count - len(means), room - len(means)), 1)
    share = max(shrinkage(values, width, moments.count), _LEAST_SHRINKAGE)
    floor = max(1e-6 * (moments.std() / scale).square().mean().item(), 1e-12)
    ridge = max(share * values.sum().item() / width, floor)
    rest = (1 - share) * values[rank:].sum() / max(width - rank, 1) + ridge
    dtype = torch.float32 if 2 * (rank + len(means)) <= room else torch.float16
    state = {
        "mean": mean.float(),
        "scale": scale.float(),
        "directions": vectors[:rank].to(dtype).contiguous(),
        "gains": ((rest / ((1 - share) * values[:rank] + ridge)).sqrt() - 1).float(),
        "variance": rest.float(),
        "shares": (counts / moments.count).float(),
    }
    centres = whitened(state, means.float()).to(dtype)
    return state | {"centres": centres, "squares": centres.float().square().sum(1)}


def whitened(state: State, rows: Tensor) -> Tensor:
    """The rows about the mean of all, where each class has `variance` in every direction."""
    rows, directions = (rows - state["mean"]) / state["scale"], state["directions"].float()
    return rows + (rows @ directions.T * state["gains"]) @ directions


def nearest_centre(state: State, white: Tensor) -> Tensor:
    """The squared Mahalanobis distance from whitened rows to the nearest class."""
    centres = state["centres"].float()
    nearest = (2 * white @ centres.T - state["squares"]).argmax(1)
    # The expanded square finds the class, but cancels too much to give the distance.
    return (white - centres[nearest]).square().sum(1) / state["variance"]
