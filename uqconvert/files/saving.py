"""`save` and `load`: one safetensors file, which holds no code and names none."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from uqconvert.architectures import Architecture
from uqconvert.conversion import build_sampler, seeded_construction
from uqconvert.errors import UQError, brief
from uqconvert.files.atomic import check_writable, replacing
from uqconvert.files.manifest import KEY, Manifest, damaged, decode, encode
from uqconvert.graph.copying import working_copy
from uqconvert.graph.heads import resize_head
from uqconvert.inference.agreement import agree
from uqconvert.inference.model import UncertainModel
from uqconvert.inference.probe import digest
from uqconvert.inference.state import copy_of_state, restore_state
from uqconvert.messages import warn
from uqconvert.methods.base import Setup

_ASK_FOR_BASE = "Pass the network that was converted: uq.load(path, base=net), or --arch FILE.py:FACTORY."
# A file may be smaller than its source, since packing cuts weights away, but not by more than this.
_LARGEST_SOURCE_RATIO = 64


def save(model: UncertainModel, path: str | PathLike[str]) -> None:
    """Write the model, whole or not at all."""
    path = Path(path)
    _check_worth_saving(model)
    check_replaceable(path)
    manifest, tensors = Manifest.of(model), copy_of_state(model)
    if broken := [
        name for name, _ in model.named_parameters() if name in tensors and not tensors[name].isfinite().all()
    ]:
        raise UQError(
            f"The weight {broken[0]} is NaN or infinite.", "Convert again, and train at a lower rate."
        )
    check, tolerance = _check_value(model), _tolerance(model)
    text = encode(manifest, check, tolerance)
    if not _is_custom(manifest) and not _rebuilds(text, tensors):
        warn(
            f"{manifest.origin.architecture.describe()}, built by name, is not the network that was converted. To load this file, pass base= or --arch."
        )
        text = encode(_as_custom(manifest), check, tolerance)
    with replacing(path) as temporary:
        save_file(tensors, temporary, {KEY: text})


def load(path: str | PathLike[str], base: nn.Module | Sequence[nn.Module] | None = None) -> UncertainModel:
    """The saved model, in eval mode on the CPU.

    `base` is an untrained network of an architecture that no library names, or a list of them for an
    ensemble. It is left untouched.
    """
    text, tensors = _read(Path(path))
    return _restored(
        text, tensors, [] if base is None else [base] if isinstance(base, nn.Module) else list(base)
    )


def _check_worth_saving(model: UncertainModel) -> None:
    if not isinstance(model, UncertainModel) or model.method.deterministic:
        raise UQError(
            "Only a model with uncertainty can be saved.",
            "Pass what uq.convert returns for one of the methods.",
        )
    model.require_spread()


def check_replaceable(path: Path) -> None:
    check_writable(path)
    if path.is_file() and _is_checkpoint(path):
        raise UQError(
            f"{path} is a checkpoint and not a converted model, so it is not replaced.",
            "Choose another name, or remove it first.",
        )


def _is_checkpoint(path: Path) -> bool:
    """It may be the only copy of the source."""
    try:
        with safe_open(path, "pt") as file:
            return KEY not in (file.metadata() or {})
    except (SafetensorError, OSError):
        return path.suffix != ".safetensors" and path.stat().st_size > 0


def _read(path: Path) -> tuple[str, dict[str, Tensor]]:
    if not path.is_file():
        raise UQError(f"{path} does not exist, or is not a file.", "Check the path.")
    remedy = "If it is a checkpoint, convert it first, as in `uqconvert abnn FILE`."
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(KEY)
            if text is None:
                raise UQError(f"{path} was not written by uqconvert.", remedy)
            return text, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise UQError(
            f"{path} is truncated, damaged or not a safetensors file: {brief(error)}.",
            f"Copy it again. {remedy}",
        ) from error


@torch.no_grad()
def _check_value(model: UncertainModel) -> Tensor:
    with model.evaluating():
        output = digest(model.sampler.centre(model.probe_inputs())).float()
    return output.where(output.isfinite(), torch.nan)


def _tolerance(model: UncertainModel) -> float:
    """How far another machine's rounding may move the check value, as a share of its largest entry."""
    if model.dtype in (torch.float16, torch.bfloat16):
        return 0.05
    return 3e-4 if model.device.type == "cpu" else 0.01


def _is_custom(manifest: Manifest) -> bool:
    return any(network.origin.architecture.library == "custom" for network in manifest.networks())


def _as_custom(manifest: Manifest) -> Manifest:
    origin = replace(manifest.origin, architecture=Architecture("custom", manifest.origin.architecture.name))
    return replace(manifest, origin=origin, parts=tuple(map(_as_custom, manifest.parts)))


def _rebuilds(text: str, tensors: Mapping[str, Tensor]) -> bool:
    try:
        _restored(text, tensors, [])
    except UQError:
        return False
    return True


def _restored(text: str, tensors: Mapping[str, Tensor], bases: list[nn.Module]) -> UncertainModel:
    manifest, check, tolerance = decode(text)
    limit = _LARGEST_SOURCE_RATIO * sum(tensor.numel() for tensor in tensors.values())
    try:
        with seeded_construction(0):
            model = _rebuilt(manifest, _networks(manifest, bases, limit))
            restore_state(model, tensors)
            output = _check_value(model)
    except UQError:
        raise
    except Exception as error:  # A wrong plan or a wrong base can fail in any way.
        if bases:
            raise UQError(
                f"The file does not fit the given network: {brief(error)}.", _ASK_FOR_BASE
            ) from error
        raise damaged(f"its plan does not fit its architecture ({brief(error)})") from error
    if not agree(output, check, tolerance):
        raise UQError(
            "The rebuilt network has the right weights but computes something else, or the file's weights are damaged.",
            _ASK_FOR_BASE,
        )
    return model


def _networks(manifest: Manifest, bases: list[nn.Module], limit: int) -> Iterator[nn.Module]:
    """`bases` holds one network for all, one for each, or one for each that is custom."""
    architectures = [network.origin.architecture for network in manifest.networks()]
    custom = [index for index, each in enumerate(architectures) if each.library == "custom"]
    places = custom if custom and len(bases) in (1, len(custom)) else list(range(len(architectures)))
    if len(bases) not in (0, 1, len(places)):
        raise UQError(
            f"The file holds {len(architectures)} networks, but {len(bases)} were given.",
            "Give one for each, in order.",
        )
    given = dict(zip(places, bases * len(places) if len(bases) == 1 else bases, strict=False))
    for index, architecture in enumerate(architectures):
        if index not in given and index in custom:
            raise UQError(
                f"The file's architecture, {architecture.name!r:.80}, is not one that a library can build by name.",
                _ASK_FOR_BASE,
            )
        yield working_copy(given[index] if index in given else architecture.build(limit)).cpu()


def _rebuilt(manifest: Manifest, networks: Iterator[nn.Module]) -> UncertainModel:
    method, plan = manifest.method, manifest.plan
    if manifest.parts:
        sampler = method.compose([_rebuilt(part, networks) for part in manifest.parts], plan)
    else:
        net = next(networks).to(manifest.dtype)
        if plan.head is not None:
            resize_head(net, plan.head)
        example = manifest.origin.probe.inputs().to(torch.device("cpu"), manifest.dtype)
        sampler = build_sampler(method, Setup(net, plan, manifest.task, example))
    model = UncertainModel(
        sampler, method, manifest.task, plan, manifest.origin, manifest.preprocessing, manifest.class_names
    )
    model.record = dict(manifest.record)
    return model
