"""Run Whisper on segments: the encoder once, one step for the language and for silence, and then greedy decoding."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from uqconvert.checkpoints.libraries.transformers_models import library
from uqconvert.data.preprocessing.decoding import DECODER_IDS
from uqconvert.data.preprocessing.speech import SILENT, Segment, WhisperPreprocessing
from uqconvert.data.preprocessing.text import MASK
from uqconvert.engine.network import Network
from uqconvert.tasks.transcription.alignment import spoken_words
from uqconvert.tasks.transcription.heard import Heard
from uqconvert.tasks.words.decoded import Decoded, Tokens
from uqconvert.tasks.words.decoding import decode, forced, reference_loss

_SEGMENTS_AT_ONCE = 8
_LEAST = 1e-30


def heard_by_whisper(
    network: Network, segments: Sequence[Segment], known: WhisperPreprocessing, recordings: int
) -> Iterator[Heard]:
    size = max(recordings, _SEGMENTS_AT_ONCE)
    for some in (segments[at : at + size] for at in range(0, len(segments), size)):
        x = torch.stack([each.features for each in some])
        seconds = [round(each.end - each.start, 3) for each in some]
        tokens, start, log_speech, features = network.without_noise(
            partial(_transcribed, x=x, seconds=seconds, known=known)
        )
        draws = network.with_noise(partial(_forced, x=x, start=start, tokens=tokens, known=known))
        decoded = Decoded.of(tokens, known.text_of)
        is_empty = tokens.cut.new_tensor([not spoken_words(text) for text in decoded.text])
        yield Heard(decoded, list(draws), log_speech, is_empty, features, [each[:3] for each in some])


def _encoded(net: Any, x: Tensor) -> dict[str, Any]:
    states = net.get_encoder()(x)[0]
    return {"encoder_outputs": library().modeling_outputs.BaseModelOutput(last_hidden_state=states)}


def _opening(net: Any, encoded: dict[str, Any], known: WhisperPreprocessing) -> tuple[Tensor, Tensor]:
    """The tokens that start each transcript, [batch, some], and the log-probability that anyone speaks, [batch]."""
    states = encoded["encoder_outputs"][0]
    start = torch.tensor([known.decoding.start] * len(states), device=states.device)
    logits = net(**encoded, decoder_input_ids=start[:, :1], use_cache=False).logits[:, 0].float()
    if known.languages:
        languages = start.new_tensor(known.languages)
        start[:, 1] = languages[logits[:, languages].argmax(1)]
    others = (
        logits
        if known.no_speech is None
        else logits.index_fill(1, start.new_tensor([known.no_speech]), -torch.inf)
    )
    return start, others.logsumexp(1) - logits.logsumexp(1)


def _transcribed(
    net: Any, x: Tensor, seconds: Sequence[float], known: WhisperPreprocessing
) -> tuple[Tokens, Tensor, Tensor, Tensor]:
    start, log_speech = _opening(net, encoded := _encoded(net, x), known)
    # The rest of the window is padding, which would show only a segment's length.
    states = encoded["encoder_outputs"][0]
    counts = (max(round(len(states[0]) * each / (known.window or 1)), 1) for each in seconds)
    features = torch.stack([row[:count].float().mean(0) for row, count in zip(states, counts, strict=True)])
    # Whisper reads no mask, but `generate` warns without one.
    given = encoded | {DECODER_IDS: start, MASK: torch.ones_like(start)}
    return decode(net, given, known.decoding, partial(as_spoken, known)), start, log_speech, features


def _forced(net: Any, x: Tensor, start: Tensor, tokens: Tokens, known: WhisperPreprocessing) -> Tensor:
    return forced(
        net,
        _encoded(net, x) | {DECODER_IDS: start},
        tokens.ids,
        tokens.mask,
        known.decoding,
        partial(as_spoken, known),
    )


def as_spoken(known: WhisperPreprocessing, log_probs: Tensor, ids: Tensor) -> Tensor:
    """The log-probability of each of `ids`, [...], with no doubt about case or punctuation, which nobody can hear.

    A word's token counts in any case, among the tokens that are no punctuation. The end counts with all punctuation.
    """
    sounds = known.sounds.to(ids.device)
    sounds = F.pad(sounds, (0, max(log_probs.shape[-1] - len(sounds), 0)), value=SILENT)[
        : log_probs.shape[-1]
    ]
    own, probs = sounds[ids], log_probs.exp()
    same = probs.where(sounds == own[..., None], 0).sum(-1).clamp_min(_LEAST)
    found = torch.where(own == SILENT, same, same / (probs * (sounds != SILENT)).sum(-1).clamp_min(_LEAST))
    counts = (own != SILENT) | torch.isin(ids, ids.new_tensor(known.decoding.end))
    return found.clamp_max(1).log() * counts


def whisper_texts(net: Any, segments: Sequence[Segment], known: WhisperPreprocessing) -> list[str]:
    texts: list[str] = []
    for some in (segments[at : at + _SEGMENTS_AT_ONCE] for at in range(0, len(segments), _SEGMENTS_AT_ONCE)):
        tokens = _transcribed(net, torch.stack([each.features for each in some]), [0] * len(some), known)[0]
        texts += Decoded.of(tokens, known.text_of).text
    return texts


def whisper_loss(
    net: Any, segments: Sequence[Segment], texts: Sequence[str], known: WhisperPreprocessing
) -> Tensor:
    """[segments]: the negative log-likelihood of each text, for each of its tokens."""
    encoded = _encoded(net, torch.stack([each.features for each in segments]))
    with torch.no_grad():
        start = _opening(net, encoded, known)[0]
    return reference_loss(net, encoded | {DECODER_IDS: start}, list(map(known.ids_of, texts)), known.decoding)
