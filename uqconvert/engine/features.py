"""Named features: what enters some of the layers with noise off, read during a pass."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from torch import Tensor, fx, nn

from uqconvert.engine.graph.rewriting import module_at
from uqconvert.engine.graph.tracing import Trace


@dataclass(frozen=True)
class Feature:
    """The input of the layer at `path`. `reduce` must give a new tensor, since the pass may overwrite that one.

    Of a layer that runs several times it is the last input or, with `first`, the first.
    """

    path: str
    reduce: Callable[[Tensor], Tensor] = Tensor.clone
    first: bool = False


@dataclass(frozen=True)
class Features:
    """For one batch: the features that a caller wants, and the `values` that a pass has found for them."""

    wanted: Mapping[str, Feature]
    values: dict[str, Tensor] = field(default_factory=dict)

    @cached_property
    def paths(self) -> frozenset[str]:
        return frozenset(feature.path for feature in self.wanted.values())

    @property
    def pending(self) -> bool:
        return len(self.values) < len(self.wanted)


_recording: ContextVar[Features | None] = ContextVar("recording", default=None)


@contextmanager
def recording(features: Features | None, net: nn.Module, tapped: Collection[str] = ()) -> Iterator[None]:
    """A program records the paths in `tapped` itself. Any other layer gets a hook for this pass."""
    if features is None:
        yield
        return
    layers = {path: module_at(net, path) for path in features.paths.difference(tapped)}
    hooks = [
        each.register_forward_pre_hook(partial(_hook, path), with_kwargs=True)
        for path, each in layers.items()
    ]
    token = _recording.set(features)
    try:
        yield
    finally:
        _recording.reset(token)
        for hook in hooks:
            hook.remove()


@contextmanager
def recording_nothing() -> Iterator[None]:
    """For a pass on other inputs than the batch's."""
    token = _recording.set(None)
    try:
        yield
    finally:
        _recording.reset(token)


def recorded_paths() -> frozenset[str]:
    return frozenset() if (features := _recording.get()) is None else features.paths


def _hook(path: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
    record(path, next(iter(args or kwargs.values())))


def record(path: str, x: Tensor) -> None:
    if (features := _recording.get()) is not None:
        for name, feature in features.wanted.items():
            if feature.path == path and not (feature.first and name in features.values):
                features.values[name] = feature.reduce(x)


def add_taps(trace: Trace, paths: Collection[str]) -> dict[fx.Node, str]:
    """Put a `record` node before each call of these layers. Unlike a hook, it lets the layer be fused."""
    layers, taps = {module_at(trace.net, path): path for path in paths}, {}
    for node in trace.graph.find_nodes(op="call_module"):
        if (layer := trace.module(node)) in layers:
            with trace.graph.inserting_before(node):
                tap = trace.graph.call_function(record, (layers[layer], node.all_input_nodes[0]))
            tap.meta.update(node.meta, shape=None, storage=set(), mutates=set())
            taps[tap] = layers[layer]
    return taps
