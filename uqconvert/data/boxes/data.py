"""Images of any size as batches, each with its `TrueBoxes`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader

from uqconvert.data.base import Batch, DataSpec, IndexedData, Pass, runs_of
from uqconvert.data.boxes.annotations import CROWD, Annotations, TrueBoxes, true_boxes, turned, within
from uqconvert.data.boxes.coco import find_coco, finder_for, parsed, read_coco
from uqconvert.data.boxes.headers import Header
from uqconvert.data.boxes.voc import read_voc
from uqconvert.data.boxes.yolo import SETTINGS, read_yolo, yolo_images
from uqconvert.data.folders import choose_split, split_folders, subfolder
from uqconvert.data.images import (
    UnreadableImage,
    find_images,
    folder_contents,
    is_input_name,
    warn_unreadable,
)
from uqconvert.data.prefetching import default_threads, map_ahead, pinned
from uqconvert.data.preprocessing.detection import DetectionPreprocessing
from uqconvert.errors import UQError, brief

# From a row to its image, and to its objects if it has labels.
_Source = Callable[[int], tuple[Any, Any]]
_TARGET = 'Give each image a dict with "boxes" (x0, y0, x1, y1 in its pixels) and "labels" (class indices).'


class BoxData(IndexedData):
    """`paths` are the images' files, if they have any. With `background_first`, no object can have the class 0.

    `listed` has each image's place in the file of labels, if that has another order.
    """

    def __init__(
        self,
        source: _Source,
        count: int,
        spec: DataSpec,
        paths: Sequence[Path] = (),
        background_first: bool = False,
        listed: Sequence[int] = (),
    ) -> None:
        super().__init__(spec, count > 0 and source(0)[1] is not None, count)
        assert isinstance(spec.preprocessing, DetectionPreprocessing)
        self._source, self._paths, self._prepare, self._name = source, paths, spec.preprocessing, spec.name
        self._reported: set[int] = set()
        self._listed = listed
        self._background_first, self._device = background_first, spec.device

    def how_to_label(self) -> str:
        return "Give a COCO, YOLO or VOC folder with its files of labels, or pairs of image and target."

    def name_of(self, position: int) -> str | None:
        return str(self._paths[int(self._rows[position])]) if self._paths else None

    def listed_at(self) -> Sequence[int] | slice:
        return self._listed or slice(None)

    def take(self, indices: Sequence[int] | Tensor) -> Self:
        subset = super().take(indices)
        subset._listed = ()
        return subset

    def image_at(self, position: int) -> Any:
        return self._source(int(self._rows[position]))[0]

    def numbered(self, batch_size: int, turns: slice = slice(None)) -> Iterator[tuple[Sequence[int], Batch]]:
        """Images of varying size come one at a time, so that none is padded."""
        unreadable: dict[int, UnreadableImage] = {}
        runs = runs_of(self.size, batch_size if self._prepare.has_one_size else 1)[turns]
        planned = [[(row, False) for row in self._rows[run.start : run.stop].tolist()] for run in runs]
        for run, own, batch in zip(runs, planned, self._batches(planned, 0, unreadable), strict=True):
            yield [at for at, (row, _) in zip(run, own, strict=True) if row not in unreadable], batch
        self._report(unreadable)

    def _read(self, how: Pass) -> Iterator[Batch]:
        """The only augmentation is a flip, since a shift would cut objects."""
        generator, unreadable = torch.Generator().manual_seed(how.seed), dict[int, UnreadableImage]()
        planned = []
        for rows in self._batch_rows(how, generator):
            flips = torch.rand(len(rows), generator=generator) < bool(how.augment) / 2
            planned.append(list(zip(rows.tolist(), flips.tolist(), strict=True))[how.own(len(rows))])
        for batch in self._batches(planned, how.workers, unreadable):
            if batch[0] is not None:
                yield batch
            elif how.parts > 1:
                raise UQError(
                    "Unreadable images leave one process without its part of a batch.", "Remove them."
                )
        self._report(unreadable)

    def _batches(
        self,
        planned: Sequence[Sequence[tuple[int, bool]]],
        workers: int,
        unreadable: dict[int, UnreadableImage],
    ) -> Iterator[Batch]:
        """Each batch is planned as its rows, with whether to flip them. Only files are decoded in threads."""
        threads = (workers or default_threads(self._device)) if self._paths else 0
        made = map_ahead(
            self._example, chain.from_iterable(planned), threads, max([threads, *map(len, planned)])
        )
        for own in planned:
            examples = []
            for (row, _), example in zip(own, islice(made, len(own)), strict=True):
                if isinstance(example, UnreadableImage):
                    unreadable[row] = example
                else:
                    examples.append(example)
            x = (
                pinned(self._prepare.batch([each for each, _ in examples]), self._device)
                if examples
                else None
            )
            targets: Any = [truth for _, truth in examples] if self.labelled and examples else None
            yield x, targets

    def _example(
        self, job: tuple[int, bool]
    ) -> tuple[tuple[Tensor, Tensor], TrueBoxes | None] | UnreadableImage:
        row, flip = job
        image, target = self._source(row)
        try:
            prepared = self._prepare.prepared(image, flip)
        except UnreadableImage as error:
            return error
        if not self.labelled:
            return prepared, None
        width, height = prepared[1][3].tolist()
        # A PIL image's boxes are in its own pixels, which its EXIF tag has yet to turn.
        header = Header.of(image) if isinstance(image, Image.Image) else Header((width, height))
        name = self._paths[row] if self._paths else f"Example {row} of {self._name}"
        truth = self._checked(target, header, f"{name} has")
        return prepared, truth._replace(boxes=_mirrored(truth.boxes, width)) if flip else truth

    def _checked(self, target: Any, header: Header, where: str) -> TrueBoxes:
        truth = as_true_boxes(target, self._reader.classes, where)
        if self._background_first and (truth.labels == 0).any():
            raise UQError(
                f"{where} an object of the class 0, which is this detector's background.",
                "Count the classes from 1, and in --classes FILE (class_names=) name the background first.",
            )
        return truth._replace(boxes=turned(within(truth.boxes, header.stored, where), header))

    def _report(self, unreadable: Mapping[int, UnreadableImage]) -> None:
        if unreadable.keys() >= set(self._rows.tolist()):
            raise next(iter(unreadable.values()))
        warn_unreadable([error for row, error in unreadable.items() if row not in self._reported], self.size)
        self._reported.update(unreadable)


def _mirrored(boxes: Tensor, width: int) -> Tensor:
    return torch.stack([width - boxes[:, 2], boxes[:, 1], width - boxes[:, 0], boxes[:, 3]], 1)


def as_true_boxes(target: Any, classes: int, where: str) -> TrueBoxes:
    """From a target as torchvision's detectors take it."""
    if isinstance(target, TrueBoxes):
        return target
    try:
        if getattr(getattr(target["boxes"], "format", None), "name", "XYXY") != "XYXY":
            raise ValueError(f"its boxes are {target['boxes'].format.name}")
        labels = torch.as_tensor(target["labels"]).cpu().reshape(-1)
        boxes = torch.as_tensor(target["boxes"]).as_subclass(Tensor).cpu().float().reshape(len(labels), 4)
        crowds = torch.as_tensor(target.get("iscrowd", torch.zeros(len(labels)))).cpu().reshape(len(labels))
    except (KeyError, TypeError, ValueError, RuntimeError, IndexError) as error:
        raise UQError(f"{where} a target that cannot be read: {brief(error)}.", _TARGET) from error
    if ((labels < 0) | (labels >= classes) | (labels != labels.long())).any():
        raise UQError(f"{where} the labels {labels.tolist()}, and the model has {classes} classes.", _TARGET)
    kept = (boxes[:, 2:] != boxes[:, :2]).all(1)
    return TrueBoxes(boxes[kept], labels.long()[kept], ((crowds != 0) * CROWD)[kept])


