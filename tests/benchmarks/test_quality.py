"""The benchmarks of quality. In the generated images a class is a colour, and a tenth of the labels are wrong."""

from dataclasses import replace
from functools import partial

import pytest

import uqconvert as uq
from benchmarks.cases import pacs
from benchmarks.harness import processes
from benchmarks.harness.optional import installed
from benchmarks.quality import defaults, text, uci
from tests.benchmarks.generated import MASK_SIZE


@pytest.fixture(autouse=True)
def small_images(smaller):
    smaller("cases.pacs", SIDE=32, PREPROCESSING=pacs.PREPROCESSING | {"input_size": 32})


def test_beyond_temperature(benchmark, data, sources):
    parts = ("pacs-duo", "pacs-lora", "clinc-lora")
    duo, images, texts = benchmark(
        "beyond-temperature",
        data,
        "--seeds",
        1,
        "--sources",
        sources,
        "--parts",
        *parts,
        "--tune",
        "({}, {'epochs': 1})",
    )
    assert duo.names[2:] == ["three fine-tunes, joined", "`duo`", "its partner alone"]
    assert duo["source"]["Accuracy"] == duo["source + temperature"]["Accuracy"]
    assert duo["`duo`"]["Accuracy"].number > 50
    for table in (images, texts):
        assert table["source (a linear probe)"]["NLL"] != table["`lora-ensemble`"]["NLL"]


def test_beyond_temperature_with_views(benchmark, data):
    (table,) = benchmark("beyond-temperature", data, "--seeds", 1, "--parts", "resnet20")
    assert len(table) == 7 and all(row["Accuracy"].number > 60 for row in list(table)[:6])


def test_camvid(benchmark, data, smaller):
    from benchmarks.quality.camvid import PREPROCESSING

    smaller("quality.camvid", EPOCHS=8, PREPROCESSING=PREPROCESSING | {"input_size": (3, *MASK_SIZE)})
    (table,) = benchmark("camvid", data, "--methods", "batch-ensemble")
    assert table["source"]["mIoU"] == table["source + temperature"]["mIoU"]
    assert table["source"]["NLL"] != table["source + temperature"]["NLL"]
    assert table["batch-ensemble"]["mIoU"].number > 15 and table["batch-ensemble"]["AUROC of MI"].number > 0


def test_cifar10(benchmark, data, smaller, monkeypatch):
    # Importing the control registers it, and other tests list the methods.
    monkeypatch.setattr("uqconvert.methods._REGISTERED", {})
    from benchmarks.quality.cifar10 import ROWS

    control = "weight noise (control)"
    smaller(
        "quality.cifar10", ROWS={control: ROWS[control], "mcbn": ROWS["mcbn"]}, LEADERS=("mcbn",), SEEDS=2
    )
    methods, shifted, seeds = benchmark("cifar10", data)
    assert methods["source"]["Accuracy"].number > 60 and methods[control]["MI"].number > 0
    assert (
        shifted["source + temperature"]["NLL on JPEG"].number > shifted["source + temperature"]["NLL"].number
    )
    assert "±" in seeds["mcbn"]["NLL"]


def test_decisions(benchmark, data, smaller):
    smaller("quality.decisions", SPLITS=10, SETTINGS=((500, 0.01), (500, 0.5)), HALVINGS=2)
    shift, rates, pixels = benchmark("decisions", data)
    assert shift["test"]["Errors of all answers"].number < shift["test-jpeg"]["Errors of all answers"].number
    assert shift["test"]["Flagged"].number < 30 and shift["test"]["Coverage"].number > 70
    assert rates[1]["Mean share accepted"].number > max(30, rates[0]["Mean share accepted"].number)
    assert pixels[2]["Pixels missed"].number < pixels[0]["Pixels missed"].number <= 12


def test_defaults(benchmark, data, sources, smaller):
    smaller("cases.uci", VALIDATION_ROWS=100)
    options, tried = (data, "--sizes", "little", "--sources", sources), ("kin8nm-mlp", "cifar10-resnet20")
    benchmark("defaults", *options, "--models", *tried, "--methods", "laplace")
    # The second run adds the other sources' own scores to what the first has kept.
    table, _ = benchmark("defaults", *options, "--methods")
    assert list(table[0])[1:] == list(defaults.SOURCES)
    assert tuple(name for name in defaults.SOURCES if " / " in table["`laplace`"][name]) == tried
    assert table["`vi`"]["kin8nm-mlp"] == "not run" and table["source"]["kin8nm-mlp"].number < 0


def test_imagenet(benchmark, data, smaller, monkeypatch):
    smaller("quality.imagenet", EPOCHS=0, IMAGES_FOR_ROUNDING=4)
    monkeypatch.setattr(
        processes, "command", lambda *words, run=processes.command: run(*words, "--input-size", 32)
    )
    (table,) = benchmark("imagenet", data)
    assert table["abnn, float32"]["NLL"].number == pytest.approx(table["source"]["NLL"].number, rel=0.1)
    assert "Rounding alone gives" in benchmark.printed


def test_moments(benchmark, data, smaller):
    smaller("quality.moments", DRAWS=100)
    options = ("resnet20", "--placements", "head", "--images", 8)
    ((fidelity,),), ((cost,),) = (benchmark("moments", data, each, *options) for each in ("fidelity", "cost"))
    # Before a linear head, the moments are exact.
    assert fidelity["Uncorrected ratio"].number == pytest.approx(1, abs=0.1)
    assert cost["Ratio"].number > 0


