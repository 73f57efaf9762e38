"""Extractive question answering, on tiny networks."""

import json
import random
import shlex
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from commands import run
from hypothesis import given, settings
from hypothesis import strategies as st
from test_docs import blocks
from text_models import FILLER, VOCABULARY, folder, network, questions, tokenizer
from torch import nn
from torch.testing import assert_close

import uqconvert as uq
from uqconvert.tasks.span.characters import cut_from, spans_of
from uqconvert.tasks.span.choosing import choose
from uqconvert.tasks.span.windows import Ends

WINDOW = 24


class Pointer(nn.Module):
    """Points at names, whatever is around them. `none` is the logit of giving no answer."""

    def __init__(self, none=-5.0):
        super().__init__()
        self.ends = nn.Embedding(len(VOCABULARY), 2)
        logits = {"[CLS]": (none, none), "anna": (5, 5), "new": (7, 0), "york": (0, 7), "paris": (6, 6)}
        self.ends.weight.data = torch.tensor([logits.get(each, (0.0, 0.0)) for each in VOCABULARY])
        self.head = nn.Linear(2, 2)
        self.head.weight.data, self.head.bias.data = torch.eye(2), torch.zeros(2)

    def forward(self, input_ids, attention_mask):
        assert input_ids.shape[1] <= WINDOW or not self.is_strict
        return self.head(self.ends(input_ids)).unbind(2)

    is_strict = True


def pointer(none=-5.0, length=WINDOW, **options):
    net = Pointer(none)
    net.is_strict = length == WINDOW
    settings = {"tokenizer": tokenizer(), "preprocessing": {"max_length": length}}
    return uq.convert(net, "source", task="span", **settings, **options)


def answers(model, rows):
    return model.predict(model.preprocess(rows))


def bert():
    return network("BertForQuestionAnswering")


@pytest.fixture(scope="module")
def windowed_and_whole():
    return pointer(), pointer(length=400)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 90), st.integers(0, 90), st.integers(1, 10))
def test_windows_give_what_one_long_window_would(windowed_and_whole, before, after, asked):
    words = random.Random(before).choices(FILLER, k=before + after)
    passage = " ".join([*words[:before], "New  York,", *words[before:]])
    rows = [(" ".join(["the"] * asked), passage), ("the Paris", "Anna was")]
    p, expected = (answers(model, rows) for model in windowed_and_whole)
    assert p.text == ["New  York", "Anna"] and passage[slice(*p.characters[0])] == "New  York"
    assert [word["text"] for word in p.words[0]] == ["New", "York"]
    assert_close((p.confidence, p.start_token), (expected.confidence, expected.start_token))


def test_the_choice_and_its_confidence_are_those_of_a_plain_search():
    generator, longest = torch.Generator().manual_seed(0), 4
    ids = torch.randint(5, 11, (6, 14), generator=generator)
    in_passage = (torch.arange(14) > 3).expand(6, -1)
    logs = (2 * torch.randn(3, 6, 14, 2, generator=generator)).log_softmax(2)
    found = choose([Ends(each, ids, in_passage, None, None, None) for each in logs], longest, False)
    spans = [(first, last) for first in range(4, 14) for last in range(first, min(first + longest, 14))]
    for row in range(6):
        chances = {span: (logs[:, row, span[0], 0] + logs[:, row, span[1], 1]).exp() for span in spans}
        start, end = max(spans, key=lambda span: chances[span].mean())
        said, expected = ids[row, start : end + 1].tolist(), 0
        for (first, last), chance in chances.items():
            shared = min(sum(each in said for each in ids[row, first : last + 1].tolist()), len(said))
            expected += chance * 2 * shared / (len(said) + last - first + 1)
        assert (found.start[row], found.end[row]) == (start, end)
        assert_close(found.expected_f1[:, row], expected)


def test_no_answer_is_given_only_by_a_model_that_was_trained_for_it():
    rows = [("the", "a film"), ("the", " ".join(["film"] * 60 + ["Anna"] + ["story"] * 60))]
    assert answers(pointer(3.0), rows).text == ["", "Anna"]
    assert not pointer(-5.0).task.unanswerable
    assert all(answers(pointer(3.0, unanswerable=False), rows).text)
    labelled = [
        {"question": q, "context": c, "answers": a} for (q, c), a in zip(rows, ([], ["Anna"]), strict=True)
    ]
    assert uq.evaluate(pointer(3.0), labelled)["model"]["accuracy"] == 1


def test_answers_are_whole_words_and_references_are_found_as_words():
    (question,) = pointer().preprocessing.examples_in([("the", "In Parisville, Anna met anna\nin Paris.")])
    first = question.within.start
    assert cut_from(question, first + 1, first + 1).text == "Parisville"
    assert spans_of(question, ["Paris"]) == [(first + 8, first + 8)]
    assert spans_of(question, ["ANNA in", "Rome"]) == [(first + 6, first + 7)]


@pytest.mark.parametrize(
    ("passage", "piece", "answer"),
    [
        ("हिन्दी में", "हि", "हिन्दी"),
        ("cafe\u0301 a", "cafe", "cafe\u0301"),
        ("서울에서 산다", "서울", "서울"),
        ("อยู่ที่กรุงเทพมานาน", "กรุงเทพ", "กรุงเทพ"),
    ],
)
def test_an_answer_keeps_its_marks_and_takes_in_no_phrase_of_an_unspaced_script(passage, piece, answer):
    offsets = np.array([[passage.index(piece), passage.index(piece) + len(piece)]])
    assert (
        cut_from(SimpleNamespace(passage=passage, tokens=SimpleNamespace(offsets=offsets)), 0, 0).text
        == answer
    )


