"""Give each draw its own mild view of an image. It costs no extra pass, but flips do not suit every domain."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from uqconvert.engine.draws import Draws
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.sampler import Request, Sampler
from uqconvert.engine.trunk_cache import MEMORY_BYTES, TrunkCache, active_cache, using
from uqconvert.engine.view import VIEWS, View
from uqconvert.errors import UQError

_FEWEST_VIEWS = 8
# Enough for the logits of every view. A larger trunk's outputs would soon fill any room.
_BYTES_FOR_VIEWS = 2**27
_cache: ContextVar[TrunkCache | None] = ContextVar("cache_of_views", default=None)


def cache_of_views() -> TrunkCache | None:
    return active_cache() and _cache.get()


@contextmanager
def keeping_views() -> Iterator[None]:
    """Keep the trunk's outputs for changed images too, which come back only where several models share a source."""
    token = _cache.set(TrunkCache(used_bytes=MEMORY_BYTES - _BYTES_FOR_VIEWS))
    try:
        yield
    finally:
        _cache.reset(token)


def has_views(inputs: Inputs) -> bool:
    return [(tensor.ndim, tensor.is_floating_point()) for tensor in inputs.tensors()] == [(4, True)]


def check_views(inputs: Inputs) -> None:
    if not has_views(inputs):
        raise UQError("views needs a network whose one input is a batch of images.", "Leave it out.")


def undone(chunk: Draws, view: View, images: Tensor) -> Draws:
    return chunk.replaced_by(view.undo(chunk.sampled(), images)) if are_maps(chunk.outputs, images) else chunk


def are_maps(outputs: Tensor, images: Tensor) -> bool:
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
        return view_by_view(self.sampler.draws, self.count(request.samples), inputs, request)

    def sample(self, inputs: Inputs, request: Request) -> Tensor:
        return torch.cat([chunk.sampled() for chunk in self.draws(inputs, request)])


def view_by_view(
    draw: Callable[[Inputs, Request], Iterator[Draws]], count: int, inputs: Inputs, request: Request
) -> Iterator[Draws]:
    """What `draw` gives for each of `count` views, or for `request.only` those."""
    check_views(inputs)
    images, views = inputs.tensors()[0], request.views or VIEWS
    for index in request.only if isinstance(request.only, range) else range(count):
        view = views[index % len(views)]
        # Only the first view is the image as it is.
        own = replace(request, only=index, features=None if index else request.features)
        with using(cache_of_views() if index else active_cache()):
            chunks = list(draw(inputs.map(view.apply), own))
        yield from (undone(chunk, view, images) for chunk in chunks)
