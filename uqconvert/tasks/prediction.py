"""What a network's draws combine into."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from uqconvert.data.preprocessing.base import Preprocessing
from uqconvert.data.preprocessing.text import EncodedText, TextPreprocessing
from uqconvert.decisions.results import for_json
from uqconvert.errors import UQError
from uqconvert.messages import warn

Record = dict[str, Any]
UNCERTAINTIES = ("entropy", "aleatoric", "epistemic")
# A word whose chance of being right is lower is marked for the reader.
DOUBTFUL = 0.8


class Distribution(Protocol):
    """A regression model's predictive distribution."""

    def interval(self, level: float) -> tuple[Tensor, Tensor]: ...

    def log_prob(self, targets: Tensor) -> Tensor: ...


class Context(NamedTuple):
    """What a prediction's rows need beside its tensors. For texts, `examples` are those that `batch` was made of."""

    task: Any
    class_names: tuple[str, ...] | None
    preprocessing: Preprocessing | None
    batch: Any = None
    examples: Sequence[Any] | None = None


@dataclass(frozen=True)
class Prediction:
    """The result of every method. A field that does not apply to the task is None.

    For classes, `entropy` = `aleatoric` (expected entropy) + `epistemic` (mutual information), in nats,
    and `disagreement` is the share of pairs of draws that name different classes. For regression,
    `variance` = `aleatoric` + `epistemic`. A source without views has one draw, so `epistemic` is None.

    `calibrate` adds the decisions: `ood_score` (larger is more unfamiliar) with its flag `is_ood`, `prediction_set`,
    `accepted` if it was given a `max_error`, and for segmentation `ood_map`.

        p = model.predict(x)
        print(p.label[p.accepted], p.confidence[~p.accepted])
    """

    aleatoric: Tensor | None = None
    epistemic: Tensor | None = None
    probs: Tensor | None = None
    log_probs: Tensor | None = None
    entropy: Tensor | None = None
    label: Tensor | None = None
    confidence: Tensor | None = None
    disagreement: Tensor | None = None
    mean: Tensor | None = None
    variance: Tensor | None = None
    covariance: Tensor | None = None
    distribution: Distribution | None = None
    energy: Tensor | None = None
    is_ood: Tensor | None = None
    prediction_set: Tensor | tuple[Tensor, Tensor] | None = None
    ood_score: Tensor | None = None
    ood_map: Tensor | None = None
    accepted: Tensor | None = None
    # For tokens: those that count, which leaves out padding and, with a tokenizer, the insides of words.
    mask: Tensor | None = None
    # With `mean_draws`: how many draws each input took.
    draws: Tensor | None = None
    # For answers that are text: each input's answer, and its words with their confidences.
    text: list[str] | None = None
    words: list[list[dict[str, Any]]] | None = None
    # For transcription: each recording's segments, with their times, texts and decisions.
    segments: list[list[dict[str, Any]]] | None = None
    # For detection: each image's boxes.
    boxes: list[list[dict[str, Any]]] | None = None
    _context: Context | None = field(default=None, kw_only=True, repr=False, compare=False)

    def to_records(self) -> list[Record]:
        """A dict for each input, as `uqconvert predict --json` prints it, with None for NaN and infinity.

        A text's `input`, `truncated` and `entities` need the very batch that `model.preprocess` gave.
        Other inputs have no name here, and so no `input`.
        """
        if (context := self._context) is None:
            raise UQError("This prediction does not know its model.", "Use one that model.predict returns.")
        records = records_in(self, context)
        if context.examples is not None:
            pairs = zip(context.examples, records, strict=True)
            records = [{"input": example.text} | record for example, record in pairs]
        elif isinstance(context.preprocessing, TextPreprocessing):
            warn(
                "The rows have no input, truncated or entities. For those, predict on model.preprocess(texts) as it is."
            )
        return for_json(records)

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The lower and upper ends of the central interval that holds `level` of the probability."""
        if self.distribution is None:
            raise UQError(
                "Only a regression model has intervals.", "Use probs, or convert with task='regression'."
            )
        return self.distribution.interval(level)


@dataclass(frozen=True, kw_only=True)
class ClassPrediction(Prediction):
    aleatoric: Tensor = field(kw_only=False)
    epistemic: Tensor = field(kw_only=False)
    probs: Tensor = field()
    log_probs: Tensor = field()
    entropy: Tensor = field()
    label: Tensor = field()
    confidence: Tensor = field()
    disagreement: Tensor = field()
    energy: Tensor = field()


@dataclass(frozen=True, kw_only=True)
class RegressionPrediction(Prediction):
    aleatoric: Tensor = field(kw_only=False)
    epistemic: Tensor = field(kw_only=False)
    mean: Tensor = field()
    variance: Tensor = field()
    distribution: Distribution = field()


def concatenated(parts: Sequence[Prediction]) -> Prediction:
    """The predictions for several batches as that for one."""
    found = {
        name: [vars(each)[name] for each in parts]
        for name, value in vars(parts[0]).items()
        if value is not None and name != "_context"
    }
    if not all(isinstance(values[0], Tensor) for values in found.values()):
        raise UQError(
            "Inputs of different lengths give this model no single prediction.", "Pass one at a time."
        )
    joined: dict[str, Any] = {name: torch.cat(values) for name, values in found.items()}
    return replace(parts[0], **joined)


def records_in(prediction: Prediction, context: Context) -> list[Record]:
    """The row of each input. The decision comes first, then the answer and its uncertainty."""
    first, last = (
        {name: values.tolist() for name, values in present(prediction, *names).items()}
        for names in (("accepted", "is_ood"), ("ood_score", "draws"))
    )
    task, names = context.task, context.class_names
    examples: Sequence[Any] = context.examples or (None,)
    is_never_cut = task.has_words or getattr(context.preprocessing, "tagging", False)
    if isinstance(examples[0], EncodedText) and not is_never_cut:
        last["truncated"] = [each.truncated for each in examples]
    found = task.found_in(prediction, names, context.batch, examples)
    return as_records(first | found | task.columns(prediction, names) | last)


def as_records(columns: dict[str, list[Any]]) -> list[Record]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def maps_in(prediction: Prediction) -> list[dict[str, Any]]:
    """For each image of a prediction of masks, its maps as NumPy arrays."""
    maps = present(prediction, "label", "confidence", *UNCERTAINTIES, "ood_map")
    return as_records({name: list(values.cpu().numpy()) for name, values in maps.items()})


def present(prediction: Prediction, *names: str) -> dict[str, Tensor]:
    """The fields of `prediction` with these names that are not None."""
    return {name: values for name in names if (values := getattr(prediction, name)) is not None}
