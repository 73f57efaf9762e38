"""Find recordings, and decode them to one channel at a model's rate. It needs no torch."""

import io
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from uqconvert.data.images import files_under
from uqconvert.errors import UQError, brief
from uqconvert.options import require_extra

MAX_SECONDS = 4 * 3600
LOWEST_RATE, HIGHEST_RATE = 1000, 768_000
# The second row cannot be decoded. It is listed so that such files are reported rather than passed over.
AUDIO_SUFFIXES = (
    *(".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf", ".sph"),
    *(".m4a", ".aac", ".wma", ".webm", ".amr"),
)
_SAMPLES_AT_ONCE = 2**22
_MOST_CHANNELS = 64
SECONDS_OF_ROUNDING = 0.1
# libsndfile reads what there is of a file that was cut short, and says so only in its log.
# Phones leave out an Ogg stream's last mark too, but they end on a whole page.
_LOST_END = re.compile(r"lacks an end-of-stream bit.*Junk after the last page", re.DOTALL)
_STATED_SIZE = re.compile(r"(?:data|SSND) : (\d+) \(should be (\d+)\)")
# A program that writes to a pipe cannot go back to fill in the size, and leaves one of at least this.
_UNKNOWN_SIZE = 2**31 - 2**16
# Without this header an MP3's length is an estimate, at which the decoder stops.
_MP3_LENGTH = re.compile(rb"\0\0(Xing|Info)\0\0\0|\0\0VBRI")
_MP3_START, _LEAST_SHARE_READ = 2**22, 0.98


class DamagedRecording(UQError):
    """One file cannot be decoded. Whoever reads many can go on, and report its `summary`."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(
            f"Cannot read the recording {name}: {reason}.", "Replace it with a WAV, FLAC, Ogg or MP3 file."
        )
        self.summary = f"{name} ({reason})"


@dataclass(frozen=True, eq=False)
class Recording:
    """A file, its content, or samples at `rate`, which by default is the model's. `start` and `end` choose a part, in seconds."""

    source: Path | bytes | np.ndarray = field(repr=False)
    rate: int | None = None
    start: float = 0.0
    end: float | None = None

    @classmethod
    def of(cls, given: Any) -> "Recording":
        """From a path, a file's bytes, an array, a pair (array, rate), or a Hugging Face dataset's audio cell."""
        if isinstance(given, Recording):
            return given
        if isinstance(given, str | os.PathLike):
            return cls(Path(given).expanduser())
        if isinstance(given, bytes):
            return cls(given)
        if not is_recording(given):
            raise UQError(
                f"A {type(given).__name__} is not a recording.",
                "Give a file's path, an array of samples, or a pair (samples, rate).",
            )
        if isinstance(given, Mapping) and "array" not in given:
            return cls.of(given["bytes"] or given["path"])
        if isinstance(given, Mapping):
            given = np.asarray(given["array"]), given.get("sampling_rate")
        samples, rate = (_rate_last(given) or given) if isinstance(given, tuple) else (given, None)
        array = samples.detach().cpu().numpy() if hasattr(samples, "detach") else np.asarray(samples)
        found = _by_channel(array)
        if rate is None and found.shape[1] > 2:
            raise UQError(
                f"An array in the shape {array.shape} may be {found.shape[1]} recordings, or one with as many channels.",
                "Give a list of recordings, or one as the pair (samples, rate).",
            )
        return cls(found, None if rate is None else int(rate))

    @property
    def name(self) -> str:
        if not isinstance(self.source, Path):
            return "that was passed"
        return str(self.source) if self.end is None else f"{self.source}#t={self.start:g},{self.end:g}"

    def seconds(self, rate: int) -> float:
        """Its length, for which only a file's header is read. It raises for one that is past the limit."""
        if isinstance(self.source, np.ndarray):
            return self._checked(len(self.source), self.rate or rate) / (self.rate or rate)
        with self._opened() as (sound, _):
            return self._checked(sound.frames, sound.samplerate) / sound.samplerate

    def samples(self, rate: int) -> np.ndarray:
        """[samples] in float32 at `rate`: the mean of its channels."""
        if isinstance(self.source, np.ndarray):
            self.seconds(rate)
            found = _resampled(iter([self.source]), self.rate or rate, rate)
        else:
            with self._opened() as (sound, file):
                found = _resampled(self._blocks(sound, file), sound.samplerate, rate)
        if not np.isfinite(found).all():
            raise DamagedRecording(self.name, "it holds NaN or infinite samples")
        return found

    def _checked(self, frames: int, rate: int) -> int:
        """How many of these `frames` are in its part."""
        if not LOWEST_RATE <= rate <= HIGHEST_RATE:
            raise DamagedRecording(
                self.name, f"its rate of {rate:,} Hz is not from {LOWEST_RATE:,} to {HIGHEST_RATE:,}"
            )
        count = (frames if self.end is None else min(frames, round(self.end * rate))) - round(
            self.start * rate
        )
        if count <= 0:
            raise DamagedRecording(self.name, "it is empty")
        if count > MAX_SECONDS * rate:
            raise UQError(
                f"The recording {self.name} lasts {count / rate / 3600:.1f} hours, and the limit is {MAX_SECONDS // 3600}.",
                "Split it into shorter files. If it is shorter than that, save it again, since its header is wrong.",
            )
        return count

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        require_extra("audio", "A model that reads recordings", "soundfile", "soxr")
        import soundfile

        class Stream(soundfile.SoundFile):
            def seekable(self) -> bool:
                """The library otherwise seeks after each block, which puts clicks into an MP3."""
                return False

        try:
            file = self.source.open("rb") if isinstance(self.source, Path) else io.BytesIO(bytes(self.source))
            with file, Stream(file) as sound:
                sizes = [tuple(map(int, each)) for each in _STATED_SIZE.findall(sound.extra_info)]
                is_short = any(real + 8 < stated < _UNKNOWN_SIZE for stated, real in sizes)
                if is_short or _LOST_END.search(sound.extra_info):
                    raise DamagedRecording(self.name, "its end is missing")
                yield sound, file
        except (OSError, soundfile.SoundFileError) as error:
            reason = getattr(error, "error_string", None) or getattr(error, "strerror", None) or brief(error)
            raise DamagedRecording(self.name, reason.rstrip(".").lower().removeprefix("error : ")) from error

    def _blocks(self, sound: Any, file: Any) -> Iterator[np.ndarray]:
        left = count = self._checked(sound.frames, sound.samplerate)
        if self.start:
            sound.seek(round(self.start * sound.samplerate))
        size = _SAMPLES_AT_ONCE // sound.channels
        while left and len(block := sound.read(min(left, size), "float32", always_2d=True)):
            left -= len(block)
            yield block
        read, size, _ = file.tell(), file.seek(0, os.SEEK_END), file.seek(0)
        if sound.format == "MP3" and not _MP3_LENGTH.search(file.read(_MP3_START)):
            if self.end is None and read < _LEAST_SHARE_READ * size:
                raise DamagedRecording(
                    self.name, "it has no header for its length, so only a part can be decoded"
                )
        elif left > SECONDS_OF_ROUNDING * sound.samplerate:
            lost, stated = left / sound.samplerate, count / sound.samplerate
            raise DamagedRecording(self.name, f"{lost:.1f} of its {stated:.1f} seconds are missing")
        if left == count:
            raise DamagedRecording(self.name, "it is empty")


