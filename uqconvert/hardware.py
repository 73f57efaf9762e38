"""The choice of device and precision, and all that differs between kinds of device, their rounding included."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uqconvert import distributed
from uqconvert.errors import UQError, brief
from uqconvert.torch_internals import cpu_has_bfloat16

_PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_WITH_FLOAT64 = ("cpu", "cuda")
# TensorFloat-32 moves a ResNet-50's output by a fifth of this.
ROUNDED_FLOAT32 = 1e-2
_BY_CUDNN = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
    nn.RNNBase,
)
_BYTES_FOR_DRAWS = 512 * 2**20
_TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 1e-1}
_Check = tuple[Tensor, Callable[[], UQError]]
_pending_checks: ContextVar[list[_Check] | None] = ContextVar("pending_checks", default=None)


def resolve_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    if str(name).startswith("cuda"):
        _require_a_gpu_each()
    if str(name) == "cuda" and distributed.uses_nccl():
        distributed.take_own_gpu()
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UQError(f"The device '{name}' cannot be used: {brief(error)}.", "Use auto or cpu.") from error


def _require_a_gpu_each() -> None:
    processes, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if distributed.uses_nccl() and processes > gpus:
        raise UQError(
            f"This machine runs {processes} processes and has {gpus} GPU{'s' * (gpus != 1)}, but each process needs its own.",
            f"Start torchrun with --nproc-per-node {gpus}, or pass --device cpu.",
        )


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """For targets, which keep their type wherever the device has it."""
    narrow = tensor.dtype == torch.float64 and device.type not in _WITH_FLOAT64
    return (tensor.float() if narrow else tensor).to(device)


def constants(values: Sequence[float], like: Tensor) -> Tensor:
    """`values` in the type and on the device of `like`. CUDA does not wait for this copy, as it does in `new_tensor`."""
    return torch.tensor(values, dtype=like.dtype, device="cpu").to(like.device, non_blocking=like.is_cuda)


def require_none(faults: Tensor, error: Callable[[], UQError]) -> None:
    """Raise `error()` if any of `faults` is true: at once, or at the end of `checking_later`."""
    if (pending := _pending_checks.get()) is not None:
        pending.append((faults.any(), error))
    elif faults.any():
        raise error()


@contextmanager
def checking_later() -> Iterator[None]:
    """Reading a check's result waits for an accelerator, so the block's work is all sent there first."""
    pending: list[_Check] = []
    token = _pending_checks.set(pending)
    try:
        yield
    finally:
        _pending_checks.reset(token)
    for failed, error in pending:
        if failed:
            raise error()


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """On CUDA, use the kernels that add in a fixed order, wherever PyTorch has one, so that a seed repeats a run."""
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    memory: Any = torch.utils.deterministic
    before = torch.backends.cudnn.benchmark, memory.fill_uninitialized_memory
    torch.backends.cudnn.benchmark = memory.fill_uninitialized_memory = False
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*use_deterministic_algorithms")
            yield
    finally:
        torch.use_deterministic_algorithms(False)
        torch.backends.cudnn.benchmark, memory.fill_uninitialized_memory = before


def room_for_draws(device: torch.device) -> int:
    """The bytes that the weights of draws may take between calls. A GPU would wait while they were made again."""
    own = torch.cuda.get_device_properties(device).total_memory // 4 if device.type == "cuda" else 0
    return max(own, _BYTES_FOR_DRAWS)


@contextmanager
def differentiable(modules: Iterable[nn.Module]) -> Iterator[None]:
    """For a pass that may be differentiated. cuDNN refuses that for a recurrent layer in eval mode."""
    before = torch.backends.cudnn.enabled
    if torch.is_grad_enabled() and any(
        isinstance(each, nn.RNNBase) and not each.training for each in modules
    ):
        torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and cpu_has_bfloat16()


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


def without_autocast(kind: str) -> AbstractContextManager[Any]:
    """Where autocast is off it does nothing, since torch.export cannot save a size that two such regions share."""
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


def rounds_float32(device: torch.device, net: nn.Module | None = None) -> bool:
    """Whether products of float32 numbers may lose digits there, as under TensorFloat-32: in `net`, or in any network.

    cuDNN chooses its kernels by the sizes, so trying shows only the settings of the processor and of CUDA's matrix products.
    """
    if (
        device.type == "cuda"
        and net is not None
        and not any(isinstance(each, _BY_CUDNN) for each in net.modules())
    ):
        square = torch.full((256, 256), 1 + 2**-14, dtype=torch.float32, device=device)
        with torch.autocast("cuda", enabled=False):
            return bool((square @ square).max() == 256)
    if device.type != "cpu":
        return True
    x = torch.full((1, 64, 8, 8), 1 + 2**-14, dtype=torch.float32, device=device)
    square = x.view(64, 64)
    with torch.autocast("cpu", enabled=False):
        return bool((square @ square).max() == 64 or F.conv2d(x, square[..., None, None]).max() == 64)


def generator_states(device: torch.device) -> list[Tensor]:
    """The states of the global generators that code on `device` can draw from: the processor's, and then its own."""
    own = [] if device.type in ("cpu", "meta") else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *own]


def set_generator_states(states: list[Tensor], device: torch.device) -> None:
    torch.set_rng_state(states[0])
    if len(states) > 1:
        torch.get_device_module(device).set_rng_state(states[1], device)


@contextmanager
def generators_kept(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Put the global generators back afterwards. With a `seed`, they start from it."""
    states = generator_states(device)
    try:
        if seed is not None:
            # torch.manual_seed takes a millisecond for each kind of accelerator that is not in use.
            (torch.default_generator if device.type == "cpu" else torch).manual_seed(seed)
        yield
    finally:
        set_generator_states(states, device)


def agree(actual: Tensor, expected: Tensor, tolerance: float = 1e-3, net: nn.Module | None = None) -> bool:
    """Whether two outputs of `net` are `within` the tolerance, with more room where their device rounds its products."""
    return within(actual, expected, tolerance) or (
        within(actual, expected, ROUNDED_FLOAT32)
        and any(rounds_float32(t.device, net) for t in (actual, expected))
    )


def within(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """`tolerance` is a share of the largest expected value; half precision gets more."""
    if actual.shape != expected.shape:
        return False
    tolerance = max(tolerance, _TOLERANCES.get(actual.dtype, 0), _TOLERANCES.get(expected.dtype, 0))
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    scale = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0.0
    return torch.allclose(actual, expected, rtol=0, atol=tolerance * scale + 1e-12, equal_nan=True)
