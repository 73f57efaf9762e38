"""Which nodes of a trace differ between members. All others are the trunk, which runs once."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from uqconvert.graph.tracing import Trace
from uqconvert.methods.packed.operations import describe


class Obstacle(Exception):
    """Something in the graph that cannot be packed. The message names it."""


def member_nodes(trace: Trace, is_packed: Callable[[fx.Node], bool]) -> set[fx.Node]:
    """The calls of packed layers, and all that their values feed.

    Members write to tensors of their own, so later readers are rewired to the result of each such write.
    """
    members: set[fx.Node] = set()
    for node in trace.graph.nodes:
        fed = node.meta.get("from_data") and any(source in members for source in node.all_input_nodes)
        if fed or (node.op == "call_module" and is_packed(node)):
            members.add(node)
            if node.meta["mutates"]:
                _redirect_readers(trace, node)
    return members


def assigned(target: Tensor, index: Any, value: Any) -> Tensor:
    target[index] = value
    return target


def _redirect_readers(trace: Trace, write: fx.Node) -> None:
    target, written = write.all_input_nodes[0], write.meta["mutates"]
    if write.target is operator.setitem:
        write.target = assigned
        write.meta.update(shape=target.meta["shape"], storage=target.meta["storage"])
    if write.meta["storage"] == written and write.meta["shape"] == target.meta["shape"]:
        target.replace_all_uses_with(write, lambda user: user > write)
    for node in trace.graph.nodes:
        if node is write:
            return
        if node.meta["storage"] & written and any(
            user > write and user.meta.get("from_data", True) for user in node.users
        ):
            raise Obstacle(f"{describe(trace, write)} writes to a tensor that is read through another view")
