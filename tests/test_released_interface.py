"""What was released is still there. Anything may be added to it."""

import json
from importlib import import_module

import pytest
import torch
from interface import FOLDER, SOME, describe, json_keys, keys, parameters
from interface_changes import RULES, breaks
from networks import TinyResNet, batch, filled, labelled, mlp, segmenter
from torch.testing import assert_close

import uqconvert as uq

RELEASES = sorted({FOLDER / "interface-0.1.0.json", *FOLDER.glob("interface-*.json")})


@pytest.fixture(scope="module")
def current():
    return describe()


@pytest.mark.parametrize("section", RULES)
@pytest.mark.parametrize("snapshot", RELEASES, ids=lambda path: path.stem)
def test_what_was_released_is_still_there(current, snapshot, section):
    released = json.loads(snapshot.read_text())
    lost = breaks(released, current, section)
    assert released[section] and not lost, "\n".join(lost)


@pytest.mark.parametrize(
    "options",
    [
        {"tau": 2.0},
        {"length_scale": 0.1, "source_weight_decay": 1e-4},
        {"head": "gaussian"},
        {"head": "quantile"},
        {"head": "mixture", "components": 2},
        {"scaling": "standard"},
        {"scaling": "none", "target_mean": (3.0,), "target_std": (2.0,)},
    ],
    ids=str,
)
def test_convert_takes_the_options_of_regression(options):
    x = batch((6,), 16)
    model = uq.convert(filled(mlp(1)), "mc-dropout", example_input=x, task="regression", **options)
    uq.finetune(model, (x, x[:, :1]), 1, progress=False, device="cpu")
    assert model.predict(x).aleatoric.min() > 0


def test_convert_takes_the_option_of_segmentation():
    x = batch((3, 8, 8))
    model = uq.convert(filled(segmenter()), "abnn", example_input=x, task="segmentation", ignore_index=7)
    masks = model.predict(x).label.clone()
    masks[:, 0] = 7
    assert uq.evaluate(model, (x, masks))["model"]["accuracy"] == 1


def test_the_released_example_of_a_method_still_works(tmp_path):
    example = import_module("released.drop_connect")
    net, x = filled(TinyResNet()), batch((3, 8, 8))
    model = uq.convert(net, "released-drop-connect", example_input=x, p=0.1)
    assert {(edit.path, edit.action) for edit in model.plan.edits} == {
        (path, "weights dropped") for path in ("layer2.0.conv1", "layer2.0.conv2", "fc")
    }
    by_instance = uq.convert(net, example.DropConnect(p=0.1), example_input=x)
    assert_close(by_instance.sample(x), before := model.sample(x))
    with model.noise_off(), torch.no_grad():
        assert_close(model(x), net(x), atol=1e-5, rtol=1e-4)

    x_all, y_all = labelled(net, (3, 8, 8), 96)
    uq.finetune(model, (x_all[:48], y_all[:48]), 1, progress=False, device="cpu", precision=None)
    assert len(before) == 16 and not torch.equal(model.sample(x), before)
    uq.save(uq.calibrate(model, (x_all[48:], y_all[48:])), tmp_path / "model.safetensors")

    loaded = uq.load(tmp_path / "model.safetensors", base=TinyResNet())
    assert loaded.record["calibrated"] and loaded.predict(x).epistemic.min() > 0
    assert_close(loaded.sample(x), model.sample(x, fast=False), atol=1e-4, rtol=1e-4)
    for field in ("probs", "is_ood", "prediction_set"):
        assert_close(getattr(loaded.predict(x), field), getattr(model.predict(x), field))


def lost(section, old, new):
    return "\n".join(breaks({section: old}, {section: new}, section))


