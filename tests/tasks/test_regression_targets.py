"""Regression with several targets: series, tolerances, gaps, ranges and wrong labels."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import uqconvert as uq
from uqconvert.decisions.conformal import SetThresholds, risk_threshold
from uqconvert.decisions.guarantees import Guarantees
from uqconvert.engine.draws import Draws, LabelledDraws
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.tasks.regression.distribution import series_differ
from uqconvert.tasks.regression.task import Regression


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class Through(nn.Module):
    """It returns `ending` of its input."""

    def __init__(self, width, ending=lambda x: x):
        super().__init__()
        self.layer, self.ending = nn.Linear(width, width), ending
        self.layer.load_state_dict({"weight": torch.eye(width), "bias": torch.zeros(width)})

    def forward(self, x):
        return self.ending(self.layer(x))


def source(x, **options):
    return uq.convert(Through(x.shape[-1]), "source", task="regression", example_input=x[:2], **options)


def held(means, targets):
    return [LabelledDraws([Draws(means[None])], targets)]


def predicted(task, means):
    return task.combine([Draws(means[None])])


def covered(ends, y):
    return ((ends[0] <= y) & (y <= ends[1])).float()


def walks(rows, seed, series_last=True):
    x = randn(rows, 6, 4, seed=seed)
    y = x + randn(rows, 6, 4, seed=seed + 100).cumsum(1) * torch.tensor([0.01, 1, 1, 10])
    return (x, y) if series_last else (x.mT.contiguous(), y.mT.contiguous())


@pytest.mark.parametrize("series_last", [True, False])
def test_each_series_and_step_is_covered_also_by_a_file_and_an_export(series_last, tmp_path):
    val, (x, y) = walks(1500, 0, series_last), walks(3000, 1, series_last)
    uq.save(uq.calibrate(source(x), val), tmp_path / "m.safetensors")
    model = uq.load(tmp_path / "m.safetensors", Through(x.shape[-1]))
    sets = model.predict(x).prediction_set
    assert (covered(sets, y).mean(0) - 0.9).abs().max() < 0.05
    uq.export(model, tmp_path / "m.pt2", decisions=True)
    exported = torch.export.load(tmp_path / "m.pt2").module()(x[:5])
    assert_close(exported["prediction_set"], torch.stack(sets, -1)[:5])


def test_the_test_of_series_is_bartletts():
    """SciPy takes each sample's mean off, which costs it the one degree of freedom that the added row gives."""
    outcomes = []
    for ratio in np.linspace(1.2, 2.2, 40):
        sample = randn(40, 3).double() * torch.tensor([1, 1, ratio])
        sample = sample - sample.mean(0)
        reference = scipy.stats.bartlett(*F.pad(sample, (0, 0, 0, 1)).T.numpy()).pvalue < 0.001
        assert series_differ([sample[:, None]]) == reference
        outcomes.append(reference)
    assert len(set(outcomes)) == 2


@pytest.mark.parametrize(("shape", "rise"), [((3, 200), 1), ((1, 8, 8), 9), ((1, 40, 40), 9), ((1, 5000), 9)])
def test_maps_and_series_that_are_alike_get_no_factors(shape, rise):
    y = randn(30, *shape) * torch.linspace(1, rise, shape[-1])
    task = Regression().for_output(y)
    task = task.calibrated([task.subsample([Draws(torch.zeros(1, *y.shape))], y)])
    assert task.noise_factor and not task.series_factor


def test_a_series_that_is_never_measured_or_another_length_gets_the_pooled_width():
    x, y = walks(300, 0)
    y[..., 1] = torch.nan
    task = Regression().for_output(x).calibrated(held(x, y))
    variance = predicted(task, x).variance
    assert variance[0, 0, 3] > 1e5 * variance[0, 0, 0]
    assert_close(predicted(task, x[..., :3]).variance, variance[..., 1:2].expand(-1, -1, 3))


def test_each_target_has_its_own_tolerance():
    task, errors = Regression(outputs=2), torch.tensor([[0.4, 9], [0.6, 0], [0, -11], [torch.nan, 9]])
    prediction = predicted(task, torch.zeros(4, 2))
    assert task.loss(prediction, errors, (0.5, 10)).tolist() == [False, True, True, False]
    assert task.loss(prediction, errors, 1).tolist() == [True, False, True, True]
    with pytest.raises(uq.UQError, match="3 values, but the network has 2 outputs"):
        task.checked(replace(Guarantees(max_error=0.1), tolerance=(1, 2, 3)))
    for forecast in (errors[:, None].expand(4, 3, 2), errors[..., None].expand(4, 2, 3)):
        task = Regression().for_output(forecast)
        wrong = task.loss(predicted(task, torch.zeros(forecast.shape)), forecast, (0.5, 10))
        assert wrong.tolist() == [False, True, True, False]


