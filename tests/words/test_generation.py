"""The task `generation`, on tiny random models, against the library's own `generate`."""

import json

import pandas as pd
import pytest
import torch
from commands import run
from torch.testing import assert_close
from writers import BART, CHAT, GPT2, LLAMA, PROMPT, T5, labelled, questions, tokenizer, writer

import uqconvert as uq
from uqconvert.data.preprocessing.prompt import UNSPELT, PromptPreprocessing
from uqconvert.extend import register_confidence, register_judge
from uqconvert.tasks.words import confidences, judging

NEW_TOKENS = 10


def converted(net=None, method="source", chat=None, **options):
    options = {"prompt": PROMPT, "max_new_tokens": NEW_TOKENS} | options
    return uq.convert(net or writer(), method, tokenizer=tokenizer(chat), **options)


def predicted(model, rows):
    return model.predict(model.preprocess(rows))


def generated(net, ids, **settings):
    """One prompt alone: its answer's tokens, and their probability."""
    found = net.generate(
        ids,
        do_sample=False,
        max_new_tokens=NEW_TOKENS,
        output_scores=True,
        return_dict_in_generate=True,
        **settings,
    )
    tokens = found.sequences[0, -len(found.scores) :]
    return tokens, torch.cat(found.scores).softmax(1)[range(len(tokens)), tokens].prod()


