"""Recordings as `Data`. Only their headers are read at first, and each is decoded when its batch is."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uqconvert.data import folders
from uqconvert.data.audio import DamagedRecording, Recording, is_audio_name, is_recording
from uqconvert.data.audio_sources import GIVEN, Listing, list_recordings
from uqconvert.data.base import Batch, DataSpec, IndexedData, Pass
from uqconvert.data.label_files import LABEL_HEADERS, are_empty
from uqconvert.data.names import plain
from uqconvert.data.preprocessing.audio import AudioPreprocessing
from uqconvert.data.splits import splits_of
from uqconvert.data.text_tables import read_text_table
from uqconvert.errors import UQError
from uqconvert.messages import listing, warn

_TRANSCRIPT_HEADERS = ("text", "transcript", "transcription", "sentence", "normalized text", "reference")
_BOOKKEEPING = re.compile(r"(.* )?(id|idx|speaker|duration)|index")


class AudioData(IndexedData):
    """`targets` has a row or a transcript for each recording. A damaged recording is left out, and a warning names it."""

    preprocessing: AudioPreprocessing

    def __init__(
        self, recordings: Sequence[Recording], spec: DataSpec, targets: Tensor | list[str] | None = None
    ) -> None:
        super().__init__(
            spec, targets is not None, len(recordings), targets if isinstance(targets, Tensor) else None
        )
        self._recordings, self._targets = recordings, targets
        # Subsets share these two.
        self._damaged: dict[int, DamagedRecording] = {}
        self._reported: set[int] = set()
        self._seconds = [self._length(row) for row in range(len(recordings))]
        self._report()
        self.preprocessing.measured(recordings, self._seconds)

    def how_to_label(self) -> str:
        return "List the recordings in a table beside their targets, and name that column with --target."

    def name_of(self, position: int) -> str | None:
        recording = self._recordings[int(self._rows[position])]
        return recording.name if isinstance(recording.source, Path) else None

    def column(self, name: str) -> list[str] | None:
        found, sources = super().column(name), [self._recordings[row].source for row in self._rows.tolist()]
        if found is None and name == "folder" and all(isinstance(each, Path) for each in sources):
            return [str(each.parent) for each in sources if isinstance(each, Path)]
        return found

    def numbered(self, batch_size: int, turns: slice = slice(None)) -> Iterator[tuple[Sequence[int], Batch]]:
        """A damaged recording keeps its position, and a batch of only those is given empty."""
        rows = self._rows.tolist()
        for run in self._runs([self._seconds[row] for row in rows], batch_size)[turns]:
            batch = self._batch([rows[at] for at in run])
            yield [at for at in run if rows[at] not in self._damaged], self._finished(batch)
        self._report()

    def _runs(self, seconds: Sequence[float], batch_size: int) -> list[list[int]]:
        runs: list[list[int]] = []
        for at, length in enumerate(seconds):
            if (
                runs
                and len(runs[-1]) < batch_size
                and self.preprocessing.shares_batch(seconds[at - 1], length)
            ):
                runs[-1].append(at)
            else:
                runs.append([at])
        return runs

    def _read(self, how: Pass) -> Iterator[Batch]:
        for rows in self._batch_rows(how, torch.Generator().manual_seed(how.seed)):
            batch = self._batch(own := rows[how.own(len(rows))].tolist())
            if how.parts > 1 and sum(row not in self._damaged for row in own) < min(len(own), 2):
                raise next(self._damaged[row] for row in own if row in self._damaged)
            if batch[0] is not None:
                yield batch
        self._report()

    def _batch(self, rows: list[int]) -> tuple[Any, Any]:
        examples = []
        for row in (row for row in rows if row not in self._damaged):
            try:
                examples.append(self.preprocessing.prepared(self._recordings[row]))
            except DamagedRecording as error:
                self._damaged[row] = error
        if not examples:
            return None, None
        rows, y = [row for row in rows if row not in self._damaged], self._targets
        targets = None if y is None else [y[row] for row in rows] if isinstance(y, list) else y[rows]
        return self.preprocessing.batch(examples), targets

    def _length(self, row: int) -> float:
        try:
            return self._recordings[row].seconds(self.preprocessing.sample_rate)
        except DamagedRecording as error:
            self._damaged[row] = error
            return math.nan

    def _report(self) -> None:
        if len(self._damaged) == len(self._recordings):
            raise self._damaged[0]
        if new := sorted(self._damaged.keys() - self._reported):
            self._reported.update(new)
            names = listing((self._damaged[row].summary for row in new), 20)
            warn(
                f"{len(new)} of {len(self._recordings)} recordings are unreadable and were left out: {names}."
            )


def holds_audio(data: Any) -> bool:
    """Whether `data` is paths, a table or samples with their rate, and not tensors that are ready for the network."""
    if isinstance(data, str | PathLike | bytes | Recording) or hasattr(data, "iloc"):
        return True
    if isinstance(data, Tensor | np.ndarray):
        return False
    is_pair = isinstance(data, tuple) and len(data) == 2 and isinstance(data[1], str)
    if is_recording(data) or (is_pair and getattr(data[0], "ndim", 0) == 1):
        return True
    if isinstance(data, Mapping):
        return not any(isinstance(each, Tensor) for each in data.values()) and any(
            map(holds_audio, data.values())
        )
    if not (hasattr(data, "__getitem__") and hasattr(data, "__len__") and len(data)):
        return False
    # Arrays of different lengths can only be samples.
    is_ragged = isinstance(data, list) and all(
        isinstance(each, np.ndarray) and each.ndim == 1 for each in data
    )
    return is_ragged or holds_audio(data[0])


def open_recordings(data: Any, spec: DataSpec, split: str, labelled: bool = True) -> AudioData:
    """The targets are transcripts where the task's do not stack. Without `labelled`, none are looked for."""
    preprocessing, reader = spec.preprocessing, spec.reader
    assert isinstance(preprocessing, AudioPreprocessing)
    found = list_recordings(data, split, transcribed=not reader.stacks, labelled=labelled)
    if (table := found.table) is None or found.whole is None:
        return AudioData(found.recordings, spec)
    targets: Tensor | list[str] | None = None
    if (columns := _target_columns(found, spec, preprocessing.ignored) if labelled else ()) and reader.stacks:
        targets, names = reader.from_columns(table, columns, spec.class_names, found.whole)
        spec = replace(spec, class_names=names)
    elif columns:
        targets = table.texts(columns[0], allow_empty=True)
    # The column of paths may name the groups too.
    return AudioData(found.recordings, spec, targets).with_ids(
        found.whole.rows(np.isin(found.whole.positions, table.positions))
    )


def _target_columns(found: Listing, spec: DataSpec, ignored: Sequence[str]) -> tuple[str, ...]:
    """The columns that hold the targets, or none if the recordings are unlabelled."""
    assert found.table is not None
    table = found.table.without([each for each in (*ignored, *spec.id_columns) if each not in spec.target])
    others = [name for name in table.columns if not _BOOKKEEPING.fullmatch(plain(name))]
    usual = LABEL_HEADERS if spec.reader.stacks else _TRANSCRIPT_HEADERS
    named = [name for name in others if plain(name) in usual]
    columns = (GIVEN,) if found.is_made else (spec.target if table.columns else ()) or tuple(named or others)
    if len(columns) > 1 and not spec.reader.several_columns:
        raise UQError(
            f"The targets of {table.source} could be in any of {listing(columns)}.", "Name one with --target."
        )
    return () if are_empty(found.table, columns) else columns


def has_split(path: Path, split: str) -> bool:
    if path.is_dir():
        return split in folders.split_folders(path)
    return path.is_file() and not is_audio_name(path.name) and {split} < splits_of(read_text_table(path))