def _by_channel(array: np.ndarray) -> np.ndarray:
    """[samples, channels] in float32. Libraries differ in which axis they put first, and the channels are the fewer."""
    array = array[:, None] if array.ndim == 1 else array.T if len(array) < array.shape[-1] else array
    if array.ndim != 2 or array.shape[1] > _MOST_CHANNELS or array.dtype.char not in "efdhi":
        raise UQError(
            f"An array of {array.dtype} in the shape {array.shape} is not one recording.",
            "Give floats from -1 to 1, int16 or int32, with one axis for time and at most one for channels.",
        )
    return array.astype(np.float32) / (np.iinfo(array.dtype).max + 1 if array.dtype.kind == "i" else 1)


def _resampled(blocks: Iterator[np.ndarray], own_rate: int, rate: int) -> np.ndarray:
    mixed = (block.mean(1) for block in blocks)
    if own_rate == rate:
        return np.concatenate(list(mixed))
    require_extra("audio", "A model that reads recordings", "soxr")
    import soxr

    stream = soxr.ResampleStream(own_rate, rate, 1)
    parts = [stream.resample_chunk(block) for block in mixed]
    return np.concatenate([*parts, stream.resample_chunk(np.empty(0, np.float32), last=True)])


def is_recording(given: Any) -> bool:
    """Whether `given` is one recording, and not several."""
    if isinstance(given, Mapping):
        return "array" in given or given.keys() == {"bytes", "path"}
    if isinstance(given, tuple):
        return _rate_last(given) is not None
    return isinstance(given, Recording | str | os.PathLike | bytes) or getattr(given, "ndim", 0) in (1, 2)


def _rate_last(given: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """(samples, rate), if `given` is those in either order. SciPy and Gradio put the rate first."""
    for pair in (given, given[::-1]) if len(given) == 2 else ():
        if (
            getattr(pair[0], "ndim", 0)
            and isinstance(pair[1], int | np.integer)
            and int(pair[1]) >= LOWEST_RATE
        ):
            return pair
    return None


def is_audio_name(name: str) -> bool:
    return name.lower().endswith(AUDIO_SUFFIXES)


def recordings_under(folder: Path) -> list[Path]:
    return files_under(folder, is_audio_name)
