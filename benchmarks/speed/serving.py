"""Requests a second to `uqconvert serve` with a text model, from 16 clients at once and from one at a time.

DATA holds text/sst2 and text/clinc. The server is a process of its own, on loopback, and each request is one text.
The two loads take turns. The second ratio is of the server's processor time, which other programs disturb less.
"""

import argparse
import http.client
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import psutil

import uqconvert as uq
from benchmarks.cases.text import DISTILBERT, MINILM
from benchmarks.harness.tables import print_table
from uqconvert.checkpoints.sources import load_source

CLIENTS, CLASSES, EXAMPLES = 16, 10, 200
CASES = {
    "minilm": ("MiniLM, CLINC", MINILM, "clinc"),
    "distilbert": ("DistilBERT, SST-2", DISTILBERT, "sst2"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--requests", type=int, default=128, help="in each turn")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--threads", type=int, help="the server's; by default, PyTorch chooses")


def splits_in(folder: Path) -> list[pd.DataFrame]:
    """The shuffled training, validation and test rows of the first few classes."""
    tables = [pd.read_csv(folder / f"{split}.csv") for split in ("train", "val", "test")]
    classes = sorted(set(tables[0].label))[:CLASSES]
    return [each[each.label.isin(classes)].sample(frac=1, random_state=0) for each in tables]


def calibrated(name: str, train: pd.DataFrame, val: pd.DataFrame) -> uq.UncertainModel:
    """An encoder first gets a head, and a short fine-tune."""
    net = load_source(f"hf-hub:{name}").net
    if name == MINILM:
        model = uq.convert(net, "source", num_classes=train.label.nunique())
        uq.finetune(model, train[:EXAMPLES], 1, progress=False)
    else:
        model = uq.convert(net, "source")
    return uq.calibrate(model, val[:EXAMPLES], max_error=0.1)


@contextmanager
def served(file: Path, threads: int | None) -> Iterator[tuple[int, Callable[[], float]]]:
    """The port of a new server, and a clock of its processor time."""
    words = [sys.executable, "-m", "uqconvert", "serve", str(file), "--port", "0", "--device", "cpu"]
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    with subprocess.Popen(words, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (found := re.search(r":(\d+)", server.stdout.readline())):
                raise RuntimeError(f"The server stopped with status {server.wait()}.")
            yield int(found[1]), lambda: sum(psutil.Process(server.pid).cpu_times()[:2])
        finally:
            server.terminate()


def answers(port: int, texts: Sequence[str], clients: int) -> list[dict[str, Any]]:
    """Each client keeps its connection, and sends its next text when it has the answer to its last."""

    def client(own: Sequence[str]) -> list[dict[str, Any]]:
        rows = []
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
            for text in own:
                connection.request("POST", "/predict", json.dumps([text]).encode())
                reply = connection.getresponse()
                if reply.status != 200:
                    raise RuntimeError(f"Status {reply.status}: {reply.read()!r}")
                rows += json.load(reply)
        return rows

    with ThreadPoolExecutor(clients) as pool:
        found = list(pool.map(client, (texts[at::clients] for at in range(clients))))
    return [found[at % clients][at // clients] for at in range(len(texts))]


def race(port: int, clock: Callable[[], float], texts: Sequence[str], rounds: int) -> list[str]:
    seconds: dict[int, list[tuple[float, float]]] = {1: [], CLIENTS: []}
    for clients in seconds:
        answers(port, texts[: 2 * CLIENTS], clients)
    other, gap = set(), 0.0
    for _ in range(rounds):
        rows = []
        for clients, own in seconds.items():
            started = time.perf_counter(), clock()
            rows.append(answers(port, texts, clients))
            own.append((time.perf_counter() - started[0], clock() - started[1]))
        for at, (alone, batched) in enumerate(zip(*rows, strict=True)):
            other |= {
                at for key, value in alone.items() if not isinstance(value, float) and value != batched[key]
            }
            gap = max(gap, abs(alone["confidence"] - batched["confidence"]))
    alone, together = (
        [statistics.median(each) for each in zip(*own, strict=True)] for own in seconds.values()
    )
    rates = (f"{len(texts) / each[0]:.1f}" for each in (alone, together))
    ratios = (f"{one / max(many, 1e-9):.2f}" for one, many in zip(alone, together, strict=True))
    return [*rates, *ratios, f"{len(texts) - len(other)} of {len(texts)}", f"{gap:.0e}"]


def run(arguments: argparse.Namespace) -> None:
    rows = []
    for title, name, data in map(CASES.get, arguments.cases):
        train, val, test = splits_in(arguments.data / "text" / data)
        texts = list(test.text[: arguments.requests])
        with tempfile.TemporaryDirectory() as temporary:
            uq.save(calibrated(name, train, val), file := Path(temporary, "model.safetensors"))
            with served(file, arguments.threads) as (port, clock):
                rows.append([title, *race(port, clock, texts, arguments.rounds)])
    header = ["Model", "One client", f"{CLIENTS} clients", "Ratio", "In processor time", "Same answers"]
    print_table([*header, "Largest gap in confidence"], rows)
