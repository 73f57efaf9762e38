"""ABNN beside its peer, and the counts of what a call dispatches."""

import torch

from benchmarks.harness.counting import Counts, counted


def test_abnn(benchmark, data):
    (table,) = benchmark("abnn", data, "--depths", 20, "--seeds", 0, 1, "--rows", "uqconvert", "--images", 40)
    assert table.names == ["source", "source + temperature", "uqconvert"]
    assert "±" in table["uqconvert"]["NLL"] and table["uqconvert"]["Accuracy"].number > 60
    published = [table[name]["Mean AUROC, as published"] for name in table.names[:2]]
    assert published[0] == published[1] and table["source"]["NLL"] != table["source + temperature"]["NLL"]


def test_operators(benchmark):
    (table,) = benchmark("operators", "--methods", "source", "abnn")
    bare, source, deciding, abnn = (row["Operators"].number for row in table)
    assert 0 < bare < abnn and source < deciding and table["the bare network"]["Waits"] == "0"


def test_reads_count_as_waits_and_moves_as_copies():
    x = torch.arange(4.0)
    assert counted(lambda: (x * 2).sum().item(), x.device) == Counts(3, 0, 1)
    assert counted(lambda: x[x > 1], x.device) == Counts(2, 0, 1)
    assert counted(lambda: (x.to("meta"), x.to("meta", non_blocking=True), x.double()), x.device) == Counts(
        3, 2, 1, 32
    )
