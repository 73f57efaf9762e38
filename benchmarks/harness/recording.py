"""Records the tables that a run prints, with its command and its machine."""

import os
import platform
import re
import shlex
import subprocess
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import pages
from benchmarks.harness.tables import printed_tables


def command(words: Sequence[str], arguments: Namespace) -> str:
    """The command line, with each absolute path replaced by its argument's name, such as DATA."""
    names = {Path(value): name for name, value in vars(arguments).items() if isinstance(value, str | Path)}
    parts = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    parts = [names.get(Path(part), "path").upper() if Path(part).is_absolute() else part for part in parts]
    return f"python -m benchmarks {shlex.join(parts)}"


def machine() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "processor": model[1] if model else platform.processor(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "python": platform.python_version(),
        "torch": torch.__version__,
    }


@contextmanager
def recording(name: str, words: Sequence[str], arguments: Namespace) -> Iterator[None]:
    """Writes benchmarks/recorded/NAME.json if the block ends without an error. Tables are numbered from 1."""
    git = ["git", "describe", "--always", "--dirty"]
    commit = subprocess.run(git, cwd=pages.ROOT, capture_output=True, text=True).stdout.strip()
    with printed_tables() as tables:
        yield
    if not tables:
        raise SystemExit("The run printed no table, so nothing was recorded.")
    about = {"command": command(words, arguments), "date": str(date.today()), "commit": commit}
    numbered = {str(number): table for number, table in enumerate(tables, 1)}
    pages.write_record(name, {**about, "machine": machine()}, numbered)
