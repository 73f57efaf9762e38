"""The common case: timm's ResNet-18, fine-tuned on 2,000 CIFAR-10 images at 64 pixels, and then `compare`.

DATA holds cifar10/{train,val,test,ood-cifar100}. The winner is then scored on the test images.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import timm
import torch
from common import print_table
from sources import trained

import uqconvert as uq
from uqconvert.comparison import ORDER
from uqconvert.data.base import Data
from uqconvert.data.images import find_images
from uqconvert.evaluation.evaluating import score_rows
from uqconvert.evaluation.opening import open_for
from uqconvert.fitting.calibrating import calibrate_task
from uqconvert.report.tables import scores_table

PREPROCESSING = {"input_size": 64, "crop_pct": 1.0}
TRAINING_IMAGES, VALIDATION_IMAGES, UNFAMILIAR_IMAGES = 2000, 1000, 250
UNFAMILIAR = "CIFAR-100"


def source_rows(reader: uq.UncertainModel, net: torch.nn.Module, val: Data, test: Data) -> dict[str, Any]:
    rows = {}
    for views in (False, True):
        source = reader.source_model(net).with_views(views)
        calibrate_task(source, val.hold_out(0.5, seed=0)[0])
        rows |= score_rows(source, test)
    return rows


def print_ranking(result: dict[str, Any]) -> None:
    """compare's rows, with each model and its form with views on one line."""
    with_views = {row["name"].replace(" + views", ""): row for row in result["rows"] if row["views"]}

    def quality(row: dict[str, Any] | None) -> list[str]:
        if row is None:
            return [""] * 4
        auroc = row["ood"][UNFAMILIAR]["entropy"]["auroc"]
        return [
            f"{100 * row['accuracy']:.1f}",
            f"{row['nll']:.3f}",
            f"{100 * auroc:.1f}",
            f"{row['cost']:.1f}",
        ]

    figures = ["NLL", "AUROC", "Cost"]
    print_table(
        ["Model", "Accuracy", *figures, "With views: accuracy", *figures, "Fine-tune (s)", "Size (MB)"],
        (
            [
                row["name"],
                *quality(row),
                *quality(with_views.get(row["name"])),
                *(f"{row[name]:.0f}" for name in ("fine_tune_seconds", "megabytes")),
            ]
            for row in result["rows"]
            if not row["views"]
        ),
    )
    for name, cause in result["failed"].items():
        print(f"\nLeft out: {name}. {cause}")
    print(f"\n{result['verdict']}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--methods", nargs="*", default=ORDER)
    parser.add_argument("--results", type=Path, default=Path("results/transfer"))
    arguments = parser.parse_args()
    folder, results = arguments.data / "cifar10", arguments.results
    torch.manual_seed(0)
    net = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
    reader = uq.convert(net, "mc-dropout", preprocessing=PREPROCESSING)
    train, val, test = (open_for(reader, folder / split) for split in ("train", "val", "test"))
    train, val = (
        d.hold_out(n / d.size, 0)[1] for d, n in ((train, TRAINING_IMAGES), (val, VALIDATION_IMAGES))
    )
    net = trained(net, lambda: train, results / "resnet18.pt", epochs=10, batch_size=64, lr=2e-3)
    ood = {UNFAMILIAR: find_images([folder / "ood-cifar100"])[:UNFAMILIAR_IMAGES]}
    result = uq.compare(net, train, val, ood, methods=arguments.methods, preprocessing=PREPROCESSING)
    (results / "compare.json").write_text(json.dumps(result))
    uq.write_report(result, results / "report.html", result.model, val)
    print_ranking(result)
    rows = source_rows(reader, net, val, test) | score_rows(result.model, test)
    print_table(*scores_table(rows, "")[:2])


if __name__ == "__main__":
    main()
