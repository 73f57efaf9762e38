"""What one request costs beside the bare network: a call with its decisions, and a whole `predict` command.

DATA holds text/{clinc,sst2} and imagenet-sample. The contestants take turns, and the figures are processor time.
"""

import argparse
import compileall
import copy
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import uqconvert as uq
from benchmarks.cases import imagenet, text
from benchmarks.harness import processes
from benchmarks.harness.tables import print_table
from benchmarks.harness.timing import seconds_of

CALLS = {"MiniLM": 100, "DistilBERT": 30, "MLP": 500}
# The models only have to make every decision. How well they do changes no timing.
EXAMPLES_PER_INTENT, SENTENCES, PHOTOS, MAX_ERROR = 2, 120, 60, 0.2
TEXT_SCRIPT = """
import sys, torch, transformers
from safetensors.torch import load_file
folder, texts = sys.argv[1:]
net, head = transformers.AutoModel.from_pretrained(folder), load_file(folder + "/head.safetensors")
batch = transformers.AutoTokenizer.from_pretrained(folder)(open(texts).read(), return_tensors="pt")
with torch.no_grad():
    print(torch.nn.functional.linear(net(**batch)[0].mean(1), **head).softmax(1).max(1))
"""
IMAGE_SCRIPT = """
import sys, timm, torch
from PIL import Image
from safetensors.torch import load_file
name, weights, photo = sys.argv[1:]
net = timm.create_model(name).eval()
net.load_state_dict(load_file(weights))
prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
with torch.no_grad():
    print(net(prepare(Image.open(photo).convert("RGB"))[None]).softmax(1).max(1))
"""
Race = tuple[str, Callable[[Any], Any], Callable[[Any], Any], Sequence[Any]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=3, help="Runs of each command. 0 times only the calls.")


def script(code: str, *words: object) -> None:
    subprocess.run([sys.executable, "-c", code, *map(str, words)], check=True, capture_output=True)


def with_children() -> float:
    return time.process_time() + os.times().children_user + os.times().children_system


def row_of(race: Race, clock: Callable[[], float], unit: float) -> list[str]:
    """The ratio is the median over the turns, since the inputs differ in length."""
    name, theirs, ours, turns = race
    pairs = [[seconds_of(partial(work, turn), clock) for work in (theirs, ours)] for turn in turns]
    medians = (f"{statistics.median(column) / unit:.2f}" for column in zip(*pairs, strict=True))
    return [name, *medians, f"{statistics.median(now / then for then, now in pairs):.2f}"]


def minilm(data: Path) -> uq.UncertainModel:
    train, val = (
        pd.read_csv(data / f"text/clinc/{split}.csv").groupby("label").head(EXAMPLES_PER_INTENT)
        for split in ("train", "val")
    )
    encoder = transformers.AutoModel.from_pretrained(text.MINILM)
    model = uq.convert(encoder, "source", num_classes=train.label.nunique())
    return uq.calibrate(uq.finetune(model, train, 1, progress=False), val, max_error=MAX_ERROR)


def text_races(name: str, model: uq.UncertainModel, published: str, file: Path) -> Iterator[Race]:
    net, tokenizer = copy.deepcopy(model.sampler.net), transformers.AutoTokenizer.from_pretrained(published)
    texts = list(pd.read_csv(file).text.sample(frac=1, random_state=0)[: CALLS[name]])
    yield f"{name}, from token ids", lambda x: net(**x), model.predict, list(map(model.preprocess, texts))
    yield (
        f"{name}, from text",
        lambda each: net(**tokenizer(each, return_tensors="pt")),
        lambda each: model.predict(model.preprocess(each)),
        texts,
    )


def call_races(data: Path, intents: uq.UncertainModel) -> Iterator[Race]:
    yield from text_races("MiniLM", intents, text.MINILM, data / "text/clinc/test.csv")
    model = uq.convert(text.distilbert(), "source")
    uq.calibrate(model, text.sst2(data, "val")[:SENTENCES], max_error=MAX_ERROR)
    yield from text_races("DistilBERT", model, text.DISTILBERT, data / "text/sst2/test.csv")
    net, x = (
        nn.Sequential(nn.Linear(13, 50), nn.ReLU(), nn.Linear(50, 3)).eval(),
        torch.randn(CALLS["MLP"], 13),
    )
    model = uq.calibrate(uq.convert(net, "source"), (x, net(x).argmax(1)), max_error=MAX_ERROR)
    yield "MLP of 13-50-3", net, model.predict, x.split(1)


def command_races(data: Path, intents: uq.UncertainModel, folder: Path, rounds: int) -> Iterator[Race]:
    def race(name: str, model: uq.UncertainModel, given: Path, *baseline: Any) -> Race:
        uq.save(model, file := folder / f"{name}.safetensors")
        return (
            name,
            lambda _: script(*baseline, given),
            lambda _: processes.command("predict", file, given, "--device", "cpu"),
            range(rounds),
        )

    # pip has done this for the other libraries.
    compileall.compile_dir(Path(uq.__file__).parent, quiet=1)
    for kind in (transformers.AutoModel, transformers.AutoTokenizer):
        kind.from_pretrained(text.MINILM).save_pretrained(folder)
    save_file(intents.sampler.net.classifier.state_dict(), folder / "head.safetensors")
    (request := folder / "request.txt").write_text(pd.read_csv(data / "text/clinc/test.csv").text[0])
    yield race("MiniLM", intents, request, TEXT_SCRIPT, folder)

    net, photos = imagenet.resnet18(), sorted((data / "imagenet-sample").glob("*/*"))[:PHOTOS]
    save_file(net.state_dict(), weights := folder / "weights.safetensors")
    model = uq.convert(net, "source")
    labels = torch.tensor([imagenet.class_names().index(photo.parent.name) for photo in photos])
    uq.calibrate(model, (torch.stack([*map(model.preprocess, photos)]), labels), max_error=MAX_ERROR)
    yield race("ResNet-18", model, photos[0], IMAGE_SCRIPT, imagenet.RESNET18, weights)


def run(arguments: argparse.Namespace) -> None:
    with (
        warnings.catch_warnings(action="ignore", category=uq.UQWarning),
        tempfile.TemporaryDirectory() as folder,
    ):
        intents = minilm(arguments.data)
        calls = list(call_races(arguments.data, intents))
        with torch.no_grad():
            rows = (row_of(race, time.process_time, 1e-3) for race in calls)
            print_table(
                ["One input with its decisions", "Bare network (ms)", "uqconvert (ms)", "Ratio"], rows
            )
        if arguments.rounds:
            print()
            commands = command_races(arguments.data, intents, Path(folder), arguments.rounds)
            rows = (row_of(race, with_children, 1) for race in commands)
            print_table(["One `predict` command", "Short script (s)", "uqconvert (s)", "Ratio"], rows)
