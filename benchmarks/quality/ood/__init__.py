"""The share of unfamiliar inputs that each detector catches, and what the flag adds to a prediction's time.

DATA holds cifar10, pacs, text, imagenet-sample, textures, camvid and checkpoints/resnet20.th. Without pytorch-ood, its
columns are left out. The step `detectors` fits them all on one pass of each network, which is kept in --results. The
step `stored` goes through `calibrate` and `predict`. Finished rows are kept, so a stopped run goes on.
"""

import argparse
import copy
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

import uqconvert as uq
from benchmarks.harness.predictions import predictions_on
from benchmarks.harness.results import Results, cached
from benchmarks.harness.tables import print_table
from benchmarks.harness.timing import median_seconds
from benchmarks.quality.ood.features import extracted, our_scorers, peer_scorers
from benchmarks.quality.ood.sets import CASES, FURTHER_CASES, Case
from uqconvert.extend import Scores
from uqconvert.metrics import auroc
from uqconvert.model.opening import open_for

FALSE_ALARM, TIMED = 0.05, "ResNet-50"
ALL_CASES = CASES | FURTHER_CASES


def figures(scores: dict[str, Tensor]) -> dict[str, dict[str, float]]:
    """The threshold is the one that flags 5% of the familiar test data, so all detectors meet on equal terms."""
    familiar = scores["test"].double()
    bound, result = familiar.quantile(1 - FALSE_ALARM), {"caught": {}, "auroc": {}}
    for name, each in scores.items():
        if name != "test":
            both = torch.cat([familiar, each.double()])
            result["caught"][name] = (each > bound).double().mean().item()
            result["auroc"][name] = auroc(both, torch.arange(len(both)) >= len(familiar))
    return result


def detectors(case: Callable[[], Case], stem: Path) -> dict[str, Any]:
    kept = cached(stem.with_suffix(".pt"), lambda: extracted(case()))
    sets = {name: Scores(**fields) for name, fields in kept["sets"].items()}
    train, val = sets.pop("train"), sets.pop("val")
    with torch.no_grad():
        scorers = [*our_scorers(train, val, kept["bytes"]), *peer_scorers(train, *kept["head"])]
        return {name: figures({key: score(rows) for key, rows in sets.items()}) for name, score in scorers}


def calibrated(case: Case, file: Path, **settings: Any) -> uq.UncertainModel:
    model = uq.calibrate(copy.deepcopy(case.model), case.sets["val"], false_alarm=FALSE_ALARM, **settings)
    uq.save(model, file)
    return model


def stored(case: Callable[[], Case], stem: Path) -> dict[str, Any]:
    """The share of each set that the stored bound flags, with no look at the test data. A map has no bound."""
    if case().model.task.scores_pixels:
        return {}
    sets = dict(case().sets)
    model = calibrated(case(), stem.with_suffix(".safetensors"), train=sets.pop("train"))
    return {
        name: torch.cat([p.is_ood for p, _ in predictions_on(model, open_for(model, data))])
        .double()
        .mean()
        .item()
        for name, data in sets.items()
        if name != "val"
    }


def cost(case: Callable[[], Case], stem: Path) -> dict[str, Any]:
    """Against the same model with the flag on entropy, which reads no features."""
    file, plain_file = stem.with_suffix(".safetensors"), stem.with_suffix(".entropy.safetensors")
    flagged = uq.load(file) if file.exists() else calibrated(case(), file, train=case().sets["train"])
    plain, ratios = calibrated(case(), plain_file, detector="entropy"), {}
    for size, rounds in ((1, 41), (16, 7)):
        x = case().sets["test"][0][0][:size]
        work = {"auto": partial(flagged.predict, x), "entropy": partial(plain.predict, x)}
        seconds = median_seconds(work, rounds, time.process_time)
        ratios[size] = seconds["auto"] / seconds["entropy"]
    return {"ratios": ratios, "size": file.stat().st_size / plain_file.stat().st_size}


STEPS = {"detectors": detectors, "stored": stored, "time": cost}


def print_caught(found: dict[str, Any], with_means: bool) -> None:
    """`found` has each case's figures for each detector."""
    names = sorted(
        dict.fromkeys(name for each in found.values() for name in each), key=lambda name: " " in name
    )
    sets = [(case, each) for case in found for each in found[case]["auto"]["caught"]]

    def column(name: str, figure: str) -> list[str]:
        values = [
            100 * found[case][name][figure][each] if name in found[case] else None for case, each in sets
        ]
        return ["" if v is None else f"{v:.1f}" for v in (*values, None if None in values else fmean(values))]

    columns = [[*column(name, "caught"), column(name, "auroc")[-1]] for name in names]
    titles = [*(f"{case}: {each}" for case, each in sets), "Mean", "Mean AUROC"]
    rows = list(zip(titles, *columns, strict=True))
    print_table(
        ["Set", *(name if " " in name else f"`{name}`" for name in names)], rows[: None if with_means else -2]
    )
    print()


def report(done: dict[str, Any]) -> None:
    def finished(step: str, cases: Any) -> dict[str, Any]:
        return {case: found for case in cases if (found := done.get(f"{case}, {step}", {}).get("found"))}

    for cases in (CASES, FURTHER_CASES):
        if found := finished("detectors", cases):
            print_caught(found, with_means=cases is CASES)
    if flagged := finished("stored", ALL_CASES):
        print_table(
            ["Model", "False alarms", "Caught by the stored flag"],
            (
                [
                    case,
                    f"{100 * each.pop('test'):.1f}",
                    ", ".join(f"{k} {100 * v:.1f}" for k, v in each.items()),
                ]
                for case, each in flagged.items()
            ),
        )
    for timed in finished("time", [TIMED]).values():
        ratios = " and ".join(f"{ratio:.3f} at batch {size}" for size, ratio in timed["ratios"].items())
        print(
            f"\nOn {TIMED}, auto multiplies the time by {ratios}, and the file's size by {timed['size']:.3f}."
        )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path)
    parser.add_argument("--cases", nargs="*", choices=list(ALL_CASES), default=list(ALL_CASES))
    parser.add_argument("--steps", nargs="*", choices=list(STEPS), default=list(STEPS))
    parser.add_argument("--again", action="store_true", help="measure finished rows again")
    parser.add_argument(
        "--sources", type=Path, default=Path("results/sources"), help="keeps trained networks"
    )
    parser.add_argument("--results", type=Path, default=Path("results/ood"))


def run(arguments: argparse.Namespace) -> None:
    results = Results(arguments.results / "scores.jsonl")
    for name in arguments.cases:
        steps = [step for step in arguments.steps if step != "time" or name == TIMED]
        steps = [step for step in steps if arguments.again or f"{name}, {step}" not in results.read()]
        case = cache(partial(ALL_CASES[name], arguments.data, arguments.sources))
        for step in steps:
            results.add(
                f"{name}, {step}", found=STEPS[step](case, arguments.results / ALL_CASES[name].__name__)
            )
    report(results.read())
