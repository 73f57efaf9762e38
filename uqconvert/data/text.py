"""Read a text file in whichever encoding an editor or a spreadsheet gave it."""

import codecs
from pathlib import Path

from uqconvert.errors import UQError
from uqconvert.messages import note

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_text(path: Path) -> str:
    """The file's text, with plain line ends and no byte-order mark."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UQError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    if raw.startswith(_WORKBOOK_SIGNATURES):
        raise UQError(f"{path} is a workbook or an archive, not text.", "Save it as CSV, or unpack it.")
    text = _decode(raw, path)
    if text is None or "\0" in text:
        raise UQError(f"{path} is not a text file in a known encoding.", "Save it as UTF-8.")
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def _decode(raw: bytes, path: Path) -> str | None:
    marked = [encoding for mark, encoding in _BYTE_ORDER_MARKS if raw.startswith(mark)]
    if not marked and b"\0" in raw[:2]:
        marked = ["utf-16-be" if raw[0] == 0 else "utf-16-le"]
    for encoding in marked[:1] or ["utf-8", "cp1252"]:
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        if encoding == "cp1252":
            note(f"{path} is not UTF-8, so it was read as Windows-1252.")
        return text
    return None
