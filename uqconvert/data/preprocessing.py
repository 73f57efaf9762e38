"""What turns an image or a table's rows into a model's input. It is saved with the model."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import lru_cache
from os import PathLike
from pathlib import Path
from reprlib import repr as short
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from uqconvert.data.images import UnreadableImage, read_image, with_channels
from uqconvert.data.names import listing
from uqconvert.data.tables import frame_table, read_table
from uqconvert.errors import UQError, brief
from uqconvert.limits import MAX_IMAGE_PIXELS, MAX_PROBE_ELEMENTS

_INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")
_CROP_MODES = ("center", "squash", "border")
_MAX_CHANNELS = 4096
_FLOAT32 = torch.finfo(torch.float32)


@dataclass(frozen=True)
class ImagePreprocessing:
    """timm's evaluation transform: resize, crop the centre, scale to [0, 1] and normalise."""

    input_size: tuple[int, int, int]
    crop_pct: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    interpolation: str = "bilinear"
    crop_mode: str = "center"

    def __post_init__(self) -> None:
        size = _input_size(self.input_size, channels=3)
        if not _is_number(self.crop_pct) or not 0.1 <= self.crop_pct <= 2:
            raise _invalid("crop_pct", self.crop_pct, "a number from 0.1 to 2, such as 0.875")
        for name, choices in (("interpolation", _INTERPOLATIONS), ("crop_mode", _CROP_MODES)):
            if getattr(self, name) not in choices:
                raise _invalid(name, getattr(self, name), f"one of {listing(choices)}")
        mean, std = _scaling(self.mean, self.std, size[0], "channel")
        _set(self, input_size=size, crop_pct=float(self.crop_pct), mean=mean, std=std)

    def __call__(self, image: Image.Image | str | Path) -> Tensor:
        """A PIL image or an image file as a [C, H, W] float tensor."""
        return self.normalise(self.pixels(image))

    def pixels(self, image: Image.Image | str | Path) -> Tensor:
        """The resized and cropped image, as uint8."""
        channels, height, width = self.input_size
        if isinstance(image, Image.Image):
            name, image = "in memory", with_channels(ImageOps.exif_transpose(image), channels)
        elif isinstance(image, str | PathLike):
            name, image = str(image), read_image(image, channels)
        else:
            raise UQError(
                f"Cannot preprocess a {type(image).__name__}.", "Give a PIL image or a file's path."
            )
        if image.size == (width, height) and self.crop_pct == 1:
            return torch.from_numpy(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).copy())
        zoom = max(width / image.width, height / image.height) / self.crop_pct
        if self.crop_mode == "center" and image.width * image.height * zoom**2 > MAX_IMAGE_PIXELS:
            raise UnreadableImage(name, f"resizing it would take over {MAX_IMAGE_PIXELS:,} pixels")
        try:
            return _resize_and_crop(self)(image).contiguous()
        except ValueError as error:  # A sliver shrinks to no pixels at all.
            raise UnreadableImage(name, brief(error)) from error

    def normalise(self, pixels: Tensor) -> Tensor:
        """uint8 pixels, of one image or a batch, as the model's input."""
        mean, std = torch.tensor([self.mean, self.std], dtype=torch.float32)[..., None, None]
        return pixels.to(torch.float32).div_(255).sub_(mean).div_(std)

    def uncropped(self) -> "ImagePreprocessing":
        """The same, but resizing the whole image, as segmentation needs."""
        return replace(self, crop_pct=1.0, crop_mode="squash")

    def describe(self) -> str:
        mean, std = (",".join(f"{value:g}" for value in values) for values in (self.mean, self.std))
        return (
            f"{'x'.join(map(str, self.input_size))}, {self.interpolation}, "
            f"{self.crop_mode} crop {self.crop_pct:g}, mean {mean}, std {std}"
        )

    def to_dict(self) -> dict[str, Any]:
        return _as_json("image", self)


@dataclass(frozen=True)
class TablePreprocessing:
    """A table's input columns in the model's order, its target columns, and the inputs' scaling."""

    columns: tuple[str, ...]
    targets: tuple[str, ...] = ()
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        _set(self, columns=_names("columns", self.columns), targets=_names("targets", self.targets))
        names = self.columns + self.targets
        if not self.columns or len(set(names)) < len(names):
            raise _invalid("columns", names, "at least one input column, and no name twice")
        if self.mean is not None or self.std is not None:
            mean, std = 0.0 if self.mean is None else self.mean, 1.0 if self.std is None else self.std
            mean, std = _scaling(mean, std, len(self.columns), "column")
            _set(self, mean=mean, std=std)

    def __call__(self, rows: Any) -> Tensor:
        """A CSV file, DataFrame, dict, array or tensor as unscaled float32, [rows, columns]."""
        if isinstance(rows, str | PathLike):
            return torch.from_numpy(read_table(Path(rows), self.columns).numbers(self.columns))
        if isinstance(rows, Mapping) or hasattr(rows, "columns"):
            return torch.from_numpy(frame_table(rows).numbers(self.columns))
        remedy = f"Give rows of {len(self.columns)} numbers: {listing(self.columns)}."
        try:
            x = rows.float() if isinstance(rows, Tensor) else torch.from_numpy(np.array(rows, np.float32))
        except (ValueError, TypeError) as error:
            raise UQError(f"The rows are not numbers: {brief(error)}.", remedy) from error
        if x.ndim < 2:
            x = x.reshape(-1, 1) if len(self.columns) == 1 else x.reshape(1, -1)
        if x.shape[1:] != (len(self.columns),):
            raise UQError(f"The rows have shape {list(x.shape)}.", remedy)
        for row, column in (~x.isfinite()).nonzero()[:1].tolist():
            raise UQError(f"Row {row}, column {self.columns[column]!r}, is not a finite number.", remedy)
        return x

    def standardise(self, x: Tensor) -> Tensor:
        if self.mean is None or self.std is None:
            return x
        x = x if x.is_floating_point() else x.float()
        return (x - x.new_tensor(self.mean)) / x.new_tensor(self.std)

    def describe(self) -> str:
        scaling = "unscaled" if self.mean is None else "standardised"
        targets = f"; target {listing(self.targets)}" if self.targets else ""
        return f"{len(self.columns)} columns ({listing(self.columns)}), {scaling}{targets}"

    def to_dict(self) -> dict[str, Any]:
        return _as_json("table", self)


