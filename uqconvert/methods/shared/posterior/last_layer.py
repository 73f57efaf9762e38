"""The last layer as a linear model: one matrix [outputs, features], whose last column is the bias."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uqconvert.engine.draws import widened
from uqconvert.engine.features import Feature, Features
from uqconvert.engine.graph.copying import scratch_copy
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.graph.layers import is_plain_linear
from uqconvert.engine.graph.rewriting import join, module_at, slots_of, substituted
from uqconvert.engine.graph.survey import Survey
from uqconvert.engine.sampler import NetworkSampler
from uqconvert.hardware import agree

# A saved factor keeps one direction for this many distinct rows, so that its directions span none of them.
_ROWS_PER_DIRECTION = 4
_OWN = "input of the last layer"
_RESIZES = (("nearest", None), ("bilinear", False), ("bilinear", True), ("bicubic", False), ("bicubic", True))


def head_link(survey: Survey) -> Literal["direct", "resized", "tokens"] | None:
    """How the last layer's output becomes the network's; None if that is more than a change of shape or size."""
    site = survey.head()
    if site is None or not is_matrix(survey.net, site.path):
        return None
    planted, output = _planted_and_output(survey, site.path)
    if len(planted) == 1 and output.ndim == 3 and agree(planted[0].movedim(1, -1), output):
        return "tokens"
    if len(planted) != 1 or planted[0].shape[1] != (output.shape[1:2] or (1,))[0]:
        return None
    if planted[0].numel() == output.numel():
        return "direct" if agree(planted[0].reshape(output.shape), output) else None
    if planted[0].ndim == output.ndim == 4:
        sizes = output.shape[2:]
        resized = (F.interpolate(planted[0], sizes, mode=m, align_corners=c) for m, c in _RESIZES)
        return "resized" if any(agree(each, output) for each in resized) else None
    return None


def is_matrix(net: nn.Module, path: str) -> bool:
    """Whether the layer is one dense product, with a weight that no other layer shares."""
    layer, name = module_at(net, path), join(path, "weight")
    dense = getattr(layer, "groups", 1) == 1 and not getattr(layer, "transposed", False)
    return dense and is_plain_linear(layer) and len(slots_of(net, [name])[name]) == 1


@torch.no_grad()
def _planted_and_output(survey: Survey, path: str) -> tuple[list[Tensor], Tensor]:
    """Large noise in place of the layer's output shows an activation that an example's values would not."""
    net, planted = scratch_copy(survey.net), []

    def plant(layer: nn.Module, args: Any, output: Tensor) -> Tensor:
        noise = 30 * torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
        planted.append(noise.movedim(-1, 1) if isinstance(layer, nn.Linear) else noise)
        return noise.clone()

    module_at(net, path).register_forward_hook(plant)
    return planted, survey.example.call(net)


def features_and_outputs(
    sampler: NetworkSampler, path: str, inputs: Inputs, plain: bool, others: Features | None = None
) -> tuple[Tensor, Tensor]:
    """One pass with noise off, which also fills in `others`. The features have a row for each example and position."""
    features = Features({**(others.wanted if others else {}), _OWN: Feature(path)})
    outputs, x = sampler.centre_and_features(inputs, plain, features), features.values.pop(_OWN)
    if others:
        others.values.update(features.values)
    with sampler.runner.lock, torch.autocast(outputs.device.type, enabled=False):
        return _feature_rows(module_at(sampler.net, path), widened(x)), outputs


def _feature_rows(layer: nn.Module, x: Tensor) -> Tensor:
    if not isinstance(layer, nn.Linear):
        # An identity kernel reads out the patches, under the layer's own stride and padding.
        shape = layer.get_parameter("weight").shape[1:]
        identity = torch.eye(shape.numel(), dtype=x.dtype, device=x.device).view(-1, *shape)
        with substituted([(layer, "weight", identity), (layer, "bias", None)]):
            x = layer.forward(x).movedim(1, -1)
    rows = x.flatten(0, -2)
    return rows if layer.bias is None else F.pad(rows, (0, 1), value=1.0)


def matrix_of(tensors: list[Tensor]) -> Tensor:
    """From a layer's weight, and its bias if it has one."""
    return torch.cat([tensor.reshape(len(tensor), -1) for tensor in tensors], 1)


def tensors_of(matrix: Tensor, like: list[Tensor]) -> list[Tensor]:
    parts = matrix.split([tensor[0].numel() for tensor in like], 1)
    return [part.reshape(tensor.shape) for part, tensor in zip(parts, like, strict=True)]


@dataclass(frozen=True)
class Eigenbasis:
    """A curvature over the matrix that is diagonal, with `values`, in these two bases."""

    outputs: Tensor
    features: Tensor
    values: Tensor


class KroneckerFactors:
    """The Hessian in the matrix, as (the sum of the Hessians in the outputs) x (the mean of f f^T)."""

    def __init__(self, curvature: Callable[[Tensor], Tensor]) -> None:
        self.curvature, self.rows = curvature, 0
        self.outputs = self.features = torch.zeros((), dtype=torch.float64)

    def add(self, features: Tensor, outputs: Tensor) -> None:
        self.outputs = self.outputs + self.curvature(outputs).cpu().double()
        self.features = (features.T @ features).cpu().double().add_(self.features)
        self.rows += len(features)

    def decomposed(self) -> Eigenbasis:
        (g, output_basis), (a, feature_basis) = _eigen(self.outputs), self._feature_spectrum()
        return Eigenbasis(output_basis, feature_basis, torch.outer(g, a))

    def _feature_spectrum(self) -> tuple[Tensor, Tensor]:
        return _eigen(self.features / self.rows)


class PooledFactors(KroneckerFactors):
    """For factors that are saved. The exact mean of f f^T gives single rows back if they are few, or if one stands alone."""

    def __init__(self, curvature: Callable[[Tensor], Tensor]) -> None:
        super().__init__(curvature)
        self.largest, self.distinct = torch.zeros((), dtype=torch.float64), set[int]()

    def add(self, features: Tensor, outputs: Tensor) -> None:
        super().add(features, outputs)
        if not len(features):
            return
        self.largest = self.largest.maximum(features.abs().amax(0).cpu().double().square())
        if len(self.distinct) < _ROWS_PER_DIRECTION * features.shape[1]:
            self.distinct.update(hash(row.tobytes()) for row in features.cpu().numpy())

    def _feature_spectrum(self) -> tuple[Tensor, Tensor]:
        # Where one row gives most of a feature's square, that feature's products are the row itself.
        squares = self.features.diagonal()
        lone = self.largest > squares / 2
        moment = self.features * ~(lone[:, None] | lone)
        moment.diagonal().copy_((squares - self.largest * lone).clamp_min(0))
        values, vectors = _eigen(moment / self.rows)
        if (rest := len(values) - len(self.distinct) // _ROWS_PER_DIRECTION) <= 0:
            return values, vectors
        # The other directions share one value, in a basis that depends only on those that are kept.
        kept = vectors[:, rest:].flip(1)
        values = torch.cat([values[rest:].flip(0), values[:rest].mean().expand(rest)])
        return values, torch.linalg.qr(kept, mode="complete").Q


def _eigen(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Few examples leave many eigenvalues at zero, where LAPACK can fail to converge, so they are shifted."""
    shift, shifted = matrix.diagonal().mean(), matrix.clone()
    shifted.diagonal().add_(shift)
    values, vectors = torch.linalg.eigh(shifted)
    return (values - shift).clamp_min(0), vectors
