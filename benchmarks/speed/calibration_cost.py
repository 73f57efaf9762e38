"""What `uqconvert calibrate` of a `source` costs on BERT-base: its passes over the data, and its peak memory.

DATA holds text/conll for a tagger, or text/sst2 for a classifier. The whole command runs in a new process for each
checkout: it loads, calibrates, saves and prints its table.

Rows are counted where they enter the network, and told apart by their tokens. A self-check that borrows a validation
example counts as a pass of that example. Only the other rows, which are self-checks too, are given apart. Rows at the
head are of both kinds, and include any that skipped the trunk. Memory is resident memory, with mapped files, and is
measured on Linux only.
"""

import argparse
import csv
import io
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor
from torch.nn import functional as F

from benchmarks.cases.text import BERT_NER
from benchmarks.harness import processes
from benchmarks.harness.memory import added_peak_megabytes
from benchmarks.harness.tables import print_table

MOST_WORDS = 16


@dataclass
class Rows:
    """How often each sequence of tokens entered the network, and how many rows reached its head."""

    entered: Counter[tuple[int, ...]] = field(default_factory=Counter)
    at_head: int = 0


@contextmanager
def counting(config: Any) -> Iterator[Rows]:
    """In torch's functions, since a hook would be lost in a copy of the network, or would change how it is traced."""
    rows, embedding, linear = Rows(), F.embedding, F.linear

    def is_real(x: Any) -> bool:
        return type(x) is Tensor and not x.is_meta

    def counted_embedding(ids: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if is_real(ids) and len(weight) == config.vocab_size:
            rows.entered.update(tuple(row[row != config.pad_token_id].tolist()) for row in ids)
        return embedding(ids, weight, *args, **kwargs)

    def counted_linear(x: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # The detector's products may have the head's shape too.
        if is_real(x) and isinstance(weight, torch.nn.Parameter) and len(weight) == config.num_labels:
            rows.at_head += len(x)
        return linear(x, weight, *args, **kwargs)

    with patch.object(F, "embedding", counted_embedding), patch.object(F, "linear", counted_linear):
        yield rows


def measured(name: str, val: str, output: str) -> dict[str, Any]:
    """Run the command in this process. What it imports only later counts as its memory."""
    config = transformers.AutoConfig.from_pretrained(name)
    getattr(transformers, config.architectures[0])
    import_module("uqconvert.cli.calibrate")
    main = import_module("uqconvert.cli.main").main

    def calibrate() -> None:
        source = name if Path(name).is_dir() else f"hf-hub:{name}"
        # A failure leaves no file, which is checked below.
        with suppress(SystemExit):
            main(["calibrate", source, "--val", val, "-o", output, "--device", "cpu"])

    started = time.process_time()
    with counting(config) as rows, redirect_stdout(io.StringIO()):
        megabytes = added_peak_megabytes(calibrate)
    if not Path(output).exists():
        raise RuntimeError("uqconvert calibrate failed.")
    found = {"entered": list(rows.entered.items()), "at_head": rows.at_head, "megabytes": megabytes}
    return found | {"seconds": time.process_time() - started}


def labelled_texts(data: Path, is_tagger: bool) -> Iterator[tuple[str, Any]]:
    """Each text, with the block or the row that holds it in its file."""
    if is_tagger:
        for block in (data / "text/conll/val.conll").read_text(encoding="utf-8").strip().split("\n\n"):
            if words := [line.split()[0] for line in block.splitlines() if line.strip()]:
                yield " ".join(words), block
    else:
        with (data / "text/sst2/val.csv").open(newline="", encoding="utf-8") as file:
            yield from ((row["text"], (row["text"], row["label"])) for row in csv.DictReader(file))


def write_val(name: str, data: Path, count: int, folder: Path) -> tuple[Path, set[tuple[int, ...]]]:
    """A file of short texts that all have different tokens, and those tokens."""
    is_tagger = transformers.AutoConfig.from_pretrained(name).architectures[0].endswith("TokenClassification")
    tokenizer, chosen = transformers.AutoTokenizer.from_pretrained(name), {}
    for text, entry in labelled_texts(data, is_tagger):
        if len(chosen) < count and len(text.split()) <= MOST_WORDS:
            chosen[tuple(tokenizer(text).input_ids)] = entry
    path = folder / ("val.conll" if is_tagger else "val.csv")
    with path.open("w", newline="", encoding="utf-8") as file:
        if is_tagger:
            file.write("\n\n".join(chosen.values()))
        else:
            csv.writer(file).writerows([("text", "label"), *chosen.values()])
    return path, set(chosen)


def weights_megabytes(name: str) -> float:
    config = transformers.AutoConfig.from_pretrained(name)
    with torch.device("meta"):
        net = getattr(transformers, config.architectures[0])(config)
    return sum(4 * each.numel() for each in net.parameters()) / 2**20


def cells(found: dict[str, Any], examples: set[tuple[int, ...]], weights: float) -> list[Any]:
    entered = {tuple(tokens): count for tokens, count in found["entered"]}
    times, added = Counter(entered.pop(each, 0) for each in examples), found["megabytes"]
    if times[0]:
        raise RuntimeError(f"{times[0]} examples were not seen to enter the network, so the count is wrong.")
    return [
        f"{sum(count * each for count, each in times.items()) / len(examples):.2f}",
        ", ".join(f"{count}: {each}" for count, each in sorted(times.items())),
        sum(entered.values()),
        found["at_head"],
        *(["", ""] if added is None else [f"{added:.0f}", f"{added / weights:.2f}"]),
        f"{found['seconds']:.1f}",
    ]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path)
    parser.add_argument("--release", type=processes.checkout, metavar="DIR", help="measure this checkout too")
    parser.add_argument("--model", default=BERT_NER, help="a name on the hub, or a folder")
    parser.add_argument("--examples", type=int, default=300)


def run(arguments: argparse.Namespace) -> None:
    trees = {"now": processes.ROOT} | ({"release": arguments.release} if arguments.release else {})
    name, rows = arguments.model, []
    weights = weights_megabytes(name)
    with tempfile.TemporaryDirectory() as folder:
        val, examples = write_val(name, arguments.data, arguments.examples, Path(folder))
        for title, tree in trees.items():
            with processes.worker(measured, tree) as measure:
                found = measure(name, str(val), str(Path(folder, f"{title}.safetensors")))
            rows.append([title, *cells(found, examples, weights)])
    print(f"{name}: {weights:.0f} MB of weights, and {len(examples)} validation examples.\n")
    counts = ["Passes", "Examples by their passes", "Other rows", "Rows at the head"]
    print_table(["Version", *counts, "Peak above imports (MB)", "Peak / weights", "Processor (s)"], rows)
