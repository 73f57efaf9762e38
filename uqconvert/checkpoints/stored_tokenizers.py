"""Turn a tokenizer into data that a file can hold, and check that the data gives the tokenizer's own ids."""

import json
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from uqconvert.checkpoints.libraries import transformers_models
from uqconvert.data.preprocessing.text import IDS, INPUT_NAMES, MASK, TYPES, TextPreprocessing, parsed
from uqconvert.data.text import read_text
from uqconvert.errors import UQError, brief

GIVE_TOKENIZER = (
    "Pass tokenizer= (--tokenizer): a transformers tokenizer, its folder or hub name, or a tokenizer.json."
)
NO_LIMIT = 10**9
_AWKWARD = (
    "A plain sentence, with Capitals and 1,234.5 numbers.",
    "  spaces  before,\tbetween\r\n\nand after ",
    "\u201cCurly\u201d quotes\u2014it\u2019s caf\u00e9, cafe\u0301, \u0130stanbul, \ufb01ne\u00a0and \uff26\uff55\uff4c\uff4c",
    "\u79c1\u306f\u6771\u4eac\u3078\u3002 \u0645\u0631\u062d\u0628\u0627 \u041c\u0438\u0440 \U0001f44d\U0001f3fd zero\u200bwidth \x00\x7f",
    "@user https://example.org/a?b=1 &amp; #tag " + "x" * 120,
)
# A longer limit is not reached in the check, which would take long.
_LONGEST_CHECKED = 2**14


class NoTokenizerError(UQError):
    """There is no tokenizer that can be stored."""


class OtherIdsError(UQError):
    """A tokenizer does more than its data says."""


def load_tokenizer(tokenizer: Any) -> Any:
    """The tokenizer that a hub name, a folder or a tokenizer.json stands for. An object is returned as it is."""
    if not isinstance(tokenizer, str | PathLike):
        return tokenizer
    path = Path(tokenizer).expanduser()
    if path.is_file() and not path.with_name("tokenizer_config.json").is_file():
        return parsed(read_text(path))
    source, revision = place_of_tokenizer(tokenizer)
    return published_tokenizer(source, revision=revision)


def place_of_tokenizer(tokenizer: str | PathLike[str]) -> tuple[str, str | None]:
    """The folder or the repository that a path or a hub name stands for, and any revision."""
    if (path := Path(tokenizer).expanduser()).exists():
        return str(path.parent if path.is_file() else path), None
    name, _, revision = str(tokenizer).removeprefix("hf-hub:").partition("@")
    return name, revision or None


def check_vocabulary(stored: TextPreprocessing, net: nn.Module) -> None:
    rows = max(
        (each.num_embeddings for each in net.modules() if isinstance(each, nn.Embedding)), default=NO_LIMIT
    )
    if (size := stored.backend.get_vocab_size(with_added_tokens=False)) > rows:
        raise UQError(
            f"The tokenizer has {size:,} tokens, but the network has embeddings for only {rows:,}.",
            "Pass the tokenizer that the network was trained with.",
        )


def published_tokenizer(source: str, **where: Any) -> Any:
    loader = transformers_models.library().AutoTokenizer
    try:
        found = loader.from_pretrained(source, trust_remote_code=False, **where)
    except Exception as error:  # The hub client and each tokenizer have their own kinds.
        raise NoTokenizerError(
            f"The tokenizer of {source} cannot be loaded: {brief(error, 100)}.", GIVE_TOKENIZER
        ) from error
    # With no files to read, transformers makes a tokenizer that knows only its special tokens.
    if len(found) <= len(found.all_special_ids) + 1 or not hasattr(found, "backend_tokenizer"):
        raise NoTokenizerError(f"{source} has no tokenizer that can be stored as data.", GIVE_TOKENIZER)
    return found


def as_data(tokenizer: Any, positions: int | None = None, pad_id: int | None = None) -> TextPreprocessing:
    """A tokenizer of transformers or of tokenizers as checked data, whose `backend` is a tokenizer again.

    `positions` is the most tokens that the network takes, and `pad_id` serves if the tokenizer names no padding.
    """
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    try:
        content = json.loads(backend.to_str())
    except Exception as error:  # Another kind of object, or one with a step that is Python code.
        raise NoTokenizerError(
            f"A {type(tokenizer).__name__} cannot be stored as data: {brief(error, 100)}.",
            "Pass a tokenizer of the tokenizers library with no custom steps, or a transformers one that is built on it.",
        ) from error
    settings = _bare_settings(backend) if backend is tokenizer else _library_settings(tokenizer)
    limits = [int(each) for each in (settings["max_length"], positions) if each and 0 < each < NO_LIMIT]
    pads = (settings["pad_id"], (backend.padding or {}).get("pad_id"), pad_id)
    settings["max_length"] = min(limits, default=None)
    settings["pad_id"] = next((pad for pad in pads if pad is not None), 0)
    text = json.dumps(content | {"padding": None, "truncation": None}, ensure_ascii=False)
    _check_ids(stored := TextPreprocessing(text, **settings), tokenizer)
    return stored


