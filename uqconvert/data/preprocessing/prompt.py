"""What turns a table's rows into prompts for a model that writes: a template, any chat markup, and the tokenizer."""

import json
import string
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uqconvert.data.named_texts import named_texts
from uqconvert.data.preprocessing import checks
from uqconvert.data.preprocessing.decoding import DECODER_IDS, Decoding
from uqconvert.data.preprocessing.text import EXAMPLE_TEXTS, EncodedText, TextPreprocessing
from uqconvert.data.text_sources import Texts
from uqconvert.errors import MAX_TEXT_CHARACTERS, UQError, brief
from uqconvert.messages import listing

# Stands for a character that the tokenizer cannot spell.
UNSPELT = "\ufffd"
_TEMPLATE_FORM = "Put each column's name in braces, as in '{context} {question}', and double any other brace."


def parts_of(template: str) -> list[tuple[str, str | None]]:
    """Each stretch of plain text, and the name of the column that follows it. A name is never evaluated."""
    try:
        parts = list(string.Formatter().parse(template))
    except ValueError as error:
        raise UQError(f"The prompt cannot be read: {brief(error)}.", _TEMPLATE_FORM) from error
    for _, name, form, conversion in parts:
        if name is not None and (form or conversion or not name.strip()):
            raise UQError(
                f"The prompt has braces that do not name a column, at {name!r:.40}.", _TEMPLATE_FORM
            )
    if all(name is None for _, name, _, _ in parts):
        raise UQError("The prompt names no column, so it would be the same for every row.", _TEMPLATE_FORM)
    return [(text, name and name.strip()) for text, name, _, _ in parts]


@dataclass(frozen=True)
class PromptPreprocessing(TextPreprocessing):
    """`prompt` is the template. Without one, a row's one text is the prompt. `columns` stand in for those that it names.

    `chat` is the markup before and after a user's message. A prompt of over `max_length` tokens is refused, never cut.
    """

    kind = "prompt"
    batch_size = 16

    prompt: str | None = None
    chat: tuple[str, ...] = ()
    decoding: Decoding = Decoding(1)  # noqa: RUF009

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.set_fields(self, chat=checks.as_tuple(self.chat), decoding=Decoding.of(self.decoding))
        if len(self.chat) not in (0, 2) or not all(isinstance(each, str) for each in self.chat):
            raise checks.invalid("chat", self.chat, "the texts before and after a message")
        if self.prompt is not None and not isinstance(self.prompt, str):
            raise checks.invalid("prompt", self.prompt, "a string")
        if self.max_length is None:
            raise checks.invalid("max_length", None, "a whole number")
        if len(self.columns) not in (0, len(self._names)):
            raise UQError(
                f"{len(self.columns)} text columns were named, and the prompt is made of {len(self._names)}.",
                "Name the columns in a template with --prompt (prompt=), such as '{context} {question}'.",
            )

    @cached_property
    def _parts(self) -> list[tuple[str, str | None]]:
        return parts_of("{text}" if self.prompt is None else self.prompt)

    @cached_property
    def _names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for _, name in self._parts if name))

    @property
    def read_columns(self) -> tuple[str, ...]:
        """The columns that fill the prompt. With none, the table's one column of text is taken."""
        return self.columns or (() if self.prompt is None else self._names)

    def examples_in(self, data: Any) -> list[EncodedText]:
        return self.encode(named_texts(data, self.read_columns, ignored=self.ignored, gaps=True)[0])

    def encode(self, texts: Texts) -> list[EncodedText]:
        """Row by row, so that the first one past the limit ends the work."""
        return [self._encoded(item, texts.place(at)) for at, item in enumerate(texts.items)]

    def _encoded(self, item: Sequence[str], place: str) -> EncodedText:
        cells, remedy = dict(zip(self._names, item, strict=True)), "Shorten it, or remove it."
        pieces = [piece for text, name in self._parts for piece in (text, cells[name] if name else "")]
        if (length := sum(map(len, pieces))) > MAX_TEXT_CHARACTERS:
            raise UQError(
                f"{place} makes a prompt of {length:,} characters, and the limit is {MAX_TEXT_CHARACTERS:,}.",
                remedy,
            )
        text = "".join(pieces)
        # Chat markup holds its own special tokens.
        ids = self.ids_of(text.strip().join(self.chat) if self.chat else text, place, marked=not self.chat)
        if not ids:
            raise UQError(f"{place} holds nothing that the tokenizer reads.", "Fill it, or remove it.")
        if len(ids) > (self.max_length or 0):
            raise UQError(
                f"{place} makes a prompt of {len(ids):,} tokens, and the limit is {self.max_length:,}.",
                f"{remedy} If the model takes more, convert it with --max-prompt-tokens (max_prompt_tokens=).",
            )
        array = np.array(ids, np.int32)
        return EncodedText(text, array, np.zeros_like(array), np.empty((0, 2), np.int32))

    def ids_of(self, text: str, place: str, marked: bool = False) -> list[int]:
        """With `marked`, the tokenizer adds its tokens for the start and the end."""
        backend = self.backend
        try:
            return backend.encode(text, add_special_tokens=marked).ids
        except Exception as error:  # The library has no class of its own for errors.
            raise UQError(
                f"{place} cannot be tokenised: {brief(error)}.", "Check that the text is valid Unicode."
            ) from error

    def text_of(self, rows: list[list[int]]) -> list[str]:
        """The text of each list of ids, without special tokens. The unknown token is `UNSPELT`, so that the gap shows."""
        unknown = self._unknown
        if unknown is None or not any(unknown in ids for ids in rows):
            return self.backend.decode_batch(rows)
        added = self.backend.get_added_tokens_decoder()
        left_out = {token for token, each in added.items() if each.special} - {unknown}
        texts = self.backend.decode_batch(
            [[each for each in ids if each not in left_out] for ids in rows], False
        )
        return [text.replace(self.backend.id_to_token(unknown), UNSPELT) for text in texts]

    @cached_property
    def _unknown(self) -> int | None:
        model = json.loads(self.tokenizer)["model"]
        token = (
            self.backend.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
        )
        return None if token in self.decoding.end else token

    def batch(self, examples: Sequence[EncodedText]) -> dict[str, Tensor]:
        start = (
            {DECODER_IDS: torch.tensor([self.decoding.start] * len(examples))} if self.decoding.start else {}
        )
        return super().batch(examples) | start

    def example(self) -> dict[str, Tensor]:
        """Two short prompts without the template, since a conversion keeps the logits of every position."""
        bare = replace(self, prompt=None, chat=(), columns=(), max_length=MAX_TEXT_CHARACTERS)
        vars(bare)["backend"] = self.backend
        short, long = bare.encode(Texts.of_list(EXAMPLE_TEXTS))
        kept = min(len(long.ids), self.max_length or 0)
        return self.batch(
            [replace(short, ids=short.ids[: max(kept - 2, 1)]), replace(long, ids=long.ids[:kept])]
        )

    def describe(self) -> str:
        prompt = (
            f"the prompt {self.prompt!r}"
            if self.prompt
            else f"prompts from {listing(map(repr, self.columns)) or 'a column of text'}"
        )
        return (
            f"{prompt}{' as a chat message' * bool(self.chat)}, of at most {self.max_length:,} tokens, "
            f"and greedy answers of at most {self.decoding.max_new_tokens:,}"
        )
