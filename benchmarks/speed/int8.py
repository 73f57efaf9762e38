"""int8 exports beside float32: ResNet-50 as `source` and as ABNN, and DistilBERT.

DATA holds imagenet-sample and text/sst2. The exports and their outputs are kept under --results, so a second run only
repeats the timings, which take a few minutes. ABNN's last column needs `pip install torch-uncertainty==0.13.0`.
The peer computes in float32 and always makes 9 draws, with noise for each element where ours has it for each channel.
ABNN is not fine-tuned.
"""

import argparse
import copy
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import uqconvert as uq
from benchmarks.cases import imagenet, text
from benchmarks.harness.optional import installed
from benchmarks.harness.results import cached
from benchmarks.harness.tables import print_table
from benchmarks.harness.timing import median_seconds
from benchmarks.speed import peers
from uqconvert.files.export.translating import Session
from uqconvert.metrics import auroc
from uqconvert.model.loop import some_of
from uqconvert.model.opening import open_for

BATCH, DRAWS, MEAN_DRAWS, TEXTS = 4, 9, 3, 400
# The batch on which `speed` times ABNN beside the peer.
TIMED_IMAGES = 8
ONLY_A_TEMPERATURE = {"coverage": None, "false_alarm": None}
QUALITY = ["Accuracy", "NLL", "Error AUROC"]
Probs = Callable[[Any], Tensor]


def in_pytorch(model: Callable[[], uq.UncertainModel]) -> Probs:
    return lambda x: model().predict(x).probs


def in_int8(model: Callable[[], uq.UncertainModel], val: Any, path: Path) -> Probs:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        uq.export(model(), path, int8=True, val=val)
    session = Session(path)
    names = [end.name for end in session.session.get_inputs()]
    return lambda x: session([x] if isinstance(x, Tensor) else [x[name] for name in names])[0]


def scored(run: Probs, batches: list[Any], path: Path) -> dict[str, Any]:
    labels = torch.cat([y for _, y in batches])
    return cached(path, lambda: {"probs": torch.cat([run(x) for x, _ in batches]), "labels": labels})


def quality(found: dict[str, Any]) -> list[str]:
    probs, labels = found["probs"], found["labels"]
    confidence, predicted = probs.max(1)
    wrong = predicted != labels
    return [
        f"{100 - 100 * wrong.float().mean():.1f}",
        f"{F.nll_loss(probs.log(), labels):.3f}",
        f"{100 * auroc(-confidence, wrong):.1f}",
    ]


def source_rows(raw: uq.UncertainModel, val: Any, batches: list[Any], folder: Path) -> list[list[str]]:
    found = scored(in_pytorch(lambda: raw), batches, folder / f"source-{len(batches)}.pt")
    calibrated = partial(uq.calibrate, copy.deepcopy(raw), val, **ONLY_A_TEMPERATURE)
    temperature = cached(folder / "temperature.pt", lambda: calibrated().task.temperature)
    tempered = found | {"probs": (found["probs"].log() / temperature).softmax(1)}
    return [["source", *quality(found)], ["source + temperature", *quality(tempered)]]


def source_table(
    title: str, raw: uq.UncertainModel, val: Any, batches: list[Any], arguments: argparse.Namespace
) -> None:
    folder = arguments.results / title
    int8, timed = in_int8(lambda: raw, val, folder / "source.onnx"), batches[len(batches) // 2][0]
    work = {"float32": partial(raw.predict, timed), "int8": partial(int8, timed)}
    seconds = median_seconds(work, 3 * arguments.rounds)
    rows = [
        *([*row, "1.00"] for row in source_rows(raw, val, batches, folder)),
        [
            "source + temperature, int8",
            *quality(scored(int8, batches, folder / "int8.pt")),
            f"{seconds['float32'] / seconds['int8']:.2f}",
        ],
    ]
    print_table([title, *QUALITY, "Speed / float32's"], rows)
    print()


def abnn_table(net: torch.nn.Module, val: Any, batches: list[Any], arguments: argparse.Namespace) -> None:
    folder, full = arguments.results / "ResNet-50", uq.convert(net, "abnn")
    fewer = cache(lambda: uq.calibrate(copy.deepcopy(full), val, mean_draws=MEAN_DRAWS, **ONLY_A_TEMPERATURE))
    fitted = cached(folder / "abnn-temperature.pt", lambda: fewer().task.temperature)
    full.task = replace(full.task, temperature=fitted)
    contestants = {
        f"{DRAWS} draws, float32": in_pytorch(lambda: full),
        f"`mean_draws={MEAN_DRAWS}`, int8": in_int8(fewer, val, folder / "fewer.onnx"),
        f"{DRAWS} draws, int8": in_int8(lambda: full, val, folder / "abnn.onnx"),
    }
    in_float32, adaptive, in_8_bits = contestants
    # The cost of `mean_draws` depends on the inputs, so it is timed on several batches. Their order is random.
    spread = torch.cat([x for x, _ in batches]).split(TIMED_IMAGES)[: arguments.adaptive_batches]
    work = {name: partial(contestants[name], spread[0]) for name in (in_float32, in_8_bits)}
    found = {
        name: scored(run, batches, folder / f"abnn-{at}.pt")
        for at, (name, run) in enumerate(contestants.items())
    }
    work[adaptive] = lambda: [contestants[adaptive](x) for x in spread]
    if installed("torch_uncertainty"):
        work["peer"] = partial(peers.torch_uncertainty_abnn(net, DRAWS), spread[0])
    seconds = median_seconds(work, arguments.rounds)
    seconds[adaptive] /= len(spread)
    rows = [[*row, ""] for row in source_rows(uq.convert(net, "source"), val, batches, folder)]
    for name in (in_float32, in_8_bits, adaptive):
        ratio = f"{seconds['peer'] / seconds[name]:.1f}" if "peer" in seconds else ""
        rows.append([f"abnn, {name}", *quality(found[name]), ratio])
    print_table(["ResNet-50", *QUALITY, "Speed / torch-uncertainty's"], rows)
    print()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "--only", nargs="+", choices=["source", "abnn", "text"], default=["source", "abnn", "text"]
    )
    parser.add_argument("--val", type=int, default=48, help="examples to calibrate on; the others are scored")
    parser.add_argument("--abnn-images", type=int, default=200, help="how many of those ABNN is scored on")
    parser.add_argument("--adaptive-batches", type=int, default=25, help="how many batches time mean_draws")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--results", type=Path, default=Path("results/int8"))


def run(arguments: argparse.Namespace) -> None:
    if {"source", "abnn"} & {*arguments.only}:
        source = uq.convert(net := imagenet.resnet50(), "source")
        images = open_for(source, arguments.data / "imagenet-sample")
        order = torch.randperm(images.size, generator=torch.Generator().manual_seed(0))
        val, test = images.take(order[: arguments.val]), images.take(order[arguments.val :])
        batches = list(test.batches(BATCH))
        if "source" in arguments.only:
            source_table("ResNet-50", source, val, batches, arguments)
        if "abnn" in arguments.only:
            abnn_table(net, val, batches[: arguments.abnn_images // BATCH], arguments)
    if "text" in arguments.only:
        source = uq.convert(text.distilbert(), "source", tokenizer=text.DISTILBERT)
        val, test = (
            open_for(source, arguments.data / "text/sst2" / f"{split}.csv") for split in ("val", "test")
        )
        batches = [batch for _, batch in some_of(test, TEXTS).numbered(2 * BATCH)]
        source_table("DistilBERT", source, some_of(val, 4 * arguments.val), batches, arguments)
