"""Numbers as spreadsheets write them: with decimal commas, separators of thousands, brackets and wide digits."""

import re

import numpy as np

_TRUTH = {"true": "1", "false": "0"}
_ACCOUNTING_NEGATIVE = re.compile(r"^\((.+)\)$|^(.+)-$")
_TO_ASCII = str.maketrans("\u2212\u2019\u00a0\u202f\u2009", "-'   ") | {
    full_width: full_width - 0xFEE0 for full_width in range(0xFF01, 0xFF5F)
}


def parsed(texts: list[str], mark: str, group: str) -> np.ndarray:
    """The cells as numbers under one convention, with NaN where it does not fit."""
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{group} ']\d{{3}})+)"
    number = re.compile(rf"[+-]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?")
    digits = str.maketrans(mark, ".", f"{group} '")
    values = [float(text.translate(digits)) if number.fullmatch(text) else np.nan for text in texts]
    return np.array(values)


def in_ascii(cell: object) -> str:
    text = str(cell).strip()
    text = _TRUTH.get(text.lower(), text) if text.isascii() else text.translate(_TO_ASCII)
    return _ACCOUNTING_NEGATIVE.sub(r"-\1\2", text) if text.endswith((")", "-")) else text
