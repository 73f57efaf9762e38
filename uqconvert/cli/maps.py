"""A segmentation's maps, or a detector's boxes, as files."""

import math
from collections import Counter
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
from PIL import Image

from uqconvert.atomic import replacing
from uqconvert.errors import UQError
from uqconvert.model.uncertain import UncertainModel
from uqconvert.report.box_drawing import drawn, picture_of
from uqconvert.tasks.prediction import UNCERTAINTIES, Prediction, maps_in


class MapWriter:
    """For each image, its maps as arrays in one .npz file, and as pictures beside it. Or the image with its boxes."""

    def __init__(self, model: UncertainModel, folder: Path) -> None:
        if not ((task := model.task).has_masks or task.has_boxes):
            raise UQError(
                f"--maps is for segmentation and detection, and this is a {model.task.name} model.",
                "Leave it out.",
            )
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UQError(
                f"The folder {folder} cannot be made: {error.strerror}.", "Choose another."
            ) from error
        self.preprocessing = model.preprocessing
        self.folder, self.stems, self.classes = (
            folder,
            Counter[str](),
            2 if task.has_independent_labels else task.reader.classes,
        )

    @staticmethod
    def maps_of(prediction: Prediction) -> list[dict[str, Any]]:
        if prediction.boxes is not None:
            return [{"boxes": rows} for rows in prediction.boxes]
        return maps_in(prediction)

    def write(self, name: str, maps: dict[str, Any]) -> str:
        stem = Path(name).stem
        # Windows and macOS take names that differ in case for one file.
        self.stems[key := normalize("NFC", stem).casefold()] += 1
        stem += f"~{self.stems[key]}" if self.stems[key] > 1 else ""
        if "boxes" in maps:
            picture = drawn(picture_of(name, self.preprocessing), maps["boxes"])
            self._picture(f"{stem}.boxes.png", np.asarray(picture))
            return str(self.folder / f"{stem}.boxes.png")
        with replacing(self.folder / f"{stem}.npz") as temporary, temporary.open("wb") as file:
            np.savez_compressed(file, **maps)
        maps = {key: _side_by_side(values) for key, values in maps.items()}
        self._picture(f"{stem}.label.png", _label_colours(maps["label"]))
        for key in maps.keys() & UNCERTAINTIES:
            # White is the largest possible entropy. The root makes small values visible.
            share = np.sqrt(np.nan_to_num(maps[key] / math.log(self.classes), nan=1).clip(0, 1))
            self._picture(f"{stem}.{key}.png", (255 * share).astype(np.uint8))
        return str(self.folder / f"{stem}.npz")

    def _picture(self, name: str, pixels: np.ndarray) -> None:
        with replacing(self.folder / name) as temporary:
            Image.fromarray(pixels).save(temporary, "PNG")


def _side_by_side(maps: np.ndarray) -> np.ndarray:
    """The maps of overlapping labels, or the slices of a volume."""
    maps = np.atleast_2d(maps)
    return np.hstack(list(maps.reshape(-1, *maps.shape[-2:])))


def _label_colours(labels: np.ndarray) -> np.ndarray:
    return np.random.RandomState(0).randint(30, 256, (labels.max() + 1, 3)).astype(np.uint8)[labels]
