"""Give each draw its own mild view of an image. It costs no extra pass, but flips do not suit every domain."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from uqconvert.errors import UQError
from uqconvert.graph.inputs import Inputs
from uqconvert.inference.sampler import Request, Sampler
from uqconvert.tasks.prediction import Draws

_FEWEST_VIEWS = 8
_SHIFTS_PER_SIDE = 32


@dataclass(frozen=True)
class View:
    """Shifts count in steps of a 32nd of the side."""

    flip: bool
    down: int
    right: int

    def apply(self, images: Tensor) -> Tensor:
        return _shifted(images.flip(-1) if self.flip else images, *self._pixels(images))

    def undo(self, maps: Tensor, images: Tensor) -> Tensor:
        """`maps` may be smaller than the images."""
        sides = zip(self._pixels(images), maps.shape[-2:], images.shape[-2:], strict=True)
        maps = _shifted(
            maps.flatten(0, -3)[None], *(-round(shift * new / old) for shift, new, old in sides)
        ).view(maps.shape)
        return maps.flip(-1) if self.flip else maps

    def _pixels(self, images: Tensor) -> tuple[int, int]:
        height, width = (max(side // _SHIFTS_PER_SIDE, 1) for side in images.shape[-2:])
        return self.down * height, self.right * width


_SHIFTS = ((0, 0), (0, 0), (1, 1), (-1, -1), (-1, 2), (1, -2), (-2, -1), (2, 1), (2, -2), (-2, 2))
VIEWS = tuple(View(index % 2 == 1, *shift) for index, shift in enumerate(_SHIFTS))


def _shifted(images: Tensor, down: int, right: int) -> Tensor:
    height, width = images.shape[-2:]
    padded = F.pad(images, (max(right, 0), max(-right, 0), max(down, 0), max(-down, 0)), mode="replicate")
    return padded[..., max(-down, 0) :, max(-right, 0) :][..., :height, :width].contiguous()


def has_views(inputs: Inputs) -> bool:
    return [(tensor.ndim, tensor.is_floating_point()) for tensor in inputs.tensors()] == [(4, True)]


def check_views(inputs: Inputs) -> None:
    if not has_views(inputs):
        raise UQError("views needs a network whose one input is a batch of images.", "Leave it out.")


def _are_maps(outputs: Tensor, images: Tensor) -> bool:
    """`outputs` is [draws, batch, ...]. A map may lack a channel axis."""
    if outputs.ndim < 4:
        return False
    height, width = (new / old for new, old in zip(outputs.shape[-2:], images.shape[-2:], strict=True))
    if outputs.ndim == 4 and not 2 / 3 < height / width < 3 / 2:
        raise UQError(
            "views cannot be undone on this output, which is neither a vector nor a map of the image.",
            "Leave it out.",
        )
    return True


@dataclass(frozen=True)
class Views:
    """Stands before a sampler, and gives every member of it the same number of views."""

    sampler: Sampler

    def count(self, samples: int | None) -> int:
        few = self.sampler.count(None) if self.sampler.count(None) < _FEWEST_VIEWS else 1
        members = self.sampler.members if self.sampler.members > 1 else few
        return samples or members * math.ceil(_FEWEST_VIEWS / members)

    def draws(self, inputs: Inputs, request: Request) -> Iterator[Draws]:
        check_views(inputs)
        images = inputs.tensors()[0]
        for index in range(self.count(request.samples)):
            view = VIEWS[index % len(VIEWS)]
            # Only the first view is the image as it is.
            own = replace(request, only=index, features=None if index else request.features)
            for chunk in self.sampler.draws(inputs.map(view.apply), own):
                is_map = _are_maps(chunk.outputs, images)
                yield chunk.replaced_by(view.undo(chunk.sampled(), images)) if is_map else chunk

    def sample(self, inputs: Inputs, request: Request) -> Tensor:
        return torch.cat([chunk.sampled() for chunk in self.draws(inputs, request)])
