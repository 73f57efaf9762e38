"""Telling what a file is from its content, and reading it without running code from it."""

import argparse
import json
import pickle
import pickletools
import re
import types
import warnings
import zipfile
from collections import deque
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from uqconvert.checkpoints.legacy_tar import BlockedError, is_legacy_checkpoint, read_legacy_checkpoint
from uqconvert.errors import UQError, brief

_AGAIN = "Download or copy it again."
_SAVE_WEIGHTS = "Pass the original model's weights, saved with torch.save(model.state_dict(), FILE)."
_MAX_SAFETENSORS_HEADER = 100_000_000
_FOREIGN = [
    (rb"version https://git-lfs", "a Git LFS pointer, not the weights", "Run `git lfs pull` to fetch them."),
    (rb"(?i)\s*<(!doctype|html|\?xml)", "a web page, not the weights", "Download the raw file."),
    (
        rb"(?s)\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]",
        "an ONNX model, with no PyTorch layers",
        _SAVE_WEIGHTS,
    ),
    (rb"\x89HDF", "an HDF5 file, such as Keras writes", "Only PyTorch networks can be converted."),
    (rb"GGUF", "a GGUF model, with no PyTorch layers", _SAVE_WEIGHTS),
    (rb"\x1f\x8b", "a gzip archive", "Unpack it, and pass the checkpoint inside."),
]


