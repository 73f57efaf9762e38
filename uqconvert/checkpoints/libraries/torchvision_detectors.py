"""torchvision's object detectors: building by name, and recognising them."""

import inspect
from functools import cache
from typing import Any

from torch import nn

from uqconvert.checkpoints.libraries import options as valid
from uqconvert.checkpoints.libraries.skeleton import (
    Shapes,
    on_meta,
    shapes_of,
)

_MOST_BOXES = 10_000
_CLASS_LAYERS = (
    "roi_heads.box_predictor.cls_score.weight",
    "head.classification_head.cls_logits.weight",
    "head.classification_head.module_list.0.weight",
    "head.classification_head.module_list.0.1.weight",
)
_COCO_CLASSES = 91
# The published weights of these two, and so their fine-tunes, divide by the bare deviation.
_WITHOUT_EPS = ("fasterrcnn_resnet50_fpn", "retinanet_resnet50_fpn")
# They change no box that we give.
_UNIMPORTANT = ("training", "score_thresh", "momentum", "inplace")
# The first has its settings among the options, and the second works its own out on first use.
_NOT_COMPARED = ("transform", "box_roi_pool")


def _is_share(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= 1


def _is_colour(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 3 and all(map(_is_share, value))


OPTIONS: dict[str, valid.Check] = {
    "num_classes": valid.whole(1, valid.MAX_CLASSES),
    "frozen_norm_eps": _is_share,
    "min_size": valid.whole(1, valid.MAX_SIDE),
    "max_size": valid.whole(1, valid.MAX_SIDE),
    "image_mean": _is_colour,
    "image_std": _is_colour,
    "nms_thresh": _is_share,
    "detections_per_img": valid.whole(1, _MOST_BOXES),
}


@cache
def names() -> list[str]:
    from torchvision import models

    return models.list_models(models.detection, exclude=["maskrcnn*", "keypointrcnn*"])


def selector_of(net: Any) -> Any:
    """The module that holds the cut-off and the settings of the suppression."""
    return getattr(net, "roi_heads", net)


def create(name: str, options: dict[str, Any]) -> nn.Module:
    from torchvision import models
    from torchvision.ops import FrozenBatchNorm2d

    net = models.get_model(name, weights=None, weights_backbone=None, num_classes=options.get("num_classes"))
    if "frozen_norm_eps" in options:
        # The builders freeze the norms only when they download weights.
        for path, norm in list(net.backbone.named_modules()):
            if isinstance(norm, nn.BatchNorm2d):
                net.backbone.set_submodule(
                    path, FrozenBatchNorm2d(norm.num_features, options["frozen_norm_eps"])
                )
    for key in options.keys() - {"num_classes", "frozen_norm_eps"}:
        owner = selector_of(net) if key in ("nms_thresh", "detections_per_img") else net.transform
        setattr(owner, key, (options[key],) if key == "min_size" else options[key])
    return net


def options_for(name: str, default: nn.Module, shapes: Shapes) -> dict[str, Any]:
    """The options under which the network `default` would have these shapes."""
    own, options = shapes_of(default), dict[str, Any]()
    head = next(key for key in _CLASS_LAYERS if key in own)
    if shapes.get(head) and shapes[head][0] != own[head][0]:
        options["num_classes"] = max(shapes[head][0] * _COCO_CLASSES // own[head][0], 1)
    tracked = [any(key.endswith("num_batches_tracked") for key in each) for each in (own, shapes)]
    if tracked == [True, False] and not name.endswith("_v2") and not name.startswith("ssd"):
        options["frozen_norm_eps"] = 0.0 if name in _WITHOUT_EPS else 1e-5
    return options


def describe(net: Any) -> tuple[str, dict[str, Any]] | None:
    """None unless a network that is built by name has all its settings too, such as its anchors."""
    from torchvision import models

    shapes = shapes_of(net)
    for name in names():
        if inspect.signature(models.get_model_builder(name)).return_annotation is not type(net):
            continue
        default = _skeleton(name, {})
        options, usual = options_for(name, default, shapes), _chosen(default)
        options |= {key: value for key, value in _chosen(net).items() if value != usual.get(key)}
        built = _skeleton(name, options) if options else default
        if shapes_of(built) == shapes and _settings(built) == _settings(net):
            return name, options
    return None


def class_names(net: Any) -> tuple[str, ...] | None:
    """COCO's, for a detector with as many classes as the published ones have."""
    if not type(net).__module__.startswith("torchvision.models.detection"):
        return None
    from torchvision import models

    described = describe(net)
    if described is None or "num_classes" in described[1]:
        return None
    return tuple(models.get_model_weights(described[0])["DEFAULT"].meta["categories"])


def _skeleton(name: str, options: dict[str, Any]) -> nn.Module:
    with on_meta(real_ranges=True):
        return create(name, options)


def _chosen(net: Any) -> dict[str, Any]:
    from torchvision.ops import FrozenBatchNorm2d

    transform, selector = net.transform, selector_of(net)
    frozen = next((each for each in net.modules() if isinstance(each, FrozenBatchNorm2d)), None)
    return {
        "min_size": transform.min_size[-1],
        "max_size": transform.max_size,
        "image_mean": list(transform.image_mean),
        "image_std": list(transform.image_std),
        "nms_thresh": selector.nms_thresh,
        "detections_per_img": selector.detections_per_img,
        **({} if frozen is None else {"frozen_norm_eps": frozen.eps}),
    }


def _settings(net: Any) -> dict[str, Any]:
    """The plain values that its modules hold, which no weight shows."""
    found = {
        f"{path}.{key}": getattr(value, "weights", value)  # A box coder's.
        for path, module in net.named_modules()
        for key, value in vars(module).items()
        if key not in _UNIMPORTANT and not path.endswith(_NOT_COMPARED)
        if not key.startswith("_") or key.endswith("_nms_top_n")
    }
    sizes = {key: getattr(net.transform, key) for key in ("fixed_size", "size_divisible")}
    return {key: value for key, value in found.items() if _is_plain(value)} | _chosen(net) | sizes


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float | str | None)
