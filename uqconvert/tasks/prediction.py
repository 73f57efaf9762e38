"""What a network's draws are, and what they combine into."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from uqconvert.errors import UQError


def widened(outputs: Tensor) -> Tensor:
    return outputs.to(torch.promote_types(outputs.dtype, torch.float32))


class Spread(ABC):
    """A Gaussian around an output, known in closed form, which stands for many draws."""

    @abstractmethod
    def variance(self) -> Tensor:
        """The variance of each output, [batch, ...]."""

    @abstractmethod
    def deviations(self) -> Tensor:
        """Seeded draws from it with mean zero, [draws, batch, ...], by the same noise for every input."""

    def covariance(self) -> Tensor:
        """[batch, outputs, outputs]"""
        return self.variance().flatten(1).diag_embed()

    def mean_logits(self, logits: Tensor, temperature: float) -> Tensor | None:
        """Logits whose softmax is the mean probability, or None to average over `deviations`."""
        return None


@dataclass(frozen=True)
class Draws:
    """Some draws' raw outputs, [draws, batch, ...], each with the same `weight` in the average.

    With a `spread` there is one draw: the mean of that Gaussian. `mask` marks the tokens that count.
    `taken` is the number of draws that each input gets, where they differ.
    """

    outputs: Tensor
    weight: float = 1.0
    spread: Spread | None = None
    mask: Tensor | None = None
    taken: Tensor | None = None

    def replaced_by(self, outputs: Tensor) -> "Draws":
        """Other outputs, such as those from `sampled`, that together weigh as much as these."""
        return Draws(outputs, self.weight * len(self.outputs) / len(outputs), mask=self.mask)

    def sampled(self) -> Tensor:
        return self.outputs if self.spread is None else self.outputs + self.spread.deviations()


class LabelledDraws(NamedTuple):
    """The draws for one batch of validation data, with its targets."""

    draws: list[Draws]
    targets: Tensor


def joined(chunks: Iterable[Draws]) -> Iterator[Draws]:
    """As few chunks as possible, which are quicker to average, and all in memory at once."""
    for (_, closed_form), alike in groupby(chunks, lambda chunk: (chunk.weight, chunk.spread is not None)):
        first, *others = alike
        if closed_form:
            yield from (first, *others)
        else:
            yield replace(first, outputs=torch.cat([chunk.outputs for chunk in (first, *others)]))


def narrowed(chunks: Iterable[Draws], factor: float) -> Iterable[Draws]:
    """Each draw at `factor` times its distance from their mean. Unless that is 1, all are in memory at once."""
    if factor == 1:
        return chunks
    chunks = list(chunks)
    total = sum(chunk.weight * len(chunk.outputs) for chunk in chunks)
    centre = torch.stack([widened(chunk.outputs).sum(0) * (chunk.weight / total) for chunk in chunks]).sum(0)
    return [replace(chunk, outputs=centre + factor * (chunk.outputs - centre)) for chunk in chunks]


class Distribution(Protocol):
    """A regression model's predictive distribution."""

    def interval(self, level: float) -> tuple[Tensor, Tensor]: ...

    def log_prob(self, targets: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Prediction:
    """The result of every method. A field that does not apply to the task is None.

    For classes, `entropy` = `aleatoric` (expected entropy) + `epistemic` (mutual information), in nats,
    and `disagreement` is the share of pairs of draws that name different classes. For regression,
    `variance` = `aleatoric` + `epistemic`. A source without views has one draw, so `epistemic` is None.

    `calibrate` adds the decisions: `ood_score` (larger is more unfamiliar) with its flag `is_ood`, `prediction_set`,
    `accepted` if it was given a `max_error`, and for segmentation `ood_map`.

        p = model.predict(x)
        print(p.label[p.accepted], p.confidence[~p.accepted])
    """

    aleatoric: Tensor
    epistemic: Tensor | None
    probs: Tensor | None = None
    log_probs: Tensor | None = None
    entropy: Tensor | None = None
    label: Tensor | None = None
    confidence: Tensor | None = None
    disagreement: Tensor | None = None
    mean: Tensor | None = None
    variance: Tensor | None = None
    covariance: Tensor | None = None
    distribution: Distribution | None = None
    energy: Tensor | None = None
    is_ood: Tensor | None = None
    prediction_set: Tensor | tuple[Tensor, Tensor] | None = None
    ood_score: Tensor | None = None
    ood_map: Tensor | None = None
    accepted: Tensor | None = None
    # For tokens: those that count, which leaves out padding and, with a tokenizer, the insides of words.
    mask: Tensor | None = None
    # With `mean_draws`: how many draws each input took.
    draws: Tensor | None = None

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The lower and upper ends of the central interval that holds `level` of the probability."""
        if self.distribution is None:
            raise UQError(
                "Only a regression model has intervals.", "Use probs, or convert with task='regression'."
            )
        return self.distribution.interval(level)


@dataclass(frozen=True, kw_only=True)
class ClassPrediction(Prediction):
    epistemic: Tensor = field(kw_only=False)
    probs: Tensor = field()
    log_probs: Tensor = field()
    entropy: Tensor = field()
    label: Tensor = field()
    confidence: Tensor = field()
    disagreement: Tensor = field()
    energy: Tensor = field()


@dataclass(frozen=True, kw_only=True)
class RegressionPrediction(Prediction):
    epistemic: Tensor = field(kw_only=False)
    mean: Tensor = field()
    variance: Tensor = field()
    distribution: Distribution = field()


def present(prediction: Prediction, *names: str) -> dict[str, Tensor]:
    """Those of these fields that it has."""
    return {name: values for name in names if (values := getattr(prediction, name)) is not None}
