"""`calibrate` keeps its guarantees on fresh data. decisions/test_policy.py simulates them over many more splits."""

import re

import pytest
import torch
from problems import Blobs, Scenes, Tags, generator
from torch import nn

import uqconvert as uq

NO_FLAG = {"false_alarm": None}


def over_splits(problem, size, splits, test_size=4000, **promises):
    model, (x, y) = problem.source(), problem.data(test_size, 0)
    for seed in range(1, splits + 1):
        yield uq.calibrate(model, problem.data(size, seed), **promises).predict(x), y


def in_set(prediction, y):
    return prediction.prediction_set.gather(1, y.clamp(max=prediction.prediction_set.shape[1] - 1)[:, None])[
        :, 0
    ]


def test_the_whole_rule_keeps_its_error_rate_the_flag_its_false_alarms_and_the_sets_their_coverage():
    figures = []
    for p, y in over_splits(Blobs(), 1500, 12, 10_000, max_error=0.03):
        assert p.accepted.float().mean() > 0.6 and not (p.accepted & p.is_ood).any()
        figures.append([each.float().mean() for each in ((p.label != y)[p.accepted], p.is_ood, in_set(p, y))])
    errors, alarms, covered = torch.tensor(figures).T
    assert (errors > 0.03).sum() <= 1 and (p.label != y).float().mean() > 0.05
    assert alarms.mean().item() == pytest.approx(0.05, abs=0.007) and covered.mean() > 0.9


@pytest.mark.parametrize(("detector", "with_train"), [("auto", False), ("auto", True), ("knn", False)])
def test_false_alarms_hold_with_few_examples_and_wide_features(detector, with_train):
    """A detector that had seen the calibration split would flag most new inputs here."""
    problem = Blobs(distance=2, width=200)
    train = problem.data(30, 999)[0] if with_train else None
    splits = over_splits(problem, 78, 16, 500, detector=detector, train=train)
    alarms = torch.stack([p.is_ood.float().mean() for p, _ in splits])
    assert alarms.mean().item() == pytest.approx(0.05, abs=0.026)


def test_too_few_examples_accept_nothing_and_the_advice_works():
    problem = Blobs()
    with pytest.warns(uq.UQWarning, match="No answer will be accepted") as seen:
        model = uq.calibrate(problem.source(), problem.data(150, 1), max_error=0.01)
    assert not model.predict(problem.data(500, 0)[0]).accepted.any()
    lowest, needed = re.search(r"certify is ([\d.]+)\. .*at least (\d+) ", str(seen[-1].message)).groups()
    assert (
        uq.calibrate(model, problem.data(150, 1), max_error=float(lowest)).policy.acceptance.threshold
        is not None
    )
    easy = Blobs(distance=12)
    with pytest.warns(uq.UQWarning, match="no errors"):
        assert (
            uq.calibrate(easy.source(), easy.data(int(needed), 1), max_error=0.01).policy.acceptance.threshold
            is not None
        )
    with pytest.raises(uq.UQError, match=f"at least {needed}"):
        uq.calibrate(model, problem.data(20, 1), max_error=0.01)


def test_a_regression_answer_is_wrong_past_its_tolerance():
    def data(size, seed):
        x, noise = torch.randn(2, size, 2, generator=generator(seed))
        return x, x[:, :1] + 0.1 * noise[:, :1] * x.square().sum(1, keepdim=True)

    net = nn.Linear(2, 1)
    net.load_state_dict({"weight": torch.tensor([[1.0, 0]]), "bias": torch.zeros(1)})
    model, (x, y) = uq.convert(net, "source", task="regression"), data(20_000, 0)
    with pytest.raises(uq.UQError, match="tolerance"):
        uq.calibrate(model, data(100, 1), max_error=0.05)
    for seed in range(1, 5):
        p = uq.calibrate(model, data(1200, seed), max_error=0.05, tolerance=0.3).predict(x)
        wrong = (p.mean - y).abs() > 0.3
        assert p.accepted.float().mean() > 0.3 and p.epistemic is None
        assert wrong[p.accepted].float().mean() < 0.05 < wrong.float().mean()
    assert model.predict(torch.tensor([[30.0, 0], [0.1, 0.1]])).is_ood.tolist() == [True, False]


def test_a_set_holds_the_predicted_label_and_a_class_that_falls_short_is_named():
    with pytest.warns(uq.UQWarning, match=r"far less of some classes: 1 \(\d+%\).*per_class"):
        ((p, y),) = over_splits(Blobs((0.95, 0.05), 1.4), 2000, 1)
    assert in_set(p, p.label).all() and in_set(p, y)[y == 1].float().mean() < 0.6


def test_classes_that_are_too_rare_are_pooled_and_named():
    problem = Blobs((0.5, 0.44, 0.02, 0.02, 0.02), 1.4)
    with pytest.warns(uq.UQWarning, match="covered only as a group.*: 2, 3, 4"):
        ((p, y),) = over_splits(problem, 500, 1, per_class=True, **NO_FLAG)
    assert in_set(p, y)[y > 1].float().mean() > 0.75


@pytest.mark.filterwarnings("ignore:The sets cover .* on average")
@pytest.mark.parametrize(
    ("problem", "tolerance", "rate"),
    [(Scenes(), 0.2, 0.3), (Tags(), None, 0.42)],
    ids=["segmentation", "multilabel"],
)
def test_whole_maps_and_sets_of_labels_are_accepted_or_deferred(problem, tolerance, rate):
    ((p, y),) = over_splits(problem, 1500, 1, max_error=rate, tolerance=tolerance)
    wrong = ((p.label != y) & (y != 255)).flatten(1).sum(1) > (tolerance or 0) * (y != 255).flatten(1).sum(1)
    assert (
        0.1 < p.accepted.float().mean() < 0.9
        and wrong[p.accepted].float().mean() < rate < wrong.float().mean()
    )


@pytest.mark.parametrize(
    ("promises", "message"),
    [
        ({"max_error": 3}, "out of range"),
        ({"max_error": 0.1, "assurance": 1}, "out of range"),
        ({"max_error": 0.1, "tolerance": 0.1}, "Leave it out"),
        ({"per_class": True, "coverage": None}, "Give coverage"),
        ({"detector": "mahalanobi"}, "no detector"),
        ({"detector": "gen", "false_alarm": None}, "switches it off"),
        ({"detector": "gen", "outliers": torch.ones(4, 6)}, "only used to choose"),
    ],
)
def test_promises_that_cannot_be_made_are_explained(promises, message):
    with pytest.raises(uq.UQError, match=message):
        uq.calibrate(Blobs().source(), Blobs().data(100, 0), **promises)
