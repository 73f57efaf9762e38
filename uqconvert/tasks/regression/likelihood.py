"""The likelihood of regression. Losses are in the network's units, and predictions in the original ones."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from uqconvert.distributed import batch_mean
from uqconvert.engine.draws import Draws, LabelledDraws, narrowed, widened
from uqconvert.errors import UQError
from uqconvert.tasks.likelihood import Likelihood
from uqconvert.tasks.prediction import RegressionPrediction
from uqconvert.tasks.regression.distribution import (
    Mixture,
    Part,
    Predictive,
    aligned,
    along,
    by_target,
    likeliest_factors,
    mean_by_target,
    series_differ,
)
from uqconvert.tasks.regression.heads import Head, NoHead, information

_MOST_TARGETS_WITH_COVARIANCE = 256
# Fitted noise is at least this share of the targets' standard deviation.
_LEAST_NOISE = 1e-4
# With its prior, the variance of Gaussian noise is the sum of squares over this many examples less than there are.
_PRIOR_EXAMPLES = 3


@dataclass(frozen=True, kw_only=True)
class RegressionLikelihood(Likelihood[RegressionPrediction]):
    """The fields are those of the task."""

    outputs: int
    flat: bool
    head: Head
    tau: float | None
    target_mean: tuple[float, ...]
    target_std: tuple[float, ...]
    noise: tuple[float, ...]
    noise_factor: tuple[float, ...]
    series_factor: tuple[float, ...]
    spread_factor: float
    lowest: tuple[float | None, ...]
    highest: tuple[float | None, ...]

    def point_estimate(self, outputs: Tensor) -> Tensor:
        if isinstance(self.head, NoHead):
            return outputs
        return outputs[:, 0] if self.flat else outputs[:, : self.outputs]

    def split(self, outputs: Tensor, axis: int = 1) -> tuple[Tensor, Tensor]:
        """The means, with the targets on `axis`, and the head's parameters, on a further last axis."""
        outputs = widened(outputs if outputs.ndim > axis else outputs[..., None])
        if outputs.shape[axis] == self.outputs:
            return outputs, outputs.new_empty(*outputs.shape, 0)
        raw = outputs.unflatten(axis, (-1, self.outputs)).movedim(axis, -1)
        return raw[..., 0], raw[..., 1:]

    def _by_target(self, values: Sequence[float], default: float, like: Tensor) -> Tensor:
        return by_target(like.new_tensor(values or (default,) * self.outputs), like)

    def _by_series(self, like: Tensor) -> Tensor:
        """Ones, if the last axis has another length than in calibration. No branch decides that, so an export's axis stays open."""
        at, count = torch.arange(like.shape[-1], device=like.device), len(self.series_factor)
        return like.new_tensor((*self.series_factor, 1.0))[at.where(at[-1:] == count - 1, count)]

    def limits(self, mean: Tensor) -> tuple[Tensor, Tensor] | None:
        """The range that the network's ending implies, in original units. It always holds the `mean`."""
        if not self.lowest:
            return None
        shift, scale = (
            self._by_target(self.target_mean, 0.0, mean),
            self._by_target(self.target_std, 1.0, mean),
        )
        least, most = (
            self._by_target([endless if end is None else end for end in ends], endless, mean) * scale + shift
            for ends, endless in ((self.lowest, -math.inf), (self.highest, math.inf))
        )
        return mean.minimum(least), mean.maximum(most)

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
        means, parameters = self.split(outputs)
        typical, residuals = self._typical_noise(means), self._in_network_units(targets, means) - means
        known = ~aligned(targets, means).isnan()
        # A NaN that is only masked afterwards would still reach the gradients.
        return self.head.noise(parameters).scaled(typical).loss(residuals.where(known, 0), typical) * known

    def loss(self, outputs: Tensor, targets: Tensor, class_weights: Tensor | None = None) -> Tensor:
        """Summed over the targets, and averaged over the examples and positions that have them."""
        return batch_mean(self._losses(outputs, targets).sum(), (~targets.isnan()).sum() / self.outputs)

    def validation_loss(self, drop_in: Tensor, targets: Tensor) -> Tensor:
        """The mean squared error, in the targets' own units."""
        return (drop_in - aligned(targets, drop_in)).square().nanmean()

    def total_nll(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._losses(outputs, targets).sum()

    def divergence(
        self, outputs: Tensor, teacher: Tensor, class_weights: Tensor | None = None, softening: float = 1.0
    ) -> Tensor:
        """A teacher without a head teaches only the means."""
        means, parameters = self.split(outputs)
        taught_means, taught = self.split(teacher)
        gaps = ((means - taught_means) / self._typical_noise(means)).square() / 2
        if taught.shape[-1]:
            gaps = gaps + (parameters - taught).square().mean(-1)
        return batch_mean(gaps.sum(), gaps.numel() / self.outputs)

    def curvature(self, outputs: Tensor) -> Tensor:
        """With a head the Hessian depends on the targets, so this is its expectation under the model."""
        means, parameters = self.split(outputs)
        typical = self._typical_noise(means).flatten()
        if isinstance(self.head, NoHead):
            return (means[:, 0].numel() / typical.square()).diag()
        raw = torch.cat([means[..., None], parameters], -1).movedim(1, -2).flatten(0, -3)
        return information(self.head, raw, typical)

    @property
    def noise_known(self) -> bool:
        return bool(self.tau or self.noise or self.noise_factor)

    def _mixture(self, draws: Iterable[Draws]) -> Mixture:
        """The mixture of the draws, before calibration's factor on its width."""
        head, parts, typical = self.head, [], None
        for chunk in draws:
            (means, parameters), blur = self.split(chunk.outputs, 2), None
            if chunk.spread is not None:
                blur, variances = self.split(chunk.spread.variance()[None], 2)
                parameters = head.averaged(parameters, variances)
            typical = self._typical_noise(means[0]) if typical is None else typical
            parts.append(Part(chunk.weight, means, head.noise(parameters).scaled(typical), blur))
        return Mixture(parts)

    def combine(self, draws: Iterable[Draws]) -> RegressionPrediction:
        chunks = list(narrowed(draws, self.spread_factor))
        mixture = self._mixture(chunks)
        like = mixture.parts[0].means[0]
        if self.noise_factor:
            mixture = mixture.scaled(self._by_target(self.noise_factor, 1.0, like))
        if self.series_factor:
            mixture = mixture.scaled(self._by_series(like))
        shift, scale = (
            self._by_target(self.target_mean, 0.0, like),
            self._by_target(self.target_std, 1.0, like),
        )
        result = Predictive(mixture, shift, scale, self.flat, self.noise_known)
        mean = result.in_original_units(mixture.mean)
        epistemic = mixture.epistemic * scale.square()
        aleatoric = mixture.aleatoric * scale.square() if self.noise_known else torch.zeros_like(epistemic)
        variance = aleatoric + epistemic
        return RegressionPrediction(
            result.shaped(aleatoric),
            result.shaped(epistemic),
            mean=mean,
            variance=result.shaped(variance),
            covariance=self._covariance(chunks, mixture, scale, variance),
            distribution=replace(result, limits=self.limits(mean)),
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

    def drop_in(self, prediction: RegressionPrediction) -> Tensor:
        return prediction.mean

    def without_noise(self, outputs: Tensor) -> Tensor:
        return self.combine([Draws(outputs[None])]).mean

    def _with_targets(self, batches: Sequence[LabelledDraws]) -> list[tuple[Mixture, Tensor]]:
        mixtures = ((self._mixture(narrowed(draws, self.spread_factor)), y) for draws, y in batches)
        return [(each, self._in_network_units(y, each.mean)) for each, y in mixtures]

    def likeliest_factors(self, batches: Sequence[LabelledDraws]) -> tuple[float, ...]:
        return tuple(self._likeliest(self._with_targets(batches), 1, cautious=False).tolist())

    def calibration_factors(
        self, batches: Sequence[LabelledDraws]
    ) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """A factor on the noise for each target and, where they clearly differ, for each series on a third axis."""
        pairs = self._with_targets(batches)

        def scaled(factors: Tensor, axis: int) -> list[tuple[Mixture, Tensor]]:
            return [(each.scaled(by_target(factors, y, axis)), y) for each, y in pairs]

        factors, shapes = self._likeliest(pairs, 1), {y.shape[2:] for _, y in pairs}
        if len(shapes) > 1 or len(shapes.pop()) != 1:
            return tuple(factors.tolist()), ()
        pooled = scaled(factors, 1)
        if not series_differ(
            [(y - each.mean) / (each.aleatoric + each.epistemic).sqrt() for each, y in pooled]
        ):
            return tuple(factors.tolist()), ()
        series = self._likeliest(pooled, 2, cautious=False)
        # The first fit saw little but the largest series.
        factors = self._likeliest(scaled(series, 2), 1)
        return tuple(factors.tolist()), tuple(float(f"{each:.4g}") for each in series.tolist())

    def _likeliest(self, pairs: Sequence[tuple[Mixture, Tensor]], axis: int, cautious: bool = True) -> Tensor:
        """`cautious` adds a prior against small noise, which a few lucky examples would otherwise give."""
        targets = [y for _, y in pairs]
        counts = (~along(axis, targets).isnan()).sum(1)
        centre = by_target(mean_by_target(targets, targets, axis), targets[0], axis)
        spread = mean_by_target([(y - centre).square() for y in targets], targets, axis).sqrt()
        current = spread.new_tensor(
            self.noise_factor if self.noise_factor and axis == 1 else (1.0,) * len(spread)
        )
        floor = _LEAST_NOISE * spread.where(spread > 0, 1.0)
        weight = (_PRIOR_EXAMPLES / counts).clamp_max(0.25) * cautious

        def penalty(factors: Tensor) -> Tensor:
            # A noise that is known may be exceeded freely, but nothing pushes it up.
            return -weight * (factors.clamp_max(1) if self.noise else factors).log()

        factors = likeliest_factors(pairs, current, floor, penalty, axis).where(counts > 0, current)
        if not factors.isfinite().all():
            raise UQError(
                "The noise cannot be fitted, since the predictions or the targets are not finite.",
                "Look for huge values in the data.",
            )
        return factors

    def usual_noise(self, like: Tensor) -> Tensor:
        """The noise's standard deviation over the whole data, in original units, to broadcast against `like`."""
        stds = self._typical_noise(like) * self._by_target(self.noise_factor, 1.0, like)
        stds = stds * self._by_target(self.target_std, 1.0, like)
        return stds * self._by_series(like) if self.series_factor and like.ndim == 3 else stds

    def precisions(self) -> list[float]:
        """tau for each target, in its original units."""
        return (self.usual_noise(torch.empty(0, 0, dtype=torch.float64)) ** -2).tolist()
