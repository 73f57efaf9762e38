"""`BoxAdapter`: what stands between a detector's own outputs and the task."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uqconvert.errors import UQError

# Suppression compares each pair, so it looks only at this many of the highest scores.
_MOST_COMPARED = 3000


class Candidates(NamedTuple):
    """All that a detector proposes, before any threshold.

    `scores` is [batch, candidates, classes], from 0 to 1, with no column for the background.
    `boxes` is [batch, candidates, 4]: x0, y0, x1 and y1 in the input's pixels.
    """

    scores: Tensor
    boxes: Tensor


class Detections(NamedTuple):
    """[batch, places], and `boxes` [batch, places, 4] in the input's pixels. An empty place has a `score` of 0.

    `rival` is the score of the likeliest other class, or 0 where the library does not give it.
    """

    boxes: Tensor
    score: Tensor
    label: Tensor
    rival: Tensor

    @classmethod
    def padded(cls, images: Sequence["Detections"], places: int) -> "Detections":
        """From those of single images, which have no batch axis."""

        def column(parts: Sequence[Tensor]) -> Tensor:
            return torch.cat([_filled(part[None], places) for part in parts])

        return cls(*map(column, zip(*images, strict=True)))


class BoxAdapter(nn.Module):
    """Wraps a detector, which is `self.net`. A subclass owes `fits` and `candidates`, and `loss` if it is to be fine-tuned."""

    # Of two boxes of one class that overlap by more than this, the weaker is dropped. None keeps all.
    nms_iou: ClassVar[float | None] = 0.6
    # Whether class 0 stands for the background, and so is never given.
    background_first: ClassVar[bool] = False
    # The most boxes that one image can have.
    places: int = 100
    # The path in `net` of the first module to convert. The layers before it run once for all draws.
    start: str | None = None

    def __init__(self, net: Any) -> None:
        super().__init__()
        self.net: Any = net

    @classmethod
    def fits(cls, net: nn.Module) -> bool:
        """Whether it is the adapter for this network."""
        raise NotImplementedError

    def candidates(self, pixels: Tensor) -> Candidates:
        """Run `self.net` on [batch, channels, height, width]."""
        raise NotImplementedError

    def loss(self, images: Sequence[Tensor], targets: Sequence[dict[str, Tensor]]) -> Tensor:
        """The training loss of each image, or of all. A target has `boxes` in its image's pixels, and `labels`."""
        raise UQError(
            f"{type(self).__name__} has no loss, so this detector cannot be fine-tuned, nor its noise tuned.",
            "Give the adapter a `loss` method, or use source.",
        )

    def forward(self, pixels: Tensor, frames: Tensor | None = None) -> Tensor:
        """What a conversion and a saved file are checked on. Nothing is selected, so rounding cannot reorder it."""
        scores, boxes = self.candidates(pixels)
        return torch.cat([scores, boxes / pixels.shape[-1]], -1)

    def class_count(self, pixels: Tensor) -> int:
        """The number of classes that `candidates` scores. It also checks the shapes."""
        scores, boxes = self.candidates(pixels)
        if scores.ndim != 3 or boxes.shape != (len(pixels), scores.shape[1], 4):
            raise UQError(
                f"{type(self).__name__} gives scores of shape {list(scores.shape)} and boxes of {list(boxes.shape)}.",
                "They must be [batch, candidates, classes] and [batch, candidates, 4].",
            )
        if scores.min() < 0 or scores.max() > 1:
            raise UQError(
                f"{type(self).__name__} gives scores outside the range from 0 to 1.",
                "Apply the detector's sigmoid or softmax in `candidates`.",
            )
        if (boxes[..., 2:] < boxes[..., :2]).any(-1).float().mean() > 0.5:
            raise UQError(
                f"Most boxes of {type(self).__name__} end before they start.",
                "Give x0, y0, x1 and y1. torchvision.ops.box_convert makes them from centres and sizes.",
            )
        return scores.shape[2]

    def detect(self, pixels: Tensor) -> Detections:
        """The highest scores among all pairs of a candidate and a class, after non-maximum suppression."""
        candidates = self.candidates(pixels)
        if self.nms_iou is None:
            # A small image may have fewer candidates than places.
            return Detections(*(_filled(each, self.places) for each in highest(candidates, self.places)))
        from torchvision.ops import batched_nms

        images = []
        for found in map(Detections._make, zip(*highest(candidates, _MOST_COMPARED), strict=True)):
            kept = batched_nms(found.boxes, found.score, found.label, self.nms_iou)[: self.places]
            images.append(Detections(*(each[kept] for each in found)))
        return Detections.padded(images, self.places)


def _filled(values: Tensor, places: int) -> Tensor:
    return F.pad(values, (0, 0) * (values.ndim - 2) + (0, places - values.shape[1]))


def highest(candidates: Candidates, count: int) -> Detections:
    scores, boxes = (each.float() for each in candidates)
    classes = scores.shape[2]
    score, index = scores.flatten(1).topk(min(count, scores.shape[1] * classes))
    row = index // classes
    best, second = (each.gather(1, row) for each in F.pad(scores, (0, 1)).topk(2).values.unbind(2))
    starts, ends = boxes.gather(1, row[..., None].expand(-1, -1, 4)).chunk(2, 2)
    own_boxes = torch.cat([starts, ends.maximum(starts)], 2)
    return Detections(own_boxes, score, index % classes, second.where(score >= best, best))


_REGISTERED: list[type[BoxAdapter]] = []
A = TypeVar("A", bound=type[BoxAdapter])


def register_box_adapter(cls: A) -> A:
    """Let `convert` and `load` use an adapter for the networks that it fits. It serves as a decorator, and the latest wins."""
    _REGISTERED.insert(0, cls)
    return cls


def adapter_for(net: nn.Module, built_in: Sequence[type[BoxAdapter]]) -> type[BoxAdapter]:
    for adapter in (*_REGISTERED, *built_in):
        if adapter.fits(net):
            return adapter
    raise UQError(
        f"It is unknown how to read boxes from the outputs of {type(net).__name__}.",
        "Write a uqconvert.extend.BoxAdapter for it, and register it with register_box_adapter. docs/detection.md has one.",
    )
