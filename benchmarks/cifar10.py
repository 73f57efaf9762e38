"""Quality of each method on the public CIFAR-10 ResNet-20.

DATA holds cifar10/{train,val,test,ood-cifar100} and checkpoints/resnet{20,32,44,56}.th. Finished rows are
kept, so a stopped run goes on. `--tune` scores on val alone, and is the only way that defaults were chosen.
"""

import argparse
import ast
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from cifar10_rows import ROWS, Row
from common import Results, median_seconds, print_table
from torch import nn

import uqconvert as uq
from uqconvert.evaluation.calibration import fit_task
from uqconvert.evaluation.opening import open_for, open_unlabelled
from uqconvert.evaluation.results import ood_scores
from uqconvert.evaluation.scoring import measure
from uqconvert.files.sources import load_source
from uqconvert.methods.source import source_model

PREPROCESSING = {"input_size": 32, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
WITH_VIEWS = "source + views + temperature"
HEADER = [
    "Model",
    "Accuracy",
    "NLL",
    "NLL + T",
    "ECE + T",
    "MI",
    "Error AUROC",
    "OOD AUROC: entropy",
    "OOD AUROC: MI",
    "Disagreement",
    "Fine-tune (s)",
    "Cost",
    "Floor",
]


def checkpoint(data: Path, depth: int = 20) -> nn.Module:
    factory = f"{Path(__file__).with_name('cifar_resnet.py')}:resnet{depth}"
    return load_source(str(data / "checkpoints" / f"resnet{depth}.th"), arch=factory).net


def fitted(data: Path, row: Row, settings: dict[str, Any]) -> tuple[uq.UncertainModel, float]:
    """The calibrated model, and the processor seconds that its fine-tune took."""
    nets = [checkpoint(data, depth) for depth in row.depths]
    model = uq.convert(
        nets if len(nets) > 1 else nets[0],
        row.method,
        preprocessing=PREPROCESSING,
        seed=settings.get("seed", 0),
        **row.options,
    )
    started = time.process_time()
    if row.epochs != 0:
        uq.finetune(
            model, None if row.data_free else data / "cifar10/train", row.epochs, progress=False, **settings
        )
    seconds = time.process_time() - started
    return uq.calibrate(model, data / "cifar10/val", coverage=None, false_alarm=None), seconds


def scores(model: uq.UncertainModel, data: Path, split: str, shifted: bool) -> dict[str, Any]:
    raw, calibrated = measure(
        model, open_for(model, data / "cifar10" / split), [model.task.uncalibrated(), model.task]
    )
    result = {
        "raw": model.task.summarise(raw),
        "calibrated": model.task.summarise(calibrated),
    }
    if split == "test":
        if shifted:
            result["jpeg"] = model.task.summarise(
                measure(model, open_for(model, data / "cifar10/test-jpeg"))[0]
            )
        result["ood"] = ood_scores(
            calibrated, measure(model, open_unlabelled(model, data / "cifar10/ood-cifar100"))[0]
        )
    return result


def cost(model: uq.UncertainModel, source: nn.Module) -> float:
    x = torch.randn(64, 3, 32, 32)
    seconds = median_seconds(
        {"model": lambda: model.predict(x), "source": lambda: source(x)}, 3, time.process_time
    )
    return seconds["model"] / seconds["source"]


def source_scores(data: Path, split: str, views: bool) -> dict[str, Any]:
    net = checkpoint(data)
    source = source_model(uq.convert(net, "abnn", preprocessing=PREPROCESSING), net)
    assert source is not None
    source.method = replace(source.method, views=views)
    fit_task(source, open_for(source, data / "cifar10/val"))
    return scores(source, data, split, shifted=True)


def missed(result: dict[str, Any], source: dict[str, Any]) -> str:
    raw, calibrated = result["raw"], result["calibrated"]
    floor = {
        "accuracy": calibrated["accuracy"] >= source["raw"]["accuracy"] - 0.005 - 1e-9,
        "NLL": raw["nll"] < source["raw"]["nll"],
        "NLL + T": calibrated["nll"] <= source["calibrated"]["nll"] + 0.02,
        "MI": calibrated["mutual_information"] >= 0.005,
        "error AUROC": calibrated["error_auroc"] >= 0.85,
    }
    failed = [name for name, met in floor.items() if not met]
    return f"misses {', '.join(failed)}" if failed else "met"


def percent(share: float | None) -> str:
    return "" if share is None else f"{100 * share:.1f}"


def cells(name: str, result: dict[str, Any], source: dict[str, Any]) -> list[str]:
    raw, calibrated, ood = result["raw"], result["calibrated"], result.get("ood", {})
    entropy, information = (
        percent(ood.get(score, {}).get("auroc")) for score in ("entropy", "mutual_information")
    )
    accuracy, nll, ece = (
        f"{100 * calibrated['accuracy']:.2f}",
        f"{calibrated['nll']:.3f}",
        f"{calibrated['ece']:.3f}",
    )
    if name == "source":
        return [name, accuracy, f"{raw['nll']:.3f}", *[""] * 8, "1.0", ""]
    if name == "source + temperature":
        return [name, accuracy, "", nll, ece, "", "", entropy, "", "", "", "1.0", ""]
    spread = [
        f"{calibrated['mutual_information']:.4f}",
        percent(calibrated["error_auroc"]),
        entropy,
        information,
        percent(calibrated["disagreement"]),
    ]
    return [
        name,
        accuracy,
        f"{raw['nll']:.3f}",
        nll,
        ece,
        *spread,
        f"{result['seconds']:.0f}",
        f"{result['cost']:.1f}",
        missed(result, source),
    ]


def assignments(texts: list[str]) -> dict[str, Any]:
    def value(text: str) -> Any:
        try:
            return ast.literal_eval(text)
        except (ValueError, SyntaxError):
            return text

    return {name: value(text) for name, _, text in (each.partition("=") for each in texts)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", nargs="*", default=list(ROWS), choices=list(ROWS), metavar="ROW")
    parser.add_argument("--again", action="store_true", help="measure finished rows again")
    parser.add_argument("--tune", action="store_true", help="score on val")
    parser.add_argument("--options", nargs="*", default=[], metavar="NAME=VALUE", help="for convert")
    parser.add_argument("--finetune", nargs="*", default=[], metavar="NAME=VALUE", help="for finetune")
    parser.add_argument("--results", type=Path, default=Path("results"))
    arguments = parser.parse_args()
    data, split = arguments.data, "val" if arguments.tune else "test"
    results = Results(arguments.results / f"cifar10-{split}.jsonl")
    for name, views in (("source", False), (WITH_VIEWS, True)):
        if name not in results.read():
            results.add(name, **source_scores(data, split, views))
    keys = []
    for name in arguments.rows:
        keys.append(", ".join([name, *arguments.options, *arguments.finetune]))
        if arguments.again or keys[-1] not in results.read():
            settings, row = assignments(arguments.finetune), ROWS[name]
            row = replace(
                row,
                options=row.options | assignments(arguments.options),
                epochs=settings.pop("epochs", row.epochs),
            )
            model, seconds = fitted(data, row, settings)
            results.add(
                keys[-1],
                **scores(model, data, split, row.shifted),
                seconds=seconds,
                cost=cost(model, checkpoint(data)),
            )
    done = results.read()
    rows = {"source": done["source"], "source + temperature": done["source"]} | {
        key: done[key] for key in keys
    }
    print_table(HEADER, (cells(name, result, done["source"]) for name, result in rows.items()))


if __name__ == "__main__":
    main()
