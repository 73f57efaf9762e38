"""Speed beside the peers and the floor. Unless named: ResNet-50, 8 images of 224 pixels, float32.

Needs `pip install torch-uncertainty==0.13.0 baal==2.1.0 laplace-torch`. The contestants of a table take turns.
"""

import argparse
import copy
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import peers
import timm
import torch
from common import added_peak_megabytes, median_seconds, print_table
from floor import floor, stages_of
from torch import Tensor, nn
from torch.nn import functional as F

import uqconvert as uq
from uqconvert.hardware import has_native_bfloat16

Work = dict[str, Callable[[], Any]]
# Four draws each. Those marked True keep one set of weights, and are also timed on a single image.
SAMPLERS = {
    "abnn": ({"modes": 2}, True),
    "mc-dropout": ({}, True),
    "mcbn": ({"members": 4}, True),
    "batch-ensemble": ({}, True),
    "lp-bnn": ({"members": 2}, True),
    "ensemble": ({"members": 4}, False),
    "snapshot": ({}, False),
    "tradi": ({"members": 4}, False),
    "swag": ({"members": 4, "rank": 2}, False),
    "vi": ({}, False),
    "sgmcmc": ({"members": 4}, False),
    "hmc": ({"members": 4, "warmup": 10, "draws": 4, "steps": 2}, False),
}
HALF = (False, True) if has_native_bfloat16(torch.device("cpu")) else (False,)


def race(title: str, work: Work, rounds: int) -> None:
    seconds = median_seconds(work, rounds)
    first = next(iter(seconds.values()))
    print_table(
        [title, "Median (ms)", "Time / first row", "Speed / first row", "Added peak memory (MB)"],
        [
            (name, f"{1000 * s:.{int(s < 0.1)}f}", f"{s / first:.2f}", f"{first / s:.2f}", memory)
            for (name, s), memory in zip(
                seconds.items(), map(added_peak_megabytes, work.values()), strict=True
            )
        ],
    )


def with_peer(name: str, make: Callable[..., peers.Predictor], net: nn.Module, draws: int, x: Tensor) -> Work:
    return {name: partial(make(net, draws), x)} | {
        f"{name}, channels last{', bfloat16' * half}": partial(peers.tuned(make, net, draws, half), x)
        for half in HALF
    }


def with_ours(name: str, model: uq.UncertainModel, draws: int, x: Tensor) -> Work:
    # Each precision has its own copy, and so keeps its own folded weights.
    return {
        name + ", bfloat16" * half: partial(
            copy.deepcopy(model).predict, x, draws, precision="bfloat16" * half or None
        )
        for half in HALF
    }


def abnn(net: nn.Module, x: Tensor, rounds: int) -> None:
    work = with_peer("torch-uncertainty", peers.torch_uncertainty_abnn, net, 9, x)
    work["floor"] = floor(stages_of(net), "", 9, x)
    work |= with_ours("uqconvert", uq.convert(net, "abnn"), 9, x)
    work |= with_ours("uqconvert, noise per element", uq.convert(net, "abnn", noise="element"), 9, x)
    race("ABNN, 9 draws", work, rounds)


def dropout(net: nn.Module, x: Tensor, rounds: int) -> None:
    work = with_peer("torch-uncertainty", peers.torch_uncertainty_dropout, net, 16, x)
    work |= with_peer("baal with its cache", peers.baal_dropout, net, 16, x)
    work["floor"] = floor(stages_of(net), "layer4", 16, x)
    work |= with_ours("uqconvert", uq.convert(net, "mc-dropout", p=0.1, include="layer4.*"), 16, x)
    race("Dropout in `layer4`, 16 draws", work, rounds)


def briefly_fitted(net: nn.Module, method: str, x: Tensor, **options: Any) -> uq.UncertainModel:
    """Time does not depend on the weights' values, so a few steps on small inputs will do."""
    model = uq.convert(net, method, **options)
    inputs = x if hasattr(net, "patch_embed") else x[..., :64, :64]
    if not (model.sampler.is_fitted() and model.plan.exact and model.has_spread()):
        with warnings.catch_warnings(action="ignore"):
            uq.finetune(model, (inputs, torch.arange(len(x))), 1, lr=1e-4, batch_size=2, progress=False)
    return model


