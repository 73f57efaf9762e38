"""The converted model."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from uqconvert.architectures import Architecture
from uqconvert.data.preprocessing import Preprocessing, TablePreprocessing
from uqconvert.errors import UQError, brief
from uqconvert.graph.inputs import Inputs, main_output, with_main_output
from uqconvert.graph.plan import Plan
from uqconvert.graph.rewriting import first_weight
from uqconvert.hardware import computing_in, resolve_precision
from uqconvert.inference.agreement import agree
from uqconvert.inference.probe import Probe, digest
from uqconvert.inference.sampler import Request, Sampler
from uqconvert.inference.thresholds import Thresholds
from uqconvert.inference.views import check_views, draws_on_views
from uqconvert.tasks import Task
from uqconvert.tasks.prediction import Draws, Prediction

if TYPE_CHECKING:
    from uqconvert.methods.base import Method

_PARAMETERS_FOR_ONE_SEED, _MOST_SEEDS = 2**16, 64
_NO_THRESHOLDS = Thresholds()


@dataclass(frozen=True)
class Origin:
    """What is known of the source. `output` is its digest on the probe, or None once it has a new head."""

    architecture: Architecture
    probe: Probe
    output: Tensor | None
    returns_structure: bool = False


class UncertainModel(nn.Module):
    """In eval mode a drop-in for the source, whose output gives the predictive probabilities (or mean).
    In train mode, one differentiable draw of raw outputs."""

    def __init__(
        self,
        sampler: Sampler,
        method: "Method",
        task: Task,
        plan: Plan,
        origin: Origin,
        preprocessing: Preprocessing | None = None,
        class_names: tuple[str, ...] | None = None,
    ) -> None:
        super().__init__()
        self.sampler, self.method, self.task, self.plan, self.origin = sampler, method, task, plan, origin
        self.preprocessing, self.class_names = preprocessing, class_names
        # Plain facts about how it was fitted, saved with it: "data_free", "calibrated", a method's diagnostics.
        self.record: dict[str, Any] = {}
        self.thresholds = Thresholds()
        self._noise_on = True
        if method.views:
            check_views(self.probe_inputs())
        self.eval()

    @property
    def device(self) -> torch.device:
        return first_weight(self).device

    @property
    def dtype(self) -> torch.dtype:
        return first_weight(self).dtype

    def preprocess(self, example: Any) -> Tensor:
        """An image, or its path, as [channels, height, width]; or a table as [rows, columns]."""
        if self.preprocessing is None:
            raise UQError(
                "This model has no saved preprocessing.",
                "Pass preprocessing= to convert, or --input-size, --mean and --std.",
            )
        return self.preprocessing(example)

    def inputs(self, x: Any) -> Inputs:
        """`x` as the network takes it: on its device, in its precision, and with a table's scaling."""
        weight = first_weight(self)
        inputs = Inputs.of(x).to(weight.device, weight.dtype)
        if isinstance(self.preprocessing, TablePreprocessing):
            return inputs.map(self.preprocessing.standardise)
        return inputs

    def in_original_units(self, x: Tensor) -> Tensor:
        """Undo the scaling that `inputs` applies."""
        table = self.preprocessing
        if not isinstance(table, TablePreprocessing) or table.mean is None or table.std is None:
            return x
        return x * x.new_tensor(table.std) + x.new_tensor(table.mean)

    def probe_inputs(self) -> Inputs:
        weight = first_weight(self)
        return self.origin.probe.inputs().to(weight.device, weight.dtype)

    @contextmanager
    def noise_off(self) -> Iterator[None]:
        """No noise and no spread between members."""
        before, self._noise_on = self._noise_on, False
        try:
            yield
        finally:
            self._noise_on = before

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode for a while. Every module then gets its own mode back."""
        training = [module for module in self.modules() if module.training]
        for module in training:
            if module.training:  # Its parent's call has usually reached it.
                module.train(False)
        try:
            yield
        finally:
            for module in training:
                module.training = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        packed = len(args) == 1 and not kwargs and not self._takes_one_collection()
        inputs = self.inputs(args[0] if packed else Inputs(args, kwargs))
        if not self.origin.returns_structure:
            return self._main_output(inputs)
        # In train mode the other outputs, such as auxiliary heads, must come from the same draw.
        returned: list[Any] = []
        output = self._main_output(replace(inputs, returned=returned) if self.training else inputs)
        same_draw = returned and not isinstance(returned[-1], Tensor)
        return with_main_output(returned[-1] if same_draw else self.sampler.full_output(inputs), output)

    def _main_output(self, inputs: Inputs) -> Tensor:
        if self.training:
            with self._statistics_for(inputs):
                return self.sampler.training_draw(inputs) if self._noise_on else self.sampler.centre(inputs)
        draws = self.draws(inputs, Request(plain=torch.is_grad_enabled()))
        if self._noise_on:
            return self.task.drop_in(self.task.combine(draws)).to(self.dtype)
        return self.task.without_noise(next(draws).outputs[0]).to(self.dtype)

    def _takes_one_collection(self) -> bool:
        args = self.origin.probe.args
        return len(args) == 1 and "shape" not in args[0]

    def predict(
        self,
        x: Any,
        samples: int | None = None,
        seed: int = 0,
        precision: str | None = None,
        *,
        per_input: bool = False,
        fast: bool = True,
    ) -> Prediction:
        """Combine `samples` draws. One draw is one function for the whole batch, unless `per_input`.

        `fast=False`, or an input that requires gradients, runs the network's own forward code.
        """
        self.task.warn_if_incomplete()
        with self._predicting(x, samples, seed, precision, per_input, fast) as (inputs, request):
            prediction = self.task.combine(self.draws(inputs, request))
        if not self._noise_on or self.thresholds == _NO_THRESHOLDS:
            return prediction
        fitted = self.thresholds.samples
        same = not self.method.views and self.sampler.count(samples) == self.sampler.count(fitted)
        self.thresholds.warn_unless_for(fitted if same else samples, seed, self.device.type)
        return self.thresholds.apply(self.task, prediction)

    def sample(
        self,
        x: Any,
        samples: int | None = None,
        seed: int = 0,
        precision: str | None = None,
        *,
        per_input: bool = False,
        fast: bool = True,
    ) -> Tensor:
        """The draws' raw outputs, [samples, batch, ...]."""
        with self._predicting(x, samples, seed, precision, per_input, fast) as (inputs, request):
            if not self._noise_on:
                centre = self.sampler.centre(inputs, request.plain)
                return centre.expand(self.sampler.count(samples), *centre.shape).clone()
            self.require_fitted()
            if self.method.views:
                return torch.cat([chunk.sampled() for chunk in self.draws(inputs, request)])
            outputs = self.sampler.sample(inputs, request)
            if len(outputs) > 1 and torch.equal(outputs[0], outputs[-1]):
                self.require_spread()
            return outputs

    @contextmanager
    def _predicting(
        self, x: Any, samples: int | None, seed: int, precision: str | None, per_input: bool, fast: bool
    ) -> Iterator[tuple[Inputs, Request]]:
        inputs = self.inputs(x)
        if not inputs.batch_size:
            raise UQError("The batch is empty.", "Pass at least one input.")
        tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs.tensors())
        weight = first_weight(self)
        dtype = resolve_precision(precision, weight.device, weight.dtype)
        with (
            self.evaluating(),
            torch.set_grad_enabled(tracked),
            computing_in(dtype, weight.device),
            self._explaining(inputs),
        ):
            yield inputs, Request(samples, int(seed), per_input, tracked or not fast)

    @contextmanager
    def _explaining(self, inputs: Inputs) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
            given, known = (
                [tuple(t.shape) for t in each.tensors()] for each in (inputs, self.origin.probe.inputs())
            )
            if [shape[1:] for shape in given] == [shape[1:] for shape in known]:
                raise
            raise UQError(
                f"The network fails on inputs of shape {given}: {brief(error)}.",
                f"It was converted with inputs like {known}, where the first axis is the batch.",
            ) from error

    def draws(self, inputs: Inputs, request: Request) -> Iterator[Draws]:
        """The stream of draws for prepared `inputs`. It raises rather than pass off identical ones."""
        if not self._noise_on:
            yield Draws(self.sampler.centre(inputs, request.plain)[None])
            return
        self.require_fitted()
        first, differ = None, None
        for chunk in self.unchecked_draws(inputs, request):
            first = chunk.outputs[0] if first is None else first
            # It stays a tensor until the end, so that the host never waits for an accelerator in between.
            differ = _differs(chunk, first) if differ is None else differ | _differs(chunk, first)
            yield chunk
        if not differ:
            self.require_spread()

    def unchecked_draws(self, inputs: Inputs, request: Request) -> Iterator[Draws]:
        if self.method.views:
            return draws_on_views(self.sampler, inputs, request)
        return self.sampler.draws(inputs, request)

    def require_fitted(self) -> None:
        if not self.sampler.is_fitted():
            raise UQError(
                f"This {self.method.name} model has no spread until it has seen data.", self.method.how_to_fit
            )
        self.sampler.warn_if_incomplete()

    def has_spread(self, inputs: Inputs | None = None) -> bool:
        """Whether the draws differ, on the probe by default."""
        inputs, count = inputs or self.probe_inputs(), min(self.sampler.count(None), 64)
        # At a low rate, one seed's draws may all drop nothing from a small network.
        size = sum(parameter.numel() for parameter in self.parameters())
        seeds = min(1 + _PARAMETERS_FOR_ONE_SEED // max(size, 1), _MOST_SEEDS)
        requests = (Request(count, seed, plain=True) for seed in range(seeds))
        with self.evaluating(), torch.no_grad():
            first = None
            for chunk in (chunk for request in requests for chunk in self.sampler.draws(inputs, request)):
                first = chunk.outputs[0] if first is None else first
                if not chunk.outputs.isfinite().all() and self.sampler.centre(inputs).isfinite().all():
                    raise UQError(
                        f"The draws of this {self.method.name} model are NaN or infinite.",
                        "Use less noise, a later start or more data.",
                    )
                if _differs(chunk, first):
                    return True
        return False

    def require_spread(self) -> None:
        self.require_fitted()
        if not self.method.deterministic and not self.has_spread():
            raise UQError(
                f"Every draw of this {self.method.name} model is the same, so it would report no uncertainty.",
                "Fine-tune it with uq.finetune (--finetune), or convert it with more noise.",
            )

    def _statistics_for(self, inputs: Inputs) -> AbstractContextManager[None]:
        """One example has no batch statistics."""
        return self.sampler.frozen_statistics() if inputs.batch_size == 1 else nullcontext()

    def loss(
        self,
        x: Any,
        y: Tensor | None,
        *,
        teacher: Tensor | None = None,
        distil: float = 1.0,
        softening: float = 1.0,
    ) -> Tensor:
        """The method's whole training loss on a batch. A share `distil` of it matches `teacher`'s raw outputs,
        with both sets of logits divided by `softening`."""
        inputs = self.inputs(x)
        targets = None if y is None else torch.as_tensor(y).to(inputs.tensors()[0].device)
        if targets is None and teacher is None:
            raise UQError("The loss needs targets.", "Pass y, or a teacher's outputs as teacher=.")
        share = 0.0 if teacher is None else 1.0 if targets is None else distil

        def criterion(
            outputs: Tensor, rows: Tensor | None = None, class_weights: Tensor | None = None
        ) -> Tensor:
            terms = []
            if targets is not None and share < 1:
                terms.append(
                    (1 - share)
                    * self.task.loss(outputs, targets if rows is None else targets[rows], class_weights)
                )
            if teacher is not None and share > 0:
                taught = teacher if rows is None else teacher[rows]
                terms.append(share * self.task.softened_divergence(outputs, taught, class_weights, softening))
            return sum(terms[1:], terms[0])

        with self._statistics_for(inputs):
            return (
                self.sampler.loss(inputs, criterion)
                if self._noise_on
                else criterion(self.sampler.centre(inputs))
            )

    def param_groups(self, lr: float | None = None) -> list[dict[str, Any]]:
        """Groups for a `torch.optim` optimizer, holding the parameters that this method trains."""
        return self.method.param_groups(self, self.method.recipe_for(self).lr if lr is None else lr)

    def attach(self, optimizer: torch.optim.Optimizer) -> Any:
        """Let the method follow an optimizer's steps. Returns a handle with `detach` and `state_dict`."""
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if not any(id(parameter) in held for parameter in self.parameters()):
            raise UQError(
                "The optimizer holds none of this model's parameters: convert made a copy of the network.",
                "Build it after converting, from model.param_groups(lr) or model.parameters().",
            )
        return self.method.attach(self, optimizer)

    def source_net(self) -> nn.Module | None:
        """A copy of the source, if this model still holds its weights."""
        net = self.sampler.source_net()
        if net is None or self.origin.output is None:
            return None
        net = copy.deepcopy(net).to(first_weight(self))
        net = _PointEstimate(net, self.task) if self.task.head_width() else net
        net.eval()
        with torch.no_grad():
            held = agree(digest(self.probe_inputs().call(net)), self.origin.output, tolerance=1e-4)
        return net if held else None


class _PointEstimate(nn.Module):
    """A network with a wider head, cut down to the outputs that the source had."""

    def __init__(self, net: nn.Module, task: Task) -> None:
        super().__init__()
        self.net, self.task = net, task

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.task.point_estimate(main_output(self.net(*args, **kwargs)))


def _differs(chunk: Draws, first: Tensor) -> Tensor:
    differs = (chunk.outputs != first).any()
    return differs if chunk.spread is None else differs | chunk.spread.variance().any()
