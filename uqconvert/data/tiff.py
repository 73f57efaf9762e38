"""Read the samples of a TIFF file, and what its tags say that they mean."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from uqconvert.data.images import Bands, check_size, decode
from uqconvert.messages import warn
from uqconvert.options import require_extra

_COLOURS: dict[int, str] = {
    PHOTOMETRIC.RGB: "RGB",
    PHOTOMETRIC.SEPARATED: "CMYK",
    PHOTOMETRIC.YCBCR: "YCbCr",
    PHOTOMETRIC.CIELAB: "LAB",
    PHOTOMETRIC.PALETTE: "P",
}
_JPEG = (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.JPEG_LOSSY, COMPRESSION.ALT_JPEG)
_IN_PYTHON = (
    COMPRESSION.NONE,
    COMPRESSION.DEFLATE,
    COMPRESSION.ADOBE_DEFLATE,
    COMPRESSION.LZMA,
    COMPRESSION.PACKBITS,
)
# What scanners write. Pillow's libtiff unpacks it, so that an ordinary scan needs no imagecodecs.
_IN_LIBTIFF = (
    COMPRESSION.LZW,
    COMPRESSION.PACKBITS,
    COMPRESSION.JPEG,
    COMPRESSION.OJPEG,
    COMPRESSION.CCITTRLE,
    COMPRESSION.CCITT_T4,
    COMPRESSION.CCITT_T6,
)


def read_tiff(path: Path, channels: int) -> Bands:
    """All the pages if they make up `channels` bands, and otherwise the first."""
    with tifffile.TiffFile(path) as tiff:
        series, page = tiff.series[0], tiff.series[0].keyframe
        height, width, samples = page.imagelength, page.imagewidth, page.samplesperpixel
        count = math.prod(series.shape) // (height * width)
        if samples < count != channels:
            warn(
                f"Some TIFF files have {count // samples} pages, which are not the model's {channels} channels. Only the first is read."
            )
        is_stack = samples < count == channels
        check_size(path, height, width, count if is_stack else samples)
        declared = _declared(page)
        is_in_python = (
            page.compression in _IN_PYTHON and page.bitspersample in (1, 8, 16, 32, 64) and page.predictor < 3
        )
        # Pillow reads one page, and would divide a band that is marked as premultiplying out of the others.
        suits_pillow = (
            not is_stack and not page.index and not (declared.premultiplied and samples == channels)
        )
        for_libtiff = page.compression in _IN_LIBTIFF or page.is_subsampled or not is_in_python
        if for_libtiff and suits_pillow and (unpacked := _unpacked_by_pillow(path, page, declared)):
            return unpacked
        if not is_in_python:
            form = f"a {page.bitspersample}-bit TIFF with compression {COMPRESSION(page.compression).name}"
            require_extra("codecs", f"Reading {path}, {form},", "imagecodecs")
        source = series if is_stack else page
        values = np.moveaxis(source.asarray(), (source.axes.index("Y"), source.axes.index("X")), (-2, -1))
        return replace(declared, values=values.reshape(-1, height, width))


def _declared(page: tifffile.TiffPage) -> Bands:
    """What the tags say, with no values yet."""
    extra = next(iter(page.extrasamples), None)
    has_alpha = extra in (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
    mode = _COLOURS.get(page.photometric, "L" if page.samplesperpixel == 1 + has_alpha else "")
    if (mode == "YCbCr" and page.samplesperpixel == 1) or (mode == "P" and page.colormap is None):
        mode = "L"
    elif mode == "YCbCr" and page.compression in _JPEG and page.planarconfig == PLANARCONFIG.CONTIG:
        mode = "RGB"  # The JPEG decoder converts it.
    palette = None
    if mode == "P":
        # The entries have 16 bits, but some programs write them with 8.
        palette = np.asarray(page.colormap)
        palette = (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8)
    return Bands(
        np.empty(0),
        mode,
        has_alpha,
        page.tags.valueof("Orientation", 1),
        page.bitspersample if isinstance(page.bitspersample, int) else None,
        # tifffile reports white-is-zero for a file that does not say, too.
        page.tags.valueof("PhotometricInterpretation") == PHOTOMETRIC.MINISWHITE,
        extra == EXTRASAMPLE.ASSOCALPHA,
        palette,
    )


def _unpacked_by_pillow(path: Path, page: tifffile.TiffPage, declared: Bands) -> Bands | None:
    """The stored samples, upright, or None where Pillow would not give all of them whole."""
    bits, samples = page.bitspersample, page.samplesperpixel
    if (
        page.compression not in _IN_PYTHON + _IN_LIBTIFF
        or page.sampleformat != 1
        or (samples > 1 and bits != 8)
        or bits > 16
    ):
        return None
    is_planar = samples > 1 and page.planarconfig != PLANARCONFIG.CONTIG
    if (is_planar and declared.mode != "RGB") or (page.parent.is_bigtiff and page.parent.byteorder == ">"):
        return None
    try:
        with Image.open(path, formats=["TIFF"]) as header:
            if len(header.getbands()) != samples:
                return None
    except Image.UnidentifiedImageError:
        return None
    image = decode(path)
    values = np.atleast_3d(np.asarray(image.convert("L") if image.mode == "1" else image)).transpose(2, 0, 1)
    if image.mode in ("1", "L"):  # Pillow has stretched these to 8 bits, with black as zero.
        values = (255 - values if page.photometric == PHOTOMETRIC.MINISWHITE else values) // (
            255 // (2**bits - 1)
        )
    mode = "RGB" if image.mode == "RGB" else declared.mode
    return replace(declared, values=values, mode=mode, orientation=1, premultiplied=image.mode == "La")


def is_8_bit_picture(path: Path, channels: int, as_picture: bool) -> bool:
    """Whether a model with the depth "16-bit" takes the file as Pillow shows it."""
    with tifffile.TiffFile(path) as tiff:
        series, page = tiff.series[0], tiff.series[0].keyframe
        if page.dtype not in (np.uint8, bool):
            return False
        samples, has_alpha = page.samplesperpixel, _declared(page).has_alpha
        is_stack = samples < math.prod(series.shape) // (page.imagelength * page.imagewidth) == channels
        is_plain = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB) and page.bitspersample == 8
        colours = 3 if page.photometric == PHOTOMETRIC.RGB else 1
        is_picture = channels in (1, 3) and not is_stack and samples == colours + has_alpha
        return (as_picture and channels <= 4) or is_picture or not is_plain
