"""The choice of device and precision."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from uqconvert.errors import UQError, brief

_PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def resolve_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UQError(f"The device '{name}' cannot be used: {brief(error)}.", "Use auto or cpu.") from error


def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and (
        torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    )


def resolve_precision(name: str | None, device: torch.device, weights: torch.dtype) -> torch.dtype | None:
    """The reduced precision to compute in, or None for the weights' own. Only float32 can be reduced."""
    if name not in (None, "auto", *_PRECISIONS):
        raise UQError(f"There is no precision '{name}'.", f"Use auto, {', '.join(_PRECISIONS)}.")
    if name in (None, "float32") or weights != torch.float32:
        return None
    if name == "auto":
        return torch.bfloat16 if has_native_bfloat16(device) else None
    return _PRECISIONS[str(name)]


def computing_in(dtype: torch.dtype | None, device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if dtype is None else torch.autocast(device.type, dtype)
