import csv
import gc
import json
import weakref
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import networks
import pytest
import torch
from commands import image_folders, run
from matplotlib.text import Text
from networks import TinyResNet, batch, filled, mlp

import uqconvert as uq
from uqconvert.decisions.results import Audit
from uqconvert.engine.trunk_cache import SplitTrunk
from uqconvert.evaluation.comparing import ORDER
from uqconvert.evaluation.scored import Scored
from uqconvert.evaluation.screening import Screen
from uqconvert.evaluation.verdicts import Entry, winner_among
from uqconvert.methods import METHODS
from uqconvert.tasks.regression.scorer import RegressionMeasures
from uqconvert.training.probing import linear_probe

NET = filled(mlp())


def overconfident(size, seed):
    """A temperature of 3 is exactly right for these labels, so nothing can beat it."""
    x = 3 * batch((6,), size, seed)
    return x, torch.multinomial(
        (NET(x).detach() / 3).softmax(1), 1, generator=torch.Generator().manual_seed(seed)
    )[:, 0]


def compared(**settings):
    settings = {"methods": ["mc-dropout", "abnn"], "progress": False} | settings
    return uq.compare(NET, overconfident(64, 1), overconfident(400, 2), **settings)


def test_every_method_takes_part():
    assert set(ORDER) == set(METHODS) - {"source"}


@pytest.mark.usefixtures("all_resamples")
def test_it_says_so_when_nothing_beats_the_temperature():
    result = compared()
    assert {row["name"] for row in result["rows"]} == {"source", "source + temperature", "mc-dropout", "abnn"}
    assert [row["nll"] for row in result["rows"]] == sorted(row["nll"] for row in result["rows"])
    assert result["verdict"].startswith("Nothing beats source + temperature")
    assert result["winner"] == "source + temperature" and result["examples"] == 200
    assert result.model.method.name == "source" and result.best_method.method.name == result["best_method"]
    assert compared(ood={"far": 9 * batch((6,))})["difference"]["nll"] == result["difference"]["nll"]


def test_a_method_that_does_help_wins():
    result = uq.compare(NET, new_task(500, 1), new_task(200, 2), methods=["abnn"], epochs=10, progress=False)
    assert result["verdict"].startswith("abnn beats source + temperature")


def new_task(size, seed):
    x = batch((6,), size, seed)
    return x, (x[:, 0] > 0).long() + (x[:, 1] > 1)


def test_a_backbones_source_is_a_linear_probe_which_is_saved_whole(tmp_path):
    (x, y), val = new_task(200, 1), new_task(200, 2)
    result = uq.compare(NET, (x, y), val, num_classes=3, max_cost=1e-3, progress=False)
    assert {row["name"] for row in result["rows"]} == {"source", "source + temperature", "lora-ensemble"}
    assert not result["failed"] and NET[-1].out_features == 4
    features = NET[:-1](x).detach(), NET[:-1](val[0]).detach()
    probe = linear_probe(features[0], y, 3, result.model.task.likelihood)
    uq.save(result.model, tmp_path / "model.safetensors")
    logits = uq.load(tmp_path / "model.safetensors", base=mlp()).sample(val[0])[0]
    torch.testing.assert_close(logits, torch.nn.functional.linear(features[1], *probe), atol=0.05, rtol=0)
    assert (logits.argmax(1) == val[1]).float().mean() > 0.7


def test_a_named_method_that_cannot_train_a_new_head_is_listed():
    methods = ["mc-dropout", "laplace", "duo", "batch-ensemble"]
    result = uq.compare(NET, new_task(64, 1), new_task(80, 2), num_classes=3, methods=methods, progress=False)
    assert set(result["failed"]) == set(methods[:3]) and result["best_method"] == "batch-ensemble"


@pytest.mark.parametrize(
    ("train", "task", "cause"),
    [
        (None, None, "from labels"),
        (batch((6,), 40), None, "label"),
        (new_task(40, 1), "regression", "regression"),
    ],
)
def test_a_new_head_that_no_probe_can_fit_is_refused(train, task, cause):
    with pytest.raises(uq.UQError, match=cause):
        uq.compare(NET, train, new_task(40, 2), num_classes=1 if task else 3, task=task, progress=False)


