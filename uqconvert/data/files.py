"""Open the data at a path: a folder of images or arrays, a CSV that lists them, one array, or a table."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from uqconvert.data import audio_data, folders
from uqconvert.data.array_data import open_array, open_array_files
from uqconvert.data.arrays import read_arrays, splits_in
from uqconvert.data.base import Data, DataSpec, IndexedData
from uqconvert.data.image_data import ImageData
from uqconvert.data.images import images_under, is_array_name, is_image_name, is_input_name
from uqconvert.data.label_files import LabelFile, as_label_file
from uqconvert.data.preprocessing import (
    AudioPreprocessing,
    Preprocessing,
    TablePreprocessing,
    TextPreprocessing,
)
from uqconvert.data.preprocessing.detection import DetectionPreprocessing
from uqconvert.data.splits import splits_of
from uqconvert.data.tables import Table, read_grid, with_header
from uqconvert.data.targets import Masks, Numbers
from uqconvert.data.tensors import TensorData
from uqconvert.data.text_sources import find_texts
from uqconvert.errors import UQError
from uqconvert.messages import listing


def open_path(path: Path, spec: DataSpec, split: str) -> Data:
    _require_exists(path)
    if path.is_dir() and isinstance(spec.reader, Masks):
        images, masks = folders.images_and_masks(path, split)
        return open_files(images, spec, masks=masks)
    if path.is_dir():
        return _open_folder(folders.choose_split(path, split), spec)
    if is_image_name(path.name):
        return open_files([path], spec)
    if is_array_name(path.name):
        return open_array(path, spec, split)
    grid = read_grid(path)
    known = spec.preprocessing if isinstance(spec.preprocessing, TablePreprocessing) else None
    if known is None and (listed := as_label_file(path, grid)):
        return _open_label_file(listed, spec, split)
    return open_table(with_header(grid, spec.target + (known.columns if known else ())), spec)


def open_files(
    paths: Sequence[Path], spec: DataSpec, targets: Tensor | None = None, masks: Sequence[Path] = ()
) -> IndexedData:
    return (open_array_files if is_array_name(paths[0].name) else ImageData)(paths, spec, targets, masks)


def array_shape(path: Path) -> tuple[int, ...] | None:
    """One example's, if the data at `path` is arrays."""
    if path.is_dir():
        files = images_under(path)
    elif is_array_name(path.name):
        return read_arrays(path, min(splits_in(path), default="train"))[0].shape[1:]
    else:
        listed = None if is_image_name(path.name) else as_label_file(path, read_grid(path))
        files = listed.images() if listed else []
    return read_arrays(files[0])[0].shape if files and is_array_name(files[0].name) else None


def has_split(path: str | Path, split: str, preprocessing: Preprocessing | None = None) -> bool:
    """Whether the data at `path` is divided into splits, with this one among them."""
    path = Path(path)
    if isinstance(preprocessing, AudioPreprocessing):
        return audio_data.has_split(path, split)
    if isinstance(preprocessing, TextPreprocessing):
        found = find_texts(path, preprocessing.columns)
        return isinstance(found, Table) and {split} < splits_of(found)
    if path.is_dir():
        images = folders.subfolder(path, "images")
        return split in (folders.split_folders(path) or (folders.split_folders(images) if images else {}))
    if isinstance(preprocessing, DetectionPreprocessing):
        return False
    if path.is_file() and is_array_name(path.name):
        return split in splits_in(path)
    listed = as_label_file(path, read_grid(path)) if path.is_file() and not is_image_name(path.name) else None
    return listed is not None and split in listed.splits()


def table_preprocessing(
    path: Path, target: tuple[str, ...], ignored: Sequence[str] = ()
) -> TablePreprocessing | None:
    """The input and target columns of a CSV table. None if the file lists images."""
    if is_input_name(path.name) or as_label_file(path, grid := read_grid(path)):
        return None
    table = with_header(grid, target)
    return _table_preprocessing(
        table.without([table.columns[table.position(name)] for name in ignored]), None, target
    )


def open_table(table: Table, spec: DataSpec) -> Data:
    known = _table_preprocessing(table.without(spec.id_columns), spec.preprocessing, spec.target)
    targets = spec.target or (known.targets if any(map(table.has, known.targets)) else ())
    spec = replace(spec, preprocessing=known)
    if targets and isinstance(spec.reader, Numbers):
        # Read together, so that the inputs show which decimal mark the targets use.
        values = torch.from_numpy(table.numbers(known.columns + targets, gaps=targets))
        inputs, y = values.split([len(known.columns), len(targets)], dim=1)
        return TensorData(inputs.contiguous(), spec.reader.checked(y.contiguous()), spec).with_ids(table)
    labels, spec = _column_targets(table, targets, spec, table)
    return TensorData(torch.from_numpy(table.numbers(known.columns)), labels, spec).with_ids(table)


def _table_preprocessing(
    table: Table, known: Preprocessing | None, target: tuple[str, ...]
) -> TablePreprocessing:
    if isinstance(known, TablePreprocessing):
        return known
    if known is not None:
        raise UQError(
            f"The model takes images, but no column of {table.source} holds image files.",
            "Give their paths with the endings, such as cats/1.jpg.",
        )
    if not target:
        raise UQError(
            f"It is unknown which column of {table.source} to predict.",
            f"Name it with --target. The columns are: {listing(table.columns, 30)}.",
        )
    targets = tuple(table.columns[table.position(name)] for name in target)
    inputs = [table.columns[table.position(name)] for name in table.columns if name not in targets]
    return TablePreprocessing(tuple(inputs), targets)


def _open_folder(folder: Path, spec: DataSpec) -> Data:
    classes = folders.class_images(folder)
    if not classes:
        return open_files(folders.unlabelled_images(folder), spec)
    folders.warn_of_loose_images(folder, next(iter(classes.values()))[0])
    complete = spec.class_names is not None or len(classes) == spec.reader.classes
    wider = [] if complete else folders.wider_class_sets(folder, set(classes))
    labels = [name for name, images in classes.items() for _ in images]
    targets, names = spec.reader.from_names(labels, spec.class_names, folder, wider)
    return open_files(
        [image for images in classes.values() for image in images], replace(spec, class_names=names), targets
    )


def _open_label_file(whole: LabelFile, spec: DataSpec, split: str) -> Data:
    listed = whole.only(split)
    others = [name for name in spec.id_columns if name != listed.image_column]
    columns = replace(listed, table=listed.table.without(others)).label_columns(
        spec.target, spec.reader.several_columns
    )
    targets, spec = _column_targets(listed.table, columns, spec, whole.table)
    return open_files(listed.images(), spec, targets).with_ids(listed.table)


def _column_targets(
    table: Table, columns: Sequence[str], spec: DataSpec, whole: Table
) -> tuple[Tensor | None, DataSpec]:
    if not columns:
        return None, spec
    targets, names = spec.reader.from_columns(table, columns, spec.class_names, whole)
    return targets, replace(spec, class_names=names)


def _require_exists(path: Path) -> None:
    if not path.exists():
        raise UQError(f"{path} does not exist.", "Give a folder of images or a CSV file.")
