"""From a timm classifier and folders of images to a calibrated model, a report and an ONNX file.

    python examples/timm_classifier.py OUTPUT [--data DIR]

DIR holds train/, val/ and test/, each with class folders, and unfamiliar/. Without it, shapes are drawn.
It needs the `examples` extra.
"""

import argparse
import random
from pathlib import Path

import timm
import torch
from PIL import Image, ImageDraw

import uqconvert as uq

SIDE = 64
CORNERS = {"triangle": 3, "square": 4, "disc": 40}


def drawing(corners: int | None, dice: random.Random) -> Image.Image:
    """A polygon among a few stray lines or, with no `corners`, the lines alone."""
    image = Image.new("RGB", (SIDE, SIDE), tuple(dice.randrange(100) for _ in "rgb"))
    pen, colour = ImageDraw.Draw(image), tuple(dice.randrange(120, 256) for _ in "rgb")
    if corners:
        circle = (dice.uniform(24, 40), dice.uniform(24, 40), dice.uniform(6, 22))
        pen.regular_polygon(circle, corners, dice.randrange(360), colour)
    for _ in range(3):
        pen.line([dice.randrange(SIDE) for _ in range(4)], colour, 2)
    return image


def draw_shapes(root: Path, count: int) -> Path:
    dice = random.Random(0)
    folders = {f"{split}/{name}": n for split in ("train", "val", "test") for name, n in CORNERS.items()}
    for folder, corners in (folders | {"unfamiliar": None}).items():
        (root / folder).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            drawing(corners, dice).save(root / folder / f"{number}.png")
    return root


def ship(net: torch.nn.Module, data: Path, output: Path, epochs: int) -> dict[str, float]:
    """Returns the share of each folder that is flagged as unfamiliar."""
    classes = sum(path.is_dir() for path in (data / "train").iterdir())
    model = uq.convert(net, "abnn", num_classes=classes, preprocessing={"input_size": SIDE})
    uq.finetune(model, data / "train", epochs, batch_size=16)
    uq.calibrate(model, data / "val", false_alarm=0.05)
    uq.save(model, output / "model.safetensors")

    result = uq.evaluate(model, data / "test", ood={"unfamiliar": data / "unfamiliar"})
    uq.write_report(result, output / "report.html", model, data / "test")
    uq.export(model, output / "model.onnx")

    flagged = {}
    for name in ("test", "unfamiliar"):
        paths = [
            path for path in (data / name).rglob("*") if path.suffix.lower() in (".png", ".jpg", ".jpeg")
        ]
        flagged[name] = (
            model.predict(torch.stack([*map(model.preprocess, paths[:256])])).is_ood.float().mean().item()
        )
    return flagged


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--data", type=Path)
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    data = arguments.data or draw_shapes(arguments.output / "shapes", 100)
    for name, share in ship(
        timm.create_model("resnet18", pretrained=True), data, arguments.output, 8
    ).items():
        print(f"Flagged {share:.0%} of {name}/")
    print(f"Open {arguments.output / 'report.html'}")
