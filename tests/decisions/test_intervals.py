"""The intervals on an audit's shares."""

import datetime

import numpy as np
import pytest
import torch
from problems import Blobs
from scipy import stats

import uqconvert as uq
from uqconvert.decisions.intervals import share_interval
from uqconvert.evaluation.results import read_result
from uqconvert.report.findings import findings_of


def exact(hits, trials):
    return pytest.approx(tuple(stats.binomtest(int(hits), int(trials)).proportion_ci()), abs=1e-9)


@pytest.mark.parametrize(("hits", "trials"), [(0, 30), (1, 1), (7, 50), (200, 200), (931, 1000)])
def test_independent_outcomes_get_the_exact_interval_and_copies_do_not_narrow_it(hits, trials):
    part = torch.arange(trials) < hits
    assert share_interval(part, torch.ones(trials)) == exact(hits, trials)
    copies = part.repeat(5), torch.ones(5 * trials), 3 * torch.arange(trials).repeat(5)
    assert share_interval(*copies) == exact(hits, trials)
    assert share_interval(part * 0, torch.zeros(trials)) is None


@pytest.mark.parametrize("groups", [15, 80])
@pytest.mark.parametrize("kind", ["independent", "correlated", "rare total failures", "large groups fail"])
def test_it_holds_the_true_share_in_groups_of_any_size(kind, groups):
    rng, held = np.random.default_rng(0), []
    for _ in range(400):
        sizes = rng.choice([1, 3, 12], groups)
        rates, true = {
            "independent": (np.full(groups, 0.1), 0.1),
            "correlated": (rng.beta(0.3, 2.7, groups), 0.1),
            "rare total failures": (np.where(rng.random(groups) < 0.03, 1, 0.02), 0.03 + 0.97 * 0.02),
            "large groups fail": ((sizes == 12) * (rng.random(groups) < 0.2) * 0.8, 0.16 * 12 / 16),
        }[kind]
        low, high = share_interval(torch.tensor(rng.binomial(sizes, rates)), torch.tensor(sizes))
        held.append(low <= true <= high)
    assert np.mean(held) >= 0.94


def test_the_report_has_its_date_and_an_interval_around_each_share(tmp_path):
    blobs = Blobs()
    limits = {"max_error": 0.1, "min_recall": {0: 0.8}, "min_precision": {1: 0.8}}
    model = uq.calibrate(blobs.source(), blobs.data(1000, 0), **limits)
    x, y = blobs.data(300, 1)
    result, p = uq.evaluate(model, (x, y), {"far": x + 4}), model.predict(x)
    wrong = p.accepted & (p.label != y)
    expected = {
        "accepted": (p.accepted.sum(), 300),
        "deferred": ((~p.accepted).sum(), 300),
        "errors among the accepted": (wrong.sum(), p.accepted.sum()),
        "recall of 0": ((~wrong[y == 0]).sum(), (y == 0).sum()),
        "precision of 1": ((y[p.accepted & (p.label == 1)] == 1).sum(), (p.accepted & (p.label == 1)).sum()),
        "false alarms": (p.is_ood.sum(), 300),
        "coverage": (p.prediction_set.gather(1, y[:, None]).sum(), 300),
        "caught of far": (model.predict(x + 4).is_ood.sum(), 300),
    }
    assert {name: tuple(ends) for name, ends in result["intervals"].items()} == {
        name: exact(*counts) for name, counts in expected.items()
    }
    repeated = uq.evaluate(model, (x.repeat(3, 1), y.repeat(3)))["intervals"]
    assert repeated["accepted"] == pytest.approx(result["intervals"]["accepted"])
    assert abs(datetime.date.fromisoformat(result["date"]) - datetime.date.today()).days <= 1
    uq.write_report(result | {"date": "2020-02-02"}, tmp_path / "r.html")
    page, shown = (
        (tmp_path / "r.html").read_text(),
        [f for f in findings_of(read_result(result)) if f.interval],
    )
    assert "Date: 2020-02-02" in page and {each.share for each in shown} == expected.keys()
    assert all(f"95% interval: {each.interval}" in page for each in shown)
