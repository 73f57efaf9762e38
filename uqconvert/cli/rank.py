"""`uqconvert rank`"""

from pathlib import Path
from typing import Annotated, Literal

import typer

from uqconvert.cli import flags as shared
from uqconvert.cli.loading import check_report, load_converted
from uqconvert.cli.processes import is_first_process
from uqconvert.cli.rows import row_printer
from uqconvert.evaluation import ranking
from uqconvert.messages import note
from uqconvert.report.page import write_report


def rank(
    file: shared.File,
    data: Annotated[
        Path, typer.Argument(metavar="DATA", help="A folder of images, a table or a file of text.")
    ],
    by: Annotated[
        Literal["label-error", "uncertain", "unfamiliar", "audit"],
        typer.Option(
            help="Likely wrong labels, the inputs most worth labelling, the most unfamiliar, "
            "or a random sample to label for a new calibration."
        ),
    ],
    top: Annotated[
        int | None,
        typer.Option(help="How many to list. Default: 50, or for an audit as many as the guarantees take."),
    ] = None,
    groups: shared.CalibratedGroups = None,
    report: shared.Report = None,
    target: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="A table's label column.")
    ] = None,
    text: shared.Text = None,
    arch: shared.Arch = None,
    as_json: shared.Json = False,
    as_csv: shared.Csv = False,
    device: shared.Device = "auto",
) -> None:
    """List the inputs that most deserve a look, the first one first.

    Example: uqconvert rank resnet50.source.safetensors test/ --by label-error --top 50
    """
    show = row_printer(as_json, as_csv)
    check_report(report)
    model = load_converted(file, arch, device, text)
    opened = ranking.open_to_rank(model, data, by, target or (), groups)
    found = ranking.rank(model, opened, by, top, progress=True, groups=groups)
    found.about = found.about.model_copy(update={"file": str(file), "data": str(data)})
    if report and is_first_process():
        write_report(found, report, model, opened)
        note(f"Saved {report}")
    show(found)
    if found.advice:
        note(found.advice)
    elif len(found) < min(top or ranking.TOP, found.examples):
        note(
            f"Only {len(found)} of {found.examples} inputs are listed. The others are unfamiliar, or near copies."
        )
