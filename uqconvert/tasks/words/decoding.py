"""Greedy decoding through the `generate` of transformers, and teacher forcing of the tokens that it wrote."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from uqconvert.checkpoints.libraries.transformers_models import library
from uqconvert.data.preprocessing.decoding import DECODER_IDS, Decoding
from uqconvert.data.preprocessing.text import IDS, MASK
from uqconvert.tasks.words.decoded import Tokens

# From the log-probabilities of all tokens, [..., vocabulary], and the written ones, [...], to what counts as theirs.
Scorer = Callable[[Tensor, Tensor], Tensor]


class _Recorder:
    """A logits processor that keeps two numbers of each step, where `output_logits` would keep the whole vocabulary's."""

    def __init__(self, settings: Decoding, scorer: Scorer | None) -> None:
        self.settings, self.scorer = settings, scorer
        self.log_probs: list[Tensor] = []
        self.entropy: list[Tensor] = []

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        logits = _allowed(logits[:, None], self.settings, is_first=not self.log_probs)[:, 0]
        log_probs = logits.log_softmax(1)
        self.log_probs.append(self.scorer(log_probs, logits.argmax(1)) if self.scorer else log_probs.amax(1))
        self.entropy.append(-log_probs.exp().mul_(log_probs).nansum(1))
        return logits


def decode(net: Any, inputs: Mapping[str, Any], settings: Decoding, scorer: Scorer | None = None) -> Tokens:
    """Write the likeliest token at each step. Only `settings` count, and none of the network's own.

    A decoder-only model's `inputs` are padded on the left. An encoder-decoder's have the `decoder_input_ids`
    that every answer starts with, [batch, some], and may have its `encoder_outputs`.
    """
    transformers, recorder = library(), _Recorder(settings, scorer)
    start = inputs[DECODER_IDS if net.config.is_encoder_decoder else IDS]
    # `generate` fills in what is left open from the network's own settings, so a shallow copy stands in with ours.
    net = copy.copy(net)
    net.generation_config = transformers.GenerationConfig(
        do_sample=False,
        num_beams=1,
        use_cache=True,
        max_new_tokens=settings.max_new_tokens,
        eos_token_id=list(settings.end) or None,
        pad_token_id=settings.pad,
        decoder_start_token_id=int(start[0, 0]) if net.config.is_encoder_decoder else None,
    )
    written = transformers.GenerationMixin.generate(
        net,
        **_encoded(net, inputs),
        generation_config=net.generation_config,
        logits_processor=transformers.LogitsProcessorList([recorder]),
    )
    ids = written[:, start.shape[1] :]
    ends = torch.isin(ids, ids.new_tensor(settings.end))
    kept = ends.cumsum(1) - ends.long() == 0
    log_probs, entropy = (
        torch.stack(steps[: ids.shape[1]], 1).where(kept, 0)
        for steps in (recorder.log_probs, recorder.entropy)
    )
    return Tokens(ids, log_probs, entropy, kept.sum(1), ~ends.any(1))


def forced(
    net: Any,
    inputs: Mapping[str, Any],
    ids: Tensor,
    mask: Tensor,
    settings: Decoding,
    scorer: Scorer | None = None,
) -> Tensor:
    """The log-probability of each of `ids`, [batch, tokens], given those before it, in one pass. It is 0 outside `mask`.

    `inputs` are as for `decode`, and `ids` are padded on the right.
    """
    count, taken = ids.shape[1], inspect.signature(net.forward).parameters
    name = DECODER_IDS if net.config.is_encoder_decoder else IDS
    arguments = {**_encoded(net, inputs), name: torch.cat([inputs[name], ids[:, :-1]], 1), "use_cache": False}
    if name == IDS:
        arguments[MASK] = F.pad(inputs[MASK], (0, count - 1), value=1)
        if "position_ids" in taken:  # As `generate` counts them, from the end of the padding.
            arguments["position_ids"] = (arguments[MASK].cumsum(1) - 1).clamp_min(0)
    if "logits_to_keep" in taken:
        arguments["logits_to_keep"] = count
    logits = _allowed(net(**arguments).logits[:, -count:].float(), settings, is_first=True)
    if scorer is not None:
        return scorer(logits.log_softmax(2), ids).where(mask, 0)
    return (logits.gather(2, ids[..., None])[..., 0] - logits.logsumexp(2)).where(mask, 0)


def reference_loss(
    net: Any, inputs: Mapping[str, Any], rows: Sequence[Sequence[int]], settings: Decoding
) -> Tensor:
    """[batch]: the negative log-likelihood of each row of token ids, for each of its tokens. `inputs` are as for `decode`."""
    device = inputs[DECODER_IDS if net.config.is_encoder_decoder else IDS].device
    ids = pad_sequence([torch.tensor(row) for row in rows], True, -1).to(device)
    # A reference may hold a token that decoding suppresses.
    settings, mask = replace(settings, suppressed=(), suppressed_at_first=()), ids >= 0
    return -forced(net, inputs, ids.where(mask, settings.pad), mask, settings).sum(1) / mask.sum(1)


def _encoded(net: Any, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
    """With the encoder's outputs. `generate` and `forward` would each call it in their own way, and so not share them."""
    if not net.config.is_encoder_decoder or "encoder_outputs" in inputs:
        return inputs
    read = {name: each for name, each in inputs.items() if name != DECODER_IDS}
    return {**inputs, "encoder_outputs": net.get_encoder()(**read, return_dict=True)}


def _allowed(logits: Tensor, settings: Decoding, is_first: bool) -> Tensor:
    """`logits`, [batch, steps, vocabulary], without the suppressed tokens. `is_first` says that they begin the answer."""
    at_first = settings.suppressed_at_first if is_first else ()
    if not settings.suppressed and not at_first:
        return logits
    barred = torch.zeros(logits.shape[1:], dtype=torch.bool)
    for steps, tokens in ((slice(None), settings.suppressed), (0, at_first)):
        barred[steps, [token for token in tokens if token < barred.shape[1]]] = True
    return logits.masked_fill(barred.to(logits.device), -math.inf)
