"""From a request's uploads to examples, through the readers of `predict`. Each input succeeds or fails by itself.

Those readers take a string for a path. So what JSON holds reaches them only within a list, and a file only as its content.
"""

import json
import logging
import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from uqconvert.data.array_data import is_one_example
from uqconvert.data.arrays import read_arrays
from uqconvert.data.base import DataSpec, no_examples
from uqconvert.data.image_data import image_preprocessing
from uqconvert.data.preprocessing import (
    ArrayPreprocessing,
    AudioPreprocessing,
    ImagePreprocessing,
    Preprocessing,
    TablePreprocessing,
    TextPreprocessing,
)
from uqconvert.data.preprocessing.detection import DetectionPreprocessing
from uqconvert.data.tables import read_table
from uqconvert.errors import UQError, UQWarning, brief
from uqconvert.messages import logger
from uqconvert.model.uncertain import UncertainModel
from uqconvert.serving.limits import Limits
from uqconvert.serving.uploads import Room, Upload, on_disk, recording_in

# The search for a row's text takes time for every key.
_MOST_SPARE_KEYS = 256
_MOST_SHOWN = 1024
# A reader that is given one item counts it as the first.
_FIRST = re.compile(r"\b(index|row|example) 0\b", re.IGNORECASE)


@dataclass
class Input:
    """It has an `example`, in the form that `Preprocessing.batch` takes, or else an `error`."""

    name: str
    example: Any = None
    error: UQError | None = None
    warnings: list[str] = field(default_factory=list)
    # Of a recording.
    seconds: float = 0.0


class TooManyInputs(UQError):
    def __init__(self, most: int) -> None:
        super().__init__(
            f"The request holds over {most} inputs.",
            "Split it, or start the server with a larger --max-inputs.",
        )


@contextmanager
def collecting_messages() -> Iterator[list[str]]:
    """Gives the block's notes and warnings in place of printing them. Only one thread at a time may use it."""
    messages: list[str] = []

    def keep(record: logging.LogRecord) -> bool:
        messages.append(record.getMessage())
        return False

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UQWarning)
        logger.filters.insert(0, keep)  # Before that of any enclosing block.
        try:
            yield messages
        finally:
            logger.removeFilter(keep)
            messages += [str(each.message) for each in caught if each.category is UQWarning]


