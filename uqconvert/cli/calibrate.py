"""`uqconvert calibrate`"""

from pathlib import Path
from typing import Annotated

import typer

from uqconvert.cli import flags as shared
from uqconvert.cli.loading import check_output, load_converted
from uqconvert.cli.output import print_scores
from uqconvert.cli.processes import is_first_process
from uqconvert.evaluation import calibration
from uqconvert.evaluation.opening import open_training_data
from uqconvert.evaluation.summary import score_rows
from uqconvert.files.saving import save
from uqconvert.methods.source import source_model


def calibrate(
    file: shared.File,
    val: Annotated[
        Path, typer.Option(metavar="DIR", help="Labelled data that the model has not been trained on.")
    ],
    coverage: Annotated[
        float, typer.Option(help="The share of inputs whose set or interval holds the truth.")
    ] = 0.9,
    false_alarm: Annotated[float, typer.Option(help="The share of familiar inputs that are flagged.")] = 0.05,
    samples: shared.Samples = None,
    arch: shared.Arch = None,
    output: shared.Output = None,
    device: shared.Device = "auto",
) -> None:
    """Fit the noise, a temperature, prediction sets and an out-of-distribution flag, and store them in FILE or -o.

    Example: uqconvert calibrate resnet50.abnn.safetensors --val val/
    """
    model, output = load_converted(file, arch, device), output or file
    check_output(output, [])
    data = open_training_data(model, val, "val")
    calibration.calibrate(model, data, coverage=coverage, false_alarm=false_alarm, samples=samples)
    if is_first_process():
        save(model, output)
    rows = {}
    if (source := source_model(model)) is not None:
        calibration.fit_task(source, data)
        rows = score_rows("source", source, data)
    rows |= score_rows(model.method.title, model, data, show_progress=True)
    print_scores(rows, f"On {data.size} validation examples, which the calibration was fitted on:")
    print(f"Saved {output}")
