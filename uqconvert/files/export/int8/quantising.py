"""Quantise the convolutions and linear layers of an ONNX graph, so that all draws share their 8-bit weights.

The graph names its integer operators. In the QDQ form, its results would depend on which nodes a runtime fuses.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxruntime import quantization
from onnxruntime.quantization.quant_utils import TENSOR_NAME_QUANT_SUFFIX
from onnxscript.optimizer import fold_constants

from uqconvert.errors import UQError
from uqconvert.files.export.editing import (
    Builder,
    constant,
    has_control_flow,
    made_by,
    only_reader,
    tidy,
)
from uqconvert.files.export.int8.layers import Layer, inner_layers
from uqconvert.files.export.int8.weights import TINY, Weights

RUNTIME_DOMAIN = "com.microsoft"
_LARGEST_ACTIVATION, _LARGEST_BIAS = 127, 2**30


def quantised(model: ir.Model, batches: Sequence[Sequence[np.ndarray]]) -> ir.Model:
    """`model` in 8 bits, but for its heads. `batches` of inputs set the ranges of the convolutions' activations."""
    passes.InlinePass()(model)
    # A weight that is scaled or transposed must stay the one that the draws share.
    fold_constants(model, should_fold=lambda node: False if node.op_type in ("Mul", "Transpose") else None)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.DeduplicateInitializersPass()(model)
    passes.IdentityEliminationPass()(model)
    passes.CommonSubexpressionEliminationPass()(model)
    _give_each_norm_a_convolution(model.graph)
    tidy(model)
    if has_control_flow(model.graph):
        raise UQError(
            "This network cannot be quantised, since its graph branches.", "Leave out int8 (--int8)."
        )
    layers = inner_layers(model.graph)
    model.opset_imports[RUNTIME_DOMAIN] = 1
    weights = Weights(model, layers, batches)
    for layer in layers:
        if layer.node.op_type != "Conv":
            _quantise_linear(layer, weights)
    if convolutions := [layer for layer in layers if layer.node.op_type == "Conv"]:
        model = _with_int8_convolutions(model, convolutions, weights, batches)
    tidy(model)
    passes.LiftConstantsToInitializersPass(size_limit=0)(model)
    return model


def _give_each_norm_a_convolution(graph: ir.Graph) -> None:
    """Before a norm the channels differ too much in size for one scale, so a norm is always folded."""
    for norm in [node for node in graph if node.op_type == "BatchNormalization"]:
        if (node := made_by(norm.inputs[0], "Conv")) and not only_reader(
            shared := node.outputs[0], norm.op_type
        ):
            norm.prepend(own := ir.node("Conv", node.inputs, node.attributes, num_outputs=1))
            own.outputs[0].type, own.outputs[0].shape = shared.type, shared.shape
            norm.replace_input_with(0, own.outputs[0])


def _quantise_linear(layer: Layer, weights: Weights) -> None:
    """Each token or row gets its own scale as it arrives, so neither padding nor the rest of the batch moves it."""
    node, add = layer.node, Builder()
    x, _, *bias = node.inputs
    assert x is not None and node.graph is not None
    x = x if layer.input_gain is None else add("Mul", x, layer.input_gain)
    largest = add("Max", add("ReduceMax", add("Abs", x), np.array([-1])), TINY)
    one, zero_point = np.float32(1), np.uint8(_LARGEST_ACTIVATION + 1)
    integers = add(
        "QuantizeLinear", add("Mul", x, add("Div", np.float32(_LARGEST_ACTIVATION), largest)), one, zero_point
    )
    weight, scale, shift = weights.stored(node.graph, layer)
    y = add(
        f"{RUNTIME_DOMAIN}::MatMulIntegerToFloat",
        integers,
        weight,
        one,
        scale / _LARGEST_ACTIVATION,
        zero_point,
    )
    y = add("Mul", y, largest)
    y = add("Add", y, add("Add", bias[0], shift) if bias and bias[0] is not None else shift)
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], add.nodes, node.outputs, [y])


def _with_int8_convolutions(
    model: ir.Model, layers: list[Layer], weights: Weights, batches: Sequence[Sequence[np.ndarray]]
) -> ir.Model:
    """onnxruntime measures the ranges and places the nodes. It would store each draw's weights, so those are set here."""
    folded = [_with_norm_folded(layer) for layer in layers]
    tidy(model)
    outputs = {
        f"{layer.node.outputs[0].name}{TENSOR_NAME_QUANT_SUFFIX}": (layer, bias) for layer, bias in folded
    }
    chosen = _kept_in_integers(model.graph, {layer.node for layer in layers})
    shapes = {value.name: value.shape for node in model.graph for value in node.outputs}
    with TemporaryDirectory() as folder, _root_logger_kept():
        before, after = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
        ir.save(model, before)
        quantization.quantize_static(
            before,
            after,
            _Reader([str(end.name) for end in model.graph.inputs], batches),
            quant_format=quantization.QuantFormat.QOperator,
            op_types_to_quantize=sorted({node.op_type for node in chosen}),
            nodes_to_quantize=[node.name for node in chosen],
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            # The mean of the batches' extremes resists outliers, and is no value of a single example.
            extra_options={"CalibMovingAverage": True},
        )
        model = ir.load(after)
    for node in list(model.graph):
        name = str(node.outputs[0].name)
        if name not in shapes and (shape := shapes.get(name.removesuffix(TENSOR_NAME_QUANT_SUFFIX))):
            node.outputs[0].shape, node.outputs[0].dtype = shape, ir.DataType.UINT8
        if node.op_type == "QLinearConv":
            _set_weights(node, *outputs[name], weights)
    return model


