"""Read and copy parts of an ONNX graph."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes


def constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def made_by(value: ir.Value | None, op: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type == op else None


def only_reader(value: ir.Value, *ops: str) -> ir.Node | None:
    """The one node that reads `value`, if it is one of these `ops`."""
    readers = value.consumers()
    is_alone = len(readers) == 1 and not value.is_graph_output()
    return readers[0] if is_alone and readers[0].op_type in ops else None


def downstream_of(graph: ir.Graph, starts: Iterable[ir.Value]) -> set[ir.Value]:
    """`starts`, and every value that is computed from one of them."""
    found = set(starts)
    for node in graph:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def has_control_flow(graph: ir.Graph) -> bool:
    return next(iter(graph.subgraphs()), None) is not None


class Builder:
    """Collects new `nodes`, in order. An array among a node's inputs becomes a constant."""

    def __init__(self) -> None:
        self.nodes: list[ir.Node] = []

    def __call__(self, op: str, *inputs: ir.Value | np.ndarray | np.generic, **attributes: Any) -> ir.Value:
        domain, _, op = op.rpartition("::")
        self.nodes.append(ir.node(op, [*map(self.value, inputs)], attributes, domain=domain, num_outputs=1))
        return self.nodes[-1].outputs[0]

    def value(self, given: ir.Value | np.ndarray | np.generic) -> ir.Value:
        return given if isinstance(given, ir.Value) else self("Constant", value=ir.tensor(np.asarray(given)))

    def copy(
        self, graph: ir.Graph, wanted: Sequence[ir.Value], stand_in: Callable[[ir.Value], ir.Value | None]
    ) -> list[ir.Value]:
        """Compute `wanted` again, by copies of the nodes of `graph`, from the values that have a `stand_in`."""
        new: dict[ir.Value | None, Any] = {None: None}
        needed, left = set[ir.Node | None](), list[Any](wanted)
        while left:
            if (value := left.pop()) not in new:
                new[value] = stand_in(value)
                if new[value] is None:
                    needed.add(value.producer())
                    left += value.producer().inputs
        for node in filter(needed.__contains__, graph):
            inputs, count = [new[value] for value in node.inputs], len(node.outputs)
            self.nodes.append(
                ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), num_outputs=count)
            )
            for value, again in zip(node.outputs, self.nodes[-1].outputs, strict=True):
                again.type, again.shape = value.type, value.shape
                new[value] = new.get(value) or again
        return [new[value] for value in wanted]


def forget_open_sizes(nodes: Iterable[ir.Node]) -> None:
    """onnxruntime takes sizes of the same name to be equal, which they are not among nodes from elsewhere."""
    for value in (value for node in nodes for value in node.outputs):
        if value.shape is not None and not value.is_graph_output():
            value.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape])


def tidy(model: ir.Model) -> None:
    """Drop what no output needs, and give every node and value a name of its own."""
    ir.passes.Sequential(passes.TopologicalSortPass(), passes.RemoveUnusedNodesPass(), passes.NameFixPass())(
        model
    )
