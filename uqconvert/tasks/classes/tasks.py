"""The four tasks with classes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

from uqconvert.data.base import Data
from uqconvert.data.preprocessing import Preprocessing
from uqconvert.data.targets import BinaryLabels, ClassIndices, LabelSets, Masks, MaskStacks, TargetReader
from uqconvert.errors import UQError
from uqconvert.options import check_range, option
from uqconvert.tasks.base import Task
from uqconvert.tasks.classes.likelihoods import (
    Bernoulli,
    Categorical,
    PixelBernoulli,
    PixelCategorical,
    SingleBernoulli,
)
from uqconvert.tasks.classes.pixel_labels import PixelLabelScorer
from uqconvert.tasks.classes.scorers import ClassScorer, LabelScorer, PixelScorer
from uqconvert.tasks.classes.temperature import fit_temperature
from uqconvert.tasks.prediction import LabelledDraws
from uqconvert.tasks.scaling import SCALING_HELP, Scaling, choose_scaling, table_to_scale

IGNORE_HELP = "The label of what has none. Default: 255 for pixels, -100 for tokens."


@dataclass(frozen=True, kw_only=True)
class ClassTask(Task):
    temperature: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("temperature", self.temperature, above=0)

    @property
    def likelihood(self) -> Categorical:
        return Categorical(self.name, self.temperature, spread_factor=self.spread_factor)

    @property
    def scorer(self) -> ClassScorer:
        return ClassScorer(self.likelihood)

    def calibrated(self, batches: Sequence[LabelledDraws], quiet: bool = False) -> Self:
        return replace(self, temperature=fit_temperature(self.likelihood, batches, quiet))

    def uncalibrated(self) -> Self:
        return replace(self, temperature=1.0, spread_factor=1.0)

    def _sized(self, output: Tensor, fits: bool) -> Self:
        if fits:
            return replace(self, outputs=output.shape[1] if output.ndim > 1 else 1)
        if output.ndim == 3:
            fitting = "'tokens' for [batch, tokens, classes], 'segmentation' if axis 1 holds the classes, or 'regression'"
        elif output.ndim > 2:
            fitting = "'segmentation' if each pixel has one class, 'multilabel' if the classes may overlap, or 'regression'"
        elif output.ndim == 1 or output.shape[1] == 1:
            fitting = "'binary' or 'regression'"
        else:
            fitting = "'classification', 'multilabel' or 'regression'"
        shape = ", ".join(["batch", *map(str, output.shape[1:])])
        raise UQError(
            f"An output of shape [{shape}] does not fit the {self.name} task.",
            f"Set task (--task) to {fitting}.",
        )


@dataclass(frozen=True, kw_only=True)
class RowClassTask(ClassTask):
    """One whose inputs may be the rows of a table."""

    scaling: Literal["auto", "standard", "none"] = option("auto", SCALING_HELP)
    scaling_settled: bool = False

    def with_scaling(
        self, preprocessing: Preprocessing | None, data: Data, network: Callable[[Tensor], Tensor]
    ) -> tuple[Self, Preprocessing | None]:
        table = None if self.scaling_settled else table_to_scale(self.scaling, preprocessing, data)
        if table is None:
            return self, preprocessing

        def predicted_and_true(scaling: Scaling, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
            probs = self.likelihood.logits(network(scaling.table.standardise(x))[None])[0].softmax(1)
            labels = self.likelihood.labels(y.argmax(1) if y.shape == probs.shape else y.round(), probs)
            return probs.flatten(1), torch.zeros_like(probs).scatter(1, labels[:, None], 1).flatten(1)

        chosen = choose_scaling(
            self.scaling, Scaling(table, (), ()), data, predicted_and_true, scales_targets=False
        )
        return replace(self, scaling_settled=True), chosen.table


@dataclass(frozen=True, kw_only=True)
class Classification(RowClassTask):
    name = "classification"

    @property
    def reader(self) -> TargetReader:
        return ClassIndices(self.outputs)

    def for_output(self, output: Tensor) -> Self:
        return self._sized(output, output.ndim == 2 and output.shape[1] > 1)


@dataclass(frozen=True, kw_only=True)
class Segmentation(ClassTask):
    """Every figure of a prediction is a map."""

    name = "segmentation"
    ignore_index: int = option(255, IGNORE_HELP)

    @property
    def likelihood(self) -> PixelCategorical:
        return PixelCategorical(
            self.name,
            self.temperature,
            1,
            self.outputs == 1,
            self.ignore_index,
            spread_factor=self.spread_factor,
        )

    @property
    def reader(self) -> Masks:
        return Masks(self.outputs, self.ignore_index)

    @property
    def scorer(self) -> PixelScorer:
        return PixelScorer(self.likelihood)

    def for_output(self, output: Tensor) -> Self:
        return self._sized(output, output.ndim > 2)


@dataclass(frozen=True, kw_only=True)
class Multilabel(RowClassTask):
    """With `by_pixel` the output has a map for each label, and the maps may overlap."""

    name = "multilabel"
    by_pixel: bool = False

    @property
    def likelihood(self) -> Categorical:
        kind = PixelBernoulli if self.by_pixel else Bernoulli
        return kind(self.name, self.temperature, spread_factor=self.spread_factor)

    @property
    def reader(self) -> TargetReader:
        return (MaskStacks if self.by_pixel else LabelSets)(self.outputs)

    @property
    def scorer(self) -> ClassScorer:
        return (PixelLabelScorer if self.by_pixel else LabelScorer)(self.likelihood)

    def for_output(self, output: Tensor) -> Self:
        return replace(self._sized(output, output.ndim > 1), by_pixel=output.ndim > 2)


@dataclass(frozen=True, kw_only=True)
class Binary(RowClassTask):
    """One logit."""

    name = "binary"

    @property
    def likelihood(self) -> Categorical:
        return SingleBernoulli(self.name, self.temperature, spread_factor=self.spread_factor)

    @property
    def reader(self) -> TargetReader:
        return BinaryLabels(self.outputs)

    def for_output(self, output: Tensor) -> Self:
        return self._sized(output, output.ndim <= 2 and output[0].numel() == 1)