def test_the_relative_variance_sees_a_target_in_small_units():
    task = Regression(outputs=2, head="gaussian", noise=(0.1, 100.0))
    prediction = predicted(task, torch.tensor([[0, 0, 1.0, 0], [0, 0, 0, 0.1]]))
    assert task.confidence("variance", prediction).argmin() == 1
    assert_close(task.confidence("relative variance", prediction), -torch.tensor([2, 0.2]).exp())


def assays(rows, seed, missing=0.5):
    x = randn(rows, 3, seed=seed)
    y = x + randn(rows, 3, seed=seed + 100) * torch.tensor([0.1, 0.3, 0.5])
    gaps = torch.rand(y.shape, generator=torch.Generator().manual_seed(seed + 200)) < missing
    return x, y.masked_fill(gaps, torch.nan)


@pytest.mark.parametrize(
    "container", [lambda *pair: pair, lambda *pair: DataLoader(TensorDataset(*pair), 64)]
)
def test_the_known_targets_are_covered_scored_and_ranked(container):
    (x, y), whole = assays(2000, 1), assays(2000, 1, missing=0)[1]
    model = uq.calibrate(source(x), container(*assays(2000, 0)))
    assert (covered(model.predict(x).prediction_set, whole).mean(0) - 0.9).abs().max() < 0.04
    result = uq.evaluate(model, container(x, y))
    assert result["decisions"]["sets"]["coverage"] == pytest.approx(0.9, abs=0.03)
    assert result["model"]["rmse"] == pytest.approx(np.sqrt(0.35 / 3), rel=0.06)
    y[1500] = torch.tensor([torch.nan, 9, torch.nan])
    first = uq.rank(model, container(x, y), "label-error")[0]
    assert (first["index"], first["position"], first["given"]) == (1500, 1, 9)


@pytest.mark.parametrize("gap", ["", "NA", None])
def test_a_table_with_gaps_is_scaled_and_learnt(gap, tmp_path):
    x, y = assays(600, 0, missing=0.3)
    data = frame = pd.DataFrame(torch.cat([x, 50 * y + 1000], 1).numpy(), columns=list("abcuvw"))
    if gap is not None:
        frame.to_csv(data := tmp_path / "rows.csv", index=False, na_rep=gap)
    model = uq.convert(Through(3), "source", task="regression")
    uq.finetune(model, data, 1, target=list("uvw"), progress=False)
    assert model.task.target_mean == pytest.approx(frame[list("uvw")].mean().tolist())
    assert model.task.target_std == pytest.approx(frame[list("uvw")].std(ddof=0).tolist(), rel=1e-4)
    assert model.predict(x).variance[0].sqrt().tolist() == pytest.approx([5, 15, 25], rel=0.2)
    with pytest.raises(uq.UQError, match="Target 'v' has no known value"):
        uq.calibrate(model, frame.assign(v=np.nan))
    with pytest.raises(uq.UQError, match="column 'a', is empty"):
        uq.calibrate(model, frame.assign(a=np.nan))


def test_what_is_all_gaps_is_refused_where_it_would_mislead():
    x, y = assays(300, 0)
    with pytest.raises(uq.UQError, match="every row has a gap"):
        uq.calibrate(
            source(x),
            (x, y.masked_fill(torch.eye(3).bool().repeat(100, 1), torch.nan)),
            max_error=0.2,
            tolerance=1,
        )
    y[:, 2] = torch.nan
    for data in ((x, y), DataLoader(TensorDataset(x, y), 64)):
        for fit in (uq.calibrate, lambda *arguments: uq.finetune(*arguments, 0, progress=False)):
            with pytest.raises(uq.UQError, match="Target 2, counting from 0, has no known value"):
                fit(source(x), data)


def shifted_in_place(x):
    x = x.exp()
    x[:, 0] -= 5
    return x


@pytest.mark.parametrize(
    ("ending", "ranges"),
    [
        (nn.Softplus(), [(0, None)] * 2),
        (nn.ReLU(inplace=True), [(0, None)] * 2),
        (lambda x: x[:, 0].exp().unsqueeze(1).squeeze(1), [(0, None)]),
        (nn.Tanh(), [(-1, 1)] * 2),
        (nn.ReLU6(), [(0, 6)] * 2),
        (lambda x: 1 - 10 * torch.sigmoid(x), [(-9, 1)] * 2),
        (lambda x: x.clamp(max=3), [(None, 3)] * 2),
        (lambda x: torch.cat([x[:, :1], x.sigmoid()[:, 1:]], 1), [(None, None), (0, 1)]),
        (lambda x: F.interpolate(x.relu()[..., None, None], 3, mode="bilinear"), [(0, None)] * 2),
        (lambda x: F.interpolate(x.relu()[..., None, None], 3, mode="bicubic"), []),
        (lambda x: x.relu() + x, []),
        (lambda x: x.relu().add_(x), []),
        (lambda x: x.sigmoid() @ torch.ones(2, 2), []),
        (shifted_in_place, []),
    ],
)
def test_the_range_of_an_ending(ending, ranges):
    net, x = Through(2, ending), randn(2, 2)
    task = Regression().for_output(net(x)).for_network(net, Inputs.of(x))
    assert list(zip(task.lowest, task.highest, strict=True)) == ranges


