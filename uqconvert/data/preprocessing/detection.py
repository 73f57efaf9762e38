"""What turns images of any size into a detector's input, and keeps the way back to each file's own pixels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from uqconvert.data.preprocessing import checks
from uqconvert.data.preprocessing.base import Preprocessing, random_values, scaling_in_words
from uqconvert.data.preprocessing.image import ImagePreprocessing
from uqconvert.errors import UQError
from uqconvert.messages import listing

RESIZINGS = ("none", "edges", "squash", "letterbox")
_EXAMPLE_SIDE, _LARGEST_SIDE = 128, 8192
_LETTERBOX_GREY = 114


class Frames(NamedTuple):
    """Where each image lies in its input. Each is [batch, 2], as x and y, in pixels."""

    input_size: Tensor
    start: Tensor
    filled: Tensor
    file_size: Tensor

    @classmethod
    def of(cls, pixels: Tensor, packed: Tensor | None = None) -> "Frames":
        """From the two tensors of a batch. Without the second, each image fills its input and is its own file."""
        if packed is not None:
            return cls(*packed.float().unbind(1))
        ones = torch.ones_like(pixels[:, 0, 0, 0], dtype=torch.float32)
        size = torch.stack([ones * pixels.shape[3], ones * pixels.shape[2]], 1)
        return cls(size, torch.zeros_like(size), size, size)

    def row(self, index: int) -> "Frames":
        return Frames(*(each[index : index + 1] for each in self))

    def in_file(self, boxes: Tensor) -> Tensor:
        """[batch, boxes, 4] in the input's pixels, as corners within the upright file."""
        start, filled, size = (each.repeat(1, 2)[:, None] for each in self[1:])
        return torch.minimum(((boxes - start) * (size / filled)).clamp_min(0), size)

    def in_input(self, boxes: Tensor) -> Tensor:
        start, filled, size = (each.repeat(1, 2)[:, None].to(boxes.device) for each in self[1:])
        return boxes * (filled / size) + start


@dataclass(frozen=True)
class DetectionPreprocessing(Preprocessing):
    """Resizes the whole image, and never crops it. A batch is its pixels and its packed `Frames`.

    For "edges", `size` is the shorter side and a limit on the longer one, and both are rounded down to a `multiple`.
    For "squash" and "letterbox" it is the height and the width.
    """

    kind = "detection"
    batch_size = 1
    resizing: str = "none"
    size: tuple[int, ...] = ()
    multiple: int = 1
    channels: int = 3
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    interpolation: str = "bilinear"
    channel_order: str = "rgb"

    def __post_init__(self) -> None:
        if self.resizing not in RESIZINGS:
            raise checks.invalid("resizing", self.resizing, f"one of {listing(RESIZINGS)}")
        size = () if self.resizing == "none" else checks.as_tuple(self.size)
        if self.resizing != "none" and (len(size) != 2 or not all(map(_is_side, size))):
            raise checks.invalid("size", self.size, f"--input-size, with sides of at most {_LARGEST_SIDE}")
        if not _is_side(self.multiple):
            raise checks.invalid("multiple", self.multiple, "a whole number, such as 16")
        colours = self.colours
        checks.set_fields(self, size=size, mean=colours.mean, std=colours.std)

    @classmethod
    def of(cls, settings: dict[str, Any], assets: Mapping[str, bytes]) -> Self:
        return cls(**checks.known_settings(settings, cls))

    @property
    def colours(self) -> ImagePreprocessing:
        """What reads a file's bands and normalises them."""
        return ImagePreprocessing(
            (self.channels, 1, 1),
            mean=self.mean,
            std=self.std,
            interpolation=self.interpolation,
            crop_mode="squash",
            channel_order=self.channel_order,
        )

    @property
    def has_one_size(self) -> bool:
        return self.resizing in ("squash", "letterbox")

    def example(self) -> Tensor:
        return random_values(self.channels, *(self.size if self.has_one_size else (_EXAMPLE_SIDE,) * 2))

    def __call__(self, images: Any) -> tuple[Tensor, Tensor]:
        """A batch, from one image or a list. Each is a path, a PIL image, an array, or a tensor [channels, height, width]."""
        images = images if isinstance(images, list | tuple) else [images]
        if not images:
            raise UQError("The batch is empty.", "Pass at least one image.")
        return self.batch([self.prepared(image) for image in images])

    def prepared(self, image: Any, flip: bool = False) -> tuple[Tensor, Tensor]:
        """One image's input, and its frame as [4, 2]."""
        colours, name = self.colours, image if isinstance(image, str | PathLike) else "in memory"
        if isinstance(image, Tensor):
            image = image.detach().cpu().movedim(0, -1).numpy()
        planes = colours.planes(image)
        width, height = self.resized(*planes[0].size)
        pixels = replace(colours, input_size=(self.channels, height, width)).fitted(planes, name)
        pixels, left, top = pixels.flip(-1) if flip else pixels, 0, 0
        if self.resizing == "letterbox":
            spare_x, spare_y = self.size[1] - width, self.size[0] - height
            left, top = spare_x // 2, spare_y // 2
            pixels = F.pad(pixels, (left, spare_x - left, top, spare_y - top), value=_LETTERBOX_GREY)
        frame = [(pixels.shape[2], pixels.shape[1]), (left, top), (width, height), planes[0].size]
        return colours.normalise(pixels), torch.tensor(frame)

    def resized(self, width: int, height: int) -> tuple[int, int]:
        """The width and the height that an image is resized to."""
        if self.resizing == "none":
            return width, height
        if self.resizing == "squash":
            return self.size[1], self.size[0]
        if self.resizing == "letterbox":
            zoom = min(self.size[1] / width, self.size[0] / height)
            return max(round(width * zoom), 1), max(round(height * zoom), 1)
        short, long = sorted((width, height))
        exact = min(self.size[0], self.size[1] * short / long)
        sides = (short, long) if round(exact) == short else (round(exact), int(exact * long / short))
        short, long = (max(side - side % self.multiple, self.multiple) for side in sides)
        return (short, long) if width < height else (long, short)

    def batch(self, examples: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """The padding only lets them share a tensor. The network never sees it."""
        height, width = (max(pixels.shape[axis] for pixels, _ in examples) for axis in (1, 2))
        padded = [F.pad(x, (0, width - x.shape[2], 0, height - x.shape[1])) for x, _ in examples]
        return torch.stack(padded), torch.stack([frame for _, frame in examples])

    def describe(self) -> str:
        how = {
            "none": "each image at its own size",
            "edges": "shorter side {}, longer side at most {}",
            "squash": "resized to {}x{}",
            "letterbox": "letterboxed to {}x{}",
        }[self.resizing].format(*self.size)
        return f"{how}, {scaling_in_words(self.mean, self.std, self.channel_order)}"


def _is_side(value: Any) -> bool:
    return type(value) is int and 0 < value <= _LARGEST_SIDE
