"""Notes, warnings and progress. All of it goes to standard error."""

import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from uqconvert.errors import FallbackError, UQWarning

logger = logging.getLogger("uqconvert")
_SECONDS_BETWEEN_PLAIN_LINES = 10.0


def note(text: str) -> None:
    """Say what was assumed or done. The command line shows notes; in Python they are INFO logs."""
    logger.info(text)


def warn(text: str) -> None:
    warnings.warn(text, UQWarning, stacklevel=3)


def warn_of_fallback(reason: str) -> None:
    """In strict mode it is an error, so that no test compares the plain path with itself."""
    if os.environ.get("UQCONVERT_STRICT"):
        raise FallbackError(reason)
    warn(
        f"This model takes a slower path, with the same results, because {reason}. Please report it with the architecture."
    )


@contextmanager
def progress(title: str, total: int | None, show: bool = True) -> Iterator[Callable[[str], None]]:
    """Yield a function to call after each step: a bar on a terminal, plain lines elsewhere."""
    if not show:
        yield lambda status: None
    elif sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        with Progress(
            *Progress.get_default_columns(), "{task.fields[status]}", console=Console(stderr=True)
        ) as bar:
            task = bar.add_task(title, total=total, status="")
            yield lambda status: bar.update(task, advance=1, status=status)
    else:
        yield _PlainProgress(title, total)


class _PlainProgress:
    def __init__(self, title: str, total: int | None) -> None:
        self.title, self.total, self.done = title, total, 0
        self.started = self.printed = time.monotonic()

    def __call__(self, status: str) -> None:
        self.done += 1
        now = time.monotonic()
        if now - self.printed < _SECONDS_BETWEEN_PLAIN_LINES and self.done != self.total:
            return
        self.printed = now
        parts = [f"{self.title}: {self.done}/{self.total or '?'}", status]
        if self.total:
            left = round((now - self.started) / self.done * max(self.total - self.done, 0))
            parts.append(f"{left // 60}:{left % 60:02d} left")
        print(", ".join(filter(None, parts)), file=sys.stderr, flush=True)
