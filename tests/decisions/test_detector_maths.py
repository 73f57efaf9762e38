"""Each detector against NumPy and scikit-learn."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from decisions.observations import fitted, minus_log_p, observed, scores
from scipy import stats
from sklearn.covariance import OAS
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler, normalize

from uqconvert.decisions.detectors import pooling
from uqconvert.decisions.detectors.base import RowSample
from uqconvert.decisions.detectors.clusters import NearestCluster, clusters_of
from uqconvert.decisions.detectors.p_values import fit_p_values
from uqconvert.decisions.detectors.registry import detector_named
from uqconvert.decisions.detectors.sizes import Margin, Size
from uqconvert.decisions.detectors.token_counts import fit_trend
from uqconvert.extend import Observation


def unit(observation, *names):
    return np.concatenate([normalize(observation.features[name].double()) for name in names], 1)


def gaussians(rows, labels):
    means = {label: rows[labels == label].mean(0) for label in np.unique(labels)}
    residuals = rows - np.stack([means[label] for label in labels])
    return np.stack(list(means.values())), OAS(assume_centered=True).fit(residuals).covariance_


def distances(rows, means, covariance):
    apart = rows[:, None] - means
    return np.einsum("nki,ij,nkj->nk", apart, np.linalg.inv(covariance), apart).min(1)


def truncated(covariance, rank):
    values, vectors = np.linalg.eigh(covariance)
    values[:-rank] = values[:-rank].sum() / max(len(values) - rank, 1)
    return vectors * values @ vectors.T


@pytest.mark.parametrize(("rows", "width"), [(300, 12), (120, 150), (180, 90)])
def test_mahalanobis_and_its_relative_form(rows, width):
    train, test = observed(rows, 1, width), observed(20, 2, width, shift=1)
    labels = train.labels.numpy()
    means, within = gaussians(unit(train, "head"), labels)
    within = truncated(within, rows // 10)
    expected = distances(unit(test, "head"), means, within)
    np.testing.assert_allclose(scores("mahalanobis", train, test), expected, rtol=1e-3)
    total = within + np.cov(means[labels].T, bias=True)
    expected -= distances(unit(test, "head"), unit(train, "head").mean(0)[None], total)
    np.testing.assert_allclose(scores("relative-mahalanobis", train, test), expected, atol=0.01, rtol=1e-3)


def test_a_small_budget_keeps_the_directions_of_most_variance():
    train, test = observed(400, 1, 64), observed(20, 2, 64, shift=1)
    detector, state = fitted("mahalanobis", train, budget=4000)
    rank = len(state["directions"])
    assert 5 < rank < 30 and state["directions"].dtype == torch.float16
    means, covariance = gaussians(unit(train, "head"), train.labels.numpy())
    expected = distances(unit(test, "head"), means, truncated(covariance, rank))
    np.testing.assert_allclose(detector.score(state, test), expected, rtol=5e-3)


def test_rows_without_a_usable_label_take_their_predicted_class():
    train, test = observed(200, 1), observed(20, 2)
    expected = scores("mahalanobis", replace(train, labels=train.log_probs.argmax(1)), test)
    for labels in (None, torch.full((200,), 255), torch.full((200,), -100), torch.rand(200)):
        assert torch.equal(scores("mahalanobis", replace(train, labels=labels), test), expected)


def test_rare_classes_are_clustered_and_a_remainder_joins_the_smallest_class():
    train, test = observed(180, 1, head=1000), observed(20, 2, head=1000)
    rare = train.labels.where(train.labels < 3, 10 + torch.arange(180))
    strays = train.labels.index_fill(0, (train.labels == 2).nonzero()[:3, 0], 999)
    expected = distances(unit(test, "head"), *gaussians(unit(train, "head"), train.labels.numpy()))
    for labels in (rare, strays):
        np.testing.assert_allclose(
            scores("mahalanobis", replace(train, labels=labels), test), expected, rtol=1e-3
        )


@pytest.mark.parametrize("rows", [20, 39, 40, 777])
def test_each_row_is_in_one_cluster_of_at_least_twenty(rows):
    x = observed(rows, 1).features["head"] ** 3
    clusters = clusters_of(x, 20)
    assert sorted(torch.cat(clusters).tolist()) == list(range(rows))
    assert all(20 <= len(each) < 40 for each in clusters)


def test_the_nearest_cluster_of_groups_that_lie_apart():
    train, test = (observed(rows, seed, names=("input",)) for rows, seed in ((180, 1), (20, 2)))
    scaler = StandardScaler().fit(train.features["input"].double())
    known, new = (scaler.transform(each.features["input"].double()) for each in (train, test))
    means = np.stack([known[train.labels == label].mean(0) for label in range(6)])
    found = NearestCluster().score(NearestCluster().fit([train], 10_000), test)
    np.testing.assert_allclose(found, NearestNeighbors().fit(means).kneighbors(new, 1)[0][:, 0], rtol=5e-3)


def test_the_sample_of_distinct_rows_is_uniform_and_bounded(monkeypatch):
    monkeypatch.setattr(pooling, "_MOST_ROWS", 500)
    sample, values = pooling.DistinctRows(), torch.arange(10_000.0)
    for part in torch.cat([values, values[:100].repeat(100)]).split(100):
        sample.add(part[:, None], Observation({}, None, part))
        assert sum(len(each.rows) for each in sample._parts) <= 625
    rows = sample.pool(unit_length=False).rows[:, 0]
    assert (
        480 < len(rows.unique()) == len(rows) <= 500 and stats.kstest(rows / 10_000, "uniform").pvalue > 0.01
    )


def test_early_features():
    train, test, names = observed(300, 1), observed(20, 2, shift=1), ("stage1", "stage2")
    expected = OAS().fit(unit(train, *names)).mahalanobis(unit(test, *names))
    np.testing.assert_allclose(scores("early-features", train, test), expected, rtol=1e-3)


def test_the_size_and_the_margin():
    train, test = observed(300, 1), observed(20, 2, shift=1)
    known, new = (
        np.log([np.linalg.norm(each.features[name], axis=1) for name in ("stage1", "stage2", "head")]).T
        for each in (train, test)
    )
    expected = ((new - known.mean(0)) ** 2 / (known.var(0, ddof=1) + 0.02**2)).sum(1).clip(1)
    np.testing.assert_allclose(Size().score(Size().fit([train], 0), test), expected, rtol=1e-3)
    logits, mean = test.log_probs.numpy() + 3, unit(train, "head").mean(0)
    apart = np.linalg.norm(unit(test, "head") - mean, axis=1) * np.linalg.norm(test.features["head"], axis=1)
    state = {"mean": fitted("auto", train)[1]["margin.mean"]}
    np.testing.assert_allclose(
        Margin().score(state, test), (logits.mean(1) - logits.max(1)) / apart, rtol=1e-3
    )


def test_the_trend_with_a_text_s_length_is_found_only_where_there_is_one():
    generator = torch.Generator().manual_seed(0)
    shares, noise = (
        1 / torch.randint(3, 40, (4000,), generator=generator),
        torch.randn(4000, generator=generator),
    )
    held = shares.clamp_max(1 / 10)
    found = fit_trend(5 + 60 * held + 0.3 * (1 + 16 * held) * noise, shares)
    np.testing.assert_allclose(found, [5, 60, 16, 1 / 39, 1 / 10], rtol=0.03)
    assert fit_trend(noise, shares)[2] == 0
    for values, their_shares in (
        (noise[:29], shares[:29]),
        (noise, 0 * shares + 0.1),
        (7 + 1e-6 * noise, shares),
    ):
        assert not fit_trend(values, their_shares).any()


def test_nearest_neighbours():
    train, test = observed(2053, 1), observed(20, 2, shift=1)
    expected = NearestNeighbors(n_neighbors=10).fit(unit(train, "head")).kneighbors(unit(test, "head"))[0]
    np.testing.assert_allclose(scores("knn", train, test), expected[:, -1], rtol=2e-3)


def test_the_columns_of_a_table_are_standardised():
    def table(rows, seed):
        x = observed(rows, seed).features["head"] * torch.logspace(-3, 5, 12)
        return Observation({"input": x, "head": x[:, :2]}, None, torch.zeros(rows))

    train, test = table(300, 1), table(20, 2)
    scaler = StandardScaler().fit(train.features["input"].double())
    known, new = (scaler.transform(each.features["input"].double()) for each in (train, test))
    np.testing.assert_allclose(scores("early-features", train, test), OAS().fit(known).mahalanobis(new), 1e-3)
    third = NearestNeighbors(n_neighbors=3).fit(known).kneighbors(new)[0][:, -1]
    np.testing.assert_allclose(scores("knn", train, test), third, rtol=2e-3)


@pytest.mark.parametrize("classes", [2, 300])
def test_gen_also_where_the_top_probability_rounds_to_one(classes):
    logits = torch.randn(4, classes, generator=torch.Generator().manual_seed(0))
    logits[:, 0] += torch.tensor([0, 5, 20, 25])
    p = np.sort(logits.double().softmax(1), 1)[:, -100:]
    seen = Observation({}, logits.log_softmax(1), torch.zeros(4))
    np.testing.assert_allclose(detector_named("gen").score({}, seen), ((p * (1 - p)) ** 0.1).sum(1), 1e-4)


def test_p_values_follow_the_distribution_and_keep_rising_beyond_it():
    known = stats.gamma(3)
    state = fit_p_values(torch.tensor(known.rvs(20_000, random_state=0)))
    p = np.array([0.7, 0.5, 0.2, 0.05, 0.01])
    np.testing.assert_allclose(minus_log_p(state, torch.tensor(known.isf(p)).float()), -np.log(p), rtol=0.07)
    steps = minus_log_p(state, torch.linspace(1, 200, 2000)).diff()
    assert steps.min() > 0 and steps.max() < 0.15


def test_tied_reference_scores_give_finite_p_values():
    for reference in (torch.zeros(30), torch.tensor([0.0] * 29 + [1.0]), torch.tensor([1.0, 2.0])):
        values = minus_log_p(fit_p_values(reference), torch.tensor([0.0, 5.0, 6.0]))
        assert values[0] == 0 and 0 < values[1] < values[2] < torch.inf


def test_the_sample_of_rows_is_uniform_and_bounded():
    sample = RowSample(500)
    for part in torch.arange(20_000.0).split(100):
        sample.add(part[:, None])
        assert sum(map(len, sample._parts)) < 1000
    rows = sample.rows()[:, 0]
    assert len(rows.unique()) == 500 and stats.kstest(rows / 20_000, "uniform").pvalue > 0.01
