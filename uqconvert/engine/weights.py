"""A model's tensors: each listed once, copied and restored, and watched for changes."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from uqconvert.errors import UQError
from uqconvert.torch_internals import modules_of, storage_id, tensors_in, tensors_of, version_of

# Where a calibrated model's `state_dict` holds what is no weight.
CALIBRATION_KEY = "_calibration"
_FEWEST_SAMPLED, _LARGEST_MATRIX_READ_WHOLE = 1024, 2**16
_BYTES_SUMMED_AT_ONCE = 2**26
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_Identity = tuple[int, int, int]
# A tensor, and whether it is read whole.
_Part = tuple[_Identity, bool]
_at_rest: ContextVar[dict[Hashable, Any] | None] = ContextVar("at_rest", default=None)


def unique_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The live weights of `state_dict`. A tied one stands under its first name only."""
    state = model.state_dict(keep_vars=True)
    first_names = {id(tensor): name for name, tensor in reversed(state.items())}
    weights = (
        (name, t)
        for name, t in state.items()
        if isinstance(t, Tensor) and CALIBRATION_KEY not in name.split(".")
    )
    return {name: tensor for name, tensor in weights if first_names[id(tensor)] == name}


def is_finite(tensor: Tensor) -> bool:
    """Whether every value is finite, judged by the extremes, which takes one read and no memory."""
    return not tensor.numel() or bool(torch.stack(tensor.detach().aminmax()).isfinite().all())


def copy_of_state(model: nn.Module) -> dict[str, Tensor]:
    return {
        name: t.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, t in unique_tensors(model).items()
    }


def writable_state(model: nn.Module) -> dict[str, Tensor]:
    """The weights as safetensors takes them. Only those that are elsewhere, in another layout or views are copied."""
    tensors = {name: t.detach().cpu().contiguous() for name, t in unique_tensors(model).items()}
    owners = {storage_id(t): name for name, t in tensors.items() if t.nbytes == t.untyped_storage().nbytes()}
    return {name: t if owners.get(storage_id(t)) == name else t.clone() for name, t in tensors.items()}


def restore_state(
    model: nn.Module, state: Mapping[str, Tensor], resize: bool = False, share: bool = False
) -> None:
    """Give `model` exactly these tensors. An empty buffer, or with `resize` any buffer, takes the saved one's shape.

    With `share`, its parameters become views of them, for a model that is only checked and then dropped.
    """
    live = unique_tensors(model)
    faults = [f"{name} is missing" for name in live if name not in state]
    faults += [f"{name} is not expected" for name in state if name not in live]
    for name, tensor in live.items():
        flexible = not isinstance(tensor, nn.Parameter) and (resize or not tensor.numel())
        if name in state and state[name].shape != tensor.shape and not flexible:
            faults.append(f"{name} has shape {tuple(state[name].shape)}, not {tuple(tensor.shape)}")
    if faults:
        more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise UQError(
            f"The saved weights do not fit the network: {'; '.join(faults[:3])}{more}.",
            "Pass the architecture that was converted, as base= or --arch.",
        )
    with torch.no_grad():
        for name, tensor in live.items():
            if share and isinstance(tensor, nn.Parameter):
                tensor.data = state[name].detach().to(tensor)
            elif tensor.shape == state[name].shape:
                tensor.copy_(state[name])
            else:
                tensor.data = state[name].to(tensor, copy=True)
    clear_caches(model)


def clear_caches(model: nn.Module) -> None:
    """Some layers keep what they compute from their weights, until their mode is set."""
    for module in model.modules():
        if not module.training and type(module).train is not nn.Module.train:
            module.eval()


class Fingerprint:
    """The tensors' values, since version counters miss edits through `.data` and BatchNorm's own updates.

    Reading a large matrix takes as long as multiplying one input by it, so it is only sampled, in every row and
    every column. All other tensors are read whole, and so are the `copied` ones, which a program does not read live.
    """

    def __init__(self, tensors: Sequence[Tensor], copied: Iterable[Tensor] = ()) -> None:
        self.identity, always = _identity(tensors), set(map(id, copied))
        self.on_host: dict[_Part, np.ndarray] = {}
        elsewhere: dict[_Part, Tensor] = {}
        for identity, tensor in zip(self.identity, tensors, strict=True):
            if not (size := tensor.numel()):
                continue
            whole = tensor.ndim != 2 or size <= _LARGEST_MATRIX_READ_WHOLE or id(tensor) in always
            if _is_on_host(tensor):
                step = 1 if whole else _step_through(tensor)
                self.on_host[identity, whole] = _memory_of(tensor).numpy()[::step]
            else:
                elsewhere[identity, whole] = tensor
        self.parts, self.gathered = [*self.on_host, *elsewhere], _Gathered(elsewhere)
        self.digests = self._read()

    @classmethod
    def of(cls, model: nn.Module, copied: Iterable[Tensor] = ()) -> "Fingerprint":
        """Of all its tensors. Its last pass may have replaced a buffer, so they are listed anew."""
        fingerprint = cls(tensors_of(model), copied)
        _known()[model] = fingerprint.identity
        return fingerprint

    def matches(self, tensors: Sequence[Tensor]) -> bool:
        return _identity(tensors) == self.identity and self._read() == self.digests

    def is_of(self, model: nn.Module) -> bool:
        """Whether it matches all the tensors of `model`."""
        if model not in (known := _known()):
            known[model] = _identity(tensors_in(listed_modules(model)))
        if known[model] != self.identity:
            return False
        if self not in known:
            known[self] = self._read() == self.digests
        return known[self]

    def _read(self) -> list[int]:
        known = _known()
        for part, values in self.on_host.items():
            if part not in known:
                known[part] = xxhash.xxh3_64_intdigest(values if part[1] else values.tobytes())  # type: ignore[arg-type]
        if not all(part in known for part, _ in self.gathered.spans):
            known.update(self.gathered.digests())
        return [known[part] for part in self.parts]


