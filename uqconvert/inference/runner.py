"""Run a network under many draws: by a program checked against the plain path, or else by that path."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from uqconvert.distributed import current_shard
from uqconvert.errors import brief
from uqconvert.graph.inputs import Inputs
from uqconvert.graph.proxy import StaleTrace
from uqconvert.graph.rewriting import first_weight, slots_of, substituted
from uqconvert.graph.tracing import has_hooks
from uqconvert.inference.agreement import agree
from uqconvert.inference.fingerprint import Fingerprint
from uqconvert.inference.noise import Draw, NoiseLayer, Variation
from uqconvert.inference.program import Program, Values
from uqconvert.messages import logger

_CACHE_BYTES = 512 * 2**20
_PROGRAMS_KEPT = 8
# Draws through small layers run as one batched product, of about this many activations.
_BATCHED_ELEMENTS = 2**21
_FEWEST_BATCHED = 12


@dataclass
class Built:
    """A program, or None where none agreed with the plain path, and the draws prepared for it."""

    program: Program | None
    fingerprint: Fingerprint
    prepared: dict[Hashable, Values] = field(default_factory=dict)
    prepared_for: Hashable = None
    batches_draws: bool = True
    noise: dict[str, Any] = field(default_factory=dict)


class Runner:
    """`owner` holds every tensor that the outputs depend on. A draw of None is the centre: no noise."""

    def __init__(self, owner: nn.Module, net: nn.Module, variations: Sequence[Variation]) -> None:
        self.owner, self.net, self.variations = owner, net, variations
        self.layers = [module for module in net.modules() if isinstance(module, NoiseLayer)]
        self.slots = slots_of(net, (name for variation in variations for name in variation.names()))
        self.built: dict[Hashable, Built] = {}
        # A draw changes the network's attributes while it runs.
        self.lock = threading.RLock()
        # For export: only the network's own ops, on its own weights.
        self.portable = False

    def values(self, draw: Draw | None) -> Values:
        values: Values = []
        for variation in self.variations:
            tensors = variation.centre(self.net) if draw is None else variation.tensors(self.net, draw)
            values += [(*slot, tensor) for name, tensor in tensors.items() for slot in self.slots[name]]
        return values

    @contextmanager
    def under(self, draw: Draw | None, values: Values | None = None) -> Iterator[None]:
        """Make the network compute this draw's function."""
        with self.lock:
            for layer in self.layers:
                vars(layer)["calls"] = 0
            noise = [(layer, "draw", draw) for layer in self.layers]
            with substituted(noise + (self.values(draw) if values is None else values)):
                yield

    def plain(self, inputs: Inputs, draw: Draw | None) -> Tensor:
        with self.under(draw):
            return inputs.call(self.net)

    def infer(self, inputs: Inputs, draws: "DrawPlan") -> Iterator[Tensor]:
        """Outputs [some draws, batch, ...], in order, without gradients."""
        built, shared = self._start(inputs, draws.draw(0), training=False)
        done = 0
        try:
            if built.program is not None and not self.portable:
                for outputs in self._tails(built, built.program, shared, inputs.batch_size, draws):
                    yield outputs
                    done += len(outputs)
            elif built.program is not None:
                for index in draws.indices:
                    yield self._tail(built.program, shared, draws.draw(index))[None]
                    done += 1
        except StaleTrace:
            self._retrace(inputs, draws.draw(0), training=False)
        for index in draws.indices[done:]:
            yield self.plain(inputs, draws.draw(index))[None]

    def train(self, inputs: Inputs, draws: Sequence[Draw]) -> list[Tensor]:
        """Differentiable outputs. A frozen trunk is folded, and any trunk runs once for all the draws."""
        if inputs.returned is None and (len(draws) > 1 or any(t.ndim == 4 for t in inputs.tensors())):
            built, shared = self._start(inputs, draws[0], training=True)
            try:
                if built.program is not None:
                    return [self._tail(built.program, shared, draw) for draw in draws]
            except StaleTrace:
                self._retrace(inputs, draws[0], training=True)
        return [self.plain(inputs, draw) for draw in draws]

    def _tail(self, program: Program, shared: Any, draw: Draw | None, values: Values | None = None) -> Tensor:
        with self.under(draw, values):
            return program.tail(shared).contiguous()

    def _tails(
        self, built: Built, program: Program, shared: Any, rows: int, draws: "DrawPlan"
    ) -> Iterator[Tensor]:
        size = program.bytes_per_draw(
            t for slots in self.slots.values() if (t := getattr(*slots[0])) is not None
        )
        left = draws.indices
        chunk = min(_BATCHED_ELEMENTS // (program.tail_elements_per_row * rows + size // 4), 4096)
        batched = min(chunk, len(left)) >= _FEWEST_BATCHED and program.batches_draws
        while (
            batched
            and left
            and (outputs := self._batched(built, program, shared, draws, left[:chunk])) is not None
        ):
            yield outputs
            left = left[chunk:]
        if not left:
            return
        keep = draws.recurs and size * draws.count <= _CACHE_BYTES
        key = (
            draws.key,
            torch.is_autocast_enabled(self._device()) and torch.get_autocast_dtype(self._device()),
        )
        if keep and built.prepared_for != key:
            built.prepared, built.prepared_for = {}, key
        prepared = built.prepared if keep else {}
        for index in left:
            draw = draws.draw(index)
            with self.lock:
                values = prepared.get(index) or program.prepare(self.values(draw), keep)
            if keep:
                prepared[index] = values
            yield self._tail(program, shared, draw, values)[None]

    def _batched(
        self, built: Built, program: Program, shared: Any, draws: "DrawPlan", span: range
    ) -> Tensor | None:
        def run(index: Tensor) -> Tensor:
            return self._tail(program, shared, draws.draw(index, span, built.noise))

        if built.batches_draws:
            try:
                return torch.vmap(run, randomness="same")(
                    torch.arange(span.start, span.stop, device=self._device())
                )
            except (RuntimeError, TypeError, ValueError) as error:
                logger.debug("Draws cannot be batched: %s", brief(error))
                built.batches_draws = False
        return None

    def _device(self) -> Any:
        return first_weight(self.owner).device.type

    def _key(self, inputs: Inputs, training: bool) -> Hashable:
        state = [(id(module), module.training, has_hooks(module)) for module in self.net.modules()]
        learning = [parameter.requires_grad for parameter in self.net.parameters()] if training else []
        return inputs.signature(), training, tuple(state), tuple(learning)

    def _watched(self, program: Program | None, training: bool) -> list[Tensor]:
        if training:
            return program.folded_tensors() if program else []
        modules = list(self.owner.modules())
        return [
            t
            for module in modules
            for kept in (module._parameters, module._buffers)
            for t in kept.values()
            if t is not None
        ]

    def _start(self, inputs: Inputs, draw: Draw | None, training: bool) -> tuple[Built, Any]:
        """A current program for these inputs, and the values of its trunk."""
        with self.lock:
            key = self._key(inputs, training)
            exact_key = (key, inputs.shapes())
            # A trace that went stale halfway through a pass would leave the other processes waiting.
            key = exact_key if exact_key in self.built or current_shard() else key
            built = self.built.get(key)
            if built is None or not built.fingerprint.matches(self._watched(built.program, training)):
                try:
                    built = self._build(
                        key, inputs if key is exact_key else inputs.rows(slice(2)), draw, training
                    )
                except RuntimeError:
                    # An input with no batch axis may have been cut, if it is as long as the batch.
                    built = self._retrace(inputs, draw, training)
            try:
                return built, built.program and built.program.trunk(inputs)
            except StaleTrace:
                built = self._retrace(inputs, draw, training)
                return built, built.program and built.program.trunk(inputs)

    def _retrace(self, inputs: Inputs, draw: Draw | None, training: bool) -> Built:
        """The network's code depends on a size, so inputs of just this shape get their own program."""
        with self.lock:
            key = (self._key(inputs, training), inputs.shapes())
            return self._build(key, inputs, draw, training)

    def _build(self, key: Hashable, example: Inputs, draw: Draw | None, training: bool) -> Built:
        self.built.pop(key, None)
        example = example.map(Tensor.detach)
        draw = Draw(0, 0, 0) if draw is None or draw.seed is None else draw
        with torch.autocast(self._device(), enabled=False), torch.no_grad():
            expected = self._without_effects(lambda: self.plain(example, draw))
            fused = None if self.portable else self._checked(example, draw, expected, True, training)
            program = fused or self._checked(example, draw, expected, False, training)
        while len(self.built) >= _PROGRAMS_KEPT:
            del self.built[next(iter(self.built))]
        self.built[key] = Built(program, Fingerprint(self._watched(program, training)))
        return self.built[key]

    def _checked(
        self, example: Inputs, draw: Draw, expected: Tensor, fuse: bool, training: bool
    ) -> Program | None:
        def run_twice(program: Program) -> Tensor:
            # The second pass shows whether the first one damaged the trunk's values.
            shared, values = program.trunk(example), program.prepare(self.values(draw), keep=False)
            first = self._tail(program, shared, draw, values)
            return first if training else self._tail(program, shared, draw, values)

        try:
            program = Program(
                self.net,
                example,
                {slot for slots in self.slots.values() for slot in slots},
                fuse=fuse,
                training=training,
            )
            if agree(self._without_effects(lambda: run_twice(program)), expected):
                return program
            logger.debug("A program (fuse=%s) disagrees with the plain path", fuse)
        except Exception as error:  # The plain path has run, so whatever fails here only costs speed.
            logger.debug("A program (fuse=%s) fails: %s", fuse, brief(error))
        return None

    def _without_effects(self, run: Callable[[], Tensor]) -> Tensor:
        """In train mode a pass moves norm statistics and the global generator."""
        if not self.net.training:
            return run()
        saved = [(buffer, buffer.clone()) for buffer in self.owner.buffers()]
        try:
            with torch.random.fork_rng(
                devices=[] if self._device() == "cpu" else None, device_type=self._device()
            ):
                return run()
        finally:
            for buffer, value in saved:
                buffer.data.copy_(value)


@dataclass(frozen=True)
class DrawPlan:
    """`count` draws that take the members in turn, or the centre if `seed` is None.

    `recurs` says that later calls are likely to ask for the same ones.
    """

    count: int
    members: int
    seed: int | None
    per_input: bool = False
    recurs: bool = False
    only: int | None = None
    blocks: dict[Any, Any] = field(default_factory=dict)

    @property
    def indices(self) -> range:
        return range(self.count) if self.only is None else range(self.count)[self.only % self.count :][:1]

    @property
    def key(self) -> Hashable:
        return self.count, self.seed

    def draw(
        self, index: Any, span: range | None = None, tables: dict[str, Any] | None = None
    ) -> Draw | None:
        if self.seed is None:
            return None
        kept = {} if tables is None else tables
        return Draw(index, index % self.members, self.seed, self.per_input, span, self.blocks, kept)
