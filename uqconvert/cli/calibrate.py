"""`uqconvert calibrate`"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from uqconvert.calibration.calibrating import fit_decisions, stored_settings
from uqconvert.calibration.detection import Detection
from uqconvert.calibration.pipeline import Fitted
from uqconvert.calibration.temperature import DrawSettings
from uqconvert.checkpoints.hub import HubName, converted_file
from uqconvert.cli import flags as shared
from uqconvert.cli.convert import print_fit
from uqconvert.cli.flags import SourceFlags, given, parameters_for, with_flags
from uqconvert.cli.loading import (
    check_output,
    conversion_settings,
    load_converted,
    load_sources,
    note_preprocessing,
    outputs_model,
    stem_of,
    without_group_column,
)
from uqconvert.cli.output import print_table
from uqconvert.cli.processes import is_first_process
from uqconvert.conversion.converting import convert
from uqconvert.decisions.guarantees import EVERY, Guarantees, Unkept
from uqconvert.errors import UQError, printable
from uqconvert.files.saving import manifest_at, save
from uqconvert.hardware import resolve_device
from uqconvert.messages import note
from uqconvert.model.state import Calibration, CertifiedDraws
from uqconvert.model.uncertain import UncertainModel
from uqconvert.report.decision_tables import trade_table
from uqconvert.training.guard import near_chance


def calibrate(
    file: Annotated[
        str,
        typer.Argument(metavar="FILE", help="A checkpoint, a timm name, hf-hub:NAME or a converted model."),
    ],
    val: Annotated[
        Path,
        typer.Option(
            metavar="DIR", help="A random sample that the model has not been trained on, with labels."
        ),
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
    min_recall: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[CLASS=]SHARE",
            help="This share of the class is accepted as that class, or deferred. A detector lists this share of the objects.",
        ),
    ] = None,
    min_precision: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[CLASS=]SHARE",
            help="This share of the answers accepted as the class, or of a detector's accepted boxes, are right.",
        ),
    ] = None,
    groups: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN|folder|rows", help="Which examples belong together. Default: exact copies."
        ),
    ] = None,
    assurance: Annotated[float | None, typer.Option(help="How sure that promise is. Default: 0.95.")] = None,
    tolerance: Annotated[
        str | None,
        typer.Option(
            metavar="X[,Y...]",
            help="For --max-error: how far off a value, or each target, may be, or the share of pixels that may be wrong.",
        ),
    ] = None,
    coverage: Annotated[
        float | None,
        typer.Option(help="The share of inputs whose set or interval holds the truth. Default: 0.9."),
    ] = None,
    per_class: Annotated[
        bool | None, typer.Option("--per-class/--no-per-class", help="Reach that share in each class.")
    ] = None,
    max_missed: Annotated[
        float | None,
        typer.Option(
            help="In place of --coverage: the share of an input's true labels or pixels that its set may miss."
        ),
    ] = None,
    false_alarm: Annotated[
        float | None, typer.Option(help="The share of familiar inputs that are flagged. Default: 0.05.")
    ] = None,
    detector: Annotated[
        str | None,
        typer.Option(
            help="auto (the default), entropy, gen, mahalanobis, relative-mahalanobis, knn or early-features."
        ),
    ] = None,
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
    precision: shared.CertifiedPrecision = None,
    reset: Annotated[bool, typer.Option("--reset", help="Forget the promises that the file holds.")] = False,
    arch: shared.Arch = None,
    output: shared.Output = None,
    device: shared.Device = "auto",
    **flags: Any,
) -> None:
    """Fit a temperature, a flag for unfamiliar inputs, prediction sets and, with --max-error, a rule to accept or defer.

    A checkpoint or a name is saved as NAME.METHOD.safetensors. A converted file is rewritten, unless -o names another.
    It keeps its promises unless others are given, and stays as it was if the data cannot keep them.

    Example: uqconvert calibrate resnet50.pt --val val/ --train train/ --max-error 0.03
    """
    source_flags = SourceFlags(**given(SourceFlags, flags))
    options = shared.task_options(flags) | ({"views": True} if views else {})
    if path := converted_file(file):
        if options or source_flags != SourceFlags(target=source_flags.target, text=source_flags.text):
            raise UQError(
                f"{file} is already converted, so it keeps its task, classes, preprocessing and views.",
                "Leave those flags out, or pass the checkpoint.",
            )
        model, is_shared = load_converted(path, arch, device, source_flags.text), HubName.of(file)
        output = output or (
            Path(f"{stem_of(file, model)}.{model.method.name}.safetensors") if is_shared else path
        )
        check_output(output, [path] if is_shared else [])
        before = _promised(model, output)
    else:
        source_flags = without_group_column(source_flags, val, groups)
        model, output = _source(file, arch, source_flags, options, val, output)
        model.to(resolve_device(device))
        before = _promised(model, output)
    asked = {
        "coverage": coverage,
        "false_alarm": false_alarm,
        "max_error": max_error,
        "assurance": assurance,
        "tolerance": None if tolerance is None else _tolerances(tolerance),
        "min_recall": _class_shares("--min-recall", min_recall),
        "min_precision": _class_shares("--min-precision", min_precision),
        "groups": groups,
        "per_class": per_class,
        "max_missed": max_missed,
        "detector": detector,
        "train": train,
        "outliers": outliers,
        "samples": samples,
        "mean_draws": mean_draws,
        "precision": precision,
    }
    before = None if reset else before
    settings = _with_stored(
        before, {name: value for name, value in asked.items() if value is not None}, model.class_names
    )
    detection, draws = (
        {name: settings.pop(name) for name in cls._fields if name in settings}
        for cls in (Detection, DrawSettings)
    )
    grouping = settings.pop("groups", None)
    guarantees = Guarantees(**settings, required=before.policy.working_parts() if before else frozenset())
    try:
        data, measures = fit_decisions(
            model,
            val,
            guarantees,
            Detection(**detection),
            DrawSettings(**draws),
            groups=grouping,
            target=source_flags.target,
            progress=True,
            measured=True,
        )
        is_checked = measures and (model.deterministic or guarantees.required)
        if is_checked and (fault := near_chance(model.task, measures[0])):
            guarantees.fall_short("any", "", fault.cause, fault.remedy)
    except Unkept as error:
        if before is None:
            raise
        kept = output if output.exists() else file
        raise UQError(
            f"{kept} is left as it was, since this data cannot keep its promises. {error.cause}", error.remedy
        ) from error
    if is_first_process():
        save(model, output)
    if data.labelled:
        print_fit(
            model, Fitted(data, None if model.title == "source" else model.source_model()), True, measures
        )
    if model.policy.trade:
        print()
        print_table(*trade_table(model.policy.trade))
    lines = [
        f"  {printable(line)}" for line in model.policy.describe(model.class_names, model.task.error_unit)
    ]
    print("", *["On data like the validation data:"] * bool(lines), *lines, f"Saved {output}", sep="\n")


def _tolerances(text: str) -> float | tuple[float, ...]:
    try:
        values = tuple(map(float, text.split(",")))
    except ValueError as error:
        raise UQError(
            f"--tolerance {text} is not a number.", "Give one, or one for each target: 0.5,10."
        ) from error
    return values if len(values) > 1 else values[0]


def _class_shares(flag: str, given: list[str] | None) -> dict[str, float] | None:
    try:
        pairs = (each.rpartition("=") for each in given or ())
        return {name if named else EVERY: float(share) for name, named, share in pairs} or None
    except ValueError as error:
        raise UQError(
            f"{flag} takes a class and a share.", f"Write {flag} defect=0.98, or for a detector {flag} 0.9."
        ) from error


def _promised(model: UncertainModel, output: Path) -> Calibration | None:
    """The calibration to keep up: the model's own or, where that makes fewer decisions, that of the file it replaces."""
    own, old = model.calibration, manifest_at(output)
    replaced = old.state.calibration if old and old.state.task.name == model.task.name else None
    if old is None or replaced is None or replaced.policy.working_parts() <= model.policy.working_parts():
        return own or (replaced if old and old.method == model.method else None)
    if old.method == model.method:
        return replaced
    return replace(replaced, draws=own.draws if own else CertifiedDraws())


