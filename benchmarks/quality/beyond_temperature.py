"""What beats a temperature: `duo`, `lora-ensemble` and views, each over three seeds.

DATA holds cifar10, pacs, text/clinc and checkpoints/resnet20.th. Finished seeds are kept, so a stopped run goes on.
`--tune` scores on the half of val that calibration does not see, and is the only way that defaults were chosen.
"""

import argparse
import ast
import copy
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import uqconvert as uq
from benchmarks.cases import cifar10, imagenet, pacs, text
from benchmarks.cases.training import best_temperature
from benchmarks.harness.results import Results
from benchmarks.harness.tables import print_table
from benchmarks.harness.timing import median_seconds
from uqconvert.checkpoints.sources import load_source
from uqconvert.engine.trunk_cache import keeping_trunks, using
from uqconvert.extend import Data
from uqconvert.model.loop import inputs_of, measure, some_of
from uqconvert.model.opening import open_for, open_unlabelled
from uqconvert.tasks.prediction import concatenated
from uqconvert.training.probing import linear_probe

Rows = Iterator[tuple[str, dict[str, float]]]
NO_BOUNDS: dict[str, Any] = {"coverage": None, "false_alarm": None}
TIMED_BATCHES, UNFAMILIAR_IMAGES = 12, 1000
# Two views for every input, and six more and the partner for a quarter of them.
DUO_DRAWS = 3.75


@dataclass
class Trial:
    """One seed, which also chooses the half of val that calibrates."""

    data: Path
    sources: Path
    seed: int
    tune: bool
    options: dict[str, Any]
    training: dict[str, Any]

    def open(self, model: uq.UncertainModel, val: Path, *tests: Path) -> None:
        self.val, rest = open_for(model, val).hold_out(0.5, self.seed)
        self.tests = [rest] if self.tune else [open_for(model, each) for each in tests]
        # Under `mean_draws` the cost depends on the inputs, so they are a random sample.
        self.timed = [x for x, _ in islice(rest.batches(32, shuffle=True), TIMED_BATCHES)]
        self.net = model.sampler.feature_net()

    def calibrated(self, model: uq.UncertainModel, **settings: Any) -> uq.UncertainModel:
        return uq.calibrate(model, self.val, **NO_BOUNDS, **settings)

    def trained(self, model: uq.UncertainModel, train: Any, epochs: int | None = None) -> float:
        started = time.process_time()
        uq.finetune(model, train, **{"epochs": epochs, "seed": self.seed, "progress": False} | self.training)
        return time.process_time() - started

    def row(self, model: Any, seconds: float = 0.0) -> dict[str, float]:
        first, *shifted = (measure(model, each)[0].summary() for each in self.tests)
        batches = self.timed if model.request().settled_below is not None else self.timed[:1]
        work = {
            "source": lambda: [self.net(**x) if isinstance(x, dict) else self.net(x) for x in batches],
            "own": lambda: [model.predict(x) for x in batches],
        }
        with using(None):
            times = median_seconds(work, 2, time.process_time)
        found = {"accuracy": first["accuracy"], "nll": first["nll"], "cost": times["own"] / times["source"]}
        return found | {"seconds": seconds} | ({"shifted": shifted[0]["nll"]} if shifted else {})

    def baselines(self, source: uq.UncertainModel) -> Rows:
        yield "source", self.row(source)
        yield "source + temperature", self.row(self.calibrated(source))

    def of_logits(self, val: tuple[Tensor, Tensor], *tests: tuple[Tensor, Tensor]) -> dict[str, float]:
        best = best_temperature(*val)
        (logits, y), *shifted = tests
        found = {
            "accuracy": (logits.argmax(1) == y).float().mean().item(),
            "nll": F.cross_entropy(logits / best, y).item(),
        }
        return found | (
            {"shifted": F.cross_entropy(shifted[0][0] / best, shifted[0][1]).item()} if shifted else {}
        )


