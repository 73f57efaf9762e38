"""Find the nodes that must run again for each draw. All others form the trunk, which runs once."""

from collections.abc import Collection

from torch import fx, nn

from uqconvert.graph.rewriting import Slot
from uqconvert.graph.tracing import Trace
from uqconvert.inference.noise import NoiseLayer


def is_random_module(module: nn.Module, varied: Collection[nn.Module]) -> bool:
    return any(isinstance(inner, NoiseLayer) or inner in varied for inner in module.modules())


def random_nodes(trace: Trace, slots: Collection[Slot]) -> set[fx.Node]:
    """The nodes that noise, or one of the tensors in `slots`, feeds."""
    varied = {module for module, _ in slots}
    nodes = [node for node in trace.graph.nodes if node.op not in ("placeholder", "output")]
    random = {
        node
        for node in nodes
        if trace.slot(node) in slots
        or ((module := trace.module(node)) is not None and is_random_module(module, varied))
    }
    while True:
        for node in nodes:
            if any(source in random for source in node.all_input_nodes):
                random.add(node)
        unsafe = _unsafe_storage(nodes, random)
        more = {node for node in nodes if (node.meta["storage"] | node.meta["mutates"]) & unsafe} - random
        if not more:
            return random
        random |= more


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
