"""Runs a benchmark in this process, on generated data and tiny networks, and reads its tables."""

import io
import re
from contextlib import nullcontext, redirect_stdout
from itertools import groupby

import pytest
import timm
import torch
from text_models import read_offline

from benchmarks.__main__ import main
from benchmarks.cases import cifar10, imagenet
from benchmarks.harness import processes
from tests.benchmarks import generated
from uqconvert.cli.main import main as uqconvert


class Cell(str):
    @property
    def number(self):
        """The first one that it holds."""
        return float(re.search(r"-?\d[\d,]*\.?\d*(e[-+]\d+)?", self)[0].replace(",", ""))


class Table(list):
    """Rows, as dicts by their headings. A text finds the first row that starts with it."""

    def __getitem__(self, key):
        return super().__getitem__(key) if isinstance(key, int) else self[self.names.index(key)]

    @property
    def names(self):
        return [next(iter(row.values())) for row in self]


def tables_in(printed):
    found = []
    for is_table, lines in groupby(printed.splitlines(), lambda line: line.startswith("|")):
        if is_table:
            header, _, *rows = ([Cell(each.strip()) for each in line.split("|")[1:-1]] for line in lines)
            found.append(Table(dict(zip(header, row, strict=True)) for row in rows))
    return found


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return generated.data_folder(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def hub(tmp_path_factory):
    return generated.hub_cache(tmp_path_factory.mktemp("hub"))


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    """The benchmarks share the networks that they train."""
    return tmp_path_factory.mktemp("sources")


def tiny_model(name, pretrained=False, create=timm.create_model, **options):
    """The same weights at each call, as a published model has."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if name.startswith("vit_"):
            return create("test_vit", img_size=32, depth=2)
        return create(
            "test_resnet", pretrained_cfg_overlay={"input_size": (3, 32, 32)}, zero_init_last=False, **options
        )


def command_here(*words, **variables):
    with redirect_stdout(io.StringIO()) as printed, pytest.raises(SystemExit) as stop:
        uqconvert(list(map(str, words)))
    assert not stop.value.code
    return printed.getvalue()


@pytest.fixture
def benchmark(hub, tmp_path, monkeypatch, capsys, few_resamples):
    """Gives the tables that `python -m benchmarks WORDS` prints. All that it printed is in `.printed`."""
    monkeypatch.chdir(tmp_path)
    read_offline(monkeypatch, hub)
    create = timm.create_model
    stands_in = (imagenet.RESNET18, imagenet.RESNET50, "vit_small_patch16_224")
    monkeypatch.setattr(
        timm,
        "create_model",
        lambda name, *a, **o: (tiny_model if name in stands_in else create)(name, *a, **o),
    )
    monkeypatch.setattr(imagenet, "SIDE", 32)
    monkeypatch.setattr(imagenet, "SMALL_SIDE", 32)
    monkeypatch.setattr(cifar10, "CifarResNet", generated.shallow_resnet)
    # A new process would spend longer on its imports than the benchmark does on its work.
    monkeypatch.setattr(processes, "command", command_here)
    monkeypatch.setattr(processes, "worker", lambda function, tree=None: nullcontext(function))

    def run(*words):
        torch.manual_seed(0)
        main(list(map(str, words)))
        run.printed = capsys.readouterr().out
        return tables_in(run.printed)

    return run


@pytest.fixture
def smaller(monkeypatch):
    """Sets a module's constants."""

    def change(module, **values):
        for name, value in values.items():
            monkeypatch.setattr(f"benchmarks.{module}.{name}", value)

    return change
