"""When the network fails because of its input, say how that input differs from the one that it was converted with.

Nothing is checked beforehand, since many networks take other sizes and types than their example had.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from uqconvert.data.tensors import require_values
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.sampler import Request
from uqconvert.errors import FallbackError, UQError, brief
from uqconvert.hardware import moved

_NOT_THE_INPUT = (UQError, FallbackError, Warning, torch.OutOfMemoryError)
# Some methods gather several batches before they run any.
_BATCHES_KEPT = 8
# Within `explaining_batches`: the last batch of each of the latest shapes.
_latest: ContextVar[dict[Hashable, Inputs] | None] = ContextVar("latest_batch", default=None)


class Model(Protocol):
    sampler: Any

    @property
    def task(self) -> Any: ...

    def probe_inputs(self) -> Inputs: ...


def on_device(x: Any, weight: Tensor) -> Inputs:
    """`x` on the device and in the precision of `weight`."""
    inputs = Inputs.of(x)
    require_values(*inputs.tensors())
    return inputs.to(weight.device, weight.dtype)


def beside(inputs: Inputs, name: str, value: Any) -> Tensor | None:
    """The targets or a teacher's outputs for `inputs`, on their device."""
    if value is None:
        return None
    try:
        tensor = torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UQError(f"{name} is not numbers: {brief(error)}.", "Pass a tensor.") from error
    require_values(tensor)
    is_counted = not inputs.whole or inputs.selected is not None
    if is_counted and tensor.shape[:1] not in ((inputs.batch_size,), () if inputs.batch_size == 1 else None):
        raise UQError(
            f"{name} has shape {tuple(tensor.shape)}, but the batch has {inputs.batch_size} inputs.",
            "Give it one row for each.",
        )
    return moved(tensor, inputs.device)


def noted(inputs: Inputs) -> Inputs:
    if (latest := _latest.get()) is not None:
        latest.pop(inputs.shapes(), None)
        latest[inputs.shapes()] = inputs
        if len(latest) > _BATCHES_KEPT:
            del latest[next(iter(latest))]
    return inputs


@contextmanager
def explaining(model: Model, inputs: Inputs) -> Iterator[None]:
    """For a block that runs the model on `inputs`."""
    try:
        yield
    except _NOT_THE_INPUT:
        raise
    except Exception:  # The network is the user's code.
        require_fitting(model, inputs)
        raise


@contextmanager
def explaining_batches(model: Model) -> Iterator[None]:
    """For a block that runs the model on many batches, each from `model.inputs`."""
    latest: dict[Hashable, Inputs] = {}
    token = _latest.set(latest)
    try:
        yield
    except _NOT_THE_INPUT:
        raise
    except Exception:  # The network is the user's code.
        for inputs in reversed(latest.values()):
            require_fitting(model, inputs)
        raise
    finally:
        _latest.reset(token)


def is_like(inputs: Inputs, other: Inputs) -> bool:
    """Whether they have the same arguments, types and sizes, but for that of the batch."""
    forms = [
        (len(each.args), set(each.kwargs), [(t.dtype, t.shape[1:]) for t in each.tensors()])
        for each in (inputs, other)
    ]
    return forms[0] == forms[1]


def require_fitting(model: Model, inputs: Inputs) -> None:
    """The input is blamed only if the network's own code fails on it, and works on the example."""
    known = model.probe_inputs()
    if not model.task.has_likelihood and inputs.kwargs.keys() - known.kwargs.keys():
        return  # The task makes the network's arguments from these.
    # An error's traceback leads back to this frame. As a local here it would keep the inputs alive in a cycle.
    _require_alike(model, inputs, known, _outcome(model, inputs), _outcome(model, known))


def _require_alike(
    model: Model, inputs: Inputs, known: Inputs, given: Tensor | Exception, usual: Tensor | Exception
) -> None:
    if not isinstance(usual, Tensor):
        return
    if not isinstance(given, Tensor):
        raise UQError(
            f"The network fails on inputs of shape {_described(inputs)}: {brief(given)}.",
            _remedy(inputs, known),
        ) from given
    if not model.task.has_likelihood:  # Its outputs may have any shape.
        return
    axis = model.task.output_axis if usual.ndim > 1 else 0
    if (
        given.ndim != usual.ndim
        or (len(given) != inputs.batch_size and not inputs.whole)
        or (axis and given.shape[axis] != usual.shape[axis])
    ):
        raise UQError(
            f"On inputs of shape {_described(inputs)} the network returns {tuple(given.shape)}, "
            f"where the task needs outputs like {tuple(usual.shape)}.",
            _remedy(inputs, known),
        )


def _outcome(model: Model, inputs: Inputs) -> Tensor | Exception:
    try:
        with model.sampler.serving(Request()), torch.no_grad():
            return model.sampler.centre(replace(inputs, returned=None))
    except Exception as error:  # The network is the user's code.
        return error


def _described(inputs: Inputs) -> str:
    def one(value: Any) -> str:
        if not isinstance(value, Tensor):
            return f"a {type(value).__name__}"
        return f"{tuple(value.shape)} in {str(value.dtype).removeprefix('torch.')}"

    return ", ".join(
        [*map(one, inputs.args), *(f"{key}={one(value)}" for key, value in inputs.kwargs.items())]
    )


def _remedy(inputs: Inputs, known: Inputs) -> str:
    like = f"It was converted with inputs like {_described(known)}, where the first axis is the batch."
    given, wanted = inputs.tensors()[0], known.tensors()[0]
    if wanted.is_floating_point() and given.dtype == torch.uint8 and given.ndim > 2:
        # A mere cast would run, and give wrong results.
        return f"{like} Scale and normalise the pixels as in training; model.preprocess(image) does that."
    if not wanted.is_floating_point() and is_like(inputs, known):
        return f"{like} Check that every index, such as a token's, is one that the network has."
    return like
