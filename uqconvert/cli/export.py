"""`uqconvert export`"""

from pathlib import Path
from typing import Annotated

import typer

from uqconvert.cli import flags as shared
from uqconvert.cli.loading import load_converted
from uqconvert.cli.output import print_table
from uqconvert.errors import printable
from uqconvert.files.export import writing
from uqconvert.files.export.int8.comparing import Int8Report

_COLUMNS = {
    "accuracy": ("Accuracy", ".1%"),
    "rmse": ("RMSE", ".4g"),
    "nll": ("NLL", ".3f"),
    "inputs_per_second": ("Inputs a second", ",.1f"),
}


def export(
    file: shared.File,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE.onnx|FILE.pt2", help="The ending sets the format.")
    ],
    arch: shared.Arch = None,
    samples: shared.Samples = None,
    seed: shared.Seed = 0,
    decisions: Annotated[
        bool,
        typer.Option("--decisions", help="Add the outputs ood_score, is_ood, accepted and prediction_set."),
    ] = False,
    dynamic_size: Annotated[
        bool, typer.Option("--dynamic-size", help="Leave the height and width of images open.")
    ] = False,
    int8: Annotated[
        bool, typer.Option("--int8", help="Quantise the ONNX graph, and calibrate it again on --val.")
    ] = False,
    val: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="For --int8: a random sample with labels, as for calibrate."),
    ] = None,
    train: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For --int8: the --train that calibrate had.")
    ] = None,
    groups: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN|folder|rows",
            help="For --int8: which examples belong together. Default: as calibrated.",
        ),
    ] = None,
    target: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="For --int8: a table's target column, if the file names none."),
    ] = None,
    text: shared.Text = None,
) -> None:
    """Write a converted model for another runtime, with its draws fixed and its calibration included.

    Example: uqconvert export resnet50.abnn.safetensors -o resnet50.onnx
    """
    writing.check_destination(output)
    writing.check_int8(output, int8, seed, val, train, groups, target or ())
    report = writing.export(
        load_converted(file, arch, "cpu", text),
        output,
        samples=samples,
        seed=seed,
        decisions=decisions,
        dynamic_size=dynamic_size,
        int8=int8,
        val=val,
        train=train,
        groups=groups,
        target=target or (),
        progress=True,
    )
    if report is not None:
        _print_report(report)
    print(f"Saved {output}")


def _print_report(report: Int8Report) -> None:
    columns = {key: each for key, each in _COLUMNS.items() if key in report.int8}
    rows = {"float32, in PyTorch": report.float32, "int8, in onnxruntime": report.int8}
    print_table(
        [f"On {report.examples} validation examples", *(title for title, _ in columns.values())],
        (
            [name, *(format(row[key], form) for key, (_, form) in columns.items())]
            for name, row in rows.items()
        ),
    )
    lines = [f"  {printable(line)}" for line in report.guarantees]
    print("", *["For the int8 file, on data like the validation data:"] * bool(lines), *lines, sep="\n")
