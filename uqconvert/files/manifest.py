"""The JSON in a saved file's header, which says how to rebuild the model. docs/file-format.md describes it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from pydantic import TypeAdapter
from torch import Tensor

from uqconvert import __version__
from uqconvert.architectures import Architecture
from uqconvert.data.preprocessing import Preprocessing, resolve_preprocessing
from uqconvert.errors import UQError, brief
from uqconvert.graph.plan import Plan
from uqconvert.inference.model import Origin, UncertainModel
from uqconvert.inference.probe import Probe
from uqconvert.inference.thresholds import Thresholds
from uqconvert.limits import MAX_MANIFEST_BYTES, MAX_MANIFEST_DEPTH, MAX_MEMBERS
from uqconvert.methods import method_class
from uqconvert.methods.base import Method
from uqconvert.tasks import Task, task_class

FORMAT = 1
KEY = "uqconvert"
_DTYPES = {
    "float32": torch.float32,
    "float64": torch.float64,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
}


@dataclass(frozen=True)
class Manifest:
    """One model without its weights. One that is made of `parts` takes its network from them."""

    method: Method
    task: Task
    plan: Plan
    origin: Origin
    preprocessing: Preprocessing | None
    class_names: tuple[str, ...] | None
    record: dict[str, Any]
    thresholds: Thresholds
    dtype: torch.dtype
    parts: tuple["Manifest", ...]

    @classmethod
    def of(cls, model: UncertainModel) -> "Manifest":
        parts = tuple(map(cls.of, model.sampler.parts()))
        return cls(
            model.method,
            model.task,
            model.plan,
            model.origin,
            model.preprocessing,
            model.class_names,
            model.record,
            model.thresholds,
            model.dtype,
            parts,
        )

    def networks(self) -> list["Manifest"]:
        """The manifests that each stand for one source network, in order."""
        return [network for part in self.parts for network in part.networks()] or [self]


def encode(manifest: Manifest, check: Tensor, tolerance: float) -> str:
    """`check` is the digest of the model's output on the probe, with noise off."""
    content = {
        "format": FORMAT,
        "written_by": __version__,
        "model": _to_json(manifest),
        "check": {"output": _numbers(check), "tolerance": tolerance},
    }
    return json.dumps(content, separators=(",", ":"))


def decode(text: str) -> tuple[Manifest, Tensor, float]:
    if len(text) > MAX_MANIFEST_BYTES:
        raise damaged(f"its manifest is over the limit of {MAX_MANIFEST_BYTES:,} bytes")
    try:
        content = json.loads(text)
        _check_depth(content)
        _check_format(content["format"])
        check = content["check"]
        return _from_json(content["model"]), _tensor(check["output"]), min(float(check["tolerance"]), 0.1)
    except (
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
        RecursionError,
        OverflowError,
        RuntimeError,
    ) as error:
        raise damaged(f"its manifest is not valid ({type(error).__name__}: {brief(error, 80)})") from error


def damaged(why: str) -> UQError:
    return UQError(f"The file is damaged: {why}.", "Copy or download it again, or convert the source again.")


def _check_format(version: Any) -> None:
    if type(version) is not int or version < 1:
        raise damaged("it has no format version")
    if version > FORMAT:
        raise UQError(
            f"The file has format {version}, and this uqconvert ({__version__}) reads up to {FORMAT}.",
            "Upgrade uqconvert to a newer release.",
        )


def _check_depth(value: Any, depth: int = 0) -> None:
    if depth > MAX_MANIFEST_DEPTH:
        raise damaged(f"its manifest is nested deeper than the limit of {MAX_MANIFEST_DEPTH}")
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, depth + 1)


def _numbers(values: Tensor) -> list[float | None]:
    return [float(f"{value:.7g}") if abs(value) < float("inf") else None for value in values.tolist()]


def _tensor(numbers: list[float | None]) -> Tensor:
    return torch.tensor([float("nan") if value is None else float(value) for value in numbers])


def _to_json(manifest: Manifest) -> dict[str, Any]:
    origin = manifest.origin
    return {
        "method": {"name": manifest.method.name, "options": asdict(manifest.method)},
        "task": {"name": manifest.task.name, "state": asdict(manifest.task)},
        "plan": manifest.plan.to_dict(),
        "architecture": origin.architecture.to_dict(),
        "probe": asdict(origin.probe),
        "source_output": None if origin.output is None else _numbers(origin.output),
        "returns_structure": origin.returns_structure,
        "preprocessing": manifest.preprocessing and manifest.preprocessing.to_dict(),
        "class_names": manifest.class_names,
        "record": manifest.record,
        "thresholds": asdict(manifest.thresholds),
        "dtype": str(manifest.dtype).removeprefix("torch."),
        "parts": [_to_json(part) for part in manifest.parts],
    }


def _from_json(raw: Mapping[str, Any]) -> Manifest:
    if len(raw["parts"]) > MAX_MEMBERS:
        raise damaged(f"it has more than the limit of {MAX_MEMBERS} members")
    output = None if raw["source_output"] is None else _tensor(raw["source_output"])
    return Manifest(
        method_class(raw["method"]["name"])(**raw["method"]["options"]),
        task_class(raw["task"]["name"])(**raw["task"]["state"]),
        Plan.from_dict(raw["plan"]),
        Origin(
            Architecture.from_dict(raw["architecture"]),
            Probe(**raw["probe"]),
            output,
            bool(raw["returns_structure"]),
        ),
        resolve_preprocessing(raw["preprocessing"]),
        None if raw["class_names"] is None else tuple(map(str, raw["class_names"])),
        dict(raw["record"]),
        TypeAdapter(Thresholds).validate_python(raw.get("thresholds", {})),
        _DTYPES[raw["dtype"]],
        tuple(map(_from_json, raw["parts"])),
    )
