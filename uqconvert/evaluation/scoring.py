"""Stream data through a model, and keep a few figures for each example."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice, zip_longest

import torch
from torch import Tensor

from uqconvert import distributed
from uqconvert.data.base import Data, IndexedData
from uqconvert.data.targets import Masks
from uqconvert.graph.inputs import Inputs
from uqconvert.hardware import computing_in, resolve_precision
from uqconvert.inference.mismatch import explaining
from uqconvert.inference.predictor import Predictor
from uqconvert.inference.sampler import Request, Sampler
from uqconvert.inference.state import Calibration
from uqconvert.messages import progress as progress_bar
from uqconvert.tasks import Task
from uqconvert.tasks.measures import Measures
from uqconvert.tasks.prediction import Draws, Prediction

_INPUT_ELEMENTS_PER_BATCH = 2**18
_MAP_ELEMENTS_PER_BATCH = 2**22


def batch_size_for(model: Predictor[Sampler]) -> int:
    """Small enough for a processor's cache, and for the maps of a segmentation to fit in memory."""
    if model.preprocessing is not None and model.preprocessing.batch_size is not None:
        return model.preprocessing.batch_size
    shapes = [tensor.shape for tensor in model.probe_inputs().tensors()]
    size = min(max(_INPUT_ELEMENTS_PER_BATCH // sum(math.prod(shape[1:]) for shape in shapes), 8), 256)
    if isinstance(model.task.reader, Masks):
        return max(min(size, _MAP_ELEMENTS_PER_BATCH // (model.task.outputs * math.prod(shapes[0][2:]))), 1)
    return size


def batches_of(
    model: Predictor[Sampler], data: Data, title: str = "", shuffle: bool = False, every: slice = slice(None)
) -> Iterator[tuple[Inputs, Tensor | None]]:
    """Prepared inputs and their targets, on the model's device. With a `title` there is a progress bar."""
    size = batch_size_for(model)
    with progress_bar(title, data.batch_count(size), bool(title)) as advance:
        for x, y in islice(data.batches(size, shuffle=shuffle), every.start, None, every.step):
            yield model.inputs(x), None if y is None else y.to(model.device)
            advance("")


@contextmanager
def inferring(model: Predictor[Sampler], request: Request, precision: str | None = None) -> Iterator[None]:
    """For one step of a stream. It must not span a `yield`, or the caller's code would run within it."""
    dtype = resolve_precision(precision, model.device, model.dtype)
    with model.sampler.serving(request), torch.no_grad(), computing_in(dtype, model.device):
        yield


def draws_on(
    model: Predictor[Sampler],
    data: Data,
    request: Request | None = None,
    precision: str | None = None,
    title: str = "",
    shuffle: bool = False,
    every: slice = slice(None),
) -> Iterator[tuple[Iterator[Draws], Tensor | None]]:
    """For each batch, its stream of draws and its targets."""
    chosen = request or model.request()

    def stream(inputs: Inputs) -> Iterator[Draws]:
        draws = model.draws(inputs, chosen)
        while True:
            with explaining(model, inputs), inferring(model, chosen, precision):
                chunk = next(draws, None)
            if chunk is None:
                return
            yield chunk

    for inputs, targets in batches_of(model, data, title, shuffle, every):
        yield stream(inputs), targets


def predictions_on(
    model: Predictor[Sampler],
    data: Data,
    request: Request | None = None,
    precision: str | None = None,
    title: str = "",
    every: slice = slice(None),
    *,
    calibration: Calibration | None = None,
    maps: bool = False,
) -> Iterator[tuple[Prediction, Tensor | None]]:
    """For each batch, its prediction with the decisions of `calibration` (default: the model's), and its targets."""
    request, calibration = (
        request or model.request(),
        calibration or model.calibration or Calibration(model.task),
    )
    for inputs, targets in batches_of(model, data, title, every=every):
        with explaining(model, inputs), inferring(model, request, precision):
            prediction = model.prediction(inputs, request, calibration, maps)
        yield prediction, targets


def measure(
    model: Predictor[Sampler],
    data: Data,
    tasks: Sequence[Task] = (),
    request: Request | None = None,
    precision: str | None = None,
    title: str = "",
    labelled: bool = True,
) -> list[Measures]:
    """Figures for each example, under each of `tasks` (default: the model's own), from one set of draws."""
    tasks = tasks or [model.task]

    def figures(stream: Iterator[Draws], targets: Tensor | None) -> tuple[int, list[Measures]]:
        draws = stream if len(tasks) == 1 else list(stream)
        predictions = [(task.scorer, task.likelihood.combine(draws)) for task in tasks]
        return len(predictions[0][1].aleatoric), [
            scorer.measure(each, targets if labelled else None) for scorer, each in predictions
        ]

    return collect(figures, model, data, request, precision, title)


def collect(
    figures: Callable[[Iterator[Draws], Tensor | None], tuple[int, list[Measures]]],
    model: Predictor[Sampler],
    data: Data,
    request: Request | None,
    precision: str | None,
    title: str,
) -> list[Measures]:
    """Join each batch's number of rows and `figures`. Processes share the examples, and all get the result."""
    data, positions = data.by_length()
    own, every = _own_part(data)
    batches = []
    for stream, targets in (
        () if own is None else draws_on(model, own, request, precision, title, every=every)
    ):
        rows, measured = figures(stream, targets)
        batches.append((rows, [each.map(lambda _, values: values.cpu()) for each in measured]))
    parts = distributed.gathered(batches)
    in_order = chain(*parts) if isinstance(data, IndexedData) else filter(None, chain(*zip_longest(*parts)))
    seen, columns = 0, []
    for rows, measured in in_order:
        columns.append([replace(each, example=each.example + seen) for each in measured])
        seen += rows
    whole = [Measures.joined(column) for column in zip(*columns, strict=True)]
    return whole if positions is None else [each.at_positions(positions) for each in whole]


def _own_part(data: Data) -> tuple[Data | None, slice]:
    """This process's run of examples or, of a stream, its turns. No example is repeated to even them out."""
    rank, processes = distributed.rank(), distributed.processes()
    if not isinstance(data, IndexedData):
        return data, slice(rank, None, processes)
    rows = torch.arange(data.size).tensor_split(processes)[rank]
    return data.take(rows) if len(rows) else None, slice(None)
