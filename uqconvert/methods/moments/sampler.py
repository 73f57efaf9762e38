"""One pass for each member of a converted model, in place of its draws."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from uqconvert.errors import UQError
from uqconvert.graph.inputs import Inputs
from uqconvert.graph.proxy import StaleTrace
from uqconvert.graph.tracing import has_hooks
from uqconvert.inference.agreement import agree
from uqconvert.inference.fingerprint import Fingerprint
from uqconvert.inference.model import UncertainModel
from uqconvert.inference.noise import Draw, NoiseLayer
from uqconvert.inference.program import Values
from uqconvert.inference.sampler import Criterion, NetworkSampler, Request, Sampler
from uqconvert.methods.members import MemberNorm
from uqconvert.methods.moments.corrections import Corrections, correcting, outputs_to_correct
from uqconvert.methods.moments.gaussian import RULES, Gaussian, Op, apply_rule, gaussians_in, module_rule
from uqconvert.methods.moments.propagation import Propagation, Visitor
from uqconvert.methods.moments.spread import OutputSpread
from uqconvert.tasks.prediction import Draws

# Draws from the Gaussian of the outputs, for each member; they cost no pass through the network.
_OUTPUT_DRAWS = 64
# Noise in the weights is shared by the batch, so a fit needs more draws: as many as hold this many activations.
_FEWEST_DRAWS, _MOST_DRAWS, _SAMPLED_ELEMENTS = 16, 256, 2**25
_PROGRAMS_KEPT = 8
Result = TypeVar("Result")


class MomentSampler(Sampler):
    """Predicts by propagation. All that trains, and the output with noise off, is the part's."""

    def __init__(self, part: UncertainModel) -> None:
        super().__init__()
        self.part = part
        self.corrections = Corrections().to(part.device)
        self.members, self.steps_per_round = self.network.members, self.network.steps_per_round
        self._built: dict[Hashable, tuple[Propagation, Fingerprint]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_built": {}}

    @property
    def network(self) -> NetworkSampler:
        assert isinstance(self.part.sampler, NetworkSampler)
        return self.part.sampler

    def parts(self) -> Sequence[UncertainModel]:
        return (self.part,)

    def count(self, samples: int | None) -> int:
        return samples or _OUTPUT_DRAWS * self.members

    def centre(self, inputs: Inputs, plain: bool = True) -> Tensor:
        return self.network.centre(inputs, plain)

    def full_output(self, inputs: Inputs) -> Any:
        return self.network.full_output(inputs)

    def training_draw(self, inputs: Inputs) -> Tensor:
        return self.network.training_draw(inputs)

    def loss(self, inputs: Inputs, criterion: Criterion) -> Tensor:
        return self.network.loss(inputs, criterion)

    def source_net(self) -> nn.Module | None:
        return self.network.source_net()

    def is_fitted(self) -> bool:
        return self.network.is_fitted()

    def draws(self, inputs: Inputs, request: Request) -> Iterator[Draws]:
        count = self.count(request.samples)

        def run(program: Propagation) -> list[Gaussian]:
            shared, members = program.trunk(inputs), range(min(self.members, count))
            return [self._moments(program, shared, member, self.corrections.visitor()) for member in members]

        for member, output in enumerate(self._with_program(inputs, not request.plain, run)):
            draws = len(range(member, count, self.members))
            spread = OutputSpread(output, draws, (request.seed, member), request.per_input)
            yield Draws(output.mean_[None], spread=spread)

    @torch.no_grad()
    def needs_corrections(self, inputs: Inputs) -> bool:
        def run(program: Propagation) -> bool:
            return bool(outputs_to_correct(partial(self._moments, program, program.trunk(inputs), 0)))

        return self._with_program(inputs, True, run)

    @torch.no_grad()
    def fit_corrections(self, inputs: Inputs) -> int:
        """Returns the number of draws. It fits on the first member, since the others differ only in their norms."""

        def run(program: Propagation) -> int:
            shared, draws = program.trunk(inputs), _FEWEST_DRAWS
            if self.network.variations:
                affordable = _SAMPLED_ELEMENTS // (program.elements_per_row * inputs.batch_size)
                draws = min(max(affordable, 2 * _FEWEST_DRAWS), _MOST_DRAWS)
            sampled = (partial(self._sampled, program, shared, index) for index in range(draws))
            self.corrections.fit(partial(self._moments, program, shared, 0), sampled)
            return draws

        return self._with_program(inputs, True, run)

    def _sampled(self, program: Propagation, shared: Any, index: int, visit: Visitor) -> Tensor:
        with self.network.runner.under(Draw(index, 0, seed=0, per_input=True)):
            return program.tail(shared, visit)

    def _moments(
        self, program: Propagation, shared: Any, member: int, visit: Visitor, silent: bool = False
    ) -> Gaussian:
        """With `silent`, every rule runs but all variance is zero."""
        with self._propagating(member, silent):
            return Gaussian.of(program.tail(shared, visit))

    @contextmanager
    def _propagating(self, member: int, silent: bool) -> Iterator[None]:
        runner = self.network.runner
        values: Values = [
            (*slot, value)
            for name, value in self._weights(member, silent).items()
            for slot in runner.slots[name]
        ]
        for module in self.network.net.modules():
            if (found := module_rule(module)) is not None:
                values.append((module, "forward", partial(_by_rule, found, module, module.forward, silent)))
        # Variances need float32, so a lower precision speeds up the trunk only.
        with runner.under(None, values), torch.autocast(self.corrections.sites.device.type, enabled=False):
            yield

    def _weights(self, member: int, silent: bool) -> dict[str, Any]:
        net, weights = self.network.net, dict[str, Any]()
        for variation in self.network.runner.variations:
            is_mode = isinstance(variation, MemberNorm)
            means = (
                MemberNorm.tensors(variation, net, Draw(0, member, 0)) if is_mode else variation.centre(net)
            )  # type: ignore[arg-type]
            weights |= means
            if variances := getattr(variation, "weight_variances", None):
                for name, var in (variances(net, member) if is_mode else variances(net)).items():
                    mean = means[name] if name in means else getattr(*self.network.runner.slots[name][0])
                    weights[name] = Gaussian.of(mean, None if silent else var)
        return weights

    def _with_program(self, inputs: Inputs, fast: bool, run: Callable[[Propagation], Result]) -> Result:
        """If the network's code depends on a size, inputs of just this shape get their own program."""
        with self.network.runner.lock:
            modules = tuple((id(module), has_hooks(module)) for module in self.network.net.modules())
            key = (inputs.signature(), fast, modules, tuple(RULES.values()))
            exact = (key, tuple(tensor.shape for tensor in inputs.tensors()))
            if exact not in self._built:
                try:
                    return run(self._program(key, inputs, slice(2), fast))
                except StaleTrace:
                    pass
            return run(self._program(exact, inputs, slice(None), fast))

    def _program(self, key: Hashable, inputs: Inputs, rows: slice, fast: bool) -> Propagation:
        if key in self._built and self._built[key][1].matches(self._folded(self._built[key][0])):
            return self._built[key][0]
        example = inputs.rows(rows).map(Tensor.detach)
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(self.part.device.type, enabled=False),
        ):
            program = self._checked(example, fast) or (self._checked(example, False) if fast else None)
        if program is None:
            raise UQError(
                "With no variance, propagation does not reproduce the network: a rule is wrong for it, "
                "or it writes to a view of a tensor that has variance.",
                "Start later in the network, or use mc-dropout.",
            )
        while len(self._built) >= _PROGRAMS_KEPT:
            del self._built[next(iter(self._built))]
        self._built[key] = program, Fingerprint(self._folded(program))
        return program

    def _folded(self, program: Propagation) -> list[Tensor]:
        net = self.network.net
        return [*net.parameters(), *net.buffers()] if program.channels_last else []

    def _checked(self, example: Inputs, fast: bool) -> Propagation | None:
        runner = self.network.runner
        program = Propagation(
            runner.net, example, {slot for each in runner.slots.values() for slot in each}, fast
        )
        try:
            output = self._moments(
                program, program.trunk(example), 0, correcting(lambda *_: 1.0), silent=True
            )
        except RuntimeError:
            if fast:  # Some code fails on channels-last tensors.
                return None
            raise
        means = {
            name: Gaussian.of(value).mean_.to(self.part.dtype)
            for name, value in self._weights(0, True).items()
        }
        with runner.under(
            None, [(*slot, mean) for name, mean in means.items() for slot in runner.slots[name]]
        ):
            return program if agree(output.mean_, example.call(runner.net)) else None


def _by_rule(found: Op, module: nn.Module, forward: Op, silent: bool, *args: Any, **kwargs: Any) -> Any:
    if isinstance(module, NoiseLayer) and silent:
        return Gaussian.of(args[0])
    if isinstance(module, NoiseLayer) or gaussians_in((args, kwargs)):
        return apply_rule(found, module, args, kwargs)
    return forward(*args, **kwargs)
