"""What an uploaded file is, and what it would unpack to. Only its content counts, never its name."""

import io
import math
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import tifffile
from PIL import Image

from uqconvert.data.audio import Recording
from uqconvert.data.images import UnreadableImage, is_array_name, known_formats
from uqconvert.errors import UQError, brief

# The readers choose among these by a file's ending. They tell all other images by their content.
_SUFFIXES = {b"\x93NUMPY": ".npy", b"PK": ".npz", b"II": ".tif", b"MM": ".tif", b"\x89PNG": ".png"}
# Pillow holds a colour pixel in this many bytes, and a sample of sound is one float32.
_BYTES_EACH = 4


class Upload(NamedTuple):
    """A request's body, or one file of a form. `name` is only ever shown."""

    name: str
    content: bytes

    @property
    def suffix(self) -> str:
        return next((suffix for start, suffix in _SUFFIXES.items() if self.content.startswith(start)), "")

    @property
    def is_array(self) -> bool:
        return is_array_name(self.suffix)


class Room:
    """The memory that one request's files may still unpack to, and its tokens. An input that does not fit takes none."""

    def __init__(self, megabytes: float, tokens: int) -> None:
        self.megabytes, self.left = megabytes, megabytes * 1e6
        self.tokens = self.tokens_left = tokens

    def take_tokens(self, count: int) -> None:
        """A tagger cuts no text, so one upload could otherwise hold the model for hours."""
        if count > self.tokens_left:
            raise UQError(
                f"Row 0 has {count:,} tokens, and a request's texts may have {self.tokens:,} in all.",
                "Send fewer or shorter texts, or start the server with a larger --max-tokens.",
            )
        self.tokens_left -= count

    def take(self, upload: Upload, size: float) -> None:
        if size > self.left:
            raise UQError(
                f"Unpacked, {upload.name} takes {size / 1e6:,.1f} MB, and a request's files may take {self.megabytes:g} MB in all.",
                "Send fewer or smaller files, or start the server with a larger --max-unpacked-megabytes.",
            )
        self.left -= size


@contextmanager
def on_disk(upload: Upload, room: Room, short_side: int = 0) -> Iterator[Path]:
    """An image or an array as a file that is safe to read, alone in its folder. Errors name the upload, not that file.

    `short_side` is what an image is enlarged to, if it keeps its proportions.
    """
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, f"upload{upload.suffix}")).write_bytes(upload.content)
        try:
            room.take(upload, _unpacked_bytes(path, short_side))
            yield path
        except UQError as error:
            raise UQError(error.cause.replace(str(path), upload.name), error.remedy) from None


def _unpacked_bytes(path: Path, short_side: int) -> float:
    """From the header alone."""

    def as_picture(width: int, height: int) -> float:
        return _BYTES_EACH * width * height * max(short_side / min(width, height), 1) ** 2

    try:
        if path.suffix == ".npy":
            return path.stat().st_size
        if path.suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                return sum(member.file_size for member in archive.infolist())
        if path.suffix == ".tif":
            _keep_to_itself(path)
            with tifffile.TiffFile(path) as tiff:
                series, page = tiff.series[0], tiff.series[0].keyframe
                tiles = math.prod(page.chunks) * math.prod(page.chunked) * len(series) * series.dtype.itemsize
                return max(series.nbytes, tiles, as_picture(page.imagewidth, page.imagelength))
        with Image.open(path, formats=known_formats()) as image:
            return as_picture(*image.size)
    except UQError:
        raise
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage(path, "not in a known image format") from error
    except Exception as error:  # The libraries raise many types for a damaged file.
        raise UQError(f"Cannot read {path}: {brief(error)}.", "Send a whole image or NumPy file.") from error


def _keep_to_itself(path: Path) -> None:
    """An OME-TIFF may name other files for its planes, which tifffile would open wherever they are."""
    with tifffile.TiffFile(path) as tiff:
        if (description := tiff.ome_metadata) is None:
            return
    root = ElementTree.fromstring(description)
    files = {each.text for each in root.iter() if each.tag.endswith("UUID")}
    if "UUID" not in root.attrib and len(files) == 1 and (only := next(iter(files))):
        # Such a file knows itself by its name, which it has lost here.
        root.set("UUID", only)
        ElementTree.register_namespace("", root.tag[1:].partition("}")[0])
        tifffile.tiffcomment(path, ElementTree.tostring(root))
    if files - {root.get("UUID", "")}:
        raise UQError(f"The OME-TIFF {path} has planes in other files.", "Save them all in one file.")


@dataclass(frozen=True, eq=False)
class _UploadedRecording(Recording):
    name: str = ""


def recording_in(upload: Upload, room: Room, rate: int) -> tuple[Recording, float]:
    """The recording, not yet decoded, and its seconds."""
    recording = _UploadedRecording(upload.content, name=upload.name)
    seconds = recording.seconds(rate)
    import soundfile  # `seconds` has said so if it is missing.

    header = soundfile.info(io.BytesIO(upload.content))
    room.take(upload, _BYTES_EACH * max(header.frames * header.channels, seconds * rate))
    return recording, seconds
