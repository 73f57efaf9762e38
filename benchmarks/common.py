"""What the benchmarks share: alternating timings, results that survive a stop, and Markdown tables."""

import ctypes
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch


def median_seconds(
    work: Mapping[str, Callable[[], Any]], rounds: int, clock: Callable[[], float] = time.perf_counter
) -> dict[str, float]:
    """The contestants take turns, so that a slow spell of the machine hits all of them. One round warms up."""
    seconds: dict[str, list[float]] = {name: [] for name in work}
    with torch.no_grad():
        for _ in range(rounds + 1):
            for name, run in work.items():
                started = clock()
                run()
                seconds[name].append(clock() - started)
    return {name: statistics.median(values[1:]) for name, values in seconds.items()}


@torch.no_grad()
def added_peak_megabytes(run: Callable[[], Any]) -> str:
    """How far one call raises the process's memory above what it holds between calls. Linux only."""
    if sys.platform != "linux":
        return ""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = peak_megabytes()
    run()
    return f"{peak_megabytes() - before:.0f}"


def peak_megabytes() -> float:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) / 1024


class Results:
    """One JSON line for each finished piece of work. The latest line for a key counts."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)

    def read(self) -> dict[str, dict[str, Any]]:
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        return {entry["key"]: entry for entry in map(json.loads, lines)}

    def add(self, key: str, **values: Any) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps({"key": key, **values}) + "\n")


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    for row in chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