def test_an_interval_is_the_gaussians_cut_to_the_range_in_original_units():
    scaling = {"target_mean": (10.0,), "target_std": (2.0,)}
    task = Regression(outputs=1, flat=True, tau=1.0, lowest=(0.0,), highest=(3.0,), **scaling)
    prediction = predicted(task, means := torch.tensor([0.1, 1.5, 2.9]))
    expected = np.clip(scipy.stats.norm.interval(0.9, 10 + 2 * means.numpy()), 10, 16)
    for ends in (prediction.interval(0.9), task.prediction_set(prediction, SetThresholds(1.644854))):
        np.testing.assert_allclose(torch.stack(ends), expected, atol=1e-3)


def test_only_a_limit_that_the_targets_pass_is_dropped():
    task, means = Regression(outputs=2, lowest=(0.0, 0.0), highest=(1.0, 1.0)), randn(50, 2).sigmoid()
    targets = (means + 0.3 * randn(50, 2, seed=1)).clamp(0, 1)
    targets[7, 1], targets[8, 0] = 1.2, torch.nan
    task = task.calibrated(held(means, targets))
    assert (task.lowest, task.highest) == ((0, 0), (1, None))


@pytest.mark.parametrize("outside", [0.05, 0.3])
def test_the_coverage_holds_where_targets_that_tuned_nothing_lie_outside_the_range(outside):
    task, shares = Regression(outputs=1, tau=1.0, lowest=(0.0,), highest=(None,)), []
    means = torch.full((600, 1), -scipy.stats.norm.ppf(outside))
    prediction = predicted(task, means)
    for seed in range(100):
        y = means + randn(600, 1, seed=seed)
        true = task.nonconformity(prediction, y)
        threshold = risk_threshold(true.score[:100], true.example[:100], 0.9)
        shares.append(covered(task.prediction_set(prediction, SetThresholds(threshold)), y)[100:].mean())
    assert np.mean(shares) > 0.89
    assert outside > 0.1 or np.mean(shares) < 0.92


@pytest.mark.parametrize("options", [{}, {"tau": 1.0}])
@pytest.mark.parametrize("shape", [(2,), (3, 2)])
def test_wrong_labels_are_found_in_small_units_and_beside_a_huge_one(shape, options):
    y = randn(1000, *shape) * torch.tensor([0.1, 10])
    y.view(1000, -1)[:20, 0] += 3
    y.view(1000, -1)[0, 0] = 1e5
    task = Regression(**options).for_output(means := torch.zeros_like(y))
    prediction = predicted(task.for_label_errors(lambda: held(means, y)), means)
    scores = torch.tensor(task.label_errors(prediction, y, None)["score"])
    assert set(scores.topk(20).indices.tolist()) == set(range(20))


@pytest.mark.parametrize("method", ["source", "mc-dropout"])
def test_a_converted_model_its_file_and_its_export_stop_at_zero(method, tmp_path):
    def make():
        return nn.Sequential(Through(2), Through(2), nn.Softplus())

    x = randn(3000, 2)
    y = (x + randn(3000, 2, seed=1)).relu()
    model = uq.calibrate(uq.convert(make(), method, task="regression"), (x[:1000], y[:1000]), samples=3)
    uq.save(model, tmp_path / "m.safetensors")
    p = uq.load(tmp_path / "m.safetensors", make()).predict(x[1000:])
    assert p.prediction_set[0].min() == p.interval(0.9)[0].min() == 0
    assert covered(p.prediction_set, y[1000:]).mean() == pytest.approx(0.9, abs=0.03)
    uq.export(model, tmp_path / "m.pt2", decisions=True)
    exported = torch.export.load(tmp_path / "m.pt2").module()(x[1000:1020])
    assert_close(exported["prediction_set"], torch.stack(p.prediction_set, -1)[:20])


def test_rank_compares_targets_by_their_noise_before_calibration():
    x = randn(1000, 2)
    y = x + randn(1000, 2, seed=1) * torch.tensor([0.1, 10])
    y[:20, 0] += 3
    assert {row["index"] for row in uq.rank(source(x), (x, y), "label-error", top=20)} == set(range(20))
