"""`uqconvert calibrate`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from uqconvert.checkpoints.sources import is_converted
from uqconvert.cli import flags as shared
from uqconvert.cli.convert import print_fit
from uqconvert.cli.flags import SourceFlags, given, parameters_for, with_flags
from uqconvert.cli.loading import (
    check_output,
    conversion_settings,
    load_converted,
    load_sources,
    note_preprocessing,
)
from uqconvert.cli.processes import is_first_process
from uqconvert.conversion import convert
from uqconvert.errors import UQError
from uqconvert.files.saving import save
from uqconvert.fitting import calibrating
from uqconvert.fitting.guard import warn_if_near_chance
from uqconvert.fitting.pipeline import Fitted
from uqconvert.fitting.schema import learn_schema
from uqconvert.hardware import resolve_device
from uqconvert.model import UncertainModel
from uqconvert.report.promises import promises_of
from uqconvert.tasks import TASKS


def calibrate(
    file: Annotated[
        str,
        typer.Argument(metavar="FILE", help="A checkpoint, a timm name, hf-hub:NAME or a converted model."),
    ],
    val: Annotated[
        Path, typer.Option(metavar="DIR", help="Labelled data that the model has not been trained on.")
    ],
    train: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Familiar data for the detector, with or without labels."),
    ] = None,
    max_error: Annotated[
        float | None,
        typer.Option(
            help="Accept or defer each answer, so that at most this share of those accepted are wrong."
        ),
    ] = None,
    assurance: Annotated[float, typer.Option(help="How sure that promise is.")] = 0.95,
    tolerance: Annotated[
        float | None,
        typer.Option(
            help="For --max-error: how far off a value may be, or the share of pixels that may be wrong."
        ),
    ] = None,
    coverage: Annotated[
        float, typer.Option(help="The share of inputs whose set or interval holds the truth.")
    ] = 0.9,
    per_class: Annotated[bool, typer.Option("--per-class", help="Reach that share in each class.")] = False,
    max_missed: Annotated[
        float | None,
        typer.Option(
            help="In place of --coverage: the share of an input's true labels or pixels that its set may miss."
        ),
    ] = None,
    false_alarm: Annotated[float, typer.Option(help="The share of familiar inputs that are flagged.")] = 0.05,
    detector: Annotated[
        str,
        typer.Option(help="auto, entropy, gen, mahalanobis, relative-mahalanobis, knn or early-features."),
    ] = "auto",
    outliers: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Unfamiliar inputs, to choose the detector with.")
    ] = None,
    views: Annotated[
        bool,
        typer.Option("--views", help="Average a checkpoint over flipped and shifted views of each image."),
    ] = False,
    samples: shared.Samples = None,
    mean_draws: Annotated[
        float | None,
        typer.Option(help="Stop after two draws on easy inputs, so that this many are the mean."),
    ] = None,
    arch: shared.Arch = None,
    output: shared.Output = None,
    device: shared.Device = "auto",
    **flags: Any,
) -> None:
    """Fit a temperature, a flag for unfamiliar inputs, prediction sets and, with --max-error, a rule to accept or defer.

    A checkpoint or a name is saved as NAME.source.safetensors. A converted file is rewritten, unless -o names another.

    Example: uqconvert calibrate resnet50.pt --val val/ --train train/ --max-error 0.03
    """
    source_flags = SourceFlags(**given(SourceFlags, flags))
    options = {key: value for task in TASKS.values() for key, value in given(task, flags).items()} | (
        {"views": True} if views else {}
    )
    if is_converted(file):
        if options or source_flags != SourceFlags(target=source_flags.target, text=source_flags.text):
            raise UQError(
                f"{file} is already converted, so it keeps its task, classes, preprocessing and views.",
                "Leave those flags out, or pass the checkpoint.",
            )
        model, output = load_converted(Path(file), arch, device, source_flags.text), output or Path(file)
        check_output(output, [])
    else:
        model, output = _source(file, arch, source_flags, options, val, output)
        model.to(resolve_device(device))
    data = learn_schema(model, val, "val", source_flags.target)
    if model.deterministic:
        warn_if_near_chance(model.with_views(False), data)
    calibrating.calibrate(
        model,
        data,
        train,
        detector,
        coverage=coverage,
        false_alarm=false_alarm,
        max_error=max_error,
        assurance=assurance,
        tolerance=tolerance,
        per_class=per_class,
        max_missed=max_missed,
        mean_draws=mean_draws,
        outliers=outliers,
        samples=samples,
        progress=True,
    )
    if is_first_process():
        save(model, output)
    print_fit(model, Fitted(data, model.source_model()), calibrated=True)
    print("", *promises_of(model.calibration), f"Saved {output}", sep="\n")


def _source(
    name: str,
    arch: list[str] | None,
    flags: SourceFlags,
    options: dict[str, Any],
    val: Path,
    output: Path | None,
) -> tuple[UncertainModel, Path]:
    if flags.num_classes is not None:
        raise UQError(
            "A new head must be trained before it is calibrated.",
            "Run `uqconvert source MODEL --num-classes N --data DIR --finetune EPOCHS` first.",
        )
    (source,) = load_sources([name], arch, flags)
    output = output or Path(f"{source.stem}.source.safetensors")
    check_output(output, [source.path])
    model = convert(source.net, "source", **conversion_settings(flags, source.net, val), **options)
    note_preprocessing(model)
    return model, output


with_flags(
    calibrate,
    [
        *parameters_for(SourceFlags),
        *(each for task in TASKS.values() for each in parameters_for(task, unset=True)),
    ],
)
