"""ABNN on a public CIFAR-10 ResNet, beside torch-uncertainty's and with its authors' recipe.

DATA holds cifar10/{train,val,test,ood-cifar100,ood-fashion}, textures and checkpoints/resnet{20,56}.th. The peer needs
`pip install torch-uncertainty==0.13.0 lightning`. Every row has 3 modes and 9 draws, and is scored by the same code.
`--tune` tries further settings on val and the first half of each OOD set. Otherwise the scores are of test and the second halves.
"""

import argparse
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, default_collate
from torchvision.transforms import Normalize

import uqconvert as uq
from benchmarks.cases import cifar10
from benchmarks.cases.examples import Examples
from benchmarks.cases.images import MEAN, STD, class_folders, files_in, square_pixels
from benchmarks.harness.optional import installed
from benchmarks.harness.results import Results, cached
from benchmarks.harness.tables import print_table
from uqconvert.data.augmentation import DICE, shift_and_flip
from uqconvert.hardware import resolve_device

# The logits of a batch, [draws, batch, classes].
Draws = Callable[[Tensor], Tensor]
PEER, MODES, DRAWS_PER_MODE = "torch-uncertainty", 3, 3
OOD_SETS = {"CIFAR-100": "cifar10/ood-cifar100", "textures": "textures", "fashion": "cifar10/ood-fashion"}
# The authors' settings for CIFAR-10. They run two epochs for each mode.
ALPHA, PRIOR_WEIGHT, RATE, EPOCHS = 0.01, 7.0, 0.0057, 2


@dataclass(frozen=True)
class Setting:
    convert: dict[str, Any] = field(default_factory=dict)
    finetune: dict[str, Any] = field(default_factory=dict)


_AUTHORS = {"noise": "element", "alpha": ALPHA, "prior_weight": PRIOR_WEIGHT}
_LONG = {"epochs": EPOCHS * MODES, "lr": RATE}
SETTINGS = {
    "uqconvert": Setting(),
    "the authors' recipe": Setting(_AUTHORS, _LONG),
    "the authors' recipe, all weights": Setting(_AUTHORS | {"train": "all"}, _LONG),
}
TRIED = {
    "alpha 0.05": Setting({"alpha": 0.05}),
    "alpha 0.1": Setting({"alpha": 0.1}),
    "element noise, alpha 0.2": Setting({"noise": "element", "alpha": 0.2}),
    "prior weight 7": Setting({"prior_weight": PRIOR_WEIGHT}),
    "rate 0.05": Setting({}, {"lr": 0.05}),
    "strong augmentation": Setting({}, {"augment": "strong"}),
    "all weights": Setting({"train": "all"}),
    "all weights, alpha 0.1": Setting({"train": "all", "alpha": 0.1}),
    "all weights, strong augmentation": Setting({"train": "all"}, {"augment": "strong"}),
}


def ours(net: nn.Module, train: Path, setting: Setting, seed: int, device: torch.device) -> Draws:
    model = uq.convert(net, "abnn", preprocessing=cifar10.PREPROCESSING, seed=seed, **setting.convert)
    uq.finetune(
        model, train, seed=seed, device=device, precision="float32", progress=False, **setting.finetune
    )
    return model.sample


def peer(net: nn.Module, train: Examples, seed: int, device: torch.device) -> Draws:
    """It trains all weights. Its images are shifted and flipped as ours are."""
    from torch_uncertainty.post_processing.abnn import ABNN

    def augmented(examples: list[Any]) -> tuple[Tensor, Tensor]:
        x, y = default_collate(examples)
        return shift_and_flip([x], torch.rand(len(x), DICE))[0], y

    torch.manual_seed(seed)
    abnn = ABNN(
        10, PRIOR_WEIGHT, ALPHA, MODES, DRAWS_PER_MODE, RATE, device.type, EPOCHS, False, model=net.train()
    )
    # Its trainer writes logs into the working folder.
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        abnn.fit(DataLoader(TensorDataset(train.x, train.y), 64, shuffle=True, collate_fn=augmented))
    abnn.to(device).eval()
    return lambda x: abnn(x).unflatten(0, (-1, len(x)))


def _log_probs(logits: Tensor, temperature: float) -> Tensor:
    return (logits / temperature).log_softmax(2).logsumexp(0).log_softmax(1)


def _auroc(familiar: Tensor, other: Tensor) -> float:
    is_other = torch.arange(len(familiar) + len(other)) >= len(familiar)
    return 100 * float(uq.metrics.auroc(torch.cat([familiar, other]), is_other))


