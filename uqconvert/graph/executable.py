"""Turn some nodes of a trace into a function that runs on the network's live modules."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import fx, nn

from uqconvert.graph.tracing import Trace


def executable(
    trace: Trace,
    nodes: Iterable[fx.Node],
    inputs: Sequence[fx.Node],
    outputs: Any,
    extra: Mapping[fx.Node, nn.Module] | None = None,
) -> Callable[..., Any]:
    """A function from the values of `inputs` to those of `outputs`. `extra` overrides what a node calls."""
    graph = fx.Graph()
    attributes: dict[str, Any] = {}
    copies = {node: graph.placeholder(f"value_{index}") for index, node in enumerate(inputs)}
    for node in nodes:
        name = f"part_{len(attributes)}"
        if node.op == "get_attr":
            # Read on each run, since a draw may have substituted the tensor.
            owner, attribute = trace.slot(node) or (trace.tensor(node), None)
            attributes[name] = _Read(owner, attribute)
            copies[node] = graph.call_module(name)
            continue
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if node.op == "call_module":
            attributes[name] = extra[node] if extra and node in extra else trace.module(node)
            copies[node].target = name
    graph.output(fx.map_arg(outputs, copies.__getitem__))
    # The bare forward method: GraphModule's own call prints a listing for every error.
    return fx.GraphModule(attributes, graph).forward


class _Read(nn.Module):
    def __init__(self, owner: Any, attribute: str | None) -> None:
        super().__init__()
        self.source = (owner, attribute)

    def forward(self) -> Any:
        owner, attribute = self.source
        return owner if attribute is None else getattr(owner, attribute)
