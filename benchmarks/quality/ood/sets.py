"""The networks of the benchmark of unfamiliar inputs, each with its familiar and unfamiliar data."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import transformers
from torch import Tensor, nn
from torchvision import transforms

import uqconvert as uq
from benchmarks.cases import cifar10, imagenet, text
from benchmarks.cases.camvid import batches as camvid_batches
from benchmarks.cases.camvid import quickly_trained
from benchmarks.cases.examples import Batches
from benchmarks.cases.images import MEAN, STD, files_in, square_pixels
from benchmarks.cases.pacs import DINO, SIDE, resnet18_source
from uqconvert.checkpoints.sources import load_source
from uqconvert.extend import Data
from uqconvert.model.loop import inputs_of
from uqconvert.model.opening import open_for, open_unlabelled
from uqconvert.training.probing import fit_head

BATCH_SIZE, FAMILIAR = 25, ("train", "val", "test")


@dataclass(frozen=True)
class Case:
    """`sets` has train, val, test and the unfamiliar sets. A segmenter's unfamiliar pixels are in `test`."""

    model: uq.UncertainModel
    sets: dict[str, Any]


def of_source(net: nn.Module, sets: dict[str, Batches], **options: Any) -> Case:
    return Case(uq.convert(net, "source", example_input=sets["val"][0][0], **options), sets)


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
    labels = torch.tensor([classes.index(file.parent.name) for file in files]) if classes else None
    return batched(transforms.Normalize(*statistics)(square_pixels(files, side, crop) / 255), labels)


def splits(folder: Path, side: int, most: int | None = None) -> dict[str, Batches]:
    classes = sorted(path.name for path in (folder / "train").iterdir())
    return {name: images(files_in(folder / name)[:most], side, classes) for name in ("train", "val", "test")}


def resnet20(data: Path, cache: Path) -> Case:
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
    return of_source(cifar10.resnet(data), splits(data / "cifar10", 32, most=10_000) | unfamiliar)


def pacs(data: Path, cache: Path) -> Case:
    unfamiliar = {
        "new classes": images(files_in(data / "pacs/ood-new-classes"), SIDE),
        "textures": images(files_in(data / "textures"), SIDE),
    }
    return of_source(resnet18_source(data, cache).net, splits(data / "pacs", SIDE) | unfamiliar)


def distilbert(data: Path, cache: Path) -> Case:
    tokenizer = transformers.AutoTokenizer.from_pretrained(text.DISTILBERT)

    def texts(name: str) -> Batches:
        """Texts of like length share a batch, to save padding. The batches come in random order."""
        table = text.sst2(data, name).sample(frac=1, random_state=0)[:2000]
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
    return of_source(text.distilbert(), sets)


def on_imagenet(net: nn.Module, data: Path, **settings: Any) -> Case:
    """The sample has one image of each class, so no two of its parts share a class."""
    files, classes = files_in(data / "imagenet-sample"), imagenet.class_names()
    fifth = len(files) // 5
    parts = {"train": files[: 2 * fifth], "val": files[2 * fifth : 3 * fifth], "test": files[3 * fifth :]}
    sets = {name: images(part, imagenet.SIDE, classes, **settings) for name, part in parts.items()}
    return of_source(
        net.eval(), sets | {"textures": images(files_in(data / "textures")[:150], imagenet.SIDE, **settings)}
    )


def resnet50(data: Path, cache: Path) -> Case:
    return on_imagenet(imagenet.resnet50(), data, crop=0.95)


def vit(data: Path, cache: Path) -> Case:
    net = transformers.AutoModelForImageClassification.from_pretrained(imagenet.VIT)
    return on_imagenet(net, data, statistics=(0.5, 0.5))


def camvid(data: Path, cache: Path) -> Case:
    """Pedestrians and cyclists are ignored in train and val. In test they keep their labels, 9 and 10."""
    sets = {name: camvid_batches(data, name) for name in ("train", "val", "test")}
    return of_source(quickly_trained(data, cache), sets, task="segmentation")


def some(data: Data, count: int) -> Data:
    return data.take(torch.randperm(data.size or 0, generator=torch.Generator().manual_seed(0))[:count])


def tagger(data: Path, cache: Path) -> Case:
    model = uq.convert(load_source(f"hf-hub:{text.BERT_NER}").net, "source")
    sizes = zip(FAMILIAR, (600, 500, 500), strict=True)
    sets = {name: some(open_for(model, data / f"text/conll/{name}.conll"), size) for name, size in sizes}
    for name in ("science", "requests"):
        sets[name] = some(open_unlabelled(model, data / f"text/sst2/ood-{name}.csv"), 150)
    return Case(model, sets)


def minilm_probe(data: Path, cache: Path) -> Case:
    """A logistic regression on the frozen encoder, from 10 examples of each intent."""
    train, val, test, other = (
        pd.read_csv(data / f"text/clinc/{name}.csv").sample(frac=1, random_state=0)
        for name in (*FAMILIAR, "ood")
    )
    names, net = sorted(set(train.label)), load_source(f"hf-hub:{text.MINILM}").net
    model = uq.convert(net, "source", num_classes=len(names), class_names=names)
    tables = train.groupby("label").head(10), val[:1500], test[:2000]
    sets = {name: open_for(model, table) for name, table in zip(FAMILIAR, tables, strict=True)}
    fit_head(model, inputs_of(model, sets["train"]), "")
    model.update(fit=replace(model.fitted, untrained_head=False))
    return Case(model, sets | {"out-of-scope requests": open_unlabelled(model, list(other.text[:500]))})


def duo(data: Path, cache: Path) -> Case:
    folder, net = data / "cifar10", cifar10.resnet(data)
    classes, sizes = sorted(path.name for path in (folder / "train").iterdir()), (1500, 600, 800)
    sets = {
        name: images(files_in(folder / name)[:size], 32, classes)
        for name, size in zip(FAMILIAR, sizes, strict=True)
    }
    model = uq.convert(net, "duo", partner=f"hf-hub:{DINO}", preprocessing=cifar10.PREPROCESSING)
    uq.finetune(model, sets["train"], progress=False)
    return Case(model, sets | {"CIFAR-100": images(files_in(folder / "ood-cifar100")[:400], 32)})


CASES: dict[str, Callable[[Path, Path], Case]] = {
    "ResNet-20": resnet20,
    "ResNet-18 on PACS": pacs,
    "DistilBERT": distilbert,
    "ResNet-50": resnet50,
    "ViT-B/16": vit,
    "CamVid": camvid,
}
# These are not in the table's mean.
FURTHER_CASES: dict[str, Callable[[Path, Path], Case]] = {
    "BERT tagger": tagger,
    "MiniLM probe": minilm_probe,
    "ResNet-20 and DINOv2-small": duo,
}
