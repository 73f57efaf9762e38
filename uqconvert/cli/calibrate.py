"""`uqconvert calibrate`"""

from pathlib import Path
from typing import Annotated

import typer

from uqconvert.cli import flags as shared
from uqconvert.cli.convert import print_fit
from uqconvert.cli.loading import check_output, load_converted
from uqconvert.cli.processes import is_first_process
from uqconvert.files.saving import save
from uqconvert.fitting import calibrating
from uqconvert.fitting.pipeline import Fitted
from uqconvert.fitting.schema import learn_schema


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
    data = learn_schema(model, val, "val")
    calibrating.calibrate(model, data, coverage=coverage, false_alarm=false_alarm, samples=samples)
    if is_first_process():
        save(model, output)
    print_fit(model, Fitted(data, model.source_model()), calibrated=True)
    print(f"Saved {output}")