def resnet20(trial: Trial) -> Rows:
    folder, net = trial.data / "cifar10", cifar10.resnet(trial.data)
    source = uq.convert(net, "source", preprocessing=cifar10.PREPROCESSING)
    trial.open(source, folder / "val", folder / "test")
    yield from trial.baselines(source)
    viewed = trial.calibrated(source.with_views(True))
    yield "source + views", trial.row(viewed)
    yield "source + views, `mean_draws=3`", trial.row(trial.calibrated(source.with_views(True), mean_draws=3))
    duo = uq.convert(viewed, "duo", **{"partner": imagenet.RESNET18, "seed": trial.seed} | trial.options)
    seconds = trial.trained(duo, folder / "train", 2)
    full, fewer = (trial.row(trial.calibrated(duo, mean_draws=mean), seconds) for mean in (None, DUO_DRAWS))
    partner = trial.row(duo.partner_model(), seconds)
    flags = caught(duo, trial.val, folder / "ood-cifar100")
    yield "`duo` of source + views, `--finetune 2`", full | flags[0]
    yield f"the same, `mean_draws={DUO_DRAWS}`", fewer | flags[1]
    yield "its partner alone", partner


def caught(duo: uq.UncertainModel, val: Data, folder: Path) -> list[dict[str, float]]:
    """The share of unfamiliar images that is flagged, without and with `mean_draws`, and of those that it settles."""
    images, found = some_of(open_unlabelled(duo, folder), UNFAMILIAR_IMAGES), []
    for mean in (None, DUO_DRAWS):
        uq.calibrate(duo, val, coverage=None, mean_draws=mean)
        found.append(concatenated([duo.predict(x) for x, _ in images.batches(64)]))
    settled = found[1].draws < DUO_DRAWS
    flags = (each.is_ood.float() for each in found)
    return [{"caught": each.mean().item(), "settled": each[settled].mean().item()} for each in flags]


def pacs_duo(trial: Trial) -> Rows:
    folder, images = trial.data / "pacs", pacs.PREPROCESSING
    nets = [pacs.resnet18_source(trial.data, trial.sources, seed).net for seed in range(3)]
    source = uq.convert(nets[trial.seed], "source", preprocessing=images)
    trial.open(source, folder / "val", folder / "test", folder / "test-photo")
    yield from trial.baselines(source)
    yield (
        "three fine-tunes, joined",
        trial.row(trial.calibrated(uq.convert(nets, "ensemble", preprocessing=images))),
    )
    duo = uq.convert(nets[trial.seed], "duo", preprocessing=images, seed=trial.seed, **trial.options)
    seconds = trial.trained(duo, folder / "train")
    yield "`duo`", trial.row(trial.calibrated(duo), seconds)
    yield "its partner alone", trial.row(duo.partner_model(), seconds)


def new_task(trial: Trial, net: nn.Module, train: Any, sets: list[Path], **conversion: Any) -> Rows:
    """A backbone has no classes of its own, so a linear probe stands for the source."""
    model = uq.convert(net, "lora-ensemble", seed=trial.seed, **conversion, **trial.options)
    frozen = copy.deepcopy(model)
    seconds = trial.trained(model, train)
    trial.open(model, *sets)

    def outputs(data: Data, run: Callable[[Any], Tensor]) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            batches = [(run(x), y) for x, y in inputs_of(model, data)]
        return torch.cat([x for x, _ in batches], -2), torch.cat([y for _, y in batches])

    entering: list[Tensor] = []
    frozen.sampler.net.classifier.register_forward_pre_hook(lambda _, args: entering.append(args[0]))

    def features(x: Any) -> Tensor:
        frozen.sampler.centre(x, plain=False)
        return entering.pop()

    probe = linear_probe(
        *outputs(open_for(model, train), features), model.task.outputs, model.task.likelihood
    )
    logits = [
        (F.linear(x, *probe), y) for x, y in (outputs(each, features) for each in (trial.val, *trial.tests))
    ]
    untempered = {
        name: F.cross_entropy(*each).item()
        for name, each in zip(("nll", "shifted"), logits[1:], strict=False)
    }
    yield "source (a linear probe)", trial.of_logits(*logits) | untempered
    yield "source + temperature", trial.of_logits(*logits)
    draws = [outputs(each, model.sample) for each in (trial.val, *trial.tests)]
    members = [trial.of_logits(*((z[member], y) for z, y in draws)) for member in range(model.count())]
    yield "one LoRA + temperature", {name: fmean(each[name] for each in members) for name in members[0]}
    trial.net = copy.deepcopy(net).eval()
    yield "`lora-ensemble`", trial.row(trial.calibrated(model), seconds)