def assert_reports(report, expected):
    assert expected in report if expected else report == ""


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        (lambda a, b=1, *, c=2, **rest: 0, None),
        (lambda a, b=1, new=0, *, c=2, newer=0, **others: 0, None),
        (lambda a=0, b=1, c=2, **rest: 0, None),
        (lambda a, b=1, **rest: 0, "c is gone"),
        (lambda x, b=1, *, c=2, **rest: 0, "a is gone"),
        (lambda a, b=1, *, c=2: 0, "** is gone"),
        (lambda b=1, a=0, *, c=2, **rest: 0, "became ['b', 'a']"),
        (lambda a, new=0, b=1, *, c=2, **rest: 0, "became ['a', 'new']"),
        (lambda a, *, b=1, c=2, **rest: 0, "b went from POSITIONAL_OR_KEYWORD to KEYWORD_ONLY"),
        (lambda a, /, b=1, *, c=2, **rest: 0, "a went from POSITIONAL_OR_KEYWORD to POSITIONAL_ONLY"),
        (lambda a, b=5, *, c=2, **rest: 0, "default of b went from 1 to 5"),
        (lambda a, b=1, *, c, **rest: 0, "default of c went from 2 to none"),
        (lambda a, b=1, *, c=2, new, **rest: 0, "new is new and required"),
    ],
)
def test_the_comparison_of_signatures(later, expected):
    old = parameters(lambda a, b=1, *, c=2, **rest: 0)
    assert_reports(lost("signatures", {"f": old}, {"f": parameters(later)}), expected)


def test_an_option_may_be_retuned_but_must_keep_a_default():
    old, retuned, required = ({"f": parameters(f, "p")} for f in (lambda p=1: 0, lambda p=2: 0, lambda p: 0))
    assert not lost("signatures", old, retuned) and f"from {SOME} to none" in lost(
        "signatures", old, required
    )


SEED = {"kind": "value", "default": "0"}
WEIGHTS = {"kind": "value", "default": "'ema'", "choices": ["ema", "raw"]}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"--new": SEED}, None),
        ({"--weights": WEIGHTS | {"choices": ["best", "ema", "raw"]}}, None),
        ({"--seed": None}, "--seed is gone"),
        ({"--new": {"kind": "value"}}, "--new is new and required"),
        ({"--seed": SEED | {"default": "1"}}, "from 0 to 1"),
        ({"--seed": SEED | {"kind": "switch"}}, "from value to switch"),
        ({"--seed": SEED | {"choices": ["0"]}}, "a free value is gone"),
        ({"--weights": WEIGHTS | {"choices": ["ema"]}}, "raw is gone"),
        ({"INPUT": {"kind": "argument"}}, "no longer be repeated"),
        ({"FILE": None}, "became ['INPUT']"),
    ],
)
def test_the_comparison_of_commands(change, expected):
    old = {"FILE": {"kind": "argument"}, "INPUT": {"kind": "argument", "repeats": True}}
    old |= {"--seed": SEED, "--weights": WEIGHTS}
    new = {name: entry for name, entry in (old | change).items() if entry}
    assert_reports(lost("commands", {"c": old}, {"c": new}), expected)


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ({"new": 0, "model": {"nll": 2, "new": 0}, "rows": [{"name": "a", "new": 0}, {"name": "b"}]}, None),
        ({"model": {"loss": 1}, "rows": [{"name": "a"}]}, "result.model: nll is gone"),
        ({"model": 1, "rows": [{"name": "a"}]}, "result.model: it is gone"),
        ({"model": {"nll": 1}, "rows": [{"name": "a"}, {"title": "b"}]}, "result.rows[]: name is gone"),
    ],
)
def test_the_comparison_of_keys(later, expected):
    old = keys("result", {"model": {"nll": 1}, "rows": [{"name": "a"}]})
    assert_reports(lost("keys", old, keys("result", later)), expected)


@pytest.mark.parametrize("result", [[], {"nll": torch.ones(1)}, {"nll": float("nan")}])
def test_a_result_must_be_a_dict_of_json(result):
    with pytest.raises((AssertionError, TypeError, ValueError)):
        json_keys("result", result)


@pytest.mark.parametrize(
    ("later", "broken"),
    [
        ("ab", []),
        ("abc", ["graph ends"]),
        ("ba", ["columns", "graph ends"]),
        ("a", ["names", "columns", "graph ends"]),
    ],
)
def test_the_comparison_of_lists(later, broken):
    sections = ("names", "columns", "graph ends")
    assert [each for each in sections if lost(each, {"x": list("ab")}, {"x": list(later)})] == broken
