"""`Span`: the task of a model that points at the first and last token of its answer."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from uqconvert.data.base import Data, DataSpec
from uqconvert.data.preprocessing import Preprocessing, TextPreprocessing
from uqconvert.data.preprocessing.questions import QuestionPreprocessing
from uqconvert.data.references import as_references, open_references
from uqconvert.data.targets import Names
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.graph.rewriting import first_weight
from uqconvert.errors import UQError
from uqconvert.messages import note, warn
from uqconvert.options import option
from uqconvert.tasks.span.characters import NO_ANSWER, Cut, cut_from, spans_of
from uqconvert.tasks.span.choosing import Choice, choose
from uqconvert.tasks.span.windows import Ends, ends_of
from uqconvert.tasks.words.judging import WORD
from uqconvert.tasks.words.task import Answers, TextPrediction, TextTask

# Each looks as if the passage answered it. A model that was never taught to give no answer falls for all of them.
_PASSAGE = "The bridge over the river was built in 1862 by the town council. It cost 40,000 pounds, and is made of iron."
_NEAR_MISSES = (
    "When was the bridge destroyed?",
    "Who built the tunnel under the river?",
    "How much did the railway station cost?",
    "What is the church made of?",
)


@dataclass(frozen=True, kw_only=True)
class SpanPrediction(TextPrediction):
    """`start_token` and `end_token` are both 0 for no answer. `characters` has each answer's place in its passage."""

    start_token: Tensor
    end_token: Tensor
    characters: list[tuple[int | None, int | None]]


@dataclass(frozen=True, kw_only=True)
class Span(TextTask):
    name = "span"
    implied_by = ("ForQuestionAnswering",)
    confidences = ("expected_f1", "span_probability", "negative_entropy")
    tunes_little, scaling_pull = True, 4.0
    exported = ("start_token", "end_token", "confidence", "epistemic")

    max_answer_tokens: int = option(30, "For span: the longest answer.", at_least=1, at_most=512)
    unanswerable: bool | None = option(
        None, "For span: whether the model may give no answer. Default: if it was trained to."
    )

    @torch.no_grad()
    def for_preprocessing(
        self, net: nn.Module, preprocessing: Preprocessing | None
    ) -> tuple[Self, Preprocessing]:
        if not isinstance(preprocessing, TextPreprocessing):
            raise UQError(
                "A model that answers questions needs its tokenizer.", "Pass tokenizer= (--tokenizer)."
            )
        text = QuestionPreprocessing.for_questions(preprocessing)
        batch: Any = text([(question, _PASSAGE) for question in _NEAR_MISSES])
        inputs = Inputs.of(batch).to(first_weight(net).device, first_weight(net).dtype)
        ends = ends_of(net, replace(inputs, preprocessing=text, examples=batch.examples))
        if self.unanswerable is not None:
            return self, text
        declines = 2 * int((choose([ends], self.max_answer_tokens, True).start == 0).sum()) > len(
            _NEAR_MISSES
        )
        note(
            "The model was trained to give no answer where there is none. --no-unanswerable makes it always answer."
            if declines
            else "The model always gives an answer. If it was trained to give none at times, pass --unanswerable."
        )
        return replace(self, unanswerable=declines), text

    def open(self, data: Any, spec: DataSpec, split: str) -> Data:
        text = spec.preprocessing
        assert isinstance(text, QuestionPreprocessing)
        return open_references(data, spec, split, text.columns, text.encode)

    def run(self, net: nn.Module, inputs: Inputs) -> Ends:
        return ends_of(net, inputs)

    def training_loss(self, net: nn.Module, inputs: Inputs, targets: Any) -> Tensor:
        """The NLL of pointing at any place where a reference stands."""
        if inputs.examples is None:
            raise UQError("Bare tokens do not say where an answer stands.", "Pass model.preprocess(rows).")
        losses = []
        for question, target, ends in zip(
            inputs.examples, targets, ends_of(net, inputs).log_probs, strict=True
        ):
            spans = spans_of(question, references) if (references := as_references(target)) else [(0, 0)]
            if not spans:
                warn(
                    "Some reference answers do not stand in their passage, so the loss leaves those questions out."
                )
            if not references and not self.unanswerable:
                warn(
                    "Some questions have no answer, and this model always gives one. Convert it with --unanswerable."
                )
            firsts, lasts = torch.tensor(spans, dtype=torch.long).view(-1, 2).T.to(ends.device)
            losses.append(-(ends[firsts, 0] + ends[lasts, 1]).logsumexp(0) if spans else 0 * ends[0, 0])
        return torch.stack(losses)

    def answers(self, draws: Iterable[Ends]) -> Answers:
        return self._read(list(draws))[0]

    def _read(self, draws: list[Ends]) -> tuple[Answers, Choice, list[Cut]]:
        choice = choose(draws, self.max_answer_tokens, bool(self.unanswerable))
        # An export gives tokens, and no text.
        cuts = [] if torch.compiler.is_exporting() else _cuts(draws[0], choice)
        by_word = choice.inside.new_ones(
            len(draws), len(cuts), max((len(cut.words) for cut in cuts), default=0)
        )
        for row, cut in enumerate(cuts):
            by_word[:, row, : len(cut.tokens)] = choice.inside[
                :, row, torch.tensor(cut.tokens).long().to(by_word.device)
            ]
        texts, words = [cut.text for cut in cuts], [cut.words for cut in cuts]
        log_probs, by_word = (each.clamp(1e-30, 1.0).log() for each in (choice.expected_f1, by_word))
        return Answers(texts, words, log_probs, by_word, choice.confidences, draws[0].too_long), choice, cuts

    def combine(self, draws: Iterable[Ends]) -> SpanPrediction:
        answers, choice, cuts = self._read(list(draws))
        return SpanPrediction(
            **vars(self.predicted(answers)),
            start_token=choice.start,
            end_token=choice.end,
            characters=[(cut.start, cut.end) for cut in cuts],
        )

    def columns(self, prediction: Any, names: Names) -> dict[str, list[Any]]:
        starts, ends = map(list, zip(*prediction.characters, strict=True))
        found = super().columns(prediction, names)
        return {"text": found["text"], "start": starts, "end": ends} | found


def _cuts(ends: Ends, choice: Choice) -> list[Cut]:
    """Bare tokens have no passage to cut from, so their answer is decoded."""
    cuts = []
    for row, (first, last) in enumerate(zip(choice.start.tolist(), choice.end.tolist(), strict=True)):
        if not first:
            cuts.append(NO_ANSWER)
        elif ends.questions is not None:
            cuts.append(cut_from(ends.questions[row], first, last))
        else:
            ids, decode = ends.ids[row, first : last + 1].tolist(), ends.preprocessing.backend.decode
            counts = [len(WORD.findall(decode(ids[: at + 1]))) for at in range(len(ids))]
            words = WORD.findall(text := decode(ids).strip())
            tokens = [
                next(at for at, count in enumerate(counts) if count > word) for word in range(len(words))
            ]
            cuts.append(Cut(text, None, None, words, tokens))
    return cuts
