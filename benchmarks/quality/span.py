"""Extractive question answering: the promise, the confidences, unanswerable questions, and whether draws help.

DATA holds qa/{val,test,unanswerable}.jsonl. Scores are kept in --results, so a second run takes seconds.
"""

import argparse
import json
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import uqconvert as uq
from benchmarks.harness.predictions import judged
from benchmarks.harness.results import cached
from benchmarks.harness.splits import over_splits
from benchmarks.harness.tables import print_table, share
from benchmarks.harness.timing import median_seconds, seconds_of
from uqconvert.checkpoints.pretrained import from_hub
from uqconvert.decisions.guarantees import Guarantees
from uqconvert.decisions.scores import Scores
from uqconvert.metrics import auroc
from uqconvert.model.opening import open_for

MODEL, DECLINING = "distilbert/distilbert-base-cased-distilled-squad", "deepset/tinyroberta-squad2"
METHODS = ("mc-dropout", "abnn", "batch-ensemble", "lora-ensemble", "tradi")
MAX_ERROR, SPLITS, DRAWS = 0.1, 200, 4
# For the methods, which take several passes for each question.
TRAINING, VALIDATION, TEST = 48, 48, 192
PARTS = ("promise", "cost", "declining", "methods")


def rows_of(data: Path, name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (data / "qa" / f"{name}.jsonl").read_text("utf-8").splitlines()]


def scored(model: uq.UncertainModel, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """The fields of `Scores` in the rows' order, with the decisions, and the metrics before and after the temperature."""
    data, names = open_for(model, rows, "test"), sorted({row["group"] for row in rows})
    found, measures, declined = judged(model, data, lambda prediction: [not text for text in prediction.text])
    return {
        "scores": vars(replace(found, group=torch.tensor([names.index(row["group"]) for row in rows]))),
        "accepted": model.policy.decide(found).accepted,
        "declined": torch.tensor(declined),
        "metrics": [each.summary() for each in measures],
    }


def figures(metrics: dict[str, float]) -> list[str]:
    names = ("nll", "ece", "confidence_auroc", "word_auroc")
    return [f"{metrics['accuracy']:.1%}", *(f"{metrics[name]:.3f}" for name in names)]


HEADER = ["Model", "Right", "NLL", "ECE", "Error AUROC", "Word AUROC"]


def calibrated_scores(data: Path, name: str, sets: tuple[str, ...]) -> dict[str, Any]:
    model = uq.convert(from_hub(name), "source")
    uq.calibrate(model, data / "qa/val.jsonl", max_error=MAX_ERROR, groups="group")
    found = {each: scored(model, rows_of(data, each)) for each in sets}
    return found | {"tunes_little": model.policy.guarantees.tunes_little}


def promise(data: Path, results: Path) -> None:
    found = cached(results / "span.pt", partial(calibrated_scores, data, MODEL, ("test", "unanswerable")))
    test, unanswerable = found["test"], found["unanswerable"]
    pool, other = Scores(**test["scores"]), Scores(**unanswerable["scores"])
    print_table(
        HEADER,
        [[n, *figures(m)] for n, m in zip(("source", "source + temperature"), test["metrics"], strict=True)],
    )
    asked = Guarantees(max_error=MAX_ERROR, coverage=None, tunes_little=found["tunes_little"])
    paragraphs = len({row["group"] for row in rows_of(data, "val")})
    shares, losses = over_splits(pool, paragraphs, asked, SPLITS)
    is_other = torch.arange(len(pool) + len(other)) >= len(pool)
    print()
    print_table(
        ["Figure", "Value"],
        [
            ["Accepted of `test`", share(test["accepted"])],
            ["Wrong of those", share(pool.loss[test["accepted"]])],
            [f"Accepted, as the mean of {SPLITS} splits", share(shares)],
            ["Splits that break the promise", share(losses > MAX_ERROR)],
            ["Accepted of the unanswerable questions", share(unanswerable["accepted"])],
            ["AUROC for those", f"{auroc(torch.cat([pool.uncertainty, other.uncertainty]), is_other):.3f}"],
            *(
                [f"Error AUROC of `{name}`", f"{auroc(each, ~pool.loss):.3f}"]
                for name, each in pool.confidence.items()
            ),
        ],
    )


def cost(data: Path, results: Path) -> None:
    # The plain network reads one window.
    rows, net = (
        [row for row in rows_of(data, "test") if len(row["context"]) < 1000][:8],
        from_hub(MODEL).eval(),
    )
    model = uq.calibrate(uq.convert(net, "source"), rows_of(data, "val")[:80], max_error=0.3)
    work = {
        "plain": lambda: net(**model.preprocess(rows)),
        "ours": lambda: model.predict(model.preprocess(rows)),
    }
    seconds = median_seconds(work, 7, time.process_time)
    print_table(
        ["Cost", "Ratio"], [["source over the plain network", f"{seconds['ours'] / seconds['plain']:.2f}"]]
    )


def declining(data: Path, results: Path) -> None:
    def make() -> dict[str, Any]:
        model = uq.convert(from_hub(DECLINING), "source")
        return {each: scored(model, rows_of(data, each)[:TEST]) for each in ("test", "unanswerable")}

    found = cached(results / "span-declining.pt", make)
    print_table(
        ["Questions", "No answer given", "Right"],
        (
            [name, share(each["declined"]), f"{each['metrics'][0]['accuracy']:.1%}"]
            for name, each in found.items()
        ),
    )


def with_method(data: Path, method: str) -> dict[str, Any]:
    val, model = rows_of(data, "val"), uq.convert(from_hub(MODEL), method)
    if method not in ("source", "mc-dropout"):
        uq.finetune(model, val[:TRAINING], batch_size=8, progress=False)
    uq.calibrate(model, val[-VALIDATION:], samples=DRAWS, false_alarm=None)
    found: dict[str, Any] = {}
    seconds = seconds_of(lambda: found.update(scored(model, rows_of(data, "test")[::4][:TEST])))
    return found | {"seconds": seconds}


def methods(data: Path, results: Path) -> None:
    found = {m: cached(results / f"span-{m}.pt", partial(with_method, data, m)) for m in ("source", *METHODS)}
    source = found.pop("source")
    rows = [
        [n, *figures(m), "", "1.0"]
        for n, m in zip(("source", "source + temperature"), source["metrics"], strict=True)
    ]
    for name, each in found.items():
        metrics = each["metrics"][1]
        rows.append(
            [
                name,
                *figures(metrics),
                f"{metrics['error_auroc']:.3f}",
                f"{each['seconds'] / source['seconds']:.1f}",
            ]
        )
    print_table([*HEADER, "Epistemic AUROC", "Passes"], rows)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path)
    parser.add_argument("--results", type=Path, default=Path("results"))
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)


def run(arguments: argparse.Namespace) -> None:
    for part in (promise, cost, declining, methods):
        if part.__name__ in arguments.parts:
            part(arguments.data, arguments.results)
            print()