def passes(net: nn.Module, x: Tensor, rounds: int) -> None:
    head = uq.convert(net, "mc-dropout", start="fc")
    work = {"source": partial(net, x), "mc-dropout before the head, 100 draws": partial(head.predict, x, 100)}
    for name in ("batch-ensemble", "packed"):
        work[f"{name}, 4 members in the last stage"] = partial(briefly_fitted(net, name, x).predict, x)
    for name in ("mimo", "laplace"):
        work[name] = partial(briefly_fitted(net, name, x).predict, x)
    race("Against one eager pass", work, rounds)


def distance_from_floor(net: nn.Module, x: Tensor, rounds: int) -> None:
    nets = {"ResNet-50": net, "ViT-S/16": timm.create_model("vit_small_patch16_224").eval()}
    stages = {name: stages_of(each) for name, each in nets.items()}

    def cells(method: str, name: str) -> list[str]:
        options, one_set = SAMPLERS[method]
        try:
            model = briefly_fitted(nets[name], method, x, **options)
        except uq.UQError:
            return ["refused"] * 2
        ratios = ["", ""]
        for index, batch in enumerate([x, x[:1]][: 1 + one_set]):
            work = {
                "floor": floor(stages[name], model.plan.start, 4, batch),
                "ours": partial(model.predict, batch, 4),
            }
            seconds = median_seconds(work, rounds * (1 + 2 * index))
            ratios[index] = f"{seconds['ours'] / seconds['floor']:.2f}"
        return ratios

    print_table(
        ["Time / floor, 4 draws", *(f"{name}, batch {size}" for name in nets for size in (8, 1))],
        ([method, *(cell for name in nets for cell in cells(method, name))] for method in SAMPLERS),
    )


def small(net: nn.Module, x: Tensor, rounds: int) -> None:
    mlp = nn.Sequential(nn.Linear(13, 50), nn.ReLU(), nn.Dropout(0.05), nn.Linear(50, 1))
    model, row = uq.convert(mlp, "mc-dropout", task="regression", tau=1.0), torch.randn(1, 13)
    work = {
        "a plain loop": lambda: torch.var_mean(torch.stack([mlp(row) for _ in range(1000)]), 0),
        "uqconvert": partial(model.predict, row, 1000),
    }
    race("1,000 draws of a 13-50-1 MLP on one row", work, 3 * rounds)
    in_a_row = {name: lambda run=run: [run() for _ in range(20)] for name, run in work.items()}
    print()
    race("The same, 20 calls in a row", in_a_row, rounds)


def step(net: nn.Module, x: Tensor, rounds: int) -> None:
    source, model, y = copy.deepcopy(net).train(), uq.convert(net, "abnn").train(), torch.arange(len(x))

    def stepper(groups: Any, loss: Callable[[], Tensor]) -> Callable[[], None]:
        optimizer = torch.optim.SGD(groups, lr=1e-4, momentum=0.9, fused=True)

        @torch.enable_grad()
        def run() -> None:
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()

        return run

    work = {
        "source, all weights": stepper(source.parameters(), lambda: F.cross_entropy(source(x), y)),
        "abnn": stepper(model.param_groups(1e-4), lambda: model.loss(x, y)),
    }
    race("One training step", work, rounds)


def files(net: nn.Module, x: Tensor, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        uq.save(uq.convert(net, "abnn"), path := Path(folder, "model.safetensors"))
        work = {"convert": partial(uq.convert, net, "abnn"), "load": partial(uq.load, path)}
        race("ABNN, after imports", {"one eager pass": partial(net, x), **work}, rounds)


def laplace(net: nn.Module, x: Tensor, rounds: int) -> None:
    import laplace_peer

    laplace_peer.beside_peer()


GROUPS = {
    "abnn": abnn,
    "dropout": dropout,
    "passes": passes,
    "floor": distance_from_floor,
    "small": small,
    "step": step,
    "files": files,
    "laplace": laplace,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="*", default=list(GROUPS), choices=list(GROUPS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    net, x = timm.create_model("resnet50", pretrained=True).eval(), torch.randn(8, 3, 224, 224)
    for group in arguments.groups:
        GROUPS[group](net, x, arguments.rounds)
        print()


if __name__ == "__main__":
    main()