def _with_norm_folded(layer: Layer) -> tuple[Layer, np.ndarray]:
    """Make a convolution compute the BatchNorm after it too, without a copy of its weight. Also returns its bias."""
    node, gain, add = layer.node, layer.gain, Builder()
    x, _, *given = node.inputs
    assert x is not None and node.graph is not None
    bias: Any = constant(given[0]) if given and given[0] is not None else np.zeros_like(gain)
    norm = only_reader(node.outputs[0], "BatchNormalization")
    tensors: list[Any] = [] if norm is None else [*map(constant, norm.inputs[1:])]
    if norm is not None and all(each is not None for each in tensors):
        gamma, beta, mean, variance = tensors
        factor = gamma / np.sqrt(variance + np.float32(norm.attributes.get_float("epsilon", 1e-5)))
        gain, bias = gain * factor, (bias - mean) * factor + beta
        norm.outputs[0].replace_all_uses_with(node.outputs[0], replace_graph_outputs=True)
        node.outputs[0].name, norm.outputs[0].name = norm.outputs[0].name, node.outputs[0].name
    positions = [1] * (len(layer.weight.shape or ()) - 2)
    x = x if layer.input_gain is None else add("Mul", x, layer.input_gain.reshape(-1, *positions))
    _set_inputs(node, add, [x, add("Mul", layer.weight, gain.reshape(-1, 1, *positions)), bias])
    # The quantiser takes a bias only from an initializer.
    stored = ir.val(f"{node.name}_bias", const_value=ir.tensor(bias, name=f"{node.name}_bias"))
    node.graph.register_initializer(stored)
    node.replace_input_with(2, stored)
    return replace(layer, gain=gain), bias


def _set_weights(node: ir.Node, layer: Layer, bias: np.ndarray, weights: Weights) -> None:
    """A draw's norm is only another scale and bias for each channel."""
    assert node.graph is not None
    (weight, scale, shift), inputs = weights.stored(node.graph, layer), list[Any](node.inputs)
    input_scale: Any = constant(inputs[1])
    bias = bias + shift
    # Under a gain near zero, the bias would not fit in 32 bits.
    scale = np.copysign(np.maximum(np.abs(scale), np.abs(bias) / input_scale / _LARGEST_BIAS + TINY), scale)
    rounded = np.rint(bias / (input_scale * scale)).astype(np.int32)
    _set_inputs(
        node, Builder(), [*inputs[:3], weight, scale.astype(np.float32), np.int8(0), *inputs[6:8], rounded]
    )


def _set_inputs(node: ir.Node, add: Builder, inputs: list[Any]) -> None:
    node.resize_inputs(len(inputs))
    for at, value in enumerate(inputs):
        node.replace_input_with(at, add.value(value))
    node.prepend(add.nodes)


def _kept_in_integers(graph: ir.Graph, convolutions: set[ir.Node]) -> list[ir.Node]:
    """`convolutions`, and the nodes between them that need no way back to floats."""
    chosen, integers = [], set[ir.Value | None]()
    for node in graph:
        is_cheap = (node.op_type in ("Add", "MaxPool") and len(node.outputs) == 1) or _is_a_range(node)
        reads_integers = integers.issuperset(node.inputs[: 2 if node.op_type == "Add" else 1])
        if node in convolutions or (is_cheap and reads_integers):
            chosen.append(node)
            integers.add(node.outputs[0])
    return chosen


def _is_a_range(node: ir.Node) -> bool:
    """Whether it is an activation that can become the range of the node before it, which no other may then read."""
    floor = constant(node.inputs[1]) if node.op_type == "Clip" and len(node.inputs) > 1 else None
    if node.op_type != "Relu" and floor != 0:
        return False
    before = made_by(node.inputs[0], "Conv") or made_by(node.inputs[0], "Add")
    return before is not None and only_reader(before.outputs[0], node.op_type) is not None


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, names: list[str], batches: Sequence[Sequence[np.ndarray]]) -> None:
        self.left = (dict(zip(names, batch, strict=True)) for batch in batches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.left, None)


@contextmanager
def _root_logger_kept() -> Iterator[None]:
    """The quantiser logs to the root logger, and that would set up the logging of the user's program."""
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
