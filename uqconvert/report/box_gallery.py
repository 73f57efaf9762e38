"""Pictures of a detector's boxes, for the pages."""

from collections.abc import Mapping
from typing import Any

from PIL import Image

from uqconvert.data.boxes.data import BoxData
from uqconvert.engine.sampler import Sampler
from uqconvert.model.loop import each_batch
from uqconvert.model.predictor import Predictor
from uqconvert.report.box_drawing import drawn, picture_of

_SIDE = 400
_SHOWN, _MOST_SEARCHED = 8, 32
_LEAST_SHOWN = 0.2


def picture_for(record: Mapping[str, Any], data: BoxData) -> Image.Image:
    """For a row of `rank` or `drift`. A likely label error shows the model's box, and the label that it contradicts."""
    rows = [
        {"class": record.get("given"), "box": record.get("given_box")},
        {"class": record.get("suggested"), "box": record.get("box"), "confidence": record["score"]},
    ]
    picture = picture_of(data.image_at(record["index"]), data.preprocessing)
    return drawn(picture, [row for row in rows if row["box"]], _SIDE)


def least_sure(model: Predictor[Sampler], data: BoxData) -> tuple[list[tuple[float, str, Image.Image]], int]:
    """Of the first images, those whose boxes are least sure, with that uncertainty and a caption; and how many were searched."""
    data, calibration = (
        data.take(range(min(data.size, _MOST_SEARCHED))),
        model.calibration_for(model.request()),
    )

    def read(output: Any) -> list[tuple[float, int, Any]]:
        prediction = model.answer(output, calibration)
        scores = calibration.task.uncertainty(prediction).tolist()
        return list(zip(scores, output.positions, prediction.boxes or [], strict=True))

    found = [row for rows in each_batch(model, data, read, sites=calibration.sites) for row in rows if row[2]]
    cards = []
    for score, at, rows in sorted(found, reverse=True)[:_SHOWN]:
        shown = [row for row in rows if row["confidence"] >= _LEAST_SHOWN]
        caption = f"{len(rows)} boxes are listed, and {len(shown)} are drawn. Green ones are accepted."
        cards.append((score, caption, drawn(picture_of(data.image_at(at), data.preprocessing), shown, _SIDE)))
    return cards, data.size