def test_monitoring(benchmark, data, sources, smaller):
    smaller("quality.monitoring", INPUTS=20, REPEATS=10, TEXTURES=10, PLANTED=10, MAX_ERROR=0.4)
    drift, ranked, (old, new) = benchmark("monitoring", data, "--sources", sources)
    assert drift["ResNet-20, `test`"]["Called drifted"].number < 50
    assert drift["ResNet-20, `test-jpeg`"]["Called drifted"].number > 50
    assert ranked["`rank`"]["Second copies"].number <= ranked["The highest entropy"]["Second copies"].number
    assert old["Other images"] == new["Other images"] and old["Wrong of all"] == new["Wrong of all"]
    assert new["Promise"] != "broken" and "labelled inputs, drawn at random" in benchmark.printed


def test_ood(benchmark, data, sources, smaller, monkeypatch):
    if peers := installed("pytorch_ood.detector"):
        # Its default is more neighbours than there are examples here.
        monkeypatch.setattr(peers, "KNN", partial(peers.KNN, k=5))
    smaller("quality.ood", FALSE_ALARM=0.1)
    smaller("quality.ood.features", GRID=(MASK_SIZE[0] // 4, MASK_SIZE[1] // 4))
    options = data, "--sources", sources, "--cases"
    benchmark("ood", *options, "ResNet-18 on PACS", "ResNet-50")
    others = "DistilBERT", "CamVid", "BERT tagger", "MiniLM probe", "ResNet-20 and DINOv2-small"
    caught, further, stored = benchmark("ood", *options, *others, "--steps", "detectors")
    assert (
        caught["ResNet-18 on PACS: textures"]["`auto`"].number > 90
        and "CamVid: unseen pixels" in caught.names
    )
    assert len(further) == 4 and further["ResNet-20 and DINOv2-small: CIFAR-100"]["`auto`"].number > 90
    assert ("pytorch-ood kNN" in caught[0]) == bool(peers)
    assert (
        stored["ResNet-18 on PACS"]["False alarms"].number < 30 and "multiplies the time" in benchmark.printed
    )


def test_ood_tables(benchmark, data, smaller):
    smaller("quality.ood_tables", STEPS=10)
    (table,) = benchmark("ood-tables", data)
    # The columns have two degrees of freedom, so shuffled rows lie far from all others.
    assert table.names == ["kin8nm", "yacht", "Mean"] and table["Mean"]["Shuffled: auto"].number > 50


def test_text(benchmark, data, smaller):
    cases = text.CASES
    smaller(
        "quality.text",
        CASES={
            "sst2": replace(cases["sst2"], methods=text.LAPLACE),
            "clinc": replace(cases["clinc"], methods={}, new_head=2),
            "conll": replace(cases["conll"], methods={}),
        },
    )
    sst2, clinc, conll = benchmark("text", data)
    for table in (sst2, clinc, conll):
        assert table["source"]["Accuracy"] == table["source + temperature"]["Accuracy"]
        assert not table["source"]["Flagged"] and table["source + temperature"]["Flagged"].number < 30
    assert sst2["laplace"]["ood-requests caught (AUROC)"].number > sst2["laplace"]["Flagged"].number
    assert 0 < conll["source"]["Entity F1"].number < 100


def test_span(benchmark, data, smaller):
    smaller("quality.span", MAX_ERROR=0.3, SPLITS=3, TRAINING=16, VALIDATION=12, TEST=12, METHODS=("tradi",))
    scores, figures, cost, declining, methods = benchmark("span", data)
    assert scores["source"]["Right"] == scores["source + temperature"]["Right"]
    assert figures["Splits that break the promise"]["Value"].number == 0 and cost[0]["Ratio"].number > 0
    assert declining["unanswerable"]["Right"] == declining["unanswerable"]["No answer given"]
    assert methods.names == ["source", "source + temperature", "tradi"]


def test_transfer(benchmark, data, smaller, monkeypatch):
    smaller(
        "cases.transfer",
        TRAINING_IMAGES=40,
        BATCH_SIZE=20,
        VALIDATION_IMAGES=60,
        PREPROCESSING=pacs.PREPROCESSING,
    )
    monkeypatch.setattr(uq, "compare", partial(uq.compare, methods=["source"], views=False))
    ranking, on_test = benchmark("transfer", data)
    assert {"source", "source + temperature"} == set(ranking.names) and on_test["source"][
        "Accuracy"
    ].number > 20
    (versions,) = benchmark("against-release", processes.ROOT, "--compare", data)
    assert versions["now"]["Accuracy"].number > 0.2 and versions.names == ["now", "release"]


def test_uci(benchmark, data, smaller):
    sets = {"yacht": uci.Training(10, 64, 0.02)}
    smaller("quality.uci", SETS=sets, RATES=(0.01, 0.5), DRAWS=500, DRAWS_FOR_TAU=50)
    (rmse,), (nll,), (times,) = benchmark("uci", data)
    assert rmse["MC"].number < 0.3 and rmse["MP"].number == pytest.approx(rmse["MC"].number, abs=0.02)
    assert nll["MP"].number < 0.5 and (times["Splits"], times["Drop rate"]) == ("2", "0.01")
