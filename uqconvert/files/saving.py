"""`save` and `load`: one safetensors file, which holds no code and names none."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from uqconvert.atomic import check_writable, replacing
from uqconvert.checkpoints.architectures import Architecture
from uqconvert.checkpoints.hub import local_file
from uqconvert.conversion.origins import renew_probe
from uqconvert.engine.weights import is_finite, writable_state
from uqconvert.errors import UQError, brief
from uqconvert.files.manifest import KEY, Contents, Manifest, decode, encode
from uqconvert.files.rebuilding import check_value, restored
from uqconvert.hardware import ROUNDED_FLOAT32, rounds_float32
from uqconvert.messages import warn
from uqconvert.model.uncertain import UncertainModel


def save(model: UncertainModel, path: str | PathLike[str]) -> None:
    """Write `model`, with its preprocessing and its calibration, as one safetensors file at `path`, whole or not at all.

    uq.save(model, "resnet50.source.safetensors")
    """
    path = Path(path)
    _check_worth_saving(model)
    check_replaceable(path)
    with model.sampler.lock:
        renew_probe(model)
        _write(model, path)


def _write(model: UncertainModel, path: Path) -> None:
    contents = Contents(Manifest.of(model), writable_state(model), check_value(model), _tolerance(model))
    weights = contents.weights
    if broken := [
        name for name, _ in model.named_parameters() if name in weights and not is_finite(weights[name])
    ]:
        raise UQError(
            f"The weight {broken[0]} is NaN or infinite.", "Convert again, and train at a lower rate."
        )
    text, tensors = encode(contents)
    read_back = _read_back(text, tensors)
    if not _is_custom(contents.manifest) and not _rebuilds(read_back):
        warn(
            f"{model.origin.architecture.describe()}, built by name, is not the network that was converted. "
            "To load this file, pass base= or --arch."
        )
        text, tensors = encode(replace(contents, manifest=_as_custom(contents.manifest)))
    with replacing(path) as temporary:
        save_file(tensors, temporary, {KEY: text})


def load(path: str | PathLike[str], base: nn.Module | Sequence[nn.Module] | None = None) -> UncertainModel:
    """Return the model that is saved at `path`, in eval mode on the CPU. No code from the file runs.

    `path` may be `hf-hub:OWNER/NAME`, with `/FILE` if the repository holds several models, and with `@REVISION`.
    `base` is an untrained network of an architecture that no library names, or a list of them for an
    ensemble. It is left untouched.

        model = uq.load("resnet50.source.safetensors")
    """
    return restored(
        decode(*_read(local_file(path))),
        [] if base is None else [base] if isinstance(base, nn.Module) else list(base),
    )


def manifest_at(path: Path) -> Manifest | None:
    """What the file at `path` says of its model, if it is a sound file of ours. The model is not built."""
    try:
        return decode(*_read(path)).manifest
    except UQError:
        return None


def _check_worth_saving(model: UncertainModel) -> None:
    if not isinstance(model, UncertainModel):
        raise UQError(
            "Only a converted model can be saved.",
            "Pass what uq.convert returns; the method 'source' keeps a network as it is.",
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
    """Whether the file is another program's, which may be the only copy of the source."""
    try:
        with safe_open(path, "pt") as file:
            return KEY not in (file.metadata() or {})
    except (SafetensorError, OSError):
        return path.suffix != ".safetensors" and path.stat().st_size > 0


def _read(path: Path) -> tuple[str, dict[str, Tensor]]:
    if not path.is_file():
        raise UQError(f"{path} does not exist, or is not a file.", "Check the path.")
    remedy = (
        "If it is a checkpoint, calibrate or convert it first, as in `uqconvert calibrate FILE --val DIR`."
    )
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(KEY)
            if text is None:
                raise UQError(f"{path} was not written by uqconvert.", remedy)
            return text, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        if path.suffix.lower() in (".onnx", ".pt2"):
            raise UQError(
                f"{path} is an exported graph, which runs without uqconvert.",
                "Give the .safetensors file that it was exported from.",
            ) from error
        raise UQError(
            f"{path} is truncated, damaged or not a safetensors file: {brief(error)}.",
            f"Copy it again. {remedy}",
        ) from error


def _tolerance(model: UncertainModel) -> float:
    """How far another machine's rounding may move the check value, as a share of its largest entry."""
    if model.dtype in (torch.float16, torch.bfloat16):
        return 0.05
    return ROUNDED_FLOAT32 if rounds_float32(model.device) else 3e-4


def _is_custom(manifest: Manifest) -> bool:
    return any(network.origin.architecture.library == "custom" for network in manifest.networks())


def _as_custom(manifest: Manifest) -> Manifest:
    origin = replace(manifest.origin, architecture=Architecture("custom", manifest.origin.architecture.name))
    return replace(manifest, origin=origin, parts=tuple(map(_as_custom, manifest.parts)))


def _read_back(text: str, tensors: Mapping[str, Tensor]) -> Contents:
    try:
        return decode(text, tensors)
    except UQError as error:
        cause = error.cause.removeprefix("The file is damaged: ")
        remedy = (
            error.remedy
            if cause == error.cause
            else "Keep less in model.record, or convert with a smaller example_input."
        )
        raise UQError(
            f"The model was not saved, since the file could not be loaded again: {cause}", remedy
        ) from error


def _rebuilds(contents: Contents) -> bool:
    try:
        restored(contents, [], share=True)
    except UQError:
        return False
    return True
