"""PyTorch's first format, a tar file, which `torch.load` reads only by running whatever the file says.

Its member `storages` has the numbers, `tensors` says which of them each tensor is, and `pickle` is the saved object.
"""

import io
import pickle
import struct
import tarfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

_DTYPES = {
    "Float": torch.float32,
    "Double": torch.float64,
    "Half": torch.float16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
}
_MEMBERS = {"storages", "tensors", "pickle"}


class BlockedError(pickle.UnpicklingError):
    """Its argument is the name of something that is no weight."""


class _Parameter:
    """It got its tensor as an argument in some releases, and with its state in others."""

    data: Any = None

    def __init__(self, data: Any = None, *_: Any) -> None:
        self.data = data

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, tuple) and state and isinstance(state[0], Tensor):
            self.data = state[0]


class _Reader(pickle.Unpickler):
    """It imports nothing. A class of storage or tensor stands for its type of number."""

    def __init__(self, file: IO[bytes], tensors: Mapping[int, Tensor] | None = None) -> None:
        super().__init__(file, encoding="utf-8")
        self.tensors = tensors or {}

    def find_class(self, module: str, name: str) -> Any:
        kind = name.removesuffix("Storage").removesuffix("Tensor")
        if module in ("torch", "torch.cuda") and kind in _DTYPES:
            return _DTYPES[kind]
        known = {"collections.OrderedDict": OrderedDict, "torch.nn.parameter.Parameter": _Parameter}
        if (found := known.get(f"{module}.{name}")) is None:
            raise BlockedError(f"{module}.{name}")
        return found

    def persistent_load(self, key: Any) -> Tensor:
        if isinstance(key, tuple):
            raise BlockedError("a module's class")
        return self.tensors[int(key)]


def is_legacy_checkpoint(path: Path) -> bool:
    try:
        with tarfile.open(path, "r:") as archive:
            return set(archive.getnames()) >= _MEMBERS
    except tarfile.TarError:
        return False


def read_legacy_checkpoint(path: Path) -> Any:
    with tarfile.open(path, "r:") as archive:

        def member(name: str) -> IO[bytes]:
            if (
                not (entry := archive.getmember(name)).isfile()
                or entry.issparse()
                or not (file := archive.extractfile(entry))
            ):
                raise ValueError(f"its member {name} is not a plain file")
            return io.BytesIO(file.read())

        return _plain(
            _Reader(member("pickle"), _tensors(member("tensors"), _storages(member("storages")))).load()
        )


def _storages(file: IO[bytes]) -> dict[int, Tensor]:
    storages = {}
    for _ in range(_Reader(file).load()):
        key, _device, dtype = _Reader(file).load()
        (count,) = _integers(file, 1)
        if len(content := bytearray(file.read(count * dtype.itemsize))) != count * dtype.itemsize:
            raise ValueError("a storage is cut short")
        storages[key] = torch.frombuffer(content, dtype=dtype) if count else torch.empty(0, dtype=dtype)
    for key, whole, start, count in _Reader(file).load():
        storages[key] = storages[whole][start : start + count]
    return storages


def _tensors(file: IO[bytes], storages: Mapping[int, Tensor]) -> dict[int, Tensor]:
    tensors = {}
    for _ in range(_Reader(file).load()):
        key, storage, _type = _Reader(file).load()
        (axes,) = struct.unpack("<i4x", file.read(8))
        shape, strides, (offset,) = _integers(file, axes), _integers(file, axes), _integers(file, 1)
        tensors[key] = storages[storage].as_strided(
            shape, strides, storages[storage].storage_offset() + offset
        )
    return tensors


def _integers(file: IO[bytes], count: int) -> tuple[int, ...]:
    return struct.unpack(f"<{count}q", file.read(8 * count))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return value.data if isinstance(value, _Parameter) else value
