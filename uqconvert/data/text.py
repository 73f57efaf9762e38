"""Read a text file in whichever encoding an editor or a spreadsheet gave it."""

import codecs
import json
from pathlib import Path

from uqconvert.errors import UQError
from uqconvert.messages import note

_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_text(path: Path) -> str:
    """The file's text, with plain line ends and no byte-order mark."""
    from bs4 import UnicodeDammit

    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UQError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    if raw.startswith(_WORKBOOK_SIGNATURES):
        raise UQError(f"{path} is a workbook or an archive, not text.", "Save it as CSV, or unpack it.")
    if raw in (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return ""
    # Statistical detectors misread short files, so the candidates are fixed: Unicode, then Windows-1252.
    decoded = UnicodeDammit(raw, user_encodings=[json.detect_encoding(raw), "cp1252"])
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
    if not encoding.startswith(("utf", "cp1252")) or decoded.contains_replacement_characters or "\0" in text:
        raise UQError(f"{path} is not a text file in a known encoding.", "Save it as UTF-8.")
    if encoding == "cp1252":
        note(f"{path} is not UTF-8, so it was read as Windows-1252.")
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
