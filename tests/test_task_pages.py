"""Each task has a page, whose commands run as they are written, on tiny models in place of the published ones."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import speech_models
import text_models
import timm
import torch
import transformers
import writers
from commands import image_folders, run
from networks import filled, mlp, segmenter
from PIL import Image
from test_docs import ROOT, blocks
from toy_detector import NAMES, scenes, write_coco

import uqconvert as uq
from uqconvert.tasks import TASKS

COUNT = 48


def write_lines(name, lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines))


def own_network(net, call):
    torch.save(filled(net).state_dict(), "net.pt")
    write_lines("net.py", ["import networks", f"def build(): return networks.{call}"])


def classification():
    for name, outputs in (("animals", 4), ("parts", 1), ("tags", 3)):
        weights = filled(timm.create_model("test_resnet", num_classes=outputs)).state_dict()
        torch.save({"arch": "test_resnet", "input_size": 32, "state_dict": weights}, f"{name}.pt")
    image_folders(Path("val"), count=COUNT // 4)
    image_folders(Path("parts"), ("good", "scratched"), COUNT // 2)
    image_folders(Path("photos"), count=1)
    tags = ("sea", "sky;sun", "sea;sun")
    rows = (f"{path},{tags[at % 3]}" for at, path in enumerate(sorted(Path("val").rglob("*.png"))))
    write_lines("tags.csv", ["path,labels", *rows])


def segmentation():
    own_network(segmenter(), "segmenter()")
    image_folders(Path("photos"), count=1)
    image_folders(Path("val"), ("images",), COUNT, side=8)
    Path("val/masks").mkdir()
    for path in Path("val/images").iterdir():
        Image.fromarray(np.uint8(np.array(Image.open(path)).argmax(2))).save(f"val/masks/{path.name}")


def regression():
    own_network(mlp(1), "mlp(1)")
    for seed, name in enumerate(("train", "val", "new")):
        table = pd.DataFrame(np.random.default_rng(seed).normal(size=(COUNT, 6)), columns=list("abcdef"))
        table.assign(price=table.a + table.b).to_csv(f"{name}.csv", index=False)


def text():
    text_models.folder(Path("distilbert-base-uncased-finetuned-sst-2-english"), text_models.network())
    for seed, name in enumerate(("train", "val")):
        text_models.write_csv(Path(f"{name}.csv"), text_models.reviews(COUNT, seed))
    write_lines("new.txt", ["a good film"])


def tokens():
    text_models.folder(Path("bert-base-NER"), text_models.tagger())
    text_models.write_conll(Path("val.conll"), text_models.sentences(COUNT))
    write_lines("new.txt", ["Anna in New York"])


def questions():
    net = text_models.network("BertForQuestionAnswering")
    text_models.folder(Path("distilbert-base-cased-distilled-squad"), net)
    for name, count in (("val", 120), ("new", 2)):
        write_lines(f"{name}.jsonl", map(json.dumps, text_models.questions(count)))


def generation():
    for part in (writers.writer(writers.T5), writers.tokenizer()):
        part.save_pretrained("flan-t5-small")
    for name, count in (("val", COUNT), ("new", 2)):
        write_lines(
            f"{name}.jsonl", (json.dumps(row | {"answers": ["red"]}) for row in writers.questions(count))
        )


def speech():
    speech_models.save_whisper(Path("whisper-tiny"))
    paths = speech_models.write_recordings(Path("speech"), COUNT)
    speech_models.write_table(Path("speech/val.csv"), paths, text="one two")
    speech_models.write_recordings(Path("calls"), 2, COUNT)


def detection():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.YolosConfig(
        **sizes, image_size=[32, 32], num_detection_tokens=6, id2label=dict(enumerate(NAMES))
    )
    transformers.YolosForObjectDetection(config).save_pretrained("detr-resnet-50")
    edges = {"shortest_edge": 32, "longest_edge": 48}
    transformers.YolosImageProcessor(size=edges).save_pretrained("detr-resnet-50")
    write_coco(Path("boxes/val"), scenes(COUNT, 0))
    image_folders(Path("photos"), count=1)


def any_model():
    for seed, name in enumerate(("scores", "today")):
        table = pd.DataFrame(
            np.random.default_rng(seed).dirichlet([1] * 3, COUNT), columns=["cat", "dog", "owl"]
        )
        table.assign(label=table.idxmax(axis=1)).to_csv(f"{name}.csv", index=False)


# What makes a page's files, the tasks of the models that it saves, and a column that its `predict` prints.
PAGES = {
    "classification": (classification, {"classification", "binary", "multilabel"}, "prediction_set"),
    "segmentation": (segmentation, {"segmentation"}, "entropy"),
    "regression": (regression, {"regression"}, "epistemic"),
    "text": (text, {"classification"}, "accepted"),
    "tokens": (tokens, {"tokens"}, "entities"),
    "questions": (questions, {"span"}, "start"),
    "generation": (generation, {"generation"}, "text"),
    "speech": (speech, {"transcription"}, "text"),
    "detection": (detection, {"detection"}, "boxes"),
    "any-model": (any_model, {"classification"}, "accepted"),
}
SMALLER = {"--input-size 256": "--input-size 8", "--prompt": "--max-new-tokens 4 --prompt"}


def test_each_task_has_a_page_that_the_readme_links_to():
    built_in = {name for name, task in TASKS.items() if task.__module__.startswith("uqconvert.")}
    assert set().union(*(tasks for _, tasks, _ in PAGES.values())) == built_in
    assert [page for page in PAGES if f"(docs/{page}.md)" not in (ROOT / "README.md").read_text()] == []


@pytest.mark.parametrize("page", PAGES)
def test_the_commands_of_a_page(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make, tasks, column = PAGES[page]
    make()
    script = re.sub(r"hf-hub:[\w-]+/|\\\n", "", "".join(blocks(f"docs/{page}.md", "sh")))
    for written, smaller in SMALLER.items():
        script = script.replace(written, smaller)
    predicted = ""
    for line in script.splitlines():
        status, out, errors = run(capsys, *shlex.split(line)[1:])
        assert status == 0, errors
        predicted += out if line.startswith("uqconvert predict") else ""
    assert {column, "is_ood"} <= set(re.findall(r"\w+", predicted.partition("\n")[0]))
    base = {"segmentation": segmenter(), "regression": mlp(1)}.get(page)
    assert {uq.load(path, base=base).task.name for path in Path().glob("*.safetensors")} == tasks
