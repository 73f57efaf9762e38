"""The flags that commands share, and those that are made from a method's or a task's options."""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from uqconvert.data.text import encoding as reading_as
from uqconvert.errors import UQError
from uqconvert.options import options_of
from uqconvert.tasks import TASKS

_AUGMENT_HELP = "light shifts and flips images; strong also distorts them. Default: the method's own."
_WEIGHTS_HELP = "Which weights to take from a checkpoint that has both."
_TEXT_HELP = "A table's text column. Give two for a sentence pair. Default: the one that holds text."
_ENCODING_HELP = "The encoding of tables and files of text, such as cp1250. Default: detected."
_PICKLE_HELP = "Load a pickled module. This runs code from the file."

File = Annotated[Path, typer.Argument(metavar="FILE", help="A converted model, or hf-hub:NAME.")]
Arch = Annotated[
    list[str] | None,
    typer.Option(
        "--arch",
        metavar="NAME|FILE.py:FACTORY",
        help="The architecture. Repeat it for each model of an ensemble.",
    ),
]
Output = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="FILE", help="Where to write the result.")
]
Seed = Annotated[int, typer.Option(help="Decides every random choice.")]
Samples = Annotated[
    int | None,
    typer.Option(help="The number of draws. Default: the calibration's, or else the method's own."),
]
Device = Annotated[str, typer.Option(help="auto (CUDA, then MPS, then CPU), or a torch device.")]
Precision = Annotated[
    Literal["auto", "float32", "bfloat16"], typer.Option(help="auto is bfloat16 where the hardware has it.")
]
CertifiedPrecision = Annotated[
    Literal["auto", "float32", "bfloat16"] | None,
    typer.Option(
        help="auto is bfloat16 where the hardware has it. Default: the calibration's, or else float32."
    ),
]
Ood = Annotated[
    list[Path] | None, typer.Option(metavar="DIR", help="Unfamiliar inputs. Repeat it for several sets.")
]
Report = Annotated[Path | None, typer.Option(metavar="FILE.html", help="Also write a page with plots.")]
Augment = Annotated[Literal["none", "light", "strong"] | None, typer.Option(help=_AUGMENT_HELP)]
Weights = Annotated[Literal["auto", "ema", "raw"], typer.Option(help=_WEIGHTS_HELP)]
TrustPickle = Annotated[bool, typer.Option("--trust-pickle", help=_PICKLE_HELP)]
Text = Annotated[list[str] | None, typer.Option("--text", metavar="COLUMN", help=_TEXT_HELP)]
InputPaths = Annotated[
    list[Path],
    typer.Argument(metavar="INPUT...", help="Images, arrays, folders of them, tables, or files of text."),
]
CalibratedGroups = Annotated[
    str | None,
    typer.Option(metavar="COLUMN|folder|rows", help="Which inputs belong together. Default: as calibrated."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Csv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]


def flag(default: Any, help: str, metavar: str | None = None) -> Any:
    """A field of a dataclass of flags."""
    return dataclasses.field(default=default, metadata={"help": help, "metavar": metavar})


@dataclasses.dataclass(frozen=True)
class SourceFlags:
    """How to read a checkpoint, and what its inputs and outputs mean."""

    weights: Literal["auto", "ema", "raw"] = flag("auto", _WEIGHTS_HELP)
    trust_pickle: bool = flag(False, _PICKLE_HELP)
    task: str | None = flag(
        None,
        "classification (the default), binary, multilabel, regression, segmentation, tokens, span, generation, transcription or detection.",
    )
    target: tuple[str, ...] = flag((), "A table's target column. Repeat it for several.", "COLUMN")
    text: tuple[str, ...] = flag((), _TEXT_HELP, "COLUMN")
    ignore: tuple[str, ...] = flag((), "A table's column that is no input. Repeat it for several.", "COLUMN")
    tokenizer: str | None = flag(None, "For text. Default: the model's own.", "NAME|DIR|FILE")
    classes: Path | None = flag(None, "The class names, one a line, in the order of the outputs.", "FILE")
    num_classes: int | None = flag(None, "Give the model a new head with this many classes.")
    input_size: str | None = flag(None, "The size of input images.", "SIDE|H,W|C,H,W")
    crop_pct: float | None = flag(None, "The share of the resized image that the centre crop keeps.")
    mean: str | None = flag(None, "Subtracted from pixels in [0, 1], or from each input column.", "R,G,B")
    std: str | None = flag(None, "Divides them after that.", "R,G,B")
    interpolation: str | None = flag(None, "For resizing: bilinear, bicubic, nearest...")

    def preprocessing(self) -> dict[str, Any]:
        given = {
            "input_size": _numbers("--input-size", self.input_size, int),
            "crop_pct": self.crop_pct,
            "mean": _numbers("--mean", self.mean, float),
            "std": _numbers("--std", self.std, float),
            "interpolation": self.interpolation,
        }
        return {name: value for name, value in given.items() if value is not None}


@dataclasses.dataclass(frozen=True)
class TrainingFlags:
    data: Path | None = flag(
        None,
        "Training data: class folders, unlabelled images or a table. Without it, inputs are synthesised.",
        "DIR",
    )
    val: Path | None = flag(None, "Validation data that the source has not seen, to calibrate on.", "DIR")
    finetune: int | None = flag(
        None, "Epochs of fine-tuning; 0 converts without training. Default: the method's own.", "EPOCHS"
    )
    lr: float | None = flag(None, "The learning rate. Default: the method's own.")
    batch_size: int | None = flag(None, "Default: the method's own.")
    optimizer: Literal["sgd", "adam"] | None = flag(None, "Default: the method's own.")
    distil: float | None = flag(
        None, "The share of the loss that matches the source. Default: the method's own."
    )
    augment: Literal["none", "light", "strong"] | None = flag(None, _AUGMENT_HELP)
    patience: int | None = flag(None, "Stop after this many epochs without a lower loss on --val.")
    workers: int = flag(0, "Threads that decode images. With 0, up to 8 on a GPU and none on the CPU.")
    resume: bool = flag(False, "Go on from the last finished epoch of an interrupted run.")


def augment_setting(level: str | None) -> Any:
    return {None: None, "none": False, "light": True, "strong": "strong"}[level]


def _numbers(name: str, text: str | None, kind: Callable[[str], Any]) -> tuple[Any, ...] | None:
    try:
        return None if text is None else tuple(map(kind, text.replace("x", ",").replace(",", " ").split()))
    except ValueError as error:
        raise UQError(f"{name} cannot be '{text}'.", "Give numbers with commas between them.") from error


def parameters_for(cls: Any, unset: bool = False) -> Iterator[inspect.Parameter]:
    """A flag for each option of a dataclass. With `unset`, one that the user leaves out is None."""
    hints = typing.get_type_hints(cls)
    for field in options_of(cls):
        hint, default, help = hints[field.name], field.default, field.metadata["help"]
        can_be_off = default is True or hint == bool | None
        if typing.get_origin(hint) is tuple:
            hint, default = list[typing.get_args(hint)[0]] | None, None  # type: ignore[misc]
        if unset:
            hint, default = hint | None, None
        name = "--" + field.name.replace("_", "-")
        name = f"{name}/--no-{name[2:]}" if can_be_off else name
        spec = typer.Option(name, help=help, metavar=field.metadata.get("metavar"))
        yield inspect.Parameter(
            field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[hint, spec]
        )


def task_parameters() -> list[inspect.Parameter]:
    """The flags of every task's options."""
    return [each for task in TASKS.values() for each in parameters_for(task, unset=True)]


def task_options(flags: dict[str, Any]) -> dict[str, Any]:
    """The values among `flags` that are options of some task."""
    return {name: value for task in TASKS.values() for name, value in given(task, flags).items()}


def with_flags(command: Callable[..., None], extra: Sequence[inspect.Parameter]) -> Callable[..., None]:
    """Let a command take `extra` through its `**flags`."""
    signature = inspect.signature(command)
    own = [
        parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD
    ]
    parameters = [*own, *{parameter.name: parameter for parameter in extra}.values()]
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def with_encoding(command: Callable[..., None]) -> Callable[..., None]:
    """The command with an --encoding for all the tables and texts that it reads."""

    @functools.wraps(command)
    def run(encoding: str | None = None, **flags: Any) -> None:
        with reading_as(encoding):
            command(**flags)

    hint = Annotated[str | None, typer.Option(metavar="NAME", help=_ENCODING_HELP)]
    return with_flags(
        run, [inspect.Parameter("encoding", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint)]
    )


def given(cls: Any, flags: dict[str, Any]) -> dict[str, Any]:
    """The values among `flags` that belong to a dataclass's options."""
    values = {field.name: flags[field.name] for field in options_of(cls) if flags.get(field.name) is not None}
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
