"""The task `generation`: decode one greedy answer, and let each draw score it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import Any, Self

import torch
from torch import Tensor, nn

from uqconvert.data.base import Data, DataSpec
from uqconvert.data.preprocessing import checks
from uqconvert.data.preprocessing.decoding import DECODER_IDS, MAX_NEW_TOKENS
from uqconvert.data.preprocessing.prompt import UNSPELT, PromptPreprocessing, parts_of
from uqconvert.data.preprocessing.text import IDS, MASK
from uqconvert.data.references import as_references, open_references
from uqconvert.data.tables import Table
from uqconvert.data.targets import Names
from uqconvert.data.text_data import holds_text
from uqconvert.data.text_sources import Texts
from uqconvert.decisions.scores import Scores
from uqconvert.engine.draws import LabelledDraws
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.network import Network
from uqconvert.errors import UQError
from uqconvert.messages import warn
from uqconvert.options import option
from uqconvert.tasks.generation.prompting import DEFAULT_NEW_TOKENS, DEFAULT_PROMPT_TOKENS, prompting_of
from uqconvert.tasks.words.decoded import Decoded, Tokens
from uqconvert.tasks.words.decoding import decode, forced, reference_loss
from uqconvert.tasks.words.task import DecodingTask, TextPrediction

_MANY_CUT = 0.2


@dataclass(frozen=True, kw_only=True)
class Generation(DecodingTask):
    """Its options make the preprocessing, which holds the prompt, the tokenizer and the settings of decoding."""

    name = "generation"
    implied_by = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "EncoderDecoderModel", "MTModel")
    output_axis = -1
    tunes_little = True
    words_follow_answer = True

    prompt: str | None = option(
        None, "For generation: a template over a table's columns, such as '{context}\\n\\n{question}'."
    )
    chat: bool = option(
        True, "For generation: send the prompt as a chat message, if the tokenizer has a template."
    )
    one_line: bool = option(False, "For generation: end an answer at its first line break.")
    max_new_tokens: int | None = option(
        None,
        f"For generation: a longer answer is cut and deferred. Default: {DEFAULT_NEW_TOKENS}.",
        at_least=1,
        at_most=MAX_NEW_TOKENS,
    )
    max_prompt_tokens: int | None = option(
        None,
        f"For generation: a longer prompt is refused. Default: at most {DEFAULT_PROMPT_TOKENS}.",
        at_least=4,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prompt is not None:
            parts_of(self.prompt)

    def preprocessing(
        self, source: nn.Module, given: Any, tokenizer: Any, text: str | Sequence[str] = ()
    ) -> PromptPreprocessing:
        if isinstance(given, PromptPreprocessing):
            return given
        if given is not None and not (isinstance(given, Mapping) and given.keys() <= {"ignored"}):
            raise UQError(
                "A model that writes text takes no settings for images, tables or classifiers.",
                "Use prompt, max_prompt_tokens and max_new_tokens.",
            )
        options = ("chat", "one_line", "max_prompt_tokens", "max_new_tokens")
        found = prompting_of(source, tokenizer, **{name: getattr(self, name) for name in options})
        # A shell passes \n on as two characters.
        prompt = self.prompt and (self.prompt if "\n" in self.prompt else self.prompt.replace("\\n", "\n"))
        return replace(found, prompt=prompt, columns=checks.as_tuple(text), **(given or {}))

    def open(self, data: Any, spec: DataSpec, split: str) -> Data | None:
        known = spec.preprocessing
        assert isinstance(known, PromptPreprocessing)
        if not (isinstance(data, Table | Texts) or holds_text(data)):
            return None
        if isinstance(data, list) and len(data) > 1 and all(isinstance(each, PathLike) for each in data):
            return None
        return open_references(data, spec, split, known.read_columns, known.encode, gaps=True)

    def draws(self, network: Network, inputs: Inputs) -> Iterator[Any]:
        known = inputs.preprocessing
        prompts = {"inputs": _prompts(inputs), "settings": known.decoding}
        tokens = network.without_noise(partial(decode, **prompts))
        yield _first_lines(tokens, known) if self.one_line else Decoded.of(tokens, known.text_of)
        yield from network.with_noise(partial(forced, ids=tokens.ids, mask=tokens.mask, **prompts))

    def training_loss(self, net: nn.Module, inputs: Inputs, targets: Any) -> Tensor:
        """The negative log-likelihood of the first reference, for each of its tokens."""
        known = inputs.preprocessing
        rows = [_tokens_of(as_references(each), known) for each in targets]
        return reference_loss(net, _prompts(inputs), rows, known.decoding)

    def scores(
        self, prediction: TextPrediction, targets: Any, tolerance: Any, confidences: Iterable[str]
    ) -> Scores:
        """A model can be sure of a word that it cannot spell, so such an answer is deferred too."""
        is_unspelt = prediction.cut.new_tensor([UNSPELT in text for text in prediction.text])
        found = super().scores(prediction, targets, tolerance, confidences)
        return replace(found, ambiguous=prediction.cut | is_unspelt)

    def calibrated(self, batches: Sequence[LabelledDraws], quiet: bool = False) -> Self:
        cut = torch.cat([self.answers(draws).cut for draws, _ in batches]).float().mean()
        if cut > _MANY_CUT and not quiet:
            warn(
                f"{cut:.0%} of the answers reach the length limit, so they are cut and deferred. Convert with a larger "
                "--max-new-tokens (max_new_tokens=) or, if the model never stops, with --one-line (one_line=True)."
            )
        return super().calibrated(batches, quiet)

    def columns(self, prediction: TextPrediction, names: Names) -> dict[str, list[Any]]:
        return {"cut": prediction.cut.tolist()} | super().columns(prediction, names)


def _first_lines(tokens: Tokens, known: PromptPreprocessing) -> Decoded:
    """The token that ends a line may write something first, such as a bracket, so it is read as well."""

    def detokenize(rows: list[list[int]]) -> list[str]:
        return [text.partition("\n")[0] for text in known.text_of(rows)]

    return replace(Decoded.of(tokens._replace(cut=torch.ones_like(tokens.cut)), detokenize), tokens=tokens)


def _tokens_of(references: Sequence[str], known: PromptPreprocessing) -> list[int]:
    """A reference that is too long is learnt as far as an answer may go, and without an end."""
    settings = known.decoding
    # Without chat markup, a decoder-only model's answer goes on from the prompt's last word.
    follows_word = not (settings.start or known.chat or (known.prompt or "").endswith((" ", "\n")))
    ids = known.ids_of(" " * follows_word + references[0], "A reference answer") if references else []
    return [*ids, *settings.end[:1]][: settings.max_new_tokens] or [settings.pad]


def _prompts(inputs: Inputs) -> dict[str, Tensor]:
    """As `model.preprocess` makes them, though a user's own tokenizer may have padded them on the other side."""
    given = dict(zip((IDS, MASK), inputs.args, strict=False)) | inputs.kwargs
    ids, known = given.get(IDS), inputs.preprocessing
    if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.is_floating_point():
        raise UQError("The input holds no batch of token ids.", "Make one with model.preprocess(rows).")
    mask = given.get(MASK, torch.ones_like(ids))
    if (longest := int(mask.sum(1).max())) > (known.max_length or 0):
        raise UQError(
            f"A prompt has {longest:,} tokens, and the limit is {known.max_length:,}.",
            "Shorten it. If the model takes more, convert it with max_prompt_tokens=.",
        )
    if start := known.decoding.start:
        return {IDS: ids, MASK: mask, DECODER_IDS: ids.new_tensor([start] * len(ids))}
    order = (mask != 0).long().argsort(dim=1, stable=True)[:, -longest:]
    return {IDS: ids.gather(1, order), MASK: mask.gather(1, order)}
