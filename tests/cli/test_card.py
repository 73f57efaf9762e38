"""`uqconvert card`"""

import json
import shlex
from pathlib import Path

import pytest
import text_models
import torch
import yaml
from commands import run
from markdown_it import MarkdownIt
from problems import Blobs, Readings
from test_docs import blocks
from toy_detector import scenes, toy_model

import uqconvert as uq
from uqconvert.evaluation.results import read_result
from uqconvert.model.identity import identity_of
from uqconvert.report.card import model_card

BLOBS = Blobs()
AWKWARD = [
    "<script>x</script>",
    "a|b `c` *d*",
    "![i](http://example.com/i.png) &amp; \\",
    "x\n---\n# y \x1b[2J",
]


def calibrated(seed=0, **limits):
    model = BLOBS.source()
    model.class_names = AWKWARD
    return uq.calibrate(model, BLOBS.data(1000, seed), **{"max_error": 0.1} | limits)


@pytest.fixture(scope="module")
def model():
    return calibrated(min_recall=dict.fromkeys(AWKWARD, 0.7))


def card_of(model, test, **fields):
    return model_card(model, [read_result(uq.evaluate(model, test) | fields)], "m")


def test_it_has_the_promises_the_figures_and_the_limits(model):
    x, y = BLOBS.data(300, 1)
    card, accepted = card_of(model, (x, y)), model.predict(x).accepted.double().mean()
    assert "At most 10% of the accepted answers are wrong, with 95% assurance." in card
    assert f"| {accepted:.1%} | " in card and "The test had 300 examples" in card
    assert "none were tested" in card and "does not say what the validation data was" in card
    assert "Do not rely" not in card
    assert "Do not rely on the model on data like near" in card_of(model, (x, y.roll(1)), data="near")
    plain = card_of(BLOBS.source(), (x, y))
    assert "It makes none" in plain and "assurance" not in plain


def test_only_promises_that_the_data_tests_are_said_to_hold():
    model, (x, y) = calibrated(min_recall={AWKWARD[1]: 0.8}), BLOBS.data(1000, 1)
    assert "Every promise held" in card_of(model, (x, y))
    right = (p := model.predict(x)).accepted & (p.label == y)
    for rows, doubt in (
        (y != 1, "so that promise of recall was not tested"),
        (
            torch.cat([(right & (y == label)).nonzero()[:1, 0] for label in range(4)]),
            "so few examples or groups say little",
        ),
    ):
        card = card_of(model, (x[rows], y[rows]))
        assert doubt in card and "Not every promise is confirmed" in card and "Every promise held" not in card


def test_it_says_what_a_promise_is_of_and_where_it_falls_short():
    rare = Blobs((0.5, 0.484, 0.008, 0.008))
    with pytest.warns(uq.UQWarning, match="share a threshold"):
        model = uq.calibrate(rare.source(), rare.data(1200, 2), per_class=True, groups=list(range(1200)))
    x, y = rare.data(400, 1)
    far = torch.arange(400) < 20
    result = uq.evaluate(
        model, (x + 9 * far[:, None], y), groups="rows", by=["*far" if each else "near" for each in far]
    )
    card = model_card(model, [read_result(result)], "m")
    assert "covered only as a group: 2, 3." in card and "a random example of a new group" in card
    assert "fall short of a promise:** \\*far." in card
    common = uq.calibrate(BLOBS.source(), BLOBS.data(1000, 0), per_class=True)
    assert "as a group" not in card_of(common, (x, y))
    readings = Readings()
    model = uq.calibrate(readings.source(), readings.data(300, 0), max_error=0.5, tolerance=2)
    assert "The tolerance is 2, which is how far off a value may be" in card_of(model, readings.data(50, 1))


def test_a_detector_that_accepts_no_box_or_meets_no_object_is_not_praised():
    with pytest.warns(uq.UQWarning, match="No boxes will be accepted"):
        model = uq.calibrate(toy_model(), scenes(60, 0), min_precision=0.999, min_recall=0.3)
    card = card_of(model, scenes(10, 1))
    assert "accepts no box in these images" in card and "Do not rely" in card and "IoU of 0.5" in card
    empty = [(image, {name: each[:0] for name, each in target.items()}) for image, target in scenes(4, 1)]
    assert "no example of any object" in card_of(model, empty)


