"""The fast form of a network: a trunk that runs once, and a tail that runs for each draw."""

import math
from collections.abc import Collection, Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from uqconvert.engine import passes
from uqconvert.engine.features import add_taps, recording_nothing
from uqconvert.engine.fused import FusedConv
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.graph.layers import kind_of
from uqconvert.engine.graph.rewriting import Slot, substituted
from uqconvert.engine.graph.tracing import Trace, trace
from uqconvert.engine.partition import executable, random_nodes, writes_noise_in_place
from uqconvert.engine.trunk_cache import active_cache, split_trunk

Values = list[tuple[nn.Module, str, Any]]


class Program:
    """`slots` are the tensors that draws substitute. With `training`, nothing that learns or varies is fused.

    The inputs of the layers in `tapped` can be recorded as features.
    """

    def __init__(
        self,
        net: nn.Module,
        example: Inputs,
        slots: Collection[Slot],
        *,
        fuse: bool,
        training: bool = False,
        tapped: Collection[str] = (),
    ) -> None:
        traced = trace(net, example)
        passes.drop_identities(traced)
        if fuse and training:
            passes.contiguous_group_norms(traced)
        taps = add_taps(traced, tapped)
        random = random_nodes(traced, slots)
        self.fuses, self.tapped, self.taps_in_tail = fuse, set(taps.values()), bool(random & taps.keys())
        overwrites = writes_noise_in_place(traced, slots)
        self.channels_last = fuse and any(isinstance(module, nn.Conv2d) for module in net.modules())
        heads = passes.full_precision_heads(traced)
        calls = heads | (_optimise(traced, random, heads, training) if fuse else {})
        self._split(traced, random, calls, example, training)
        self.varied = {module for module, _ in slots}
        steps = [
            step for module in calls.values() for step in module.modules() if isinstance(step, FusedConv)
        ]
        self.fused = steps
        self.refolded = [step for step in steps if {step.conv, step.norm} & self.varied]
        self.only_folded = _only_folded(traced, calls, steps)
        tail = [node for node in traced.graph.nodes if node in random]
        self.tail_elements_per_row = (
            sum(math.prod(node.meta["shape"] or ()) for node in tail) // example.batch_size + 1
        )
        called = (
            inner
            for node in tail
            if (module := traced.module(node)) is not None
            for inner in module.modules()
        )
        # torch.vmap runs convolutions and fused attention no faster than a loop does.
        attends = any(node.target is F.scaled_dot_product_attention for node in tail)
        heavy = any(kind_of(m) == "conv" or isinstance(m, nn.MultiheadAttention) for m in called)
        self.batches_draws = not (attends or heavy or traced.opaque or overwrites)

    def _split(
        self,
        traced: Trace,
        random: set[fx.Node],
        calls: dict[fx.Node, nn.Module],
        example: Inputs,
        training: bool,
    ) -> None:
        *nodes, output = traced.graph.nodes
        inputs = [node for node in nodes if node.op == "placeholder"]
        shared = [
            n for n in nodes if n not in random and any(user in random or user is output for user in n.users)
        ]
        trunk = [node for node in nodes if node not in random and node.op != "placeholder"]
        self._trunk = executable(traced, trunk, inputs, tuple(shared), calls)
        tensors = [tensor.clone() for tensor in example.tensors()]
        self._split_trunk = cache(partial(split_trunk, traced, trunk, shared, calls, tensors, training))
        self._tail = executable(
            traced, [node for node in nodes if node in random], shared, output.args[0], calls
        )
        written = set().union(*(node.meta["mutates"] for node in nodes))
        self._writes_to_input = any(node.meta["storage"] & written for node in inputs)
        self._copied = [self._writes_to_input and bool(node.meta["storage"] & written) for node in shared]

    def trunk(self, inputs: Inputs) -> tuple[Any, ...]:
        tensors = [t.clone() if self._writes_to_input else t for t in inputs.tensors()]
        if self.channels_last:
            tensors = [t.contiguous(memory_format=torch.channels_last) if t.ndim == 4 else t for t in tensors]
        if (
            (kept := active_cache()) is None
            # An accelerator runs the stem sooner than it sends the batch back to be hashed.
            or not tensors[0].is_cpu
            or inputs.whole
            or self._writes_to_input
            or any(t.requires_grad for t in tensors)
        ):
            return self._trunk(*tensors)
        with recording_nothing():
            split = self._split_trunk()
        return self._trunk(*tensors) if split is None else split(tensors, kept)

    def tail(self, shared: tuple[Any, ...]) -> Tensor:
        if self._writes_to_input:
            shared = tuple(
                v.clone() if copied and isinstance(v, Tensor) else v
                for v, copied in zip(shared, self._copied, strict=True)
            )
        return self._tail(*shared)

    def prepare(self, values: Values, keep: bool) -> Values:
        """A draw's substitutions with its norms folded. With `keep`, do more work now and less in each pass."""
        if not self.refolded:
            return values
        with substituted(values):
            folded = [
                (step, "current", step.fold(keep) if keep or step.conv in self.varied else step.fold_lazily())
                for step in self.refolded
            ]
        return [value for value in values if value[0] not in self.only_folded] + folded

    def bytes_per_draw(self, tensors: Iterable[Tensor], keep: bool) -> int:
        """Roughly what `prepare` returns, where the draw sets `tensors`."""
        folded = (step.conv.weight for step in self.refolded if keep or step.conv in self.varied)
        return sum(tensor.nbytes for tensor in (*tensors, *folded))

    def folded_tensors(self) -> list[Tensor]:
        modules = [module for step in self.fused for module in (step.conv, step.norm) if module is not None]
        return [tensor for module in modules for tensor in (*module.parameters(), *module.buffers())]


def _optimise(
    traced: Trace, random: set[fx.Node], heads: Collection[fx.Node], training: bool
) -> dict[fx.Node, nn.Module]:
    def allowed(node: fx.Node) -> bool:
        module = traced.module(node)
        learns = module is not None and any(parameter.requires_grad for parameter in module.parameters())
        return node not in heads and not (training and (learns or node in random))

    passes.allow_any_layout(traced)
    return passes.fuse_convolutions(traced, random, allowed)


def _only_folded(traced: Trace, calls: dict[fx.Node, nn.Module], steps: list[FusedConv]) -> set[nn.Module]:
    """The layers whose tensors nothing reads but their fused step."""
    folded = {module for step in steps for module in (step.conv, step.norm) if module is not None}
    for node in traced.graph.nodes:
        if (slot := traced.slot(node)) is not None:
            folded.discard(slot[0])
        elif (
            not isinstance(calls.get(node), FusedConv | nn.Sequential)
            and (module := traced.module(node)) is not None
        ):
            folded -= set(module.modules())
    return folded
