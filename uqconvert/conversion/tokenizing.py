"""Settle how a network reads text: find its tokenizer, and the inputs, length and padding that it takes."""

import inspect
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from uqconvert.checkpoints.libraries.purposes import EncoderWithHead, reads_text
from uqconvert.checkpoints.libraries.revisions import from_own_revision
from uqconvert.checkpoints.sentence_encoders import text_settings
from uqconvert.checkpoints.stored_tokenizers import (
    GIVE_TOKENIZER,
    NO_LIMIT,
    NoTokenizerError,
    OtherIdsError,
    as_data,
    check_vocabulary,
    load_tokenizer,
    published_tokenizer,
)
from uqconvert.checkpoints.wrappers import inner_model
from uqconvert.data.preprocessing import Preprocessing, checks
from uqconvert.data.preprocessing.text import IDS, MASK, TYPES, TextPreprocessing
from uqconvert.engine.graph.copying import scratch_copy
from uqconvert.engine.graph.inputs import Inputs, other_lengths, token_count
from uqconvert.engine.graph.rewriting import first_weight
from uqconvert.engine.graph.survey import Survey
from uqconvert.errors import MAX_PADDED_TOKENS, UQError, brief
from uqconvert.hardware import agree
from uqconvert.messages import note
from uqconvert.tasks import Task

_SETTINGS = {"kind", "max_length", "columns", "ignored", "truncation_side", "truncation"}


def text_preprocessing(
    net: nn.Module, tokenizer: Any, text: str | Sequence[str], given: Any, example_input: Any
) -> Any:
    """The preprocessing of a network that reads text. For any other it is `given`."""
    columns = checks.as_tuple(text)
    if isinstance(given, TextPreprocessing) and tokenizer is None:
        return replace(given, columns=columns or given.columns)
    if tokenizer is None and not reads_text(net):
        if columns:
            raise UQError("A text column was named, but the model has no tokenizer.", GIVE_TOKENIZER)
        return given
    if isinstance(given, Preprocessing) or not set(given or ()) <= _SETTINGS:
        raise UQError(
            f"{type(net).__name__} reads text, so settings for images or tables do not apply to it.",
            "Leave out --input-size, --mean and the like. Of preprocessing=, text takes max_length.",
        )
    described = stored_tokenizer(net, tokenizer, example_input)
    if described is None:
        if columns or given:
            raise UQError("No tokenizer was found with the model.", GIVE_TOKENIZER)
        return None
    settings: dict[str, Any] = {key: value for key, value in (given or {}).items() if key != "kind"}
    settings |= {"columns": columns} if columns else {}
    length, lower_case = text_settings(net)
    if length:
        settings = {"max_length": min(length, described.max_length or NO_LIMIT)} | settings
    if lower_case:
        settings["tokenizer"] = _in_lower_case(described.tokenizer)
    return _checked(replace(described, **settings), described, net)


def stored_tokenizer(
    net: nn.Module, tokenizer: Any = None, example_input: Any = None
) -> TextPreprocessing | None:
    """`tokenizer`, or else the network's own if it has one, as checked data. The network is not run."""
    if tokenizer is None:
        return _own(net, example_input)
    return _described(load_tokenizer(tokenizer), net, example_input)


def _in_lower_case(tokenizer: str) -> str:
    content = json.loads(tokenizer)
    steps = [{"type": "Lowercase"}, *filter(None, [content["normalizer"]])]
    return json.dumps(
        content | {"normalizer": {"type": "Sequence", "normalizers": steps}}, ensure_ascii=False
    )


@torch.no_grad()
def check_token_axis(found: Survey, task: Task) -> None:
    """Any other task with classes would take the softmax over the tokens, and return their positions as classes."""
    shape = found.output.shape
    if not task.has_classes or len(shape) != 3 or token_count(found.example) not in shape[1:]:
        return
    for other in other_lengths(found.example):
        try:
            changed = other.call(scratch_copy(found.net)).shape
        except Exception:  # The network is the user's code, and may take one length only.
            continue
        if changed[task.output_axis] != shape[task.output_axis]:
            tokens_first = changed[1] != shape[1]
            raise UQError(
                f"The network gives an output for each token, as [batch, {'tokens, classes' if tokens_first else 'classes, tokens'}]. "
                f"That does not fit the {task.name} task.",
                "Set task (--task) to 'tokens'."
                if tokens_first
                else "Transpose it to [batch, tokens, classes].",
            )
        return


