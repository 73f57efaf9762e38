"""Prediction and the training loss, for any sampler. It knows no method."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from uqconvert.data.preprocessing import Preprocessing
from uqconvert.data.preprocessing.text import IDS, TextPreprocessing, examples_of
from uqconvert.data.preprocessing.windows import Windows
from uqconvert.data.tensors import only_input
from uqconvert.decisions.policy import Policy
from uqconvert.engine.draws import Draws, joined
from uqconvert.engine.graph.endings import as_the_source_returns
from uqconvert.engine.graph.features import FeatureSite
from uqconvert.engine.graph.inputs import BatchOf, Inputs, main_output, with_main_output
from uqconvert.engine.graph.plan import Plan
from uqconvert.engine.graph.rewriting import first_argument, first_weight
from uqconvert.engine.sampler import NoiselessSampler, Request, Sampler, differs, draws_differ
from uqconvert.engine.views import Views, check_views
from uqconvert.engine.weights import weights_at_rest
from uqconvert.errors import UQError
from uqconvert.hardware import computing_in, moved, resolve_precision
from uqconvert.messages import warn
from uqconvert.model.adaptive import LaterDraws, StagedSampler, Stages, draws_as_needed
from uqconvert.model.deciding import Output, features_for, usable_rows
from uqconvert.model.mismatch import beside, explaining, noted, on_device
from uqconvert.model.source import held_source, like_the_source
from uqconvert.model.state import Calibration, Origin, State
from uqconvert.model.stateful import S_co, Stateful
from uqconvert.model.windowing import in_windows, joined_output, parts_of
from uqconvert.tasks.likelihood import criterion_for, mean_loss
from uqconvert.tasks.prediction import Context, Prediction, concatenated

HOW_TO_FIT = "Call uq.finetune(model, data), or pass --data and --finetune."
# The models whose noise this thread has switched off.
_without_noise: ContextVar[tuple[nn.Module, ...]] = ContextVar("without_noise", default=())


def title_of(name: str, views: bool) -> str:
    """The name beside scores. Views often give more than the method does, so it must not take their credit."""
    return name + " + views" * views


class Predictor(Stateful[S_co]):
    """In eval mode a drop-in for the source, whose output gives the predictive probabilities (or mean).
    In train mode, one differentiable draw of raw outputs."""

    how_to_fit = HOW_TO_FIT
    takes_windows = True

    def __init__(self, sampler: S_co, plan: Plan, origin: Origin, state: State, views: bool = False) -> None:
        super().__init__(sampler, state)
        self.plan, self.origin, self.views = plan, origin, views
        if views:
            _ = state.task.likelihood
            check_views(self.probe_inputs())
        self.eval()

    @property
    def title(self) -> str:
        return title_of(self.plan.method, self.views)

    @property
    def deterministic(self) -> bool:
        return self.sampler.deterministic

    def with_views(self, views: bool) -> Self:
        """An uncalibrated model on the same sampler."""
        other = copy.copy(self)
        other.views = views
        other.update(calibration=None)
        return other

    @property
    def _drawer(self) -> Sampler | Views:
        return Views(self.sampler) if self.views else self.sampler

    def count(self, samples: int | None = None) -> int:
        """How many draws a prediction with `samples` combines."""
        return self._drawer.count(samples)

    def _options(self) -> str:
        return self.title

    def train(self, mode: bool = True) -> Self:
        with self.sampler.lock:
            return super().train(mode)

    @property
    def device(self) -> torch.device:
        return first_weight(self).device

    @property
    def dtype(self) -> torch.dtype:
        return first_weight(self).dtype

    def preprocess(self, example: Any) -> Any:
        """An image, or its path, as [channels, height, width]; a table as [rows, columns]; or texts as a batch."""
        return self.require_preprocessing()(example)

    def require_preprocessing(self) -> Preprocessing:
        if self.preprocessing is None:
            if IDS in self.origin.probe.kwargs:
                raise UQError(
                    "This model has no tokenizer, so it takes only token ids.",
                    "Convert it with tokenizer= (--tokenizer).",
                )
            raise UQError(
                "This model has no saved preprocessing.",
                "Pass preprocessing= to convert, or --input-size, --mean and --std.",
            )
        return self.preprocessing

    def inputs(self, x: Any) -> Inputs:
        """`x` as the network takes it: on its device, in its precision, and with a table's scaling."""
        examples = x.examples if isinstance(x, BatchOf | Inputs) else None
        inputs = on_device(only_input(x, self.argument) if isinstance(x, Mapping) else x, first_weight(self))
        inputs = replace(inputs, whole=True) if self.origin.probe.whole else inputs
        inputs = inputs if self.preprocessing is None else inputs.map(self.preprocessing.standardise)
        if not self._state.task.has_likelihood:
            inputs = replace(inputs, preprocessing=self.preprocessing, examples=examples)
        return noted(inputs)

    @property
    def argument(self) -> str | None:
        """The network's name for its input, if it takes one tensor, and that comes first."""
        probe, net = self.origin.probe, self.sampler.feature_net()
        if probe.only_tensor is None or net is None:
            return None
        name = first_argument(net)
        return name if probe.args or name in probe.kwargs else None

    def mask(self, inputs: Inputs) -> Tensor | None:
        """The positions of the output that count, where some do not."""
        return self._state.task.likelihood.mask(inputs, self.preprocessing)

    def windows(self, inputs: Inputs) -> Windows | None:
        """How to cut a tagger's texts, if they are longer than the network takes."""
        text = self.preprocessing
        return (
            text.windows(inputs.kwargs)
            if self.takes_windows and isinstance(text, TextPreprocessing)
            else None
        )

    def probe_inputs(self) -> Inputs:
        weight = first_weight(self)
        return self.origin.probe.inputs().to(weight.device, weight.dtype)

    @contextmanager
    def noise_off(self) -> Iterator[None]:
        """No noise and no spread between members, for the calls that this thread makes."""
        token = _without_noise.set((*_without_noise.get(), self))
        try:
            yield
        finally:
            _without_noise.reset(token)

    def request(
        self, samples: int | None = None, seed: int = 0, precision: str | None = None, **choices: Any
    ) -> Request:
        """What the caller leaves open is as it was in the calibration."""
        weight, calibration = first_weight(self), None if choices.get("training") else self.calibration
        calibration = calibration or Calibration(self._state.task)
        fitted = calibration.draws
        samples = fitted.samples if samples is None else samples
        request = Request(
            samples,
            int(seed),
            noise=self not in _without_noise.get(),
            views=fitted.views,
            precision=resolve_precision(precision or fitted.precision, weight.device, weight.dtype),
            **choices,
        )
        settles = fitted.settled_below is not None and self.count(samples) == self.count(fitted.samples)
        return (
            replace(request, settled_below=fitted.settled_below, skips=fitted.skips) if settles else request
        )

    def precision_of(self, request: Request) -> Any:
        """The name of the precision that `request` computes in here, under any autocast of the caller's."""
        kind, dtype = self.device.type, self.dtype
        if dtype == torch.float32 and torch.is_autocast_enabled(kind):
            dtype = torch.get_autocast_dtype(kind)
        dtype = request.precision or dtype
        return str(dtype).removeprefix("torch.") if dtype.itemsize < 4 else "float32"

    def calibration_for(self, request: Request) -> Calibration:
        """The calibration. If `request` asks for other draws than were certified, it warns and has no guarantees."""
        calibration = self.calibration or Calibration(self._state.task)
        if not request.noise:
            return Calibration(calibration.task)
        if not calibration.policy.decides or (change := self.uncertified(request)) is None:
            return calibration
        warn(f"There is no accepted, is_ood or prediction_set. {change}")
        # The temperature and the OOD score guarantee nothing, so they stay.
        return replace(calibration, policy=Policy(detector=calibration.policy.detector))

    def uncertified(self, request: Request) -> UQError | None:
        """Why the calibration's guarantees do not hold for `request`, if they do not."""
        fitted = (self.calibration or Calibration(self._state.task)).draws

        def differs_in(then: object, now: object, remedy: str) -> UQError:
            return UQError(f"The guarantees were certified with {then}, and do not hold with {now}.", remedy)

        if fitted.lost_by is not None:
            return UQError(
                f"The guarantees no longer hold. {fitted.lost_by}", "Calibrate the model again as it is now."
            )
        if (precision := self.precision_of(request)) != fitted.precision:
            remedy = (
                f"Compute in {fitted.precision}, or calibrate with precision='{precision}' (--precision)."
            )
            return differs_in(fitted.precision, precision, remedy)
        if self.has_epistemic and (count := self.count(request.samples)) != self.count(fitted.samples):
            remedy = f"Leave out samples, or calibrate with samples={request.samples} (--samples)."
            return differs_in(f"{self.count(fitted.samples)} draws", count, remedy)
        if self.deterministic:  # A network without noise is the same at every seed.
            return None
        if request.seed:
            return differs_in("seed 0", f"seed {request.seed}", "Leave out the seed.")
        return (
            differs_in("one noise for the whole batch", "per_input", "Leave it out.")
            if request.per_input
            else None
        )

    def evaluating(self) -> AbstractContextManager[None]:
        """For code that calls the sampler itself."""
        return self.sampler.serving(Request())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self.sampler.lock, nullcontext() if self.training else weights_at_rest():
            return as_the_source_returns(self.plan.ending, self._outputs(args, kwargs), self.training)

    def _outputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        packed = len(args) == 1 and not kwargs and not self._takes_one_collection()
        inputs = self.inputs(args[0] if packed else Inputs(args, kwargs))
        if windows := self.windows(inputs):
            output = self._outputs(inputs.args, windows.inputs(inputs.kwargs))
            return with_main_output(output, windows.joined(main_output(output)))
        with (
            explaining(self, inputs),
            self.sampler.serving(
                request := self.request(plain=torch.is_grad_enabled(), training=self.training)
            ),
        ):
            if not (request.training or self._state.task.has_likelihood):
                # Such outputs have no mean over the draws.
                return self.sampler.full_output(inputs)
            if not self.origin.returns_structure:
                return self._main_output(inputs, request)
            # In train mode the other outputs, such as auxiliary heads, must come from the same draw.
            returned: list[Any] = []
            output = self._main_output(
                replace(inputs, returned=returned) if request.training else inputs, request
            )
            same_draw = returned and not isinstance(returned[-1], Tensor)
            return with_main_output(returned[-1] if same_draw else self.sampler.full_output(inputs), output)

    def _main_output(self, inputs: Inputs, request: Request) -> Tensor:
        if request.training:
            with self._statistics_for(inputs):
                return self.sampler.training_draw(inputs) if request.noise else self.sampler.centre(inputs)
        draws, likelihood = self.draws(inputs, request), self.task.likelihood
        if request.noise:
            return likelihood.drop_in(likelihood.combine(draws)).to(self.dtype)
        return likelihood.without_noise(next(draws).outputs[0]).to(self.dtype)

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

        By default the draws and the `precision` are those that `calibrate` certified. With any others,
        `accepted`, `is_ood` and `prediction_set` are None.
        `fast=False`, or an input that requires gradients, runs the network's own forward code.
        """
        if len(parts := self.preprocessing.without_padding(x) if self.preprocessing else [x]) > 1:
            how = {"per_input": per_input, "fast": fast}
            return concatenated([self.predict(each, samples, seed, precision, **how) for each in parts])
        with self._predicting(x, samples, seed, precision, per_input, fast) as (inputs, request):
            calibration = self.calibration_for(request)
            output = self.output(inputs, request, calibration.sites, calibration.pixel_site)
            texts = (x, examples) if (examples := examples_of(x)) else ()
            context = Context(calibration.task, self.class_names, self.preprocessing, *texts)
            return replace(self.answer(output, calibration), _context=context)

    def output(
        self,
        inputs: Inputs,
        request: Request,
        sites: Sequence[FeatureSite] = (),
        pixel_site: FeatureSite | None = None,
        exporting: bool = False,
    ) -> Output:
        """The draws for prepared `inputs`, and the features at these sites. It must be read within `serving`."""
        if windows := self.windows(inputs):
            return joined_output(
                windows, inputs, self.mask(inputs), partial(self.output, request=request, sites=sites)
            )
        features = features_for(inputs, sites, pixel_site)
        request = request if features is None else replace(request, features=features)
        unchecked = exporting and self._state.task.has_likelihood
        draws = (
            joined(self.unchecked_draws(inputs, request, True)) if unchecked else self.draws(inputs, request)
        )
        return Output(draws, features, usable_rows(inputs))

    def answer(self, output: Output, calibration: Calibration) -> Prediction:
        """What a user gets for `output`. One draw has no spread, and a zero would claim that the model is sure."""
        calibration.task.warn_if_incomplete()
        prediction = calibration.task.for_user(output.decided(calibration), self.class_names)
        if (
            prediction.is_ood is None
            and not (finite := calibration.task.is_finite(prediction) & output.usable).all()
        ):
            row = int((~finite).nonzero()[0])
            which = f"{output.positions[row]} of the data" if output.positions else f"{row} of this batch"
            warn(f"Input {which} holds or gives NaN or infinite values, so its prediction means nothing.")
        return prediction if self.has_epistemic else replace(prediction, epistemic=None, disagreement=None)

    @property
    def has_epistemic(self) -> bool:
        return self.views or not self.deterministic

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
            if windows := self.windows(inputs):
                again = partial(
                    self.sample,
                    samples=samples,
                    seed=seed,
                    precision=precision,
                    per_input=per_input,
                    fast=fast,
                )
                return windows.joined(torch.cat([*map(again, parts_of(windows, inputs))], 1), 1)
            if not request.noise:
                centre = self.sampler.centre(inputs, request.plain)
                return centre.expand(self.sampler.count(samples), *centre.shape).clone()
            self.require_fitted()
            outputs = self._drawer.sample(inputs, request)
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
        with self.sampler.lock, weights_at_rest():
            request = self.request(samples, seed, precision, per_input=per_input, plain=tracked or not fast)
            with (
                self.sampler.serving(request),
                torch.set_grad_enabled(tracked),
                computing_in(request.precision, self.device),
                explaining(self, inputs),
            ):
                yield inputs, request

    def draws(self, inputs: Inputs, request: Request) -> Iterator[Any]:
        """The stream of draws for prepared `inputs`, within `serving`. It raises rather than pass off identical ones."""
        if not self._state.task.has_likelihood:
            if request.noise:
                self.require_fitted()
            yield from self.task.draws(self.sampler.network(request), inputs)
            return
        if not request.noise:
            yield Draws(
                self.sampler.centre_and_features(inputs, request.plain, request.pending_features)[None],
                mask=self.mask(inputs),
            )
            return
        self.require_fitted()
        first, differ = None, None
        for chunk in self.unchecked_draws(inputs, request):
            first = chunk.outputs[0] if first is None else first
            # It stays a tensor until the end, so that the host never waits for an accelerator in between.
            differ = differs(chunk, first) if differ is None else differ | differs(chunk, first)
            yield chunk
        # Without its partner, a duo may well have no spread.
        if request.skips == "draws" and not differ:
            self.require_spread()

    def unchecked_draws(self, inputs: Inputs, request: Request, exporting: bool = False) -> Iterator[Draws]:
        if request.settled_below is None:
            yield from self._masked_draws(inputs, request)
        else:
            yield from draws_as_needed(self.stages(request), inputs, request, self._state.task, exporting)
        if request.pending_features:
            self.sampler.centre_and_features(inputs, request.plain, request.features)

    def stages(self, request: Request) -> Stages:
        """The work that every input gets under `mean_draws`, and the work that a settled one skips."""
        if request.skips != "draws" and isinstance(self.sampler, StagedSampler):
            return self.sampler.stages(request, self.views)
        return LaterDraws(self._masked_draws, self.count(request.samples))

    def _masked_draws(self, inputs: Inputs, request: Request) -> Iterator[Draws]:
        mask = self.mask(inputs)
        for chunk in self._drawer.draws(inputs, request):
            yield chunk if mask is None else replace(chunk, mask=mask)

    def require_fitted(self) -> None:
        if not self.sampler.is_fitted():
            raise UQError(
                f"This {self.plan.method} model has no spread until it has seen data.", self.how_to_fit
            )
        self.sampler.warn_if_incomplete()

    def has_spread(self, inputs: Inputs | None = None) -> bool:
        """Whether the draws differ, on the probe by default."""
        return draws_differ(self.sampler, inputs or self.probe_inputs(), self.plan.method)

    def require_spread(self) -> None:
        self.require_fitted()
        if not self.deterministic and not self.has_spread():
            raise UQError(
                f"Every draw of this {self.plan.method} model is the same, so it would report no uncertainty.",
                "Fine-tune it with uq.finetune (--finetune), or convert it with more noise.",
            )

    def _statistics_for(self, inputs: Inputs) -> AbstractContextManager[None]:
        """One example has no batch statistics."""
        return self.sampler.frozen_statistics() if inputs.batch_size == 1 else nullcontext()

    def loss(
        self,
        x: Any,
        y: Any,
        *,
        teacher: Tensor | None = None,
        distil: float = 1.0,
        softening: float = 1.0,
    ) -> Tensor:
        """The method's whole training loss on a batch. A share `distil` of it matches `teacher`'s raw outputs,
        with both sets of logits divided by `softening`."""
        inputs, task, request = self.inputs(x), self._state.task, self.request(training=True)
        if task.has_likelihood:
            targets, teacher = (beside(inputs, name, each) for name, each in (("y", y), ("teacher", teacher)))
            mask = self.mask(inputs)
            if windows := self.windows(inputs):
                inputs = in_windows(windows, inputs)
                targets, teacher, mask = (windows.targets(each, 0) for each in (targets, teacher, mask))
            criterion = criterion_for(task.likelihood, targets, teacher, mask, distil, softening)
        elif y is None or teacher is not None:
            raise UQError(f"A {task.name} model learns from targets, and from no teacher.", "Pass y alone.")
        else:
            inputs, criterion = self.with_objective(inputs, y), mean_loss
        with explaining(self, inputs), self.sampler.serving(request), self._statistics_for(inputs):
            return (
                self.sampler.loss(inputs, criterion)
                if request.noise
                else criterion(self.sampler.centre(inputs))
            )

    def with_objective(self, inputs: Inputs, targets: Any) -> Inputs:
        """Inputs on which the network gives the task's own `training_loss`."""
        task = self._state.task
        return replace(inputs, objective=partial(task.training_loss, inputs=inputs, targets=targets))

    def loss_without_noise(self, inputs: Inputs, targets: Any) -> Tensor:
        """The mean loss on prepared `inputs`, with none of the method's own terms."""
        if not self._state.task.has_likelihood:
            return self.sampler.centre(self.with_objective(inputs, targets)).mean()
        return self.task.likelihood.loss(self.sampler.centre(inputs), moved(targets, self.device))

    def source_net(self) -> nn.Module | None:
        """A copy of the source, if this model still holds its weights."""
        with self.sampler.lock:
            return held_source(self.sampler.source_net(), self.origin, self._state.task, first_weight(self))

    def source_model(self, source: nn.Module | None = None) -> "Predictor[NoiselessSampler] | None":
        """The source behind the same interface, uncalibrated. None if it is gone, or had another head."""
        if self.origin.output is None:
            return None
        net = (
            self.source_net()
            if source is None
            else like_the_source(source, self.origin, self._state.task, first_weight(self))
        )
        if net is None:
            return None
        state = State(self._state.task.for_source(), self.schema)
        return Predictor(NoiselessSampler(net), replace(self.plan, method="source"), self.origin, state)

    def partner_model(self) -> "Predictor[Sampler] | None":
        """A duo's second network on its own, at its own temperature."""
        if (sampler := self.sampler.partner()) is None:
            return None
        state = State(self._state.task, self.schema)
        return Predictor(sampler, replace(self.plan, method="partner alone"), self.origin, state)
