"""Find a duo's partner, and convert it for the source's input and classes."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from uqconvert.checkpoints.architectures import data_config
from uqconvert.checkpoints.libraries.purposes import lacks_head, reads_text
from uqconvert.checkpoints.sources import load_source
from uqconvert.data.preprocessing import ImagePreprocessing, TextPreprocessing, resolve_preprocessing
from uqconvert.engine.graph.copying import unwrapped
from uqconvert.engine.views import has_views
from uqconvert.errors import UQError
from uqconvert.messages import note
from uqconvert.methods.shared.derived_inputs import derived
from uqconvert.methods.source import Source
from uqconvert.model.uncertain import UncertainModel

Convert = Callable[..., UncertainModel]
# The second of each kind is for a source that is the first.
GENERAL = {
    "image": ("resnet18.a1_in1k", "resnet50.a1_in1k"),
    "text": ("hf-hub:sentence-transformers/all-MiniLM-L6-v2", "hf-hub:distilbert/distilbert-base-uncased"),
}
# Networks that were trained at 224 pixels see little in smaller images than this.
_SMALLEST_SIDE = 96
_NAME_ONE = "Name one with --partner (partner=)."


def default_partner(source: UncertainModel) -> tuple[str, nn.Module]:
    """The published weights of the source's architecture if they are not the source's, or else a small general network."""
    failure = UQError("There is no default partner for this kind of input.", _NAME_ONE)
    for name in dict.fromkeys(_candidates(source)):
        try:
            net = load_source(name).net
        except UQError as error:
            note(error.cause)
            failure = UQError(f"No default partner can be had. {error.cause}", _NAME_ONE)
            continue
        if not has_same_weights(source, net):
            return name, net
    raise failure


def _candidates(source: UncertainModel) -> Iterator[str]:
    architecture, net = source.origin.architecture, source.sampler.feature_net()
    if isinstance(source.preprocessing, TextPreprocessing):
        yield from GENERAL["text"]
    elif has_views(source.probe_inputs()):
        import timm

        tag = getattr(net, "pretrained_cfg", {}).get("tag")
        name = f"{architecture.name}.{tag}" if tag else architecture.name
        if architecture.library == "timm" and timm.is_model_pretrained(name):
            yield name
        elif architecture.library == "torchvision":
            yield f"torchvision:{architecture.name}"
        yield from GENERAL["image"]


def has_same_weights(source: UncertainModel, net: nn.Module) -> bool:
    """Compare all but the head, so that a linear probe on the same weights counts as the same network."""
    ours, theirs = ([p for p in each.parameters() if p.ndim > 1] for each in (source, net))
    return all(any(_equal(p, q) for q in ours) for p in theirs[:-1] or theirs)


def _equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and torch.equal(one.to(other), other)


def converted_partner(
    source: UncertainModel, net: nn.Module, method: Source, size: int | None, convert: Convert
) -> UncertainModel:
    """With its own head if that has the source's classes, and otherwise with a new one."""
    net = unwrapped(net)
    if not lacks_head(net):
        partner = _converted(
            source, net, method, convert, _preprocessings(source, net, size, own_head=True), None
        )
        names = source.class_names, partner.class_names
        if partner.task.outputs == source.task.outputs and (None in names or names[0] == names[1]):
            return partner
    options = _preprocessings(source, net, size, own_head=False)
    partner = _converted(source, net, method, convert, options, source.task.outputs)
    # The duo fits this head itself, and keeps track of that.
    partner.update(fit=replace(partner.fitted, untrained_head=False))
    return partner


def _preprocessings(source: UncertainModel, net: nn.Module, size: int | None, own_head: bool) -> list[Any]:
    """The choices for the partner, the best first. A network with a fixed input size fails on all but the last."""
    probe, given = source.probe_inputs(), source.preprocessing
    if reads_text(net):
        return [None]
    own = resolve_preprocessing(None, data_config(net)) if has_views(probe) else None
    if not isinstance(own, ImagePreprocessing):
        own = given
    if not isinstance(own, ImagePreprocessing):
        return [own]
    channels, *native = own.input_size
    sides = probe.tensors()[0].shape[-2:]
    if size is None and (own_head or own is given):
        return [own]
    zoom = (size or min(max(min(sides), _SMALLEST_SIDE), min(native))) / min(sides)
    patch = getattr(getattr(net, "config", None), "patch_size", None)
    step = patch if isinstance(patch, int) else 1
    height, width = (max(round(side * zoom / step), 1) * step for side in sides)
    uncropped = replace(own, crop_pct=getattr(given, "crop_pct", 1.0))
    return [replace(uncropped, input_size=(channels, height, width)), *([uncropped] if size is None else [])]


def _converted(
    source: UncertainModel,
    net: nn.Module,
    method: Source,
    convert: Convert,
    choices: list[Any],
    outputs: int | None,
) -> UncertainModel:
    first, *others = choices
    is_text = isinstance(source.preprocessing, TextPreprocessing) and reads_text(net)
    example = None if is_text else derived(source.probe_inputs(), source.preprocessing, first)
    # Its own tokenizer is asked for, so that it can be compared with the source's.
    own = {"tokenizer": None} if is_text and getattr(net.config, "name_or_path", False) else {}
    # A binary task would refuse a head of another width before it can be replaced.
    task = "multilabel" if source.task.outputs == 1 else source.task.name
    try:
        partner = convert(
            net,
            method,
            example_input=example,
            public_example=source.origin.probe.made_up,
            preprocessing=first,
            class_names=None,
            num_classes=outputs,
            task=task,
            **own,
        )
    except UQError as error:
        if others:
            return _converted(source, net, method, convert, others, outputs)
        raise UQError(f"The partner cannot take the source's input. {error.cause}", error.remedy) from error
    _check_tokens(source.preprocessing, partner.preprocessing)
    return partner.to(source.device, source.dtype)


def _check_tokens(ours: Any, theirs: Any) -> None:
    if not (isinstance(ours, TextPreprocessing) and isinstance(theirs, TextPreprocessing)):
        return
    fits = theirs.max_length is None or (ours.max_length is not None and ours.max_length <= theirs.max_length)
    if not fits or ours.backend.get_vocab() != theirs.backend.get_vocab():
        raise UQError(
            "The partner reads the source's tokens, and it has another vocabulary or takes shorter texts.",
            f"{_NAME_ONE} It must have the source's tokenizer.",
        )


@torch.no_grad()
def describe_partner(name: str, source: UncertainModel, partner: UncertainModel) -> str:
    counts = []
    for model in (source, partner):
        with FlopCounterMode(display=False) as counter:
            model.sampler.centre(model.probe_inputs())
        counts.append(max(counter.get_total_flops(), 1))
    size = partner.preprocessing.input_size if isinstance(partner.preprocessing, ImagePreprocessing) else None
    return (
        f"The partner is {name}{f' at {size[1]} x {size[2]} pixels' if size else ''}, "
        f"with {'a new head' if partner.origin.output is None else 'its own head'}. "
        f"It adds {counts[1] / counts[0]:.2g} times the arithmetic of a pass of the source."
    )
