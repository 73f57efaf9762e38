"""What turns an image into a model's input."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from uqconvert.data.arrays import read_arrays
from uqconvert.data.bands import Reading, planes_of_array, planes_of_image, read_planes
from uqconvert.data.images import UnreadableImage, is_array_name
from uqconvert.data.preprocessing import checks
from uqconvert.data.preprocessing.base import Preprocessing, random_values, scaling_in_words
from uqconvert.errors import MAX_IMAGE_PIXELS, MAX_PROBE_ELEMENTS, UQError, brief
from uqconvert.messages import listing, warn

INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")
_CROP_MODES = ("center", "squash", "border")
_CHOICES = {
    "interpolation": INTERPOLATIONS,
    "crop_mode": _CROP_MODES,
    "channel_order": ("rgb", "bgr"),
    "reader": ("bands", "picture", "all-bands"),
    "depth": ("declared", "16-bit"),
}
_MAX_CHANNELS = 4096
# No network that normalises its input has seen one this many standard deviations from the mean.
_FAR_OUT = 100


@dataclass(frozen=True)
class ImagePreprocessing(Preprocessing):
    """timm's evaluation transform: resize, crop the centre, scale to [0, 1] and normalise."""

    kind = "image"
    input_size: tuple[int, int, int]
    crop_pct: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    interpolation: str = "bilinear"
    crop_mode: str = "center"
    # The network's own order, which `mean` and `std` are in too.
    channel_order: str = "rgb"
    # "picture" takes a second or fourth band for transparency, and "all-bands" makes up no missing band.
    reader: str = "bands"
    # A saved file that names none has "16-bit", which ignores what a deep TIFF declares.
    depth: str = "declared"

    def __post_init__(self) -> None:
        size = _input_size(self.input_size, channels=3)
        if not checks.is_number(self.crop_pct) or not 0.1 <= self.crop_pct <= 2:
            raise checks.invalid("crop_pct", self.crop_pct, "a number from 0.1 to 2, such as 0.875")
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise checks.invalid(name, getattr(self, name), f"one of {listing(choices)}")
        mean, std = checks.mean_and_std(self.mean, self.std, size[0], "channel")
        checks.set_fields(self, input_size=size, crop_pct=float(self.crop_pct), mean=mean, std=std)

    @classmethod
    def of(cls, settings: dict[str, Any], assets: Mapping[str, bytes]) -> Self:
        if "input_size" not in checks.known_settings(settings, cls):
            raise UQError(
                "The size of the model's input images is unknown.", "Give --input-size (input_size)."
            )
        return cls(**settings)

    def example(self) -> Tensor:
        return random_values(*self.input_size)

    def __call__(self, image: Image.Image | np.ndarray | str | Path) -> Tensor:
        """A PIL image, an array or a file as a [C, H, W] float tensor."""
        return self.normalise(self.pixels(image))

    def pixels(self, image: Image.Image | np.ndarray | str | Path) -> Tensor:
        """The resized and cropped image: uint8 or, if it has more depth, floats on the same scale."""
        return self.fitted(self.planes(image), image if isinstance(image, str | PathLike) else "in memory")

    def planes(self, image: Image.Image | np.ndarray | str | Path) -> list[Image.Image]:
        how = Reading(
            self.input_size[0], self.reader == "picture", self.reader != "all-bands", self.depth == "declared"
        )
        if isinstance(image, Image.Image):
            return planes_of_image(image, how, "in memory")
        if isinstance(image, np.ndarray):
            return planes_of_array(image, how, "in memory")
        if not isinstance(image, str | PathLike):
            raise UQError(
                f"Cannot preprocess a {type(image).__name__}.",
                "Give a PIL image, a NumPy array or a file's path.",
            )
        if is_array_name(str(image)):
            return planes_of_array(read_arrays(Path(image))[0], how, image)
        return read_planes(image, how)

    def fitted(self, planes: list[Image.Image], name: object) -> Tensor:
        means = self.mean[::-1] if self.channel_order == "bgr" else self.mean
        fills = [means] if len(planes) == 1 else [(mean,) for mean in means]
        parts = [self._fitted(plane, fill, name) for plane, fill in zip(planes, fills, strict=True)]
        pixels = parts[0] if len(parts) == 1 else torch.cat(parts)
        return pixels.flip(0) if self.channel_order == "bgr" else pixels

    def _fitted(self, image: Image.Image, fill: tuple[float, ...], name: object) -> Tensor:
        _, height, width = self.input_size
        if image.size == (width, height) and self.crop_pct == 1:
            return torch.from_numpy(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).copy())
        zoom = max(width / image.width, height / image.height) / self.crop_pct
        if self.crop_mode == "center" and image.width * image.height * zoom**2 > MAX_IMAGE_PIXELS:
            raise UnreadableImage(name, f"resizing it would take over {MAX_IMAGE_PIXELS:,} pixels")
        try:
            # NumPy copies it, since torch would start a team of threads in each thread that decodes.
            return torch.from_numpy(np.ascontiguousarray(_resize_and_crop(self, fill)(image).numpy()))
        except ValueError as error:  # A sliver shrinks to no pixels at all.
            raise UnreadableImage(name, brief(error)) from error

    def normalise(self, pixels: Tensor) -> Tensor:
        """What `pixels` gives, for one image or a batch, as the model's input."""
        mean, std = torch.tensor([self.mean, self.std], dtype=torch.float32)[..., None, None]
        x = pixels.to(torch.float32, copy=True).div_(255).sub_(mean).div_(std)
        if pixels.is_floating_point() and set(self.std) != {1.0} and x.abs().max() > _FAR_OUT:
            scale = "Floats are taken as they are, with 1 as white, and whole numbers of 16 bits are divided by 65535."
            remedy = "Scale the images to match, or give --mean and --std on their scale."
            if (x.abs() > _FAR_OUT).float().mean((-3, -2, -1)).max() > 0.5:
                raise UQError(
                    f"Most of an image's pixels lie over {_FAR_OUT} standard deviations from the model's mean. {scale}",
                    remedy,
                )
            warn(
                f"Some pixels lie over {_FAR_OUT} standard deviations from the model's mean. {scale} {remedy}"
            )
        return x

    def to_dict(self) -> dict[str, Any]:
        """Few models need `channel_order` or `reader`, and those who read an export's metadata need not meet them."""
        usual = {("channel_order", "rgb"), ("reader", "bands")}
        return {key: value for key, value in super().to_dict().items() if (key, str(value)) not in usual}

    def uncropped(self) -> "ImagePreprocessing":
        """The same, but resizing the whole image, as segmentation needs."""
        return replace(self, crop_pct=1.0, crop_mode="squash")

    def describe(self) -> str:
        return (
            f"{'x'.join(map(str, self.input_size))}, {self.interpolation}, "
            f"{self.crop_mode} crop {self.crop_pct:g}, {scaling_in_words(self.mean, self.std, self.channel_order)}"
        )