def pacs_lora(trial: Trial) -> Rows:
    folder, images = trial.data / "pacs", {"input_size": 98, "crop_pct": 1.0}
    sets = [folder / name for name in ("val", "test", "test-photo")]
    return new_task(
        trial,
        load_source(f"hf-hub:{pacs.DINO}").net,
        folder / "train",
        sets,
        num_classes=pacs.CLASSES,
        preprocessing=images,
    )


def clinc_lora(trial: Trial) -> Rows:
    folder = trial.data / "text" / "clinc"
    train = pd.read_csv(folder / "train.csv").groupby("label").sample(10, random_state=trial.seed)
    net, sets = load_source(f"hf-hub:{text.MINILM}").net, [folder / "val.csv", folder / "test.csv"]
    return new_task(trial, net, train, sets, num_classes=train.label.nunique())


PARTS = {"resnet20": resnet20, "pacs-duo": pacs_duo, "pacs-lora": pacs_lora, "clinc-lora": clinc_lora}
COLUMNS = {
    "accuracy": ("Accuracy", "{:.1%}"),
    "nll": ("NLL", "{:.3f}"),
    "shifted": ("NLL on `test-photo`", "{:.3f}"),
    "caught": ("CIFAR-100 caught", "{:.0%}"),
    "settled": ("Of its settled images", "{:.0%}"),
    "cost": ("Cost", "{:.1f}"),
    "seconds": ("Fit (s)", "{:.0f}"),
}


def print_part(part: str, seeds: list[dict[str, dict[str, float]]]) -> None:
    def cell(row: str, name: str) -> str:
        values, form = [each[row][name] for each in seeds if name in each[row]], COLUMNS[name][1]
        if name == "seconds":  # Later seeds find the trunk's output in memory.
            return form.format(max(values)) if any(values) else ""
        spread = f" ± {stdev(values):.3f}" if name in ("nll", "shifted") and len(values) > 1 else ""
        return form.format(fmean(values)) + spread if values else ""

    shown = [name for name in COLUMNS if any(name in row for row in seeds[0].values())]
    print_table(
        [part, *(COLUMNS[name][0] for name in shown)],
        ([row, *(cell(row, n) for n in shown)] for row in seeds[0]),
    )
    print()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path)
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tune", nargs="*", type=ast.literal_eval, metavar="(OPTIONS, TRAINING)")
    parser.add_argument("--sources", type=Path, default=Path("results/sources"))
    parser.add_argument("--results", type=Path, default=Path("results/beyond.jsonl"))


def run(arguments: argparse.Namespace) -> None:
    results = Results(arguments.results)
    warnings.simplefilter("ignore", uq.UQWarning)
    for part in arguments.parts:
        with keeping_trunks():
            for settings in arguments.tune or [({}, {})]:
                title = f"{part} {settings}" if arguments.tune else part
                for seed in range(arguments.seeds):
                    if f"{title} {seed}" not in results.read():
                        trial = Trial(
                            arguments.data, arguments.sources, seed, bool(arguments.tune), *settings
                        )
                        results.add(f"{title} {seed}", rows=dict(PARTS[part](trial)))
                print_part(
                    title, [results.read()[f"{title} {seed}"]["rows"] for seed in range(arguments.seeds)]
                )
