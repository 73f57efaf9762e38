"""`uqconvert predict`"""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

from uqconvert.cli import flags as shared
from uqconvert.cli.loading import load_converted
from uqconvert.cli.output import print_csv_row, print_table
from uqconvert.cli.records import MapWriter, records
from uqconvert.data.images import UnreadableImage, find_images, warn_unreadable
from uqconvert.data.preprocessing import TablePreprocessing
from uqconvert.errors import UQError
from uqconvert.evaluation.scoring import batch_size_for
from uqconvert.inference.model import UncertainModel


def predict(
    file: shared.File,
    inputs: Annotated[
        list[Path], typer.Argument(metavar="INPUT...", help="Images, folders of images, or CSV files.")
    ],
    arch: shared.Arch = None,
    as_json: shared.Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    maps: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For segmentation: write each image's maps here.")
    ] = None,
    samples: shared.Samples = None,
    seed: shared.Seed = 0,
    device: shared.Device = "auto",
    precision: shared.Precision = "float32",
) -> None:
    """Print each input's class and confidence, and its total, aleatoric and epistemic uncertainty in nats.

    With --json, each input is one line. Example: uqconvert predict resnet50.abnn.safetensors photos/
    """
    if as_json and as_csv:
        raise UQError("--json and --csv are two forms of the same output.", "Give one.")
    model = load_converted(file, arch, device)
    writer = None if maps is None else MapWriter(model, maps)
    examples, kept = _examples(model, inputs), []
    while batch := list(islice(examples, batch_size_for(model))):
        names, tensors = zip(*batch, strict=True)
        prediction = model.predict(torch.stack(tensors), samples, seed, precision)
        for row, record in enumerate(records(model, prediction)):
            record = {
                "input": names[row],
                **record,
                **(writer.write(names[row], prediction, row) if writer else {}),
            }
            if as_json:
                print(json.dumps(record), flush=True)
            else:
                kept.append(record)
    if as_csv:
        print_csv_row(kept[0])
        for record in kept:
            print_csv_row(
                json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value
                for value in record.values()
            )
    elif kept:
        print_table(list(kept[0]), ([_cell(value) for value in record.values()] for record in kept))


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_cell, value))
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _examples(model: UncertainModel, paths: Sequence[Path]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(model.preprocessing, TablePreprocessing):
        for path in paths:
            yield from ((f"{path}:{number}", row) for number, row in enumerate(model.preprocess(path), 1))
        return
    files, unreadable = find_images(paths), []
    for file in files:
        try:
            yield str(file), model.preprocess(file)
        except UnreadableImage as error:
            unreadable.append(error)
    if len(unreadable) == len(files):
        raise unreadable[0] if unreadable else UQError("There are no inputs.", "Name at least one image.")
    warn_unreadable(unreadable, len(files))
