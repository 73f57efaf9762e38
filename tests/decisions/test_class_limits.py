"""`min_recall` and `min_precision` hold together with `max_error`, and an ambiguous answer is never accepted."""

import json
import math
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from commands import run
from mapie.risk_control.methods import compute_hoeffding_bentkus_p_value
from problems import Blobs, Tags
from scipy.stats import binom
from sklearn import metrics
from torch import nn

import uqconvert as uq
from uqconvert.decisions.guarantees import Guarantees
from uqconvert.decisions.policy import Policy
from uqconvert.engine.draws import Draws
from uqconvert.tasks.classification.task import Classification

RARE, NAMES = Blobs((0.62, 0.3, 0.08), distance=2.6), ("good", "worn", "defect")
SPLITS, ASSURANCE = 60, 0.8


def scores(size, seed, ties=False):
    (x, y), task = RARE.data(size, seed), Classification(outputs=3)
    logits = (x.round() if ties else x) @ RARE.centres.T + RARE.shares.log()
    return task.scores(task.combine([Draws(logits[None])]), y, None, task.confidences[:1])


def source():
    model = RARE.source()
    model.class_names = NAMES
    return model


@pytest.mark.parametrize(
    ("asked", "ties"),
    [
        ({"min_recall": {2: 0.95}}, False),
        ({"min_precision": {2: 0.85}}, False),
        ({"min_recall": {2: 0.95}, "min_precision": {2: 0.8, 1: 0.95}, "max_error": 0.03}, False),
        ({"min_recall": {2: 0.95, 1: 0.97}, "max_error": 0.03}, True),
        ({"max_error": 0.02, "per_class": True, "coverage": 0.93}, False),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::uqconvert.UQWarning")
@pytest.mark.usefixtures("no_trade")
def test_all_the_limits_hold_at_once_over_many_splits(asked, ties):
    asked, population, broken, shares = (
        Guarantees(assurance=ASSURANCE, **asked),
        scores(60_000, 0, ties),
        0,
        [],
    )
    for seed in range(1, SPLITS + 1):
        splits = scores(700, 2 * seed, ties), scores(1400, 2 * seed + 1, ties)
        accepted = Policy.fit(*splits, asked, class_names=NAMES).decide(population).accepted
        lost = (accepted & population.loss).float()
        broken += (
            any(
                lost[population.labels == label].mean() > 1 - share
                for label, share in asked.min_recall.items()
            )
            or any(
                lost[accepted & (population.predicted == label)].mean() > 1 - share
                for label, share in asked.min_precision.items()
            )
            or bool(lost[accepted].mean() > (asked.max_error or 1))
        )
        shares.append(accepted.float().mean().item())
    assert broken <= binom.ppf(0.99, SPLITS, 1 - ASSURANCE) and sum(shares) / SPLITS > 0.5


def test_the_recall_stops_at_the_last_threshold_that_mapies_test_passes():
    calibration, asked = scores(4000, 2), Guarantees(coverage=None, false_alarm=None, min_recall={2: 0.95})
    accepted = Policy.fit(scores(500, 1), calibration, asked, class_names=NAMES).decide(calibration).accepted
    lost = (accepted & calibration.loss)[calibration.labels == 2]
    risks = np.array([lost.sum(), lost.sum() + 1]) / len(lost) - 1e-9
    own, one_more = compute_hoeffding_bentkus_p_value(risks, len(lost), 0.05, binary=True).flatten()
    assert own <= 0.05 < one_more


def test_the_limits_reach_predict_evaluate_a_file_and_an_export(tmp_path):
    model = uq.calibrate(
        source(), RARE.data(6000, 1), min_recall={"defect": 0.97}, min_precision={"defect": 0.8}
    )
    uq.save(model, tmp_path / "m.safetensors")
    loaded, (x, y) = uq.load(tmp_path / "m.safetensors", base=nn.Linear(6, 3)), RARE.data(8000, 2)
    p, found = loaded.predict(x), json.loads(json.dumps(uq.evaluate(loaded, (x, y))))
    assert loaded.policy.acceptance == model.policy.acceptance and p.accepted.equal(model.predict(x).accepted)
    kept = ((p.label == 2) | ~p.accepted)[y == 2].float().mean().item()
    assert kept >= 0.97 > (p.label == 2)[y == 2].float().mean() and p.accepted.float().mean() > 0.5
    acceptance = found["decisions"]["acceptance"]
    assert acceptance["min_recall"]["defect"]["measured"] == pytest.approx(1 - kept, abs=1e-6)
    assert acceptance["min_precision"]["defect"]["status"] == "held" and acceptance["promise"] is None
    assert found["classes"][2]["recall_with_deferred"] == pytest.approx(kept)
    uq.write_report(found, tmp_path / "report.html")
    assert (
        "Confusion matrix" in (page := (tmp_path / "report.html").read_text()) and "recall of defect" in page
    )
    uq.export(loaded, tmp_path / "m.onnx", decisions=True)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    (accepted,) = session.run(["accepted"], {session.get_inputs()[0].name: x.numpy()})
    assert (accepted != p.accepted.numpy()).sum() <= 1


def test_an_answer_whose_set_holds_another_class_is_not_accepted():
    model = uq.calibrate(source(), RARE.data(4000, 1), max_error=0.1, coverage=0.98, per_class=True)
    p = model.predict(RARE.data(2000, 2)[0])
    several = p.prediction_set.sum(1) > 1
    assert (
        several.float().mean() > 0.05
        and not p.accepted[several].any()
        and p.accepted[~several].float().mean() > 0.9
    )
    raw = model.policy.to_json()
    del raw["acceptance"]["needs_single_class"]
    assert not Policy.from_json(raw, model.policy.tensors()).acceptance.needs_single_class


def test_recall_precision_and_confusion_are_scikit_learns():
    x, y = RARE.data(1000, 1)
    found, label = uq.evaluate(source(), (x, y)), source().predict(x).label
    assert found["confusion"] == metrics.confusion_matrix(y, label).tolist()
    for name in ("recall", "precision"):
        expected = getattr(metrics, f"{name}_score")(y, label, average=None)
        assert [each[name] for each in found["classes"]] == pytest.approx(expected)


def test_a_class_with_too_few_examples_is_named():
    with pytest.warns(
        uq.UQWarning, match=r"No answer will be accepted.*min_recall of defect has \d+ and needs 149"
    ):
        model = uq.calibrate(source(), RARE.data(600, 1), min_recall={"defect": 0.98})
    assert not model.predict(RARE.data(100, 2)[0]).accepted.any()
    with pytest.warns(uq.UQWarning, match="Every answer of such a class will be deferred"):
        p = uq.calibrate(model, RARE.data(600, 1), min_precision={2: 0.98}).predict(RARE.data(500, 2)[0])
    assert not p.accepted[p.label == 2].any() and p.accepted[p.label != 2].float().mean() > 0.8


@pytest.mark.parametrize(
    ("asked", "message"),
    [({"dent": 0.9}, "no class 'dent'"), ({3: 0.9}, "no class 3"), (0.9, "names no class"), ({0: 98}, "98")],
)
def test_a_limit_that_cannot_be_read_is_refused(asked, message):
    with pytest.raises(uq.UQError, match=message):
        uq.calibrate(source(), RARE.data(100, 1), min_recall=asked)


def test_a_number_that_is_a_classs_name_means_that_class():
    asked = Guarantees(min_recall={2: 0.9, 0: 0.8}).for_classes(("1", "2", "3"))
    assert asked.min_recall == {1: 0.9, 0: 0.8}


def test_a_task_without_one_class_for_each_answer_is_refused():
    with pytest.raises(uq.UQError, match="max_missed"):
        uq.calibrate(Tags().source(), Tags().data(100, 1), min_recall={0: 0.9})


def test_the_command_takes_the_limits_keeps_them_and_shows_the_trade(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text("from torch import nn\ndef net(): return nn.Linear(6, 3)\n")
    uq.save(source(), "m.safetensors")
    np.savez("val.npz", **dict(zip("xy", (each.numpy() for each in RARE.data(3000, 1)), strict=True)))
    command = ("calibrate", "m.safetensors", "--val", "val.npz", "--arch", "net.py:net")
    assert run(capsys, *command, "--min-recall", "defect")[0] == 2
    assert run(capsys, *command, "--min-recall", "defect=0.9")[0] == 0
    status, printed, notes = run(capsys, *command, "--max-error", 0.03, "--min-recall", "worn=0.9")
    assert status == 0 and "--min-recall defect=0.9" in notes
    assert "At least 90% of the class defect" in printed and "More labels" in printed


def test_the_trade_says_what_a_calibration_at_each_rate_would_accept():
    splits, asked = (scores(100, 1), scores(200, 2)), Guarantees(max_error=0.03)
    trade = {
        each.max_error: each
        for each in Policy.fit(*splits, replace(asked, max_error=0.05), None, NAMES).trade
    }
    assert list(trade) == [0.02, 0.03, 0.05, 0.1, 0.2] and trade[0.2].accepted > trade[0.05].accepted > 0
    looser = Policy.fit(*splits, replace(asked, max_error=0.1), None, NAMES).decide(splits[1]).accepted
    assert trade[0.1].accepted == pytest.approx(looser.float().mean().item(), abs=0.011)
    assert trade[0.02].accepted == 0 < trade[0.02].more_labels and trade[0.1].more_labels == 0


@pytest.mark.filterwarnings("ignore:No answer will be accepted")
def test_a_stricter_rate_never_takes_fewer_labels():
    for seed in range(10):
        policy = Policy.fit(scores(20, seed), scores(40, seed + 10), Guarantees(max_error=0.05), None, NAMES)
        more = [math.inf if each.more_labels is None else each.more_labels for each in policy.trade]
        assert more == sorted(more, reverse=True)
