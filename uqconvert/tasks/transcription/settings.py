"""Settle how a speech recogniser listens and writes: its audio settings, its tokens and its decoding."""

import re
from dataclasses import replace
from os import PathLike
from typing import Any

from uqconvert.checkpoints.audio_processors import GIVE_PROCESSOR, audio_settings, pretrained, reads_audio
from uqconvert.checkpoints.libraries.revisions import from_own_revision
from uqconvert.checkpoints.stored_tokenizers import as_data, place_of_tokenizer
from uqconvert.data.preprocessing.decoding import Decoding
from uqconvert.data.preprocessing.speech import CTCPreprocessing, SpeechPreprocessing, WhisperPreprocessing
from uqconvert.errors import UQError
from uqconvert.messages import listing

_LANGUAGE = re.compile(r"<\|([a-z]{2,3})\|>")
# The English models have one token fewer than the others, and were trained with no token for the language or the task.
_ENGLISH_VOCABULARY = 51864


def speech_preprocessing(net: Any, given: Any, tokenizer: Any, language: str | None) -> SpeechPreprocessing:
    """`given` and `tokenizer` are as for `convert`."""
    if isinstance(given, SpeechPreprocessing):
        return given
    config = getattr(net, "config", None)
    is_whisper = getattr(config, "model_type", None) == "whisper"
    if not reads_audio(net) or (getattr(config, "is_encoder_decoder", False) and not is_whisper):
        raise UQError(
            f"{type(net).__name__} is neither Whisper nor a CTC model of transformers.",
            "Use one of those for transcription, or another task.",
        )
    if language is not None and not is_whisper:
        raise UQError("language is for Whisper, and a CTC model writes only its own.", "Leave it out.")
    audio = audio_settings(net, given)

    def described(found: Any) -> SpeechPreprocessing:
        return _whisper(net, found, audio, language) if is_whisper else _ctc(net, found, audio)

    tokenizer = getattr(given, "tokenizer", None) if tokenizer is None else tokenizer
    if isinstance(tokenizer, str | PathLike):
        source, revision = place_of_tokenizer(tokenizer)
        tokenizer = pretrained("AutoTokenizer", source, "tokenizer", revision=revision)
    if tokenizer is not None:
        return described(tokenizer)
    return from_own_revision(
        net,
        "tokenizer",
        lambda revision: described(
            pretrained("AutoTokenizer", net.config.name_or_path, "tokenizer", revision=revision)
        ),
        GIVE_PROCESSOR,
    )


def _whisper(net: Any, tokenizer: Any, audio: dict[str, Any], language: str | None) -> WhisperPreprocessing:
    backend = (stored := as_data(tokenizer)).backend
    # With no files to read, transformers makes a tokenizer that knows only its special tokens.
    if len(tokens := backend.get_vocab()) <= len(backend.get_added_tokens_decoder()) + 1:
        raise UQError(
            f"This {type(tokenizer).__name__} has no vocabulary that can be stored as data.", GIVE_PROCESSOR
        )
    tokens = {text: token for text, token in tokens.items() if token < net.config.vocab_size}
    own = net.generation_config
    languages = {found[1]: token for text, token in tokens.items() if (found := _LANGUAGE.fullmatch(text))}
    if not getattr(own, "is_multilingual", net.config.vocab_size != _ENGLISH_VOCABULARY):
        languages = {}
    settings = Decoding.of_network(net, 1)
    start = [settings.start[0]]
    language = _code_of(language or getattr(own, "language", None), list(languages) or ["en"])
    if languages:
        start.append(languages[language] if language else min(languages.values()))
    start += [
        tokens[name] for name in ["<|transcribe|>"] * bool(languages) + ["<|notimestamps|>"] if name in tokens
    ]
    return WhisperPreprocessing(
        **audio,
        tokenizer=stored.tokenizer,
        decoding=replace(
            settings, start=tuple(start), max_new_tokens=net.config.max_target_positions - len(start)
        ),
        languages=() if language else tuple(sorted(languages.values())),
        no_speech=tokens.get("<|nospeech|>", tokens.get("<|nocaptions|>")),
    )


def _code_of(language: str | None, known: list[str]) -> str | None:
    """From a code, its token or its English name."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    if language is None:
        return None
    name = str(language).strip("<|>").lower()
    if (code := TO_LANGUAGE_CODE.get(name, name)) not in known:
        raise UQError(
            f"This Whisper model does not know the language {language!r}.",
            f"Use one of {listing(sorted(known), 100)}.",
        )
    return code


def _ctc(net: Any, tokenizer: Any, audio: dict[str, Any]) -> CTCPreprocessing:
    if not any(cls.__name__ == "Wav2Vec2CTCTokenizer" for cls in type(tokenizer).__mro__):
        raise UQError(
            f"A {type(tokenizer).__name__} does not spell words letter by letter.",
            "Use a CTC model that has a Wav2Vec2CTCTokenizer.",
        )
    texts = {token: text for text, token in tokenizer.get_vocab().items()}
    texts |= dict.fromkeys(tokenizer.all_special_ids, "") | {tokenizer.word_delimiter_token_id: " "}
    texts[tokenizer.unk_token_id] = ""
    vocabulary = (texts.get(token, "") for token in range(net.config.vocab_size))
    lowered = tuple(text.lower() if tokenizer.do_lower_case else text for text in vocabulary)
    return CTCPreprocessing(**audio, vocabulary=lowered, blank=tokenizer.pad_token_id)