def _figures(
    logits: Tensor, labels: Tensor, others: dict[str, Tensor], temperature: float
) -> dict[str, float]:
    def entropy(each: Tensor) -> Tensor:
        return torch.special.entr(_log_probs(each, temperature).exp()).sum(1)

    def doubt(each: Tensor) -> Tensor:
        return -_log_probs(each.double(), 1).amax(1)

    log_probs = _log_probs(logits, temperature)
    return {
        "Accuracy": 100 * (log_probs.argmax(1) == labels).float().mean().item(),
        "NLL": F.nll_loss(log_probs, labels).item(),
        **{f"AUROC: {name}": _auroc(entropy(logits), entropy(each)) for name, each in others.items()},
        "Mean AUROC, as published": fmean(_auroc(doubt(logits), doubt(each)) for each in others.values()),
    }


class Sets:
    """At most `most` images are scored. Half as many fit the temperature, and each OOD set has a quarter as many."""

    def __init__(self, data: Path, cache: Path, tune: bool, most: int, device: torch.device) -> None:
        val, self.device = class_folders(data / "cifar10/val", 32, cache), device
        self.fitting = (val[::2] if tune else val)[: most // 2]
        self.scored = (val[1::2] if tune else class_folders(data / "cifar10/test", 32, cache))[:most]
        self.others = {}
        for name, folder in OOD_SETS.items():
            pixels = cached(cache / f"{name}-32.pt", lambda at=data / folder: square_pixels(files_in(at), 32))
            self.others[name] = Normalize(MEAN, STD)(pixels.chunk(2)[not tune][: most // 4] / 255)

    @torch.no_grad()
    def figures(self, draws: Draws) -> dict[str, dict[str, float]]:
        def logits(x: Tensor) -> Tensor:
            return torch.cat([draws(batch.to(self.device)).cpu() for batch in x.split(250)], 1)

        fitting, scored = logits(self.fitting.x), logits(self.scored.x)
        temperature = min(
            torch.logspace(-1, 1, 201).tolist(),
            key=lambda t: F.nll_loss(_log_probs(fitting, t), self.fitting.y),
        )
        others = {name: logits(x) for name, x in self.others.items()}
        return {
            kind: _figures(scored, self.scored.y, others, each)
            for kind, each in (("raw", 1.0), ("calibrated", temperature))
        }


def some_of(train: Path, count: int, cache: Path) -> Path:
    """Class folders with a random sample of the images, which both libraries then read."""
    if not (sample := cache / f"cifar10-train-{count}").exists():
        for file in files_in(train)[:count]:
            (sample / file.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, sample / file.parent.name / file.name)
    return sample


def cells(runs: list[dict[str, float]]) -> Iterator[str]:
    for column in runs[0]:
        values, digits = [each[column] for each in runs], 3 if column == "NLL" else 1
        yield f"{fmean(values):.{digits}f}" + (f" ± {stdev(values):.{digits}f}" if len(values) > 1 else "")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path)
    parser.add_argument("--depths", type=int, nargs="+", default=[20, 56])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rows", nargs="*", choices=[PEER, *SETTINGS, *TRIED], metavar="ROW")
    parser.add_argument("--images", type=int, help="train on only so many")
    parser.add_argument("--scored", type=int, default=4000, help="score at most so many")
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--device", default="cpu", help="or auto, cuda, mps")
    parser.add_argument("--results", type=Path, default=Path("results"))


def run(arguments: argparse.Namespace) -> None:
    data, cache, device = arguments.data, arguments.results, resolve_device(arguments.device)
    results = Results(cache / f"abnn-{'val' if arguments.tune else 'test'}-{arguments.scored}.jsonl")
    sets, train = Sets(data, cache, arguments.tune, arguments.scored, device), data / "cifar10/train"
    train = some_of(train, arguments.images, cache) if arguments.images else train
    usual = [
        *([PEER] if installed("torch_uncertainty") else []),
        *SETTINGS,
        *(TRIED if arguments.tune else ()),
    ]

    def finished(depth: int, name: str, seed: int) -> dict[str, Any]:
        if (key := f"{depth}, {train.name}, {name}, {seed}") not in results.read():
            net, started = cifar10.resnet(data, depth).to(device), time.perf_counter()
            if name == PEER:
                draws = peer(net, class_folders(train, 32, cache), seed, device)
            else:
                draws = ours(net, train, (SETTINGS | TRIED)[name], seed, device)
            results.add(key, seconds=time.perf_counter() - started, **sets.figures(draws))
        return results.read()[key]

    for depth in arguments.depths:
        net = cifar10.resnet(data, depth).to(device)
        source = sets.figures(lambda x, net=net: net(x)[None])
        rows = {"source": [source["raw"]], "source + temperature": [source["calibrated"]]}
        for name in usual if arguments.rows is None else arguments.rows:
            rows[name] = [finished(depth, name, seed)["calibrated"] for seed in arguments.seeds]
        print_table(
            [f"ResNet-{depth}", *source["raw"]], ([name, *cells(runs)] for name, runs in rows.items())
        )
        print()
