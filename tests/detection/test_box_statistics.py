"""The tests and thresholds on boxes, against plain references and over many calibrations."""

import numpy as np
import pytest
import scipy
import torch

from uqconvert.decisions.boxes.rule import BoxRule, BoxScores
from uqconvert.decisions.boxes.shares import Counts, loosest_passing, p_value
from uqconvert.decisions.guarantees import Guarantees, Unkept
from uqconvert.decisions.intervals import intervals_of
from uqconvert.decisions.policy import Policy
from uqconvert.decisions.scores import Scores
from uqconvert.errors import UQWarning
from uqconvert.report.box_findings import box_shares

PLACES = 16


def counts(failed, total):
    return Counts(*(torch.as_tensor(each).double()[:, None] for each in (failed, total)))


@pytest.mark.parametrize(("images", "wrong"), [(29, 0), (28, 0), (60, 2), (200, 12), (2000, 170)])
def test_with_one_box_each_it_is_the_binomial(images, wrong):
    found = counts([1] * wrong + [0] * (images - wrong), [1] * images)
    assert p_value(found, 0.1).item() == pytest.approx(scipy.stats.binom.cdf(wrong, images, 0.1), rel=0.02)


def test_the_saddlepoint_agrees_with_random_weights():
    rng = np.random.default_rng(0)
    total = rng.integers(0, 6, 80)
    failed = rng.binomial(total, 0.12)
    added, weights = total[total > 0].mean(), rng.dirichlet(np.ones(81), 40_000)
    expected = (weights @ np.append(failed, added) / (weights @ np.append(total, added)) >= 0.18).mean()
    assert 0.02 < expected < 0.4
    assert p_value(counts(failed, total), 0.18).item() == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("images", [30, 60, 200])
@pytest.mark.parametrize(
    ("shares", "chances"),
    [
        ((0, 1), (0.9, 0.1)),
        ((0.09, 1), (90 / 91, 1 / 91)),
        ((0, 0.1, 1), (0.18, 0.8, 0.02)),
        ((0, 0.5, 1), (0.85, 0.1, 0.05)),
        ((0, 0.05, 0.2, 1), (0.27, 0.4, 0.3125, 0.0175)),
    ],
)
def test_a_mean_at_the_limit_seldom_passes_even_with_rare_total_failures(shares, chances, images):
    assert np.dot(shares, chances) == pytest.approx(0.1)
    failed = torch.tensor(np.random.default_rng(0).choice(shares, (images, 2000), p=chances))
    assert (p_value(Counts(100 * failed, torch.full_like(failed, 100)), 0.1) <= 0.05).float().mean() < 0.06


def test_images_that_fail_whole_count_once():
    whole, single = counts([20] * 3 + [0] * 57, [20] * 60), counts([1] * 3 + [0] * 57, [1] * 60)
    assert p_value(whole, 0.1).item() == pytest.approx(p_value(single, 0.1).item())


def test_a_pooled_share_that_fails_ends_the_walk():
    total, failed = torch.ones(200, 3).double(), torch.zeros(200, 3).double()
    total[:4, 1:], failed[:4, 1:], total[4:, 2] = 10, 10, 20
    assert (p_value(Counts(failed, total), 0.1) <= 0.05).tolist() == [True, False, True]
    assert (p_value(Counts(failed, total).each_image_once(), 0.1) <= 0.05).all()
    assert loosest_passing(Counts(failed, total), 0.1, 0.95) == 0


def images(count, seed, kind="plain"):
    """Right boxes cluster by image. Class 1 is rare. Each object that no box finds is one more than the boxes."""
    rng = np.random.default_rng(seed)
    is_crowded = (rng.random((count, 1)) < 0.15) & (kind == "crowded")
    filled = np.arange(PLACES) < np.where(is_crowded, PLACES, rng.integers(0, 6, (count, 1)))
    confidence = rng.beta(1.2, 0.5, filled.shape).clip(0.01)
    confidence = confidence.round(1).clip(0.1) if kind == "ties" else confidence
    luck = np.where(rng.random((count, 1)) < 0.3, rng.random((count, 1)), rng.random(filled.shape))
    right = filled & (luck < confidence * np.where(is_crowded, 0.93, 1))
    label = (rng.random(filled.shape) < 0.1).astype(int)
    objects = np.stack([(right & (label == each)).sum(1) for each in (0, 1)], 1)
    objects[:, 0] += rng.binomial(filled.sum(1), np.where(is_crowded[:, 0], 0.2, 0.03))
    error = rng.exponential(size=filled.shape) * rng.lognormal(size=(count, 1)) * (1 + is_crowded)
    error = error.round() if kind == "ties" else error
    parts = (confidence * filled, label, filled, right, filled & ~right, error, label, objects, objects < 0)
    boxes = BoxScores(
        *(each.float() if each.is_floating_point() else each for each in map(torch.tensor, parts))
    )
    sure = boxes.confidence.mean(1)
    return Scores(uncertainty=sure, confidence={"confidence": sure}, boxes=boxes._asdict())


def asking(**limits):
    return Guarantees(**{"false_alarm": None, "of_boxes": True} | limits)


