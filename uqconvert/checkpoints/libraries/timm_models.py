"""timm: building by name, and reading options and preprocessing off a network.

Its import takes seconds, so each function makes it, and only for a name or a network that may be timm's.
"""

import re
from typing import Any

from torch import nn

from uqconvert.checkpoints.libraries import options as valid
from uqconvert.checkpoints.libraries.skeleton import Shapes, Watcher, on_meta, resized_input, shapes_of

OPTIONS: dict[str, valid.Check] = {
    "num_classes": valid.whole(0, valid.MAX_CLASSES),
    "in_chans": valid.whole(1, valid.MAX_CHANNELS),
    "img_size": valid.is_image_size,
    "global_pool": lambda value: isinstance(value, str) and bool(re.fullmatch(r"[a-z_]{0,24}", value)),
    "dynamic_img_size": valid.is_flag,
    "output_stride": valid.whole(1, 64),
    "drop_rate": valid.is_rate,
    "drop_path_rate": valid.is_rate,
}
DATA_KEYS = ("input_size", "mean", "std", "crop_pct", "interpolation", "crop_mode")


def is_name(name: str) -> bool:
    """Whether timm registers `name`, with or without a weights tag. A hub or folder name is not one."""
    if not re.fullmatch(r"\w+(\.[\w-]+)?", name):
        return False
    import timm

    return timm.is_model(name) and (
        "." not in name or name in timm.list_pretrained(f"{name.partition('.')[0]}.*")
    )


def check(name: str, options: dict[str, Any]) -> None:
    import timm

    if not is_name(name):
        raise valid.refusal(f"timm {timm.__version__} has no architecture named {name!r:.80}.")
    valid.check_options("timm", options, OPTIONS)


def create(name: str, options: dict[str, Any]) -> nn.Module:
    import timm

    arguments = {key: tuple(value) if isinstance(value, list) else value for key, value in options.items()}
    return timm.create_model(name, pretrained=False, **arguments)


def skeleton(name: str, options: dict[str, Any], watcher: Watcher | None = None) -> nn.Module:
    import timm  # noqa: F401  # Modules must not be imported on the meta device.

    with on_meta(watcher):
        return create(name, options)


def names_with_stem_among(keys: set[str]) -> list[str]:
    """The architectures whose first layer is one of `keys`, found without building any."""
    import timm

    configs = ((name, timm.get_pretrained_cfg(name)) for name in timm.list_models())
    return [name for name, cfg in configs if not cfg or all(k in keys for k in _weights(cfg.first_conv))]


def published_as(file_name: str) -> str | None:
    """The tagged name of the weights that timm publishes under this file name."""
    import timm

    urls = ((name, timm.get_pretrained_cfg(name).url) for name in timm.list_pretrained())
    return next((name for name, url in urls if isinstance(url, str) and url.endswith(f"/{file_name}")), None)


def options_for(default: Any, shapes: Shapes) -> dict[str, Any]:
    """The options under which the network `default` would have these shapes."""
    cfg, own = default.pretrained_cfg, shapes_of(default)
    options: dict[str, Any] = {}
    for key in _weights(cfg.get("classifier"))[:1]:
        if shapes.get(key) and shapes[key][:1] != own.get(key, ())[:1]:
            options["num_classes"] = shapes[key][0]
    for key in _weights(cfg.get("first_conv"))[:1]:
        if len(shapes.get(key, ())) > 1 and key in own and shapes[key][1] != own[key][1]:
            # A ratio, because some stems fold pixels into channels first.
            options["in_chans"] = shapes[key][1] * cfg["input_size"][0] // own[key][1]
    if cfg.get("fixed_input_size") and (size := resized_input(cfg["input_size"][-1], own, shapes)):
        options["img_size"] = size
    return options


def describe(net: Any) -> tuple[str, dict[str, Any]] | None:
    name = _config(net).get("architecture")
    if not isinstance(name, str) or not is_name(name):
        return None
    default: Any = skeleton(name, {})
    if type(default) is not type(net):
        return None
    given = getattr(net, "_model_args", {})
    options = {key: given[key] for key in OPTIONS if key in given and OPTIONS[key](given[key])}
    options |= {"num_classes": _class_count(net, default)} | _changed_pooling(net, default)
    options |= options_for(default, shapes_of(net))
    size = _image_size(net)
    if "img_size" in options or (_config(net).get("fixed_input_size") and size != _image_size(default)):
        options["img_size"] = size[0] if size[0] == size[1] else list(size)
    return name, options


def data_config(net: nn.Module) -> dict[str, Any] | None:
    cfg = _config(net)
    if "input_size" not in cfg:
        return None
    described = describe(net)
    channels = getattr(net, "in_chans", cfg["input_size"][0])
    channels = described[1].get("in_chans", channels) if described else channels
    return {key: cfg[key] for key in DATA_KEYS if key in cfg} | {"input_size": (channels, *_image_size(net))}


def class_names(net: nn.Module) -> tuple[str, ...] | None:
    names = _config(net).get("label_names")
    if isinstance(names, dict):
        names = [names.get(str(index), names.get(index)) for index in range(len(names))]
    if not names or None in names or len(names) != getattr(net, "num_classes", None):
        return None
    return tuple(map(str, names))


def _config(net: nn.Module) -> dict[str, Any]:
    cfg = getattr(net, "pretrained_cfg", None)
    return cfg if isinstance(cfg, dict) else {}


def _weights(layers: str | tuple[str, ...] | None) -> list[str]:
    return [f"{layer}.weight" for layer in ([layers] if isinstance(layers, str) else layers or ())]


def _class_count(net: nn.Module, default: Any) -> int:
    """Read from the head itself: assigning a new head leaves `num_classes` stale."""
    heads = _weights(default.pretrained_cfg.get("classifier"))
    if not heads:
        return getattr(net, "num_classes", 0)
    return shapes_of(net).get(heads[0], (0,))[0]


def _image_size(net: nn.Module) -> tuple[int, int]:
    size = (
        getattr(net, "_traits", {}).get("img_size")
        or getattr(net, "_model_args", {}).get("img_size")
        or _config(net).get("input_size", (3, 224, 224))[-2:]
    )
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _changed_pooling(net: nn.Module, default: nn.Module) -> dict[str, str]:
    pooling = _pooling(net)
    return {} if pooling is None or pooling == _pooling(default) else {"global_pool": pooling}


def _pooling(net: nn.Module) -> str | None:
    from timm.layers import SelectAdaptivePool2d

    if isinstance(pooling := getattr(net, "global_pool", None), str):
        return pooling
    pools = [module for module in net.modules() if isinstance(module, SelectAdaptivePool2d)]
    return pools[-1].pool_type if pools else None
