"""Answers that a language model writes: how well errors are ranked, the promise over many splits, and the cost.

DATA holds qa/{val,test,unanswerable}.jsonl. Each finished part is kept in --results, so a second run only prints.
"""

import argparse
import time
from dataclasses import dataclass
from functools import cache, partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import uqconvert as uq
from benchmarks.harness.predictions import judged
from benchmarks.harness.results import cached
from benchmarks.harness.splits import over_splits
from benchmarks.harness.tables import print_table, share
from benchmarks.harness.timing import median_seconds
from uqconvert import metrics
from uqconvert.calibration.noise import noise_unlimited
from uqconvert.calibration.temperature import DrawSettings, certify_draws
from uqconvert.checkpoints.sources import load_source
from uqconvert.decisions.guarantees import Guarantees
from uqconvert.decisions.scores import Scores
from uqconvert.evaluation.scored import paired_differences
from uqconvert.extend import Data
from uqconvert.model.loop import some_of
from uqconvert.model.opening import open_for
from uqconvert.tasks.words.measures import TextMeasures
from uqconvert.training.guard import unguarded


@dataclass(frozen=True, eq=False)
class Case:
    """`caps` limits each file to a random sample, and 0 leaves it out. With no `max_error`, only the temperature is fitted."""

    model: str
    options: dict[str, Any]
    max_error: float | None
    caps: dict[str, int]


CASES = {
    "flan-t5-small": Case("google/flan-t5-small", {"prompt": "{context} {question}"}, 0.1, {}),
    "smollm2": Case(
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        {
            "prompt": "{context}\n\n{question}\nAnswer in one to three words, with no sentence.",
            "max_new_tokens": 24,
        },
        None,
        {"val": 16, "test": 32, "unanswerable": 0},
    ),
}
# Each has its default options. These are the draws that it is given, and whether it is fine-tuned.
METHODS = {"mc-dropout": (4, False), "lora-ensemble": (None, True), "abnn": (3, True)}
TRAINED_ON, COMPARED_ON, TIMED_ON = 32, 64, 48
SPLITS, SIZES = 300, (762, 259)


@cache
def network(case: Case) -> torch.nn.Module:
    return load_source(f"hf-hub:{case.model}").net


def opened(model: uq.UncertainModel, case: Case, folder: Path, part: str) -> Data:
    return some_of(open_for(model, folder / f"{part}.jsonl", "test"), case.caps.get(part, torch.inf))


def scored(model: uq.UncertainModel, data: Data) -> dict[str, Any]:
    """From one pass: the measures without and with the temperature, and all that a policy reads, in the data's order."""
    scores, (raw, fitted), _ = judged(model, data, lambda prediction: prediction.text)
    decided = model.policy.decide(scores)._asdict()
    return {"raw": vars(raw), "fitted": vars(fitted), "scores": vars(scores), **decided}


def cells(measures: dict[str, Any]) -> list[str]:
    found = TextMeasures(**measures).summary()
    figures = (f"{found[name]:.3f}" for name in ("confidence_auroc", "nll", "ece", "word_auroc", "word_ece"))
    return [f"{1 - found['accuracy']:.1%}", *figures]


FIGURES = ["Wrong", "Error AUROC", "NLL", "ECE", "Word AUROC", "Word ECE"]
# The figures that a temperature does not change.
ranking = itemgetter(0, 1)


def decisions(found: dict[str, Any]) -> list[str]:
    accepted, wrong = found["accepted"], found["scores"]["loss"]
    if accepted is None:
        return ["", "", ""]
    return [share(accepted), share(wrong[accepted]) if accepted.any() else "", share(found["is_ood"])]


def promise(pool: Scores, asked: Guarantees, size: int, splits: int) -> list[str]:
    accepted, errors = over_splits(pool, size, asked, splits)
    among = errors[accepted > 0]
    return [share(accepted), share(among), share(errors > asked.max_error), share(accepted == 0)]


def cost(model: uq.UncertainModel, case: Case, data: Data, rounds: int = 3) -> float:
    """A prediction's processor time over that of the library's plain greedy decoding, on the same batches."""
    net, known = network(case), model.preprocessing
    batches = [x for _, (x, _) in data.numbered(known.batch_size)]
    settings = {"do_sample": False, "max_new_tokens": known.decoding.max_new_tokens}

    def plain() -> None:
        for batch in batches:
            known.backend.decode_batch(net.generate(**batch, **settings).tolist())

    work = {"plain": plain, "ours": lambda: [model.predict(batch) for batch in batches]}
    seconds = median_seconds(work, rounds, time.process_time)
    return seconds["ours"] / seconds["plain"]


