"""This code's speed beside an earlier release's, through the public API.

    git worktree add ../release 5479d6b
    python benchmarks/against_release.py ../release [--compare DATA]

Each version runs in its own process on one thread, and they take turns. The figures are processor seconds.
`--compare` times `compare` on the source and data of `transfer.py` instead, and scores each winner on test.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from common import print_table
from torch import nn

import uqconvert as uq

Work = Callable[[], Any]


def predicting(method: str, samples: int | None, fitted: bool = False, **options: Any) -> Work:
    model, x = uq.convert(resnet50(), method, **options), torch.randn(8, 3, 224, 224)
    if fitted:
        uq.finetune(model, (x[..., :64, :64], torch.arange(8)), 1, lr=1e-4, batch_size=2, progress=False)
    return partial(model.predict, x, samples)


def resnet50() -> nn.Module:
    return timm.create_model("resnet50.a1_in1k", pretrained=True).eval()


def small() -> Work:
    mlp = nn.Sequential(nn.Linear(13, 50), nn.ReLU(), nn.Dropout(0.05), nn.Linear(50, 1))
    model, row = uq.convert(mlp, "mc-dropout", task="regression", tau=1.0), torch.randn(1, 13)
    return lambda: [model.predict(row, 1000) for _ in range(200)]


def step() -> Work:
    model, x = uq.convert(resnet50(), "abnn").train(), torch.randn(8, 3, 224, 224)
    return lambda: model.loss(x, torch.arange(8)).backward()


def loading() -> Work:
    folder = tempfile.TemporaryDirectory()
    uq.save(uq.convert(resnet50(), "abnn"), Path(folder.name, "model.safetensors"))
    return lambda: uq.load(Path(folder.name, "model.safetensors"))


def comparing(data: str, results: str) -> Work:
    import transfer_task

    return partial(transfer_task.compared, Path(data), Path(results))


WORKLOADS: dict[str, Callable[..., Work]] = {
    "ABNN, 9 draws": partial(predicting, "abnn", 9),
    "Dropout in `layer4`, 16 draws": partial(predicting, "mc-dropout", 16, p=0.1, include="layer4.*"),
    "Dropout before the head, 100 draws": partial(predicting, "mc-dropout", 100, start="fc"),
    "batch-ensemble": partial(predicting, "batch-ensemble", None),
    "laplace": partial(predicting, "laplace", None, fitted=True),
    "1,000 draws of an MLP, 200 times": small,
    "One training step of ABNN": step,
    "convert": lambda: partial(uq.convert, resnet50(), "abnn"),
    "load": loading,
}


def serve() -> None:
    """Run the workload that each line names, and answer with its time and, if it is a dict, its result."""
    warnings.simplefilter("ignore")
    current = work = None
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        if name != current:
            current, work = name, {**WORKLOADS, "compare": comparing}[name](*arguments)
        started = time.process_time()
        result = work()
        print(
            json.dumps([time.process_time() - started, result if isinstance(result, dict) else None]),
            flush=True,
        )


def worker(tree: Path) -> Callable[..., Any]:
    environment = os.environ | {"PYTHONPATH": str(tree.resolve()), "OMP_NUM_THREADS": "1"}
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen([sys.executable, __file__, "--serve"], env=environment, **pipes)

    def run(*request: str) -> Any:
        print(json.dumps(request), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=Path, help="a checkout of the earlier release")
    parser.add_argument("--compare", metavar="DATA")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--results", default="results/transfer")
    arguments = parser.parse_args()
    workers = {"now": worker(Path(__file__).parents[1]), "release": worker(arguments.release)}
    if arguments.compare:
        runs = (
            (name, run("compare", arguments.compare, arguments.results)[1]) for name, run in workers.items()
        )
        figures = ("winner", "seconds", "nll", "accuracy")
        print_table(["Version", *figures], ([name, *(found[key] for key in figures)] for name, found in runs))
        return

    def row(name: str) -> list[str]:
        rounds = [[run(name)[0] for run in workers.values()] for _ in range(arguments.rounds + 1)][1:]
        now, before = map(statistics.median, zip(*rounds, strict=True))
        return [name, f"{before:.3f}", f"{now:.3f}", f"{now / before:.2f}"]

    print_table(["ResNet-50, 8 images", "Release (s)", "Now (s)", "Now / release"], map(row, WORKLOADS))


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["--serve"] else main()
