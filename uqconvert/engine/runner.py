"""Run a network under many draws: by a program checked against the plain path, or else by that path."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from uqconvert.distributed import current_shard
from uqconvert.engine.features import Features, recording
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.graph.proxy import StaleTrace
from uqconvert.engine.graph.rewriting import first_weight, slots_of, substituted
from uqconvert.engine.noise import Draw, KeptNoise, NoiseLayer, Variation
from uqconvert.engine.program import Program, Values
from uqconvert.engine.reuse import Reuse
from uqconvert.engine.weights import Fingerprint, listed_modules
from uqconvert.errors import brief
from uqconvert.hardware import agree, differentiable, generators_kept, room_for_draws
from uqconvert.messages import warn_of_fallback
from uqconvert.torch_internals import has_hooks, tensors_of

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
    centre: dict[Hashable, Values] = field(default_factory=dict)
    batches_draws: bool = True
    noise: dict[str, Any] = field(default_factory=dict)
    kept_noise: KeptNoise | None = None


class Runner:
    """`owner` holds every tensor that the outputs depend on. A draw of None is the centre: no noise."""

    def __init__(self, owner: nn.Module, net: nn.Module, variations: Sequence[Variation]) -> None:
        self.owner, self.net, self.variations = owner, net, variations
        self.layers = [module for module in net.modules() if isinstance(module, NoiseLayer)]
        self.recurrent = [module for module in net.modules() if isinstance(module, nn.RNNBase)]
        self.slots = slots_of(net, (name for variation in variations for name in variation.names()))
        self.built: dict[Hashable, Built] = {}
        # A draw changes the network's attributes while it runs.
        self.lock = threading.RLock()
        # For export: only the network's own ops, on its own weights.
        self.portable = False
        self.has_warned = False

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
            with (
                substituted(noise + (self.values(draw) if values is None else values)),
                differentiable(self.recurrent) if self.recurrent else nullcontext(),
            ):
                yield

    def plain(self, inputs: Inputs, draw: Draw | None, features: Features | None = None) -> Tensor:
        with self.under(draw), recording(features, self.net):
            return inputs.call(self.net)

    def reuse(self) -> Reuse:
        noisy = {*self.layers, *(module for slots in self.slots.values() for module, _ in slots)}
        return Reuse(self.net, noisy, by_value=not self.portable)

    def keeps_draws(self, count: int) -> bool:
        """Roughly, whether the weights of this many draws stay in memory between batches."""
        tensors = (getattr(*slots[0]) for slots in self.slots.values())
        return 2 * count * sum(tensor.nbytes for tensor in tensors if tensor is not None) <= self._room()

    def paths(self) -> set[Literal["fused", "unfused", "plain"]]:
        """How the inputs that it has seen are run."""
        programs = [built.program for built in self.built.values()]
        return {"plain" if each is None else "fused" if each.fuses else "unfused" for each in programs}

    def fall_back(self, reason: str) -> None:
        if not self.has_warned:
            warn_of_fallback(reason)
        self.has_warned = True

    def infer(self, inputs: Inputs, draws: "DrawPlan", features: Features | None = None) -> Iterator[Tensor]:
        """Outputs [some draws, batch, ...], in order, without gradients. Features cost a tail only if noise feeds them."""
        built, shared = self._start(inputs, draws.draw(0), False, features)
        done, is_centre = 0, draws.seed is None
        try:
            if (program := built.program) is not None:
                if is_centre or (features is not None and (program.taps_in_tail or features.pending)):
                    centre = self._centre(built, program, shared, features)
                    if is_centre:
                        yield centre[None]
                        return
                features = None
                for outputs in self._tails(built, program, shared, inputs.batch_size, draws):
                    yield outputs
                    done += len(outputs)
        except StaleTrace:
            self._retrace(inputs, draws.draw(0), False, frozenset() if features is None else features.paths)
        if features is not None and not is_centre:
            self.plain(inputs, None, features)
        for index in draws.indices[done:]:
            yield self.plain(inputs, draws.draw(index), features if is_centre else None)[None]

    def _centre(self, built: Built, program: Program, shared: Any, features: Features | None) -> Tensor:
        with self.lock:
            if (precision := self._precision()) not in built.centre:
                built.centre[precision] = program.prepare(self.values(None), keep=True)
            with recording(features, self.net, program.tapped):
                return self._tail(program, shared, None, None if self.portable else built.centre[precision])

    def train(self, inputs: Inputs, draws: Sequence[Draw]) -> list[Tensor]:
        """Differentiable outputs. A frozen trunk is folded, and any trunk runs once for all the draws."""
        if inputs.objective is not None and len(draws) > 1:
            reuse, losses = self.reuse(), []
            for draw in draws:
                with reuse.one_pass():
                    losses.append(self.plain(inputs, draw))
            return losses
        can_trace = inputs.returned is None and inputs.objective is None
        if can_trace and (len(draws) > 1 or any(t.ndim == 4 for t in inputs.tensors())):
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
        if self.portable:
            yield from (self._tail(program, shared, draws.draw(index))[None] for index in draws.indices)
            return
        varied = [t for slots in self.slots.values() if (t := getattr(*slots[0])) is not None]
        size = program.bytes_per_draw(varied, keep=True)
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
        # Where the folded weights of all draws do not fit, their norms' gains and biases still may.
        room = self._room() // draws.count if draws.recurs else -1
        keep = program.bytes_per_draw(varied, keep=False) <= room
        key = draws.key, self._precision()
        if keep and built.prepared_for != key:
            built.prepared, built.prepared_for = {}, key
        prepared = built.prepared if keep else {}
        if built.kept_noise is None and self._device() != "cpu":
            built.kept_noise = KeptNoise(self._room())
        for index in left:
            draw = draws.draw(index, kept=built.kept_noise if draws.recurs else None)
            with self.lock:
                values = prepared.get(index) or program.prepare(self.values(draw), size <= room)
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
                self.fall_back(f"its draws cannot be batched ({brief(error)})")
                built.batches_draws = False
        return None

    def _room(self) -> int:
        return room_for_draws(first_weight(self.owner).device)

    def _device(self) -> Any:
        return first_weight(self.owner).device.type

    def _precision(self) -> Hashable:
        return torch.is_autocast_enabled(device := self._device()) and torch.get_autocast_dtype(device)

    def _key(self, inputs: Inputs, training: bool, tapped: frozenset[str]) -> Hashable:
        state = [(id(module), module.training, has_hooks(module)) for module in listed_modules(self.owner)]
        learning = [parameter.requires_grad for parameter in self.net.parameters()] if training else []
        return inputs.signature(), training, tapped, tuple(state), tuple(learning)

    def _fingerprint(self, program: Program | None, training: bool) -> Fingerprint:
        if training:
            return Fingerprint(program.folded_tensors() if program else [], self.copied())
        return Fingerprint.of(self.owner, self.copied())

    def _is_current(self, built: Built, training: bool) -> bool:
        if training:
            return built.fingerprint.matches(built.program.folded_tensors() if built.program else [])
        return built.fingerprint.is_of(self.owner)

    def copied(self) -> list[Tensor]:
        """The tensors that prepared draws are computed from."""
        own = (getattr(*slots[0]) for slots in self.slots.values())
        return [*own, *(tensor for variation in self.variations for tensor in tensors_of(variation))]

    def _start(
        self, inputs: Inputs, draw: Draw | None, training: bool, features: Features | None = None
    ) -> tuple[Built, Any]:
        """A current program for these inputs, and the values of its trunk."""
        tapped = frozenset() if features is None else features.paths

        def with_trunk(built: Built) -> tuple[Built, Any]:
            if built.program is None:
                return built, None
            with recording(features, self.net, built.program.tapped):
                return built, built.program.trunk(inputs)

        with self.lock:
            key = self._key(inputs, training, tapped)
            exact_key = (key, inputs.shapes())
            # A trace that went stale halfway through a pass would leave the other processes waiting.
            key = exact_key if exact_key in self.built or current_shard() else key
            built = self.built.get(key)
            if built is None or not self._is_current(built, training):
                try:
                    built = self._build(
                        key, inputs if key is exact_key else inputs.rows(slice(2)), draw, training, tapped
                    )
                except RuntimeError:
                    # An input with no batch axis may have been cut, if it is as long as the batch.
                    built = self._retrace(inputs, draw, training, tapped)
            try:
                return with_trunk(built)
            except StaleTrace:
                return with_trunk(self._retrace(inputs, draw, training, tapped))

    def _retrace(
        self, inputs: Inputs, draw: Draw | None, training: bool, tapped: frozenset[str] = frozenset()
    ) -> Built:
        """The network's code depends on a size, so inputs of just this shape get their own program."""
        with self.lock:
            return self._build(
                (self._key(inputs, training, tapped), inputs.shapes()), inputs, draw, training, tapped
            )

    def _build(
        self, key: Hashable, example: Inputs, draw: Draw | None, training: bool, tapped: frozenset[str]
    ) -> Built:
        self.built.pop(key, None)
        # A fused ReLU treats NaN differently, which must not count against the program.
        example, program = example.map(lambda tensor: tensor.detach().nan_to_num(0, 0, 0)), None
        draw = Draw(0, 0, 0) if draw is None or draw.seed is None else draw
        slots = {slot for slots in self.slots.values() for slot in slots}
        with torch.autocast(self._device(), enabled=False), torch.no_grad():
            expected = self._without_effects(lambda: self.plain(example, draw))
            for fuse in (False,) if self.portable else (True, False):
                try:
                    candidate = Program(self.net, example, slots, fuse=fuse, training=training, tapped=tapped)
                    output = self._without_effects(partial(self._trial, candidate, example, draw, training))
                    fault = None if agree(output, expected) else "disagrees with the network's own code"
                except Exception as error:  # The plain path has run, so whatever fails here only costs speed.
                    fault = f"fails ({type(error).__name__}: {brief(error)})"
                if fault is None:
                    program = candidate
                    break
                if not (fuse and training and self._draws_its_own_noise(example, draw)):
                    self.fall_back(f"its {'fused' if fuse else 'unfused'} program {fault}")
        while len(self.built) >= _PROGRAMS_KEPT:
            del self.built[next(iter(self.built))]
        self.built[key] = Built(program, self._fingerprint(program, training))
        return self.built[key]

    def _draws_its_own_noise(self, example: Inputs, draw: Draw) -> bool:
        """A network's own dropout follows the layout in memory, so a fused program cannot be checked against it."""
        both = self._without_effects(lambda: torch.stack([self.plain(example, draw) for _ in range(2)]))
        return not torch.equal(*both)

    def _trial(self, program: Program, example: Inputs, draw: Draw, training: bool) -> Tensor:
        """The second pass shows whether the first one damaged the trunk's values."""
        shared, values = program.trunk(example), program.prepare(self.values(draw), keep=False)
        first = self._tail(program, shared, draw, values)
        return first if training else self._tail(program, shared, draw, values)

    def _without_effects(self, run: Callable[[], Tensor]) -> Tensor:
        """Call `run`, and undo what a pass in train mode does to norm statistics and to the global generator."""
        if not self.net.training:
            return run()
        saved = [(buffer, buffer.clone()) for buffer in self.owner.buffers()]
        try:
            with generators_kept(first_weight(self.owner).device):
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
    only: int | range | None = None
    blocks: dict[Any, Any] = field(default_factory=dict)

    @property
    def indices(self) -> range:
        if isinstance(self.only, int):
            return range(self.count)[self.only % self.count :][:1]
        return range(self.count) if self.only is None else range(self.count)[self.only.start : self.only.stop]

    @property
    def key(self) -> Hashable:
        return self.count, self.seed

    def draw(
        self,
        index: Any,
        span: range | None = None,
        tables: dict[str, Any] | None = None,
        kept: KeptNoise | None = None,
    ) -> Draw | None:
        if self.seed is None:
            return None
        tables = {} if tables is None else tables
        return Draw(index, index % self.members, self.seed, self.per_input, span, self.blocks, tables, kept)