class Reader:
    """`takes` says in words what a request to this model holds."""

    def __init__(self, model: UncertainModel, limits: Limits) -> None:
        known, self.limits = _preprocessing_of(model), limits
        spec = DataSpec(model.task.reader, known, model.class_names)
        self.preprocessing: Any = (
            image_preprocessing(spec) if isinstance(known, ImagePreprocessing) else known
        )
        self._read: Callable[[Upload, Room], list[Input]]
        if isinstance(known, TextPreprocessing):
            self.takes, self._read = (
                "a JSON list of texts, of pairs, or of objects with named columns",
                self._texts,
            )
        elif isinstance(known, TablePreprocessing):
            self.takes, self._read = "a JSON list of rows, as lists or objects, or a NumPy file", self._rows
        elif isinstance(known, ArrayPreprocessing):
            self.takes, self._read = (
                f"a JSON list of arrays of shape {known.shape}, or a NumPy file",
                self._arrays,
            )
        elif isinstance(known, AudioPreprocessing):
            self.takes, self._read = "a WAV, FLAC, Ogg or MP3 file", self._recording
        else:
            self.takes, self._read = "an image or a NumPy file", self._image

    @property
    def takes_json(self) -> bool:
        return isinstance(self.preprocessing, TextPreprocessing | TablePreprocessing | ArrayPreprocessing)

    @property
    def example(self) -> list[Any]:
        """For a model that takes JSON: a request to start from."""
        known = self.preprocessing
        if isinstance(known, ArrayPreprocessing):
            return [np.zeros(known.shape).tolist() if math.prod(known.shape) <= _MOST_SHOWN else []]
        if isinstance(known, TablePreprocessing):
            return [dict.fromkeys(known.columns, 1 / len(known.columns))]
        columns = self._text_columns
        return [dict.fromkeys(columns, "A text.") if len(columns) > 1 else "A text."]

    @property
    def _text_columns(self) -> tuple[str, ...]:
        """A prompt may name its own."""
        return getattr(self.preprocessing, "read_columns", self.preprocessing.columns)

    def read(self, uploads: Sequence[Upload]) -> list[Input]:
        """The inputs in their order. It raises only for too many."""
        room, inputs = Room(self.limits.max_unpacked_megabytes, self.limits.max_tokens), list[Input]()
        for upload in uploads:
            whole = _attempt(upload.name, partial(self._read_whole, upload, room))
            if isinstance(whole.error, TooManyInputs):
                raise whole.error
            for each in [whole] if whole.error else whole.example:
                each.warnings = list(dict.fromkeys(whole.warnings + each.warnings))
                inputs.append(each)
            self._check_count(len(inputs))
        return inputs

    def _read_whole(self, upload: Upload, room: Room) -> list[Input]:
        if not upload.content:
            raise UQError(f"The content of {upload.name} is empty.", f"Send {self.takes}.")
        return self._read(upload, room)

    def _check_count(self, count: int) -> None:
        if count > self.limits.max_inputs:
            raise TooManyInputs(self.limits.max_inputs)

    def _list_in(self, upload: Upload) -> list[Any]:
        remedy = f"Send {self.takes}."
        try:
            items = json.loads(upload.content)
        except (ValueError, RecursionError) as error:
            raise UQError(
                f"The content of {upload.name} is not valid JSON: {brief(error)}.", remedy
            ) from error
        if not isinstance(items, list) or not items:
            raise UQError(f"The JSON of {upload.name} is not a list with something in it.", remedy)
        return items

    def _each(
        self, upload: Upload, items: Sequence[Any] | np.ndarray, read: Callable[[Any], Any]
    ) -> list[Input]:
        self._check_count(len(items))
        inputs = [_attempt(f"{upload.name}:{at + 1}", partial(read, item)) for at, item in enumerate(items)]
        for at, each in enumerate(inputs):
            each.warnings = [_FIRST.sub(rf"\1 {at}", text, 1) for text in each.warnings]
            if each.error:
                each.error = UQError(_FIRST.sub(rf"\1 {at}", each.error.cause, 1), each.error.remedy)
        return inputs

    def _narrow(self, item: Any) -> Any:
        most = len(self.preprocessing.columns) + _MOST_SPARE_KEYS
        if isinstance(item, dict) and not 0 < len(item) <= most:
            raise UQError(
                f"Row 0 has {len(item):,} keys, and may have from 1 to {most:,}.",
                "Send the columns that the model reads.",
            )
        return item

    def _texts(self, upload: Upload, room: Room) -> list[Input]:
        columns = self._text_columns

        def read(item: Any) -> Any:
            data: Any = [self._narrow(item)]
            if isinstance(item, dict) and columns:
                # For a whole file the reader may guess a column that is missing. One row is too little to go by.
                data = read_table(data).only(columns)
            if isinstance(item, list) and len(item) == 2 and len(columns) == 1:
                raise UQError("Row 0 is a pair, and the model takes single texts.", "Send each as a string.")
            (example,) = self.preprocessing.examples_in(data)
            room.take_tokens(self.preprocessing.length(example))
            return example

        inputs = self._each(upload, self._list_in(upload), read)
        for each in inputs:
            each.name = each.name if each.error else each.example.text
        return inputs

    def _rows(self, upload: Upload, room: Room) -> list[Input]:
        """The sound rows are read together, since they settle a decimal mark, a column's place, and a check of logits."""
        if upload.is_array:
            with on_disk(upload, room) as path:
                rows: Any = np.array(read_arrays(path)[0], ndmin=1)
        else:
            rows = self._list_in(upload)
        if len(self.preprocessing.columns) > 1 and all(map(np.isscalar, rows)):
            rows = [rows]
        self._check_count(len(rows))

        def read(some: Sequence[Any]) -> list[Tensor]:
            return list(map(_finite, self.preprocessing(list(map(self._narrow, some)))))

        if (together := _attempt(upload.name, partial(read, rows))).error is None:
            return [
                Input(f"{upload.name}:{at + 1}", row, warnings=together.warnings)
                for at, row in enumerate(together.example)
            ]
        inputs = self._each(upload, rows, lambda row: read([row]))
        if sound := [at for at, each in enumerate(inputs) if not each.error]:
            for at, example in zip(sound, read([rows[at] for at in sound]), strict=True):
                inputs[at].example = example
        return inputs

    def _arrays(self, upload: Upload, room: Room) -> list[Input]:
        if upload.is_array:
            return self._array_file(upload, room)
        items = self._list_in(upload)
        items = [items] if self.preprocessing.shape[1:] == () and all(map(np.isscalar, items)) else items
        return self._each(upload, items, lambda item: _finite(self.preprocessing(np.asarray(item))))

    def _array_file(self, upload: Upload, room: Room) -> list[Input]:
        """Its first axis counts the examples, unless the whole is one."""
        with on_disk(upload, room) as path:
            array, known = np.array(read_arrays(path)[0]), self.preprocessing
        if is_one_example(array.shape, known):
            return [Input(upload.name, _finite(known(array)))]
        if not len(array):
            raise no_examples()
        return self._each(upload, array, lambda item: _finite(known(np.asarray(item))))

    def _image(self, upload: Upload, room: Room) -> list[Input]:
        known = self.preprocessing
        if isinstance(known, DetectionPreprocessing):
            with on_disk(upload, room) as path:
                return [Input(upload.name, known.prepared(path))]
        if upload.is_array:
            return self._array_file(upload, room)
        with on_disk(upload, room, min(known.input_size[1:]) * (known.crop_mode == "center")) as path:
            return [Input(upload.name, known(path))]

    def _recording(self, upload: Upload, room: Room) -> list[Input]:
        recording, seconds = recording_in(upload, room, self.preprocessing.sample_rate)
        self.preprocessing.measured([recording], [seconds])
        return [Input(upload.name, self.preprocessing.prepared(recording), seconds=seconds)]


def _preprocessing_of(model: UncertainModel) -> Preprocessing:
    """A network that takes one tensor of floats needs none to take arrays."""
    only = model.origin.probe.only_tensor
    if model.preprocessing is None and only is not None and "values" not in only:
        return ArrayPreprocessing(tuple(only["shape"][1:]) or (1,))
    if not getattr(known := model.require_preprocessing(), "sized", True):
        raise UQError(
            "This model of outputs has seen no data, so its columns are unknown.", "Calibrate it first."
        )
    return known


def _attempt(name: str, read: Callable[[], Any]) -> Input:
    with collecting_messages() as messages:
        try:
            return Input(name, read(), warnings=messages)
        except UQError as error:
            return Input(name, error=error.with_traceback(None))
        except Exception as error:  # NumPy and pandas raise many types for what JSON can hold.
            remedy = "Send it in the form that GET /health gives under `takes`."
            return Input(name, error=UQError(f"Cannot read {name}: {brief(error)}.", remedy))


def _finite(example: Tensor) -> Tensor:
    if not example.isfinite().all():
        raise UQError("Example 0 holds NaN or infinite values.", "Put numbers in their place.")
    return example
