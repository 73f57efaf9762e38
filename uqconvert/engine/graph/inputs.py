"""One type for whatever a network is called with, and the choice of its main output."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import is_tensor_like

from uqconvert.errors import UQError
from uqconvert.torch_internals import pytree

_AUDIO_KEYS = ("input_values", "input_features")
_OUTPUT_KEYS = ("logits", "out", "output", "prediction")


class BatchOf(dict[str, Any]):
    """A network's keyword arguments, with the `examples` that they were made of."""

    def __init__(self, examples: Sequence[Any] = (), **arguments: Any) -> None:
        super().__init__(arguments)
        self.examples = examples


@dataclass(frozen=True)
class Inputs:
    """The arguments of one call. The first tensor's first axis is the batch.

    Inputs that are `whole`, as a graph's are, cannot be cut. Their examples are rows of the output: the `selected` ones, or all.
    """

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    # If given, `call` adds to it all that the network returns.
    returned: list[Any] | None = None
    whole: bool = False
    selected: Tensor | None = None
    # If given, `call` gives this function of the network in place of its output: a task's own training loss.
    objective: Callable[[Any], Tensor] | None = None
    # For a task that runs the network itself: the model's preprocessing, and what a `BatchOf` was made of.
    preprocessing: Any = None
    examples: Sequence[Any] | None = None

    @classmethod
    def of(cls, x: Any) -> "Inputs":
        """A tuple or list is several arguments, and a mapping is keyword arguments."""
        if isinstance(x, Inputs):
            return x
        if isinstance(x, Mapping):
            inputs = cls((), {key: _from_numpy(value) for key, value in x.items()})
        else:
            inputs = cls(tuple(map(_from_numpy, x if isinstance(x, tuple | list) else [x])))
        if not inputs.tensors() or inputs.tensors()[0].ndim == 0:
            raise UQError(
                f"The input, a {type(x).__name__}, holds no batch of tensors.",
                "Pass a tensor, a tuple or a dict; model.preprocess(image)[None] and model.preprocess(texts) make one.",
            )
        return inputs

    def leaves(self) -> list[Any]:
        return self._plain_tensors() or pytree.tree_leaves((self.args, self.kwargs))

    def _plain_tensors(self) -> list[Tensor]:
        """The arguments, if each is a tensor. They usually are, and pytree takes ten times as long to see it."""
        values = [*self.args, *self.kwargs.values()]
        return values if all(isinstance(value, Tensor) for value in values) else []

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves() if isinstance(leaf, Tensor)]

    def map(self, function: Callable[[Tensor], Any]) -> "Inputs":
        if self._plain_tensors():
            args, kwargs = tuple(map(function, self.args)), {k: function(v) for k, v in self.kwargs.items()}
        else:
            args, kwargs = pytree.tree_map_only(Tensor, function, (self.args, self.kwargs))
        return Inputs(args, kwargs, self.returned, self.whole, self.selected)

    @property
    def batch_size(self) -> int:
        return (self.tensors()[0] if self.selected is None else self.selected).shape[0]

    @property
    def device(self) -> torch.device:
        return self.tensors()[0].device

    def rows(self, index: slice | Tensor) -> "Inputs":
        """Select rows of the batch. Tensors that have no batch axis stay whole."""
        size = self.batch_size
        if self.whole:
            rows = torch.arange(size) if self.selected is None else self.selected
            return replace(self, selected=rows[index.cpu() if isinstance(index, Tensor) else index])
        return self.map(lambda t: t[index] if t.ndim and len(t) == size else t)

    def resized(self, batch_size: int) -> "Inputs":
        return self if self.whole else self.rows(torch.arange(batch_size) % self.batch_size)

    def selected_of(self, output: Tensor, axis: int = 0) -> Tensor:
        return output if self.selected is None else output.index_select(axis, self.selected.to(output.device))

    def to(self, device: torch.device, dtype: torch.dtype) -> "Inputs":
        return self.map(lambda t: t.to(device, dtype if t.is_floating_point() else t.dtype))

    def signature(self) -> Hashable:
        """All that a trace takes for granted about these inputs. Axes of size 1 decide what `squeeze` gives."""
        leaves = (
            (tuple(bool(size == 1) for size in leaf.shape), leaf.dtype, leaf.device)
            if isinstance(leaf, Tensor)
            else repr(leaf)
            for leaf in self.leaves()
        )
        return len(self.args), tuple(self.kwargs), tuple(leaves)

    def shapes(self) -> Hashable:
        """The tensors' shapes as text, since the sizes that an export leaves open have no hash."""
        return tuple(str(tensor.shape) for tensor in self.tensors())

    def call(self, net: Callable[..., Any]) -> Any:
        """The main output of `net`. It gets copies, since a network may write to its input."""
        if self.objective is not None:
            return self.objective(net)
        copies = self.map(Tensor.clone)
        output = net(*copies.args, **copies.kwargs)
        if self.returned is not None:
            self.returned.append(output)
        return main_output(output)


