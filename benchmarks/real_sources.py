"""Six trained networks with their data, as tensors. What is slow to make is kept in a cache folder.

`data` is the folder that holds cifar10, imagenet-sample, pacs, text/sst2, uci and checkpoints/resnet20.th.
Every example is drawn at random with a fixed seed, so the first n of a split are a random sample of it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import cifar_resnet
import numpy as np
import pandas as pd
import timm
import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision import transforms

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TOKENS, DINO_SIDE = 16, 56

T = TypeVar("T")


@dataclass(frozen=True)
class Examples:
    """`x` is a tensor, or a dict of the network's keywords."""

    x: Any
    y: Tensor

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Any) -> "Examples":
        if isinstance(self.x, dict):
            return Examples({name: value[rows] for name, value in self.x.items()}, self.y[rows])
        return Examples(self.x[rows], self.y[rows])

    def shuffled(self, seed: int = 0) -> "Examples":
        return self[torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))]


@dataclass(frozen=True)
class Source:
    """`val` and `test` are new to the network, as far as is known. `options` are for `uq.convert`."""

    net: nn.Module
    train: Examples
    val: Examples
    test: Examples
    options: dict[str, Any] = field(default_factory=dict)

    @torch.no_grad()
    def outputs(self, examples: Examples) -> Tensor:
        parts = []
        for start in range(0, len(examples), 64):
            x = examples[start : start + 64].x
            output = self.net(**x) if isinstance(x, dict) else self.net(x)
            parts.append(getattr(output, "logits", output))
        return torch.cat(parts)


def cached(path: Path, make: Callable[[], T]) -> T:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(make(), path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
    return torch.load(path)


def images(
    folder: Path, side: int, cache: Path, most: int | None = None, classes: list[str] | None = None
) -> Examples:
    """Class folders, in alphabetical order unless `classes` is given, resized and cropped to a square."""

    def read() -> tuple[Tensor, Tensor]:
        names = classes or sorted(path.name for path in folder.iterdir())
        files = sorted(folder.glob("*/*"))
        files = [files[i] for i in np.random.default_rng(0).permutation(len(files))[:most]]
        square = transforms.Compose(
            [
                transforms.Resize(side, transforms.InterpolationMode.BICUBIC),
                transforms.CenterCrop(side),
                transforms.PILToTensor(),
            ]
        )
        pixels = torch.stack([square(Image.open(file).convert("RGB")) for file in files])
        return pixels, torch.tensor([names.index(file.parent.name) for file in files])

    pixels, labels = cached(cache / f"{folder.parent.name}-{folder.name}-{side}-{most}.pt", read)
    return Examples(transforms.Normalize(MEAN, STD)(pixels / 255), labels)


def pacs(data: Path, side: int, cache: Path) -> list[Examples]:
    return [images(data / "pacs" / split, side, cache) for split in ("train", "val", "test")]


def fitted(
    net: nn.Module, train: Examples, epochs: int, lr: float, flips: bool = False, seed: int = 0
) -> dict[str, Tensor]:
    """The weights after AdamW on one cycle, in batches of 32."""
    torch.manual_seed(seed)
    optimizer = torch.optim.AdamW(net.train().parameters(), lr)
    starts = range(0, len(train) - 31, 32)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, epochs * len(starts))
    loss = F.mse_loss if train.y.is_floating_point() else F.cross_entropy
    for epoch in range(epochs):
        examples = train.shuffled(epoch + seed * epochs)
        for start in starts:
            batch = examples[start : start + 32]
            x = torch.where(torch.rand(32, 1, 1, 1) < 0.5, batch.x.flip(3), batch.x) if flips else batch.x
            optimizer.zero_grad()
            loss(net(x), batch.y).backward()
            optimizer.step()
            schedule.step()
    return net.eval().state_dict()


def pacs_resnet18(data: Path, cache: Path) -> Source:
    """timm's ResNet-18, fine-tuned for 4 epochs at 96 pixels."""
    train, val, test = pacs(data, 96, cache)
    torch.manual_seed(0)
    net = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=5)
    net.load_state_dict(cached(cache / "pacs-resnet18.pt", lambda: fitted(net, train, 4, 2e-3, flips=True)))
    return Source(net.eval(), train, val, test, {"example_input": train.x[:2]})


class Probe(nn.Module):
    """A linear head on a transformer's class token."""

    def __init__(self, backbone: nn.Module, classes: int) -> None:
        super().__init__()
        self.backbone, self.head = backbone, nn.Linear(backbone.config.hidden_size, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.backbone(x).pooler_output)


