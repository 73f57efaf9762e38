"""The networks of the benchmark of unfamiliar inputs, each with its familiar and unfamiliar data."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cifar_resnet
import numpy as np
import pandas as pd
import timm
import torch
import transformers
from camvid import CLASSES, Segmenter
from PIL import Image
from real_sources import DISTILBERT, MEAN, STD, cached, pacs_resnet18
from sources import IGNORED, one_cycle
from timm.data import ImageNetInfo
from torch import Tensor, nn
from torchvision import transforms

Batches = list[tuple[Any, Tensor]]
BATCH_SIZE = 25


@dataclass(frozen=True)
class Case:
    """`sets` has train, val, test and the unfamiliar sets. A segmenter's unfamiliar pixels are in `test`."""

    net: nn.Module
    sets: dict[str, Batches]
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def by_pixel(self) -> bool:
        return self.options.get("task") == "segmentation"


def files_in(folder: Path) -> list[Path]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    random.Random(0).shuffle(files)
    return files


def batched(x: Tensor, y: Tensor | None = None, size: int = BATCH_SIZE) -> Batches:
    y = torch.zeros(len(x), dtype=torch.long) if y is None else y
    return list(zip(x.split(size), y.split(size), strict=True))


def images(
    files: list[Path],
    side: int,
    classes: Sequence[str] = (),
    crop: float = 1.0,
    statistics: tuple[Any, Any] = (MEAN, STD),
) -> Batches:
    read = transforms.Compose(
        [
            transforms.Resize(int(side / crop), transforms.InterpolationMode.BICUBIC),
            transforms.CenterCrop(side),
            transforms.ToTensor(),
            transforms.Normalize(*statistics),
        ]
    )
    labels = torch.tensor([classes.index(file.parent.name) for file in files]) if classes else None
    return batched(torch.stack([read(Image.open(file).convert("RGB")) for file in files]), labels)


def splits(folder: Path, side: int, most: int | None = None) -> dict[str, Batches]:
    classes = sorted(path.name for path in (folder / "train").iterdir())
    return {name: images(files_in(folder / name)[:most], side, classes) for name in ("train", "val", "test")}


def resnet20(data: Path, cache: Path) -> Case:
    net = cifar_resnet.resnet20()
    weights = torch.load(data / "checkpoints/resnet20.th", map_location="cpu")["state_dict"]
    net.load_state_dict({name.removeprefix("module."): tensor for name, tensor in weights.items()})
    generator, normalise = torch.Generator().manual_seed(0), transforms.Normalize(MEAN, STD)
    unfamiliar = {
        "CIFAR-100": images(files_in(data / "cifar10/ood-cifar100"), 32),
        "textures": images(files_in(data / "textures"), 32),
        "fashion": images(files_in(data / "cifar10/ood-fashion"), 32),
        "random pixels": batched(normalise(torch.rand(300, 3, 32, 32, generator=generator))),
        "flat colours": batched(
            normalise(torch.rand(300, 3, 1, 1, generator=generator).repeat(1, 1, 32, 32))
        ),
    }
    return Case(net.eval(), splits(data / "cifar10", 32, most=10_000) | unfamiliar)


def pacs(data: Path, cache: Path) -> Case:
    unfamiliar = {
        "new classes": images(files_in(data / "pacs/ood-new-classes"), 96),
        "textures": images(files_in(data / "textures"), 96),
    }
    return Case(pacs_resnet18(data, cache).net, splits(data / "pacs", 96) | unfamiliar)


def distilbert(data: Path, cache: Path) -> Case:
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILBERT)

    def texts(name: str) -> Batches:
        """Texts of like length share a batch, to save padding. The batches come in random order."""
        table = pd.read_csv(data / f"text/sst2/{name}.csv").sample(frac=1, random_state=0)[:2000]
        table = table.sort_values("text", key=lambda column: column.str.len(), kind="stable")
        labels = torch.tensor([label == "positive" for label in table.get("label", table["text"])]).long()
        tokens = tokenizer(list(table["text"]), padding=True, return_tensors="pt")
        batches = []
        for rows in torch.arange(len(table)).split(BATCH_SIZE):
            length = tokens["attention_mask"][rows].sum(1).max()
            batches.append(
                ({k: tokens[k][rows, :length] for k in ("input_ids", "attention_mask")}, labels[rows])
            )
        random.Random(0).shuffle(batches)
        return batches

    sets = {name: texts(name) for name in ("train", "val", "test")}
    sets |= {name: texts(f"ood-{name}") for name in ("requests", "science")}
    return Case(transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT).eval(), sets)


def imagenet(net: nn.Module, data: Path, **settings: Any) -> Case:
    """The sample has one image of each class, so no two of its parts share a class."""
    files, classes = files_in(data / "imagenet-sample"), ImageNetInfo().label_names()
    parts = {"train": files[:200], "val": files[200:300], "test": files[300:]}
    sets = {name: images(part, 224, classes, **settings) for name, part in parts.items()}
    return Case(net.eval(), sets | {"textures": images(files_in(data / "textures")[:150], 224, **settings)})


def resnet50(data: Path, cache: Path) -> Case:
    return imagenet(timm.create_model("resnet50.a1_in1k", pretrained=True), data, crop=0.95)


def vit(data: Path, cache: Path) -> Case:
    net = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return imagenet(net, data, statistics=(0.5, 0.5))


def camvid(data: Path, cache: Path) -> Case:
    """Pedestrians and cyclists are ignored in train and val. In test they keep their labels, 9 and 10."""
    read = transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    sets = {}
    for name in ("train", "val", "test"):
        files = files_in(data / "camvid" / name / "images")
        masks = {path.stem: path for path in files_in(data / "camvid" / name / "masks")}
        y = torch.tensor(np.stack([Image.open(masks[file.stem]) for file in files])).long()
        y[y >= CLASSES + 2 * (name == "test")] = IGNORED
        sets[name] = batched(torch.stack([read(Image.open(file).convert("RGB")) for file in files]), y, 8)
    torch.manual_seed(0)
    net = Segmenter()
    net.load_state_dict(cached(cache / "camvid-segmenter.pt", lambda: trained(net, sets["train"], epochs=4)))
    return Case(net.eval(), sets, {"task": "segmentation"})


def trained(net: nn.Module, batches: Batches, epochs: int, lr: float = 3e-3) -> dict[str, Tensor]:
    """With flips."""
    order = random.Random(0)
    shuffled = (batch for _ in range(epochs) for batch in order.sample(batches, len(batches)))
    flipped = ((x.flip(-1), y.flip(-1)) if order.random() < 0.5 else (x, y) for x, y in shuffled)
    return one_cycle(net, flipped, epochs * len(batches), lr)


CASES: dict[str, Callable[[Path, Path], Case]] = {
    "ResNet-20": resnet20,
    "ResNet-18 on PACS": pacs,
    "DistilBERT": distilbert,
    "ResNet-50": resnet50,
    "ViT-B/16": vit,
    "CamVid": camvid,
}
