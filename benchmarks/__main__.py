"""`python -m benchmarks NAME [DATA] [options] [--record FILE]`, or `python -m benchmarks --update-docs`

A benchmark is a module with `add_arguments(parser)` and `run(arguments)`, and its docstring is its help.
"""

import argparse
import re
import sys
from collections.abc import Sequence
from importlib import import_module

from benchmarks.harness.pages import update_docs

# The summaries are here so that the list does not wait for torch.
BENCHMARKS = {
    "abnn": ("quality", "ABNN beside torch-uncertainty's, and with its authors' recipe"),
    "beyond-temperature": ("quality", "Views, duo and lora-ensemble beside a temperature"),
    "camvid": ("quality", "Segmentation, with two classes left out as anomalies"),
    "cifar10": ("quality", "Every method on the public ResNet-20"),
    "decisions": ("quality", "Accepted answers and prediction sets beside their guarantees"),
    "defaults": ("quality", "Whether any method's defaults harm six trained networks"),
    "detection": ("quality", "DETR's boxes: calibration, guarantees, label errors and the cost of draws"),
    "generation": ("quality", "Answers that flan-t5-small and SmolLM2 write, and whether draws help"),
    "imagenet": ("quality", "ABNN on ResNet-50 with no data, through the command line"),
    "moments": ("quality", "Fidelity and cost of moment propagation"),
    "monitoring": ("quality", "The power of drift, and what rank finds"),
    "ood": ("quality", "OOD detectors on images and text, beside pytorch-ood's"),
    "ood-tables": ("quality", "OOD detectors on the UCI tables"),
    "span": ("quality", "Extractive question answering"),
    "speech": ("quality", "Whisper and wav2vec2: word errors, other sounds, accents and long recordings"),
    "text": ("quality", "Sentiment, intents and named entities"),
    "transfer": ("quality", "The ranking that compare gives a fine-tuned ResNet-18"),
    "uci": ("quality", "Regression beside published figures"),
    "against-release": ("speed", "Prediction, training, convert and load beside another checkout"),
    "calibration-cost": ("speed", "The passes and peak memory of uqconvert calibrate on BERT-base"),
    "decoding": ("speed", "Images a second, with threads and without"),
    "fewer-draws": ("speed", "What mean_draws saves, and what it loses"),
    "memory": ("speed", "Peak memory against the number of draws and of images"),
    "operators": ("speed", "The operators, copies and waits of one call"),
    "overhead": ("speed", "One call and one predict command beside the bare network"),
    "serving": ("speed", "Requests a second to uqconvert serve, from 16 clients and from one"),
    "speed": ("speed", "Sampling beside the peers, and beside the least that it can cost"),
    "tables": ("speed", "Peak memory against a file's rows, and reading time against its columns"),
    "text-speed": ("speed", "DistilBERT beside transformers' pipeline"),
    "tradi-overhead": ("speed", "What TRADI's tracker adds to a training step"),
    "trunk-cache": ("speed", "Processor time with the trunk cache and without it"),
    "coverage": ("support", "One architecture from each of timm's model files"),
    "published": ("support", "Published models through the command line, beside their own libraries"),
}


def module_of(name: str) -> str:
    return f"benchmarks.{BENCHMARKS[name][0]}.{name.replace('-', '_')}"


def main(words: Sequence[str]) -> None:
    if not words or words[0] in ("-h", "--help"):
        print("usage: python -m benchmarks NAME [DATA] [options]\n\nNAME --help says what one needs.")
        print("--update-docs makes the tables of the docs from benchmarks/recorded.\n")
        print(*(f"  {name:20}{summary}" for name, (_, summary) in BENCHMARKS.items()), sep="\n")
        return
    name, *rest = words
    if name == "--update-docs":
        update_docs()
        return
    if name not in BENCHMARKS:
        print(f"There is no benchmark '{name}'. `python -m benchmarks` lists them.", file=sys.stderr)
        sys.exit(2)
    module = import_module(module_of(name))
    parser = argparse.ArgumentParser(
        f"python -m benchmarks {name}",
        description=module.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    module.add_arguments(parser)
    parser.add_argument("--record", metavar="FILE", help="keep the tables in benchmarks/recorded/FILE.json")
    arguments = parser.parse_args(rest)
    if arguments.record is None:
        module.run(arguments)
        return
    if not re.fullmatch(r"[\w-]+", arguments.record):
        parser.error("--record takes a name of letters, digits and hyphens, with no folder or suffix")
    from benchmarks.harness.recording import recording  # imports torch, which the list does not wait for

    with recording(arguments.record, words, arguments):
        module.run(arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