def with_defaults(
    settings: dict[str, Any], config: Mapping[str, Any], channels: int | None
) -> dict[str, Any]:
    """Fill in what `settings` leave out from a timm `pretrained_cfg`. `channels` are those of an example, if there is one."""
    names = [field.name for field in fields(ImagePreprocessing)]
    defaults = {name: value for name in names if (value := config.get(name)) is not None}
    if "input_size" not in defaults | settings:
        return settings
    usual = _input_size(defaults.get("input_size", 1), 3)
    size = _input_size(settings.get("input_size", usual[1:]), channels or usual[0])
    for name in {"mean", "std"} & defaults.keys():
        values = checks.finite_numbers(name, defaults[name])
        if len(values) != size[0]:  # RGB defaults, for a model that was rebuilt for other channels.
            defaults[name] = sum(values) / len(values)
    return {**defaults, **settings, "input_size": size}


@lru_cache(maxsize=256)
def _resize_and_crop(
    settings: ImagePreprocessing, fill: tuple[float, ...]
) -> Callable[[Image.Image], Tensor]:
    from timm.data.transforms_factory import transforms_imagenet_eval

    return transforms_imagenet_eval(
        settings.input_size[1:],
        crop_pct=settings.crop_pct,
        crop_mode=settings.crop_mode,
        interpolation=settings.interpolation,
        mean=fill,
        normalize=False,
    )


def _input_size(value: Any, channels: int) -> tuple[int, int, int]:
    sides = checks.as_tuple(value)
    if not 1 <= len(sides) <= 3 or not all(
        checks.is_number(n) and isinstance(n, int | np.integer) and n > 0 for n in sides
    ):
        raise checks.invalid(
            "input_size", value, "SIDE, HEIGHT,WIDTH or CHANNELS,HEIGHT,WIDTH, in whole numbers"
        )
    size = {1: (channels, *sides, *sides), 2: (channels, *sides), 3: sides}[len(sides)]
    if size[0] > _MAX_CHANNELS or math.prod(map(int, size)) > MAX_PROBE_ELEMENTS:
        raise checks.invalid(
            "input_size", value, f"at most {_MAX_CHANNELS} channels and {MAX_PROBE_ELEMENTS:,} values"
        )
    return int(size[0]), int(size[1]), int(size[2])
