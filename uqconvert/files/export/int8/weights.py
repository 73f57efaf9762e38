"""Round each weight once for all draws, and make up for the mean error that this gives its layer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch

from uqconvert.files.export.editing import Builder, constant, tidy
from uqconvert.files.export.int8.layers import Layer
from uqconvert.files.export.translating import Session

# Processors without VNNI add pairs of products in 16 bits, where weights of the full 8 would overflow.
_LARGEST = 64
TINY = np.float32(1e-20)


class Rounded(NamedTuple):
    """`integers` is [outputs, inputs, *kernel], `scale` [outputs], and `error` [outputs, inputs], summed over the kernel."""

    integers: np.ndarray
    scale: np.ndarray
    error: np.ndarray


def rounded(weight: np.ndarray) -> Rounded:
    """Neighbouring pixels are alike, so each kernel is rounded to keep its sum, as in SQuant (Guo et al., 2022)."""
    kernels = weight.reshape(*weight.shape[:2], -1)
    scale = np.maximum(np.abs(kernels).max((1, 2), keepdims=True), TINY) / np.float32(_LARGEST)
    integers = np.rint(exact := kernels / scale)
    if kernels.shape[2] > 1:
        missing = np.rint((errors := exact - integers).sum(2, keepdims=True))
        ranks = (-np.sign(missing) * errors).argsort(2).argsort(2)
        integers = (integers + np.sign(missing) * (ranks < np.abs(missing))).clip(-_LARGEST, _LARGEST)
    error = ((exact - integers) * scale).sum(2)
    return Rounded(integers.astype(np.int8).reshape(weight.shape), scale.ravel(), error)


class Weights:
    """Those of `layers`, which are in `model` and still in float32. `batches` give the mean of their inputs."""

    def __init__(
        self, model: ir.Model, layers: Sequence[Layer], batches: Sequence[Sequence[np.ndarray]]
    ) -> None:
        first = {(layer.weight, layer.axis): layer for layer in reversed(layers)}
        self.rounded = {key: rounded(np.moveaxis(np.asarray(constant(key[0])), key[1], 0)) for key in first}
        self.means = dict(zip(first, _mean_inputs(model, [*first.values()], batches), strict=True))

    def stored(self, graph: ir.Graph, layer: Layer) -> tuple[ir.Value, np.ndarray, np.ndarray]:
        """The layer's weight in `graph`, and in this draw each output's scale and the shift of its bias."""
        integers, scale, error = self.rounded[layer.weight, layer.axis]
        mean = self.means[layer.weight, layer.axis]
        if (name := f"{layer.weight.name}_int8_{layer.axis}") not in graph.initializers:
            laid_out = np.ascontiguousarray(integers if layer.node.op_type == "Conv" else integers.T)
            graph.register_initializer(ir.val(name, const_value=ir.tensor(laid_out, name=name)))
        by_group = (mean if layer.input_gain is None else mean * layer.input_gain).reshape(
            -1, error.shape[1], 1
        )
        shift = (error.reshape(len(by_group), -1, error.shape[1]) @ by_group).ravel()
        return graph.initializers[name], scale * layer.gain, shift * layer.gain


def _mean_inputs(
    model: ir.Model, layers: Sequence[Layer], batches: Sequence[Sequence[np.ndarray]]
) -> list[Any]:
    """For each layer, the mean of each channel that it reads."""
    if not layers:
        return []
    add, means = Builder(), []
    for layer in layers:
        x: Any = layer.node.inputs[0]
        rank = len(x.shape)
        others = np.delete(np.arange(rank), 1 if layer.node.op_type == "Conv" else -1)
        means.append(add("ReduceMean", x, others, keepdims=0))
        means[-1].dtype = ir.DataType.FLOAT
    model.graph.extend(add.nodes)
    session = Session.of_part(model, means)
    tidy(model)
    found = [session([*map(torch.from_numpy, batch)]) for batch in batches]
    return [torch.stack(each).nanmean(0).numpy() for each in zip(*found, strict=True)]
