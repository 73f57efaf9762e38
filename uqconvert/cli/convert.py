"""`uqconvert METHOD MODEL`: one command for each method, made from its options."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Annotated, Any

import typer

from uqconvert.calibration.pipeline import Fitted, fit
from uqconvert.calibration.temperature import calibrate_task
from uqconvert.cli import flags as shared
from uqconvert.cli.flags import SourceFlags, TrainingFlags, augment_setting, given, parameters_for, with_flags
from uqconvert.cli.loading import (
    check_no_rule_is_lost,
    check_output,
    conversion_settings,
    load_sources,
    note_preprocessing,
    read_text_from,
)
from uqconvert.cli.output import print_scores
from uqconvert.cli.processes import is_first_process
from uqconvert.conversion.converting import convert
from uqconvert.data.files import has_split
from uqconvert.errors import UQError
from uqconvert.evaluation.evaluating import score_rows
from uqconvert.files.saving import save
from uqconvert.hardware import resolve_device
from uqconvert.messages import note
from uqconvert.methods import method_class
from uqconvert.model.uncertain import UncertainModel
from uqconvert.options import description_of
from uqconvert.tasks.measures import Measures

Models = Annotated[
    list[str], typer.Argument(metavar="MODEL", help="A checkpoint, a timm name or hf-hub:NAME.")
]


def command_for(name: str) -> Callable[..., None]:
    cls = method_class(name)

    def command(
        models: Models,
        arch: shared.Arch = None,
        output: shared.Output = None,
        seed: shared.Seed = 0,
        device: shared.Device = "auto",
        precision: shared.Precision = "auto",
        **flags: Any,
    ) -> None:
        source_flags, training = (
            SourceFlags(**given(SourceFlags, flags)),
            TrainingFlags(**given(TrainingFlags, flags)),
        )
        method, target = cls(**given(cls, flags)), resolve_device(device)
        if output is not None:
            check_output(output, [Path(model) for model in models if Path(model).exists()])
        sources = load_sources(models, arch, source_flags)
        output = output or Path(f"{sources[0].stem}.{name}.safetensors")
        check_output(output, [source.path for source in sources])
        check_no_rule_is_lost(output)
        options = shared.task_options(flags)
        first, before = sources[0].net, None
        if len(sources) == 1 and isinstance(first, UncertainModel) and name == first.method.name == "source":
            has_options = bool(options) or method not in (cls(), first.method)
            model = _reopened(first, models[0], source_flags, training, has_options).to(target)
            # The guard compares with the file as it came, which may itself have been fine-tuned.
            before = None if model.task.wider_head else deepcopy(model.sampler.source_net())
        else:
            options |= conversion_settings(source_flags, first, training.data or training.val)
            model = convert([source.net for source in sources], method, seed=seed, **options).to(target)
        if before is None:
            before = model.source_net() if isinstance(first, UncertainModel) else first
        note_preprocessing(model)
        note(model.plan.summary())
        checkpoint = output.with_name(output.name + ".resume")
        has_val = training.data and not training.val and has_split(training.data, "val", model.preprocessing)
        val = training.data if has_val else training.val
        names = ("lr", "batch_size", "optimizer", "distil", "patience", "workers", "resume")
        fitted = fit(
            model,
            training.data,
            val,
            training.finetune,
            source=before,
            target=source_flags.target,
            seed=seed,
            device=target,
            precision=precision,
            checkpoint=checkpoint,
            augment=augment_setting(training.augment),
            **{name: getattr(training, name) for name in names},
        )
        if is_first_process():
            save(model, output)
            checkpoint.unlink(missing_ok=True)
        print_fit(model, fitted, calibrated=val is not None)
        print(f"Saved {output}")

    data = "" if cls.recipe.data_free else " --data train/ --val val/"
    command.__doc__ = f"{description_of(cls)}\n\nExample: uqconvert {name} resnet50.pt{data}"
    of_tasks = shared.task_parameters()
    return with_flags(
        command,
        [*parameters_for(cls), *parameters_for(TrainingFlags), *parameters_for(SourceFlags), *of_tasks],
    )


def _reopened(
    model: UncertainModel, file: str, flags: SourceFlags, training: TrainingFlags, has_options: bool
) -> UncertainModel:
    """A saved `source`, ready to be fine-tuned further."""
    if has_options or flags != SourceFlags(target=flags.target, text=flags.text):
        raise UQError(
            f"{file} is already converted, so it keeps its task, classes, preprocessing and options.",
            "Leave those flags out, or pass the checkpoint.",
        )
    if training.data is None or not training.finetune:
        raise UQError(
            f"{file} is already converted, so it can only be fine-tuned further.",
            "Pass --data and --finetune EPOCHS, or calibrate it with `uqconvert calibrate`.",
        )
    if model.calibration is not None:
        note(
            f"The calibration of {file} does not carry over to new weights. "
            "Run `uqconvert calibrate` on the result, with data that it was not trained on."
        )
    model.update(calibration=None)
    read_text_from(model, flags.text)
    return model


def print_fit(
    model: UncertainModel, fitted: Fitted, calibrated: bool, measures: Sequence[Measures] = ()
) -> None:
    """Print the model's metrics beside its source's. `measures` are its own, where they are at hand."""
    data, source = fitted.unseen, None if model.title == "source" else fitted.source
    if data is None:
        state = "data-free and uncalibrated" if model.fitted.data_free else "uncalibrated"
        print(
            f"The result is {state}, and was not scored. With labelled data, run `uqconvert calibrate` and `uqconvert evaluate`."
        )
        return
    if source is not None and calibrated:
        calibrate_task(source, data)
    rows = ({} if source is None else score_rows(source, data)) | score_rows(model, data, True, measures)
    if calibrated:
        print_scores(rows, f"On {data.size} validation examples, which the calibration was fitted on:")
    else:
        print_scores(
            rows,
            f"On {data.size} examples held out of --data. The source may have seen them, so nothing was calibrated; --val does that.",
        )