@pytest.fixture(scope="module", autouse=True)
def large_batches():
    """A tiny model's time is all in the steps of `generate`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PromptPreprocessing, "batch_size", 100)
        yield


@pytest.fixture(scope="module")
def calibrated():
    model = converted()
    return uq.calibrate(model, labelled(model, 600), max_error=0.15, target="answers")


@pytest.mark.parametrize(
    ("name", "own"),
    [
        (T5, {}),
        (GPT2, {"pad_token_id": None}),
        (LLAMA, {"suppress_tokens": [7, 8], "begin_suppress_tokens": [1], "eos_token_id": [1, 9]}),
        (BART, {"forced_bos_token_id": 3, "bad_words_ids": [[10]]}),
    ],
)
def test_a_padded_batch_gives_what_generate_gives_for_each_prompt_alone(name, own):
    net, rows, words = writer(name), questions(8), tokenizer()
    net.generation_config.update(**own)
    p = predicted(converted(net, max_new_tokens=NEW_TOKENS - (name == BART)), rows)
    ends = torch.tensor(net.generation_config.eos_token_id).view(-1)
    for at, row in enumerate(rows):
        tokens, probability = generated(net, words(PROMPT.format(**row), return_tensors="pt").input_ids)
        ended = bool(torch.isin(tokens[-1], ends))
        written = words.decode(tokens[: len(tokens) - ended], skip_special_tokens=True)
        assert p.text[at].replace(UNSPELT, "").split() == written.split()
        assert p.cut[at] != ended and [word["text"] for word in p.words[at]] == p.text[at].split()
        assert_close(p.confidence[at], probability, rtol=1e-3, atol=2e-6)
    assert len(set(p.text)) > 1 and p.epistemic is None


def test_the_models_own_sampling_and_a_users_own_padding_change_nothing():
    rows, net = questions(6), writer()
    expected = predicted(converted(net), rows)
    net.generation_config.update(do_sample=True, num_beams=3, repetition_penalty=5.0, min_new_tokens=9)
    padded_right = tokenizer()([PROMPT.format(**row) for row in rows], padding=True, return_tensors="pt")
    found = converted(net).predict(padded_right)
    assert found.text == expected.text and net.generation_config.num_beams == 3 and net.config.use_cache
    assert_close(found.confidence, expected.confidence)


def test_a_model_that_reads_its_padding_is_refused():
    with pytest.raises(uq.UQError, match="Padding changes"):
        converted(
            writer(
                "BartForCausalLM",
                d_model=16,
                decoder_layers=1,
                decoder_attention_heads=2,
                decoder_ffn_dim=16,
                init_std=0.5,
            )
        )


def test_a_chat_template_runs_once_and_the_file_holds_only_its_markup(tmp_path):
    model, row = converted(chat=CHAT), questions(1)[0]
    uq.save(model, tmp_path / "m.safetensors")
    message = [{"role": "user", "content": PROMPT.format(**row)}]
    expected = tokenizer(CHAT).apply_chat_template(message, add_generation_prompt=True, return_dict=True)
    assert uq.load(tmp_path / "m.safetensors").preprocess(row)["input_ids"].tolist() == [
        expected["input_ids"]
    ]
    assert b"endfor" not in (tmp_path / "m.safetensors").read_bytes()
    assert not uq.convert(writer(), "source", tokenizer=tokenizer(CHAT), chat=False).preprocessing.chat


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chat": "{{ messages[0].content | upper }}"}, "rewrites a message"),
        ({"chat": "{{ messages.__class__.__mro__ }}"}, "chat template fails"),
        ({"prompt": "no column"}, "names no column"),
        ({"prompt": "{a:>9999999999}"}, "do not name a column"),
        ({"prompt": "{a"}, "cannot be read"),
        ({"net": writer(GPT2), "max_new_tokens": 62}, "64 positions"),
        ({"num_classes": 3}, "no classes"),
        ({"method": "laplace"}, "laplace cannot convert a generation model"),
    ],
)
def test_what_cannot_be_converted_is_named(options, message):
    with pytest.raises(uq.UQError, match=message):
        converted(**options)


def test_rows_of_any_form_fill_the_template_as_text():
    model = converted(prompt=r"{{{a.b}}}\n{c} {a.b}")
    rows = [{"c": "{a.b} dog", "A.B": "cat"}]
    for form in (rows, rows[0], pd.DataFrame(rows), [("cat", "{a.b} dog")]):
        assert [each.text for each in model.preprocessing.examples_in(form)] == ["{cat}\n{a.b} dog cat"]
    for form, message in ((["cat"], "does not hold what the model reads"), ([{"c": "x"}], "no column 'a.b'")):
        with pytest.raises(uq.UQError, match=message):
            model.preprocess(form)


def test_a_prompt_keeps_its_space_in_a_table_as_in_a_list():
    known, prompt = converted(prompt=None).preprocessing, "  red)\n"
    assert [known.examples_in(form)[0].text for form in ([prompt], [{"prompt": prompt}])] == [prompt] * 2


def test_an_unknown_judge_and_a_lack_of_references_are_named_before_any_decoding(monkeypatch):
    model = converted(judge="nope")
    monkeypatch.setattr(type(model.task), "draws", None)
    with pytest.raises(uq.UQError, match="'nope' is not registered"):
        uq.calibrate(model, (questions(60), ["red"] * 60))
    with pytest.raises(uq.UQError, match="column of reference answers"):
        uq.evaluate(model, questions(2))


def test_a_part_of_a_prompt_may_be_empty_but_not_all():
    model = converted()
    with pytest.warns(uq.UQWarning, match="nothing in 'context' in 1 rows"):
        assert model.preprocessing.examples_in([("red", "cat"), ("", "dog")])[1].text == " what dog"
    with pytest.raises(uq.UQError, match="row 1, is empty"):
        model.preprocess([("red", "cat"), ("", "")])


def test_labelled_data_of_any_form_scores_alike():
    model, plain = converted(), converted(prompt=None)
    rows = labelled(model, 12)
    answers, prompts = [row["answers"] for row in rows], [PROMPT.format(**row) for row in rows]
    forms = (rows, (rows, answers), list(zip(rows, answers, strict=True)), (model.preprocess(rows), answers))
    found = [uq.evaluate(model, form)["model"]["nll"] for form in forms]
    found += [uq.evaluate(plain, [(a, b) for a, (b,) in zip(prompts, answers, strict=True)])["model"]["nll"]]
    assert found == pytest.approx(found[:1] * 5, rel=1e-4)


def test_compare_ranks_the_methods_that_can_write():
    rows, options = (
        labelled(converted(), 24),
        {"tokenizer": tokenizer(), "prompt": PROMPT, "max_new_tokens": 2},
    )
    found = uq.compare(writer(), rows[:8], rows[8:], methods=["lora-ensemble", "laplace"], **options)
    assert {row["name"] for row in found["rows"]} == {"source", "source + temperature", "lora-ensemble"}
    assert "cannot convert" in found["failed"]["laplace"]


def test_without_a_template_one_column_is_the_prompt():
    model, rows = converted(prompt=None), questions(30)
    assert predicted(model, "red cat").text == predicted(model, [{"prompt": "red cat", "note": "a b"}]).text
    with pytest.raises(uq.UQError, match="--prompt '{context} {question}'"):
        model.preprocess(rows)
    table = {"story": [row["context"] for row in rows], "gist": [f"{row['context']} dog" for row in rows]}
    uq.calibrate(model, table, target="gist", false_alarm=None)
    assert predicted(model, table).text == predicted(model, table["story"]).text


def test_a_long_prompt_is_refused_and_never_cut():
    model = converted(writer(GPT2), prompt=None)
    assert len(predicted(model, "red " * 53 + "red").text) == 1
    for text, message in (
        ("red " * 55, r"index 1, makes a prompt of 5\d tokens, and the limit is 54"),
        ("red " * 300_000, "1,200,000 characters"),
    ):
        with pytest.raises(uq.UQError, match=message):
            model.preprocess(["cat", text])
    with pytest.raises(uq.UQError, match="55 tokens"):
        model.predict({"input_ids": torch.full((1, 55), 7)})


def test_one_line_ends_an_answer_at_its_first_break():
    whole, first = (predicted(converted(one_line=each), questions(30)) for each in (False, True))
    assert any("\n" in text for text in whole.text)
    assert first.text == [text.partition("\n")[0] for text in whole.text]
    assert first.cut.sum() < whole.cut.sum()


def test_the_promise_holds_and_a_cut_answer_is_deferred(calibrated, tmp_path):
    rows = labelled(converted(), 400, seed=1)
    uq.save(calibrated, tmp_path / "m.safetensors")
    p, before = predicted(uq.load(tmp_path / "m.safetensors"), rows), predicted(calibrated, rows)
    assert (p.text, p.words, p.accepted.tolist()) == (before.text, before.words, before.accepted.tolist())
    wrong = torch.tensor([row["answers"] == ["zebra"] for row in rows])
    assert wrong[p.accepted].float().mean() <= 0.15 < wrong.float().mean() and p.accepted.sum() > 40
    assert p.cut.any() and not p.accepted[p.cut].any()
    found = uq.evaluate(calibrated, rows)
    assert found["model"]["accuracy"] == pytest.approx(1 - wrong.float().mean().item())
    assert found["model"]["word_auroc"] > found["source"]["word_auroc"] + 0.05
    assert found["model"]["word_ece"] < found["source"]["word_ece"] and found["difference"]["nll"]["high"] < 0
    assert found["decisions"]["acceptance"]["accepted"] == pytest.approx(p.accepted.float().mean().item())


def test_cut_and_unspelt_answers_are_deferred_even_if_all_are_right():
    model, rows = converted(max_new_tokens=3), questions(300)
    p = predicted(model, rows)
    with pytest.warns(uq.UQWarning, match="reach the length limit"):
        uq.calibrate(model, (rows, p.text), max_error=0.2, false_alarm=None)
    unspelt = torch.tensor([UNSPELT in text for text in p.text])
    assert 0 < p.cut.sum() < len(rows) and (unspelt & ~p.cut).any()
    assert torch.equal(predicted(model, rows).accepted, ~p.cut & ~unspelt)
    assert model.preprocessing.text_of([[7, 2, 5, 3, 1]]) == [f"red{UNSPELT}s"]


def test_drift_rank_and_export(calibrated, tmp_path):
    rows, odd = (
        labelled(converted(), 100, seed=2),
        [{"context": "s" * n, "question": "ish"} for n in range(9, 60)],
    )
    assert uq.drift(calibrated, odd)["drifted"] and not uq.drift(calibrated, rows)["drifted"]
    assert predicted(calibrated, odd).is_ood.float().mean() > 0.9
    surest = int(predicted(calibrated, rows).confidence.argmax())
    rows[surest]["answers"] = ["zebra", "yak"]
    (first,) = uq.rank(calibrated, rows, "label-error", 1)
    assert (first["index"], first["given"]) == (surest, ["zebra", "yak"])
    assert all(
        "text" in row for by in ("uncertain", "unfamiliar") for row in uq.rank(calibrated, rows, by, 2)
    )
    with pytest.raises(uq.UQError, match="does not export"):
        uq.export(calibrated, tmp_path / "m.onnx")


def test_the_tolerance_moves_what_is_wrong():
    model, rows = converted(), questions(200)
    # The reference has one word more, so an answer of n words has an F1 of 2n / (2n + 1).
    data = (rows, [f"{text} zebra" for text in predicted(model, rows).text])
    counts = torch.tensor([len(words) for words in predicted(model, rows).words])
    for tolerance, fewest in ((None, 1), (0.2, 2)):
        uq.calibrate(model, data, max_error=0.9, tolerance=tolerance, false_alarm=None)
        assert uq.evaluate(model, data)["model"]["accuracy"] == pytest.approx(
            (counts >= fewest).float().mean()
        )
    with pytest.raises(uq.UQError, match="out of range"):
        uq.calibrate(model, data, max_error=0.1, tolerance=1)


def test_a_judge_and_a_confidence_of_ones_own(tmp_path, monkeypatch):
    monkeypatch.setattr(judging, "JUDGES", dict(judging.JUDGES))
    monkeypatch.setitem(confidences.CONFIDENCES, "has_no_cat", lambda t: ~((t.ids == 10) & t.mask).any(1))
    with pytest.raises(uq.UQError, match="already a confidence"):
        register_confidence(type("has_no_cat", (), {}))
    judge, rows = lambda answer, reference: reference not in answer, questions(400)
    model = uq.calibrate(
        converted(judge=judge), (rows, ["cat"] * len(rows)), max_error=0.15, false_alarm=None
    )
    uq.save(model, tmp_path / "m.safetensors")
    del judging.JUDGES[model.task.judge]
    p = predicted(loaded := uq.load(tmp_path / "m.safetensors"), rows)
    assert loaded.task.confidence("has_no_cat", p).tolist() == ["cat" not in text for text in p.text]
    assert "has_no_cat" in loaded.task.confidences and p.accepted is not None
    with pytest.raises(uq.UQError, match="register_judge"):
        uq.evaluate(loaded, (rows[:2], ["cat"] * 2))
    register_judge(judge, model.task.judge)
    right = sum("cat" not in text for text in p.text[:40]) / 40
    assert uq.evaluate(loaded, (rows[:40], ["cat"] * 40))["model"]["accuracy"] == pytest.approx(right)


@pytest.mark.parametrize(
    ("method", "name"),
    [("abnn", T5), ("mc-dropout", GPT2), ("batch-ensemble", LLAMA), ("lora-ensemble", GPT2), ("tradi", BART)],
)
def test_a_conversion_learns_and_its_draws_score_the_one_answer(method, name, tmp_path):
    model, rows = converted(writer(name), method), questions(32)
    data, batch = (rows, ["red fish"] * len(rows)), model.preprocess(rows)

    def loss():
        with model.noise_off(), torch.no_grad():
            return model.loss_without_noise(model.inputs(batch), data[1])

    before = loss()
    uq.finetune(model, data, 2, batch_size=8, lr=0.01, optimizer="adam", progress=False)
    assert loss() < before
    uq.save(model, tmp_path / "m.safetensors")
    p, alone = (
        model.predict(batch, samples=4),
        uq.load(tmp_path / "m.safetensors").predict(model.preprocess(rows[:1]), samples=4),
    )
    with model.noise_off():
        assert model.predict(batch).text == p.text
    assert p.epistemic.max() > 0 and max(word["epistemic"] for words in p.words for word in words) > 0
    assert alone.text == p.text[:1]
    assert_close(
        (alone.confidence, alone.epistemic), (p.confidence[:1], p.epistemic[:1]), rtol=1e-3, atol=1e-5
    )


def test_the_encoder_runs_once_and_the_confidence_is_the_mean_over_the_draws():
    net, calls = writer(T5), []
    model, rows = converted(net, "mc-dropout", start="decoder", p=0.1), questions(4)
    model.sampler.net.encoder.block[0].register_forward_hook(lambda *_: calls.append(1))
    p = model.predict(batch := model.preprocess(rows), samples=4)
    assert len(calls) == 1
    ids, _ = generated(net, prompt := batch["input_ids"][:1, batch["attention_mask"][0] == 1])
    before = torch.cat([torch.tensor([0]), ids[:-1]])[None]
    logits = model.sample({"input_ids": prompt, "decoder_input_ids": before}, 4, fast=False)[:, 0]
    assert_close(
        p.confidence[0], logits.softmax(2)[:, range(len(ids)), ids].prod(1).mean(), rtol=1e-3, atol=0
    )


def test_the_commands(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    writer(T5, tie_word_embeddings=False).save_pretrained("tiny")
    tokenizer().save_pretrained("tiny")
    net = type(writer(T5)).from_pretrained("tiny")
    rows = labelled(converted(net), 300)
    rows[0]["context"] = "<script>alert(1)</script>"
    pd.DataFrame(rows).to_json("val.jsonl", orient="records", lines=True)
    pd.DataFrame(rows[:20]).to_csv("test.csv")
    flags = ["--prompt", PROMPT, "--max-new-tokens", NEW_TOKENS, "--target", "answers", "--groups", "group"]
    status, out, errors = run(capsys, "calibrate", "tiny", "--val", "val.jsonl", "--max-error", 0.3, *flags)
    assert status == 0 and "source + temperature" in out and "150 groups" in errors, errors
    file = "tiny.source.safetensors"
    p = predicted(uq.load(file), rows[:20])
    printed = list(map(json.loads, run(capsys, "predict", file, "test.csv", "--json")[1].splitlines()))
    assert [row["text"] for row in printed] == p.text == predicted(converted(net), rows[:20]).text
    assert [[word["text"] for word in row["words"]] for row in printed] == [text.split() for text in p.text]
    assert "doubtful words" in run(capsys, "predict", file, "test.csv")[1]
    status, out, errors = run(capsys, "evaluate", file, "--data", "test.csv", "--report", "page.html")
    page = (tmp_path / "page.html").read_text()
    assert status == 0 and "Word AUROC" in out and "<script>" not in page and "&lt;script&gt;" in page, errors
    assert (
        page.count("</mark><sub>") == sum(word["confidence"] < 0.8 for words in p.words for word in words) > 0
    )