def pacs_dinov2(data: Path, cache: Path) -> Source:
    """DINOv2-small at 56 pixels, as it was published, with a head that is trained on its features."""
    train, val, test = pacs(data, DINO_SIDE, cache)
    backbone = transformers.AutoModel.from_pretrained("facebook/dinov2-small").eval()
    # The network would resize its position embeddings in every pass. This does it once.
    embeddings, patches = backbone.embeddings, (DINO_SIDE // backbone.config.patch_size) ** 2
    tokens = torch.empty(1, 1 + patches, backbone.config.hidden_size)
    positions = embeddings.interpolate_pos_encoding(tokens, DINO_SIDE, DINO_SIDE)
    embeddings.position_embeddings = nn.Parameter(positions.detach().clone())
    torch.manual_seed(0)
    net = Probe(backbone, 5)

    def head() -> dict[str, Tensor]:
        with torch.no_grad():
            features = torch.cat([backbone(x).pooler_output for x in train.x.split(64)])
        return fitted(net.head, Examples(features, train.y), 10, 1e-3)

    net.head.load_state_dict(cached(cache / f"pacs-dinov2-head-{DINO_SIDE}.pt", head))
    return Source(net.eval(), train, val, test, {"example_input": train.x[:2]})


def imagenet_resnet18(data: Path, cache: Path) -> Source:
    """timm's ResNet-18 at 128 pixels. The 500 photographs are split at random, and it has probably seen them."""
    classes = timm.data.ImageNetInfo().label_names()
    photos = images(data / "imagenet-sample", 128, cache, classes=classes)
    net = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    return Source(net, photos[:250], photos[250:350], photos[350:], {"example_input": photos.x[:2]})


def sst2_distilbert(data: Path, cache: Path) -> Source:
    """DistilBERT, as published for SST-2, on the sentences that have at most `TOKENS` tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    net = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT).eval()

    def read(split: str) -> Examples:
        table = pd.read_csv(data / "text" / "sst2" / f"{split}.csv")
        table = table[[len(ids) <= TOKENS for ids in tokenizer(list(table.text)).input_ids]]
        batch = tokenizer(list(table.text), padding="max_length", max_length=TOKENS, return_tensors="pt")
        x = {name: batch[name] for name in ("input_ids", "attention_mask")}
        return Examples(x, torch.tensor([net.config.label2id[y.upper()] for y in table.label])).shuffled()

    train, val, test = map(read, ("train", "val", "test"))
    return Source(net, train, val, test, {"example_input": train[:2].x})


def cifar10_resnet20(data: Path, cache: Path) -> Source:
    """A published checkpoint, which has seen all of `train`."""
    net = cifar_resnet.resnet20()
    state = torch.load(data / "checkpoints" / "resnet20.th", map_location="cpu")["state_dict"]
    net.load_state_dict({name.removeprefix("module."): tensor for name, tensor in state.items()})
    train, val, test = (
        images(data / "cifar10" / split, 32, cache, 2000) for split in ("train", "val", "test")
    )
    return Source(net.eval(), train, val, test, {"example_input": train.x[:2]})


def kin8nm_mlp(data: Path, cache: Path) -> Source:
    """Two hidden layers of 50 units, on the first standard split. Its outputs are standardised targets."""
    table = pd.read_csv(data / "uci" / "kin8nm.csv")
    x, y = (
        torch.tensor(part.to_numpy(), dtype=torch.float32) for part in (table.drop(columns="y"), table[["y"]])
    )
    tested = torch.zeros(len(table), dtype=torch.bool)
    tested[[*map(int, (data / "uci" / "kin8nm.test-rows.txt").read_text().splitlines()[0].split())]] = True
    rows = Examples((x - x[~tested].mean(0)) / x[~tested].std(0), y)
    rest = rows[~tested].shuffled()
    train, val = rest[600:], rest[:600]
    mean, std = train.y.mean().item(), train.y.std().item()
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 50), nn.ReLU(), nn.Linear(50, 50), nn.ReLU(), nn.Linear(50, 1))
    standardised = Examples(train.x, (train.y - mean) / std)
    net.load_state_dict(cached(cache / "kin8nm-mlp.pt", lambda: fitted(net, standardised, 20, 1e-2)))
    options = {"task": "regression", "target_mean": (mean,), "target_std": (std,)}
    return Source(net.eval(), train, val, rows[tested], options)


# The cheapest come first.
SOURCES: dict[str, Callable[[Path, Path], Source]] = {
    "kin8nm-mlp": kin8nm_mlp,
    "cifar10-resnet20": cifar10_resnet20,
    "imagenet-resnet18": imagenet_resnet18,
    "pacs-resnet18": pacs_resnet18,
    "pacs-dinov2": pacs_dinov2,
    "sst2-distilbert": sst2_distilbert,
}
