"""`uqconvert evaluate`"""

import json
from pathlib import Path
from typing import Annotated

import typer

from uqconvert.cli import flags as shared
from uqconvert.cli.flags import SourceFlags
from uqconvert.cli.loading import load_converted, load_sources
from uqconvert.cli.output import print_scores, print_table
from uqconvert.evaluation import scoring
from uqconvert.messages import note


def evaluate(
    file: shared.File,
    data: Annotated[Path, typer.Option(metavar="DIR", help="Labelled test data.")],
    ood: Annotated[
        list[Path] | None, typer.Option(metavar="DIR", help="Unfamiliar inputs. Repeat it for several sets.")
    ] = None,
    source: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The source, where the file no longer holds it.")
    ] = None,
    arch: shared.Arch = None,
    as_json: shared.Json = False,
    samples: shared.Samples = None,
    seed: shared.Seed = 0,
    device: shared.Device = "auto",
    precision: shared.Precision = "float32",
) -> None:
    """Score a converted model beside its source.

    Example: uqconvert evaluate resnet50.abnn.safetensors --data test/ --ood other/
    """
    model = load_converted(file, arch, device)
    net = load_sources([source], arch and arch[:1], SourceFlags())[0].net if source else None
    names = [path.resolve().name for path in ood or ()]
    sets = {
        name if names.count(name) == 1 else str(path): path
        for name, path in zip(names, ood or (), strict=True)
    }
    result = scoring.evaluate(
        model, data, sets, source=net, samples=samples, seed=seed, precision=precision, progress=True
    )
    if "source" not in result and model.origin.output is not None:
        note("The file no longer holds the source. Pass --source to score it too.")
    if as_json:
        print(json.dumps(result, indent=2))
        return
    rows = {
        label: result[key]
        for key, label in (("source", "source"), ("model", model.method.name))
        if key in result
    }
    print_scores(rows, f"On {result['examples']} examples:")
    if sets:
        cells = [
            (name, row, score.replace("_", " "), f"{figures['auroc']:.2%}")
            for name in sets
            for row, scores in rows.items()
            for score, figures in scores["ood"][name].items()
        ]
        print_table(
            ["Set", "Model", "Score", "AUROC"], cells, "\nTelling unfamiliar inputs from the test data:"
        )
