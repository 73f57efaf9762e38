"""`evaluate`: stream data through a model and its source, and score both."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from uqconvert import metrics
from uqconvert.data.sources import Data
from uqconvert.evaluation.opening import open_for, open_unlabelled, require_labels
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


def evaluate(
    model: UncertainModel,
    data: Any,
    ood: Mapping[str, Any] | None = None,
    *,
    source: nn.Module | None = None,
    samples: int | None = None,
    seed: int = 0,
    precision: str | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Scores as JSON: under "model" and, if it is given or the model still holds it, under "source".

    Each has the task's metrics, and under "ood" the AUROC of each uncertainty score for each named set.
    """
    test = require_labels(open_for(model, data, "test"), "Evaluation")
    others = {name: open_unlabelled(model, each) for name, each in (ood or {}).items()}
    models = {"model": (model, Request(samples, seed)), "source": (source_model(model, source), Request())}
    result: dict[str, Any] = {"task": model.task.name, "method": model.method.name, "examples": test.size}
    for row, (scored, request) in models.items():
        if scored is not None:
            known = measure(
                scored, test, request=request, precision=precision, title=f"Scoring the {row}" * progress
            )[0]
            result[row] = scored.task.summarise(known)
            result[row]["ood"] = {
                name: ood_scores(
                    known, measure(scored, each, request=request, precision=precision, labelled=False)[0]
                )
                for name, each in others.items()
            }
    return _without_nan(result)


def _without_nan(value: Any) -> Any:
    """JSON has no NaN. A figure that is not defined, such as the mean over no errors, is None."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def ood_scores(known: Measures, unfamiliar: Measures) -> dict[str, dict[str, float]]:
    names = {
        "entropy": "entropy",
        "epistemic": "mutual_information" if "entropy" in known else "epistemic",
        "variance": "variance",
    }
    scores = {}
    for column, name in names.items():
        if column in known:
            both = torch.cat([known[column], unfamiliar[column]])
            scores[name] = {"auroc": metrics.auroc(both, torch.arange(len(both)) >= len(known[column]))}
    return scores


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
    for stream, targets in draws_on(model, data, request, precision, title):
        draws = stream if len(tasks) == 1 else list(stream)
        for task, kept in zip(tasks, columns, strict=True):
            for name, values in task.measure(task.combine(draws), targets if labelled else None).items():
                kept[name].append(values.cpu())
    return [{name: torch.cat(parts) for name, parts in kept.items()} for kept in columns]
