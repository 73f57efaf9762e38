"""What a checkpoint says about itself, beside its weights."""

import argparse
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from uqconvert.checkpoints.libraries import timm_models
from uqconvert.checkpoints.libraries.options import is_image_size
from uqconvert.data.preprocessing.image import INTERPOLATIONS

_SECTIONS = ("args", "hyper_parameters", "hparams", "config", "cfg", "opt", "meta", "model_kwargs")
_NAME_KEYS = ("arch", "architecture", "model_name", "model", "backbone")
_CLASS_KEYS = ("class_to_idx", "class_names", "classes", "label_names")


@dataclass(frozen=True)
class Hints:
    names: list[str]
    timm_options: dict[str, Any]
    data: dict[str, Any]  # timm's preprocessing keys; "input_size" has no channel count.
    class_names: tuple[str, ...] | None


def find_hints(*records: Any) -> Hints:
    sections = [section for record in records for section in _sections(record)]
    names = [section[key] for section in sections for key in _NAME_KEYS if isinstance(section.get(key), str)]
    settings = {key: value for part in reversed(sections) for key, value in part.items() if value is not None}
    return Hints(list(dict.fromkeys(names)), _timm_options(settings), _data(settings), _class_names(settings))


def _sections(record: Any, depth: int = 0) -> Iterator[Mapping[str, Any]]:
    if isinstance(record, argparse.Namespace | types.SimpleNamespace):
        record = vars(record)
    if isinstance(record, Mapping) and depth < 3:
        yield record
        for key in _SECTIONS:
            yield from _sections(record.get(key), depth + 1)


def _timm_options(settings: dict[str, Any]) -> dict[str, Any]:
    """Options that change the function and leave no trace in the shapes."""
    found = {"global_pool": settings.get("gp", settings.get("global_pool"))}
    found["output_stride"] = settings.get("output_stride")
    return {key: value for key, value in found.items() if timm_models.OPTIONS[key](value)}


def _data(settings: dict[str, Any]) -> dict[str, Any]:
    data: dict[str, Any] = {
        key: tuple(settings[key]) for key in ("mean", "std") if _numbers(settings.get(key))
    }
    for size in map(settings.get, ("input_size", "img_size", "image_size")):
        sides = tuple(size[-2:]) if isinstance(size, list | tuple) else (size, size)
        if is_image_size(sides):
            data.setdefault("input_size", sides)
    if _numbers([settings.get("crop_pct")]) and settings["crop_pct"] > 0:
        data["crop_pct"] = settings["crop_pct"]
    if isinstance(name := settings.get("interpolation"), str) and name in INTERPOLATIONS:
        data["interpolation"] = name
    return data


def _numbers(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(type(v) in (int, float) for v in value)


def _class_names(settings: dict[str, Any]) -> tuple[str, ...] | None:
    for names in map(settings.get, _CLASS_KEYS):
        if isinstance(names, Mapping) and _numbers(indices := list(names.values())):
            names = sorted(names, key=names.__getitem__) if sorted(indices) == [*range(len(names))] else None
        if isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names):
            return tuple(names)
    return None
