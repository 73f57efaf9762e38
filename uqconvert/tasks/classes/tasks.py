"""The four tasks with classes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from uqconvert.data.targets import BinaryLabels, ClassIndices, LabelSets, Masks, TargetReader
from uqconvert.errors import UQError
from uqconvert.options import check_range, option
from uqconvert.tasks.base import Task
from uqconvert.tasks.classes.likelihoods import Bernoulli, Categorical, PixelCategorical, SingleBernoulli
from uqconvert.tasks.classes.scorers import ClassScorer, LabelScorer, PixelScorer
from uqconvert.tasks.classes.temperature import fit_temperature
from uqconvert.tasks.prediction import LabelledDraws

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
            fitting = "'segmentation', if axis 1 holds the classes, or 'regression'"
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
class Classification(ClassTask):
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
class Multilabel(ClassTask):
    name = "multilabel"

    @property
    def likelihood(self) -> Categorical:
        return Bernoulli(self.name, self.temperature, spread_factor=self.spread_factor)

    @property
    def reader(self) -> TargetReader:
        return LabelSets(self.outputs)

    @property
    def scorer(self) -> ClassScorer:
        return LabelScorer(self.likelihood)

    def for_output(self, output: Tensor) -> Self:
        return self._sized(output, output.ndim == 2)


@dataclass(frozen=True, kw_only=True)
class Binary(ClassTask):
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