class _Unread:
    """Stands in for an object that no weight depends on, so that its own class never sees the file."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


_UNREAD = [
    "torch.torch_version.TorchVersion",
    # All but the first are what a defaultdict makes its values with.
    *(f"builtins.{name}" for name in ("range", "list", "dict", "tuple", "int", "float", "bool", "str")),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"numpy.{name}" for name in ("dtype", "ndarray")),
    *(f"datetime.{name}" for name in ("datetime", "date", "timedelta", "timezone")),
    *(
        f"{module}.{pure}{system}Path"
        for module in ("pathlib", "pathlib._local")
        for pure in ("", "Pure")
        for system in ("Posix", "Windows")
    ),
]
_HARMLESS: list[Any] = [
    (argparse.Namespace, "argparse.Namespace"),
    (types.SimpleNamespace, "types.SimpleNamespace"),
    # The safe reader fills only plain dicts and lists.
    (lambda *_: {}, "collections.defaultdict"),
    (lambda *_: [], "collections.deque"),
    *((_Unread, name) for name in _UNREAD),
]


def is_converted(path: str | Path) -> bool:
    """Whether uqconvert wrote this file. Only the header is read, so a truncated one still counts."""
    try:
        with Path(path).open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > _MAX_SAFETENSORS_HEADER or file.peek(1)[:1] != b"{":
                return False
            return "uqconvert" in json.loads(file.read(length)).get("__metadata__", {})
    except (OSError, ValueError, TypeError, RecursionError):
        return False


def read(path: Path, trust_pickle: bool) -> tuple[Any, dict[str, str]]:
    """The object in a checkpoint, on the CPU, and the metadata of a safetensors header."""
    start = _first_bytes(path)
    if start[8:9] == b"{" and int.from_bytes(start[:8], "little") <= _MAX_SAFETENSORS_HEADER:
        return _read_safetensors(path)
    if start.startswith(b"PK"):
        _check_archive(path)
    elif not start.startswith(b"\x80"):
        if is_legacy_checkpoint(path):
            return _read_tar(path, trust_pickle), {}
        raise _not_a_checkpoint(path, start)
    return _read_pickle(path, trust_pickle), {}


def _first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(64)
    except OSError as error:
        raise UQError(f"{path} cannot be read: {error.strerror}.", "Check its permissions.") from error


def _not_a_checkpoint(path: Path, start: bytes) -> UQError:
    if not start:
        return UQError(f"{path} is empty.", _AGAIN)
    for signature, what, remedy in _FOREIGN:
        if re.match(signature, start):
            return UQError(f"{path} is {what}.", remedy)
    return UQError(f"{path} is not a PyTorch or safetensors checkpoint, or is damaged.", _SAVE_WEIGHTS)


def _damaged(path: Path, error: BaseException) -> UQError:
    return UQError(f"{path} is truncated or damaged ({brief(error, 100)}).", _AGAIN)


def _read_safetensors(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    try:
        with safe_open(path, "pt") as file:
            return {key: file.get_tensor(key) for key in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise _damaged(path, error) from error


def _check_archive(path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.partition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
        raise _damaged(path, error) from error
    if "constants.pkl" in members:
        raise UQError(
            f"{path} is a TorchScript program, whose layers cannot be replaced.",
            "If you trust it, save torch.jit.load(FILE).state_dict() with torch.save, and pass that.",
        )
    if "archive_format" in members:
        raise UQError(f"{path} is a torch.export program, whose layers cannot be replaced.", _SAVE_WEIGHTS)
    if "data.pkl" not in members:
        raise UQError(
            f"{path} is a zip archive, not a checkpoint.", "Unpack it, and pass the checkpoint inside."
        )


def _read_tar(path: Path, trust_pickle: bool) -> Any:
    try:
        return read_legacy_checkpoint(path)
    except BlockedError as error:
        if trust_pickle:
            return _read_pickle(path, trust_pickle)
        raise _needs_trust(path, f"holds a whole pickled module or another Python object ({error})") from None
    except Exception as error:  # A damaged pickle can raise anything.
        raise _damaged(path, error) from error


def _needs_trust(path: Path, reason: str) -> UQError:
    return UQError(
        f"{path} {reason}, and loading it could run code from the file.",
        "If you trust its author, pass --trust-pickle; or ask for a plain state_dict().",
    )


def _read_pickle(path: Path, trust_pickle: bool) -> Any:
    try:
        with torch.serialization.safe_globals(_HARMLESS):
            return _torch_load(path, weights_only=not trust_pickle)
    except (ImportError, AttributeError) as error:
        if not trust_pickle:
            raise _damaged(path, error) from error
        raise UQError(
            f"{path} needs code that cannot be imported: {brief(error)}.",
            "Pass --arch file.py:factory with the file that defines it, or save the model's state_dict().",
        ) from error
    except Exception as error:  # A damaged pickle can raise anything.
        if isinstance(error, pickle.UnpicklingError) and (reason := _why_blocked(path, str(error))):
            raise _needs_trust(path, reason) from None
        raise _damaged(path, error.__context__ or error) from error


def _torch_load(path: Path, weights_only: bool) -> Any:
    # An open file, because torch picks the format of a path by its ending.
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        return torch.load(file, map_location="cpu", weights_only=weights_only)


def _why_blocked(path: Path, message: str) -> str | None:
    if _is_cut_short(path):  # Half of a harmless name reads as an unknown one.
        return None
    if found := re.search(r"GLOBAL ([\w.]+) (?:was not|whose module)", message):
        return f"holds a whole pickled module or another Python object ({found[1]})"
    if "Unsupported operand" in message and (protocol := _pickle_protocol(path)) > 2:
        return f"uses pickle protocol {protocol}, which the safe reader lacks"
    return None


def _is_cut_short(path: Path) -> bool:
    """Whether a file in torch's old format ends inside the four pickles that it starts with."""
    if b"\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8" not in _first_bytes(path):  # That format's magic number.
        return False
    with path.open("rb") as file:
        try:
            for _ in range(4):
                deque(pickletools.genops(file), maxlen=0)
        except (ValueError, MemoryError):
            return True
    return False


def _pickle_protocol(path: Path) -> int:
    start = _first_bytes(path)
    if start.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            try:
                start = archive.open(name).read(2)
            except zipfile.BadZipFile:
                return 0
    return start[1] if len(start) > 1 and start[1] <= pickle.HIGHEST_PROTOCOL else 0
