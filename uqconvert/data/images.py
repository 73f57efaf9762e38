"""Find the files that hold one input each, and decode 8-bit pictures."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from uqconvert.errors import MAX_IMAGE_PIXELS, MAX_IMAGE_VALUES, UQError, brief
from uqconvert.messages import listing, warn

# HEIC is listed although Pillow cannot read it, so that such files are reported rather than passed over.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".heic", ".heif"),
)
ARRAY_SUFFIXES = (".npy", ".npz")
# Pillow hands some other formats, such as EPS, to an outside interpreter.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


class UnreadableImage(UQError):
    """One file cannot be decoded. Whoever reads many can go on, and report it with `warn_unreadable`."""

    def __init__(self, path: object, reason: str) -> None:
        super().__init__(f"Cannot read the image {path}: {reason}.", "Replace or remove it.")
        self.path, self.reason = path, reason

    def __reduce__(self) -> tuple[type, tuple[object, str]]:
        return type(self), (self.path, self.reason)


@dataclass(frozen=True)
class Bands:
    """`values` is [bands, height, width], as stored. The first are colours in Pillow's `mode`, if the image has one."""

    values: np.ndarray
    mode: str = ""
    has_alpha: bool = False
    orientation: int = 1
    # The declared depth, where it may be less than that of the array's type.
    bits: int | None = None
    white_is_zero: bool = False
    premultiplied: bool = False
    # [3, indices], from 0 to 255.
    palette: np.ndarray | None = None

    @property
    def colours(self) -> int:
        return Image.getmodebands(self.mode) if self.mode else 0


def check_size(path: Path, height: int, width: int, bands: int) -> None:
    if height * width > MAX_IMAGE_PIXELS or height * width * bands > MAX_IMAGE_VALUES:
        raise UnreadableImage(
            path,
            f"{width} x {height} x {bands} is over {MAX_IMAGE_PIXELS:,} pixels or {MAX_IMAGE_VALUES:,} values",
        )


def warn_unreadable(errors: Sequence[UnreadableImage], total: int) -> None:
    if errors:
        names = listing((f"{error.path} ({error.reason})" for error in errors), 20)
        warn(f"{len(errors)} of {total} images are unreadable and were left out: {names}.")


@cache
def known_formats() -> tuple[str, ...]:
    """Pillow raises for a format that it does not know, as AVIF is before 11.3."""
    return tuple(name for name in _FORMATS if name in Image.registered_extensions().values())


def decode(path: str | Path) -> Image.Image:
    """Decode a file, upright, in its own mode."""
    try:
        with Image.open(path, formats=known_formats()) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise ValueError(f"{image.width} x {image.height} is over {MAX_IMAGE_PIXELS:,} pixels")
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return image
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage(path, "not in a known image format") from error
    except Exception as error:  # Pillow's decoders raise many types for a damaged file.
        raise UnreadableImage(path, getattr(error, "strerror", None) or brief(error)) from error


def with_channels(image: Image.Image, channels: int) -> Image.Image:
    """An 8-bit picture in 1 to 4 channels. The last of 2 or 4 is transparency."""
    mode = _MODES[channels]
    image = image.convert("LA") if image.mode == "La" else image  # Pillow converts it to nothing else.
    if image.has_transparency_data and not mode.endswith("A"):
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert("RGBA").convert(mode)


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_array_name(name: str) -> bool:
    return name.lower().endswith(ARRAY_SUFFIXES)


def is_input_name(name: str) -> bool:
    return is_image_name(name) or is_array_name(name)


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _SYSTEM_FOLDERS


def folder_contents(
    folder: Path, wanted: Callable[[str], bool] = is_input_name
) -> tuple[list[Path], list[Path]]:
    """The visible subfolders and the `wanted` files directly in a folder, each sorted by name."""
    try:
        with os.scandir(folder) as scan:
            entries = sorted((entry.name, entry.is_dir()) for entry in scan if _is_visible(entry.name))
    except OSError as error:
        raise UQError(f"Cannot list {folder}: {error.strerror}.", "Check the path.") from error
    folders = [folder / name for name, is_folder in entries if is_folder]
    return folders, [folder / name for name, is_folder in entries if not is_folder and wanted(name)]


def files_under(folder: Path, wanted: Callable[[str], bool], above: tuple[Path, ...] = ()) -> list[Path]:
    """The `wanted` files at any depth. `above` stops a link that leads back to an enclosing folder."""
    if (real := folder.resolve()) in above:
        return []
    folders, files = folder_contents(folder, wanted)
    return files + [file for each in folders for file in files_under(each, wanted, (*above, real))]


def images_under(folder: Path) -> list[Path]:
    """The images at any depth or, if there are none, the arrays. Arrays among images are something else, such as features."""
    files = files_under(folder, is_input_name)
    return [file for file in files if is_image_name(file.name)] or files


def no_images(folder: Path) -> UQError:
    return UQError(
        f"{folder} holds no images.", "Give a folder of JPEG, PNG, TIFF, BMP, GIF, WebP or NumPy files."
    )


def find_images(paths: Iterable[str | Path]) -> list[Path]:
    """The files among `paths`, and the images under the folders among them, in the order given."""
    found: list[Path] = []
    for path in map(Path, paths):
        if not path.exists():
            raise UQError(f"{path} does not exist.", "Check the path.")
        images = images_under(path) if path.is_dir() else [path]
        if not images:
            raise no_images(path)
        found += images
    return found
