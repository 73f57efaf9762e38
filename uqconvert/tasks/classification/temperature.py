"""Fit a temperature, and class offsets where the evidence is clear, under priors that a few examples cannot move far."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import scipy
import torch
from torch import Tensor

from uqconvert.data.targets import has_fractions
from uqconvert.engine.draws import Draws, LabelledDraws, narrowed, widened
from uqconvert.messages import note, warn
from uqconvert.metrics import mean
from uqconvert.tasks.classification.likelihood import IGNORED, Bernoulli, Categorical
from uqconvert.tasks.likelihood import minimise_positive

_TEMPERATURES = (0.05, 50.0)
# An NLL above this share of a guess's means that the outputs say next to nothing about the labels.
_NEAR_GUESSING = 0.98
# Outputs whose root mean square about their mean is under the first may be scores, such as cosines, and not logits.
# A trained network's logits have about the second. Under the third, the outputs differ by rounding alone.
_SIZE_OF_SCORES, _SIZE_OF_LOGITS, _LEAST_SIZE = 0.5, 2.0, 1e-5
# The log of the Bayes factor that is clear evidence: 20 to 1.
_CLEAR = 3.0
# Offsets come in over this much more evidence. A jump would decide between levels of noise, or against the source.
_RAMP = 3.0
# They must also gain this share of the NLL. Data that is collected in lots has quirks, and in a large sample those are clear.
_WORTHWHILE = 0.05
_OFFSET_WIDTHS = torch.tensor([0.125, 0.25, 0.5, 1.0, 2.0], dtype=torch.float64)
_LEFT_OUT, _STEP = -1e4, 0.01


class _Prior(NamedTuple):
    """A Gaussian on log T, with one width below `usual` and one above. `zero` is the output that stands for even odds.

    Too low a temperature costs far more than too high a one, and trained networks often need 2 or 3, so by
    default it is tight below 1 and wide above.
    """

    usual: float = 1.0
    sharper: float = 0.3
    softer: float = 0.7
    cost: float = 0.0
    zero: float = 0.0

    @property
    def bounds(self) -> tuple[float, float]:
        return self.usual * _TEMPERATURES[0], self.usual * _TEMPERATURES[1]

    def energy_and_slope(self, temperature: float) -> tuple[float, float]:
        gap, width = (
            math.log(temperature / self.usual),
            self.softer if temperature > self.usual else self.sharper,
        )
        return self.cost + (gap / width) ** 2 / 2, gap / width**2


class _Fit(NamedTuple):
    energy: float
    temperature: float
    prior: _Prior
    offsets: Tensor | float = 0.0

    @property
    def shift(self) -> Tensor | float:
        """All that is added to the outputs once they are divided."""
        return self.offsets - self.prior.zero / self.temperature


def fit_temperature(
    likelihood: Categorical, batches: Sequence[LabelledDraws], quiet: bool, offsets: int = 0
) -> tuple[float, tuple[float, ...]]:
    """The temperature, and either no offsets or that many. Their NLL is never above that of the outputs as they are."""
    data = _Data(likelihood, batches, offsets)
    has_errors = not all(part.has_no_errors() for part in data.parts)
    fits = [data.at(1.0, _Prior()), *map(data.best, [_Prior()] * has_errors + data.priors_of_scores())]
    fit = min(fits, key=lambda each: each.energy)
    if not has_errors and fit is fits[0]:
        if not quiet:
            warn(
                "No temperature was fitted: with no errors in the validation data that tunes it, it would fall to zero. "
                "Use more, or unseen, data."
            )
        return 1.0, ()
    if offsets and has_errors:
        fit = data.with_offsets(fit)
    shift = torch.zeros(offsets, dtype=torch.float64) + fit.shift
    has_offsets = bool(shift.any())
    if not quiet:
        if has_offsets:
            note(
                "The model's probabilities do not fit the mix of classes in the validation data, so offsets were fitted."
            )
        # Offsets alone beat a uniform guess, so they have to beat one that knows the mix.
        guess = data.entropy_of_mix() if has_offsets else math.log(data.parts[0].classes)
        if data.nll(fit) > _NEAR_GUESSING * guess:
            warn(
                "The model is barely better than a guess on the validation data, so the temperature fitted to it "
                "may flatten every prediction. Check the labels, their class order and the preprocessing, and "
                "calibrate again."
            )
    return fit.temperature, tuple(shift.tolist()) * has_offsets


class _Data:
    """All the batches. For offsets, figures are [classes, choices]: a row has one choice, or one for each label."""

    def __init__(self, likelihood: Categorical, batches: Sequence[LabelledDraws], offsets: int) -> None:
        self.parts = [_Batch(likelihood, *batch) for batch in batches]
        self.has_zero = bool(offsets) and isinstance(likelihood, Bernoulli)
        self.examples = sum(len(part.labels) for part in self.parts)
        # The pixels or labels of one input count for more than one example, and for less than one each.
        self.count = math.sqrt(self.examples * sum(int(part.kept.sum()) for part in self.parts))

    def nll(self, fit: _Fit) -> float:
        return mean(torch.cat([part.losses(fit.temperature, fit.shift) for part in self.parts]))

    def at(self, temperature: float, prior: _Prior, offsets: Tensor | float = 0.0) -> _Fit:
        fit = _Fit(math.nan, temperature, prior, offsets)
        return fit._replace(energy=self.count * self.nll(fit) + prior.energy_and_slope(temperature)[0])

    def best(self, prior: _Prior, offsets: Tensor | float = 0.0) -> _Fit:
        found = minimise_positive(lambda each: self.at(each, prior, offsets).energy, *prior.bounds)
        return self.at(found, prior, offsets)

    def priors_of_scores(self) -> list[_Prior]:
        """Small outputs may be scores that nobody scaled. It takes clear evidence to believe so."""

        def size(zero: float) -> float:
            return math.sqrt(mean(torch.cat([part.squares(zero) for part in self.parts])))

        zeros = [0.0]
        if self.has_zero:  # A softmax ignores the level of its scores, and a sigmoid does not.
            zeros.append(mean(torch.cat([part.chunks[0].outputs[0] for part in self.parts])))
        return [
            _Prior(found / _SIZE_OF_LOGITS, 1.0, 1.0, _CLEAR, zero)
            for zero in zeros
            if _LEAST_SIZE < (found := size(zero)) < _SIZE_OF_SCORES
        ]

    def counts(self) -> Tensor:
        return _total([part.shares.sum(0) for part in self.parts])

    def entropy_of_mix(self) -> float:
        return torch.special.entr(self.counts() / self.examples).sum(0).mean().item()

    def _of_outputs(self, values: Tensor) -> Tensor:
        return values[1] if self.has_zero else values[:, 0]

    def with_offsets(self, fit: _Fit) -> _Fit:
        """`fit` itself, unless some classes are clearly more or less common than its probabilities say."""
        counts = self.counts()
        seen = counts > 0
        # The data has no say on a class that it lacks, so the others are compared among themselves.
        absent = torch.tensor(0.0) if self.has_zero else _LEFT_OUT * ~seen[:, 0]
        expected, variance, entropy = _total(
            [part.moments(fit.temperature, fit.shift + absent) for part in self.parts]
        )
        evidence, widths = _evidence(counts - expected, variance, seen)
        # Of many labels, one would pass by chance.
        needed = (_WORTHWHILE * entropy.sum(0)).clamp_min(_CLEAR + math.log(len(evidence)))
        trust = ((evidence - needed) / _RAMP).clamp(0, 1)
        if not trust.any():
            return fit
        free = self._of_outputs(seen & (trust > 0))
        offsets = trust * self._mode(
            fit, absent, widths**-2, free / (self._of_outputs(variance) + widths**-2)
        )
        if not self.has_zero:
            # An offset is the log of a ratio of priors. At this level, 0 leaves a class the prior that it had.
            offsets = (offsets + ((counts[:, 0] / self.examples).log() - offsets).logsumexp(0)) * free
        return min(fit, self.best(fit.prior, offsets), key=lambda each: each.energy)

    def _mode(self, start: _Fit, absent: Tensor, precision: Tensor, variance: Tensor) -> Tensor:
        """The likeliest offsets, found together with the temperature, which they trade against.

        `variance` is roughly their posterior's, which makes the search short. Where it is 0, they stay 0.
        """
        scales = torch.cat([variance.new_tensor([1 / self.count]), variance]).sqrt()

        def energy_and_gradient(point: Any) -> tuple[float, Any]:
            values = torch.from_numpy(point) * scales
            temperature, offsets = start.temperature * math.exp(values[0]), values[1:]
            fit = start._replace(temperature=temperature, offsets=offsets + absent)
            nll, slope, slopes = map(_total, zip(*(part.gradient(fit) for part in self.parts), strict=True))
            prior, prior_slope = fit.prior.energy_and_slope(temperature)
            gradient = torch.cat([slope[None] + prior_slope, self._of_outputs(slopes) + precision * offsets])
            return float(nll + prior + (precision * offsets**2).sum() / 2), (gradient * scales).numpy()

        limits = [math.log(each / start.temperature) / float(scales[0]) for each in start.prior.bounds]
        found = scipy.optimize.minimize(
            energy_and_gradient,
            torch.zeros_like(scales).numpy(),
            jac=True,
            method="L-BFGS-B",
            bounds=[limits] + [(None, None)] * len(variance),
            options={"gtol": 0.02, "maxfun": 60},
        )
        return (torch.from_numpy(found.x) * scales)[1:]


def _evidence(surplus: Tensor, variance: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
    """For each choice, the log Bayes factor of Gaussian offsets against none, and the width that makes it largest.

    It is Laplace's approximation about no offsets, from each class's `surplus` of labels, so it takes no fit.
    """
    prior = _OFFSET_WIDTHS[:, None, None] ** 2
    each = (surplus**2 / (variance + 1 / prior) - (prior * variance).log1p()) / 2
    # The surpluses sum to zero, so one of them says nothing new.
    evidence, best = ((each * seen).sum(1) * (1 - 1 / seen.sum(0))).nan_to_num(0).max(0)
    return evidence, _OFFSET_WIDTHS[best]


def _total(values: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(values)).cpu().double().sum(0)


class _Batch:
    """The probabilities that `combine` gives, without its other figures, which cost far more."""

    def __init__(self, likelihood: Categorical, draws: Sequence[Draws], targets: Tensor) -> None:
        self.likelihood = likelihood
        self.chunks = [_ready(chunk) for chunk in narrowed(draws, likelihood.spread_factor)]
        like = likelihood.logits(self.chunks[0].outputs[:1])[0]
        self.soft, self.classes = likelihood.soft_labels(targets, like), like.shape[1]
        self.labels = likelihood.labels(targets, like) if self.soft is None else self.soft.argmax(1)
        self.kept = self.labels != IGNORED
        weights = like.new_tensor([chunk.weight for chunk in self.chunks for _ in chunk.outputs])
        self.log_weights = (weights / weights.sum()).log().view(-1, *[1] * like.ndim)

    def _logits(self, temperature: float, shift: Tensor | float) -> Tensor:
        """[draws, batch, classes, ...]"""
        terms = []
        for chunk in self.chunks:
            closed = chunk.spread.mean_logits(chunk.outputs[0], temperature) if chunk.spread else None
            terms.append(widened(chunk.outputs) / temperature if closed is None else widened(closed[None]))
        outputs = torch.cat(terms) if len(terms) > 1 else terms[0]
        if isinstance(shift, Tensor):
            return self.likelihood.logits(outputs + shift.to(outputs))
        return self.likelihood.logits(outputs + shift if shift else outputs)

    def _log_probs(self, temperature: float, shift: Tensor | float = 0.0) -> Tensor:
        """[draws, batch, classes, ...], with each draw's share of the average in it."""
        return self._logits(temperature, shift).log_softmax(2) + self.log_weights

    def losses(self, temperature: float, shift: Tensor | float = 0.0) -> Tensor:
        log_probs = self._log_probs(temperature, shift)
        if self.soft is not None:
            return -(self.soft * log_probs.logsumexp(0)).where(self.soft > 0, 0).sum(1)[self.kept]
        index = self.labels.clamp_min(0)[None, :, None].expand_as(log_probs[:, :, :1])
        return -log_probs.gather(2, index)[:, :, 0].logsumexp(0)[self.kept]

    def has_no_errors(self) -> bool:
        """A vote against the answer is an error too."""
        if self.soft is not None and has_fractions(self.soft):
            return False
        return bool((self._log_probs(1.0).logsumexp(0).argmax(1) == self.labels)[self.kept].all())

    def squares(self, zero: float) -> Tensor:
        """The variance over the classes of each choice's logits."""
        logits = self.likelihood.logits(self.chunks[0].outputs[:1] - zero)[0]
        return (logits - logits.mean(1, keepdim=True)).square().mean(1)[self.kept]

    @property
    def shares(self) -> Tensor:
        """The labels as [batch, classes, choices]."""
        if self.soft is not None:
            return _by_choice(self.soft[None])[0]
        classes = torch.arange(self.classes, device=self.labels.device)[:, None]
        return (self.labels.reshape(len(self.labels), 1, -1) == classes).float()

    def moments(self, temperature: float, shift: Tensor | float) -> Tensor:
        """The mean and the variance of each class's count, and its part of the NLL, were the probabilities right."""
        probs = _by_choice(self._log_probs(temperature, shift)).exp().sum(0)
        terms = [probs, probs * (1 - probs), torch.special.entr(probs)]
        return torch.stack(terms).mul(self.kept.reshape(len(probs), 1, -1)).sum(1)

    def gradient(self, fit: _Fit) -> tuple[Tensor, Tensor, Tensor]:
        """The summed NLL, and its slopes in log T and in each logit. By hand, since callers may forbid autograd."""
        lower, logits, upper = (
            _by_choice(self._logits(each.temperature, each.shift))
            for each in (
                fit._replace(temperature=fit.temperature * math.exp(at)) for at in (-_STEP, 0, _STEP)
            )
        )
        shares, own = self.shares, logits.log_softmax(2).clamp_min(_LEFT_OUT)
        mixed = (weighted := own + self.log_weights.view(-1, 1, 1, 1)).logsumexp(0)
        credit = shares * (weighted - mixed).exp()
        slopes = own.exp() * credit.sum(2, keepdim=True) - credit
        by_temperature = (slopes * (upper - lower).nan_to_num(0)).sum() / (2 * _STEP)
        return -(shares * mixed).sum(), by_temperature, slopes.sum((0, 1))


def _by_choice(values: Tensor) -> Tensor:
    return values.reshape(*values.shape[:3], -1)


def _ready(chunk: Draws) -> Draws:
    """A spread with no closed form is sampled once, and not for each temperature."""
    if chunk.spread is None or chunk.spread.mean_logits(chunk.outputs[0], 1.0) is not None:
        return chunk
    return chunk.replaced_by(chunk.sampled())
