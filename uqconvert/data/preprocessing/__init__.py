"""What turns a user's examples into a model's input. It is saved with the model."""

from collections.abc import Mapping
from typing import Any

from uqconvert.data.preprocessing.base import Preprocessing
from uqconvert.data.preprocessing.checks import invalid
from uqconvert.data.preprocessing.image import ImagePreprocessing, with_defaults
from uqconvert.data.preprocessing.table import TablePreprocessing
from uqconvert.data.preprocessing.text import TextPreprocessing

__all__ = [
    "KINDS",
    "ImagePreprocessing",
    "Preprocessing",
    "TablePreprocessing",
    "TextPreprocessing",
    "resolve_preprocessing",
]
KINDS: dict[str, type[Preprocessing]] = {
    "image": ImagePreprocessing,
    "table": TablePreprocessing,
    "text": TextPreprocessing,
}


def resolve_preprocessing(
    given: Any, defaults: Mapping[str, Any] | None = None, assets: Mapping[str, bytes] | None = None
) -> Preprocessing | None:
    """Validate `given`. For images, a timm `pretrained_cfg` fills in what it leaves out."""
    if isinstance(given, Preprocessing):
        return given
    if given is not None and not isinstance(given, Mapping):
        raise invalid("description", given, 'a dict, such as {"input_size": 224, "mean": 0.5, "std": 0.5}')
    settings = {key: value for key, value in (given or {}).items() if value is not None}
    if not settings and (defaults or {}).get("input_size") is None:
        return None
    kind = settings.pop("kind", "table" if "columns" in settings else "image")
    if kind not in list(KINDS):
        raise invalid("kind", kind, " or ".join(KINDS))
    return KINDS[kind].of(
        with_defaults(settings, defaults or {}) if kind == "image" else settings, assets or {}
    )
