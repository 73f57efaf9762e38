"""The adapters for the detectors of transformers and of torchvision."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uqconvert.checkpoints.libraries import torchvision_detectors
from uqconvert.checkpoints.libraries.purposes import is_library_detector
from uqconvert.tasks.detection.adapters import (
    BoxAdapter,
    Candidates,
    Detections,
    highest,
)

# Under this, torchvision's suppression would compare tens of thousands of boxes that cannot be right.
_LOWEST_SCORE = 0.001


class TransformersAdapter(BoxAdapter):
    """DETR and its kin, which have one box for each query and need no suppression."""

    nms_iou = None

    def __init__(self, net: Any) -> None:
        super().__init__(net)
        # Four draws through all of DETR's decoder would cost half a pass more. YOLOS has no decoder.
        decoders = (
            (path, layers) for path, layers in net.named_modules() if path.endswith(".decoder.layers")
        )
        self.start = next((f"{path}.{2 * len(layers) // 3}" for path, layers in decoders), None)

    @classmethod
    def fits(cls, net: nn.Module) -> bool:
        return is_library_detector(net, "transformers")

    def candidates(self, pixels: Tensor) -> Candidates:
        output = self.net(pixel_values=pixels, return_dict=True)
        logits, (x, y, width, height) = output.logits.float(), output.pred_boxes.float().unbind(-1)
        across, down = pixels.shape[3], pixels.shape[2]
        corners = [(x - width / 2) * across, (y - height / 2) * down]
        corners += [(x + width / 2) * across, (y + height / 2) * down]
        return Candidates(
            logits.softmax(-1)[..., :-1] if self._has_background else logits.sigmoid(),
            torch.stack(corners, -1),
        )

    @property
    def _has_background(self) -> bool:
        """These give a softmax whose last class is "no object". The others give a sigmoid for each class."""
        return self.net.config.model_type in ("detr", "table-transformer", "yolos")

    def detect(self, pixels: Tensor) -> Detections:
        scores, boxes = found = self.candidates(pixels)
        if not self._has_background:
            return highest(found, max(scores.shape[1], self.places))
        score, label = scores.max(-1)
        return Detections(boxes, score, label, F.pad(scores, (0, 1)).topk(2).values[..., 1])

    def loss(self, images: Sequence[Tensor], targets: Sequence[dict[str, Tensor]]) -> Tensor:
        from torchvision.ops import box_convert

        losses = []
        for image, target in zip(images, targets, strict=True):
            size = target["boxes"].new_tensor([image.shape[2], image.shape[1]] * 2)
            boxes = box_convert(target["boxes"] / size, "xyxy", "cxcywh")
            labels = [{"class_labels": target["labels"], "boxes": boxes}]
            losses.append(self.net(pixel_values=image[None], labels=labels, return_dict=True).loss)
        return torch.stack(losses)


class TorchvisionAdapter(BoxAdapter):
    """RetinaNet, FCOS, SSD and Faster R-CNN. Their own code resizes, decodes and suppresses, with its cut-off lowered."""

    background_first = True

    def __init__(self, net: Any) -> None:
        super().__init__(net)
        selector = torchvision_detectors.selector_of(net)
        selector.score_thresh = min(selector.score_thresh, _LOWEST_SCORE)
        self.places = selector.detections_per_img
        self.start = "head" if selector is net else "roi_heads"

    @classmethod
    def fits(cls, net: nn.Module) -> bool:
        return is_library_detector(net, "torchvision")

    def class_count(self, pixels: Tensor) -> int:
        return self._raw(pixels)[0].shape[-1]

    def forward(self, pixels: Tensor, frames: Tensor | None = None) -> Tensor:
        return torch.cat([each.flatten(1) for each in self._raw(pixels)], 1)

    def _raw(self, pixels: Tensor) -> list[Tensor]:
        """The class logits, and then the other outputs of every head. A second stage looks at two fixed regions."""
        net, size = self.net, self.net.transform.fixed_size
        features = net.backbone(pixels if size is None else F.interpolate(pixels, size[::-1]))
        features = features if isinstance(features, dict) else {"0": features}
        if self.start == "head":
            outputs = net.head(list(features.values()))
            return [outputs["cls_logits"], *(each for key, each in outputs.items() if key != "cls_logits")]
        objectness, offsets = net.rpn.head(list(features.values()))
        count, (height, width) = pixels.shape[0], pixels.shape[2:]
        regions = pixels.new_tensor([[0, 0, width, height], [0, 0, width / 2, height / 2]])
        pooled = net.roi_heads.box_roi_pool(features, [regions] * count, [(height, width)] * count)
        outputs = net.roi_heads.box_predictor(net.roi_heads.box_head(pooled))
        return [*(each.unflatten(0, (count, 2)) for each in outputs), *objectness, *offsets]

    def detect(self, pixels: Tensor) -> Detections:
        images = [
            Detections(each["boxes"].float(), score, each["labels"], torch.zeros_like(score))
            for each in self.net(list(pixels))
            for score in [each["scores"].float()]
        ]
        return Detections.padded(images, self.places)

    def loss(self, images: Sequence[Tensor], targets: Sequence[dict[str, Tensor]]) -> Tensor:
        # These give their losses only in train mode. The layers inside them keep their own modes.
        parts = [self.net] if self.start == "head" else [self.net, self.net.rpn, self.net.roi_heads]
        modes = [part.training for part in parts]
        for part in parts:
            part.training = True
        try:
            return torch.stack(list(self.net(list(images), list(targets)).values())).sum()
        finally:
            for part, mode in zip(parts, modes, strict=True):
                part.training = mode


ADAPTERS = (TransformersAdapter, TorchvisionAdapter)
