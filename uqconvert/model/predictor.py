"""Prediction, for any sampler. It knows no method."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from uqconvert.data.preprocessing.text import examples_of
from uqconvert.engine.draws import Draws, joined
from uqconvert.engine.graph.endings import as_the_source_returns
from uqconvert.engine.graph.features import FeatureSite
from uqconvert.engine.graph.inputs import Inputs, with_main_output
from uqconvert.engine.graph.rewriting import first_weight
from uqconvert.engine.sampler import NoiselessSampler, Request, Sampler, differs, draws_differ
from uqconvert.engine.weights import weights_at_rest
from uqconvert.errors import UQError
from uqconvert.hardware import computing_in
from uqconvert.messages import warn
from uqconvert.model.adaptive import draws_as_needed
from uqconvert.model.deciding import Output, features_for, usable_rows
from uqconvert.model.losses import Learner
from uqconvert.model.mismatch import explaining
from uqconvert.model.source import held_source, like_the_source
from uqconvert.model.state import Calibration, State
from uqconvert.model.stateful import S_co
from uqconvert.tasks.prediction import Context, Prediction, concatenated

HOW_TO_FIT = "Call uq.finetune(model, data), or pass --data and --finetune."


def title_of(name: str, views: bool) -> str:
    """The name beside scores. Views often give more than the method does, so it must not take their credit."""
    return name + " + views" * views


class Predictor(Learner[S_co]):
    """In eval mode a drop-in for the source, whose output gives the predictive probabilities (or mean).
    In train mode, one differentiable draw of raw outputs."""

    how_to_fit = HOW_TO_FIT

    @property
    def title(self) -> str:
        return title_of(self.plan.method, self.views)

    def with_views(self, views: bool) -> Self:
        """An uncalibrated model on the same sampler."""
        other = copy.copy(self)
        other.views = views
        other.update(calibration=None)
        return other

    def _options(self) -> str:
        return self.title

    def train(self, mode: bool = True) -> Self:
        with self.sampler.lock:
            return super().train(mode)

    def evaluating(self) -> AbstractContextManager[None]:
        """For code that calls the sampler itself."""
        return self.sampler.serving(Request())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self.sampler.lock, nullcontext() if self.training else weights_at_rest():
            packed = len(args) == 1 and not kwargs and not self._takes_one_collection()
            pieces = self.pieces(self.inputs(args[0] if packed else Inputs(args, kwargs)))
            return as_the_source_returns(self.plan.ending, pieces.returned(self._returned), self.training)

    def _returned(self, inputs: Inputs) -> Any:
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
        unchecked = exporting and self._state.task.has_likelihood

        def run(piece: Inputs) -> Output:
            features = features_for(piece, sites, pixel_site, exporting)
            own = request if features is None else replace(request, features=features)
            draws = joined(self.unchecked_draws(piece, own, True)) if unchecked else self.draws(piece, own)
            return Output(draws, features, usable_rows(piece))

        return self.pieces(inputs).output(run, self.mask)

    def answer(self, output: Output, calibration: Calibration) -> Prediction:
        """What a user gets for `output`. One draw has no spread, and a zero would claim that the model is sure."""
        calibration.task.warn_if_incomplete()
        prediction = calibration.task.for_user(output.decided(calibration), self.class_names)
        if prediction.is_ood is None and not (finite := output.finite(calibration.task, prediction)).all():
            row = int((~finite).nonzero()[0])
            which = f"{output.positions[row]} of the data" if output.positions else f"{row} of this batch"
            warn(f"Input {which} holds or gives NaN or infinite values, so its prediction means nothing.")
        return prediction if self.has_epistemic else replace(prediction, epistemic=None, disagreement=None)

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
            return self.pieces(inputs).samples(partial(self._samples, request=request))

    def _samples(self, inputs: Inputs, request: Request) -> Tensor:
        if not request.noise:
            centre = self.sampler.centre(inputs, request.plain)
            return centre.expand(self.sampler.count(request.samples), *centre.shape).clone()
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
        if self.deterministic:
            yield from self.unchecked_draws(inputs, request)
            return
        first, differ = None, None
        for chunk in self.unchecked_draws(inputs, request):
            first = chunk.outputs[0] if first is None else first
            # It stays a tensor until the end, so that the host never waits for an accelerator in between.
            differ = differs(chunk, first) if differ is None else differ | differs(chunk, first)
            yield chunk
        if not differ:
            self.require_spread()

    def unchecked_draws(self, inputs: Inputs, request: Request, exporting: bool = False) -> Iterator[Draws]:
        if request.settled_below is None:
            yield from self._masked_draws(inputs, request)
        else:
            count = self.count(request.samples)
            yield from draws_as_needed(
                self._masked_draws, inputs, request, count, self._state.task, exporting
            )
        if request.pending_features:
            self.sampler.centre_and_features(inputs, request.plain, request.features)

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
