"""Turn the paths and names on a command line into models."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from uqconvert.atomic import check_writable
from uqconvert.checkpoints.architectures import data_config
from uqconvert.checkpoints.audio_processors import reads_audio
from uqconvert.checkpoints.factories import is_factory
from uqconvert.checkpoints.hub import HubName, converted_file, local_file
from uqconvert.checkpoints.image_processors import reads_images
from uqconvert.checkpoints.libraries.outputs import PREFIX
from uqconvert.checkpoints.libraries.purposes import reads_text
from uqconvert.checkpoints.sources import LoadedModel, build_named, load_source
from uqconvert.cli.flags import SourceFlags
from uqconvert.conversion.outputs import from_outputs
from uqconvert.data.classes import read_class_names
from uqconvert.data.files import array_shape, table_preprocessing
from uqconvert.data.preprocessing import OutputsPreprocessing, TextPreprocessing
from uqconvert.engine.graph.layers import kind_of
from uqconvert.errors import UQError
from uqconvert.files.saving import check_replaceable, load, manifest_at
from uqconvert.hardware import resolve_device
from uqconvert.messages import note
from uqconvert.model.groups import FOLDER, ROWS
from uqconvert.model.opening import learn_schema
from uqconvert.model.outputs import refuse_outputs
from uqconvert.model.uncertain import UncertainModel
from uqconvert.report import require_report
from uqconvert.tasks import task_class, task_for


def load_converted(
    path: Path, arch: Sequence[str] | None, device: str, text: Sequence[str] | None = None
) -> UncertainModel:
    model = _load(local_file(path), arch or ()).to(resolve_device(device))
    read_text_from(model, text)
    head = model.plan.head
    resized = "" if head is None else f", with {head.action} of {head.settings['outputs']} outputs"
    note(f"Model: {model.title} on {model.origin.architecture.describe()}{resized}")
    note_preprocessing(model)
    if model.fitted.data_free and model.calibration is None:
        note("This model is data-free and uncalibrated.")
    return model


def read_text_from(model: UncertainModel, columns: Sequence[str] | None) -> None:
    if not columns:
        return
    if not isinstance(known := model.preprocessing, TextPreprocessing):
        raise UQError("--text names a text column, but this model does not read text.", "Leave it out.")
    model.update(schema=replace(model.schema, preprocessing=replace(known, columns=tuple(columns))))


def _load(path: Path, arch: Sequence[str]) -> UncertainModel:
    """A name gives the default number of classes. A file that names its own architecture knows better."""
    if arch and not any(map(is_factory, arch)):
        with suppress(UQError):
            return load(path)
    return load(path, [build_named(name) for name in arch])


def note_preprocessing(model: UncertainModel) -> None:
    note(f"Preprocessing: {model.preprocessing.describe() if model.preprocessing else 'none is known'}")


def load_sources(
    models: Sequence[str], arch: Sequence[str] | None, flags: SourceFlags, quiet: bool = False
) -> list[LoadedModel]:
    """Checkpoints and names give networks; a file of ours gives the converted model."""
    if len(arch or ()) not in (0, 1, len(models)):
        raise UQError(
            f"--arch was given {len(arch or ())} times for {len(models)} models.",
            "Give it once, or once for each model, in order.",
        )
    names: Sequence[str | None] = (
        [None] * len(models) if not arch else list(arch) * (len(models) // len(arch))
    )
    sources = [_load_one(model, name, flags) for model, name in zip(models, names, strict=True)]
    for source in () if quiet else sources:
        note(f"Architecture: {source.how}")
    return sources


def _load_one(model: str, arch: str | None, flags: SourceFlags) -> LoadedModel:
    if path := converted_file(model):
        converted = _load(path, [arch] if arch else [])
        refuse_outputs(converted, "This command")
        how = f"{converted.origin.architecture.describe()}, converted with {converted.method.name}"
        return LoadedModel(converted, how, stem_of(model, converted), path)
    return load_source(model, arch=arch, weights=flags.weights, trust_pickle=flags.trust_pickle)


def stem_of(name: str, model: UncertainModel) -> str:
    """What default outputs are called after, for the converted `model` that was given by this `name`."""
    return (hub.stem if (hub := HubName.of(name)) else Path(name).stem).removesuffix(f".{model.method.name}")


def outputs_model(name: str, flags: SourceFlags, has_options: bool, data: Path) -> UncertainModel | None:
    """The model for `outputs:KIND`, with the width and the task of `data`. None for any other name."""
    if not name.startswith(PREFIX):
        return None
    if has_options or replace(flags, task=None, target=(), ignore=(), classes=None) != SourceFlags():
        raise UQError(
            f"{name} has no network, so it takes none of the flags that describe one.",
            "Describe the outputs with --task, --target, --ignore and --classes alone.",
        )
    names = read_class_names(flags.classes) if flags.classes else None
    model = from_outputs(name.removeprefix(PREFIX), flags.task, names)
    assert isinstance(model.preprocessing, OutputsPreprocessing)
    model.preprocessing = replace(model.preprocessing, ignored=flags.ignore)
    learn_schema(model, data, "val", flags.target)
    note_preprocessing(model)
    return model


def takes_text(net: nn.Module, flags: SourceFlags) -> bool:
    if isinstance(net, UncertainModel):
        return isinstance(net.preprocessing, TextPreprocessing)
    return reads_text(net) or bool(flags.tokenizer or flags.text)


def without_group_column(flags: SourceFlags, table: Path, groups: str | None) -> SourceFlags:
    """The column of the groups is none of a table model's inputs."""
    is_column = groups not in (None, ROWS, FOLDER, *flags.text) and table.is_file()
    return replace(flags, ignore=(*flags.ignore, groups)) if groups and is_column else flags


