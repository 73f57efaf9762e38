"""What turns a question and its passage into windows of tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from uqconvert.data.named_texts import named_texts
from uqconvert.data.preprocessing import checks
from uqconvert.data.preprocessing.text import EncodedText, TextPreprocessing
from uqconvert.data.preprocessing.windows import windows_at
from uqconvert.data.text_sources import Texts
from uqconvert.engine.graph.inputs import BatchOf
from uqconvert.errors import MAX_PASSAGE_TOKENS, UQError

# Models with BERT's 512 positions are trained on windows of 384 tokens, which overlap by 128.
_POSITIONS, _WINDOW, _OVERLAP = 512, 384, 128
_COLUMNS = ("question", "context")


class Window(NamedTuple):
    """A question with a part of its passage. Of the passage's tokens, it answers for its `local` ones."""

    tokens: EncodedText
    local: slice


@dataclass(frozen=True)
class Question:
    """`text` names it by both, since one question may be put to many passages.

    `tokens` are those of the question and the whole passage. The passage's are `within`.
    """

    text: str
    passage: str
    tokens: EncodedText
    within: slice


@dataclass(frozen=True)
class QuestionPreprocessing(TextPreprocessing):
    """`columns` are the question's and the passage's, and `max_length` is a window's. No passage is cut."""

    kind = "questions"
    batch_size = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.columns) != 2:
            raise checks.invalid("text columns", self.columns, "the question's and then the passage's")
        if self.max_length is None or self.padding_side != "right":
            raise UQError(
                "A model that answers questions must have a longest input, and take its padding on the right.",
                "Give the length with preprocessing={'max_length': N}.",
            )

    @classmethod
    def for_questions(cls, text: TextPreprocessing) -> Self:
        length = _WINDOW if text.max_length in (None, _POSITIONS) else text.max_length
        return cls.of_text(text, columns=text.columns or _COLUMNS, max_length=length)

    def without_columns(self) -> Self:
        return replace(self, columns=_COLUMNS, ignored=())

    @cached_property
    def pair_markup(self) -> tuple[int, ...]:
        """The ids that the tokenizer puts around a pair. The first of them is what ends the question."""
        found = self.backend.encode("a", "b")
        owners = found.sequence_ids
        after = max(at for at, owner in enumerate(owners) if owner == 0) + 1
        if owners[0] is not None or owners[after] is not None:
            raise UQError(
                "The tokenizer puts no token of its own before a question and after it, as BERT's does.",
                "Pass the tokenizer that the model was trained with, or use a model of BERT's kind.",
            )
        return found.ids[after], *(
            each for each, owner in zip(found.ids, owners, strict=True) if owner is None
        )

    def examples_in(self, data: Any) -> list[Any]:
        return self.encode(named_texts(data, self.columns)[0])

    def encode(self, texts: Texts) -> list[Any]:
        return [self._question(item, texts, at) for at, item in enumerate(texts.items)]

    def _question(self, item: tuple[str, ...], texts: Texts, at: int) -> Question:
        passage, bare = item[1], tuple(map(str.strip, item))
        (found,), most = self._encodings([bare], texts.source), (self.max_length or 0) * 3 // 4
        within = np.flatnonzero(np.array(found.sequence_ids) == 1)
        if not len(within):
            raise UQError(
                f"{texts.place(at)} has a passage that the tokenizer cannot read.", "Fill it, or remove it."
            )
        if within[0] > most:
            raise UQError(
                f"{texts.place(at)} has a question of {within[0]:,} tokens, and the limit is {most}.",
                "Shorten it. If it is the passage, name the question's column first: --text QUESTION --text PASSAGE.",
            )
        if len(within) > MAX_PASSAGE_TOKENS:
            raise UQError(
                f"{texts.place(at)} has a passage of {len(within):,} tokens, and the limit is {MAX_PASSAGE_TOKENS:,}.",
                "Split it.",
            )
        if found.sequence_ids[found.ids.index(self.pair_markup[0], 1)] == 0:
            separator = self.backend.id_to_token(self.pair_markup[0])
            raise UQError(
                f"{texts.place(at)} has {separator} in its question, which would end it.", "Remove that."
            )
        ids, types, offsets = (
            np.array(each, np.int32) for each in (found.ids, found.type_ids, found.offsets)
        )
        # An answer's characters are counted in the passage as it was given.
        offsets[within] += len(passage) - len(passage.lstrip())
        tokens = EncodedText(" | ".join(bare), ids, types, offsets)
        return Question(tokens.text, passage, tokens, slice(within[0], within[-1] + 1))

    def windows_of(self, question: Question) -> Iterator[Window]:
        """They start a fixed stride apart, as in the training of such models, so the last may be short."""
        whole, first, end = question.tokens, question.within.start, question.within.stop
        room = (self.max_length or 0) - (len(whole.ids) - (end - first))
        overlap = min(_OVERLAP, room // 2)
        starts = range(first, max(end - overlap, first + 1), room - overlap)
        layout = windows_at(starts, room, range(first, end), range(len(whole.ids)))
        for start, (kept, owned) in zip(starts, layout, strict=True):
            tokens = replace(whole, ids=whole.ids[kept], types=whole.types[kept], offsets=whole.offsets[kept])
            low, high = max(owned.start, first), min(owned.stop, end)
            yield Window(tokens, slice(low - start + first, high - start + first))

    def length(self, example: Any) -> int:
        return len(example.tokens.ids)

    def batch(self, examples: Sequence[Any]) -> dict[str, Tensor]:
        """The first window of each. The task makes the others from the examples."""
        return BatchOf(examples, **self.joined([next(self.windows_of(each)) for each in examples]))

    def joined(self, windows: Sequence[Window]) -> dict[str, Tensor]:
        return super().batch([each.tokens for each in windows])

    def example(self) -> dict[str, Tensor]:
        return self([("Who?", "She met him."), ("Who met him?", "She did, in the town where they lived.")])

    def describe(self) -> str:
        question, passage = self.columns
        return f"a question from {question!r} and its passage from {passage!r}, in windows of {self.max_length} tokens"
