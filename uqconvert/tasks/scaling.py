"""The scaling of a table's inputs and targets. A pretrained network expects the one it was trained with."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from uqconvert.data.base import Data
from uqconvert.data.preprocessing import Preprocessing, TablePreprocessing
from uqconvert.errors import UQError
from uqconvert.messages import note, warn

SCALING_HELP = "Whether to standardise a table's inputs, and a regression's targets. auto keeps what the network fits best."
_BATCH_SIZE, _ROWS_TRIED = 4096, 4096
# A network with a constant output explains nothing, give or take this share of the variance.
_LEAST_EXPLAINED = 0.02
# Standardising can mend a small bias by chance, so it must cut the error to this share to be chosen.
_CLEARLY_BETTER = 0.9
_FEWEST_ROWS, FEWEST_TO_SCALE = 100, 8


@dataclass(frozen=True)
class Scaling:
    """`table` scales the inputs. Targets stay as they are where `mean` and `std` are empty."""

    table: TablePreprocessing
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def describe(self, with_targets: bool) -> str:
        inputs, targets = (
            "standardised" if scaled else "raw" for scaled in (self.table.std, self.mean + self.std)
        )
        return f"{inputs} inputs" + f" and {targets} targets" * with_targets


def table_to_scale(mode: str, preprocessing: Preprocessing | None, data: Data) -> TablePreprocessing | None:
    if not (mode == "standard" or (mode == "auto" and isinstance(preprocessing, TablePreprocessing))):
        return None
    if not data.labelled:
        warn("Data without targets cannot settle the scaling, so the network gets these rows as they are.")
        return None
    return _table_for(preprocessing, data)


def choose_scaling(
    mode: str,
    given: Scaling,
    data: Data,
    predicted_and_true: Callable[[Scaling, Tensor, Tensor], tuple[Tensor, Tensor]],
    scales_targets: bool = True,
) -> Scaling:
    """Whatever `given` already scales, the user has set, and it stays. For classes, the values compared are probabilities."""
    x, y = (torch.cat(parts).cpu() for parts in zip(*data.batches(_BATCH_SIZE), strict=True))
    table = given.table if given.table.std else replace(given.table, **_named_statistics(x))
    targets = (
        (given.mean, given.std) if given.mean or given.std or not scales_targets else column_statistics(y)
    )
    standard = Scaling(table, *targets)
    if mode == "standard":
        return _of_enough_rows(standard, given, len(x))
    if standard == given and not scales_targets:
        return given
    rows = slice(None, None, math.ceil(len(x) / _ROWS_TRIED))
    candidates = dict.fromkeys(
        (given, replace(given, table=table), replace(standard, table=given.table), standard)
    )
    errors = {
        each: _unexplained(*predicted_and_true(each, x[rows], y[rows].float()), scales_targets)
        for each in candidates
    }
    best = _best_fitting(errors, given, standard, scales_targets)
    if _of_enough_rows(best, given, len(x)) != given and len(x) < _FEWEST_ROWS:
        warn(
            f"The scaling was estimated from only {len(x)} rows, which may cost accuracy. Use the table that "
            f"the network was trained on, or give its scaling (--mean, --std{', --target-mean, --target-std' * scales_targets})."
        )
    return best


def _of_enough_rows(chosen: Scaling, given: Scaling, rows: int) -> Scaling:
    if chosen != given and rows < FEWEST_TO_SCALE:
        raise UQError(
            f"The scaling would be estimated from {rows} rows, and the saved means and deviations of so few would show them.",
            f"Give at least {FEWEST_TO_SCALE} rows, or the scaling itself (--mean, --std), or scaling='none'.",
        )
    return chosen


def _unexplained(predicted: Tensor, true: Tensor, each_target: bool) -> float:
    """The squared error as a share of the variance: averaged over the targets, or of all the classes together."""
    errors = (predicted - true).square().where(known := ~true.isnan(), 0).sum(0) / known.sum(0).clamp_min(1)
    if each_target:
        return (
            (errors / true.new_tensor(column_statistics(true)[1]).square()).mean().nan_to_num(math.inf).item()
        )
    # Examples of one class have no variance, and are compared with a guess.
    return (errors.sum() / (true.var(0, correction=0).sum().item() or 0.5)).nan_to_num(math.inf).item()


def _best_fitting(errors: dict[Scaling, float], given: Scaling, standard: Scaling, targets: bool) -> Scaling:
    best = min(errors, key=lambda each: errors[each])
    if errors[best] > 1 - _LEAST_EXPLAINED:
        note(
            f"Chose {standard.describe(targets)}: the network fits this table under no scaling, as if it were "
            "untrained. If it is trained, check the order of the columns, or give its scaling."
        )
        return standard
    if errors[given] < 1 - _LEAST_EXPLAINED and errors[best] > _CLEARLY_BETTER * errors[given]:
        best = given
    note(
        f"Chose {best.describe(targets)}, under which the network explains {1 - errors[best]:.0%} of the variance."
    )
    return best


def _table_for(preprocessing: Preprocessing | None, data: Data) -> TablePreprocessing:
    """Tensors have no column names, so they are numbered."""
    if isinstance(preprocessing, TablePreprocessing):
        return preprocessing
    x, y = next(iter(data.batches(2)))
    if not (
        isinstance(x, Tensor) and x.ndim == 2 and x.is_floating_point() and y is not None and y.ndim <= 2
    ):
        raise UQError(
            "scaling='standard' is for tables, with inputs of shape [rows, columns].",
            "Leave it out. To scale only the targets, give target_mean and target_std.",
        )
    return TablePreprocessing(tuple(f"x{number}" for number in range(x.shape[1])))


def _named_statistics(values: Tensor) -> dict[str, Any]:
    return dict(zip(("mean", "std"), column_statistics(values), strict=True))


def column_statistics(values: Tensor) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """A constant column is only centred. Gaps are left out."""
    values = values.cpu().double().reshape(len(values), -1)
    mean, varies = values.nanmean(0), (values - values.nanmedian(0).values).abs().nansum(0) > 0
    std = (values - mean).square().nanmean(0).sqrt().where(varies, 1.0)
    return tuple(mean.nan_to_num().tolist()), tuple(std.tolist())
