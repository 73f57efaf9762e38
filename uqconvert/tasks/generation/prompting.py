"""Settle how a language model is prompted and decoded, from its tokenizer and its own settings."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from uqconvert.checkpoints.libraries.revisions import from_own_revision
from uqconvert.checkpoints.stored_tokenizers import (
    GIVE_TOKENIZER,
    as_data,
    check_vocabulary,
    load_tokenizer,
    published_tokenizer,
)
from uqconvert.data.preprocessing.decoding import Decoding
from uqconvert.data.preprocessing.prompt import PromptPreprocessing
from uqconvert.data.preprocessing.text import IDS, MASK
from uqconvert.engine.graph.copying import scratch_copy
from uqconvert.engine.graph.rewriting import first_weight
from uqconvert.errors import UQError, brief
from uqconvert.hardware import within
from uqconvert.messages import listing, note
from uqconvert.tasks.words.decoding import decode, forced

# Attention takes memory by the square of a prompt's length, so a longer one must be asked for.
DEFAULT_PROMPT_TOKENS, DEFAULT_NEW_TOKENS = 2048, 128
_MESSAGES = ("\ue000", 'Two <lines>,\n"quoted" & {braced}.')
_NO_CHAT = "Pass --no-chat (chat=False), and write any markup into the prompt."
# The model's own settings that greedy decoding leaves out, with the values that change nothing.
_NOT_GREEDY = {
    "do_sample": False,
    "num_beams": 1,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
}


def prompting_of(
    net: Any,
    tokenizer: Any,
    *,
    chat: bool,
    one_line: bool,
    max_prompt_tokens: int | None,
    max_new_tokens: int | None,
) -> PromptPreprocessing:
    """With no template yet. `tokenizer` is as for `convert`, and the keywords are the task's options."""
    if not (hasattr(net, "generate") and getattr(net, "main_input_name", None) == IDS):
        raise UQError(
            f"{type(net).__name__} is not a transformers model that writes text from text.",
            "Load one with AutoModelForCausalLM or AutoModelForSeq2SeqLM, or set another task.",
        )
    max_length, new_tokens = _limits(net.config, max_prompt_tokens, max_new_tokens)

    def read(found: Any) -> PromptPreprocessing:
        stored, decoding = as_data(found, pad_id=None), Decoding.of_network(net, new_tokens)
        # A chat model often ends its turn with a token that only its tokenizer names.
        end = [*decoding.end, getattr(found, "eos_token_id", None)]
        end += _line_ends(stored.backend) if one_line else []
        return PromptPreprocessing.of_text(
            stored,
            inputs=(IDS, MASK),
            max_length=max_length,
            pad_id=decoding.pad,
            padding_side="right" if net.config.is_encoder_decoder else "left",
            chat=_chat_markup(found) if chat else (),
            decoding=replace(decoding, end=tuple(dict.fromkeys(each for each in end if each is not None))),
        )

    if tokenizer is not None:
        found = read(load_tokenizer(tokenizer))
    elif source := net.config.name_or_path:
        found = from_own_revision(
            net,
            "tokenizer",
            lambda revision: read(published_tokenizer(source, revision=revision)),
            GIVE_TOKENIZER,
        )
    else:
        raise UQError("No tokenizer was found with the model.", GIVE_TOKENIZER)
    _check(net, found)
    own = {name: getattr(net.generation_config, name, None) for name in _NOT_GREEDY}
    if unused := [f"{name}={value}" for name, value in own.items() if value not in (None, _NOT_GREEDY[name])]:
        note(f"Decoding is plainly greedy, so the model's own {listing(unused)} will not be used.")
    return found


def _limits(config: Any, prompt: int | None, new: int | None) -> tuple[int, int]:
    """The most tokens of a prompt and of an answer. A decoder-only model's positions must hold both."""
    parts = (getattr(config, "encoder", config), config.get_text_config(decoder=True))
    reads, writes = (max(getattr(part, "max_position_embeddings", None) or 0, 0) or 2**30 for part in parts)
    new = new or min(DEFAULT_NEW_TOKENS, writes // 2)
    room = reads if config.is_encoder_decoder else writes - new
    # An encoder-decoder's answer follows up to two tokens of its own.
    if new > writes - 2 or room < (prompt or 4):
        asked = f"{new:,} new tokens" + (f" and a prompt of {prompt:,}" if prompt else "")
        raise UQError(
            f"The model has {min(reads, writes):,} positions, which is too few for {asked}.",
            "Lower --max-new-tokens or --max-prompt-tokens.",
        )
    return prompt or min(DEFAULT_PROMPT_TOKENS, room), new


def _chat_markup(tokenizer: Any) -> tuple[str, ...]:
    """The template is a program, so it runs only here, in the sandbox of transformers. A file holds what it wrote."""
    if not getattr(tokenizer, "chat_template", None):
        return ()
    try:
        marked, other = (
            tokenizer.apply_chat_template(
                [{"role": "user", "content": message}], tokenize=False, add_generation_prompt=True
            )
            for message in _MESSAGES
        )
    except Exception as error:  # A template can raise anything.
        raise UQError(f"The model's chat template fails: {brief(error)}.", _NO_CHAT) from error
    markup = tuple(marked.split(_MESSAGES[0]))
    if len(markup) != 2 or _MESSAGES[1].join(markup) != other:
        raise UQError("The model's chat template rewrites a message, and does not only frame it.", _NO_CHAT)
    return markup


def _line_ends(backend: Any) -> list[int]:
    texts = backend.decode_batch([[token] for token in range(backend.get_vocab_size())])
    return [token for token, text in enumerate(texts) if "\n" in text]


@torch.no_grad()
def _check(net: Any, found: PromptPreprocessing) -> None:
    """Tokens that were decoded in a padded batch must have the same probabilities for the prompt alone."""
    check_vocabulary(found, net)
    net, weight = scratch_copy(net).eval(), first_weight(net)
    settings = replace(found.decoding, max_new_tokens=min(2, found.decoding.max_new_tokens), end=())
    batch: Mapping[str, Any] = {name: each.to(weight.device) for name, each in found.example().items()}
    real = batch[MASK][0] != 0
    alone = {name: each[:1, real] if name in (IDS, MASK) else each[:1] for name, each in batch.items()}
    try:
        tokens = decode(net, batch, settings)
        again = forced(net, alone, tokens.ids[:1], tokens.mask[:1], settings)
    except Exception as error:  # Each architecture has its own kinds.
        raise UQError(
            f"{type(net).__name__} cannot write from a prompt of text alone: {brief(error)}.",
            "Check that the tokenizer is its own, and that it needs no other input.",
        ) from error
    # The tolerance is a share of the largest value, and these may all be near 0.
    if not within((again - 1).to(weight.dtype), (tokens.log_probs[:1] - 1).to(weight.dtype), 1e-3):
        raise UQError(
            f"Padding changes what {type(net).__name__} writes, so an answer would depend on the others in its batch.",
            "Use a model that reads attention_mask and counts positions from it.",
        )
