"""Add TRADI to a training loop that you already have, save the result, and load it elsewhere.

python examples/training_loop.py train moons.safetensors
python examples/training_loop.py predict moons.safetensors
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import uqconvert as uq

# The last point shows a limit: far out, all draws of a ReLU classifier can be sure of the same class.
POINTS = {"inside a moon": (0.0, 1.0), "between the moons": (0.5, 0.25), "far from the data": (-5.0, -3.0)}


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))


def moons(count: int) -> tuple[Tensor, Tensor]:
    angles, labels = torch.rand(count) * torch.pi, torch.randint(2, [count])
    arcs = torch.stack([angles.cos(), angles.sin()], 1)
    points = torch.where(labels[:, None] == 0, arcs, torch.tensor([1.0, 0.5]) - arcs)
    return points + 0.2 * torch.randn(count, 2), labels


def train(path: Path, steps: int) -> None:
    torch.manual_seed(0)
    model = uq.convert(network(), "tradi", start="all", members=32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    model.attach(optimizer)  # The one line that the loop needs.
    for _ in range(steps):
        x, y = moons(64)
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    uq.save(uq.calibrate(model.eval(), moons(500)), path)


def predict(path: Path) -> uq.Prediction:
    """It needs the file and the architecture, and neither the data nor the optimizer."""
    return uq.load(path, base=network()).predict(torch.tensor(list(POINTS.values())))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("step", choices=["train", "predict"])
    parser.add_argument("file", type=Path)
    arguments = parser.parse_args()
    if arguments.step == "train":
        train(arguments.file, 500)
    p = predict(arguments.file)
    for name, aleatoric, epistemic in zip(POINTS, p.aleatoric, p.epistemic, strict=True):
        print(f"{name:<20} aleatoric {aleatoric:.3f}, epistemic {epistemic:.3f}")
