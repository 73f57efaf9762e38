"""`uqconvert METHOD MODEL`: one command for each method, made from its options."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from torch import nn

from uqconvert.cli import flags as shared
from uqconvert.cli.flags import SourceFlags, TrainingFlags, augment_setting, given, parameters_for, with_flags
from uqconvert.cli.loading import check_output, conversion_settings, load_sources, note_preprocessing
from uqconvert.cli.output import print_scores
from uqconvert.cli.processes import is_first_process
from uqconvert.conversion import convert
from uqconvert.data.sources import Data, has_split
from uqconvert.errors import UQError
from uqconvert.evaluation.calibration import calibrate, fit_task
from uqconvert.evaluation.opening import open_training_data, require_labels
from uqconvert.evaluation.overlap import warn_if_trained_on
from uqconvert.evaluation.summary import Rows, score_rows, warn_if_near_chance, warn_if_worse
from uqconvert.files.saving import save
from uqconvert.hardware import resolve_device
from uqconvert.inference.model import UncertainModel
from uqconvert.messages import note
from uqconvert.methods import method_class
from uqconvert.methods.source import source_model
from uqconvert.tasks import TASKS
from uqconvert.training.finetuning import finetune

Models = Annotated[
    list[str], typer.Argument(metavar="MODEL", help="A checkpoint, a timm name or hf-hub:NAME.")
]
_HELD_OUT_SHARE, _MOST_HELD_OUT, _FEWEST_TO_SPLIT = 0.1, 2000, 10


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
        options = {key: value for task in TASKS.values() for key, value in given(task, flags).items()}
        options |= conversion_settings(source_flags, training.data or training.val)
        model = convert([source.net for source in sources], method, seed=seed, **options).to(target)
        note_preprocessing(model)
        note(model.plan.summary())
        _Job(
            model,
            sources[0].net,
            training,
            source_flags.target,
            output,
            {"seed": seed, "device": target, "precision": precision},
        ).run()

    data = "" if cls.recipe.data_free else " --data train/ --val val/"
    command.__doc__ = f"{inspect.cleandoc(cls.__doc__ or '')}\n\nExample: uqconvert {name} resnet50.pt{data}"
    of_tasks = [parameter for task in TASKS.values() for parameter in parameters_for(task, unset=True)]
    return with_flags(
        command,
        [*parameters_for(cls), *parameters_for(TrainingFlags), *parameters_for(SourceFlags), *of_tasks],
    )


def _default_epochs(model: UncertainModel) -> int:
    """A model made of finished ones is not trained again unless the user asks."""
    epochs = (
        0 if model.sampler.parts() and model.sampler.is_fitted() else model.method.recipe_for(model).epochs
    )
    return max(epochs, model.task.fewest_epochs())


class _Job:
    """Fine-tune, calibrate, save, and score beside the source."""

    def __init__(
        self,
        model: UncertainModel,
        net: nn.Module,
        flags: TrainingFlags,
        columns: tuple[str, ...],
        output: Path,
        settings: dict[str, Any],
    ) -> None:
        self.model, self.flags, self.output, self.settings = model, flags, output, settings
        self.epochs = _default_epochs(model) if flags.finetune is None else flags.finetune
        self.fits = self.epochs != 0 or not model.method.recipe.trains
        self.train = open_training_data(model, flags.data, target=columns) if flags.data else None
        val = flags.val or (flags.data if flags.data and has_split(flags.data, "val") else None)
        self.val = require_labels(open_training_data(model, val, "val", columns), "--val") if val else None
        self.source = source_model(model, None if isinstance(net, UncertainModel) else net)
        self.journal = output.with_name(output.name + ".resume")

    def run(self) -> None:
        model, held = self.model, self._held_out()
        if model.record.get("untrained_head") and not self.fits:
            raise UQError(
                "The new head from --num-classes is untrained.", "Pass labelled --data and --finetune."
            )
        if self.source is not None and (known := self.train or self.val) is not None:
            warn_if_near_chance(self.source, known)
        if self.fits or self.train is not None:
            self._finetune()
        if not self.fits and self.train is not None and self.flags.finetune is None:
            note(f"{model.method.name} needs no training, so none is done. Pass --finetune EPOCHS for some.")
        if self.val is not None and self.fits:
            warn_if_trained_on(model, self.val)
            fit_task(model, self.val)
        elif self.val is not None:
            calibrate(model, self.val, coverage=None, false_alarm=None)
        if is_first_process():
            save(model, self.output)
            self.journal.unlink(missing_ok=True)
        self._report(self.val or held)
        print(f"Saved {self.output}")

    def _held_out(self) -> Data | None:
        train = self.train
        if (
            self.val is not None
            or train is None
            or not train.labelled
            or (train.size or 0) < _FEWEST_TO_SPLIT
        ):
            return None
        self.train, held = train.hold_out(
            min(_HELD_OUT_SHARE, _MOST_HELD_OUT / (train.size or 1)), self.settings["seed"]
        )
        return held

    def _finetune(self) -> None:
        names = ("lr", "batch_size", "optimizer", "distil", "patience", "workers", "resume")
        settings = {name: getattr(self.flags, name) for name in names} | self.settings
        settings["augment"] = augment_setting(self.flags.augment)
        finetune(self.model, self.train, self.epochs, self.val, checkpoint=self.journal, **settings)

    def _report(self, data: Data | None) -> None:
        name = self.model.method.title
        if data is None:
            state = "data-free and uncalibrated" if self.model.record.get("data_free") else "uncalibrated"
            print(
                f"The result is {state}, and was not scored. With labelled data, run `uqconvert calibrate` and `uqconvert evaluate`."
            )
            return
        rows: Rows = {}
        if self.source is not None:
            if self.val is not None:
                fit_task(self.source, self.val)
            rows = score_rows("source", self.source, data)
        rows |= score_rows(name, self.model, data, show_progress=True)
        if self.val is not None:
            print_scores(rows, f"On {data.size} validation examples, which the calibration was fitted on:")
        else:
            print_scores(
                rows,
                f"On {data.size} examples held out of --data. The source may have seen them, so nothing was calibrated; --val does that.",
            )
        if self.source is not None:
            warn_if_worse(rows["source"], rows[name])
