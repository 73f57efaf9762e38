"""Speech to text: the promise, the confidences, other sounds, accents, long recordings, the cost, and whether draws help.

DATA holds speech/{val,test,shift-accent}.csv and speech/ood-sounds. Models and scores are kept in --results, with the
states of Whisper's encoder (2 GB), so a second run takes seconds.
"""

import argparse
import hashlib
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers

import uqconvert as uq
from benchmarks.harness.predictions import judged
from benchmarks.harness.results import cached
from benchmarks.harness.splits import over_splits
from benchmarks.harness.tables import print_table, share
from benchmarks.harness.timing import median_seconds
from uqconvert.checkpoints.pretrained import from_hub
from uqconvert.data.audio import Recording
from uqconvert.decisions.guarantees import Guarantees
from uqconvert.decisions.scores import Scores
from uqconvert.model.opening import open_for
from uqconvert.tasks.transcription.alignment import shares_of, word_accuracy

MODELS = {"whisper": "openai/whisper-tiny", "wav2vec2": "facebook/wav2vec2-base-960h"}
METHODS = ("mc-dropout", "abnn", "batch-ensemble", "lora-ensemble", "tradi")
MAX_ERROR, SPLITS, DRAWS, RATE, BATCH = 0.08, 200, 4, 16_000, 8
# For the methods, which take several passes for each recording.
TRAINING, VALIDATION = 32, 32
PARTS = ("whisper", "cost", "long", "wav2vec2", "methods")
BASELINES = ("source", "source + temperature")
HEADER = ["Model", "WER", "Pooled WER", "NLL", "Error AUROC", "Word AUROC", "Word ECE"]


def rows_of(data: Path, name: str) -> list[tuple[Path, str]]:
    table = pd.read_csv(data / "speech" / f"{name}.csv", keep_default_na=False)
    return [(data / "speech" / file, text) for file, text in zip(table["file"], table["text"], strict=True)]


def keeping_encoder_states(model: uq.UncertainModel, folder: Path) -> uq.UncertainModel:
    """Whisper's encoder is most of the time, and no method here changes it."""
    if (net := model.sampler.net).config.model_type != "whisper":
        return model
    encoder = net.get_encoder()

    def states(row: torch.Tensor) -> torch.Tensor:
        path = folder / "encoder" / f"{hashlib.sha256(row.numpy().tobytes()).hexdigest()}.pt"
        return cached(path, lambda: type(encoder).forward(encoder, row[None])[0].detach())

    encoder.forward = lambda input_features, **_: transformers.modeling_outputs.BaseModelOutput(
        torch.cat(list(map(states, input_features)))
    )
    return model


def scored(model: uq.UncertainModel, data: Any) -> dict[str, Any]:
    """The fields of `Scores`, each recording's segments, and the metrics before and after the temperature."""
    scores, measures, segments = judged(model, open_for(model, data, "test"), lambda each: each.segments)
    return {
        "scores": vars(scores),
        "segments": segments,
        "metrics": [each.summary() for each in measures],
    }


def calibrated(name: str, data: Path, results: Path, every: int = 1) -> uq.UncertainModel:
    if not (path := results / f"speech-{name}.safetensors").exists():
        model = keeping_encoder_states(uq.convert(from_hub(MODELS[name]), "source"), results)
        uq.save(uq.calibrate(model, rows_of(data, "val")[::every], max_error=MAX_ERROR), path)
    return uq.load(path)


def figures(metrics: dict[str, float]) -> list[str]:
    names = ("nll", "confidence_auroc", "word_auroc", "word_ece")
    return [
        f"{metrics['wer']:.1%}",
        f"{metrics['pooled_wer']:.1%}",
        *(f"{metrics[name]:.3f}" for name in names),
    ]


DECISIONS = ["Data", "Segments", "With words", "WER", "Flagged", "Accepted", "WER of those"]


def decisions(name: str, segments: list[dict[str, Any]], loss: torch.Tensor | None) -> list[Any]:
    accepted, flagged, written = (
        torch.tensor([bool(each[key]) for each in segments]) for key in ("accepted", "is_ood", "text")
    )
    everywhere, there = (
        "" if loss is None or not rows.any() else share(loss[rows]) for rows in (accepted | True, accepted)
    )
    return [name, len(segments), share(written), everywhere, share(flagged), share(accepted), there]


