"""All that a model knows besides its weights, as frozen values that are replaced whole."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from uqconvert.checkpoints.architectures import Architecture
from uqconvert.data.preprocessing import (
    AudioPreprocessing,
    Preprocessing,
    TablePreprocessing,
    TextPreprocessing,
    resolve_preprocessing,
)
from uqconvert.decisions.policy import Policy, under
from uqconvert.decisions.seen import SeenExamples
from uqconvert.engine.graph.features import FeatureSite
from uqconvert.engine.probe import Probe
from uqconvert.engine.sampler import Skips
from uqconvert.engine.view import View
from uqconvert.tasks import Task, task_class

# What examples were used for. Saved files hold these names.
TRAINED_ON, CHOSEN_ON = "trained_on", "chosen_on"
RECAST = "The weights were since cast to another precision."
_HASHES_IN_EARLIER_FILES = 256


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

    def prepares_as(self, other: "Schema") -> bool:
        """Whether an example becomes the same input under both. Which columns hold a text or a target changes none."""

        def settings(preprocessing: Preprocessing | None) -> Any:
            if isinstance(preprocessing, TextPreprocessing):
                return preprocessing.without_columns()
            if isinstance(preprocessing, AudioPreprocessing):
                return replace(preprocessing, ignored=())
            if isinstance(preprocessing, TablePreprocessing):
                return replace(preprocessing, targets=())
            return preprocessing

        return settings(self.preprocessing) == settings(other.preprocessing)


@dataclass(frozen=True)
class Fit:
    """How the weights were fitted. None is for a fine-tune that has not happened. `facts` are a method's, as JSON.

    `seen` has the examples that were `TRAINED_ON`, and those that the epoch or the model was `CHOSEN_ON`.
    """

    untrained_head: bool = False
    data_free: bool | None = None
    seen: Mapping[str, SeenExamples] = field(default_factory=dict, compare=False)
    facts: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class CertifiedDraws:
    """The draws that a calibration was fitted on, at seed 0. `Request` says what they mean."""

    samples: int | None = None
    # float32 stands for float64 too, since the two differ only as batches do.
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    views: tuple[View, ...] | None = None
    mean_draws: float | None = None
    settled_below: float | None = None
    # Why they can no longer be made, if they cannot.
    lost_by: str | None = None
    skips: Skips = "draws"


@dataclass(frozen=True)
class Calibration:
    """The task with its temperature or noise, and the policy. They hold for the weights that have this checksum.

    `sites` are the features that the policy's detector reads, and `pixel_site` is the one for a map of scores.
    """

    task: Task
    draws: CertifiedDraws = CertifiedDraws()
    policy: Policy = Policy()  # noqa: RUF009
    sites: tuple[FeatureSite, ...] = ()
    pixel_site: FeatureSite | None = None
    # `calibrate`'s argument, where it was a word or a column's name.
    groups: str | None = None
    # Whether `calibrate` was given `train`. None if the file does not say.
    had_train: bool | None = None
    checksum: str = ""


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
            "data_free": fit.data_free,
            "calibrated": calibrated if calibrated or fit.data_free is not None else None,
        }
        return {key: value for key, value in entries.items() if value is not None} | dict(fit.facts)

    def tensors(self) -> dict[str, Tensor]:
        """What `from_json` needs beside the JSON."""
        seen = {
            f"seen.{use}.{name}": tensor
            for use, each in self.fit.seen.items()
            for name, tensor in each.to_tensors().items()
        }
        return seen | ({} if self.calibration is None else self.calibration.policy.tensors())

    def to_json(self) -> dict[str, Any]:
        calibration, preprocessing = self.calibration or Calibration(self.task), self.schema.preprocessing
        return {
            "task": {"name": self.task.name, "state": asdict(calibration.task)},
            "preprocessing": preprocessing and preprocessing.to_dict(),
            "class_names": self.schema.class_names,
            "record": self.record(),
            **calibration.policy.to_json(),
            "draws": asdict(calibration.draws),
            "groups": calibration.groups,
            "had_train": calibration.had_train,
            "sites": list(map(asdict, calibration.sites)),
            "pixel_site": calibration.pixel_site and asdict(calibration.pixel_site),
        }

    @classmethod
    def from_json(cls, raw: Any, assets: Mapping[str, bytes], tensors: Mapping[str, Tensor]) -> Self:
        """`raw` is not trusted. The calibration is not yet tied to any weights."""
        read = _StateJson.model_validate(raw := raw if "draws" in raw else _migrated(raw))
        task, record = task_class(read.task.name).restored(read.task.state), read.record
        policy = Policy.from_json(raw, tensors)
        calibration = Calibration(
            task, read.draws, policy, read.sites, read.pixel_site, read.groups, read.had_train
        )
        return cls(
            task.uncalibrated(),
            Schema(resolve_preprocessing(read.preprocessing, assets=assets), read.class_names, record.target),
            Fit(record.untrained_head, record.data_free, _seen(record, tensors), record.model_extra or {}),
            calibration if record.calibrated or task != task.uncalibrated() else None,
        )


def _seen(record: "_RecordJson", tensors: Mapping[str, Tensor]) -> dict[str, SeenExamples]:
    if hashes := record.training_hashes:
        # Formats 1 and 2 did not count repeats, so the validation data's own decide.
        is_sample = len(hashes) == _HASHES_IN_EARLIER_FILES
        return {TRAINED_ON: SeenExamples(np.array(hashes, np.uint32), (), float(not is_sample), is_sample)}
    stored = {use: under(f"seen.{use}.", tensors) for use in (TRAINED_ON, CHOSEN_ON)}
    return {use: SeenExamples.from_tensors(each) for use, each in stored.items() if each}


def _migrated(raw: Mapping[str, Any]) -> dict[str, Any]:
    """The state of a file of format 1 or 2, or of a state dict from its release, as format 3 has it."""
    thresholds, flag = dict(raw.get("thresholds") or {}), dict(raw.get("flag") or {})
    if not flag and thresholds.get("ood_bound") is not None:
        flag = {"detector": "entropy", "bound": thresholds["ood_bound"]}
    # They were calibrated in the weights' precision, which only a detector recorded.
    dtype = raw.get("dtype", flag.get("precision", "float32"))
    now, then = ("float32" if each == "float64" else each for each in (dtype, flag.get("precision", dtype)))
    on_accelerator = thresholds.get("device", "cpu") != "cpu"
    draws = {
        "samples": thresholds.get("samples"),
        "precision": then,
        "lost_by": RECAST
        if now != then
        else "Their noise was drawn on an accelerator."
        if on_accelerator
        else None,
        **{name: raw.get(name) for name in ("views", "settled_below")},
    }
    return {
        **raw,
        "flag": flag or None,
        "draws": draws,
        "sites": flag.get("sites", ()),
        "pixel_site": flag.get("pixel_site"),
    }


class _TaskJson(BaseModel):
    name: str
    state: dict[str, Any]


class _RecordJson(BaseModel):
    model_config = ConfigDict(extra="allow")

    untrained_head: bool = False
    target: tuple[str, ...] = ()
    training_hashes: tuple[Annotated[int, Field(ge=0, lt=2**32)], ...] = ()
    data_free: bool | None = None
    calibrated: bool = False


class _StateJson(BaseModel):
    task: _TaskJson
    preprocessing: dict[str, Any] | None
    class_names: tuple[str, ...] | None
    record: _RecordJson
    draws: CertifiedDraws
    sites: tuple[FeatureSite, ...]
    pixel_site: FeatureSite | None
    groups: str | None = None
    had_train: bool | None = None