class _Gathered:
    """Tensors on an accelerator, which are read in a few operators and one wait, however many they are.

    It has no hash, so it gives a sample of each tensor and, of one that is to be read whole, the sum of its bits too.
    """

    def __init__(self, tensors: Mapping[_Part, Tensor]) -> None:
        # By type, since CUDA copies each part of a concatenation that mixes them.
        sampled: dict[torch.dtype, dict[_Part, Tensor]] = {}
        summed: dict[tuple[torch.dtype, int], dict[_Part, Tensor]] = {}
        total = 0
        for part, tensor in tensors.items():
            memory = _memory_of(tensor)
            # A sum meets every value, so the sample beside it stays small, even of a tensor with few rows.
            step = max(len(memory) // _FEWEST_SAMPLED, 1) if part[1] else _step_through(tensor)
            sampled.setdefault(memory.dtype, {})[part] = memory[::step]
            if part[1] and step > 1:
                total += memory.nbytes
                summed.setdefault((memory.dtype, total // _BYTES_SUMMED_AT_ONCE), {})[part] = memory
        self.samples = [list(group.values()) for group in sampled.values()]
        self.runs = [(run := list(group.values()), _last_places(run)) for group in summed.values()]
        # The tensor that each span of the bytes that come back belongs to, and its length.
        self.spans = [(part, each.nbytes) for group in sampled.values() for part, each in group.items()]
        self.spans += [(part, each.itemsize) for group in summed.values() for part, each in group.items()]

    def digests(self) -> dict[_Part, int]:
        totals = [torch.cat(run).cumsum_(0).index_select(0, ends) for run, ends in self.runs]
        sums = [each.diff(prepend=each.new_zeros(1)) for each in totals]
        found = torch.cat([each.view(torch.uint8) for each in (*map(torch.cat, self.samples), *sums)])
        data, digests, start = found.cpu().numpy().data, dict[_Part, int](), 0
        for part, length in self.spans:
            digests[part] = xxhash.xxh3_64_intdigest(data[start : start + length], digests.get(part, 0))
            start += length
        return digests


@contextmanager
def weights_at_rest() -> Iterator[None]:
    """For a call that edits no weight, so that all its fingerprints share one listing and one reading of the tensors."""
    token = _at_rest.set(_known())
    try:
        yield
    finally:
        _at_rest.reset(token)


def listed_modules(model: nn.Module) -> list[nn.Module]:
    """Each parent before its children. Within `weights_at_rest` they are listed once."""
    if (key := (model, "modules")) not in (known := _known()):
        known[key] = modules_of(model)
    return known[key]


def checksum(tensors: Mapping[str, Tensor], text: str = "") -> str:
    """Hash every byte, whatever the device and the layout in memory."""
    state = xxhash.xxh3_128(text.encode(errors="backslashreplace"))
    for name in sorted(tensors):
        tensor = tensors[name].detach().cpu()
        tensor = tensor if tensor.layout == torch.strided else tensor.to_sparse_coo().coalesce().values()
        state.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        # One element counts as contiguous whatever its stride.
        flat = tensor.flatten().contiguous().as_strided([tensor.numel()], [1])
        state.update(flat.view(torch.uint8).numpy().data if tensor.numel() else b"")
    return state.hexdigest()


def _known() -> dict[Hashable, Any]:
    """What this call has found so far: each model's modules and identity, each part's digest and each fingerprint's verdict."""
    return {} if (known := _at_rest.get()) is None else known


def _is_on_host(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu"


def _identity(tensors: Sequence[Tensor]) -> list[_Identity]:
    return [(t.data_ptr(), t.numel(), version_of(t)) for t in tensors]


def _memory_of(tensor: Tensor) -> Tensor:
    """As whole numbers, whose sums lose no bit and in which NaN equals itself."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((extent,), (1,)).view(_INTEGERS.get(tensor.itemsize, torch.int64))


def _last_places(tensors: Sequence[Tensor]) -> Tensor:
    """Where each ends in their concatenation."""
    return torch.tensor([end - 1 for end in accumulate(map(len, tensors))], device=tensors[0].device)


def _step_through(tensor: Tensor) -> int:
    """A step through its memory that is at most a row and a column long, and shares no factor with them, meets every one."""
    size, rows = tensor.numel(), len(tensor) if tensor.ndim else 1
    longest = max(min(size // _FEWEST_SAMPLED, rows, size // rows), 1)
    return next(step for step in range(longest, 0, -1) if math.gcd(step, size) == 1)
