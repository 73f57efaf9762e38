"""`uqconvert predict`"""

import json
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from uqconvert.cli import flags as shared
from uqconvert.cli.loading import load_converted
from uqconvert.cli.maps import MapWriter
from uqconvert.cli.output import print_csv_row, print_table
from uqconvert.data.preprocessing.batching import by_length, runs_to_sort
from uqconvert.errors import UQError
from uqconvert.evaluation.scoring import batch_size_for
from uqconvert.model import UncertainModel
from uqconvert.tasks.prediction import Prediction


def predict(
    file: shared.File,
    inputs: Annotated[
        list[Path],
        typer.Argument(metavar="INPUT...", help="Images, folders of images, tables, or files of text."),
    ],
    text: shared.Text = None,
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
    model = load_converted(file, arch, device, text)
    writer = None if maps is None else MapWriter(model, maps)
    preprocessing, size, kept = model.require_preprocessing(), batch_size_for(model), []

    def answers(run: list[tuple[str, Any]], positions: list[int], x: Any) -> list[dict[str, Any]]:
        prediction = model.predict(x, samples, seed, precision)
        names, examples = zip(*(run[at] for at in positions), strict=True)
        found = model.task.scorer.found_in(prediction, model.class_names, x, examples)
        return [
            {"input": names[row]}
            | {name: column[row] for name, column in found.items()}
            | record
            | (writer.write(names[row], prediction, row) if writer else {})
            for row, record in enumerate(_records(model, prediction))
        ]

    for run in runs_to_sort(preprocessing, preprocessing.read(inputs), size):
        for record in by_length(preprocessing, [example for _, example in run], size, partial(answers, run)):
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
    if isinstance(value, dict):  # An entity.
        return "{text} ({type}, {confidence:.2f})".format_map(value)
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _records(model: UncertainModel, prediction: Prediction) -> list[dict[str, Any]]:
    columns = model.task.scorer.columns(prediction, model.class_names)
    if prediction.is_ood is not None:
        columns["is_ood"] = prediction.is_ood.tolist()
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
