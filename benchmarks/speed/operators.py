"""The operators, copies and waits of one call on a ResNet-50, beside those of the bare network.

Each operator costs the host a few microseconds, so on a GPU their number sets the time of a small batch. The weights are
random, since no count depends on them. A call is counted after one that has built its program.
"""

import argparse
import warnings
from collections.abc import Callable, Iterator
from dataclasses import astuple
from functools import partial
from typing import Any

import torch

import uqconvert as uq
from benchmarks.cases import imagenet
from benchmarks.cases.briefly_fitted import briefly_fitted
from benchmarks.harness.counting import counted
from benchmarks.harness.tables import print_table
from uqconvert.hardware import resolve_device

METHODS = ("source", "abnn", "mc-dropout", "batch-ensemble", "tradi")
CALIBRATION_IMAGES = 100


def calls(methods: list[str], device: torch.device) -> Iterator[tuple[str, Callable[[], Any]]]:
    net, x = imagenet.resnet50(pretrained=False).to(device), imagenet.random_images(2).to(device)
    yield "the bare network", partial(torch.no_grad()(net), x)
    for method in methods:
        model = uq.convert(net, method) if method == "source" else briefly_fitted(net, method, x)
        yield f"`{method}`", partial(model.predict, x)
        if method == "source":
            small = torch.randn(CALIBRATION_IMAGES, 3, 32, 32)
            with warnings.catch_warnings(action="ignore"):
                uq.calibrate(model, (small, model.predict(small).label.cpu()), max_error=0.5)
            yield "`source` with its decisions", partial(model.predict, x)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--methods", nargs="*", default=list(METHODS))
    parser.add_argument("--device", default="cpu", help="or auto, cuda, mps")


def run(arguments: argparse.Namespace) -> None:
    device, rows = resolve_device(arguments.device), []
    for name, call in calls(arguments.methods, device):
        call()
        rows.append([name, *(f"{count:,}" for count in astuple(counted(call, device)))])
    print_table(["One call", "Operators", "Copies", "Waits", "Bytes copied"], rows)
