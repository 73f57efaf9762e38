"""`uqconvert drift`"""

import json
from typing import Annotated

import typer

from uqconvert.cli import flags as shared
from uqconvert.cli.loading import check_report, load_converted
from uqconvert.cli.output import print_findings
from uqconvert.cli.processes import DRIFTED, is_first_process
from uqconvert.evaluation import drifting
from uqconvert.evaluation.independent import open_in_groups
from uqconvert.evaluation.results import Drift
from uqconvert.messages import note
from uqconvert.report.findings import findings_of_drift
from uqconvert.report.page import write_report


def drift(
    file: shared.File,
    inputs: shared.InputPaths,
    fail_on_drift: Annotated[
        bool, typer.Option("--fail-on-drift", help=f"Exit with status {DRIFTED} if the data has drifted.")
    ] = False,
    significance: Annotated[
        float, typer.Option(help="The most often that drift is reported where there is none.")
    ] = 0.05,
    groups: shared.CalibratedGroups = None,
    report: shared.Report = None,
    text: shared.Text = None,
    arch: shared.Arch = None,
    as_json: shared.Json = False,
    device: shared.Device = "auto",
) -> None:
    """Test whether new inputs still look like the validation data. They need no labels.

    Example: uqconvert drift resnet50.source.safetensors today/ --fail-on-drift
    """
    check_report(report)
    model = load_converted(file, arch, device, text)
    data = open_in_groups(model, inputs, groups)
    result = drifting.drift(model, data, significance=significance, progress=True, groups=groups)
    result |= {"file": str(file), "data": ", ".join(map(str, inputs))}
    if report and is_first_process():
        write_report(result, report, model, data)
        note(f"Saved {report}")
    if as_json:
        print(json.dumps(result))
    else:
        print(result["sentence"], end="\n\n")
        print_findings(findings_of_drift(Drift.model_validate(result)))
    if fail_on_drift and result["drifted"]:
        raise typer.Exit(DRIFTED)
