"""List the recordings in a folder, a table or a sequence, with the table of what is known of them. It needs no torch."""

from collections.abc import Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from uqconvert.data import folders
from uqconvert.data.audio import (
    LOWEST_RATE,
    SECONDS_OF_ROUNDING,
    Recording,
    is_audio_name,
    is_recording,
    recordings_under,
)
from uqconvert.data.images import folder_contents
from uqconvert.data.listed_paths import listed_paths
from uqconvert.data.splits import rows_of_split
from uqconvert.data.tables import Table, read_table
from uqconvert.data.text import read_text
from uqconvert.data.text_tables import read_text_table, records_table
from uqconvert.errors import UQError
from uqconvert.messages import listing, note, warn

FORMS = (
    "Give WAV, FLAC, Ogg or MP3 files, a folder of them, or a CSV or JSON Lines file that lists their paths."
)
# The column of a list's own targets, which stands for whatever the target is called.
GIVEN = "label"
_PATH_HEADERS = ("file", "path", "audio", "file name", "filename", "audio filepath", "wav")
_LISTS_IN_FOLDER = ("metadata.csv", "metadata.jsonl")
_ROWS_SAMPLED = 100


@dataclass(frozen=True)
class Listing:
    """`table` has a row for each recording, without the column of their paths. `whole` has every split's rows."""

    recordings: Sequence[Recording]
    table: Table | None = None
    whole: Table | None = None
    # Whether the table was made here, so that its one column holds the targets under any name.
    is_made: bool = False


def list_recordings(data: Any, split: str, transcribed: bool, labelled: bool = True) -> Listing:
    """In a folder, the targets are the .txt files beside the recordings if they are `transcribed`, or else the subfolders."""
    if isinstance(data, str | PathLike):
        return _at_path(Path(data).expanduser(), split, transcribed, labelled)
    if (isinstance(data, Mapping) and not is_recording(data)) or hasattr(data, "iloc"):
        return _in_table(read_table(data), Path(), split)
    if is_recording(data):
        return Listing([Recording.of(data)])
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise UQError(f"Cannot read recordings from a {type(data).__name__}.", FORMS)
    items = [data[at] for at in range(len(data))]
    if not items:
        raise UQError("The data has no recordings.", FORMS)
    is_pair = isinstance(data, tuple) and len(data) == 2 and all(isinstance(each, Sized) for each in data)
    if is_pair and not is_recording(data[0]):
        if len(data[0]) != len(data[1]):
            raise UQError(
                f"There are {len(data[0])} recordings and {len(data[1])} targets.", "Give one for each."
            )
        return _with_targets(*data)
    if all(isinstance(item, str | PathLike) for item in items):
        found = [
            _at_path(Path(item).expanduser(), split, transcribed, labelled and len(items) == 1)
            for item in items
        ]
        return found[0] if len(found) == 1 else Listing([one for each in found for one in each.recordings])
    if all(isinstance(item, Mapping) and not is_recording(item) for item in items):
        return _in_table(read_table(items), Path(), split)
    if all(isinstance(item, tuple | list) and len(item) == 2 and not is_recording(item) for item in items):
        return _with_targets([item[0] for item in items], [item[1] for item in items])
    return Listing(list(map(Recording.of, items)))


def _with_targets(recordings: Sequence[Any], targets: Sequence[Any], source: str = "The list") -> Listing:
    table = records_table(source, {at: {GIVEN: each} for at, each in enumerate(targets)})
    return Listing(list(map(Recording.of, recordings)), table, table, is_made=True)


def _at_path(path: Path, split: str, transcribed: bool, labelled: bool) -> Listing:
    if not path.exists():
        raise UQError(f"{path} does not exist.", FORMS)
    if not path.is_dir():
        if is_audio_name(path.name):
            return _with_transcripts([path], path) if transcribed and labelled else Listing([Recording(path)])
        return _in_table(read_text_table(path, _PATH_HEADERS), path, split)
    folder = folders.choose_split(path, split) if labelled else path
    for listed in (folder / name for name in _LISTS_IN_FOLDER if labelled and (folder / name).is_file()):
        return _at_path(listed, split, transcribed, labelled)
    if not (paths := recordings_under(folder)):
        raise UQError(f"{folder} holds no recordings.", FORMS)
    if not labelled:
        return Listing(list(map(Recording, paths)))
    return _with_transcripts(paths, folder) if transcribed else _in_class_folders(paths, folder)