def report_source(name: str, case: Case, arguments: argparse.Namespace) -> dict[str, Any]:
    folder, kept = arguments.data / "qa", arguments.results / name
    if not (file := kept.with_suffix(".safetensors")).exists():
        model = uq.convert(network(case), "source", **case.options)
        kept.mkdir(parents=True, exist_ok=True)
        asked = {"max_error": case.max_error} if case.max_error else {"false_alarm": None}
        uq.save(uq.calibrate(model, opened(model, case, folder, "val"), **asked), file)
    model = uq.load(file)
    parts = [part for part in ("test", "unanswerable") if case.caps.get(part) != 0]
    test, *others = (
        cached(kept / f"{part}.pt", lambda part=part: scored(model, opened(model, case, folder, part)))
        for part in parts
    )
    rows = [
        ["source", *cells(test["raw"]), "", "", ""],
        ["source + temperature", *cells(test["fitted"]), *decisions(test)],
    ]
    print_table([name, *FIGURES, "Accepted", "Errors among them", "Flagged"], rows)
    print(f"\nCut: {share(test['raw']['cut'])}.\n")
    for other in others:
        both = torch.cat([each["fitted"]["ranking"] for each in (test, other)])
        auroc = metrics.auroc(both, torch.arange(len(both)) < len(test["accepted"]))
        row = ["unanswerable", f"{auroc:.3f}", share(other["accepted"]), share(other["is_ood"])]
        print_table(["Questions", "AUROC against test", "Accepted", "Flagged"], [row])
        print()
    if not case.caps:
        population = Scores(**test["scores"])
        print_table(
            [
                "Validation examples",
                "Accepted",
                "Errors among them",
                "Splits over the rate",
                "Splits that accept none",
            ],
            ([size, *promise(population, model.policy.guarantees, size, arguments.splits)] for size in SIZES),
        )
        timed = some_of(opened(model, case, folder, "test"), TIMED_ON)
        print(
            f"\nCost: {cached(kept / 'cost.pt', lambda: cost(model, case, timed)):.2f} of plain greedy decoding.\n"
        )
    return test


def converted(case: Case, folder: Path, method: str, chosen: Tensor) -> dict[str, Any]:
    (samples, trains), model = METHODS[method], uq.convert(network(case), method, **case.options)
    val, test = opened(model, case, folder, "val"), opened(model, case, folder, "test").take(chosen)
    if trains:
        with unguarded(), noise_unlimited():
            uq.finetune(model, some_of(val, TRAINED_ON), batch_size=8, precision=None, progress=False)
    # A temperature changes no ranking, so none is fitted.
    certify_draws(model, val, DrawSettings(samples))
    return scored(model, test) | {"cost": cost(model, case, some_of(test, TIMED_ON // 12), rounds=1)}


def report_draws(case: Case, source: dict[str, Any], arguments: argparse.Namespace) -> None:
    """The source is scored on the same questions, and the interval is that of the paired difference."""
    size = len(source["accepted"])
    chosen = torch.randperm(size, generator=torch.Generator().manual_seed(0))[:COMPARED_ON].sort().values
    raw, fitted = (
        vars(TextMeasures(**source[key]).resampled(chosen.bincount(minlength=size)))
        for key in ("raw", "fitted")
    )
    rows = [
        ["source", *ranking(cells(raw)), "", "", ""],
        ["source + temperature", *ranking(cells(fitted)), "", "", ""],
    ]
    for method in arguments.methods:
        found = cached(
            arguments.results / f"{method}.pt",
            partial(converted, case, arguments.data / "qa", method, chosen),
        )
        own = found["fitted"]
        gap = paired_differences(partial(_auroc, own), partial(_auroc, fitted), [len(chosen)])["auroc"]
        spread = f"{metrics.auroc(own['epistemic'], ~own['correct']):.3f}"
        rows.append(
            [
                method,
                *ranking(cells(own)),
                f"{gap.low:+.3f} to {gap.high:+.3f}",
                spread,
                f"{found['cost']:.1f}",
            ]
        )
    print_table(["Draws", *ranking(FIGURES), "Gain in error AUROC", "AUROC of epistemic", "Cost"], rows)


def _auroc(measures: dict[str, Any], counts: Tensor) -> dict[str, float]:
    return {
        "auroc": metrics.auroc(*(measures[name].repeat_interleave(counts) for name in ("ranking", "correct")))
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=list(METHODS))
    parser.add_argument("--splits", type=int, default=SPLITS)
    parser.add_argument("--results", type=Path, default=Path("results/generation"))


def run(arguments: argparse.Namespace) -> None:
    for name in arguments.cases:
        source = report_source(name, case := CASES[name], arguments)
        if not case.caps and arguments.methods:
            report_draws(case, source, arguments)
            print()
