"""Keep each example's output of a trunk's first part, its stem, so that later passes over the same data skip it.

Entries are found by the content of the example and of the stem, so other models of the same source find them too.
Only the CPU keeps any.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import xxhash
from torch import Tensor, fx, nn

from uqconvert.engine.features import record, recorded_paths
from uqconvert.engine.graph.layers import kind_of, updates_statistics
from uqconvert.engine.graph.tracing import Trace
from uqconvert.engine.partition import executable
from uqconvert.engine.weights import checksum
from uqconvert.hardware import agree, generators_kept
from uqconvert.torch_internals import tensors_of

MEMORY_BYTES = 2**30
# A stem with fewer activations than this for each example runs faster than it is looked up.
_FEWEST_ACTIVATIONS = 2**14


@dataclass
class TrunkCache:
    """Nothing is evicted: passes go round the data, so the first entries are as useful as any."""

    rows: dict[Hashable, Tensor] = field(default_factory=dict)
    used_bytes: int = 0


_active: ContextVar[TrunkCache | None] = ContextVar("trunk_cache", default=None)
active_cache = _active.get


@contextmanager
def using(cache: TrunkCache | None) -> Iterator[None]:
    token = _active.set(cache)
    try:
        yield
    finally:
        _active.reset(token)


@contextmanager
def keeping_trunks() -> Iterator[None]:
    """A block within another shares its cache. The outermost one frees it."""
    with using(active_cache() or TrunkCache()):
        yield


@dataclass(frozen=True)
class SplitTrunk:
    """`stem` gives one tensor with a row for each example, and `rest` takes that and the inputs.

    `later_taps` are the paths of the features that are recorded after the stem alone.
    """

    stem: Callable[..., Tensor]
    rest: Callable[..., tuple[Any, ...]]
    identity: str
    later_taps: frozenset[str]

    def __call__(self, tensors: Sequence[Tensor], cache: TrunkCache) -> tuple[Any, ...]:
        precision = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        keys = [(self.identity, precision, row) for row in _row_hashes(tensors)]
        if recorded_paths() <= self.later_taps and all(key in cache.rows for key in keys):
            return self.rest(_stacked([cache.rows[key] for key in keys]), *tensors)
        value = self.stem(*tensors)
        for key, row in zip(keys, value.detach(), strict=True):
            if key not in cache.rows and cache.used_bytes + row.nbytes <= MEMORY_BYTES:
                cache.rows[key] = row.clone()
                cache.used_bytes += row.nbytes
        return self.rest(value, *tensors)


def _stacked(rows: list[Tensor]) -> Tensor:
    """Stack the rows in the layout that the stem gave."""
    if rows[0].ndim == 3 and rows[0].permute(1, 2, 0).is_contiguous():
        return torch.stack([row.permute(1, 2, 0) for row in rows]).permute(0, 3, 1, 2)
    return torch.stack(rows)


def _row_hashes(tensors: Sequence[Tensor]) -> list[bytes]:
    size = len(tensors[0])
    batched = [t for t in tensors if t.shape[:1] == (size,)]
    whole = {str(at): t for at, t in enumerate(tensors) if t.shape[:1] != (size,)}
    common = checksum(whole, repr([(t.dtype, t.shape[1:]) for t in batched])).encode()
    arrays = [t.detach().reshape(size, -1).contiguous().view(torch.uint8).numpy() for t in batched]
    return [
        common + b"".join(xxhash.xxh3_128_digest(each[row].data) for each in arrays) for row in range(size)
    ]


def split_trunk(
    traced: Trace,
    trunk: Sequence[fx.Node],
    outputs: Sequence[fx.Node],
    calls: Mapping[fx.Node, nn.Module],
    example: Sequence[Tensor],
    training: bool,
) -> SplitTrunk | None:
    """At the latest tensor that all the heavy work before it flows through. None if there is no such tensor."""
    inputs, size = traced.graph.find_nodes(op="placeholder"), len(example[0])

    def modules(node: fx.Node) -> list[nn.Module]:
        module = calls.get(node) or traced.module(node)
        return [] if module is None else list(module.modules())

    def changes(node: fx.Node) -> bool:
        if node.op == "get_attr":
            return traced.tensor(node).requires_grad
        return any(_learns_or_is_random(each) for each in _with_folded(modules(node)))

    fixed = next((at for at, node in enumerate(trunk) if training and changes(node)), len(trunk))
    taps = traced.graph.find_nodes(op="call_function", target=record)
    if len(taps) == 1 and taps[0] in trunk:
        # A stem that records a feature can never be skipped. Several taps would leave too short a one.
        fixed = min(fixed, trunk.index(taps[0]))
    heavy = {
        node for node in trunk if any(kind_of(m) in ("linear", "conv") for m in _with_folded(modules(node)))
    }
    for at in reversed(range(fixed)):
        cut, before, after = trunk[at], trunk[: at + 1], trunk[at + 1 :]
        if (
            sum(math.prod(node.meta["shape"] or ()) for node in heavy.intersection(before))
            < _FEWEST_ACTIVATIONS * size
        ):
            return None
        again = _needed([*after, *outputs], cut).intersection(before)
        if (cut.meta["shape"] or ())[:1] != (size,) or any(n in heavy or n.meta["mutates"] for n in again):
            continue
        stem = executable(traced, before, inputs, cut, calls)
        rest = executable(
            traced, [*(n for n in before if n in again), *after], [cut, *inputs], tuple(outputs), calls
        )
        if not _keeps_examples_apart(stem, example):
            return None
        steps = [node for node in before if node.target is not record]
        layers = _with_folded([module for node in steps for module in modules(node)])
        tensors = [t for layer in layers for t in tensors_of(layer)]
        tensors += [traced.tensor(node) for node in steps if node.op == "get_attr"]
        code = repr([(n.target, fx.map_arg((n.args, n.kwargs), lambda arg: str(arg.target))) for n in steps])
        distinct = {str(number): t for number, t in enumerate(dict.fromkeys(tensors))}
        later_taps = {str(tap.args[0]) for tap in taps} - {str(tap.args[0]) for tap in taps if tap in before}
        return SplitTrunk(stem, rest, checksum(distinct, code + repr(layers)), frozenset(later_taps))
    return None


def _with_folded(modules: list[nn.Module]) -> list[nn.Module]:
    """A fused step stands for its convolution and its norm."""
    folded = (getattr(module, name, None) for module in modules for name in ("conv", "norm"))
    return [*modules, *(each for each in folded if isinstance(each, nn.Module))]


def _learns_or_is_random(module: nn.Module) -> bool:
    by_mode = updates_statistics(module) or "drop" in type(module).__name__.lower()
    return (module.training and by_mode) or any(p.requires_grad for p in module.parameters(recurse=False))


def _needed(wanted: list[fx.Node], given: fx.Node) -> set[fx.Node]:
    found: set[fx.Node] = set()
    while wanted:
        if (node := wanted.pop()) is not given and node not in found:
            found.add(node)
            wanted += node.all_input_nodes
    return found


@torch.no_grad()
def _keeps_examples_apart(stem: Callable[..., Tensor], example: Sequence[Tensor]) -> bool:
    """An example's row must depend neither on chance nor on the rest of its batch."""
    size = len(example[0])
    alone = [t[:1].expand_as(t) if t.shape[:1] == (size,) else t for t in example]
    with generators_kept(example[0].device), torch.autocast("cpu", enabled=False):
        first, second = (stem(*(t.clone() for t in each)) for each in (example, alone))
    return isinstance(first, Tensor) and agree(second, first[:1].expand_as(first), tolerance=1e-5)