def open_boxes(data: Any, spec: DataSpec, split: str, background_first: bool) -> BoxData:
    """`data` is a folder, a file of labels, a list of images, or a Dataset or list of pairs of image and target."""
    if isinstance(data, str | PathLike):
        return _open_path(Path(data).expanduser(), spec, split, background_first)
    if isinstance(data, list | tuple) and data and all(isinstance(each, str | PathLike) for each in data):
        return _of_files([image for each in data for image in _images_at(Path(each))], spec)
    if isinstance(data, tuple) and len(data) == 2 and isinstance(data[1], list | tuple):
        if len(data[0]) != len(data[1]):
            raise UQError(f"There are {len(data[0])} images and {len(data[1])} targets.", _TARGET)
        data = list(zip(*data, strict=True))
    if isinstance(data, DataLoader) or not (hasattr(data, "__getitem__") and hasattr(data, "__len__")):
        raise UQError(
            f"Boxes cannot be read from a {type(data).__name__}.",
            "Give a COCO, YOLO or VOC folder, or a Dataset or list of pairs of image and target.",
        )

    def example(row: int) -> tuple[Any, Any]:
        image, target = (
            item if isinstance(item := data[row], tuple | list) and len(item) == 2 else (item, None)
        )
        return image, target if spec.wants_labels else None

    return BoxData(example, len(data), spec, (), background_first)


