"""From a call's arguments to the network's `Inputs` and the sampler's `Request`, and whether that was certified."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from uqconvert.data.preprocessing import Preprocessing
from uqconvert.data.preprocessing.text import IDS, TextPreprocessing
from uqconvert.data.preprocessing.windows import Windows
from uqconvert.data.tensors import only_input
from uqconvert.decisions.policy import Policy
from uqconvert.engine.graph.inputs import BatchOf, Inputs
from uqconvert.engine.graph.plan import Plan
from uqconvert.engine.graph.rewriting import first_argument, first_weight
from uqconvert.engine.sampler import Request, Sampler
from uqconvert.engine.views import Views, check_views
from uqconvert.errors import UQError
from uqconvert.hardware import resolve_precision
from uqconvert.messages import warn
from uqconvert.model.mismatch import noted, on_device
from uqconvert.model.state import Calibration, Origin, State
from uqconvert.model.stateful import S_co, Stateful
from uqconvert.model.windowing import InWindows, Whole

# The models whose noise this thread has switched off.
_without_noise: ContextVar[tuple[nn.Module, ...]] = ContextVar("without_noise", default=())


class Requester(Stateful[S_co]):
    takes_windows = True

    def __init__(self, sampler: S_co, plan: Plan, origin: Origin, state: State, views: bool = False) -> None:
        super().__init__(sampler, state)
        self.plan, self.origin, self.views = plan, origin, views
        if views:
            _ = state.task.likelihood
            check_views(self.probe_inputs())
        self.eval()

    @property
    def deterministic(self) -> bool:
        return self.sampler.deterministic

    @property
    def has_epistemic(self) -> bool:
        return self.views or not self.deterministic

    @property
    def _drawer(self) -> Sampler | Views:
        return Views(self.sampler) if self.views else self.sampler

    def count(self, samples: int | None = None) -> int:
        """How many draws a prediction with `samples` combines."""
        return self._drawer.count(samples)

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

    def pieces(self, inputs: Inputs) -> Whole:
        """`inputs` in the pieces that the network takes."""
        windows = self.windows(inputs)
        return Whole(inputs) if windows is None else InWindows(inputs, windows)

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
        return replace(request, settled_below=fitted.settled_below) if settles else request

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
