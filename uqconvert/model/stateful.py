"""A sampler with its state. The calibration is given out only while the weights are those it was fitted on."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor, nn

from uqconvert.data.preprocessing import ImagePreprocessing, Preprocessing, resolve_preprocessing
from uqconvert.decisions.policy import Policy, under
from uqconvert.engine.graph.rewriting import first_weight
from uqconvert.engine.sampler import Sampler
from uqconvert.engine.weights import CALIBRATION_KEY, Fingerprint, checksum, unique_tensors
from uqconvert.messages import warn
from uqconvert.model.state import RECAST, Calibration, Fit, Schema, State
from uqconvert.tasks import Task
from uqconvert.torch_internals import tensors_of

S_co = TypeVar("S_co", bound=Sampler, covariant=True)
_DROPPED = (
    "The model's {} it was calibrated with, so its temperature or fitted noise, and all its decisions, "
    "were dropped. Call uq.calibrate again."
)


class Stateful(nn.Module, Generic[S_co]):
    def __init__(self, sampler: S_co, state: State) -> None:
        super().__init__()
        self.sampler, self._state = sampler, state
        # The weights as they were when the checksum was last compared, and whether it held.
        self._compared: tuple[Fingerprint, bool] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_compared": None}

    @property
    def state(self) -> State:
        return replace(self._state, calibration=self.calibration)

    def update(self, **values: Any) -> None:
        """Replace some of the state's values. A calibration is thereby tied to the present weights."""
        with self.sampler.lock:
            if values.get("calibration") is not None:
                values["calibration"] = replace(values["calibration"], checksum=self._checksum())
                self._compared = self._fingerprint(), True
            state = replace(self._state, **values)
            if (
                state.calibration
                and "calibration" not in values
                and not state.schema.prepares_as(self.schema)
            ):
                warn(_DROPPED.format("preprocessing is not that which"))
                state = replace(state, calibration=None)
            if (
                state.fit.seen
                and isinstance(self.preprocessing, ImagePreprocessing)
                and not state.schema.prepares_as(self.schema)
            ):
                warn(
                    "With the new preprocessing, the model cannot recognise the images that it trained on. Keep them out of val."
                )
            self._state = state

    @property
    def calibration(self) -> Calibration | None:
        return self.checked_calibration(in_full=False)

    def checked_calibration(self, in_full: bool = True) -> Calibration | None:
        """The calibration, if it is for these weights. `in_full` reads every one, where a fingerprint samples some."""
        with self.sampler.lock:
            if (calibration := self._state.calibration) is None:
                return None
            before = self._compared
            if not in_full and before is not None and before[0].is_of(self.sampler):
                return calibration if before[1] else None
            holds = self._checksum() == calibration.checksum
            self._compared = self._fingerprint(), holds
        if not holds and (before is None or before[1]):
            warn(_DROPPED.format("weights or options are not those that"))
        return calibration if holds else None

    def _fingerprint(self) -> Fingerprint:
        # On an accelerator it reads all that the programs will ask for too, so that a call waits once.
        on_host = first_weight(self.sampler).device.type == "cpu"
        return Fingerprint.of(self.sampler, () if on_host else self.sampler.copied_tensors())

    def _checksum(self) -> str:
        return checksum(unique_tensors(self.sampler), self._options())

    def _options(self) -> str:
        """Whatever else decides the draws."""
        return ""

    @property
    def task(self) -> Task:
        """With its calibration."""
        return (self.calibration or self._state).task

    @task.setter
    def task(self, task: Task) -> None:
        self.update(
            task=task.uncalibrated(), calibration=None if task == task.uncalibrated() else Calibration(task)
        )

    @property
    def policy(self) -> Policy:
        """The rules for decisions. Without a calibration there are none."""
        return Policy() if (calibration := self.calibration) is None else calibration.policy

    @property
    def schema(self) -> Schema:
        return self._state.schema

    @property
    def fitted(self) -> Fit:
        return self._state.fit

    @property
    def preprocessing(self) -> Preprocessing | None:
        return self.schema.preprocessing

    @preprocessing.setter
    def preprocessing(self, preprocessing: Preprocessing | Mapping[str, Any] | None) -> None:
        self.update(schema=replace(self.schema, preprocessing=resolve_preprocessing(preprocessing)))

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return self.schema.class_names

    @class_names.setter
    def class_names(self, names: tuple[str, ...] | None) -> None:
        self.update(schema=replace(self.schema, class_names=names and tuple(names)))

    def remember(self, **facts: Any) -> None:
        """Keep plain facts about the fit, such as a method's diagnostics. They are saved, and show in `record`."""
        self.update(fit=replace(self.fitted, facts={**self.fitted.facts, **facts}))

    @property
    def record(self) -> dict[str, Any]:
        """The state as a plain dict. It is a copy: `remember` adds an entry."""
        dropped = {} if self._state.calibration is None else {"calibrated": False}
        return dropped | self.state.record()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A calibration follows the weights to another device or precision. Half precision voids its guarantees."""
        with self.sampler.lock:
            calibration, before = self.checked_calibration(), first_weight(self.sampler).dtype
            places = [tensor.data_ptr() for tensor in tensors_of(self.sampler)]
            super()._apply(fn, recurse)
            if places != [tensor.data_ptr() for tensor in tensors_of(self.sampler)]:
                if not calibration and self._compared:
                    self._compared = self._fingerprint(), False
                for sampler in (each for each in self.modules() if isinstance(each, Sampler)):
                    sampler.drop_programs()
            if calibration and self._compared and not self._compared[0].matches(tensors_of(self.sampler)):
                after = first_weight(self.sampler).dtype
                if before != after and min(before.itemsize, after.itemsize) < 4:
                    calibration = replace(calibration, draws=replace(calibration.draws, lost_by=RECAST))
                self.update(calibration=calibration)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if (calibration := self.calibration) is not None:
            text = json.dumps(self._state.to_json() | {"checksum": calibration.checksum})
            tensors = self._state.tensors()
            tensors["checksum"] = _as_tensor(checksum(tensors, text))
            tensors["state"] = _as_tensor(text)
            destination.update(
                {f"{prefix}{CALIBRATION_KEY}.{name}": tensor for name, tensor in tensors.items()}
            )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        own = f"{prefix}{CALIBRATION_KEY}."
        if tensors := {name: state_dict.pop(own + name).cpu().clone() for name in under(own, state_dict)}:
            text, expected = (
                bytes(tensors.pop(name, torch.empty(0)).byte().tolist()).decode("latin-1")
                for name in ("state", "checksum")
            )
            if checksum(tensors, text) == expected:
                raw, assets = json.loads(text), self.preprocessing.assets() if self.preprocessing else {}
                state = State.from_json(raw, assets, tensors)
                calibration = state.calibration and replace(state.calibration, checksum=raw["checksum"])
                self._state, self._compared = replace(state, calibration=calibration), None
            else:
                warn(
                    "The calibration in this state dict was altered, so it is left out. Call uq.calibrate again."
                )
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _as_tensor(text: str) -> Tensor:
    return torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8)
