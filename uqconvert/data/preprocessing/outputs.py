"""What turns another model's outputs into logits or values, and refuses those that are not of the stated kind."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from uqconvert.data.names import plain
from uqconvert.data.output_columns import named_after, without_identifiers
from uqconvert.data.preprocessing import checks
from uqconvert.data.preprocessing.table import TablePreprocessing
from uqconvert.data.tables import Table, is_row, is_table, read_table
from uqconvert.errors import UQError, brief
from uqconvert.messages import listing

OUTPUT_KINDS = ("logits", "probabilities", "values")
LABEL_COLUMNS = ("label", "labels", "target", "y")
WHICH_COLUMNS = "Leave other columns out (--ignore COLUMN), and name the labels with --target (target=)."
# A cell may have been rounded to two decimals, and many cells' errors mostly cancel.
_ROUNDING, _MOST_ROUNDING, _OVERSHOOT = 0.00501, 0.05, 1e-4
# Beside a probability of 1, float32 tells nothing smaller from zero. All of a row's zeros get at most `_ZEROS_SHARE`.
_LEAST_ZERO, _ZEROS_SHARE = 1e-7, 0.01
# Fewer rows of logits could sum to 1, or lie between 0 and 1, by chance.
_FEWEST_SUMS, _FEWEST_IN_RANGE = 8, 50


@dataclass(frozen=True)
class OutputsPreprocessing(TablePreprocessing):
    """`holds` is the kind of outputs, and `zero` the probability that stands for an exact zero.

    Until it is `sized`, the number of columns is open. Until it is `named`, no table has given them their names.
    """

    kind = "outputs"
    holds: str = "logits"
    multilabel: bool = False
    sized: bool = True
    named: bool = False
    ignored: tuple[str, ...] = ()
    zero: float = _LEAST_ZERO

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.set_fields(self, ignored=checks.column_names("ignored", self.ignored))
        if self.holds not in OUTPUT_KINDS:
            raise checks.invalid("kind of outputs", self.holds, " or ".join(OUTPUT_KINDS))
        if not (checks.is_number(self.zero) and 0 < self.zero < 1):
            raise checks.invalid("zero", self.zero, "a probability above 0")

    @property
    def _independent(self) -> bool:
        return self.multilabel or len(self.columns) == 1

    def __call__(self, rows: Any) -> Tensor:
        """A CSV file, DataFrame, dict, list, array or tensor as float32, [rows, columns]."""
        rows = self.table_or_tensor(rows)
        if isinstance(rows, Table):
            rows = torch.from_numpy(rows.numbers(self.columns_in(rows)))
        width = len(self.columns)
        x = rows if rows.ndim > 1 else rows.reshape(-1, 1) if width == 1 else rows.reshape(1, -1)
        if x.shape[1:] != (width,):
            raise UQError(
                f"The {self.holds} have shape {list(rows.shape)}, and this model takes {width} for each example.",
                "Give one column, for the positive class or the target."
                if width == 1
                else f"Give [examples, {width}].",
            )
        if self.holds == "probabilities":
            self._require_probabilities(x)
        elif self.holds == "logits" and len(x) >= _FEWEST_SUMS and self._sum_to_one(x).all():
            self._refuse_probabilities(x)
        return x

    def table_or_tensor(self, rows: Any, targets: Sequence[str] = ()) -> Table | Tensor:
        if isinstance(rows, Table):
            return rows
        if isinstance(rows, str | PathLike):
            return read_table(Path(rows).expanduser(), (*targets, *self.columns * self.named))
        if is_table(rows) or is_row(rows, self.columns):
            return read_table(rows)
        try:
            return rows.float() if isinstance(rows, Tensor) else torch.from_numpy(np.array(rows, np.float32))
        except (ValueError, TypeError) as error:
            raise UQError(
                f"The {self.holds} are not rows of numbers: {brief(error)}.",
                "Give a table, an array of outputs, or a tuple (outputs, labels).",
            ) from error

    def label_columns(self, table: Table, classes: Collection[str] = ()) -> tuple[str, ...]:
        """Those with a usual name for labels, unless it is that of an output or of one of these `classes`."""
        outputs = set(self.columns if self.named else ())
        for names in (self.columns, classes):
            # Beside a single output, a column y may well hold the labels y and n.
            if len(names) > 1 and all(map(table.has, names)):
                outputs.update(names)
        return tuple(name for name in LABEL_COLUMNS if table.has(name) and name not in map(plain, outputs))

    def others_in(self, table: Table, classes: Collection[str] = ()) -> list[str]:
        """The columns that may be outputs."""
        known = set(map(plain, (*(self.targets or self.label_columns(table, classes)), *self.ignored)))
        return [name for name in table.columns if plain(name) not in known]

    def columns_in(self, table: Table) -> tuple[str, ...]:
        """The table's own names for the outputs, in the model's order. Their position counts only where no name does."""
        others = self.others_in(table)
        found = named_after(others, self.columns)
        if len(found) == len(self.columns):
            return tuple(found[name] for name in self.columns)
        if found or self.named:
            missing = [name for name in self.columns if name not in found]
            raise UQError(
                f"{table.source} has no column for {listing(map(repr, missing))}.",
                f"It has: {listing(table.columns, 30)}.",
            )
        others = without_identifiers(table, others, self.holds)
        if len(others) != len(self.columns):
            raise UQError(
                f"The model takes {len(self.columns)} {self.holds}, and {table.source} has {len(others)}: {listing(others, 30)}.",
                WHICH_COLUMNS,
            )
        return tuple(others)

    def _sum_to_one(self, x: Tensor) -> Tensor:
        """NaN passes, since it is refused or flagged as it is for any model."""
        return ~((x.sum(1) - 1).abs() > min(_ROUNDING * x.shape[1], _MOST_ROUNDING))

    def _require_probabilities(self, x: Tensor) -> None:
        for row, column in ((x < -_OVERSHOOT) | (x > 1 + _OVERSHOOT)).nonzero()[:1].tolist():
            raise UQError(
                f"Example {row}, counting from 0, has {x[row, column]:g} for {self.columns[column]!r}, which is no probability.",
                f"Divide percentages by 100, and give raw scores as 'logits'. {WHICH_COLUMNS}",
            )
        for (row,) in [] if self._independent else (~self._sum_to_one(x)).nonzero()[:1].tolist():
            raise UQError(
                f"The probabilities of example {row}, counting from 0, sum to {x[row].sum():.4g} and not to 1.",
                "Give one column for every class and no others or, if several classes can be true at once, "
                "set task (--task) to 'multilabel'.",
            )

    def _refuse_probabilities(self, x: Tensor) -> None:
        if ((x >= 0) & (x <= 1)).all():
            raise UQError(
                "These logits all lie between 0 and 1, as probabilities do.",
                "Give probabilities to uq.from_outputs('probabilities'), or outputs:probabilities.",
            )

    def fitted_to(self, x: Tensor) -> Self:
        """For a whole data set. An exact zero means less than the outputs can express, as in a vote of 100 trees."""
        if self.holds == "logits" and self._independent and len(x) >= _FEWEST_IN_RANGE:
            self._refuse_probabilities(x)
        if self.holds != "probabilities":
            return self
        values = torch.cat([x, 1 - x]) if self._independent else x
        least = float(values.where(values > 0, 1).min())
        # A power of ten is the same for most samples of the data, and gives no example's value away.
        zero = min(10.0 ** math.floor(math.log10(least / 2)), _ZEROS_SHARE / max(x.shape[1], 2))
        return replace(self, zero=max(zero, _LEAST_ZERO))

    def standardise(self, x: Tensor) -> Tensor:
        if self.holds != "probabilities":
            return x
        return self._log(x) - self._log(1 - x) if self._independent else self._log(x)

    def _log(self, p: Tensor) -> Tensor:
        return p.masked_fill(p <= 0, self.zero).log()

    def describe(self) -> str:
        if not self.sized:
            return f"{self.holds}, as many as the first data has"
        names = f" ({listing(self.columns)})" * self.named
        targets = f"; target {listing(self.targets)}" if self.targets else ""
        return f"{self.holds} in {len(self.columns)} column{'s' * (len(self.columns) > 1)}{names}{targets}"