def conversion_settings(flags: SourceFlags, net: nn.Module, table: Path | None = None) -> dict[str, Any]:
    """The keywords for `convert`. A table's header, or the first array, says what the model's inputs are."""
    preprocessing: Any = flags.preprocessing() or None
    is_for_images = bool(set(preprocessing or ()) - {"mean", "std"})
    task = task_for([net], flags.task)
    has_boxes = task_class(task or "classification").has_boxes
    if takes_text(net, flags) or reads_audio(net):
        preprocessing = (preprocessing or {}) | ({"ignored": flags.ignore} if flags.ignore else {}) or None
    elif not (is_for_images or has_boxes) and table is not None and table.exists():
        if table.is_file() and (columns := table_preprocessing(table, flags.target, flags.ignore)):
            preprocessing = replace(columns, **preprocessing or {})
        elif not (reads_images(net) or data_config(net)) and (shape := array_shape(table)):
            preprocessing = {"shape": _with_channels(shape, net), **(preprocessing or {})}
    names = read_class_names(flags.classes) if flags.classes else None
    return {
        "task": task,
        "preprocessing": preprocessing,
        "class_names": names,
        "num_classes": flags.num_classes,
        "tokenizer": flags.tokenizer,
        "text": flags.text,
    }


def _with_channels(shape: tuple[int, ...], net: nn.Module) -> tuple[int, ...]:
    first = next((layer for layer in net.modules() if kind_of(layer) in ("conv", "linear")), None)
    return (1, *shape) if len(getattr(first, "kernel_size", ())) == len(shape) else shape


def named_sets(paths: Sequence[Path] | None) -> dict[str, Path]:
    """Key the paths by their own names, or by their whole paths where those are the same."""
    names = [path.resolve().name for path in paths or ()]
    return {
        name if names.count(name) == 1 else str(path): path
        for name, path in zip(names, paths or (), strict=True)
    }


def check_report(report: Path | None) -> None:
    if report is not None:
        if report.suffix.lower() not in (".html", ".htm"):
            raise UQError(f"The report {report} is a web page.", "Give it a name that ends in .html.")
        require_report()
        check_writable(report)


def check_output(output: Path, sources: Sequence[Path | None]) -> None:
    """Before any long work, so that none is wasted."""
    if output.exists() and any(source and output.samefile(source) for source in sources):
        raise UQError(
            f"The output {output} is the source file, which is never overwritten.", "Choose another with -o."
        )
    check_replaceable(output)


def check_no_rule_is_lost(output: Path) -> None:
    """For commands that write a model which cannot accept or defer."""
    old = manifest_at(output)
    if (
        old
        and old.state.calibration
        and {"acceptance", "recall"} & old.state.calibration.policy.working_parts()
    ):
        raise UQError(
            f"{output} holds a rule to accept or defer or a certified recall, and the new model would have none.",
            "Choose another file with -o, or delete this one first.",
        )
