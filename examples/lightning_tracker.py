"""Let SWAG follow a Lightning run, then calibrate and save the model.

python examples/lightning_tracker.py runs/
"""

import sys
from pathlib import Path

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import uqconvert as uq


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))


def points(count: int) -> TensorDataset:
    labels = torch.randint(2, [count])
    return TensorDataset(torch.randn(count, 2) + 2 * labels[:, None], labels)


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        # Lightning keeps a module's mode, and a converted model starts in eval mode.
        self.model = uq.convert(network(), "swag", start="all").train()

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self.model.loss(*batch)

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_loss", self.model(batch[0], labels=batch[1]).loss)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        self.model.attach(optimizer)
        return optimizer


def train(folder: Path) -> Path:
    lightning.seed_everything(0)
    classifier, trainer = Classifier(), lightning.Trainer(max_epochs=3, default_root_dir=folder)
    trainer.fit(classifier, DataLoader(points(512), 32, shuffle=True), DataLoader(points(128), 64))
    uq.save(uq.calibrate(classifier.model.eval(), points(500)), file := folder / "points.swag.safetensors")
    return file


if __name__ == "__main__":
    print(uq.load(train(Path(sys.argv[1])), base=network()).predict(torch.tensor([[0.0, 0.0], [1.0, 1.0]])))
