"""Give each draw its own mild view of an image. It costs no extra pass, but flips do not suit every domain."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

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


def draws_on_views(sampler: Sampler, inputs: Inputs, request: Request) -> Iterator[Draws]:
    """Every member gets the same number of views."""
    check_views(inputs)
    few = sampler.count(None) if sampler.count(None) < _FEWEST_VIEWS else 1
    members = sampler.members if sampler.members > 1 else few
    count = request.samples or members * math.ceil(_FEWEST_VIEWS / members)
    for index in range(count):
        view = VIEWS[index % len(VIEWS)]
        for chunk in sampler.draws(inputs.map(view.apply), replace(request, only=index)):
            if not _are_maps(chunk.outputs, inputs.tensors()[0]):
                yield chunk
            else:
                maps = view.undo(chunk.sampled(), inputs.tensors()[0])
                yield Draws(maps, chunk.weight * len(chunk.outputs) / len(maps))
