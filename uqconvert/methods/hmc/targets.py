"""The posterior as an energy over one vector z, which is 0 at the source and scaled to be about round."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from uqconvert.engine.graph.inputs import Inputs
from uqconvert.hardware import differentiable
from uqconvert.methods.shared.posterior.buffers import widened
from uqconvert.methods.shared.posterior.coverage import tensors_at
from uqconvert.methods.shared.posterior.last_layer import (
    KroneckerFactors,
    features_and_outputs,
    matrix_of,
    tensors_of,
)
from uqconvert.methods.shared.posterior.priors import Prior
from uqconvert.methods.shared.posterior.stored import StoredSampler
from uqconvert.methods.shared.posterior.without_training import (
    can_join,
    elements,
    join_batches,
    require_finite,
)
from uqconvert.tasks import Task

Batches = Iterator[tuple[Inputs, Tensor]]
# Batches are joined up to about this many numbers, since each costs a pass through Python.
_FEATURES_AT_ONCE, _INPUTS_AT_ONCE = 2**21, 2**17
_OUTPUTS_WATCHED = 64


class Target(ABC):
    """`parts` is the data, in pieces of (what `outputs` takes, the targets). Chains start `jitter` from 0.

    The likelihood is raised to the power `tempering`.
    """

    jitter: float
    tempering: float = 1.0
    parts: list[tuple[Any, Tensor]]

    def __init__(self, sampler: StoredSampler, prior: Prior, task: Task) -> None:
        self.sampler, self.prior, self.task = sampler, prior, task
        self.source = [widened(tensor) for tensor in tensors_at(sampler.net, sampler.sets.names())]

    @abstractmethod
    def weights(self, z: Tensor) -> list[Tensor]: ...

    @abstractmethod
    def outputs(self, weights: list[Tensor], part: Any) -> Tensor: ...

    def temper(self, power: float) -> None:
        self.tempering = power

    def start(self, generator: torch.Generator) -> Tensor:
        size = sum(tensor.numel() for tensor in self.source)
        return self.jitter * torch.randn(size, generator=generator).to(self.source[0])

    def energy(self, z: Tensor, differentiate: bool) -> tuple[float, Tensor]:
        """One piece of the data at a time, so that memory does not grow with their number."""
        with torch.set_grad_enabled(differentiate), differentiable(self.sampler.runner.recurrent):
            z = z.detach().requires_grad_(differentiate)
            weights = self.weights(z)
            leaves, total = [w.detach().requires_grad_(differentiate) for w in weights], 0.0
            for term in self._terms(leaves):
                total += term.item()
                if differentiate:
                    term.backward(inputs=leaves)
            if not differentiate:
                return total, z.new_empty(0)
            return total, torch.autograd.grad(weights, z, [leaf.grad for leaf in leaves])[0]

    def _terms(self, weights: list[Tensor]) -> Iterator[Tensor]:
        yield self.prior.energy(weights)
        for part, targets in self.parts:
            yield self.tempering * self.task.likelihood.total_nll(self.outputs(weights, part), targets)

    def watched(self, z: Tensor) -> Tensor:
        """Some outputs, for the diagnostics. Weights would never mix, since many give the same function."""
        return self.outputs(self.weights(z), self.parts[0][0]).flatten()[:_OUTPUTS_WATCHED]


class HeadTarget(Target):
    """The features are computed once, and z is whitened by the Kronecker curvature at the source."""

    jitter = 1.0

    def __init__(self, sampler: StoredSampler, prior: Prior, task: Task, path: str, batches: Batches) -> None:
        super().__init__(sampler, prior, task)
        self.stds = matrix_of([prior.std[i].expand_as(tensor) for i, tensor in enumerate(self.source)])[0]
        factors = KroneckerFactors(task.likelihood.curvature)
        pieces = []
        for inputs, targets in batches:
            features, outputs = features_and_outputs(sampler, path, inputs, plain=False)
            require_finite(features, outputs)
            factors.add(features * self.stds, outputs)
            self.flat = outputs.ndim == 1
            pieces.append((Inputs((features.view(len(outputs), *outputs.shape[2:], -1),)), targets))
        self.parts = [(each.args[0], targets) for each, targets in _joined(pieces, _FEATURES_AT_ONCE)]
        basis, self.centre = factors.decomposed(), matrix_of(self.source)
        self.output_basis, self.feature_basis, self.curvature = (
            each.to(self.centre) for each in (basis.outputs, basis.features, basis.values)
        )
        self.rows = factors.rows
        self.temper(1.0)

    def temper(self, power: float) -> None:
        super().temper(power)
        self.widths = (power * self.curvature + 1).rsqrt()

    def weights(self, z: Tensor) -> list[Tensor]:
        deviation = self.output_basis @ (z.view_as(self.widths) * self.widths) @ self.feature_basis.T
        return tensors_of(self.centre + deviation * self.stds, self.source)

    def outputs(self, weights: list[Tensor], part: Tensor) -> Tensor:
        outputs = (part @ matrix_of(weights).T).movedim(-1, 1)
        return outputs[:, 0] if self.flat else outputs


class NetworkTarget(Target):
    """Runs the whole network. z is in units of the prior's standard deviation."""

    jitter = 0.01

    def __init__(self, sampler: StoredSampler, prior: Prior, task: Task, batches: Batches) -> None:
        super().__init__(sampler, prior, task)
        self.parts = list(_joined(list(batches), _INPUTS_AT_ONCE))

    def weights(self, z: Tensor) -> list[Tensor]:
        pieces = zip(self.source, z.split([tensor.numel() for tensor in self.source]), strict=True)
        return [
            source + self.prior.std[i] * piece.view(source.shape) for i, (source, piece) in enumerate(pieces)
        ]

    def outputs(self, weights: list[Tensor], part: Inputs) -> Tensor:
        runner, named = self.sampler.runner, zip(self.sampler.sets.names(), weights, strict=True)
        values = [(*slot, w.to(getattr(*slot).dtype)) for name, w in named for slot in runner.slots[name]]
        with runner.under(None, values):
            return part.call(self.sampler.net)


def _joined(batches: list[tuple[Inputs, Tensor]], limit: int) -> Iterator[tuple[Inputs, Tensor]]:
    """Takes the batches out of the list, so that the data is never held twice."""
    size = max(limit // elements(batches[0][0]), 1)
    while batches:
        inputs, targets = zip(*batches[:size], strict=True)
        del batches[:size]
        if can_join(inputs) and len({each.shape[1:] for each in targets}) == 1:
            yield join_batches(inputs), torch.cat(targets)
        else:
            yield from zip(inputs, targets, strict=True)