def _from_numpy(value: Any) -> Any:
    return torch.tensor(value) if isinstance(value, np.ndarray) else value


def _is_tensor(value: Any) -> bool:
    """Whether `value` is a tensor or a stand-in for one, such as a proxy in a trace."""
    return is_tensor_like(value)


def _main_key(output: Any) -> Any:
    keys = list(output) if isinstance(output, Mapping) else list(range(len(output)))
    named = [key for key in _OUTPUT_KEYS if key in keys]
    usable = [key for key in keys if output[key] is not None and getattr(output[key], "ndim", 1) > 0]
    return (named or usable or [None])[0]


def main_output(output: Any) -> Any:
    """The tensor that the uncertainty is about: `logits` or `out` by name, or else the first."""
    if _is_tensor(output):
        return output
    if isinstance(output, Mapping | tuple | list) and (key := _main_key(output)) is not None:
        return main_output(output[key])
    for name in _OUTPUT_KEYS:
        if _is_tensor(getattr(output, name, None)):
            return getattr(output, name)
    raise UQError(
        f"The network returns a {type(output).__name__} with no tensor of predictions.",
        "Wrap it in a module that returns its logits.",
    )


def outputs_of(output: Any) -> dict[Any, Any]:
    """The parts of what a network returns, by position, key or attribute. A lone tensor has none."""
    if isinstance(output, Mapping):
        return dict(output)
    if isinstance(output, tuple | list):
        return dict(enumerate(output))
    return {} if _is_tensor(output) else dict(getattr(output, "__dict__", {}))


def with_output(output: Any, key: Any, value: Any) -> Any:
    """`output`, with `value` as the part that `outputs_of` calls `key`."""
    if isinstance(output, tuple):
        items = with_output(list(output), key, value)
        return type(output)(*items) if hasattr(output, "_fields") else tuple(items)
    if isinstance(output, dict | list):
        output[key] = value
    else:
        object.__setattr__(output, key, value)
    return output


def with_main_output(output: Any, value: Tensor) -> Any:
    """`output`, with `value` where its main output was."""
    if _is_tensor(output):
        return value
    if isinstance(output, dict | list | tuple):
        key = _main_key(output)
        return with_output(output, key, with_main_output(output[key], value))
    name = next(name for name in _OUTPUT_KEYS if _is_tensor(getattr(output, name, None)))
    return with_output(output, name, value)


def token_count(example: Inputs) -> int | None:
    """The length of the example's token ids or mask, which are whole numbers of shape [batch, length], or of its audio."""
    rows = example.batch_size
    found = (t for t in example.tensors() if t.ndim == 2 and len(t) == rows and not t.is_floating_point())
    audio = [example.kwargs[name] for name in _AUDIO_KEYS if name in example.kwargs]
    return next((tensor.shape[1] for tensor in (*found, *audio)), None)


def with_length(example: Inputs, length: int) -> Inputs:
    """Each sequence cut or repeated to `length`. Its last token stays last, since some networks look for it."""
    old = token_count(example) or 0
    index = torch.cat([torch.arange(length - 1) % max(old - 1, 1), torch.tensor([old - 1])])
    return example.map(lambda t: t[:, index.to(t.device)] if t.shape[:2] == (example.batch_size, old) else t)


def other_lengths(example: Inputs) -> Iterator[Inputs]:
    """Shorter and then longer. On CUDA, a position past the network's last one would fail every later call."""
    if count := token_count(example):
        yield from (with_length(example, length) for length in (count // 2 + 1, 2 * count) if length != count)