def test_characters_are_those_of_the_passage_as_given_and_it_names_the_row(tmp_path, capsys):
    rows = [{"q": " the", "p": passage} for passage in ("\n  the Anna was ", "the Paris")]
    (data := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    model = uq.convert(bert(), "source", tokenizer=tokenizer())
    uq.save(uq.calibrate(model, questions(60)), file := tmp_path / "m.safetensors")
    status, out, err = run(capsys, "predict", file, data, "--text", "q", "--text", "p", "--json")
    assert not status, err
    for row, found in zip(rows, map(json.loads, out.splitlines()), strict=True):
        assert row["p"][found["start"] : found["end"]] == found["text"] != ""
        assert found["input"] == f"the | {row['p'].strip()}" and "is_ood" in found


def test_compare_ranks_the_methods():
    found = uq.compare(bert(), questions(8), questions(16, 1), methods=["mc-dropout"], tokenizer=tokenizer())
    assert "mc-dropout" in {row["name"] for row in found["rows"]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (("the " * 30, "Anna"), "question of 32 tokens, and the limit is 18"),
        (("the", "a " * 20_001), "passage of 20,001 tokens"),
        (("the [SEP] film", "Anna"), r"\[SEP\] in its question"),
        (("the", "\u200b"), "cannot read"),
        ({"question": "the", "passage": "Anna"}, "context"),
    ],
)
def test_bad_rows_are_named(row, message):
    with pytest.raises(uq.UQError, match=message):
        pointer().preprocess([row])


def test_a_coverage_that_cannot_be_given_is_not_passed_over():
    with pytest.warns(uq.UQWarning, match="no prediction sets"):
        uq.calibrate(pointer(), questions(60), coverage=0.95)


def test_the_promise_holds_and_survives_saving(tmp_path):
    model = uq.calibrate(pointer(), questions(600), max_error=0.1)
    uq.save(model, tmp_path / "m.safetensors")
    loaded, test = uq.load(tmp_path / "m.safetensors", base=Pointer()), questions(600, 1)
    found = uq.evaluate(loaded, test)
    assert found["decisions"]["acceptance"]["error_accepted"] < 0.1 < 1 - found["model"]["accuracy"]
    assert found["decisions"]["acceptance"]["accepted"] > 0.4
    assert_close(answers(loaded, test).accepted, answers(model, test).accepted)
    test[7]["answers"], test[7]["context"] = ["story"], "Anna was in a story"
    assert uq.rank(loaded, test, "label-error", 1)[0]["index"] == 7
    assert uq.drift(loaded, [row | {"context": "a dull film"} for row in test[:80]])["drifted"]


@pytest.mark.parametrize("method", ["abnn", "mc-dropout", "batch-ensemble", "lora-ensemble", "tradi"])
def test_conversions_learn_and_give_each_word_a_spread(method, tmp_path):
    rows = questions(48)
    model, targets = uq.convert(bert(), method, tokenizer=tokenizer()), [row["answers"] for row in rows]
    before = model.loss_without_noise(model.inputs(model.preprocess(rows)), targets)
    uq.finetune(model, rows, 2, batch_size=16, lr=0.01, progress=False)
    assert model.loss_without_noise(model.inputs(model.preprocess(rows)), targets) < before
    uq.save(uq.calibrate(model, questions(60, 1), samples=4), tmp_path / "m.safetensors")
    p, alone = answers(model, rows), answers(uq.load(tmp_path / "m.safetensors"), rows[:1])
    assert p.epistemic.max() > 0 and all("epistemic" in word for words in p.words for word in words)
    assert alone.text == p.text[:1]
    assert_close(
        (alone.confidence, alone.ood_score), (p.confidence[:1], p.ood_score[:1]), atol=1e-3, rtol=1e-3
    )


def test_the_export_decides_as_the_model_does_and_defers_what_passes_a_window(tmp_path):
    net = network("BertForQuestionAnswering", num_hidden_layers=1)
    model = uq.convert(net, "source", tokenizer=tokenizer(), preprocessing={"max_length": 30})
    rows = [row for row in questions(500) if len(row["context"].split()) < 20]
    taught = [row | {"answers": [text]} for row, text in zip(rows, answers(model, rows).text, strict=True)]
    uq.export(uq.calibrate(model, taught, max_error=0.1), tmp_path / "m.onnx", decisions=True)
    session, asked = onnxruntime.InferenceSession(tmp_path / "m.onnx"), rows[:20]
    batch = tokenizer()(
        [row["question"] for row in asked] + ["the"],
        [row["context"] for row in asked] + ["a " * 33],
        padding=True,
        return_tensors="np",
    )
    start, end, accepted = map(
        torch.tensor, session.run(["start_token", "end_token", "accepted"], dict(batch))
    )
    p = answers(model, asked)
    assert_close((start[:-1], end[:-1], accepted[:-1]), (p.start_token, p.end_token, p.accepted))
    assert p.accepted.any() and not accepted[-1]


def test_the_commands_of_the_docs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    folder(tmp_path / "distilbert-base-cased-distilled-squad", bert())
    for name, count in (("val", 120), ("new", 3)):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in questions(count)))
    for line in blocks("docs/questions.md", "sh")[0].replace("hf-hub:distilbert/", "").splitlines():
        status, printed, errors = run(capsys, *shlex.split(line)[1:])
        assert status == 0, errors
    for row, record in zip(questions(3), map(json.loads, printed.splitlines()), strict=True):
        assert row["context"][record["start"] : record["end"]] == record["text"] and record["words"]
