"""A duo under `mean_draws`, which skips its partner for settled inputs."""

import copy
from dataclasses import replace

import pytest
import torch
from networks import batch, filled
from problems import generator
from torch import nn
from torch.testing import assert_close

import uqconvert as uq
from uqconvert.methods.duo.sampler import DuoSampler

pytestmark = pytest.mark.filterwarnings("ignore::uqconvert.UQWarning")
SHAPE = (1, 6, 6)
# The method and views of the source, the views of the whole, `mean_draws`, and the two numbers of draws.
FORMS = {
    "plain": ("source", False, False, 1.4, (1, 2)),
    "a source with views": ("source", True, False, 4.5, (2, 9)),
    "a source with draws": ("mc-dropout", False, False, 7, (2, 17)),
    "a source with one pass": ("moments", False, False, 1.4, (1, 2)),
    "views of both": ("source", False, True, 4, (2, 8)),
}


def net(seed, outputs=4):
    return filled(nn.Sequential(nn.Flatten(), nn.Linear(36, 12), nn.Tanh(), nn.Linear(12, outputs)), seed)


def data(size, seed):
    x = 2 * batch(SHAPE, size, seed)
    return x, (6 * net(0)(x) + 4 * net(1)(x)).softmax(1).multinomial(1, generator=generator(seed))[:, 0]


def duo(form, outputs=4, **task):
    method, own_views, views, *_ = FORMS[form]
    source = uq.convert(net(0, outputs), method, example_input=batch(SHAPE), views=own_views, **task)
    return uq.convert(source, "duo", partner=net(1, outputs), views=views, **task)


@pytest.fixture
def partner_rows(monkeypatch):
    rows, inputs = [], DuoSampler.partner_inputs
    monkeypatch.setattr(DuoSampler, "partner_inputs", lambda s, x: rows.append(x.batch_size) or inputs(s, x))
    return rows


def with_rule(model, **rule):
    other = copy.copy(model)
    other.update(calibration=replace(model.calibration, draws=replace(model.calibration.draws, **rule)))
    return other


@pytest.mark.parametrize("form", FORMS)
def test_only_unsettled_inputs_meet_the_partner(form, partner_rows, tmp_path):
    *_, views, mean, (few, count) = FORMS[form]
    model, x = uq.calibrate(duo(form), data(400, 1), max_error=0.6, mean_draws=mean), data(200, 2)[0]
    partner_rows.clear()
    p = model.predict(x)
    settled = p.draws == few
    assert set(p.draws.tolist()) == {few, count}
    assert p.draws.float().mean() == pytest.approx(mean, abs=0.15 * (count - few))
    assert partner_rows == [int((~settled).sum())] * (count if views else 1)

    whole = with_rule(model, settled_below=None).predict(x)
    for name in ("probs", "epistemic", "disagreement"):
        assert_close(getattr(p, name)[~settled], getattr(whole, name)[~settled], atol=1e-5, rtol=1e-4)

    partner_rows.clear()
    alone = model.predict(x[settled])
    assert not partner_rows
    for rows, part in ((settled, alone), (~settled, model.predict(x[~settled]))):
        for name in ("probs", "epistemic", "ood_score", "is_ood", "accepted", "prediction_set"):
            assert_close(getattr(part, name), getattr(p, name)[rows], atol=1e-4, rtol=1e-3)

    uq.save(model, tmp_path / "m.safetensors")
    again = uq.load(tmp_path / "m.safetensors", base=[net(2), net(3)]).predict(x)
    assert torch.equal(again.draws, p.draws) and torch.equal(again.probs, p.probs)


@pytest.mark.parametrize("form", ["plain", "a source with views"])
def test_a_settled_input_gets_the_sources_answer(form):
    model, x = uq.calibrate(duo(form), data(400, 1), mean_draws=FORMS[form][3]), data(50, 2)[0]
    p, source = model.predict(x), model.sampler.first
    own = source.sample(x)[:2].softmax(2).mean(0).log()
    expected = model.task.likelihood.tempered(model.sampler.scales[0] * own).softmax(1)
    settled = p.draws == p.draws.min()
    assert_close(p.probs[settled], expected[settled])
    assert bool(p.epistemic[settled].mean() > 1e-4) == source.views


@pytest.mark.parametrize(("task", "outputs"), [("binary", 1), ("multilabel", 3)])
def test_other_tasks(task, outputs):
    x = 2 * batch(SHAPE, 300)
    y = torch.bernoulli(net(1, outputs)(x).sigmoid(), generator=generator(0)).detach()
    model = uq.calibrate(duo("a source with views", outputs, task=task), (x, y), mean_draws=5)
    p, whole = model.predict(x), with_rule(model, settled_below=None).predict(x)
    unsettled = p.draws == 9
    assert 0.3 < unsettled.float().mean() < 0.6
    assert_close(p.probs[unsettled], whole.probs[unsettled])


def test_a_file_that_skips_only_draws_keeps_its_rule(partner_rows):
    """As those of format 2 do."""
    model = uq.calibrate(duo("views of both"), data(200, 1), mean_draws=4, false_alarm=None)
    partner_rows.clear()
    with_rule(model, skips="draws").predict(data(30, 2)[0])
    assert partner_rows[:2] == [30, 30]


def test_the_guarantees_hold_under_the_rule():
    model, (x, y), figures = duo("plain"), data(3000, 999), []
    for seed in range(10):
        p = uq.calibrate(model, data(600, seed), max_error=0.3, mean_draws=1.3).predict(x)
        shares = (p.prediction_set.gather(1, y[:, None]), p.is_ood, p.accepted, (p.label != y)[p.accepted])
        figures.append([each.float().mean().nan_to_num() for each in shares])
    coverage, alarms, accepted, errors = torch.tensor(figures).T
    assert coverage.mean() > 0.89 and alarms.mean() < 0.06
    assert accepted.mean() > 0.1 and (errors > 0.3).sum() <= 2


def test_an_unfamiliar_input_is_flagged_though_the_source_is_sure():
    with pytest.warns(uq.UQWarning, match="cannot read the partner's features"):
        model = uq.calibrate(duo("plain"), data(800, 1), mean_draws=1.3)
    p = model.predict(data(1, 5)[0].abs() * 4 + 9 * batch(SHAPE, 300, 2) * (torch.arange(6) < 2))
    settled = p.draws == 1
    assert settled.sum() > 100 and p.is_ood[settled].float().mean() > 0.8


def test_an_export_keeps_the_rule(tmp_path):
    model, x = uq.calibrate(duo("plain"), data(400, 1), mean_draws=1.5), data(40, 2)[0]
    uq.export(model, tmp_path / "m.pt2", decisions=True)
    found, p = torch.export.load(tmp_path / "m.pt2").module()(x), model.predict(x)
    for name in ("probs", "epistemic", "ood_score"):
        assert_close(found[name], getattr(p, name), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("mean_draws", [0.9, 2])
def test_a_mean_out_of_range_is_refused(mean_draws):
    with pytest.raises(uq.UQError, match="2 draws, of which the partner is one"):
        uq.calibrate(duo("plain"), data(100, 1), mean_draws=mean_draws)
