"""torchvision's models: building by name, and recognising them. Its detectors have a file of their own.

Its import takes seconds, so each function makes it, and only for a name or a network that may be torchvision's.
"""

import inspect
import warnings
from contextlib import suppress
from functools import cache
from typing import Any

from torch import nn

from uqconvert.checkpoints.libraries import options as valid
from uqconvert.checkpoints.libraries import torchvision_detectors as detectors
from uqconvert.checkpoints.libraries.skeleton import (
    AbandonedError,
    Shapes,
    Watcher,
    on_meta,
    resized_input,
    shapes_of,
    stop_unless_like,
)

OPTIONS: dict[str, valid.Check] = {
    "num_classes": valid.whole(1, valid.MAX_CLASSES),
    "in_chans": valid.whole(1, valid.MAX_CHANNELS),
    "image_size": valid.whole(1, valid.MAX_SIDE),
    "aux_logits": valid.is_flag,
    "aux_loss": valid.is_flag,
    "transform_input": valid.is_flag,
}


@cache
def names() -> list[str]:
    from torchvision import models

    return models.list_models(models) + models.list_models(models.segmentation) + detectors.names()


def check(name: str, options: dict[str, Any]) -> None:
    if name not in names():
        raise valid.refusal(f"torchvision has no classifier, segmenter or box detector named {name!r:.80}.")
    valid.check_options("torchvision", options, detectors.OPTIONS if name in detectors.names() else OPTIONS)


def create(name: str, options: dict[str, Any]) -> nn.Module:
    from torchvision import models

    if name in detectors.names():
        return detectors.create(name, options)
    builder = models.get_model_builder(name)
    arguments = {key: value for key, value in options.items() if key != "in_chans"}
    if "weights_backbone" in inspect.signature(builder).parameters:
        arguments["weights_backbone"] = None  # The default downloads one.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        net = builder(weights=None, **arguments)
    if "in_chans" in options:
        path, old = _stem(net)
        layout = {key: getattr(old, key) for key in ("kernel_size", "stride", "padding", "dilation")}
        stem = nn.Conv2d(options["in_chans"], old.out_channels, bias=old.bias is not None, **layout)
        net.set_submodule(path, stem)
    return net


def skeleton(name: str, options: dict[str, Any], watcher: Watcher | None = None) -> nn.Module:
    import torchvision  # noqa: F401  # Modules must not be imported on the meta device.

    # RegNet works its widths out with tensors, and needs their values.
    with on_meta(watcher, real_ranges=True):
        return create(name, options)


def published_as(file_name: str) -> tuple[str, Any] | None:
    """The architecture and the weights that torchvision publishes under this file name."""
    from torchvision import models

    published = ((name, weights) for name in names() for weights in models.get_model_weights(name))
    return next((pair for pair in published if pair[1].url.endswith(f"/{file_name}")), None)


def options_for(name: str, default: Any, shapes: Shapes) -> dict[str, Any]:
    """The options under which the network `default` would have these shapes."""
    if name in detectors.names():
        return detectors.options_for(name, default, shapes)
    own = shapes_of(default)
    head, stem = [key for key in own if len(own[key]) > 1][-1], f"{_stem(default)[0]}.weight"
    has_auxiliary_head = any(key.lower().startswith("aux") for key in shapes)
    options: dict[str, Any] = {}
    if shapes.get(head) and shapes[head][0] != own[head][0]:
        options["num_classes"] = shapes[head][0]
    if len(shapes.get(stem, ())) > 1 and shapes[stem][1] != own[stem][1]:
        options["in_chans"] = shapes[stem][1]
    if hasattr(default, "image_size") and (size := resized_input(default.image_size, own, shapes)):
        options["image_size"] = size
    if hasattr(default, "aux_logits"):
        # The published weights of these networks, and so their fine-tunes, rescale the input.
        options |= {"aux_logits": has_auxiliary_head, "transform_input": "in_chans" not in options}
    elif hasattr(default, "aux_classifier"):
        options["aux_loss"] = has_auxiliary_head
    return options


def describe(net: nn.Module) -> tuple[str, dict[str, Any]] | None:
    if not type(net).__module__.startswith("torchvision."):
        return None
    from torchvision import models

    if type(net).__module__.startswith(models.detection.__name__):
        return detectors.describe(net)
    shapes = shapes_of(net)
    for name in names():
        if inspect.signature(models.get_model_builder(name)).return_annotation is not type(net):
            continue
        with suppress(AbandonedError):
            default = skeleton(name, {}, stop_unless_like(shapes))
            options = options_for(name, default, shapes)
            if "transform_input" in options:
                options["transform_input"] = bool(net.transform_input)
            if shapes_of(skeleton(name, options) if options else default) == shapes:
                return name, options
    return None


def data_config(name: str, options: dict[str, Any], weights: Any = None) -> dict[str, Any]:
    """The preprocessing of these published weights, or of the architecture's default ones. A detector does its own."""
    from torchvision import models

    if name in detectors.names():
        return {}
    steps = (weights or models.get_model_weights(name)["DEFAULT"]).transforms()
    resize, crop = steps.resize_size[0], getattr(steps, "crop_size", [None])[0]
    side = options.get("image_size", crop or resize)
    return {
        "input_size": (options.get("in_chans", 3), side, side),
        "mean": tuple(steps.mean),
        "std": tuple(steps.std),
        "crop_pct": (crop or resize) / resize,
        "interpolation": steps.interpolation.value,
        "crop_mode": "center" if crop else "squash",
    }


def assumption(name: str) -> str | None:
    """Which weights' preprocessing is the default, where the architecture has others that differ."""
    from torchvision import models

    sets = {weights.name: data_config(name, {}, weights) for weights in models.get_model_weights(name)}
    default = sets[chosen := default_weights(name)]
    others = [
        f"{other} has {', '.join(f'{key}={value}' for key, value in own.items() if value != default[key])}"
        for other, own in sets.items()
        if own != default
    ]
    return (
        f"The preprocessing of torchvision's {chosen} weights was assumed, but {'; '.join(others)}."
        if others
        else None
    )


def default_weights(name: str) -> str:
    from torchvision import models

    return models.get_model_weights(name)["DEFAULT"].name


def _stem(net: nn.Module) -> tuple[str, nn.Conv2d]:
    return next((path, module) for path, module in net.named_modules() if isinstance(module, nn.Conv2d))
