"""Under `mean_draws`, let an ONNX graph do the later work for the unsettled rows alone.

The captured graph computes everything for every row, and then chooses with `Where`. All that only those choices need
moves into the branch of an `If`, which reads the unsettled rows and does not run when there are none.
"""

from functools import cache

import numpy as np
import onnx_ir as ir

from uqconvert.files.export.axes import BATCH
from uqconvert.files.export.editing import (
    Builder,
    downstream_of,
    forget_open_sizes,
    has_control_flow,
    made_by,
    tidy,
)
from uqconvert.messages import warn

_CHOSEN = 1


def skip_settled_rows(model: ir.Model) -> None:
    graph = model.graph
    tidy(model)
    choices: dict[ir.Value, set[ir.Node]] = {}
    for node in graph:
        if (mask := _mask_of_rows(node)) is not None:
            choices.setdefault(mask, set()).add(node)
    work = {mask: _only_for(graph, nodes) for mask, nodes in choices.items()}
    if not work or has_control_flow(graph):
        warn("This export gives the results of mean_draws, but it computes every draw for every input.")
        return
    unsettled = max(work, key=lambda mask: len(work[mask]))
    skippable = work[unsettled]
    selectors = [node for node in graph if node in choices[unsettled] and node not in skippable]
    later = {node: node.inputs[_CHOSEN] for node in selectors}
    results = [*dict.fromkeys(v for v in later.values() if v is not None and v.producer() in skippable)]
    outer = Builder()
    marks = outer("Cast", unsettled, to=ir.DataType.INT64)
    # Neither the work that moves nor anything that is made of the choices is ready when the branch runs.
    unready = downstream_of(graph, (value for node in (*skippable, *selectors) for value in node.outputs))
    branches = {
        "then_branch": _for_unsettled_rows(graph, results, unsettled, unready),
        "else_branch": _placeholders(results),
    }
    is_needed = outer("Greater", outer("ReduceSum", marks, keepdims=0), np.int64(0))
    branch = ir.node("If", [is_needed], branches, num_outputs=len(results))
    graph.extend([*outer.nodes, branch])
    for node, value in later.items():
        if value in results:
            node.replace_input_with(_CHOSEN, branch.outputs[results.index(value)])
    tidy(model)


def _mask_of_rows(node: ir.Node) -> ir.Value | None:
    """The comparison with one result for each input that `node` chooses by, if it is such a `Where`."""
    if node.op_type != "Where":
        return None
    mask = node.inputs[0]
    while step := made_by(mask, "Reshape") or made_by(mask, "Identity"):
        mask = step.inputs[0]
    return mask if mask and made_by(mask, "Greater") and [*map(str, mask.shape or ())] == [BATCH] else None


def _only_for(graph: ir.Graph, choices: set[ir.Node]) -> set[ir.Node]:
    """The nodes whose results count only where the mask of `choices` is true."""
    found, varying = set[ir.Node](), downstream_of(graph, graph.inputs)
    for node in reversed(graph):
        uses = (use for value in node.outputs for use in value.uses())
        is_inner = node.outputs[0] in varying and not any(value.is_graph_output() for value in node.outputs)
        if is_inner and all(reader in found or (reader in choices and at == _CHOSEN) for reader, at in uses):
            found.add(node)
    return found


def _batch_axis(value: ir.Value) -> int | None:
    """None unless one axis has a place for each input, and no other depends on their number."""
    sizes = [*map(str, value.shape or ())]
    return sizes.index(BATCH) if BATCH in sizes and sum(BATCH in size for size in sizes) == 1 else None


def _for_unsettled_rows(
    graph: ir.Graph, results: list[ir.Value], unsettled: ir.Value, unready: set[ir.Value]
) -> ir.Graph:
    """`results` at their full size. A settled row gets a neighbour's, which no choice takes."""
    add, varying = Builder(), downstream_of(graph, graph.inputs)
    marks = add("Cast", unsettled, to=ir.DataType.INT64)
    rows = add("Reshape", add("NonZero", marks), np.array([-1]))

    @cache
    def stand_in(value: ir.Value) -> ir.Value | None:
        if value not in varying:
            return value
        if value not in unready and (axis := _batch_axis(value)) is not None:
            return add("Gather", value, rows, axis=axis)
        # Anything else, such as the size of the batch, is computed again from the rows.
        return value if value.is_graph_input() else None

    found = add.copy(graph, results, stand_in)
    forget_open_sizes(add.nodes)
    places = add("Sub", add("CumSum", marks, np.int64(0)), np.int64(1))
    outputs = []
    for own, whole in zip(found, results, strict=True):
        axis = _batch_axis(whole)
        outputs.append(add("Identity", own) if axis is None else add("Gather", own, places, axis=axis))
        outputs[-1].type = whole.type
    return _branch("unsettled", add, outputs)


def _placeholders(results: list[ir.Value]) -> ir.Graph:
    """Zeros that broadcast as `results` do."""
    add, outputs = Builder(), []
    for value in results:
        assert value.shape is not None and value.dtype is not None
        sizes = np.array([size if isinstance(size, int) else 1 for size in value.shape], np.int64)
        outputs.append(add("Expand", np.zeros((), value.dtype.numpy()), sizes))
        outputs[-1].type = value.type
    return _branch("settled", add, outputs)


def _branch(name: str, add: Builder, outputs: list[ir.Value]) -> ir.Graph:
    for number, value in enumerate(value for node in add.nodes for value in node.outputs):
        value.name = f"{name}_{number}"
    return ir.Graph([], outputs, nodes=add.nodes, name=name)
