"""Sampling speed beside torch-uncertainty and baal: ResNet-50, 8 images of 224 pixels, in one run.

Needs `pip install torch-uncertainty==0.13.0 baal==2.1.0`. Time does not depend on the weights' values.
"""

import argparse
import copy
from collections.abc import Callable
from typing import Any

import timm
import torch
from common import median_seconds, print_table
from torch import Tensor, nn

import uqconvert as uq
from uqconvert.hardware import has_native_bfloat16

Work = dict[str, Callable[[], Any]]


def with_peer_abnn(net: nn.Module) -> nn.Module:
    from torch_uncertainty.layers.bayesian.abnn import BatchNormAdapter2d

    net = copy.deepcopy(net)
    for path, norm in list(net.named_modules()):
        if isinstance(norm, nn.BatchNorm2d):
            layer = BatchNormAdapter2d(norm.num_features, alpha=0.02)
            layer.load_state_dict(norm.state_dict(), strict=False)
            net.set_submodule(path, layer)
    return net.eval()


def abnn(net: nn.Module, x: Tensor) -> Work:
    peer, channel, element = (
        with_peer_abnn(net),
        uq.convert(net, "abnn"),
        uq.convert(net, "abnn", noise="element"),
    )
    work = {
        "torch-uncertainty, noise per element": lambda: torch.stack(
            [peer(x).softmax(1) for _ in range(9)]
        ).mean(0),
        "uqconvert, noise per channel": lambda: channel.predict(x, samples=9),
        "uqconvert, noise per element": lambda: element.predict(x, samples=9),
    }
    if has_native_bfloat16(x.device):
        work["uqconvert, noise per channel, bfloat16"] = lambda: channel.predict(
            x, samples=9, precision="bfloat16"
        )
    return work


def dropout(net: nn.Module, x: Tensor) -> Work:
    from baal.bayesian.caching_utils import MCCachingModule
    from baal.bayesian.dropout import MCDropoutModule
    from torch_uncertainty.methods.mc_dropout import mc_dropout

    by_hand = copy.deepcopy(net)
    by_hand.layer4 = nn.Sequential(*(layer for block in by_hand.layer4 for layer in (nn.Dropout(0.1), block)))
    # A loop is torch-uncertainty's faster setting on a CPU.
    looped = mc_dropout(copy.deepcopy(by_hand), 16, on_batch=False).eval()
    cached = MCCachingModule(MCDropoutModule(by_hand)).eval()
    ours = uq.convert(net, "mc-dropout", p=0.1, include="layer4.*")

    def baal() -> Tensor:
        # A new batch each round, or the cache would still hold the last round's.
        batch = x + torch.rand(())
        return torch.stack([cached(batch).softmax(1) for _ in range(16)]).mean(0)

    return {
        "torch-uncertainty": lambda: looped(x).softmax(1),
        "baal, cached": baal,
        "uqconvert": lambda: ours.predict(x, samples=16),
    }


def passes(net: nn.Module, x: Tensor) -> Work:
    head = uq.convert(net, "mc-dropout", start="fc")
    members = {name: uq.convert(net, name, members=4) for name in ("batch-ensemble", "packed")}
    for model in members.values():
        uq.finetune(model, x[:2, :, :64, :64], epochs=1, progress=False)
    return {
        "source, one eager pass": lambda: net(x),
        "mc-dropout before the head, 100 draws": lambda: head.predict(x, samples=100),
        **{
            f"{name}, 4 members in the last stage": lambda model=model: model.predict(x)
            for name, model in members.items()
        },
    }


GROUPS = {"abnn": abnn, "dropout": dropout, "passes": passes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="*", default=list(GROUPS), choices=list(GROUPS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    net, x = timm.create_model("resnet50", pretrained=True).eval(), torch.randn(8, 3, 224, 224)
    for group in arguments.groups:
        seconds = median_seconds(GROUPS[group](net, x), arguments.rounds)
        first = next(iter(seconds.values()))
        rows = [
            (name, f"{value:.2f}", f"{value / first:.2f}", f"{first / value:.2f}")
            for name, value in seconds.items()
        ]
        print_table([group, "Median (s)", "Time / first row", "Speed / first row"], rows)
        print()


if __name__ == "__main__":
    main()
