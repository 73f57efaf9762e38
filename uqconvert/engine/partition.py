"""Split a trace into the trunk, which runs once, and the nodes that run for each draw, and make each part callable."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from torch import fx, nn

from uqconvert.engine.graph.rewriting import Slot
from uqconvert.engine.graph.tracing import Trace
from uqconvert.engine.noise import NoiseLayer
from uqconvert.torch_internals import has_hooks


def is_random_module(module: nn.Module, varied: Collection[nn.Module]) -> bool:
    return any(isinstance(inner, NoiseLayer) or inner in varied for inner in module.modules())


def random_nodes(trace: Trace, slots: Collection[Slot]) -> set[fx.Node]:
    """The nodes that noise, or one of the tensors in `slots`, feeds, and those whose memory such a node writes to."""
    nodes, random = _operations(trace), _noisy_nodes(trace, slots)
    while True:
        unsafe = _unsafe_storage(nodes, random)
        more = {node for node in nodes if (node.meta["storage"] | node.meta["mutates"]) & unsafe} - random
        if not more:
            return random
        random = _with_users(nodes, random | more)


def writes_noise_in_place(trace: Trace, slots: Collection[Slot]) -> bool:
    """Whether a draw's values overwrite a tensor that was the same for all draws, which `torch.vmap` cannot do."""
    noisy = _noisy_nodes(trace, slots)
    return any(node.meta["mutates"] and node.all_input_nodes[0] not in noisy for node in noisy)


def _operations(trace: Trace) -> list[fx.Node]:
    return [node for node in trace.graph.nodes if node.op not in ("placeholder", "output")]


def _noisy_nodes(trace: Trace, slots: Collection[Slot]) -> set[fx.Node]:
    varied, nodes = {module for module, _ in slots}, _operations(trace)
    sources = {
        node
        for node in nodes
        if trace.slot(node) in slots
        or ((module := trace.module(node)) is not None and is_random_module(module, varied))
    }
    return _with_users(nodes, sources)


def _with_users(nodes: list[fx.Node], found: set[fx.Node]) -> set[fx.Node]:
    for node in nodes:
        if any(source in found for source in node.all_input_nodes):
            found.add(node)
    return found


def _unsafe_storage(nodes: list[fx.Node], random: set[fx.Node]) -> set[int]:
    """Memory that a draw writes to, or that the trunk writes to after a draw should have read it."""
    read_by_draws: set[int] = set()
    unsafe: set[int] = set()
    for node in nodes:
        if node in random:
            unsafe |= node.meta["mutates"]
            read_by_draws.update(*(source.meta["storage"] for source in node.all_input_nodes))
        else:
            unsafe |= node.meta["mutates"] & read_by_draws
    return unsafe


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
            copies[node] = graph.call_method("forward", (graph.get_attr(name),))
        elif node.op == "call_module":
            attributes[name] = extra[node] if extra and node in extra else trace.module(node)
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            # `__call__` takes as long as a small layer does. A layer that gains a hook gets a new program.
            method = "__call__" if has_hooks(attributes[name]) else "forward"
            copies[node] = graph.call_method(method, (graph.get_attr(name), *args), kwargs)
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(fx.map_arg(outputs, copies.__getitem__))
    module = fx.GraphModule(attributes, graph)
    vars(module).update(attributes)  # They are found there without a failed lookup first.
    # The bare forward method: GraphModule's own call prints a listing for every error.
    return module.forward


class _Read(nn.Module):
    def __init__(self, owner: Any, attribute: str | None) -> None:
        super().__init__()
        self.source = (owner, attribute)

    def forward(self) -> Any:
        owner, attribute = self.source
        return owner if attribute is None else getattr(owner, attribute)
