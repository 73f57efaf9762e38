"""The files in tests/saved/tasks: the tasks and the decisions that came with format 3. Run this to add a new one."""

import json
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import speech_models
import text_models
import transformers
import writers
from every_task import JOBS
from saved_files import FOLDER, add_checksums
from toy_detector import Grid, scenes, toy_model

import uqconvert as uq

TASKS_FOLDER = FOLDER / "tasks"
_CLASSIFIER = JOBS["classification"]
_WINDOW = {"max_length": 24}


def _generation():
    net, settings = writers.writer(num_hidden_layers=1), {"prompt": writers.PROMPT, "max_new_tokens": 6}
    model = uq.convert(net, "source", tokenizer=writers.tokenizer(writers.CHAT), **settings)
    return uq.calibrate(model, writers.labelled(model, 400), max_error=0.2, target="answers")


def _with_own_answers(model, inputs):
    """References under which the least sure third of the answers are wrong."""
    found = model.predict(model.preprocess(inputs))
    doubt = model.task.uncertainty(found)
    limit = doubt.quantile(2 / 3)
    return inputs, ["zebra" if own > limit else text for text, own in zip(found.text, doubt, strict=True)]


def _text_model(net, **options):
    return uq.convert(net, "source", tokenizer=text_models.tokenizer(), preprocessing=_WINDOW, **options)


def _span():
    model = _text_model(
        text_models.network("BertForQuestionAnswering", num_hidden_layers=1), unanswerable=False
    )
    return uq.calibrate(model, _with_own_answers(model, text_models.questions(300)), max_error=0.2)


def _long_texts():
    return [" ".join(text for text, _ in text_models.reviews(count, seed=count)) for count in (1, 6)]


def _tagger():
    texts = [text for text, _ in text_models.reviews(120)]
    return uq.calibrate(_text_model(text_models.tagger(num_hidden_layers=1)), texts, coverage=None)


def _recordings(seeds, seconds=None):
    return [(speech_models.sound(seed, seconds), speech_models.RATE) for seed in seeds]


def _short_and_long():
    return _recordings(range(500, 504)) + _recordings([504], seconds=5)


def _transcription(save):
    """With one layer in each stack, to keep the file small."""
    with tempfile.TemporaryDirectory() as folder:
        save(path := Path(folder))
        config = json.loads((path / "config.json").read_text())
        depths = config.keys() & {"encoder_layers", "decoder_layers", "num_hidden_layers"}
        net = getattr(transformers, config["architectures"][0]).from_pretrained(
            path, **dict.fromkeys(depths, 1)
        )
        model = uq.convert(net, "source", preprocessing={"seconds": 2})
    return uq.calibrate(model, _with_own_answers(model, _recordings(range(150))), max_error=0.2)


def _detection():
    return uq.calibrate(toy_model("mc-dropout"), scenes(300, 1), min_precision=0.8, min_recall={"red": 0.6})


def _probabilities(count, seed):
    return _CLASSIFIER.net()(_CLASSIFIER.inputs(count, seed)).detach().mul(4).softmax(1)


def _class_limits():
    probs = _probabilities(900, seed=3)
    labels = (probs + _probabilities(900, seed=4) / 4).argmax(1)
    common = int(labels.mode().values)
    limits = {"min_recall": {common: 0.9}, "min_precision": {common: 0.8}, "max_error": 0.2}
    return uq.calibrate(uq.from_outputs("probabilities"), (probs, labels), **limits)


@dataclass(frozen=True)
class Case:
    make: Callable
    inputs: Callable
    base: Callable = lambda: None


CASES = {
    "generation": Case(_generation, partial(writers.questions, 8, seed=9)),
    "span": Case(_span, partial(text_models.questions, 8, seed=9)),
    "tagger": Case(_tagger, _long_texts),
    "whisper": Case(partial(_transcription, speech_models.save_whisper), _short_and_long),
    "ctc": Case(partial(_transcription, speech_models.save_ctc), _short_and_long),
    "detection": Case(_detection, lambda: [image for image, _ in scenes(4, 9)], Grid),
    "class-limits": Case(_class_limits, partial(_probabilities, 12, seed=9)),
}


def figures(model, case):
    return {
        "guarantees": model.policy.describe(model.class_names),
        "rows": model.predict(model.preprocess(case.inputs())).to_records(),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore", uq.UQWarning)
    TASKS_FOLDER.mkdir(exist_ok=True)
    for name, case in CASES.items():
        if not (path := TASKS_FOLDER / f"{name}.safetensors").exists():
            uq.save(model := case.make(), path)
            path.with_suffix(".json").write_text(json.dumps(figures(model, case)) + "\n")
    add_checksums()
