"""`uqconvert evaluate`"""

from pathlib import Path
from typing import Annotated

import typer

from uqconvert.cli import flags as shared
from uqconvert.cli.flags import SourceFlags
from uqconvert.cli.loading import check_report, load_converted, load_sources, named_sets
from uqconvert.cli.output import print_result
from uqconvert.cli.processes import is_first_process
from uqconvert.evaluation import evaluating
from uqconvert.messages import note
from uqconvert.report.page import write_report


def evaluate(
    file: shared.File,
    data: Annotated[Path, typer.Option(metavar="DIR", help="Labelled test data.")],
    ood: shared.Ood = None,
    anomaly: Annotated[
        list[int] | None,
        typer.Option(metavar="VALUE", help="A mask value of unfamiliar pixels. Repeat it for several."),
    ] = None,
    by: Annotated[
        str | None,
        typer.Option(metavar="COLUMN|folder", help="Score the decisions for each of its values too."),
    ] = None,
    groups: shared.CalibratedGroups = None,
    report: shared.Report = None,
    source: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The source, where the file no longer holds it.")
    ] = None,
    weights: shared.Weights = "auto",
    trust_pickle: shared.TrustPickle = False,
    text: shared.Text = None,
    arch: shared.Arch = None,
    as_json: shared.Json = False,
    samples: shared.Samples = None,
    seed: shared.Seed = 0,
    device: shared.Device = "auto",
    precision: shared.CertifiedPrecision = None,
) -> None:
    """Score a converted model beside its source.

    Example: uqconvert evaluate resnet50.abnn.safetensors --data test/ --ood other/
    """
    check_report(report)
    model = load_converted(file, arch, device, text)
    net = (
        load_sources([source], arch and arch[:1], SourceFlags(weights, trust_pickle))[0].net
        if source
        else None
    )
    test = evaluating.open_test(model, data, bool(anomaly), groups, by)
    result = evaluating.evaluate(
        model,
        test,
        named_sets(ood),
        source=net,
        anomalies=anomaly or (),
        samples=samples,
        seed=seed,
        precision=precision,
        progress=True,
        groups=groups,
        by=by,
    )
    result |= {"file": str(file), "data": str(data)}
    if "source" not in result and model.origin.output is not None:
        note("The file no longer holds the source. Pass --source to score it too.")
    if report and is_first_process():
        write_report(result, report, model, test)
        note(f"Saved {report}")
    print_result(result, as_json)