def test_it_says_if_an_earlier_release_left_examples_in_the_file(model, monkeypatch):
    assert "single examples" not in card_of(model, BLOBS.data(50, 1))
    monkeypatch.setitem(model.policy.detector.state, "knn.bank", torch.zeros(2, 2))
    assert "may give single examples back" in model_card(model, [], "m")


def test_users_text_stays_text_and_no_path_is_shown(model):
    x, y = BLOBS.data(200, 1)
    paths = {"/private/one/far": x + 4, "C:\\private\\two\\far": x - 4}
    result = read_result(
        uq.evaluate(model, (x, y), paths) | {"file": "/private/m", "data": "/private/*test*"}
    )
    text = " ".join(AWKWARD)
    card = model_card(model, [result], text, license=text, data_description=text, base_model="hf-hub:a/b")
    front, body = card.removeprefix("---\n").split("\n---\n")
    assert yaml.safe_load(front)["license"] == text and yaml.safe_load(front)["base_model"] == "a/b"
    assert "private" not in card and "\x1b" not in card and "of far (2) caught" in card
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(body)
    inline = [child for token in tokens for child in token.children or ()]
    assert {each.type for each in inline} == {"text", "strong_open", "strong_close", "code_inline"}
    assert [each.tag for each in tokens if each.type == "heading_open"] == ["h1", *["h2"] * 5]
    for name in AWKWARD[:3]:
        assert f"recall of {name}, with those deferred" in [each.content for each in inline]
    with pytest.raises(uq.UQError, match="OWNER/NAME"):
        model_card(model, [result], "m", base_model="/private/model")


def test_a_model_keeps_its_identity_in_a_file_and_no_other_has_it(model, tmp_path):
    uq.save(model, tmp_path / "m.safetensors")
    loaded = uq.load(tmp_path / "m.safetensors", base=torch.nn.Linear(6, 4))
    assert identity_of(loaded) == identity_of(model)
    plain, changed = BLOBS.source(), BLOBS.source()
    with torch.no_grad():
        next(changed.parameters()).view(-1)[0] += 1e-3
    others = [model, calibrated(), calibrated(seed=1), calibrated(max_error=0.09), plain, changed]
    assert len(set(map(identity_of, others))) == len(others)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("card")
    for name, seed in (("val", 0), ("test", 1)):
        text_models.write_csv(folder / f"{name}.csv", text_models.reviews(60, seed))
    net = text_models.network(num_hidden_layers=1)
    model = uq.convert(net, "mc-dropout", tokenizer=text_models.tokenizer(), p=0.1)
    uq.save(uq.calibrate(model, folder / "val.csv"), folder / "reviews.safetensors")
    return folder, uq.evaluate(model, folder / "test.csv"), model


def test_the_commands_in_the_docs(published, monkeypatch, capsys):
    monkeypatch.chdir(published[0])
    evaluate, card, _upload = blocks("docs/sharing.md", "sh")[0].replace("\\\n", "").splitlines()
    *arguments, _, results = shlex.split(evaluate)[1:]
    # As PowerShell redirects.
    Path(results).write_text(run(capsys, *arguments)[1], encoding="utf-16")
    Path("README.md").write_text("# My project")
    assert run(capsys, *shlex.split(card)[1:])[0] == 2 and Path("README.md").read_text() == "# My project"
    Path("README.md").unlink()
    for _ in ("new", "replaced"):
        assert run(capsys, *shlex.split(card)[1:])[:2] == (0, "Saved README.md\n")
    assert "**Validation data:** English film reviews" in Path("README.md").read_text()


def test_results_that_do_not_show_this_model_are_refused(published, model, tmp_path, capsys):
    folder, result, own = published
    with pytest.warns(uq.UQWarning, match="no accepted"):
        other_draws = uq.evaluate(own, folder / "test.csv", samples=2)
    cases = {
        "Results on test.csv": json.dumps(result),
        "scores another model": json.dumps(uq.evaluate(model, BLOBS.data(50, 1))),
        "does not say which model": json.dumps(result | {"checksum": None}),
        "other draws": json.dumps(other_draws),
        "not a result of evaluate": "Accuracy 90%",
        "is not a result": "[]",
    }
    for number, (expected, content) in enumerate(cases.items()):
        (tmp_path / "r.json").write_text(content)
        status, out, errors = run(
            capsys, "card", folder / "reviews.safetensors", "--results", tmp_path / "r.json"
        )
        assert status == (2 if number else 0) and expected in (errors if number else out)
        assert str(folder) not in out