def _as_typed(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [share if label == EVERY else f"{label}={share}" for label, share in value.items()]
    return [",".join(map(str, value)) if isinstance(value, tuple) else value]


def _with_stored(
    before: Calibration | None, given: dict[str, Any], names: Sequence[str] | None
) -> dict[str, Any]:
    kept = stored_settings(before, given)
    for name in ("min_recall", "min_precision"):
        # A limit for one class replaces only that class's.
        stored = getattr(before.policy.guarantees, name) if before else {}
        named = {names[at] if names and at != EVERY else str(at): share for at, share in stored.items()}
        if others := {label: share for label, share in named.items() if label not in given.get(name, ())}:
            kept[name] = others
    if kept:
        flags = (
            f"--{name.replace('_', '-')}" + f" {each}" * (value is not True)
            for name, value in kept.items()
            if value is not None
            for each in _as_typed(value)
        )
        note(f"Keeping the file's settings: {' '.join(flags)}. --reset forgets them.")
    if before is not None and before.draws.settled_below is not None and "mean_draws" not in kept | given:
        note("This file does not say what --mean-draws it had, so every input will get all the draws.")
    return kept | given | {name: kept[name] | given[name] for name in kept.keys() & given.keys()}


def _source(
    name: str,
    arch: list[str] | None,
    flags: SourceFlags,
    options: dict[str, Any],
    val: Path,
    output: Path | None,
) -> tuple[UncertainModel, Path]:
    if (model := outputs_model(name, flags, bool(arch or options), val)) is not None:
        output = output or Path(f"{val.stem}.source.safetensors")
        check_output(output, [val])
        return model, output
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


with_flags(calibrate, [*parameters_for(SourceFlags), *shared.task_parameters()])
