"""The task `transcription`. Its answers are segments, and a prediction joins those of each recording."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby, pairwise
from operator import attrgetter
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from uqconvert.data.base import DataSpec
from uqconvert.data.preprocessing import Preprocessing
from uqconvert.data.preprocessing.speech import (
    CTCPreprocessing,
    Segment,
    SpeechPreprocessing,
    WhisperPreprocessing,
)
from uqconvert.data.references import as_references
from uqconvert.data.targets import Names
from uqconvert.decisions.guarantees import Guarantees
from uqconvert.decisions.policy import Policy
from uqconvert.decisions.scores import HEAD, Scores
from uqconvert.engine.draws import LabelledDraws
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.network import Network
from uqconvert.errors import UQError
from uqconvert.metrics import mean
from uqconvert.options import option, require_extra
from uqconvert.tasks.base import Task
from uqconvert.tasks.measures import finite_rows
from uqconvert.tasks.transcription import alignment
from uqconvert.tasks.transcription.ctc import ctc_loss, ctc_texts, heard_by_ctc, heard_in_batch
from uqconvert.tasks.transcription.heard import Heard
from uqconvert.tasks.transcription.settings import speech_preprocessing
from uqconvert.tasks.transcription.whisper import heard_by_whisper, whisper_loss, whisper_texts
from uqconvert.tasks.words.measures import TextMeasures
from uqconvert.tasks.words.task import Answers, DecodingTask, TextPrediction

_LEAST_SPEECH = 0.5


@dataclass(frozen=True, kw_only=True)
class Transcript(TextPrediction):
    """A row for each recording. Each of its `segments` is a dict of `start` and `end`, in seconds, `text`, `confidence` and `words`.

    A calibration adds each segment's `accepted`, `is_ood` and `ood_score`. A recording is `accepted` if all its
    segments are, and `is_ood` if all are.
    """

    # A row for each segment, with its features. Each recording's `rows` are among those, and one of them is `drawn`.
    parts: TextPrediction = field(repr=False)
    features: Tensor = field(repr=False)
    rows: Sequence[range] = field(default=(), repr=False)
    drawn: Tensor | None = field(default=None, repr=False)
    # Of a CTC model, [segments, frames]: the index of each letter in the vocabulary, and then blanks.
    tokens: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class TranscriptMeasures(TextMeasures):
    """`errors` and `reference_words` are of whole recordings."""

    by_example: ClassVar[Any] = (*TextMeasures.by_example, "errors", "reference_words")

    errors: Tensor | None = None
    reference_words: Tensor | None = None

    def summary(self) -> dict[str, float]:
        found = super().summary()
        if self.errors is None or self.reference_words is None or self.score is None:
            return found
        pooled = (self.errors.sum() / self.reference_words.sum().clamp_min(1)).item()
        return {"wer": mean(1 - self.score), "pooled_wer": pooled} | found


@dataclass(frozen=True, kw_only=True)
class Transcription(DecodingTask):
    """The loss of a segment is its word error rate, up to 1. Its `confidence` is the chance that this is at most a tenth.

    The segments of one recording are not independent, so the statistics see one of each recording, drawn at random.
    """

    name = "transcription"
    implied_by = ("WhisperForConditionalGeneration", "ForCTC")
    output_axis = -1
    has_own_features = True
    error_unit = "words, averaged over recordings,"
    tolerance_means: ClassVar[Any] = None
    default_tolerance = 0.1
    usual_confidence = "mean_log_probability"

    judge: str = option("wer", "What scores a transcript against its reference: wer or a registered judge.")
    language: str | None = option(
        None, "For Whisper: the language that is spoken, such as en. Default: detect it in each segment."
    )
    # A CTC model's blank token.
    blank: int | None = None

    @property
    def exported(self) -> tuple[str, ...]:  # type: ignore[override]
        return () if self.blank is None else ("tokens", "confidence", "epistemic")

    def preprocessing(
        self, source: nn.Module, given: Any, tokenizer: Any, text: str | Sequence[str] = ()
    ) -> SpeechPreprocessing:
        if text:
            raise UQError(
                "--text names a column of inputs, and this model's are recordings.",
                "Name the transcripts with --target.",
            )
        return speech_preprocessing(source, given, tokenizer, self.language)

    def for_preprocessing(
        self, net: nn.Module, preprocessing: Preprocessing | None
    ) -> tuple[Self, Preprocessing | None]:
        blank = preprocessing.blank if isinstance(preprocessing, CTCPreprocessing) else None
        return replace(self, blank=blank), preprocessing

    def open(self, data: Any, spec: DataSpec, split: str) -> None:
        """Transcripts are scored only after a pass over the data, which is too late to ask for a library."""
        if spec.wants_labels:
            require_extra("audio", "Scoring transcripts", "soundfile", "soxr", "rapidfuzz")

    def draws(self, network: Network, inputs: Inputs) -> Iterator[Heard]:
        known = inputs.preprocessing
        if isinstance(known, WhisperPreprocessing):
            return heard_by_whisper(network, known.segments_in(inputs), known, inputs.batch_size)
        if torch.compiler.is_exporting():
            if len(inputs.tensors()) > 1:
                raise UQError(
                    "A CTC export takes segments of one length, with no mask.",
                    f"Leave out example_input, or let it hold only {known.input_name}.",
                )
            return iter([heard_in_batch(network, known.features_in(inputs), known)])
        return heard_by_ctc(network, known.segments_in(inputs), known)

    def answers(self, draws: Iterable[Heard]) -> Answers:
        """The draws' scores of the transcripts, with one answer for each segment."""
        found = [self._answers(heard) for heard in draws]
        by_word = pad_sequence([row for each in found for row in each.word_log_probs.permute(1, 2, 0)], True)
        return Answers(
            [text for each in found for text in each.text],
            [words for each in found for words in each.words],
            torch.cat([each.log_probs for each in found], 1),
            by_word.permute(2, 0, 1),
            {name: torch.cat([each.confidences[name] for each in found]) for name in found[0].confidences},
            torch.cat([each.cut for each in found]),
        )

    def _answers(self, heard: Heard) -> Answers:
        found = super().answers([heard.decoded, *heard.forced])
        return replace(
            found,
            log_probs=found.log_probs + heard.log_speech,
            confidences={name: values + heard.log_speech for name, values in found.confidences.items()},
            cut=found.cut | heard.is_empty | (heard.log_speech.exp() < _LEAST_SPEECH),
        )

    def combine(self, draws: Iterable[Heard]) -> Transcript:
        heard = list(draws)
        features = torch.cat([each.features for each in heard])
        if not (places := [place for each in heard for place in each.places]):
            return self._without_text(heard[0])
        parts, rows = super().combine(heard), _rows_of(places)
        columns: dict[str, Any] = {"start": [each[1] for each in places], "end": [each[2] for each in places]}
        columns |= {"text": parts.text, "confidence": parts.confidence.tolist(), "words": parts.words}
        if heard[0].forced and parts.epistemic is not None:
            columns["epistemic"] = parts.epistemic.tolist()
        segments = [dict(zip(columns, each, strict=True)) for each in zip(*columns.values(), strict=True)]
        drawn = torch.tensor(
            [own[_drawn(places[own.start : own.stop])] for own in rows], device=features.device
        )

        def means(values: Tensor) -> Tensor:
            return torch.stack([values[own.start : own.stop].mean() for own in rows])

        assert parts.epistemic is not None
        return Transcript(
            text=[" ".join(filter(None, parts.text[own.start : own.stop])) for own in rows],
            words=[[word for at in own for word in parts.words[at]] for own in rows],
            segments=[segments[own.start : own.stop] for own in rows],
            confidence=means(parts.confidence),
            epistemic=means(parts.epistemic),
            cut=means(parts.cut.float()) > 0,
            log_odds=parts.log_odds[drawn],
            confidences={name: values[drawn] for name, values in parts.confidences.items()},
            parts=parts,
            features=features,
            rows=rows,
            drawn=drawn,
            tokens=None
            if self.blank is None
            else pad_sequence([each.decoded.tokens.ids[0] for each in heard], True, self.blank),
        )

    def _without_text(self, heard: Heard) -> Transcript:
        """For an export, whose rows are segments, and which has only tensors."""
        found = self._answers(heard)
        no_words = torch.zeros(len(heard.forced) or 1, 0, 0)
        parts = self.predicted(replace(found, text=[], words=[], word_log_probs=no_words))
        return Transcript(
            **vars(parts), parts=parts, features=heard.features, tokens=heard.decoded.tokens.ids
        )

    def right_words(self, words: Sequence[str], references: Sequence[str]) -> Sequence[bool | None]:
        return alignment.right_words(words, references[0] if references else "")

    def loss(self, prediction: Any, targets: Any, tolerance: float | None) -> Tensor:
        drawn, references = (
            prediction.drawn.tolist(),
            _references(prediction.parts.text, prediction.rows, targets),
        )
        scores = self._scores([prediction.parts.text[at] for at in drawn], [references[at] for at in drawn])
        return (1 - scores).float().to(prediction.cut.device)

    def scores(self, prediction: Any, targets: Any, tolerance: Any, confidences: Iterable[str]) -> Scores:
        drawn = slice(None) if prediction.drawn is None else prediction.drawn
        found = super().scores(prediction, targets, None, confidences)
        return replace(
            found, ambiguous=prediction.parts.cut[drawn], features={HEAD: prediction.features[drawn]}
        )

    def with_decisions(self, prediction: Any, policy: Policy) -> Any:
        if not prediction.rows:
            return prediction
        scores = super().scores(prediction.parts, None, None, policy.confidences)
        usable = self.is_finite(prediction.parts) & finite_rows(prediction.features)
        decision = policy.decide(replace(scores, features={HEAD: prediction.features}, usable=usable))
        found = {name: values for name, values in reversed(decision._asdict().items()) if values is not None}
        columns = {name: values.tolist() for name, values in found.items()}
        segments = [
            [
                segment | {name: columns[name][at] for name in columns}
                for at, segment in zip(own, each, strict=True)
            ]
            for own, each in zip(prediction.rows, prediction.segments, strict=True)
        ]
        # For booleans the least is whether all are true.
        least = {
            name: torch.stack([values[own.start : own.stop].amin() for own in prediction.rows])
            for name, values in found.items()
        }
        return replace(prediction, segments=segments, **least)

    def checked(self, guarantees: Guarantees) -> Guarantees:
        if guarantees.tolerance is not None:
            raise UQError(
                "For transcription, max_error limits the word error rate itself.", "Leave out tolerance."
            )
        return Task.checked(self, guarantees)

    def columns(self, prediction: Any, names: Names) -> dict[str, list[Any]]:
        return super().columns(prediction, names) | {"segments": prediction.segments}

    def measure(self, prediction: Any, targets: Any) -> TranscriptMeasures:
        """Every word counts, and the drawn segment of each recording stands for its answer."""
        references = None if targets is None else _references(prediction.parts.text, prediction.rows, targets)
        found, drawn = super().measure(prediction.parts, references), prediction.drawn.cpu()
        found = found.cpu().map(
            lambda name, values: values[drawn] if name in TextMeasures.by_example else values
        )
        owners = torch.tensor([row for row, own in enumerate(prediction.rows) for _ in own])
        counts = {}
        if targets is not None:
            pairs = [
                alignment.word_errors(text, _first(target))
                for text, target in zip(prediction.text, targets, strict=True)
            ]
            counts = dict(zip(("errors", "reference_words"), torch.tensor(pairs).T, strict=True))
        return TranscriptMeasures(**vars(found) | {"example": owners[found.example]}, **counts)

    def label_errors(self, prediction: TextPrediction, targets: Any, names: Names) -> dict[str, list[Any]]:
        return super().label_errors(prediction, targets, names) | {"given": list(map(_first, targets))}

    def calibrated(self, batches: Sequence[LabelledDraws], quiet: bool = False) -> Self:
        by_segment = []
        for draws, targets in batches:
            heard: Any = draws
            texts, places = (
                [text for each in heard for text in each.decoded.text],
                [at for each in heard for at in each.places],
            )
            references: Any = _references(texts, _rows_of(places), targets)
            by_segment.append(LabelledDraws(draws, references))
        return super().calibrated(by_segment, quiet)

    def training_loss(self, net: nn.Module, inputs: Inputs, targets: Any) -> Tensor:
        """Of one segment of each recording, whose part of the reference is found by transcribing them all."""
        texts, known = list(map(_first, targets)), inputs.preprocessing
        texts_of, loss_of = (whisper_texts, whisper_loss) if self.blank is None else (ctc_texts, ctc_loss)
        chosen: list[Segment] = []
        for row, group in groupby(known.segments_in(inputs), attrgetter("row")):
            segments, at = list(group), 0
            if len(segments) > 1:
                at = int(torch.randint(len(segments), ())) if torch.is_grad_enabled() else _drawn(segments)
                with torch.no_grad():
                    texts[row] = alignment.shares_of(texts[row], texts_of(net, segments, known))[at]
            chosen.append(segments[at])
        return loss_of(net, chosen, texts, known)


def _rows_of(places: Sequence[tuple[int, float, float]]) -> list[range]:
    """Which segments are each recording's."""
    counts = (len(list(group)) for _, group in groupby(place[0] for place in places))
    return [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]


def _drawn(places: Sequence[Sequence[Any]]) -> int:
    """One of a recording's segments at random. Their times are the seed, so it is the same in every batch."""
    return zlib.crc32(repr([place[1:3] for place in places]).encode()) % len(places)


def _first(target: Any) -> str:
    return next(iter(as_references(target)), "")


def _references(texts: Sequence[str], rows: Sequence[range], targets: Any) -> list[str]:
    """Each segment's part of its recording's reference."""
    pairs = zip(rows, map(_first, targets), strict=True)
    return [
        part
        for own, reference in pairs
        for part in alignment.shares_of(reference, texts[own.start : own.stop])
    ]