def promise(name: str, data: Path, results: Path, every: int) -> None:
    model = keeping_encoder_states(calibrated(name, data, results, every), results)
    sets = {
        "test": rows_of(data, "test"),
        "sounds": sorted((data / "speech/ood-sounds").glob("*.ogg")),
        "accent": rows_of(data, "shift-accent"),
    }
    found = {
        key: cached(results / f"speech-{name}-{key}.pt", partial(scored, model, each[::every]))
        for key, each in sets.items()
    }
    print_table(
        HEADER, ([row, *figures(each)] for row, each in zip(BASELINES, found["test"]["metrics"], strict=True))
    )
    print()
    print_table(
        DECISIONS,
        (
            decisions(key, [one[0] for one in each["segments"]], each["scores"]["loss"])
            for key, each in found.items()
        ),
    )
    print()
    pool, size, rows = Scores(**found["test"]["scores"]), len(rows_of(data, "val")), []
    for count, rate in ((size, MAX_ERROR), (size, 0.1), (1000, MAX_ERROR), (1000, 0.05)):
        shares, losses = over_splits(pool, count, Guarantees(max_error=rate, coverage=None), SPLITS)
        rows.append([count, rate, share(shares), share(shares == 0), share(losses > rate)])
    print_table(
        [
            "Validation recordings",
            "max_error",
            "Accepted",
            "Splits that accept nothing",
            "Splits that break it",
        ],
        rows,
    )


def cost(data: Path, results: Path) -> None:
    model, net = calibrated("whisper", data, results), from_hub(MODELS["whisper"]).eval()
    processor = transformers.AutoProcessor.from_pretrained(MODELS["whisper"])
    samples = [Recording(path).samples(RATE) for path, _ in rows_of(data, "test")[:BATCH]]

    def plain() -> list[str]:
        """With the language given, so that it runs its encoder once."""
        features = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
        return processor.batch_decode(net.generate(features, language="en"), skip_special_tokens=True)

    work = {"plain": plain, "ours": lambda: model.predict(model.preprocess(samples)).text}
    same = sum(a.strip() == b for a, b in zip(*(run() for run in work.values()), strict=True))
    seconds = median_seconds(work, 2, time.process_time)
    print_table(
        ["Over plain greedy decoding", "Same transcripts"],
        [[f"{seconds['ours'] / seconds['plain']:.2f}", f"{same} of {BATCH}"]],
    )


def long(data: Path, results: Path) -> None:
    """Each speaker's utterances in `test`, one after another, under the rule that short ones certified."""
    speakers, rows = pd.read_csv(data / "speech/test.csv")["speaker"], rows_of(data, "test")
    own = [[rows[at] for at in np.flatnonzero(speakers == each)] for each in speakers.unique()]
    joined = [
        (
            (np.concatenate([Recording(path).samples(RATE) for path, _ in each]), RATE),
            " ".join(text for _, text in each),
        )
        for each in own
    ]
    found = cached(results / "speech-long.pt", lambda: scored(calibrated("whisper", data, results), joined))
    loss = [
        1 - word_accuracy(segment["text"], part)
        for segments, (_, reference) in zip(found["segments"], joined, strict=True)
        for segment, part in zip(
            segments, shares_of(reference, [each["text"] for each in segments]), strict=True
        )
    ]
    print_table(
        DECISIONS,
        [decisions("long", [each for one in found["segments"] for each in one], torch.tensor(loss))],
    )


def with_method(method: str, data: Path, results: Path, count: int) -> dict[str, Any]:
    val, where = rows_of(data, "val"), {} if method == "source" else {"start": "model.decoder.layers.2"}
    val = val[:: len(val) // (TRAINING + VALIDATION)]
    model = keeping_encoder_states(uq.convert(from_hub(MODELS["whisper"]), method, **where), results)
    if method not in ("source", "mc-dropout"):
        uq.finetune(model, val[:TRAINING], batch_size=BATCH, progress=False)
    uq.calibrate(model, val[-VALIDATION:], samples=DRAWS, false_alarm=None)
    test = rows_of(data, "test")
    return scored(model, test[:: len(test) // count][:count])


def methods(data: Path, results: Path, names: list[str], count: int) -> None:
    source, *others = (
        cached(results / f"speech-{name}-{count}.pt", partial(with_method, name, data, results, count))[
            "metrics"
        ]
        for name in ("source", *names)
    )
    rows = [[name, *figures(each), ""] for name, each in zip(BASELINES, source, strict=True)]
    rows += [
        [name, *figures(each[1]), f"{each[1]['error_auroc']:.3f}"]
        for name, each in zip(names, others, strict=True)
    ]
    print_table([*HEADER, "Epistemic AUROC"], rows)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path)
    parser.add_argument("--results", type=Path, default=Path("results"))
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument(
        "--every", type=int, default=1, help="Use one recording in this many, with its own --results."
    )
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    parser.add_argument(
        "--count", type=int, default=96, help="The test recordings that the methods are scored on."
    )


def run(arguments: argparse.Namespace) -> None:
    parts = {name: partial(promise, name, every=arguments.every) for name in MODELS} | {
        "cost": cost,
        "long": long,
    }
    parts["methods"] = partial(methods, names=arguments.methods, count=arguments.count)
    arguments.results.mkdir(parents=True, exist_ok=True)
    for name in arguments.parts:
        parts[name](arguments.data, arguments.results)
        print()