def _of_files(paths: Sequence[Path], spec: DataSpec) -> BoxData:
    return BoxData(lambda row: (paths[row], None), len(paths), spec, paths)


def _images_at(path: Path) -> list[Path]:
    if path.suffix.lower() == ".json" and path.is_file():
        find = finder_for(path)
        return [find(each.file_name, path) for each in parsed(path).images]
    if path.suffix.lower() in SETTINGS and path.is_file():
        return find_images(yolo_images(path, "test"))
    # A set keeps its images apart from its masks and previews. A folder with images of its own is no such set.
    is_set = path.is_dir() and not folder_contents(path)[1]
    own = (subfolder(path, "jpegimages") or subfolder(path, "images")) if is_set else None
    return find_images([own or path])


def _open_path(path: Path, spec: DataSpec, split: str, background_first: bool) -> BoxData:
    if not path.exists():
        raise UQError(f"{path} does not exist.", "Give a COCO, YOLO or VOC folder.")
    if not spec.wants_labels or is_input_name(path.name):
        return _of_files(_images_at(path), spec)
    found = _annotations(path, split)
    if found is None and path.is_dir() and split_folders(path):
        found = _annotations(path := choose_split(path, split), split)
    if found is None and path.is_file():
        raise UQError(f"No boxes can be read from {path}.", "Give a COCO file, a data.yaml or a folder.")
    if found is None:
        return _of_files(_images_at(path), spec)
    # Each format lists its images in its own order, which must not change the split.
    keys = [(each.image.name, each.image) for each in found.images]
    listed = sorted(range(len(keys)), key=keys.__getitem__)
    found = found._replace(images=[found.images[at] for at in listed])
    truths, names = true_boxes(found, spec, background_first)
    paths, spec = [each.image for each in found.images], replace(spec, class_names=names)
    return BoxData(lambda row: (paths[row], truths[row]), len(paths), spec, paths, background_first, listed)


def _annotations(path: Path, split: str) -> Annotations | None:
    if path.is_file():
        suffix = path.suffix.lower()
        if suffix == ".json":
            return read_coco(path)
        return read_yolo(path, split) if suffix in SETTINGS else read_voc(path, split)
    # A folder named images may have its COCO file beside it.
    above = path.absolute().parent
    file = find_coco(path, split) or (find_coco(above, split) if path.name == "images" else None)
    return read_coco(file) if file else read_voc(path, split) or read_yolo(path, split)
