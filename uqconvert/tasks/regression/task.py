"""The options of regression, and the fit of its scaling and its noise."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import torch
from torch import Tensor, nn

from uqconvert.data.base import Data
from uqconvert.data.preprocessing import Preprocessing
from uqconvert.data.targets import Numbers, TargetReader
from uqconvert.decisions.guarantees import Guarantees
from uqconvert.engine.draws import LabelledDraws
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.graph.ranges import output_range
from uqconvert.errors import UQError
from uqconvert.messages import note, warn
from uqconvert.options import check_range, option
from uqconvert.tasks.likelihood import TrainingSummary, WiderHead
from uqconvert.tasks.prediction import Prediction
from uqconvert.tasks.regression.distribution import HOW_TO_FIT_NOISE, UNKNOWN_NOISE, aligned, along
from uqconvert.tasks.regression.heads import WiderLayer, head_named
from uqconvert.tasks.regression.likelihood import RegressionLikelihood
from uqconvert.tasks.regression.scorer import RegressionScoring
from uqconvert.tasks.scaling import (
    FEWEST_TO_SCALE,
    SCALING_HELP,
    Scaling,
    choose_scaling,
    column_statistics,
    table_to_scale,
)

_DEFAULT_COMPONENTS = 3
_EPOCHS_FOR_A_NEW_HEAD = 10
# The largest mean and deviation of targets that a new head learns as they are.
_REACH = 3
# In a search for wrong labels, an error adds to the noise as if it were at most this many times the median one.
_LARGEST_ERROR = 10
_ON_TRAINING_RESIDUALS = "the training residuals, so intervals may be too narrow. Validation data (--val, or uq.calibrate) is better."


@dataclass(frozen=True, kw_only=True)
class Regression(RegressionScoring):
    """`outputs` counts the targets."""

    name, implied_by = "regression", ("regression",)
    calibration = "fitted noise"

    tau: float | None = option(
        None, "The precision (1 / variance) of the noise, in the targets' units. Default: fitted.", above=0
    )
    length_scale: float | None = option(
        None, "The prior's length scale, to derive tau by Gal's formula in the fine-tune.", above=0
    )
    source_weight_decay: float | None = option(
        None, "For Gal's formula: the weight_decay that the source was trained with.", above=0
    )
    head: Literal["none", "gaussian", "quantile", "mixture"] = option(
        "none", "Add outputs that learn the noise for each input, in place of one tau."
    )
    components: int = option(_DEFAULT_COMPONENTS, "The Gaussians in a mixture head.", at_least=2, at_most=64)
    scaling: Literal["auto", "standard", "none"] = option("auto", SCALING_HELP)
    target_mean: tuple[float, ...] = option((), "What was subtracted from each target to train the source.")
    target_std: tuple[float, ...] = option((), "What each target was divided by to train the source.")

    # Whether the source returns [batch] and not [batch, 1].
    flat: bool = False
    scaling_settled: bool = False
    # For each target: the noise's standard deviation in the network's units, and calibration's factor on it.
    noise: tuple[float, ...] = ()
    noise_factor: tuple[float, ...] = ()
    # Of a forecast, [batch, steps, series]: the size of the last axis, and calibration's factor along it.
    series: int = 0
    series_factor: tuple[float, ...] = ()
    # For each target: the range that the network's ending implies, in the network's units. None is no limit.
    lowest: tuple[float | None, ...] = ()
    highest: tuple[float | None, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.length_scale is None) != (self.source_weight_decay is None):
            raise UQError(
                "Gal's formula needs length_scale and source_weight_decay.", "Give both, or neither."
            )
        if (self.tau is not None) + (self.length_scale is not None) + (self.head != "none") > 1:
            raise UQError("tau, length_scale and head each set the noise.", "Give only one of them.")
        if self.components != _DEFAULT_COMPONENTS and self.head != "mixture":
            raise UQError("Only a mixture head has components.", "Add head='mixture' (--head mixture).")
        signed = ("target_mean", "lowest", "highest")
        for name in (*signed, "target_std", "noise", "noise_factor", "series_factor"):
            object.__setattr__(self, name, values := tuple(getattr(self, name)))
            if self.outputs and name != "series_factor" and len(values) not in (0, self.outputs):
                raise UQError(
                    f"{name} has {len(values)} values, but the network has {self.outputs} outputs.",
                    "Give one for each.",
                )
            for value in values:
                if value is not None or name not in ("lowest", "highest"):
                    check_range(name, value, **({} if name in signed else {"above": 0}))

    @cached_property
    def likelihood(self) -> RegressionLikelihood:  # type: ignore[override]
        names = (
            "outputs",
            "flat",
            "tau",
            "target_mean",
            "target_std",
            "noise",
            "noise_factor",
            "series_factor",
            "spread_factor",
            "lowest",
            "highest",
        )
        return RegressionLikelihood(
            head=head_named(self.head, self.components), **{name: getattr(self, name) for name in names}
        )

    @property
    def reader(self) -> TargetReader:
        return Numbers(self.outputs)

    @property
    def wider_head(self) -> WiderHead | None:
        return None if self.head == "none" else WiderLayer(self.likelihood.head, self.outputs)

    @property
    def fewest_epochs(self) -> int:
        return _EPOCHS_FOR_A_NEW_HEAD if self.head != "none" and not self.noise else 0

    def for_output(self, output: Tensor) -> Self:
        flat, series = output.ndim == 1, output.shape[2] if output.ndim == 3 else 0
        return replace(self, flat=flat, outputs=1 if flat else output.shape[1], series=series)

    def for_network(self, net: nn.Module, example: Inputs) -> Self:
        ends = output_range(net, example)
        return self if ends is None else self._within(*([*map(_finite, end.tolist())] for end in ends))

    def _within(self, lowest: Sequence[float | None], highest: Sequence[float | None]) -> Self:
        if all(end is None for end in (*lowest, *highest)):
            return replace(self, lowest=(), highest=())
        return replace(self, lowest=tuple(lowest), highest=tuple(highest))

    def _with_range_that_holds(self, batches: Sequence[LabelledDraws]) -> Self:
        """A limit that a target passes is one of the network alone, so intervals must reach beyond it."""
        if not self.lowest:
            return self
        below = above = torch.zeros(self.outputs, dtype=torch.bool)
        for draws, targets in batches:
            mean = self.combine(draws).mean
            targets, limits = aligned(targets, mean), self.likelihood.limits(mean)
            assert limits is not None
            below, above = (
                seen | passed.reshape(len(mean), self.outputs, -1).any(2).any(0).cpu()
                for seen, passed in ((below, targets < limits[0]), (above, targets > limits[1]))
            )
        return self._within(
            *(
                [None if gone else end for end, gone in zip(ends, passed, strict=True)]
                for ends, passed in ((self.lowest, below), (self.highest, above))
            )
        )

    def _targets_in(self, batches: Sequence[LabelledDraws]) -> list[Tensor]:
        return [aligned(y, self.likelihood.split(draws[0].outputs[0])[0]) for draws, y in batches]

    def _require_known(self, batches: Sequence[LabelledDraws]) -> None:
        targets = self._targets_in(batches)
        for (target,) in along(1, targets).isnan().all(1).nonzero()[:1].tolist():
            raise UQError(
                f"Target {target}, counting from 0, has no known value in the {sum(map(len, targets))} "
                "examples that its noise is fitted on.",
                "Add examples in which it was measured.",
            )

    def checked(self, guarantees: Guarantees) -> Guarantees:
        self.axis_of(guarantees.tolerance, self.series)
        return super().checked(guarantees)

    def warn_if_incomplete(self) -> None:
        if not self.likelihood.noise_known:
            warn(f"{UNKNOWN_NOISE}, so the variance has only its epistemic part. {HOW_TO_FIT_NOISE}")

    def _with_fitted_noise(self, batches: Sequence[LabelledDraws]) -> Self:
        if not self.noise:
            self._require_known(batches)
        pairs = zip(
            self.noise or (1.0,) * self.outputs, self.likelihood.likeliest_factors(batches), strict=True
        )
        return replace(self, noise=tuple(std * factor for std, factor in pairs))

    def _with_derived_noise(self, summary: TrainingSummary) -> Self:
        """tau = l^2 (1 - p) / (2 N lambda), where PyTorch's weight decay is 2 lambda."""
        assert self.length_scale is not None and self.source_weight_decay is not None
        if summary.examples is None:
            raise UQError(
                "Gal's formula needs the number of labelled training examples.",
                "Fine-tune on labelled data of a known length, or give tau.",
            )
        tau = self.length_scale**2 * (1 - summary.drop_rate) / (summary.examples * self.source_weight_decay)
        return replace(self, noise=(tau**-0.5,) * self.outputs)

    def with_scaling(
        self, preprocessing: Preprocessing | None, data: Data, network: Callable[[Tensor], Tensor]
    ) -> tuple[Self, Preprocessing | None]:
        table = None if self.scaling_settled else table_to_scale(self.scaling, preprocessing, data)
        if table is None:
            return replace(self, scaling_settled=self.scaling_settled or data.labelled), preprocessing

        def predicted_and_true(scaling: Scaling, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
            outputs = aligned(network(scaling.table.standardise(x)), y)
            return outputs * y.new_tensor(scaling.std or 1.0) + y.new_tensor(scaling.mean or 0.0), y

        chosen = choose_scaling(
            self.scaling, Scaling(table, self.target_mean, self.target_std), data, predicted_and_true
        )
        return replace(
            self, target_mean=chosen.mean, target_std=chosen.std, scaling_settled=True
        ), chosen.table

    def before_training(self, summary: TrainingSummary) -> Self:
        """A posterior needs a likelihood, and a head its unit: the present residuals give both."""
        if self.length_scale is not None:
            return self._with_derived_noise(summary)
        task = self._within_reach(summary)
        return (
            task
            if self.tau is not None or summary.draws is None
            else task._with_fitted_noise(summary.draws())
        )

    def _within_reach(self, summary: TrainingSummary) -> Self:
        """A new head starts near 0 and moves little in a fine-tune, so targets far from that scale are standardised."""
        is_settled = self.scaling == "none" or self.target_mean or self.target_std or self.lowest
        if summary.for_new_head is None or is_settled:
            return self
        targets = self._targets_in(summary.for_new_head())
        mean, std = column_statistics(along(1, targets).T)
        usual = all(
            abs(at) <= _REACH and 1 / _REACH**2 <= by <= _REACH for at, by in zip(mean, std, strict=True)
        )
        if usual or sum(map(len, targets)) < FEWEST_TO_SCALE:
            return self
        note("The new head learns standardised targets. Predictions are in the original units.")
        return replace(self, target_mean=mean, target_std=std, scaling_settled=True)

    def after_training(self, summary: TrainingSummary) -> Self:
        """A head has learnt the error of single draws, which holds their spread too, so it is also rescaled."""
        fitted = self
        if self.length_scale is not None:
            fitted = self._with_derived_noise(summary)
            note(f"Gal's formula gives {fitted._describe_noise()}.")
        elif self.tau is None and summary.draws is not None:
            fitted = self._with_fitted_noise(batches := summary.draws())
            self._warn_if_head_is_constant(batches)
            where = "the validation data." if summary.on_validation_data else _ON_TRAINING_RESIDUALS
            note(f"Fitted {fitted._describe_noise()} on {where}")
            return fitted._with_range_that_holds(batches)
        return fitted._with_range_that_holds(summary.draws()) if self.lowest and summary.draws else fitted

    def _with_fitted_factors(self, batches: Sequence[LabelledDraws]) -> Self:
        targets, series = self.likelihood.calibration_factors(batches)
        return replace(self, noise_factor=targets, series_factor=series)

    def calibrated(self, batches: Sequence[LabelledDraws], quiet: bool = False) -> Self:
        fixed = self.tau is not None or (self.length_scale is not None and bool(self.noise))
        fitted = self if fixed else self._with_fitted_factors(batches)
        if quiet:
            return fitted
        if not fixed:
            self._require_known(batches)
        self._warn_if_head_is_constant(batches)
        if self.length_scale is not None and not fixed:
            warn(
                "Gal's formula needs the training data, so tau is fitted. Pass that data to uq.finetune (--data)."
            )
        noise = fitted._describe_noise()
        if fitted.series_factor:
            noise += f" and a width for each of {len(fitted.series_factor)} series"
        note(f"Kept {noise}, which the options set." if fixed else f"Fitted {noise} on the validation data.")
        return fitted._with_range_that_holds(batches)

    def _warn_if_head_is_constant(self, batches: Sequence[LabelledDraws]) -> None:
        parameters = self.likelihood.split(batches[0].draws[0].outputs[0])[1]
        if self.head != "none" and len(parameters) > 1 and (parameters == parameters[0]).all():
            warn(
                f"The {self.head} head is untrained, so it gives every input the same noise. "
                "Fine-tune on labelled data, with a method that trains weights."
            )

    def _describe_noise(self) -> str:
        if self.head != "none":
            return f"the scale of the {self.head} head"
        taus = self.likelihood.precisions()
        return "tau = " + ", ".join(f"{tau:.4g}" for tau in taus[:8]) + ", ..." * (len(taus) > 8)

    def with_known_noise(self, batches: Sequence[LabelledDraws]) -> Self:
        return self.calibrated(batches, quiet=True)

    def for_label_errors(self, draws: Callable[[], Sequence[LabelledDraws]]) -> Self:
        """Errors in several targets compare only in units of each one's noise, so that is fitted on the data itself."""
        if self.noise_factor or (self.outputs == 1 and self.series < 2):
            return self

        def tamed(batch: LabelledDraws) -> LabelledDraws:
            """One huge error would otherwise widen its target's noise until it hid all the others."""
            mean = self.combine(batch.draws).mean
            errors = aligned(batch.targets, mean) - mean
            most = _LARGEST_ERROR * errors.abs().nanmedian(0).values
            return batch._replace(targets=mean + errors.where(~(most > 0), errors.clamp(-most, most)))

        return replace(self, tau=None)._with_fitted_factors([*map(tamed, draws())])

    def uncalibrated(self) -> Self:
        return replace(self, noise_factor=(), series_factor=(), spread_factor=1.0)

    def for_source(self) -> Self:
        """Noise that was fitted beside the model's own spread is too small for the source."""
        noise = self.noise if self.length_scale is not None else ()
        return replace(self.uncalibrated(), head="none", components=_DEFAULT_COMPONENTS, noise=noise)

    def answer_for_drift(self, prediction: Prediction) -> Tensor:
        """Each target. Of a map or a run of many targets, the mean and the standard deviation."""
        assert prediction.mean is not None
        values, most = prediction.mean.float(), 32
        if values.ndim <= 2 and self.outputs <= most:
            return values.reshape(values.shape[0], -1)
        runs = [run.flatten(1) for run in values.tensor_split(min(values.shape[1], most), 1)]
        return torch.stack([each for run in runs for each in (run.mean(1), run.std(1, correction=0))], 1)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
