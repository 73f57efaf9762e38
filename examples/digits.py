"""Make the checkpoint and the folders that docs/walkthrough.md starts from. It needs no network, and not uqconvert.

    python examples/digits.py [FOLDER]

The digits are Alpaydin and Kaynak's, and the photographs scikit-learn's samples. Both come with scikit-learn.
"""

import argparse
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageFilter
from sklearn.datasets import load_digits, load_sample_images
from torch.nn import functional as F

SIDE, ARCHITECTURE = 32, "test_resnet"
NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def picture(values: np.ndarray) -> Image.Image:
    return (
        Image.fromarray(values.astype(np.uint8)).convert("L").resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    )


def save(image: Image.Image, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def train(images: list[Image.Image], labels: np.ndarray) -> torch.nn.Module:
    """In float64, since float32 rounds differently with each processor and number of threads, and training
    blows that up into another network."""
    torch.manual_seed(0)
    x, y = torch.from_numpy(np.stack(images) / 255)[:, None], torch.from_numpy(labels)
    net = timm.create_model(ARCHITECTURE, num_classes=len(NAMES), in_chans=1, dtype=torch.float64)
    optimizer = torch.optim.Adam(net.parameters(), 2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps := 120)
    for _ in range(steps):
        rows = torch.randperm(len(x))[:32]
        optimizer.zero_grad()
        F.cross_entropy(net(x[rows]), y[rows]).backward()
        optimizer.step()
        schedule.step()
    return net.float()


def make(root: Path) -> None:
    dice, digits = np.random.default_rng(0), load_digits()
    order = dice.permutation(len(digits.target))
    images, labels = [picture(each * 255 / 16) for each in digits.images[order]], digits.target[order]
    for split, rows in {
        "train": range(200),
        "val": range(200, 1300),
        "test": range(1300, len(order)),
    }.items():
        for row in rows:
            save(images[row], root / split / NAMES[labels[row]] / f"{row}.png")
    photos = load_sample_images().images
    for number in range(100):
        top, left = dice.integers(300, size=2)
        patch = photos[number % 2][top : top + 96, left : left + 96]
        save(picture(patch), root / "photos" / f"{number}.png")
        # As from a scanner that has lost its focus.
        save(images[1300 + number].filter(ImageFilter.GaussianBlur(2)), root / "today" / f"{number}.png")
    about = {
        "arch": ARCHITECTURE,
        "classes": NAMES,
        "input_size": SIDE,
        "crop_pct": 1,
        "mean": [0],
        "std": [1],
    }
    torch.save(about | {"state_dict": train(images[:200], labels[:200]).state_dict()}, root / "digits.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?", default=Path())
    make(parser.parse_args().folder)
