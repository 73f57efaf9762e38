"""From a captured program to an ONNX model, and from that to a session of onnxruntime."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime
import torch
from torch import Tensor
from torch.export import ExportedProgram

from uqconvert.engine.graph.inputs import Inputs
from uqconvert.errors import UQError
from uqconvert.files.export.axes import OpenAxes
from uqconvert.files.export.capturing import explaining

_LARGEST_BYTES = 2**31 - 2**26


def translated(program: ExportedProgram, axes: OpenAxes, outputs: list[str]) -> ir.Model:
    size = sum(tensor.nbytes for tensor in program.constants.values() if isinstance(tensor, Tensor))
    if size > _LARGEST_BYTES:
        raise UQError(
            f"The draws hold {size / 1e9:.1f} GB of weights, and an ONNX file at most 2 GB.",
            "Use fewer samples, convert a smaller part, or export to .pt2.",
        )
    with explaining():
        # The optimiser would fold each draw's norms into its own copy of the shared weights.
        result = torch.onnx.export(program, optimize=False, verbose=False)
    assert result is not None
    graph = result.model.graph
    _name_ends(graph, _input_names(axes.example), outputs)
    _name_axes(graph, axes)
    for node in ir.traversal.RecursiveGraphIterator(graph):
        # They hold stack traces, with this machine's paths.
        node.metadata_props.clear()
        _name_type_of_cast(node)
    graph.metadata_props.clear()
    return result.model


class Session:
    """A model in onnxruntime, on the CPU. It takes the inputs and gives the outputs in the graph's order."""

    def __init__(self, model: Path | ir.Model) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 3, torch.get_num_threads()
        source = model if isinstance(model, Path) else ir.to_proto(model).SerializeToString()
        with explaining():
            self.session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])

    @classmethod
    def of_part(cls, model: ir.Model, outputs: Sequence[ir.Value]) -> "Session":
        """For only these values, since onnxruntime computes a whole graph whichever outputs are asked for."""
        part = ir.convenience.extract(model.graph, model.graph.inputs, outputs)
        return cls(ir.Model(part, ir_version=model.ir_version))

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        given = {end.name: t.numpy() for end, t in zip(self.session.get_inputs(), tensors, strict=True)}
        return list(map(torch.from_numpy, self.session.run(None, given)))


def _name_type_of_cast(node: ir.Node) -> None:
    """onnxruntime warns whenever it loads a CastLike of two constants."""
    if node.op_type == "CastLike" and (like := node.inputs[1]) is not None and like.dtype is not None:
        node.op_type, node.attributes["to"] = "Cast", ir.AttrInt64("to", like.dtype)
        node.resize_inputs(1)


def _name_ends(graph: Any, inputs: list[str], outputs: list[str]) -> None:
    """The exporter names values after their ops, so one of them may already be called `mean`."""
    for value in (value for node in graph for value in node.outputs):
        if value.name in (*inputs, *outputs):
            value.name = f"{value.name}_value"
    for value, name in zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True):
        value.name = name


def _name_axes(graph: Any, axes: OpenAxes) -> None:
    """The exporter calls them s0 and so on, also within sizes such as 2*s0."""
    ends = zip(graph.inputs, axes.names, strict=True)
    names = {str(value.shape[axis]): name for value, own in ends for axis, name in own.items()}

    def renamed(size: Any) -> Any:
        is_fixed = isinstance(size, int) or size.value is None
        return size if is_fixed else re.sub(r"\w+", lambda word: names.get(word[0], word[0]), size.value)

    nodes = ir.traversal.RecursiveGraphIterator(graph)
    for value in (*graph.inputs, *(value for node in nodes for value in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape([*map(renamed, value.shape)])


def _input_names(example: Inputs) -> list[str]:
    keywords = [name for name, value in example.kwargs.items() if isinstance(value, Tensor)]
    count = len(example.tensors())
    if len(keywords) == count:
        return keywords
    return ["input"] if count == 1 else [f"input_{number}" for number in range(count)]
