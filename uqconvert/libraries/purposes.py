"""What a library's model class is for: the task that it names, or the reason why it cannot be converted."""

import copy
import re
from collections.abc import Sequence
from typing import Any

from torch import nn

from uqconvert.errors import UQError
from uqconvert.libraries.encoders import EncoderWithHead, encoder_with_head, width_of
from uqconvert.messages import note
from uqconvert.torch_internals import COMPILED_INNER

_SUPPORTED = "uqconvert converts models that classify or regress on whole inputs, tokens or pixels."
_DETECTOR = "an object detector, which gives a varying number of boxes"
_GENERATIVE = "a generative model, which writes a sequence"
_UNSUPPORTED = {
    r"ObjectDetection|KeypointDetection": _DETECTOR,
    r"For(Instance|Universal|Panoptic)?Segmentation": "an instance segmentation model, which gives a varying number of masks",
    r"ForCausalLM|LMHead|ForConditionalGeneration|ForSpeechToText|ForTextToSpeech|EncoderDecoderModel|MTModel": _GENERATIVE,
    r"ForCTC": "a speech recogniser, which writes a sequence",
    r"ForQuestionAnswering": "a question-answering model, which points at a span of its input",
}
_PRETRAINING = re.compile(r"ForMaskedLM|ForPreTraining")
_TASKS = {"ForTokenClassification": "tokens", "ForSemanticSegmentation": "segmentation"}
_PROBLEM_TYPES = {"multi_label_classification": "multilabel", "regression": "regression"}


def reads_text(net: nn.Module) -> bool:
    return getattr(net, "main_input_name", None) == "input_ids"


def refuse_unsupported(cls: type) -> None:
    """A subclass with a forward method of its own may give anything, so the class that defines it decides."""
    owner = _owner_of_forward(cls)
    if owner.__module__.startswith("torchvision.models.detection"):
        raise unsupported(cls.__name__, _DETECTOR)
    if owner.__module__.startswith("transformers."):
        for pattern, what in _UNSUPPORTED.items():
            if re.search(pattern, cls.__name__) or re.search(pattern, owner.__name__):
                raise unsupported(cls.__name__, what)


def unsupported(name: str, what: str = _DETECTOR) -> UQError:
    return UQError(f"{name} is {what}. That is not supported.", _SUPPORTED)


def task_for(sources: Sequence[Any], given: str | None) -> str | None:
    """The task that was given or, failing that, the one that a transformers class or its config names."""
    if not sources or not isinstance(sources[0], nn.Module):
        return given
    net: Any = getattr(sources[0], COMPILED_INNER, sources[0])
    classes = [cls.__name__ for cls in type(net).__mro__ if cls.__module__.startswith("transformers.models.")]
    task = next((task for end, task in _TASKS.items() if any(name.endswith(end) for name in classes)), None)
    if isinstance(net, EncoderWithHead) and not net.pooled:
        task = "tokens"
    if task is None and any(name.endswith("Classification") for name in classes):
        task = _PROBLEM_TYPES.get(net.config.problem_type)
    if given is None and task is not None and _has_library_forward(net):
        note(f"The task is {task}, as {type(net).__name__} says. --task (task=) sets another.")
        return task
    return given


def lacks_head(net: Any) -> bool:
    name, module = type(net).__name__, type(net).__module__
    if module.startswith("transformers.models."):
        return (name.endswith("Model") and net.base_model is net) or bool(_PRETRAINING.search(name))
    return module.startswith("timm.") and getattr(net, "num_classes", None) == 0


def with_head(net: Any, task: str | None, num_classes: int | None) -> nn.Module:
    """`net` itself, unless it is an encoder that has no head for a task. The conversion gives the head its width."""
    refuse_unsupported(type(net))
    name, is_timm = type(net).__name__, type(net).__module__.startswith("timm.")
    is_bare = not _PRETRAINING.search(name)
    if not lacks_head(net) or (is_bare and num_classes is None and (is_timm or task == "regression")):
        return net
    if is_timm:
        (net := copy.deepcopy(net)).reset_classifier(2)
        return net
    if net.config.is_encoder_decoder:
        raise unsupported(name, "an encoder and decoder for writing sequences")
    what = "an encoder with no head" if is_bare else "a model for pretraining, which fills in masked input"
    if net.main_input_name not in ("input_ids", "pixel_values") or width_of(net) is None:
        raise UQError(
            f"{name} is {what}, so its outputs are not classes.",
            "Load it with a head for classification, and train that head first.",
        )
    if num_classes is None:
        raise UQError(
            f"{name} is {what}, so its outputs are not classes.",
            "Give it a head with --num-classes (num_classes=), and fine-tune it on labelled --data.",
        )
    return encoder_with_head(copy.deepcopy(net.base_model), 2, pooled=task != "tokens").eval()


def _has_library_forward(net: nn.Module) -> bool:
    return _owner_of_forward(type(net)).__module__.startswith(("transformers.", "uqconvert."))


def _owner_of_forward(cls: type) -> type:
    return next((each for each in cls.__mro__ if "forward" in vars(each)), cls)