@pytest.mark.filterwarnings("ignore::uqconvert.UQWarning")
@pytest.mark.parametrize("kind", ["plain", "ties", "crowded", "repeats", "rare class"])
def test_the_guarantees_hold_over_many_calibrations(kind, monkeypatch):
    monkeypatch.setattr("uqconvert.decisions.boxes.rule._THRESHOLDS", 60)
    key, name, size = (1, "1", 600) if kind == "rare class" else ("*", "*", 150)
    asked, population = (
        asking(min_precision={key: 0.88}, min_recall={key: 0.75}, assurance=0.9),
        images(3000, 0, kind),
    )
    rows = []
    for seed in range(1, 61):
        sample = images(size, seed, kind)
        if kind == "repeats":
            sample = Scores(**vars(Scores.joined([sample] * 4)) | {"group": torch.arange(4 * size) % size})
        found = Policy.fit(images(size // 2, 1000 + seed, kind), sample, asked).audit(population).boxes
        shares = (found.precision[name], found.recall[name], found.coverage)
        rows.append([each for share in shares for each in (share.pooled, share.by_image)])
    figures = torch.tensor(rows)
    precision, recall, coverage = figures.view(-1, 3, 2).amin(2).T
    # More than 11 of 60 would happen once in 70 runs at a chance of 10%.
    assert (precision < 0.88).sum() <= 11 and (recall < 0.75).sum() <= 11
    assert figures[:, 4:].mean(0).min() > 0.895 and coverage.mean() < 0.95
    assert precision.isnan().sum() < 15 and precision.nanmedian() < 0.95 and recall.median() < 0.85


def test_a_recall_out_of_reach_names_the_best_and_lists_every_box():
    tuning, sample = images(100, 1, "crowded"), images(300, 2, "crowded")
    with pytest.warns(UQWarning, match=r"the detector finds 8\d\.\d% of the objects") as caught:
        policy = Policy.fit(tuning, sample, asking(min_recall=0.97))
    best = float(str(caught[0].message).split("certify is ")[1][:4].rstrip(". "))
    assert Policy.fit(tuning, sample, asking(min_recall=best)).boxes.find["*"] is not None
    found = policy.audit(sample).boxes
    assert found.recall["*"].promise is None and "NOT promised" in policy.describe()[0]
    assert found.listed_per_image == pytest.approx((sample.boxes["confidence"] > 0).sum() / 300)
    with pytest.raises(Unkept):
        Policy.fit(tuning, sample, asking(min_recall=best + 0.01, required=frozenset({"recall"})))


def test_too_few_images_accept_nothing_however_many_boxes_they_have():
    def perfect(count):
        every = torch.ones(count, 100, dtype=torch.bool)
        boxes = BoxScores(
            every * 0.99,
            every * 0,
            every,
            every,
            ~every,
            every * 1.0,
            every * 0,
            every.sum(1, True),
            ~every[:, :1],
        )
        return Scores(
            uncertainty=torch.ones(count), confidence={"": torch.ones(count)}, boxes=boxes._asdict()
        )

    with pytest.warns(UQWarning, match="No boxes will be accepted"):
        assert Policy.fit(perfect(10), perfect(28), asking(min_precision=0.9)).boxes.accept == {"*": None}
    assert Policy.fit(perfect(10), perfect(29), asking(min_precision=0.9)).boxes.accept["*"] is not None


def test_the_audit_calls_a_broken_promise_broken():
    policy = Policy.fit(images(100, 1), images(300, 2), asking(min_precision=0.85, min_recall=0.6))
    test = images(400, 3)
    assert {each.status for each in policy.audit(test).limits()} == {"held"}
    lost = test.boxes["right"] & (torch.arange(PLACES) % 2 == 0)
    test.boxes.update(
        right=test.boxes["right"] & ~lost, wrong=test.boxes["wrong"] | lost, error=3 * test.boxes["error"]
    )
    found = policy.audit(test)
    assert {each.status for each in (*found.limits(), found.boxes.coverage.promise)} == {"broken"}


def test_a_limit_on_one_class_leaves_the_others_as_they_were_and_a_flagged_image_accepts_nothing():
    confidence, label = torch.tensor([[0.9, 0.9, 0.2, 0.2, 0.0]] * 2), torch.tensor([[0, 1, 0, 1, 1]] * 2)
    rule = BoxRule(accept={1: 0.8}, find={1: 0.1})
    listed, accepted = rule.decide(confidence, label, confidence > 0.5, torch.tensor([True, False]))
    assert listed.tolist() == [[True, True, False, True, False]] * 2
    assert accepted.nonzero().tolist() == [[0, 1]]


def test_each_share_of_boxes_lies_inside_its_interval():
    policy = Policy.fit(images(100, 1), images(400, 2), asking(min_precision=0.8, min_recall=0.7))
    found, ends = policy.audit(test := images(300, 3)).boxes, intervals_of(policy, test, {}, None, None)
    shares = {name: each.pooled for name, _, each in box_shares(found)}
    shares["objects accepted"] = found.objects_accepted
    assert ends.keys() == shares.keys() and len(ends) == 4
    assert all(
        share - 0.06 < ends[name][0] < share < ends[name][1] < share + 0.06 for name, share in shares.items()
    )