Preprocessing = ImagePreprocessing | TablePreprocessing


def resolve_preprocessing(given: Any, defaults: Mapping[str, Any] | None = None) -> Preprocessing | None:
    """Validate `given`, and fill in what it leaves out from a timm `pretrained_cfg`."""
    if isinstance(given, Preprocessing):
        return given
    if given is not None and not isinstance(given, Mapping):
        raise _invalid("description", given, 'a dict, such as {"input_size": 224, "mean": 0.5, "std": 0.5}')
    settings = {key: value for key, value in (given or {}).items() if value is not None}
    kind = settings.pop("kind", "table" if "columns" in settings else None)
    if kind == "table":
        return TablePreprocessing(**{"columns": (), **_known(settings, TablePreprocessing)})
    if kind not in (None, "image"):
        raise _invalid("kind", kind, "image or table")
    names = [field.name for field in fields(ImagePreprocessing)]
    fallback = {name: value for name in names if (value := (defaults or {}).get(name)) is not None}
    if not settings and kind is None and "input_size" not in fallback:
        return None
    return _image_preprocessing(_known(settings, ImagePreprocessing), fallback)


def _image_preprocessing(settings: dict[str, Any], defaults: dict[str, Any]) -> ImagePreprocessing:
    if "input_size" not in defaults | settings:
        raise UQError("The size of the model's input images is unknown.", "Give --input-size (input_size).")
    channels = _input_size(defaults["input_size"], 3)[0] if "input_size" in defaults else 3
    size = _input_size((defaults | settings)["input_size"], channels)
    for name in {"mean", "std"} & defaults.keys():
        values = _numbers(name, defaults[name])
        if len(values) != size[0]:  # RGB defaults, for a model that was rebuilt for other channels.
            defaults[name] = sum(values) / len(values)
    return ImagePreprocessing(**{**defaults, **settings, "input_size": size})


@lru_cache(maxsize=16)
def _resize_and_crop(settings: ImagePreprocessing) -> Callable[[Image.Image], Tensor]:
    from timm.data.transforms_factory import transforms_imagenet_eval

    return transforms_imagenet_eval(
        settings.input_size[1:],
        crop_pct=settings.crop_pct,
        crop_mode=settings.crop_mode,
        interpolation=settings.interpolation,
        mean=settings.mean,
        normalize=False,
    )


def _known(settings: dict[str, Any], kind: type) -> dict[str, Any]:
    names = [field.name for field in fields(kind)]
    for key in [key for key in settings if key not in names]:
        raise UQError(f"Preprocessing has no setting {short(key)}.", f"Its settings are {listing(names)}.")
    return settings


def _input_size(value: Any, channels: int) -> tuple[int, int, int]:
    sides = _as_tuple(value)
    if not 1 <= len(sides) <= 3 or not all(
        _is_number(n) and isinstance(n, int | np.integer) and n > 0 for n in sides
    ):
        raise _invalid("input_size", value, "SIDE, HEIGHT,WIDTH or CHANNELS,HEIGHT,WIDTH, in whole numbers")
    size = {1: (channels, *sides, *sides), 2: (channels, *sides), 3: sides}[len(sides)]
    if size[0] > _MAX_CHANNELS or math.prod(map(int, size)) > MAX_PROBE_ELEMENTS:
        raise _invalid(
            "input_size", value, f"at most {_MAX_CHANNELS} channels and {MAX_PROBE_ELEMENTS:,} values"
        )
    return int(size[0]), int(size[1]), int(size[2])


def _scaling(mean: Any, std: Any, count: int, unit: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
    means, stds = _numbers("mean", mean), _numbers("std", std)
    for name, values in (("mean", means), ("std", stds)):
        if len(values) not in (1, count):
            raise _invalid(name, values, f"one number, or one for each {unit} ({count})")
    if min(stds) < _FLOAT32.tiny:
        raise _invalid("std", std, "numbers above 0")
    return means * (count // len(means)), stds * (count // len(stds))


def _numbers(name: str, value: Any) -> tuple[float, ...]:
    values = _as_tuple(value)
    if not values or not all(map(_is_number, values)):
        raise _invalid(name, value, "finite numbers")
    return tuple(map(float, values))


def _names(name: str, value: Any) -> tuple[str, ...]:
    names = _as_tuple(value)
    if not all(isinstance(each, str) and each for each in names):
        raise _invalid(name, value, "a list of column names")
    return names


def _as_tuple(value: Any) -> tuple[Any, ...]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _is_number(value: Any) -> bool:
    number = isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)
    return number and bool(abs(value) <= _FLOAT32.max)


def _invalid(name: str, value: Any, wanted: str) -> UQError:
    return UQError(f"The preprocessing's {name} cannot be {short(value)}.", f"Give {wanted}.")


def _set(frozen: object, **values: Any) -> None:
    for name, value in values.items():
        object.__setattr__(frozen, name, value)


def _as_json(kind: str, settings: Preprocessing) -> dict[str, Any]:
    items = asdict(settings).items()
    return {"kind": kind} | {key: list(value) if isinstance(value, tuple) else value for key, value in items}