def _bare_settings(backend: Any) -> dict[str, Any]:
    truncation = backend.truncation or {}
    return {
        "inputs": INPUT_NAMES,
        "max_length": truncation.get("max_length"),
        "pad_id": None,
        "pad_type_id": (backend.padding or {}).get("pad_type_id", 0),
        "truncation_side": truncation.get("direction", "right"),
        "truncation": truncation.get("strategy", "longest_first"),
        "split_special_tokens": bool(backend.encode_special_tokens),
    }


def _library_settings(tokenizer: Any) -> dict[str, Any]:
    """Its backend keeps the padding and truncation of the latest call, which are no part of the tokenizer."""
    return {
        "inputs": INPUT_NAMES if TYPES in tokenizer.model_input_names else (IDS, MASK),
        "max_length": tokenizer.model_max_length,
        "pad_id": tokenizer.pad_token_id,
        "pad_type_id": tokenizer.pad_token_type_id,
        "truncation_side": tokenizer.truncation_side,
        "split_special_tokens": bool(tokenizer.split_special_tokens),
    }


def _check_ids(stored: TextPreprocessing, tokenizer: Any) -> None:
    for item in _awkward_texts(stored):
        try:
            ours = stored.encoded(item)
        except UQError:
            continue  # Such a text is refused when it comes, as one is by a vocabulary with no unknown token.
        found = {IDS: ours.ids.tolist(), TYPES: ours.types.tolist()}
        expected = _own_ids(tokenizer, item, stored)
        for name in (name for name in expected if name != MASK and expected[name] != found.get(name)):
            raise OtherIdsError(
                f"Stored as data, this {type(tokenizer).__name__} would give other {name} than it does itself, "
                f"for the text {ours.text!r:.60}.",
                "Put all its steps into its tokenizer.json, with no dropout, or tokenise the texts yourself and pass example_input=.",
            )


def _awkward_texts(stored: TextPreprocessing) -> Iterator[tuple[str, ...]]:
    backend = stored.backend
    added = [token.content for token in backend.get_added_tokens_decoder().values()]
    # A small vocabulary may know no word of the other texts.
    size = backend.get_vocab_size(with_added_tokens=False)
    known = backend.decode(list(range(size // 2, size, size // 100 + 1))) or "a"
    texts = [*_AWKWARD, known, known.upper(), f"a {' b '.join(added[:8] + added[-8:])}c"]
    yield from ((text,) for text in texts)
    yield from zip(texts, reversed(texts), strict=True)
    if stored.max_length is not None and stored.max_length <= _LONGEST_CHECKED:
        words = f"{known} {_AWKWARD[0]}".split()
        long = " ".join(words * (stored.max_length // len(words) + 1))
        yield from ((long,), (long, "a"), ("a", long), (long, f"a b {long}"))


def _own_ids(tokenizer: Any, item: tuple[str, ...], stored: TextPreprocessing) -> dict[str, list[int]]:
    """What the tokenizer sends to a network, unpadded. It is empty where there is nothing to compare."""
    if hasattr(tokenizer, "backend_tokenizer"):
        try:
            return dict(tokenizer(*item, truncation=bool(stored.max_length), max_length=stored.max_length))
        except Exception as error:  # Some want more than a text, such as each word's place on a page.
            raise NoTokenizerError(
                f"This {type(tokenizer).__name__} fails on plain text: {brief(error, 100)}.",
                "Tokenise the texts yourself, and pass example_input=.",
            ) from error
    try:
        found = tokenizer.encode(*item)
    except Exception:  # It may cut only one text of a pair, and the other is too long.
        return {}
    real = [at for at, kept in enumerate(found.attention_mask) if kept]
    if len(real) > (stored.max_length or NO_LIMIT):
        return {}  # The network's limit is lower than the tokenizer's.
    return {IDS: [found.ids[at] for at in real], TYPES: [found.type_ids[at] for at in real]}
