"""Inputs as pictures or texts, each with a caption."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from uqconvert.data.base import Data
from uqconvert.data.boxes.data import BoxData
from uqconvert.data.preprocessing import ImagePreprocessing
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.sampler import Sampler
from uqconvert.evaluation.records import Record
from uqconvert.model.loop import batch_size_for
from uqconvert.model.predictor import Predictor
from uqconvert.report.box_gallery import least_sure, picture_for

_SHOWN, _MOST_SEARCHED, _SIDE = 8, 512, 160
_MOST_PICTURES = 500


@dataclass(frozen=True)
class Card:
    score: float | None
    caption: str
    pictures: list[Image.Image]
    name: str = ""
    # Boxes and their labels could not be read in a thumbnail.
    is_large: bool = False


def cards_of(records: Sequence[Record], model: Predictor[Sampler] | None, data: Data | None) -> list[Card]:
    """For what `rank` lists. Only images have pictures, and only with the model and its data."""
    preprocessing = None if model is None else model.preprocessing
    cards: list[Card] = []
    for record in records:
        pictures, name = [], record["input"] or f"Input {record['index']}"
        if isinstance(preprocessing, ImagePreprocessing) and data is not None and len(cards) < _MOST_PICTURES:
            ((x, _),) = data.at([record["index"]]).batches(1)
            pictures = [_picture(_pixels(preprocessing, Inputs.of(x).tensors()[0][0]))]
            name = "/".join(Path(name).parts[-2:])
        elif isinstance(data, BoxData) and len(cards) < _MOST_PICTURES:
            pictures, name = [picture_for(record, data)], Path(name).name
        cards.append(Card(record["score"], _said(record), pictures, name, is_large=isinstance(data, BoxData)))
    return cards


def _said(record: Record) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, list):
            return ", ".join(map(shown, value)) or "nothing"
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    if "fault" in record:
        return (
            f"{record['fault']}: the model sees {record['suggested']} in the orange box"
            if record["fault"]
            else ""
        )
    if "given" in record:
        word = f"{record['word']} is " if "word" in record else ""
        return f"{word}labelled {shown(record['given'])}; the model says {shown(record['suggested'])}"
    answer = next((shown(record[key]) for key in ("class", "classes", "mean", "text") if key in record), "")
    return answer + (f" ({record['confidence']:.0%})" if answer and record.get("confidence") else "")


def most_uncertain(model: Predictor[Sampler], data: Data) -> tuple[list[Card], int]:
    """The cards with the most epistemic uncertainty, or else entropy, and the number of inputs searched. Only images have pictures."""
    if isinstance(data, BoxData):
        found, searched = least_sure(model, data)
        return [Card(score, caption, [picture], is_large=True) for score, caption, picture in found], searched
    if not isinstance(model.preprocessing, ImagePreprocessing) or not model.task.has_classes:
        return [], 0
    cards: list[Card] = []
    searched = 0
    for x, y in data.batches(batch_size_for(model), shuffle=True):
        prediction, images = model.predict(x), Inputs.of(x).tensors()[0]
        spread = prediction.aleatoric if prediction.epistemic is None else prediction.epistemic
        assert spread is not None
        scores = spread.reshape(len(images), -1).mean(1)
        for row in scores.topk(min(_SHOWN, len(scores))).indices.tolist():
            maps = [_picture(_stretched(spread[row]))] if spread.ndim == 3 else []
            pictures = [_picture(_pixels(model.preprocessing, images[row])), *maps]
            cards.append(Card(scores[row].item(), _caption(model, prediction, row, y), pictures))
        cards = heapq.nlargest(_SHOWN, cards, key=lambda card: card.score or 0)
        if (searched := searched + len(images)) >= _MOST_SEARCHED:
            break
    return cards, searched


def _caption(model: Predictor[Sampler], prediction: Any, row: int, targets: Tensor | None) -> str:
    if prediction.label.ndim > 1:
        return ""
    names = model.class_names or range(max(model.task.outputs, 2))
    said = f"{names[int(prediction.label[row])]} ({prediction.confidence[row]:.0%})"
    return (
        said
        if targets is None or targets[row].numel() > 1
        else f"{said}; labelled {names[int(targets[row])]}"
    )


def _pixels(preprocessing: ImagePreprocessing, image: Tensor) -> Tensor:
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (preprocessing.mean, preprocessing.std))
    pixels = image.cpu() * std + mean
    pixels = pixels.flip(0) if preprocessing.channel_order == "bgr" else pixels
    # A scan may use a small part of its range, or go far past that of a picture.
    low, high = pixels.aminmax()
    pixels = pixels if low > -0.1 and 0.1 < high < 1.1 else (pixels - low) / (high - low).clamp_min(1e-12)
    return pixels[:3].permute(1, 2, 0) if len(pixels) > 2 else pixels[0]


def _stretched(values: Tensor) -> Tensor:
    return (values / values.max().clamp_min(1e-12)).sqrt().cpu()


def _picture(values: Tensor) -> Image.Image:
    picture = Image.fromarray((255 * values.clamp(0, 1)).round().byte().numpy())
    picture.thumbnail((_SIDE, _SIDE))
    return picture
