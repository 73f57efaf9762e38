"""Stream data through a model, and keep a few figures for each example."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from uqconvert.data.sources import Data
from uqconvert.graph.copying import working_copy
from uqconvert.graph.inputs import Inputs
from uqconvert.hardware import computing_in, resolve_precision
from uqconvert.inference.model import UncertainModel
from uqconvert.inference.sampler import NetworkSampler, Request
from uqconvert.messages import progress as progress_bar
from uqconvert.methods import method_class
from uqconvert.tasks import Task
from uqconvert.tasks.prediction import Draws

Measures = dict[str, Tensor]
_INPUT_ELEMENTS_PER_BATCH = 2**18
_MAP_ELEMENTS_PER_BATCH = 2**22


class _NoiselessSampler(NetworkSampler):
    """The source that a converted model gives back still has its noise layers, and they must stay off."""

    def draws(self, inputs: Inputs, request: Request) -> Iterator[Draws]:
        yield Draws(self.centre(inputs, request.plain)[None])


def source_model(model: UncertainModel, source: nn.Module | None = None) -> UncertainModel | None:
    """The source behind the same interface, uncalibrated. None if it is gone, or had another head."""
    if model.origin.output is None:
        return None
    net = model.source_net() if source is None else working_copy(source).to(model.device)
    if net is None:
        return None
    plan, task = replace(model.plan, method="source"), copy.deepcopy(model.task).for_source()
    return UncertainModel(
        _NoiselessSampler(net),
        method_class("source")(),
        task,
        plan,
        model.origin,
        model.preprocessing,
        model.class_names,
    )


def batch_size_for(model: UncertainModel) -> int:
    """Small enough for a processor's cache, and for the maps of a segmentation to fit in memory."""
    shapes = [tensor.shape for tensor in model.probe_inputs().tensors()]
    size = min(max(_INPUT_ELEMENTS_PER_BATCH // sum(math.prod(shape[1:]) for shape in shapes), 8), 256)
    if model.task.name == "segmentation":
        return max(min(size, _MAP_ELEMENTS_PER_BATCH // (model.task.outputs * math.prod(shapes[0][2:]))), 1)
    return size


def draws_on(
    model: UncertainModel,
    data: Data,
    request: Request | None = None,
    precision: str | None = None,
    title: str = "",
    shuffle: bool = False,
) -> Iterator[tuple[Iterator[Draws], Tensor | None]]:
    """For each batch, its stream of draws and its targets."""
    size, dtype = batch_size_for(model), resolve_precision(precision, model.device)

    def stream(x: Any) -> Iterator[Draws]:
        draws = model.draws(model.inputs(x), request or Request())
        while True:
            with torch.no_grad(), computing_in(dtype, model.device):
                chunk = next(draws, None)
            if chunk is None:
                return
            yield chunk

    with model.evaluating(), progress_bar(title, data.batch_count(size), bool(title)) as advance:
        for x, y in data.batches(size, shuffle=shuffle):
            yield stream(x), None if y is None else y.to(model.device)
            advance("")


def measure(
    model: UncertainModel,
    data: Data,
    tasks: Sequence[Task] = (),
    request: Request | None = None,
    precision: str | None = None,
    title: str = "",
    labelled: bool = True,
) -> list[Measures]:
    """Figures for each example, under each of `tasks` (default: the model's own), from one set of draws."""
    tasks = tasks or [model.task]
    columns: list[dict[str, list[Tensor]]] = [defaultdict(list) for _ in tasks]
    seen = 0
    for stream, targets in draws_on(model, data, request, precision, title):
        draws = stream if len(tasks) == 1 else list(stream)
        for task, kept in zip(tasks, columns, strict=True):
            prediction = task.combine(draws)
            rows = torch.arange(len(prediction.epistemic))
            keep(kept, {"example": rows, **task.measure(prediction, targets if labelled else None)}, seen)
        seen += len(rows)
    return [{name: torch.cat(parts) for name, parts in kept.items()} for kept in columns]


def keep(columns: dict[str, list[Tensor]], measures: Measures, seen: int) -> None:
    """Add a batch. "example" says which input each figure is of: a map or a set of labels has several."""
    for name, values in measures.items():
        columns[name].append((values + seen if name == "example" else values).cpu())
