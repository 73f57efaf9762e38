"""How a MODEL argument becomes a loaded network."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from uqconvert.checkpoints import keys, pretrained
from uqconvert.checkpoints.architectures import (
    Architecture,
    data_config,
    describe_network,
    mark_published,
    remember,
)
from uqconvert.checkpoints.factories import (
    build_named,
    classes_in_main,
    did_you_mean,
    is_factory,
    named_architecture,
)
from uqconvert.checkpoints.formats import is_converted
from uqconvert.checkpoints.hub import HubName
from uqconvert.checkpoints.identify import fit, identify, mismatch
from uqconvert.checkpoints.libraries import outputs, timm_models, torchvision_models
from uqconvert.checkpoints.reading import Checkpoint, read_checkpoint
from uqconvert.engine.graph.copying import unwrapped
from uqconvert.errors import UQError
from uqconvert.messages import listing

__all__ = ["LoadedModel", "build_named", "is_converted", "load_source"]

_ENDINGS = re.compile(r"(\.(pt|pth|th|bin|ckpt|tar|safetensors|pkl))+$", re.IGNORECASE)


@dataclass(frozen=True)
class LoadedModel:
    net: nn.Module  # In eval mode, on the CPU, in float32.
    how: str  # One line on what was assumed, and from what.
    stem: str  # Names the default output.
    path: Path | None


def load_source(
    model: str, *, arch: str | None = None, weights: str = "auto", trust_pickle: bool = False
) -> LoadedModel:
    """Load a checkpoint file, a model folder, an `hf-hub:` name, a timm name or `torchvision:NAME`."""
    if weights not in ("auto", "ema", "raw"):
        raise UQError(f"--weights cannot be {weights!r}.", "Choose auto, ema or raw.")
    if model.startswith(outputs.PREFIX):
        raise UQError(
            f"{model} has no network, and this needs one.",
            f"Run `uqconvert calibrate {model} --val TABLE`, or pass the network's checkpoint.",
        )
    path = _existing_path(model)
    if path and is_converted(path):
        raise UQError(
            f"{path} is already a converted model.",
            "Use it with predict, evaluate or calibrate; to convert again, pass the original checkpoint.",
        )
    if path and path.is_file() and (arch or not pretrained.is_weights_of_folder(path)):
        net, how = _from_file(path, arch, weights, trust_pickle)
    else:
        net, how = _from_publisher(model, path, arch, weights)
    net.cpu().float().eval()
    _check_finite(model, net)
    return LoadedModel(net, how, _stem(model, path), path)


def _existing_path(model: str) -> Path | None:
    try:
        path = Path(model).expanduser()
        # A folder of results that is named after a model must not hide that model.
        hides_name = timm_models.is_name(model) and path.is_dir() and not pretrained.config_of(path).exists()
        return path if model and path.exists() and not hides_name else None
    except (OSError, RuntimeError) as error:
        raise UQError(f"{model} cannot be read: {error}.", "Check the path and its permissions.") from error


def _stem(model: str, path: Path | None) -> str:
    if path and not path.is_file():
        return path.resolve().name
    name = (_ENDINGS.sub("", path.name) or "model") if path else re.split("[:/]", model.partition("@")[0])[-1]
    return name.partition(".")[0] if timm_models.is_name(name) else name


def _from_publisher(model: str, path: Path | None, arch: str | None, weights: str) -> tuple[nn.Module, str]:
    is_hub = model.startswith(("hf-hub:", "hf_hub:"))
    if not (path or is_hub or model.startswith("torchvision:") or timm_models.is_name(model)):
        raise _not_found(model)
    if arch or weights != "auto":
        raise UQError(f"--arch and --weights apply to checkpoint files, not to {model}.", "Leave them out.")
    if (hub := HubName.of(model)) and hub.file:
        raise UQError(
            f"{model} names a file, as only a converted model is named, and this needs a plain network.",
            f"Pass the network's repository, as in {hub._replace(file=None)}.",
        )
    if path:
        folder = path.parent if path.is_file() else path
        net, origin = pretrained.from_folder(folder), f"from {pretrained.config_of(folder)}"
    elif is_hub:
        net, origin = pretrained.from_hub(model.partition(":")[2]), f"from {model}"
    elif model.startswith("torchvision:"):
        net, origin = pretrained.from_torchvision(named_architecture(model).name), "with its default weights"
    else:
        net = pretrained.from_timm(model)
        origin = f"with the pretrained weights {getattr(net, 'pretrained_cfg', {}).get('tag', '')}".strip()
    mark_published(net, model)
    return net, f"{describe_network(net).describe()}, {origin}"


def _not_found(model: str) -> UQError:
    if _ENDINGS.search(model):
        return UQError(f"{model} does not exist.", "Check the path.")
    hub = f" For a hub repository, write hf-hub:{model}." if re.fullmatch(r"[\w-]+/[\w.-]+", model) else ""
    return UQError(
        f"{model!r} does not exist as a file, and is not a timm name.{did_you_mean(model)}",
        f"Pass a checkpoint, a timm name or hf-hub:OWNER/NAME.{hub}",
    )


def _from_file(path: Path, arch: str | None, weights: str, trust_pickle: bool) -> tuple[nn.Module, str]:
    # The factory's file is imported first: a pickled module may need its classes.
    net = build_named(arch) if arch and is_factory(arch) else None
    with classes_in_main(net if trust_pickle else None):
        checkpoint = read_checkpoint(path, weights, trust_pickle)
    architecture = None
    if net is not None:
        remarks = [f"from --arch {arch}", *_fill(net, checkpoint, f"--arch {arch}")]
    elif checkpoint.weights.module is not None and not arch:
        net, remarks = unwrapped(checkpoint.weights.module), ["from the pickled module"]
    else:
        architecture, remarks = _architecture(checkpoint, arch)
        net = architecture.build()
        remarks += _fill(net, checkpoint, architecture.describe())
    remarks += _adopt_hints(net, architecture, checkpoint)
    return net, f"{describe_network(net).describe()}, " + "; ".join([*remarks, *checkpoint.remarks])


def _architecture(checkpoint: Checkpoint, arch: str | None) -> tuple[Architecture, list[str]]:
    if not arch:
        found, remarks = identify(checkpoint)
        return found.architecture, remarks
    found = fit(named_architecture(arch), checkpoint)
    if found.match.faults:
        raise mismatch(checkpoint, found.architecture.describe(), found.match)
    return found.architecture, ["from --arch"]


def _fill(net: nn.Module, checkpoint: Checkpoint, what: str) -> list[str]:
    found = keys.match(checkpoint.weights.tensors, net)
    if found.faults:
        raise mismatch(checkpoint, what, found)
    keys.load_strictly(net.float(), found)
    remarks = [f"removed the prefix {found.prefix!r}"] if found.prefix else []
    return remarks + ([f"ignored {listing(found.ignored, 3)}"] if found.ignored else [])


def _adopt_hints(net: nn.Module, architecture: Architecture | None, checkpoint: Checkpoint) -> list[str]:
    """Keep on `net` the preprocessing and the class names that the file states."""
    remember(net, architecture)
    data: dict[str, Any] = {}
    published = torchvision_models.published_as(checkpoint.path.name)
    if architecture and architecture.library == "torchvision" and published:
        data = torchvision_models.data_config(architecture.name, architecture.options, published[1])
    stated = dict(checkpoint.hints.data)
    if (sides := stated.pop("input_size", None)) and (channels := _input_channels(net)):
        stated["input_size"] = (channels, *sides)
    remember(net, architecture, data | stated, _fitting_class_names(net, checkpoint))
    assumed = [] if data or not architecture else [_assumed_preprocessing(net, architecture)]
    return assumed + ([f"{', '.join(stated)} from the hints in the file"] if stated else [])


def _assumed_preprocessing(net: nn.Module, architecture: Architecture) -> str:
    tag = getattr(net, "pretrained_cfg", {}).get("tag") or "default"
    if architecture.library == "torchvision":
        tag = torchvision_models.default_weights(architecture.name)
    return f"assumed the preprocessing of {architecture.library}'s {tag} weights"


def _input_channels(net: nn.Module) -> int | None:
    if size := (data_config(net) or {}).get("input_size"):
        return size[0]
    return next((layer.in_channels for layer in net.modules() if isinstance(layer, nn.Conv2d)), None)


def _fitting_class_names(net: nn.Module, checkpoint: Checkpoint) -> tuple[str, ...] | None:
    names = checkpoint.hints.class_names
    widths = [len(weight) for weight in net.parameters() if weight.ndim > 1]
    return names if names and widths[-1:] == [len(names)] else None


def _check_finite(model: str, net: nn.Module) -> None:
    statistics = [(key, value) for key, value in net.named_buffers() if "running_" in key]
    # A sum is the quickest test, and real weights are far too small to overflow it.
    if broken := [key for key, value in [*net.named_parameters(), *statistics] if not value.sum().isfinite()]:
        raise UQError(
            f"{model} holds NaN or infinite weights: {listing(broken, 5)}.",
            "Its training diverged or half precision overflowed; use an earlier checkpoint.",
        )
