"""The entry point. Only the command that was asked for is imported, so that `--help` answers at once."""

import atexit
import errno
import gc
import io
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from uqconvert.cli.processes import among_processes, is_first_process
from uqconvert.errors import UQError, UQWarning, printable
from uqconvert.messages import escaped_output, logger
from uqconvert.methods import METHODS, installed_methods
from uqconvert.version import __version__

_JOBS = {
    "Decide": {
        "calibrate": "Fit any model's decisions: accept or defer, a flag, and sets.",
        "predict": "Print each input's decision, prediction and uncertainty.",
        "serve": "Answer HTTP requests as predict would, and watch for drift.",
        "export": "Write a model as ONNX or a torch.export program.",
    },
    "Check": {
        "evaluate": "Score a model and its promises on labelled data.",
        "drift": "Test whether new data still looks like the validation data.",
        "card": "Write a model card from a model and its test results.",
        "rank": "List wrong labels, inputs to label, or unfamiliar inputs.",
    },
    "Choose a method": {
        "compare": "Try the methods on one checkpoint, and save the best.",
        "inspect": "Show what a conversion would change, and change nothing.",
    },
}
_COMMANDS = {name: summary for commands in _JOBS.values() for name, summary in commands.items()}
_FOR_ONE_PROCESS = ("inspect", "export", "serve", "card")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _ByJob(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        methods = [name for name in self.commands if name not in _COMMANDS]
        for heading, names in (*_JOBS.items(), ("Convert by one method", methods)):
            with formatter.section(heading):
                formatter.write_dl([(name, self.commands[name].short_help) for name in names])


def _print_version(asked: bool) -> None:
    if asked:
        print(f"uqconvert {__version__}")
        raise typer.Exit


def _top_level(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Turn a pretrained PyTorch network into one that knows when it is unsure.

    \b
    Examples:
      uqconvert calibrate resnet50.pt --val val/ --max-error 0.03
      uqconvert predict resnet50.source.safetensors photos/
      uqconvert abnn resnet50.pt --finetune 5
    """


def _command(name: str) -> Callable[..., None]:
    from uqconvert.cli.flags import with_encoding

    if name not in _COMMANDS:
        return with_encoding(import_module("uqconvert.cli.convert").command_for(name))
    return with_encoding(getattr(import_module(f"uqconvert.cli.{name}"), name))


def _app(chosen: str | None) -> typer.Typer:
    app = typer.Typer(
        cls=_ByJob,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_top_level)
    # Looking for entry points takes time, which a known command need not wait for.
    installed = {} if chosen in METHODS or chosen in _COMMANDS else installed_methods()
    summaries = {name: entry.summary for name, entry in METHODS.items()}
    summaries |= {name: f"A method from {point.module}." for name, point in installed.items()}
    for name, summary in (summaries | _COMMANDS).items():
        app.command(name, short_help=summary)(_command(name) if name == chosen else lambda: None)
    return app


def _show_warning(
    shown: list[str], message: Warning | str, category: type[Warning], *where: Any, **more: Any
) -> None:
    shown.append(
        printable(f"{'Warning' if category is UQWarning else category.__name__}: {message}", keep="\n")
    )
    print(shown[-1], file=sys.stderr)


def _show_traceback(kind: type[BaseException], error: BaseException, *where: Any) -> None:
    """Another library's error may quote the user's text."""
    sys.stderr.write(printable("".join(traceback.format_exception(error)), keep="\n\t"))


def main(arguments: Sequence[str] | None = None) -> None:
    """Exit status: 0 done, 2 the user's input is at fault, 3 drift was found (with --fail-on-drift), 1 anything else."""
    words = sys.argv[1:] if arguments is None else arguments
    chosen = next((word for word in words if not word.startswith("-")), None)
    if chosen in _FOR_ONE_PROCESS and not is_first_process():
        return
    _carry_every_character()
    shown: list[str] = []
    try:
        with escaped_output(), nullcontext() if chosen in _FOR_ONE_PROCESS else among_processes(shown):
            _run(chosen, arguments, shown)
    except UQError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        # Windows reports a closed pipe as an invalid argument.
        is_closed_on_windows = sys.platform == "win32" and error.errno == errno.EINVAL and not error.filename
        if error.errno not in (errno.EPIPE, *_NO_ROOM) and not is_closed_on_windows:
            raise
        # A closed pipe is no fault: its reader, such as `head`, has seen enough.
        if error.errno in _NO_ROOM:
            print(
                f"Error: The output cannot be written: {error.strerror}. Make room, or send it elsewhere.",
                file=sys.stderr,
            )
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)


def _carry_every_character() -> None:
    """Results in a pipe or a file are UTF-8, where Windows would use a code page. Elsewhere, what cannot be shown is spelt out."""
    for stream, holds_results in ((sys.stderr, False), (sys.stdout, not sys.stdout.isatty())):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8" if holds_results else None, errors="backslashreplace")


@contextmanager
def _importing_for_good() -> Iterator[None]:
    """Imports make a million objects that last as long as the process. Searching them for garbage takes a second."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.freeze)  # The model's library is imported later.


def _run(chosen: str | None, arguments: Sequence[str] | None, shown: list[str]) -> None:
    """With no `arguments`, typer takes the command line's, and expands the wildcards that Windows leaves to a program."""
    notes, level = logging.StreamHandler(sys.stderr), logger.level
    logger.addHandler(notes)
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UQWarning)
            warnings.showwarning = partial(_show_warning, shown)
            with _importing_for_good() if arguments is None else nullcontext():
                app = _app(chosen)
            app(arguments, prog_name="uqconvert")
    finally:
        logger.removeHandler(notes)
        logger.setLevel(level)
        sys.excepthook = _show_traceback  # Last, since typer sets its own.
        sys.stdout.flush()
