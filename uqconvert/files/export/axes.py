"""Which axes an export leaves open besides the batch, and inputs of other sizes to check it on."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional as F

from uqconvert.engine.graph.inputs import Inputs, other_lengths, token_count, with_length
from uqconvert.errors import UQError

# torch.export takes a size of 0 or 1 for fixed, and would tie one of 2 to the batch.
_SHORTEST = 4
_STRIDE = 32
# The capture uses a batch of two, and the check these.
_CHECKED_BATCHES = (1, 3)
BATCH = "batch"


@dataclass(frozen=True)
class OpenAxes:
    """`names` holds the open axes of each tensor of `example`. `others` are inputs that differ along them."""

    example: Inputs
    names: list[dict[int, str]]
    others: list[Inputs] = field(default_factory=list)

    def checked_on(self) -> list[Inputs]:
        return [*map(self.example.resized, _CHECKED_BATCHES), *self.others]

    def takes(self, inputs: Inputs) -> bool:
        def fixed_sizes(each: Inputs) -> list[list[int | None]]:
            pairs = zip(each.tensors(), self.names, strict=False)
            return [[None if at in own else size for at, size in enumerate(t.shape)] for t, own in pairs]

        return len(inputs.tensors()) == len(self.names) and fixed_sizes(inputs) == fixed_sizes(self.example)

    def describe(self) -> str:
        shapes = (
            ", ".join(names.get(axis, str(size)) for axis, size in enumerate(tensor.shape))
            for tensor, names in zip(self.example.tensors(), self.names, strict=True)
        )
        return " and ".join(f"[{shape}]" for shape in dict.fromkeys(shapes))


def batch_only(example: Inputs) -> OpenAxes:
    return _opened(example, lambda _: {}, [])


def with_open_length(example: Inputs, run: Callable[[Inputs], object]) -> OpenAxes | None:
    """None unless the inputs are sequences of tokens, and the model takes them at another length."""
    if (count := token_count(example)) is None:
        return None
    if count < _SHORTEST and not _accepted([example := with_length(example, count := _SHORTEST)], run):
        return None
    others = _accepted(map(_padded, other_lengths(example)), run)
    rows = example.batch_size
    return (
        _opened(example, lambda t: {1: "length"} if t.shape[:2] == (rows, count) else {}, others)
        if others
        else None
    )


def with_open_size(example: Inputs, run: Callable[[Inputs], object]) -> OpenAxes:
    sizes = {tensor.shape[2:] for tensor in example.tensors() if tensor.ndim == 4}
    if len(sizes) != 1:
        raise UQError(
            "The model's input is not an image, so it has no size to leave open.", "Leave out dynamic_size."
        )
    ((height, width),) = sizes
    # Code that pads or pools by the size often holds for its example's remainder only, so some are odd.
    tried = [
        (height + _STRIDE, width + 2 * _STRIDE),
        (height + 7, width + 1),
        (height // 2, width // 2 + 2),
        (2 * height, width),
    ]
    if not (others := _accepted((_resized(example, size) for size in tried), run)):
        raise UQError(
            f"The network takes only images of {height} x {width}.",
            "Leave out dynamic_size (--dynamic-size), and resize the images.",
        )
    return _opened(example, lambda t: {2: "height", 3: "width"} if t.ndim == 4 else {}, others)


def open_where_they_differ(example: Inputs, others: list[Inputs]) -> OpenAxes:
    names = batch_only(example).names
    for other in others:
        for number, pair in enumerate(zip(example.tensors(), other.tensors(), strict=True)):
            sizes = enumerate(zip(*(tensor.shape for tensor in pair), strict=True))
            names[number] = {at: f"size{number}_{at}" for at, (a, b) in sizes if a != b} | names[number]
    return OpenAxes(example, names)


def _opened(example: Inputs, more: Callable[[Tensor], dict[int, str]], others: list[Inputs]) -> OpenAxes:
    batched = (example.batch_size,)
    return OpenAxes(
        example, [{0: BATCH} | more(t) if t.shape[:1] == batched else {} for t in example.tensors()], others
    )


def _accepted(candidates: Iterable[Inputs], run: Callable[[Inputs], object]) -> list[Inputs]:
    accepted = []
    for inputs in candidates:
        try:
            run(inputs)
        except UQError:
            continue
        accepted.append(inputs)
    return accepted


def _padded(inputs: Inputs) -> Inputs:
    """An example with no padding would not show an export that ignores the mask."""
    mask = inputs.kwargs.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return inputs
    mask = torch.ones_like(mask)
    mask[0, -1] = 0
    return Inputs(inputs.args, inputs.kwargs | {"attention_mask": mask})


def _resized(example: Inputs, size: tuple[int, int]) -> Inputs:
    return example.map(lambda t: F.interpolate(t.float(), size).to(t.dtype) if t.ndim == 4 else t)
