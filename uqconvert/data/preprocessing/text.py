"""What turns texts into a model's input. The tokenizer is data, which the `tokenizers` library reads."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from uqconvert.data.preprocessing import checks
from uqconvert.data.preprocessing.base import Preprocessing
from uqconvert.data.preprocessing.windows import Windows
from uqconvert.data.preprocessing.words import METASPACE, EarlierWords, Words
from uqconvert.data.text_sources import Texts, text_parts, unlabelled_texts
from uqconvert.errors import MAX_PADDED_TOKENS, MAX_TEXT_CHARACTERS, UQError, brief
from uqconvert.messages import listing, warn
from uqconvert.options import require_extra

IDS, TYPES, MASK = INPUT_NAMES = ("input_ids", "token_type_ids", "attention_mask")
_ASSET = "tokenizer.json"
_TEXTS_AT_ONCE = 1024
# Which text of a pair is cut, by the library's names.
_TRUNCATIONS = ("longest_first", "only_first", "only_second")
# A file holds these only where they are not the default, which is how the files that predate them read.
_OPTIONAL = ("fixed_length", "truncation", "split_special_tokens", "tagging")
EXAMPLE_TEXTS = ("A short text.", "This is a somewhat longer text, so that the other one is padded.")
# Not in the batch, which must stay a plain dict of tensors for exports, trainers and torch.save.
_examples_by_ids = WeakTensorKeyDictionary()


@dataclass(frozen=True)
class EncodedText:
    """One text or pair, unpadded. `offsets` is [tokens, 2]: the characters that each token stands for."""

    text: str
    ids: np.ndarray
    types: np.ndarray
    offsets: np.ndarray
    # Whether it was cut to the model's length.
    truncated: bool = False


@dataclass(frozen=True)
class TextPreprocessing(Preprocessing):
    """`tokenizer` is the content of a tokenizer.json. `columns` names a table's text, or the two of a pair.

    `ignored` are columns that hold neither a text nor a label. With `fixed_length`, every text is padded to `max_length`.
    With `split_special_tokens`, a text that spells a token such as [SEP] is read as any other text.
    With `tagging`, no text is cut: the model takes a long one in `windows`.
    """

    kind = "text"
    batch_size = 32

    tokenizer: str = field(repr=False)
    inputs: tuple[str, ...] = (IDS, MASK)
    max_length: int | None = None
    pad_id: int = 0
    pad_type_id: int = 0
    padding_side: Literal["left", "right"] = "right"
    truncation_side: Literal["left", "right"] = "right"
    columns: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    fixed_length: bool = False
    truncation: str = _TRUNCATIONS[0]
    split_special_tokens: bool = False
    tagging: bool = False

    def __post_init__(self) -> None:
        for name in ("inputs", "columns", "ignored"):
            checks.set_fields(self, **{name: checks.column_names(name, getattr(self, name))})
        if len(self.columns) > 2 or len(set(self.columns)) < len(self.columns):
            raise checks.invalid("text columns", self.columns, "one column, or two for a sentence pair")
        if IDS not in self.inputs or not all(name in INPUT_NAMES for name in self.inputs):
            raise checks.invalid("inputs", self.inputs, f"some of {listing(INPUT_NAMES)}")
        for name, least in (("max_length", 4), ("pad_id", 0), ("pad_type_id", 0)):
            value = getattr(self, name)
            if not (type(value) is int and least <= value < 2**31) and (name, value) != ("max_length", None):
                raise checks.invalid(name, value, f"a whole number of at least {least}")
        for name in ("padding_side", "truncation_side"):
            if getattr(self, name) not in ("left", "right"):
                raise checks.invalid(name, getattr(self, name), "left or right")
        if self.truncation not in _TRUNCATIONS:
            raise checks.invalid("truncation", self.truncation, f"one of {listing(_TRUNCATIONS)}")
        for name in ("split_special_tokens", "tagging"):
            if not isinstance(getattr(self, name), bool):
                raise checks.invalid(name, getattr(self, name), "true or false")
        if self.fixed_length not in (
            False,
            self.max_length is not None and self.max_length <= MAX_PADDED_TOKENS,
        ):
            raise checks.invalid(
                "max_length",
                self.max_length,
                f"at most {MAX_PADDED_TOKENS:,}, since every text is padded to it",
            )

    @classmethod
    def of(cls, settings: dict[str, Any], assets: Mapping[str, bytes]) -> Self:
        if _ASSET not in assets:
            raise UQError("The preprocessing of text has no tokenizer.", "Pass tokenizer= (--tokenizer).")
        return cls(
            **{**checks.known_settings(settings, cls), "tokenizer": assets[_ASSET].decode(errors="replace")}
        )

    @classmethod
    def of_text(cls, text: "TextPreprocessing", **changes: Any) -> Self:
        """With the tokenizer and the settings of `text`, for a kind that adds its own."""
        return cls(**{each.name: getattr(text, each.name) for each in fields(text)} | changes)

    def to_dict(self) -> dict[str, Any]:
        left_out = {
            "tokenizer",
            *(key for key in _OPTIONAL if getattr(self, key) == getattr(type(self), key)),
        }
        return {key: value for key, value in super().to_dict().items() if key not in left_out}

    def without_columns(self) -> Self:
        """Equal for any two that make the same input of a text, wherever they find it."""
        return replace(self, columns=(), ignored=())

    def assets(self) -> dict[str, bytes]:
        return {_ASSET: self.tokenizer.encode()}

    @cached_property
    def backend(self) -> Any:
        """The tokenizers library's object, which neither pads nor cuts."""
        backend = parsed(self.tokenizer)
        backend.encode_special_tokens = self.split_special_tokens
        backend.no_padding()
        # The library's truncation also builds every combination of the parts that it cuts off a pair.
        backend.no_truncation()
        return backend

    def __call__(self, texts: Any) -> dict[str, Tensor]:
        """A list of texts or of pairs, one text, a DataFrame or a file's Path, as one padded batch."""
        batch = self.batch(examples := self.examples_in([texts] if isinstance(texts, str) else texts))
        _examples_by_ids[batch[IDS]] = examples
        return batch

    def read(self, paths: Sequence[Path]) -> Iterator[tuple[str, EncodedText]]:
        for path in paths:
            for _, part in text_parts(path, self.columns):
                yield from ((each.text, each) for each in self.examples_in(part))

    def examples_in(self, data: Any) -> list[EncodedText]:
        return self.encode(unlabelled_texts(data, self.columns, self.ignored))

    def encode(self, texts: Texts) -> list[EncodedText]:
        encoded: list[EncodedText] = []
        for items in _runs(texts.items):
            for item, found in zip(items, self._encodings(items, texts.source), strict=True):
                kept = slice(None) if self.tagging else self._kept(found)
                if np.array(found.special_tokens_mask)[kept].all():
                    raise UQError(
                        f"{texts.place(len(encoded))} holds nothing that the tokenizer reads.",
                        "Fill it, or remove it.",
                    )
                if self.tagging and len(item) == 2 and not isinstance(self._kept(found), slice):
                    raise UQError(
                        f"{texts.place(len(encoded))} holds a pair of over {self.max_length} tokens, which cannot be tagged in full.",
                        "Shorten it, or give each text by itself.",
                    )
                each = _encoded(" | ".join(item), found, kept)
                encoded.append(self._with_empty_spaces(each) if self.tagging else each)
        if cut := [at for at, each in enumerate(encoded) if each.truncated]:
            warn(
                f"{len(cut)} of {len(encoded)} texts are longer than the model's {self.max_length} tokens, and were "
                f"cut ({texts.source}, {texts.unit} {listing([texts.rows[at] for at in cut], 5)})."
            )
        return encoded

    def encoded(self, item: tuple[str, ...]) -> EncodedText:
        """One text or pair, cut to `max_length` with no warning."""
        (found,) = self._encodings([item], "an example")
        return _encoded(" | ".join(item), found, self._kept(found))

    def _with_empty_spaces(self, text: EncodedText) -> EncodedText:
        """The mark before a word, where it is a token by itself, is often given the word's first character."""
        offsets = text.offsets.copy()
        for at in np.flatnonzero(text.ids == self.backend.token_to_id(METASPACE)):
            start, end = offsets[at]
            offsets[at] = end if text.text[start:end].isspace() else start
        return replace(text, offsets=offsets)

    def _encodings(self, items: Sequence[tuple[str, ...]], source: str) -> list[Any]:
        backend = self.backend
        try:
            if len(items) == 1:  # Waking the library's threads would take longer than the text does.
                return [backend.encode(*items[0])]
            return backend.encode_batch([item if len(item) == 2 else item[0] for item in items])
        except Exception as error:  # The library has no class of its own for errors.
            raise UQError(
                f"The tokenizer fails on {source}: {brief(error)}.", "Check that the texts are valid Unicode."
            ) from error

    def _kept(self, found: Any) -> np.ndarray | slice:
        """The tokens that fit `max_length`, as the library chooses them. By default the longer text of a pair is cut first."""
        if self.max_length is None or len(found) <= self.max_length:
            return slice(None)
        owners = np.array([-1 if owner is None else owner for owner in found.sequence_ids])
        kept = owners < 0
        room = max(self.max_length - int(kept.sum()), 0)
        texts = [np.flatnonzero(owners == text) for text in (0, 1)]
        spared, cut = sorted(texts, key=len)
        share = min(len(spared), room // 2)
        if self.truncation != "longest_first" and len(whole := texts[self.truncation == "only_first"]) < room:
            spared, cut, share = whole, texts[self.truncation == "only_second"], len(whole)
        for tokens, count in ((spared, share), (cut, room - share)):
            kept[(tokens if self.truncation_side == "right" else tokens[::-1])[:count]] = True
        return kept

    def length(self, example: EncodedText) -> int:
        return len(example.ids)

    def batch(self, examples: Sequence[EncodedText]) -> dict[str, Tensor]:
        columns = {
            IDS: ([each.ids for each in examples], self.pad_id),
            TYPES: ([each.types for each in examples], self.pad_type_id),
            MASK: ([np.ones_like(each.ids) for each in examples], 0),
        }
        return {name: self.padded(*columns[name]) for name in self.inputs}

    def padded(self, rows: Sequence[np.ndarray], value: int) -> Tensor:
        length = max([*map(len, rows), (self.max_length or 0) * self.fixed_length])
        batch = np.full((len(rows), length), value, np.int64)
        for own, row in zip(batch, rows, strict=True):
            start = length - len(row) if self.padding_side == "left" else 0
            own[start : start + len(row)] = row
        return torch.from_numpy(batch)

    def example(self) -> dict[str, Tensor]:
        return self.batch([self.encoded((text,)) for text in EXAMPLE_TEXTS])

    def word_starts(self, batch: Mapping[str, Any]) -> Tensor:
        """[batch, tokens]: the first token of each word."""
        return self._words.starts(batch[IDS], self._real(batch))

    def word_starts_of(self, texts: Sequence[EncodedText]) -> list[np.ndarray]:
        """As `word_starts`, for each unpadded text."""
        found = []
        for at in range(0, len(texts), _TEXTS_AT_ONCE):
            # One row, with a gap after each text, needs no padding.
            rows = [np.append(each.ids, -1) for each in texts[at : at + _TEXTS_AT_ONCE]]
            ids = torch.from_numpy(np.concatenate(rows))[None]
            starts = self._words.starts(ids, ids >= 0)[0].split([len(row) for row in rows])
            found += [each[:-1].numpy() for each in starts]
        return found

    def _real(self, batch: Mapping[str, Any]) -> Tensor:
        return batch[MASK] != 0 if batch.get(MASK) is not None else batch[IDS] != self.pad_id

    @cached_property
    def _words(self) -> Words | EarlierWords:
        return Words.of(self.backend) if self.tagging else EarlierWords.of(self.backend, self.pad_id)

    @cached_property
    def markup(self) -> tuple[int, int]:
        """How many special tokens open a text, and how many close it."""
        owners = self._encodings([EXAMPLE_TEXTS[:1]], "an example")[0].sequence_ids
        return (owners.index(0), owners[::-1].index(0)) if 0 in owners else (0, len(owners))

    def windows(self, batch: Mapping[str, Any]) -> Windows | None:
        """How to cut a batch that is too long for the network. It is None for any other."""
        ids, length = batch.get(IDS), self.max_length
        if not (
            self.tagging and length and isinstance(ids, Tensor) and ids.ndim == 2 and ids.shape[1] > length
        ):
            return None
        pads = {IDS: self.pad_id, TYPES: self.pad_type_id}
        return Windows.of(self._real(batch), length, self.markup, pads, self.padding_side)

    def describe(self) -> str:
        length = f"at most {self.max_length} tokens" if self.max_length else "any length"
        length = f"{self.max_length} tokens, padding included" if self.fixed_length else length
        if self.tagging and self.max_length:
            length = f"any length, in windows of {self.max_length} tokens"
        columns = f", from {' and '.join(map(repr, self.columns))}" if self.columns else ""
        return f"text of {length}, with a vocabulary of {self.backend.get_vocab_size():,}{columns}"


def examples_of(batch: Any) -> list[Any] | None:
    """The examples of a batch whose ids are the very tensor that a `TextPreprocessing` gave."""
    ids = batch.get(IDS) if isinstance(batch, Mapping) else None
    return _examples_by_ids.get(ids) if isinstance(ids, Tensor) else None


def parsed(content: str) -> Any:
    """The tokenizer that the content of a tokenizer.json describes."""
    require_extra("transformers", "A model that reads text", "tokenizers")
    from tokenizers import Tokenizer

    try:
        return Tokenizer.from_str(content)
    except Exception as error:  # The library has no class of its own for errors.
        raise UQError(
            f"The tokenizer cannot be read: {brief(error)}.",
            "Pass a valid tokenizer.json, or upgrade the tokenizers package.",
        ) from error


def _encoded(text: str, found: Any, kept: np.ndarray | slice) -> EncodedText:
    ids, types, offsets = (
        np.array(each, np.int32)[kept] for each in (found.ids, found.type_ids, found.offsets)
    )
    return EncodedText(text, ids, types, offsets, isinstance(kept, np.ndarray))


def _runs(items: Sequence[tuple[str, ...]]) -> Iterator[list[tuple[str, ...]]]:
    """The texts to tokenise together. Until they are cut, they take memory by their characters."""
    run: list[tuple[str, ...]] = []
    characters = 0
    for item in items:
        characters += (own := sum(map(len, item)))
        if run and (len(run) == _TEXTS_AT_ONCE or characters > MAX_TEXT_CHARACTERS):
            yield run
            run, characters = [], own
        run.append(item)
    yield run