def _with_transcripts(paths: Sequence[Path], source: Path) -> Listing:
    missing = [path.name for path in paths if not path.with_suffix(".txt").is_file()]
    if len(missing) == len(paths):
        return Listing(list(map(Recording, paths)))
    if missing:
        raise UQError(
            f"{len(missing)} of the {len(paths)} recordings in {source} have no transcript: {listing(missing)}.",
            "Give each NAME.wav a NAME.txt.",
        )
    return _with_targets(paths, [read_text(path.with_suffix(".txt")) for path in paths], str(source))


def _in_class_folders(paths: Sequence[Path], folder: Path) -> Listing:
    labelled = [(path, each.name) for each in folder_contents(folder)[0] for path in recordings_under(each)]
    if not labelled:
        return Listing(list(map(Recording, paths)))
    if loose := [path.name for path in folder_contents(folder, is_audio_name)[1]]:
        warn(
            f"{len(loose)} recordings in {folder} are in no class folder, and were left out: {listing(loose)}."
        )
    files, classes = zip(*labelled, strict=True)
    return _with_targets(files, classes, str(folder))


def _in_table(whole: Table, path: Path, split: str) -> Listing:
    for column in whole.columns:
        if all(isinstance(cell, Mapping) and is_recording(cell) for cell in whole.values(column)):
            table = _only(whole, split)
            return Listing(
                list(map(Recording.of, table.values(column))), table.without([column, "split"]), whole
            )
    counts = {name: sum(map(is_audio_name, whole.texts(name, allow_empty=True))) for name in whole.columns}
    if 2 * counts[column := max(counts, key=counts.__getitem__)] <= len(whole):
        raise UQError(
            f"The model takes recordings, but no column of {whole.source} holds audio files.",
            "Give their paths with the endings, such as calls/1.wav.",
        )
    if is_audio_name(column):
        raise UQError(
            f"{whole.source} seems to have no header: its first row holds {column!r:.60}.",
            "Put a name above every column, such as file and text.",
        )
    table = _only(whole, split)
    paths = listed_paths(table, column, path, ("audio", "clips", "wavs"), "recordings")
    recordings, times = _parts(table, paths)
    return Listing(recordings, table.without([column, "split", *times]), whole)


def _only(table: Table, split: str) -> Table:
    if (rows := rows_of_split(table, split)) is not table:
        note(f"Only the {split} rows of {table.source} are read.")
    return rows


def _parts(table: Table, paths: Sequence[Path]) -> tuple[list[Recording], tuple[str, ...]]:
    """The recordings, and the columns that cut them."""
    whole = list(map(Recording, paths))
    times = next(
        (pair for pair in (("start", "end"), ("offset", "duration")) if all(map(table.has, pair))), ()
    )
    is_one_each = len(set(paths)) == len(paths)
    if not times or (is_one_each and not _cut_their_files(table, times, whole)):
        return whole, times
    starts, ends = _spans(table, times)
    for row in table.cells.index[(starts < 0) | (ends <= starts)][:1]:
        raise UQError(
            f"{table.source}, row {row}, has no time between its start and its end.", "Give both in seconds."
        )
    note(
        f"Each row of {table.source} is the part of its file that {times[0]!r} and {times[1]!r} give, in seconds."
        + " Parts of one file are not independent, so calibrate with --groups and its column."
        * (not is_one_each)
    )
    return [replace(each, start=a, end=b) for each, a, b in zip(whole, starts, ends, strict=True)], times


def _spans(table: Table, times: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    starts, ends = table.numbers(times).astype(float).round(3).T
    return starts, ends + starts * (times[1] == "duration")


def _cut_their_files(table: Table, times: Sequence[str], whole: Sequence[Recording]) -> bool:
    """Clips that were cut already often keep their times in the longer file, which then pass their own ends."""
    try:
        starts, ends = _spans(table.rows(slice(_ROWS_SAMPLED)), times)
    except UQError:
        return False
    lengths = np.full(len(ends), np.nan)
    for at, each in enumerate(whole[:_ROWS_SAMPLED]):
        with suppress(UQError):
            lengths[at] = each.seconds(LOWEST_RATE)
    is_past, is_shorter = (
        ends > lengths + SECONDS_OF_ROUNDING,
        ends - starts < lengths - SECONDS_OF_ROUNDING,
    )
    return bool(is_shorter.any() and not is_past.any())
