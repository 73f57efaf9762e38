"""A prediction as one plain record for each input, and a segmentation's maps as files."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from uqconvert.atomic import replacing
from uqconvert.errors import UQError
from uqconvert.inference.model import UncertainModel
from uqconvert.tasks.prediction import Prediction

_UNCERTAINTIES = ("entropy", "aleatoric", "epistemic")
_INTERVAL = 0.95


def records(model: UncertainModel, prediction: Prediction) -> list[dict[str, Any]]:
    columns = (
        _regression_columns(prediction) if prediction.probs is None else _class_columns(model, prediction)
    )
    columns |= _set_columns(model, prediction)
    if prediction.is_ood is not None:
        columns["is_ood"] = prediction.is_ood.tolist()
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _set_columns(model: UncertainModel, prediction: Prediction) -> dict[str, list[Any]]:
    found = prediction.prediction_set
    if isinstance(found, tuple):
        return {name: _by_input(end) for name, end in zip(("set_lower", "set_upper"), found, strict=True)}
    if found is None:
        return {}
    if model.task.name == "segmentation":
        return {"mean_set_size": found.sum(1).flatten(1).float().mean(1).tolist()}
    if model.task.name == "multilabel":
        return {"possible_classes": _names_where(model, found[:, 1])}
    return {"prediction_set": _names_where(model, found)}


def _name_of(model: UncertainModel, index: int) -> str:
    return model.class_names[index] if model.class_names else str(index)


def _names_where(model: UncertainModel, chosen: Tensor) -> list[list[str]]:
    return [[_name_of(model, index) for index in row.nonzero()[:, 0].tolist()] for row in chosen]


def _by_input(values: Tensor) -> list[Any]:
    return values.reshape(len(values), -1).squeeze(1).tolist()


def _regression_columns(prediction: Prediction) -> dict[str, list[Any]]:
    columns = {name: getattr(prediction, name) for name in ("mean", "variance", "aleatoric", "epistemic")}
    if getattr(prediction.distribution, "noise_known", True):
        columns["lower_95"], columns["upper_95"] = prediction.interval(_INTERVAL)
    else:
        del columns["variance"], columns["aleatoric"]
    return {name: _by_input(values) for name, values in columns.items()}


def _class_columns(model: UncertainModel, prediction: Prediction) -> dict[str, list[Any]]:
    figures = {name: getattr(prediction, name) for name in ("confidence", *_UNCERTAINTIES)}
    if model.task.name == "segmentation":
        return {name: values.flatten(1).mean(1).tolist() for name, values in figures.items()}
    if model.task.name == "multilabel":
        return {
            "classes": _names_where(model, prediction.label),
            "probs": prediction.probs.tolist(),
            **{name: figures[name].tolist() for name in _UNCERTAINTIES},
        }
    labels = prediction.label.tolist()
    return {
        "class": [_name_of(model, label) for label in labels],
        "label": labels,
        **{name: values.tolist() for name, values in figures.items()},
    }


class MapWriter:
    """For each image, its maps as arrays in one .npz file, and as pictures beside it."""

    def __init__(self, model: UncertainModel, folder: Path) -> None:
        if model.task.name != "segmentation":
            raise UQError(
                f"--maps is for segmentation, and this is a {model.task.name} model.", "Leave it out."
            )
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UQError(
                f"The folder {folder} cannot be made: {error.strerror}.", "Choose another."
            ) from error
        self.folder, self.stems = folder, Counter[str]()

    def write(self, name: str, prediction: Prediction, row: int) -> dict[str, str]:
        stem = Path(name).stem
        self.stems[stem] += 1
        stem += f"~{self.stems[stem]}" if self.stems[stem] > 1 else ""
        maps: dict[str, Tensor] = {
            key: getattr(prediction, key)[row].cpu() for key in ("label", "confidence", *_UNCERTAINTIES)
        }
        with replacing(self.folder / f"{stem}.npz") as temporary, temporary.open("wb") as file:
            np.savez_compressed(
                file, allow_pickle=False, **{key: values.numpy() for key, values in maps.items()}
            )
        self._picture(f"{stem}.label.png", _label_colours(maps["label"].numpy()))
        for key in _UNCERTAINTIES:
            # White is the largest possible entropy. The root makes small values visible.
            share = (maps[key] / math.log(prediction.probs.shape[1])).clamp(0, 1).sqrt()
            self._picture(f"{stem}.{key}.png", (255 * share).byte().numpy())
        return {"maps": str(self.folder / f"{stem}.npz")}

    def _picture(self, name: str, pixels: np.ndarray) -> None:
        with replacing(self.folder / name) as temporary:
            Image.fromarray(pixels).save(temporary, "PNG")


def _label_colours(labels: np.ndarray) -> np.ndarray:
    return np.random.RandomState(0).randint(30, 256, (labels.max() + 1, 3)).astype(np.uint8)[labels]
