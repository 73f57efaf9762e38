"""All that a model knows besides its weights, as frozen values that are replaced whole."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from pydantic import BaseModel, ConfigDict
from torch import Tensor

from uqconvert.architectures import Architecture
from uqconvert.data.preprocessing import Preprocessing, resolve_preprocessing
from uqconvert.decisions.acceptance import AcceptRule
from uqconvert.decisions.detectors import detector_named
from uqconvert.decisions.flag import Flag, FlagSettings
from uqconvert.decisions.reference import Reference
from uqconvert.decisions.thresholds import Thresholds
from uqconvert.inference.probe import Probe
from uqconvert.inference.view import View
from uqconvert.tasks import Task, task_class


@dataclass(frozen=True)
class Origin:
    """What is known of the source. `output` is its digest on the probe, or None once it has a new head."""

    architecture: Architecture
    probe: Probe
    output: Tensor | None
    returns_structure: bool = False
    # The checksum of its weights, as the converted model held them at first.
    weights: str | None = None


@dataclass(frozen=True)
class Schema:
    """What inputs and labels look like. `target` names a table's target columns."""

    preprocessing: Preprocessing | None = None
    class_names: tuple[str, ...] | None = None
    target: tuple[str, ...] = ()


@dataclass(frozen=True)
class Fit:
    """How the weights were fitted. None is for a fine-tune that has not happened. `facts` are a method's, as JSON."""

    untrained_head: bool = False
    data_free: bool | None = None
    training_hashes: tuple[int, ...] | None = None
    facts: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Calibration:
    """The task with its temperature or noise, and the rules for decisions. They hold for the weights that have this checksum."""

    task: Task
    thresholds: Thresholds = field(default_factory=Thresholds)
    flag: Flag | None = None
    acceptance: AcceptRule | None = None
    reference: Reference = field(default_factory=dict, compare=False)
    checksum: str = ""
    # The draws that all the above were fitted on. `Request` says what they mean.
    views: tuple[View, ...] | None = None
    settled_below: float | None = None

    @property
    def decides(self) -> bool:
        return self.flag is not None or self.acceptance is not None or self.thresholds != Thresholds()

    def tensors(self) -> dict[str, Tensor]:
        groups = {"flag": self.flag.state, "pixels": self.flag.pixel_state} if self.flag else {}
        return {
            f"{group}.{name}": t
            for group, each in {**groups, "reference": self.reference}.items()
            for name, t in each.items()
        }


@dataclass(frozen=True)
class State:
    """`task` is uncalibrated."""

    task: Task
    schema: Schema = Schema()
    fit: Fit = Fit()
    calibration: Calibration | None = None

    def record(self) -> dict[str, Any]:
        fit, calibrated = self.fit, self.calibration is not None
        entries = {
            "untrained_head": fit.untrained_head,
            "target": list(self.schema.target) or None,
            "training_hashes": None if fit.training_hashes is None else list(fit.training_hashes),
            "data_free": fit.data_free,
            "calibrated": calibrated if calibrated or fit.data_free is not None else None,
        }
        return {key: value for key, value in entries.items() if value is not None} | dict(fit.facts)

    def to_json(self) -> dict[str, Any]:
        calibration, preprocessing = self.calibration or Calibration(self.task), self.schema.preprocessing
        return {
            "task": {"name": self.task.name, "state": asdict(calibration.task)},
            "preprocessing": preprocessing and preprocessing.to_dict(),
            "class_names": self.schema.class_names,
            "record": self.record(),
            "thresholds": asdict(calibration.thresholds),
            "flag": calibration.flag and asdict(calibration.flag.settings),
            "acceptance": calibration.acceptance and asdict(calibration.acceptance),
            "views": calibration.views and list(map(asdict, calibration.views)),
            "settled_below": calibration.settled_below,
        }

    @classmethod
    def from_json(cls, raw: Any, assets: Mapping[str, bytes], tensors: Mapping[str, Tensor]) -> Self:
        """`raw` is not trusted. `tensors` are the calibration's, which is not yet tied to any weights."""
        read = _StateJson.model_validate(raw)
        task, record = task_class(read.task.name)(**read.task.state), read.record
        flag = (
            None if read.flag is None else Flag(read.flag, under("flag.", tensors), under("pixels.", tensors))
        )
        if flag is not None:
            detector_named(flag.settings.detector)
        calibration = Calibration(task, read.thresholds, flag, read.acceptance, under("reference.", tensors))
        calibration = replace(calibration, views=read.views, settled_below=read.settled_below)
        return cls(
            task.uncalibrated(),
            Schema(resolve_preprocessing(read.preprocessing, assets=assets), read.class_names, record.target),
            Fit(record.untrained_head, record.data_free, record.training_hashes, record.model_extra or {}),
            calibration if record.calibrated or task != task.uncalibrated() else None,
        )


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


class _TaskJson(BaseModel):
    name: str
    state: dict[str, Any]


class _RecordJson(BaseModel):
    model_config = ConfigDict(extra="allow")

    untrained_head: bool = False
    target: tuple[str, ...] = ()
    training_hashes: tuple[int, ...] | None = None
    data_free: bool | None = None
    calibrated: bool = False


class _StateJson(BaseModel):
    task: _TaskJson
    preprocessing: dict[str, Any] | None
    class_names: tuple[str, ...] | None
    record: _RecordJson
    thresholds: Thresholds = Thresholds()
    views: tuple[View, ...] | None = None
    settled_below: float | None = None
    flag: FlagSettings | None = None
    acceptance: AcceptRule | None = None