def test_one_failure_does_not_end_the_run(monkeypatch):
    monkeypatch.setattr(uq.ABNN, "fit", lambda *_: 1 / 0)
    result = compared()
    assert result["best_method"] == "mc-dropout" and "ZeroDivisionError" in result["failed"]["abnn"]


@pytest.mark.parametrize("limit", [{"budget": 1e-9}, {"max_cost": 1e-3}])
def test_limits(limit):
    result = compared(**limit)
    assert result.model.method.name == "source" and "No method" in result["verdict"]


def test_regression():
    def data(seed):
        return (x := batch((6,), 80, seed)), NET(x).detach() + 0.3 * batch((4,), 80, seed + 5)

    result = uq.compare(
        NET, data(1), data(2), task="regression", methods=["laplace", "mc-dropout"], progress=False
    )
    assert not result["failed"] and result.model.predict(batch((6,))).variance.min() > 0
    assert uq.plots.quality_against_cost(result).axes


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.sources = set(), "", []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_commands_keep_users_text_as_text(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, arch = (
        ["=1+1", "<script>", "007", "@a"],
        ("--arch", f"{networks.__file__}:TinyResNet"),
    )
    torch.save(filled(TinyResNet()).state_dict(), "net.pt")
    for folder in ("train", "val"):
        image_folders(Path(folder), names, count=10, side=8)
    other = image_folders(Path("_<i>$x^$"), "a", side=8)
    common = ("--data", "train", "--ood", other, "--report", "page.html", *arch)
    status, out, _ = run(
        capsys, "compare", "net.pt", *common, "--val", "val", "--input-size", 8, "--method", "abnn", "--json"
    )
    assert status == 0 and "source + views + temperature" in [row["name"] for row in json.loads(out)["rows"]]
    assert len(Page("page.html").sources) == 5 + 8
    assert run(capsys, "evaluate", "net.best.safetensors", *common)[0] == 0
    page = Page("page.html")
    assert other.name in page.text and not page.tags & {"script", "i"}
    assert all(source.startswith("data:image/png") for source in page.sources)
    # The winner was chosen on val, so its guarantees need other examples.
    fresh = image_folders(Path("held-out"), names, count=10, side=8)
    assert run(capsys, "calibrate", "net.best.safetensors", "--val", fresh, *arch)[0] == 0
    Path("val/007").rename("=folder")
    rows = list(
        csv.DictReader(
            run(capsys, "predict", "net.best.safetensors", "=folder", "--csv", *arch)[1].splitlines()
        )
    )
    assert (
        len(rows) == 10
        and rows[0]["input"].startswith("./=")
        and rows[0]["class"] in {"'=1+1", "<script>", "'007", "'@a"}
    )
    assert set(json.loads(rows[0]["prediction_set"])) <= set(names) and rows[0]["is_ood"] in ("True", "False")


def test_the_losers_are_freed_as_it_goes(monkeypatch):
    weights, alive = [], []

    def watching(*args, **options):
        alive.append(sum(each() is not None for each in weights))
        weights.append(weakref.ref(next((model := uq.convert(*args, **options)).parameters())))
        return model

    monkeypatch.setattr("uqconvert.evaluation.comparing.convert", watching)
    monkeypatch.setattr("uqconvert.evaluation.contest.Contest._cost", lambda *_: 1.0)
    gc.disable()
    try:
        compared(methods=["mc-dropout", "abnn", "vi", "batch-ensemble"])
    finally:
        gc.enable()
    assert alive == [0, 1, 2, 2, 2]  # The source, and the best so far.


def test_names_in_a_crowded_plot_do_not_overlap():
    rows = [{"name": f"method {i}", "cost": 1 + i / 50, "nll": i % 3 / 100} for i in range(40)]
    rows += [{"name": "source", "cost": 1, "nll": 0}, {"name": "far", "cost": 30, "nll": 1}]
    figure = uq.plots.quality_against_cost({"rows": rows, "winner": "method 39"})
    figure.draw_without_rendering()
    boxes = {text.get_text(): Text.get_window_extent(text) for text in figure.axes[0].texts}
    assert {"method 39", "source", "far"} <= set(boxes)
    assert all(box.count_overlaps(boxes.values()) == 1 for box in boxes.values())


def test_hopeless_methods_are_dropped_and_the_partner_is_shown():
    def halves(size, seed):
        x = batch((6,), size, seed)
        return x, (x[:, :4] + 0.3 * batch((4,), size, seed + 9)).argmax(1)

    partner = torch.nn.Linear(6, 4)
    partner.load_state_dict({"weight": torch.eye(4, 6), "bias": torch.zeros(4)})
    result = uq.compare(NET, halves(200, 1), halves(400, 2), partner=partner, progress=False)
    assert result["winner"] == "duo" and "partner alone is better" in result["verdict"]
    assert "partner alone" in [row["name"] for row in result["rows"]]
    dropped = {name for name, cause in result["failed"].items() if "short trial" in cause}
    assert len(dropped) >= 10 and "sgmcmc" in dropped


@pytest.mark.parametrize("has_learnt", [True, False])
def test_a_family_is_spared_its_trials_only_where_the_source_has_learnt_the_data(has_learnt, monkeypatch):
    def data(size, seed):
        """The source is half right, and the partner knows the rest."""
        x = 3 * batch((6,), size, seed)
        return x, (NET(x) / NET(x).std() + x[:, :4] / 4).argmax(1)

    x, y = data(300, 1)
    logits = NET(x).detach()
    sure = logits.softmax(1).amax(1).argsort(descending=True)[:64]
    train = (x[sure], logits[sure].argmax(1)) if has_learnt else (x, y)
    partner, tried = torch.nn.Linear(6, 4), []
    partner.load_state_dict({"weight": torch.eye(4, 6), "bias": torch.zeros(4)})
    # The trial of abnn goes badly wrong, so it speaks for no other method.
    gains = {"abnn": -9.0}
    monkeypatch.setattr(Screen, "_gain", lambda _, m, **__: tried.append(m.title) or gains.get(m.title, 0))
    result = uq.compare(NET, train, data(400, 2), partner=partner, progress=False)
    assert result["winner"] == "duo" and "same way as mc-dropout" in result["failed"]["moments"]
    assert ("lora-ensemble" in result["failed"]) == has_learnt
    if has_learnt:
        assert [name for name in tried if name != "mcbn"] == [
            "lora-ensemble",
            "mc-dropout",
            "laplace",
            "abnn",
            "tradi",
        ]
        assert "same way as lora-ensemble and tradi" in result["failed"]["swag"]
    else:
        assert {"tradi", "swag", "ensemble"} <= set(tried)


def test_the_source_meets_each_view_of_an_image_once(monkeypatch):
    net, x, rows = filled(TinyResNet()), batch((3, 16, 16), 40), []
    val, call = (x, net(x).argmax(1)), SplitTrunk.__call__

    def counting(trunk, tensors, cache):
        def stem(images):
            rows.append(len(images))
            return trunk.stem(images)

        return call(replace(trunk, stem=stem), tensors, cache)

    monkeypatch.setattr("uqconvert.engine.trunk_cache._FEWEST_ACTIVATIONS", 1)
    monkeypatch.setattr(SplitTrunk, "__call__", counting)
    settings = {"methods": ["duo"], "partner": filled(TinyResNet(), 5), "example_input": x, "progress": False}
    uq.compare(net, None, val, **settings)
    # The source has the pool of 20 views in one half and 8 in the other. The partner has 8 in both.
    assert 20 * (20 + 8) + 40 * 8 <= sum(rows) <= 20 * (21 + 8) + 40 * 8 + 20


@pytest.mark.usefixtures("all_resamples")
def test_among_models_that_tie_the_cheapest_wins():
    noise = torch.randn(4, 300, generator=torch.Generator().manual_seed(0))
    rows = {"baseline": (1.0, 1), "dear": (0.59, 9), "cheap": (0.6, 2), "cheapest but beaten": (0.85, 1.5)}
    entries = {}
    for (name, (nll, cost)), own in zip(rows.items(), noise, strict=True):
        losses = nll + 0.4 * (own - own.mean())
        blank = dict.fromkeys(
            ("epistemic", "variance", "squared_error", "coverage", "width"), torch.ones(300)
        )
        scored = Scored(RegressionMeasures(example=torch.arange(300), nll=losses, **blank), {}, Audit())
        entries[name] = Entry(scored.metrics(name=name, cost=cost), scored, NET)
    assert winner_among(list(entries.values()), entries["baseline"]).name == "cheap"
