"""Regression: each draw gives a mean for every target, and the noise around it is one precision or a head."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor, nn

from uqconvert.data.base import Data
from uqconvert.data.preprocessing import Preprocessing, TablePreprocessing
from uqconvert.distributed import batch_mean
from uqconvert.errors import UQError
from uqconvert.messages import note, warn
from uqconvert.options import check_range, option
from uqconvert.tasks.base import Evidence, Held, Task
from uqconvert.tasks.categorical import widened
from uqconvert.tasks.classes import pixel_sample
from uqconvert.tasks.prediction import Draws, Prediction
from uqconvert.tasks.regression_distribution import (
    HOW_TO_FIT_NOISE,
    UNKNOWN_NOISE,
    Mixture,
    Part,
    Predictive,
    aligned,
    by_target,
    likeliest_factors,
    mean_by_target,
)
from uqconvert.tasks.regression_heads import Head, check_layer, head_named, information, start_layer
from uqconvert.tasks.regression_scaling import Scaling, choose_scaling, table_for

INTERVAL_LEVEL = 0.95
_DEFAULT_COMPONENTS = 3
_SCORES_KEPT_PER_EXAMPLE = 1024
_EPOCHS_FOR_A_NEW_HEAD = 10
_MOST_TARGETS_WITH_COVARIANCE = 256
# Fitted noise is at least this share of the targets' standard deviation.
_LEAST_NOISE = 1e-4
_ON_TRAINING_RESIDUALS = "the training residuals, so intervals may be too narrow. Validation data (--val, or uq.calibrate) is better."


@dataclass(kw_only=True)
class Regression(Task):
    """`outputs` counts the targets. Losses are in the network's units, predictions in the original ones."""

    name = "regression"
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
    scaling: Literal["auto", "standard", "none"] = option(
        "auto", "Whether to standardise a table's inputs and targets. auto keeps what the network fits best."
    )
    target_mean: tuple[float, ...] = option((), "What was subtracted from each target to train the source.")
    target_std: tuple[float, ...] = option((), "What each target was divided by to train the source.")

    # Whether the source returns [batch] and not [batch, 1].
    flat: bool = False
    scaling_settled: bool = False
    # For each target: the noise's standard deviation in the network's units, and calibration's factor on it.
    noise: tuple[float, ...] = ()
    noise_factor: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self.noise, self.noise_factor = tuple(self.noise), tuple(self.noise_factor)
        if (self.length_scale is None) != (self.source_weight_decay is None):
            raise UQError(
                "Gal's formula needs length_scale and source_weight_decay.", "Give both, or neither."
            )
        if (self.tau is not None) + (self.length_scale is not None) + (self.head != "none") > 1:
            raise UQError("tau, length_scale and head each set the noise.", "Give only one of them.")
        if self.components != _DEFAULT_COMPONENTS and self.head != "mixture":
            raise UQError("Only a mixture head has components.", "Add head='mixture' (--head mixture).")
        self._check_values_by_target()

    def _check_values_by_target(self) -> None:
        for name in ("target_mean", "target_std", "noise", "noise_factor"):
            values = getattr(self, name)
            if self.outputs and len(values) not in (0, self.outputs):
                raise UQError(
                    f"{name} has {len(values)} values, but the network has {self.outputs} outputs.",
                    "Give one for each.",
                )
            for value in values:
                check_range(name, value, **({} if name == "target_mean" else {"above": 0}))

    def accept(self, output: Tensor) -> None:
        self.flat = output.ndim == 1
        self.outputs = 1 if self.flat else output.shape[1]
        self._check_values_by_target()

    @property
    def _head(self) -> Head:
        return head_named(self.head, self.components)

    def head_width(self) -> int | None:
        return None if self.head == "none" else self.outputs * (1 + len(self._head.start()))

    def fewest_epochs(self) -> int:
        return _EPOCHS_FOR_A_NEW_HEAD if self.head != "none" and not self.noise else 0

    def start_head(self, old: nn.Module, new: nn.Module) -> None:
        start_layer(old, new, self._head, self.outputs)

    def check_head(self, layer: nn.Module, run: Callable[[], Tensor]) -> None:
        check_layer(layer, run, self.outputs)

    def point_estimate(self, outputs: Tensor) -> Tensor:
        if self.head == "none":
            return outputs
        return outputs[:, 0] if self.flat else outputs[:, : self.outputs]

    def _split(self, outputs: Tensor, axis: int = 1) -> tuple[Tensor, Tensor]:
        """The means, with the targets on `axis`, and the head's parameters, on a further last axis."""
        outputs = widened(outputs if outputs.ndim > axis else outputs[..., None])
        if outputs.shape[axis] == self.outputs:
            return outputs, outputs.new_empty(*outputs.shape, 0)
        raw = outputs.unflatten(axis, (-1, self.outputs)).movedim(axis, -1)
        return raw[..., 0], raw[..., 1:]

    def _by_target(self, values: Sequence[float], default: float, like: Tensor) -> Tensor:
        return by_target(like.new_tensor(values or (default,) * self.outputs), like)

    def _typical_noise(self, like: Tensor) -> Tensor:
        """The standard deviation that the likelihood uses. While it is unknown, 1: a squared error."""
        if self.tau is None:
            return self._by_target(self.noise, 1.0, like)
        return self.tau**-0.5 / self._by_target(self.target_std, 1.0, like)

    def _in_network_units(self, targets: Tensor, like: Tensor) -> Tensor:
        targets = aligned(targets, like)
        if not self.target_mean and not self.target_std:
            return targets
        return (targets - self._by_target(self.target_mean, 0.0, like)) / self._by_target(
            self.target_std, 1.0, like
        )

    def _losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        means, parameters = self._split(outputs)
        typical, residuals = self._typical_noise(means), self._in_network_units(targets, means) - means
        return self._head.noise(parameters).scaled(typical).loss(residuals, typical)

    def loss(self, outputs: Tensor, targets: Tensor, class_weights: Tensor | None = None) -> Tensor:
        """Summed over the targets, and averaged over examples and positions."""
        losses = self._losses(outputs, targets)
        return batch_mean(losses.sum(), losses.numel() / self.outputs)

    def total_nll(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._losses(outputs, targets).sum()

    def divergence(self, outputs: Tensor, teacher: Tensor, class_weights: Tensor | None = None) -> Tensor:
        """A teacher without a head teaches only the means."""
        means, parameters = self._split(outputs)
        taught_means, taught = self._split(teacher)
        gaps = ((means - taught_means) / self._typical_noise(means)).square() / 2
        if taught.shape[-1]:
            gaps = gaps + (parameters - taught).square().mean(-1)
        return batch_mean(gaps.sum(), gaps.numel() / self.outputs)

    def curvature(self, outputs: Tensor) -> Tensor:
        """With a head the Hessian depends on the targets, so this is its expectation under the model."""
        means, parameters = self._split(outputs)
        typical = self._typical_noise(means).flatten()
        if self.head == "none":
            return (means[:, 0].numel() / typical.square()).diag()
        raw = torch.cat([means[..., None], parameters], -1).movedim(1, -2).flatten(0, -3)
        return information(self._head, raw, typical)

    @property
    def noise_known(self) -> bool:
        return bool(self.tau or self.noise or self.noise_factor)

    def warn_if_incomplete(self) -> None:
        if not self.noise_known:
            warn(f"{UNKNOWN_NOISE}, so the variance has only its epistemic part. {HOW_TO_FIT_NOISE}")

    def _mixture(self, draws: Iterable[Draws]) -> Mixture:
        """Without calibration's factor."""
        head, parts, typical = self._head, [], None
        for chunk in draws:
            (means, parameters), blur = self._split(chunk.outputs, 2), None
            if chunk.spread is not None:
                blur, variances = self._split(chunk.spread.variance()[None], 2)
                parameters = head.averaged(parameters, variances)
            typical = self._typical_noise(means[0]) if typical is None else typical
            parts.append(Part(chunk.weight, means, head.noise(parameters).scaled(typical), blur))
        return Mixture(parts)

    def combine(self, draws: Iterable[Draws]) -> Prediction:
        chunks = list(draws)
        mixture = self._mixture(chunks)
        like = mixture.parts[0].means[0]
        if self.noise_factor:
            mixture = mixture.scaled(self._by_target(self.noise_factor, 1.0, like))
        shift, scale = (
            self._by_target(self.target_mean, 0.0, like),
            self._by_target(self.target_std, 1.0, like),
        )
        result = Predictive(mixture, shift, scale, self.flat, self.noise_known)
        epistemic = mixture.epistemic * scale.square()
        aleatoric = mixture.aleatoric * scale.square() if self.noise_known else torch.zeros_like(epistemic)
        variance = aleatoric + epistemic
        return Prediction(
            result.shaped(aleatoric),
            result.shaped(epistemic),
            mean=result.in_original_units(mixture.mean),
            variance=result.shaped(variance),
            covariance=self._covariance(chunks, mixture, scale, variance),
            distribution=result,
        )

    def _covariance(
        self, chunks: list[Draws], mixture: Mixture, scale: Tensor, variance: Tensor
    ) -> Tensor | None:
        """Given a draw the targets' noise is independent, so only the means add to the off-diagonal."""
        if variance.ndim > 2 or self.outputs > _MOST_TARGETS_WITH_COVARIANCE:
            return None
        if self.outputs == 1:
            return variance[..., None]
        with torch.autocast(variance.device.type, enabled=False):
            total = mixture.covariance_of_means()
        for chunk in chunks:
            if chunk.spread is not None:
                within = chunk.spread.covariance()[:, : self.outputs, : self.outputs]
                total = total + within * (chunk.weight / mixture.total_weight)
        diagonal = torch.eye(self.outputs, device=variance.device).bool()
        return torch.where(diagonal, variance[..., None], total * scale[:, None] * scale)

    def drop_in(self, prediction: Prediction) -> Tensor:
        return prediction.mean

    def without_noise(self, outputs: Tensor) -> Tensor:
        return self.combine([Draws(outputs[None])]).mean

    def measure(self, prediction: Prediction, targets: Tensor | None) -> dict[str, Tensor]:
        """Each figure is an example's mean over its targets. Those that need an unknown noise are NaN."""
        figures = {"epistemic": prediction.epistemic, "variance": prediction.variance}
        if targets is not None:
            targets = aligned(targets, prediction.mean)
            figures["squared_error"] = (prediction.mean - targets).square()
            figures |= dict.fromkeys(("nll", "coverage", "width"), torch.full_like(targets, math.nan))
        if targets is not None and self.noise_known:
            assert prediction.distribution is not None
            low, high = prediction.interval(INTERVAL_LEVEL)
            figures["nll"] = -prediction.distribution.log_prob(targets)
            figures["coverage"], figures["width"] = ((low <= targets) & (targets <= high)).float(), high - low
        return {name: values.reshape(len(values), -1).mean(1) for name, values in figures.items()}

    def unfamiliarity(self, prediction: Prediction) -> Tensor:
        shares = prediction.epistemic.reshape(len(prediction.mean), self.outputs, -1).mean(2)
        return (shares / shares.new_tensor(self.target_std or (1.0,)).square()).mean(1)

    def nonconformity(self, prediction: Prediction, targets: Tensor) -> Tensor:
        scores = (
            (aligned(targets, prediction.mean) - prediction.mean).abs() / prediction.variance.sqrt()
        ).flatten(0)
        return scores[pixel_sample(len(scores), max(len(targets), 1) * _SCORES_KEPT_PER_EXAMPLE)]

    def prediction_set(self, prediction: Prediction, bound: float) -> tuple[Tensor, Tensor]:
        """The ends of an interval for each target."""
        reach = bound * prediction.variance.sqrt()
        return prediction.mean - reach, prediction.mean + reach

    def summarise(self, measures: dict[str, Tensor]) -> dict[str, float]:
        means = {name: values.double().mean().item() for name, values in measures.items()}
        if "squared_error" not in means:
            return means
        scores = {name: means[name] for name in ("nll", "coverage", "width", "epistemic")}
        return {"rmse": math.sqrt(means["squared_error"]), **scores}

    def thin(self, draws: Iterable[Draws], targets: Tensor) -> Held:
        """Of dense outputs, only some positions."""
        chunks = list(draws)
        means = self._split(chunks[0].outputs[0])[0]
        kept = pixel_sample(math.prod(means.shape[2:]))
        if len(kept) == math.prod(means.shape[2:]):
            return chunks, targets
        thinned = []
        for chunk in chunks:
            outputs = chunk.sampled().flatten(3)[..., kept]
            thinned.append(Draws(outputs, chunk.weight * len(chunk.outputs) / len(outputs)))
        return thinned, aligned(targets, means).flatten(2)[..., kept]

    def _likeliest_factors(self, held: Sequence[Held]) -> tuple[float, ...]:
        mixtures = [self._mixture(draws) for draws, _ in held]
        targets = [self._in_network_units(y, each.mean) for each, (_, y) in zip(mixtures, held, strict=True)]
        centre = by_target(mean_by_target(targets), targets[0])
        spread = mean_by_target([(y - centre).square() for y in targets]).sqrt()
        current = spread.new_tensor(self.noise_factor or (1.0,) * self.outputs)
        floor = _LEAST_NOISE * spread.where(spread > 0, 1.0)
        factors = likeliest_factors(list(zip(mixtures, targets, strict=True)), current, floor)
        if not factors.isfinite().all():
            raise UQError(
                "The noise cannot be fitted, since the predictions or the targets are not finite.",
                "Look for NaN or huge values in the data.",
            )
        return tuple(factors.tolist())

    def _refit_noise(self, held: Sequence[Held]) -> None:
        before = self.noise or (1.0,) * self.outputs
        self.noise = tuple(
            std * factor for std, factor in zip(before, self._likeliest_factors(held), strict=True)
        )

    def _derive_noise(self, evidence: Evidence) -> None:
        """tau = l^2 (1 - p) / (2 N lambda), where PyTorch's weight decay is 2 lambda."""
        assert self.length_scale is not None and self.source_weight_decay is not None
        if evidence.examples is None:
            raise UQError(
                "Gal's formula needs the number of labelled training examples.",
                "Fine-tune on labelled data of a known length, or give tau.",
            )
        tau = self.length_scale**2 * (1 - evidence.drop_rate) / (evidence.examples * self.source_weight_decay)
        self.noise = (tau**-0.5,) * self.outputs

    def settle_scaling(
        self, preprocessing: Preprocessing | None, data: Data, network: Callable[[Tensor], Tensor]
    ) -> Preprocessing | None:
        is_table = isinstance(preprocessing, TablePreprocessing)
        applies = not self.scaling_settled and (
            self.scaling == "standard" or (self.scaling == "auto" and is_table)
        )
        if applies and data.labelled:
            given = Scaling(table_for(preprocessing, data), self.target_mean, self.target_std)
            chosen = choose_scaling(self.scaling, given, data, network)
            preprocessing, self.target_mean, self.target_std = chosen.table, chosen.mean, chosen.std
        elif applies:
            warn(
                "Data without targets cannot settle the scaling, so the network gets these rows as they are."
            )
        self.scaling_settled |= data.labelled
        return preprocessing

    def before_training(self, evidence: Evidence) -> None:
        """A posterior needs a likelihood, and a head its unit: the present residuals give both."""
        if self.length_scale is not None:
            self._derive_noise(evidence)
        elif self.tau is None and evidence.draws is not None:
            self._refit_noise(evidence.draws())

    def after_training(self, evidence: Evidence) -> None:
        """A head has learnt the error of single draws, which holds their spread too, so it is also rescaled."""
        if self.length_scale is not None:
            self._derive_noise(evidence)
            note(f"Gal's formula gives {self._describe_noise()}.")
        elif self.tau is None and evidence.draws is not None:
            self._refit_noise(held := evidence.draws())
            self._warn_if_head_is_constant(held)
            where = "the validation data." if evidence.unseen else _ON_TRAINING_RESIDUALS
            note(f"Fitted {self._describe_noise()} on {where}")

    def calibrate(self, held: Sequence[Held], quiet: bool = False) -> None:
        fixed = self.tau is not None or (self.length_scale is not None and bool(self.noise))
        if not fixed:
            self.noise_factor = self._likeliest_factors(held)
        if quiet:
            return
        self._warn_if_head_is_constant(held)
        if self.length_scale is not None and not fixed:
            warn(
                "Gal's formula needs the training data, so tau is fitted. Pass that data to uq.finetune (--data)."
            )
        noise = self._describe_noise()
        note(f"Kept {noise}, which the options set." if fixed else f"Fitted {noise} on the validation data.")

    def _warn_if_head_is_constant(self, held: Sequence[Held]) -> None:
        parameters = self._split(held[0][0][0].outputs[0])[1]
        if self.head != "none" and len(parameters) > 1 and (parameters == parameters[0]).all():
            warn(
                f"The {self.head} head is untrained, so it gives every input the same noise. "
                "Fine-tune on labelled data, with a method that trains weights."
            )

    def _describe_noise(self) -> str:
        if self.head != "none":
            return f"the scale of the {self.head} head"
        like = torch.empty(0, 0, dtype=torch.float64)
        stds = self._typical_noise(like) * self._by_target(self.noise_factor, 1.0, like)
        taus = (stds * self._by_target(self.target_std, 1.0, like)) ** -2
        return "tau = " + ", ".join(f"{tau:.4g}" for tau in taus[:8].tolist()) + ", ..." * (len(taus) > 8)

    def uncalibrated(self) -> Self:
        return replace(self, noise_factor=())

    def for_source(self) -> Self:
        """Noise that was fitted beside the model's own spread is too small for the source."""
        noise = self.noise if self.length_scale is not None else ()
        return replace(self, head="none", components=_DEFAULT_COMPONENTS, noise=noise, noise_factor=())