def _own(net: nn.Module, example_input: Any) -> TextPreprocessing | None:
    """From the tokenizer that is kept where the model was loaded from."""
    if not (source := getattr(getattr(net, "config", None), "_name_or_path", "")):
        return None
    # A caller with a batch of tokens may have no use for texts, so nothing is downloaded for them.
    local = example_input is not None

    def read(revision: str | None) -> TextPreprocessing:
        return _described(
            published_tokenizer(source, local_files_only=local, revision=revision), net, example_input
        )

    try:
        return from_own_revision(net, "tokenizer", read, GIVE_TOKENIZER)
    except (NoTokenizerError, OtherIdsError) as error:
        if isinstance(error, OtherIdsError) and example_input is None:
            raise
        note(f"{error.cause} The model takes only token ids; --tokenizer (tokenizer=) lets it read text.")
        return None


def _described(tokenizer: Any, net: nn.Module, example_input: Any) -> TextPreprocessing:
    config = getattr(net, "config", None)
    stored = as_data(tokenizer, _positions(net), getattr(config, "pad_token_id", None))
    if hasattr(config, "type_vocab_size"):
        has_types = getattr(config, "type_vocab_size", 0) > 1
    else:
        # A bare tokenizer does not say whether it sends types. GPT-2 takes them, and adds them as if they were words.
        is_told = hasattr(tokenizer, "model_input_names") or not hasattr(config, "model_type")
        has_types = is_told or bool(stored.example()[TYPES].any())
    taken = _arguments(net, example_input)
    return replace(
        stored, inputs=tuple(name for name in stored.inputs if name in taken and (name != TYPES or has_types))
    )


def _positions(net: nn.Module) -> int | None:
    """RoBERTa and its kin count positions from after the padding's."""
    for path, module in net.named_modules():
        if (
            path.endswith("position_embeddings")
            and isinstance(module, nn.Embedding)
            and module.padding_idx is not None
        ):
            return module.num_embeddings - module.padding_idx - 1
    return getattr(getattr(net, "config", None), "max_position_embeddings", None)


def _arguments(net: nn.Module, example_input: Any) -> set[str]:
    inner = inner_model(net.encoder if isinstance(net, EncoderWithHead) else net)
    parameters = inspect.signature(inner.forward).parameters
    taken = set(parameters)
    if IDS not in taken and any(each.kind == each.VAR_KEYWORD for each in parameters.values()):
        taken = set(example_input) if isinstance(example_input, Mapping) else {IDS, MASK}
    if IDS not in taken:
        raise UQError(
            f"The forward method of {type(net).__name__} has no argument {IDS}, which a tokenizer gives.",
            f"Name its arguments {IDS} and {MASK}, or tokenise the texts yourself and leave tokenizer= out.",
        )
    return taken


@torch.no_grad()
def _checked(preprocessing: TextPreprocessing, own: TextPreprocessing, net: nn.Module) -> TextPreprocessing:
    """With the padding on the side where it leaves the network's result as it is, or else to a fixed length."""
    if (preprocessing.max_length or NO_LIMIT) > (limit := own.max_length or NO_LIMIT):
        raise checks.invalid("max_length", preprocessing.max_length, f"at most the model's own, {limit}")
    check_vocabulary(preprocessing, net)
    net, weight = scratch_copy(net).eval(), first_weight(net)
    for side in ("right", "left"):
        candidate = replace(preprocessing, padding_side=side)
        padded = Inputs.of(candidate.example()).to(weight.device, weight.dtype)
        real = (
            padded.kwargs[MASK][0] != 0
            if MASK in padded.kwargs
            else padded.kwargs[IDS][0] != candidate.pad_id
        )
        try:
            beside, alone = padded.call(net)[0], padded.map(lambda t: t[:1, real]).call(net)[0]  # noqa: B023
        except Exception as error:  # The network is the user's code.
            raise UQError(
                f"The network fails on the tokenizer's output: {brief(error)}.",
                "Pass the tokenizer that it was trained with. A transformers config needs a pad_token_id.",
            ) from error
        if agree(beside if beside.shape == alone.shape else beside[real], alone, net=net):
            return candidate
    # A text's prediction must not depend on the others in its batch.
    if (preprocessing.max_length or NO_LIMIT) > MAX_PADDED_TOKENS:
        raise UQError(
            "Padding changes this network's own result, so a text's prediction would depend on the others in its batch.",
            "Let it use attention_mask, or give the length that its training padded to: preprocessing={'max_length': N}.",
        )
    note(
        f"Padding changes this network's own result, so every text is padded to {preprocessing.max_length} tokens."
    )
    return replace(preprocessing, fixed_length=True)
