"""What turns the rows of a table into a model's input."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from uqconvert.data.preprocessing import checks
from uqconvert.data.preprocessing.base import Preprocessing, random_values
from uqconvert.data.tables import Table, is_row, is_table, read_parts, read_table
from uqconvert.errors import UQError, brief
from uqconvert.messages import listing


@dataclass(frozen=True)
class TablePreprocessing(Preprocessing):
    """A table's input columns in the model's order, its target columns, and the inputs' scaling."""

    kind = "table"
    columns: tuple[str, ...]
    targets: tuple[str, ...] = ()
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        checks.set_fields(
            self,
            columns=checks.column_names("columns", self.columns),
            targets=checks.column_names("targets", self.targets),
        )
        names = self.columns + self.targets
        if not self.columns or len(set(names)) < len(names):
            raise checks.invalid("columns", names, "at least one input column, and no name twice")
        if self.mean is not None or self.std is not None:
            mean, std = 0.0 if self.mean is None else self.mean, 1.0 if self.std is None else self.std
            mean, std = checks.mean_and_std(mean, std, len(self.columns), "column")
            checks.set_fields(self, mean=mean, std=std)

    @classmethod
    def of(cls, settings: dict[str, Any], assets: Mapping[str, bytes]) -> Self:
        return cls(**{"columns": (), **checks.known_settings(settings, cls)})

    def read(self, paths: Sequence[Path]) -> Iterator[tuple[str, Tensor]]:
        for path in paths:
            for part, rows in self.parts(path):
                yield from ((f"{path}:{at + 1}", row) for at, row in zip(part.positions, rows, strict=True))

    def parts(self, data: Any) -> Iterator[tuple[Table, Tensor]]:
        """A table, some thousands of rows at a time, with the inputs in those rows."""
        columns: Sequence[str] = ()
        for part in read_parts(data, self.columns):
            columns = columns or self.columns_in(part)
            yield part, self(part.numbers(columns))

    def columns_in(self, table: Table) -> tuple[str, ...]:
        """The table's names for the inputs, in the model's order."""
        return self.columns

    def is_row(self, data: Any) -> bool:
        """Whether it is a Series whose index names its cells. For a model of one input, it may be a column instead."""
        return is_row(
            data, self.columns if len(self.columns) == 1 else map(str, getattr(data, "keys", tuple)())
        )

    def example(self) -> Tensor:
        return random_values(len(self.columns))

    def __call__(self, rows: Any) -> Tensor:
        """A table or its file, one of its rows, an array or a tensor as unscaled float32, [rows, columns]."""
        if isinstance(rows, str | PathLike) or is_table(rows) or self.is_row(rows):
            return torch.from_numpy(read_table(rows, self.columns).numbers(self.columns))
        remedy = f"Give rows of {len(self.columns)} numbers: {listing(self.columns)}."
        try:
            x = rows.float() if isinstance(rows, Tensor) else torch.from_numpy(np.array(rows, np.float32))
        except (ValueError, TypeError) as error:
            raise UQError(f"The rows are not numbers: {brief(error)}.", remedy) from error
        if x.ndim < 2:
            x = x.reshape(-1, 1) if len(self.columns) == 1 else x.reshape(1, -1)
        if x.shape[1:] != (len(self.columns),):
            raise UQError(f"The rows have shape {list(x.shape)}.", remedy)
        for row, column in (~x.isfinite()).nonzero()[:1].tolist():
            raise UQError(f"Row {row}, column {self.columns[column]!r}, is not a finite number.", remedy)
        return x

    def wrong_count(self, width: int) -> UQError:
        extra = len(self.columns) > width
        return UQError(
            f"The network takes {width} inputs, but the table has {len(self.columns)} beside its target: {listing(self.columns, 60)}.",
            "Leave out identifiers and the like with --ignore COLUMN, or name the inputs in preprocessing={'columns': [...]}."
            if extra
            else "Add the missing columns, in the order that the network was trained with.",
        )

    def standardise(self, x: Tensor) -> Tensor:
        if self.mean is None or self.std is None:
            return x
        if x.shape[-1:] != (len(self.columns),):
            raise UQError(
                f"The inputs have shape {list(x.shape)}.",
                f"Give rows of {len(self.columns)} numbers: {listing(self.columns)}.",
            )
        x = x if x.is_floating_point() else x.float()
        return (x - x.new_tensor(self.mean)) / x.new_tensor(self.std)

    def in_original_units(self, x: Tensor) -> Tensor:
        return x if self.mean is None else x * x.new_tensor(self.std) + x.new_tensor(self.mean)

    def describe(self) -> str:
        scaling = "unscaled" if self.mean is None else "standardised"
        targets = f"; target {listing(self.targets)}" if self.targets else ""
        return f"{len(self.columns)} columns ({listing(self.columns)}), {scaling}{targets}"
