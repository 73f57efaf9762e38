"""Capture a model's prediction as a torch.export program, with some axes left open and its noise as constants."""

import copy
import hashlib
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.overrides import TorchFunctionMode

from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.sampler import NetworkSampler, Request
from uqconvert.engine.trunk_cache import using
from uqconvert.errors import UQError, brief
from uqconvert.files.export.axes import OpenAxes
from uqconvert.model.state import Calibration
from uqconvert.model.uncertain import UncertainModel
from uqconvert.tasks.prediction import Prediction, present
from uqconvert.torch_internals import (
    TRACED_TENSORS,
    outside_any_trace,
    pytree,
    version_of,
    without_torch_function,
)

DECISIONS = ("ood_score", "is_ood", "accepted", "prediction_set")
_TRACED = (*TRACED_TENSORS, torch.SymInt, torch.SymFloat, torch.SymBool)
_LEAST_GROWTH = 4


def named_outputs(prediction: Prediction, names: Sequence[str]) -> dict[str, Tensor]:
    """The ends of an interval share one output, on its last axis."""
    return {
        name: torch.stack(each, -1) if isinstance(each, tuple) else each
        for name, each in present(prediction, *names).items()
    }


def portable_copy(model: UncertainModel) -> UncertainModel:
    """On the CPU and in float32, which every runtime has."""
    portable = copy.deepcopy(model).eval().to("cpu", torch.float32).requires_grad_(False)
    # Their number depends on the data, which a graph cannot.
    portable.takes_windows = False
    for sampler in portable.modules():
        if isinstance(sampler, NetworkSampler):
            sampler.runner.portable = True
    return portable


class _Exported(nn.Module):
    def __init__(self, compute: Callable[[Inputs], dict[str, Tensor]], example: Inputs) -> None:
        super().__init__()
        # The model is not a child, or the export would replace its weights by tensors without values.
        self.held = (compute, example)

    def forward(self, *tensors: Tensor) -> dict[str, Tensor]:
        (compute, example), given = self.held, iter(tensors)
        with FixedConstants():
            return compute(example.map(lambda _: next(given)))


def captured(
    model: UncertainModel, axes: OpenAxes, request: Request, names: Sequence[str], int8: bool = False
) -> ExportedProgram:
    """`model` is a portable copy."""
    decides = set(names) - set(model.task.exported)
    calibration = (model.calibration if decides else None) or Calibration(model.task)

    def predict(example: Inputs) -> dict[str, Tensor]:
        output = model.output(model.inputs(example), request, calibration.sites, exporting=True)
        found = named_outputs(output.decided(calibration), names)
        if int8 and isinstance(usable := output.usable, Tensor):
            # Integers have no NaN, so an input that holds one would get an answer like any other.
            answers = {name: found[name] for name in model.task.exported if name in found}
            found |= {
                name: each.where(usable.view(-1, *[1] * (each.ndim - 1)), torch.nan)
                for name, each in answers.items()
                if each.is_floating_point()
            }
        return found

    return captured_function(predict, axes)


@torch.no_grad()
def captured_function(compute: Callable[[Inputs], dict[str, Tensor]], axes: OpenAxes) -> ExportedProgram:
    tensors = tuple(tensor.clone() for tensor in axes.example.tensors())
    dynamic = tuple(dict.fromkeys(each, Dim.DYNAMIC) or None for each in axes.names)
    # A calibration keeps trunks by their inputs' values, which a trace does not have.
    with explaining(), using(None):
        # Programs are built on real values.
        compute(axes.example)
        exported = _Exported(compute, axes.example)
        program = torch.export.export(exported, tensors, dynamic_shapes=(dynamic,), strict=False)
    program.example_inputs = None
    return program


class FixedConstants(TorchFunctionMode):
    """Seeded noise thereby becomes a constant of the graph, which no runtime can redraw or switch off."""

    def __init__(self) -> None:
        super().__init__()
        self.by_content: dict[Any, Tensor] = {}
        # The tensor is kept too, so that its id is not used again.
        self.by_identity: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for stand_in in types:
            if not issubclass(stand_in, Tensor):
                # Such as a mean with its variance. The ops that it is made of must come back here.
                with self:
                    return stand_in.__torch_function__(func, types, args, kwargs)
        if any(map(_is_traced, pytree.tree_leaves((args, kwargs)))) or _is_outer_product(func, args):
            args, kwargs = pytree.tree_map_only(Tensor, self._stored, (args, kwargs))
            return func(*args, **kwargs)
        with outside_any_trace():
            return func(*args, **kwargs)

    def _stored(self, tensor: Tensor) -> Tensor:
        if _is_traced(tensor):
            return tensor
        with outside_any_trace():
            identity = id(tensor), version_of(tensor)
            if identity not in self.by_identity:
                copy = tensor.detach().clone(memory_format=torch.contiguous_format)
                digest = hashlib.sha256(copy.view(-1).view(torch.uint8).numpy().data).digest()
                stored = self.by_content.setdefault((copy.shape, copy.dtype, digest), copy)
                self.by_identity[identity] = tensor, stored
            return self.by_identity[identity][1]


def _is_traced(value: Any) -> bool:
    if isinstance(value, slice):
        return any(map(_is_traced, (value.start, value.stop, value.step)))
    return isinstance(value, _TRACED) or (isinstance(value, torch.Size) and any(map(_is_traced, value)))


def _is_outer_product(func: Any, args: Any) -> bool:
    """Left to the runtime, so that the file holds rank-one factors and the weight that they share."""
    if getattr(func, "__name__", "") != "mul" or not all(isinstance(each, Tensor) for each in args):
        return False
    with without_torch_function():
        size = torch.broadcast_shapes(*(each.shape for each in args)).numel()
        return size >= _LEAST_GROWTH * sum(each.numel() for each in args)


@contextmanager
def explaining() -> Iterator[None]:
    """The exporters log and warn about their own workings, which tell a user nothing."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (UQError, OSError):
        raise
    except Exception as error:  # The network is the user's code, and each exporter has its own errors.
        raise UQError(
            f"The network cannot be exported: {brief(error.__cause__ or error)}.",
            "The network must not branch on values or on the batch size. "
            "Write x.size(0) for len(x), and give squeeze its axis.",
        ) from error
    finally:
        logging.disable(before)
