"""Find the layers of an ONNX graph that are to be quantised."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from uqconvert.files.export.editing import (
    constant,
    downstream_of,
    made_by,
)

_PRODUCTS = ("Conv", "Gemm", "MatMul")


@dataclass(frozen=True)
class Layer:
    """It computes gain * (weight x (input_gain * input)) + bias, with the outputs on the weight's `axis`."""

    node: ir.Node
    weight: ir.Value
    axis: int
    gain: np.ndarray
    input_gain: np.ndarray | None


def inner_layers(graph: ir.Graph) -> list[Layer]:
    """All but the heads, whose rounding would look like disagreement, and a layer that reads a table's columns."""
    varying, before_a_layer = downstream_of(graph, graph.inputs), set[ir.Value | None]()
    nodes = {
        node
        for node in graph
        if node.op_type in (*_PRODUCTS, "Einsum", "ConvTranspose") and not varying.issuperset(node.inputs[:2])
    }
    layers = [layer for node in graph if (layer := _layer_of(node)) is not None]
    for node in reversed(graph):
        if node in nodes or not before_a_layer.isdisjoint(node.outputs):
            before_a_layer.update(node.inputs)
    tables = (end for end in graph.inputs if end.dtype == ir.DataType.FLOAT and len(end.shape or ()) == 2)
    # Columns have units of their own, so one scale would round the small ones away.
    columns = downstream_of(graph, tables) - downstream_of(graph, (node.outputs[0] for node in nodes))
    return [
        each
        for each in layers
        if each.node.outputs[0] in before_a_layer and each.node.inputs[0] not in columns
    ]


def _layer_of(node: ir.Node) -> Layer | None:
    if node.op_type not in _PRODUCTS:
        return None
    settings = {name: each.value for name, each in node.attributes.items()}
    if settings.get("transA", 0) or settings.get("alpha", 1) != 1 or settings.get("beta", 1) != 1:
        return None
    weight, axis = node.inputs[1], 0 if node.op_type == "Conv" or settings.get("transB") else 1
    if (
        axis
        and (transpose := made_by(weight, "Transpose"))
        and list(transpose.attributes.get_ints("perm", ())) != [0, 1]
    ):
        weight, axis = transpose.inputs[0], 0
    factors = None
    if product := made_by(weight, "Mul"):
        weight, factors = product.inputs[0], _rank_one(product.inputs[1])
        if factors is None or axis or settings.get("group", 1) != 1:
            return None
    if weight is None or (values := constant(weight)) is None or values.dtype != np.float32:
        return None
    if node.op_type == "Conv":
        if any(each is not None and constant(each) is None for each in node.inputs[2:]):
            return None
    elif values.ndim != 2:
        return None
    return Layer(node, weight, axis, *(factors or (np.ones(values.shape[axis], np.float32), None)))


def _rank_one(value: ir.Value | None) -> tuple[np.ndarray, np.ndarray] | None:
    """The two vectors, if `value` is their outer product, as a member of a batch ensemble has it."""
    value = reshape.inputs[0] if (reshape := made_by(value, "Reshape")) else value
    if (product := made_by(value, "Mul")) is None:
        return None
    rows, columns = map(constant, product.inputs)
    if (
        rows is None
        or columns is None
        or (rows.shape, columns.shape) != ((1, rows.size, 1), (1, 1, columns.size))
    ):
        return None
    return rows.ravel(), columns.ravel()
