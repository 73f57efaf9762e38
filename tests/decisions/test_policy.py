"""A policy keeps its guarantees over many splits. They are simulated on scores, so no network runs."""

import json
from dataclasses import replace

import pytest
import torch
from problems import generator
from torch.testing import assert_close

import uqconvert as uq
from uqconvert.decisions.acceptance import AcceptRule, Answers, certified_threshold
from uqconvert.decisions.guarantees import Guarantees
from uqconvert.decisions.policy import Policy
from uqconvert.extend import Scores, TrueLabels

SPLITS, RATE, ASSURANCE = 200, 0.1, 0.8
ONLY_ERRORS = Guarantees(coverage=None, false_alarm=None, max_error=RATE, assurance=ASSURANCE)
ONLY_FLAG, ONLY_SETS = Guarantees(coverage=None), Guarantees(false_alarm=None)
# Each has the mean `risk`.
LOSSES = {
    "wrong or not": lambda risk, dice: dice < risk,
    "floats of 0 or 1": lambda risk, dice: (dice < risk).float(),
    "shares": lambda risk, dice: 2 * risk * dice,
    "small, and seldom whole": lambda risk, dice: torch.where(dice < risk / 2, 1, risk / (2 - risk)),
}


def risk_at(confidence):
    return 0.02 + 0.4 * (1 - confidence) ** 2


def answers(size, seed, loss="wrong or not", levels=None):
    """The OOD score is high where the confidence is, so a flag takes away the best answers. `levels` makes ties."""
    confidence, dice, noise = torch.rand(3, size, generator=generator(seed))
    uncertainty = confidence + noise
    if levels:
        confidence, uncertainty = ((each * levels).round() / levels for each in (confidence, uncertainty))
    return Scores(
        uncertainty=uncertainty, confidence={"own": confidence}, loss=LOSSES[loss](risk_at(confidence), dice)
    )


def repeated(scores, times, grouped=True):
    return Scores.joined([replace(scores, group=torch.arange(len(scores)) if grouped else None)] * times)


def accepted_and_exceeded(guarantees, make, population, splits=SPLITS):
    """Each split's share of accepted answers and, only of the splits that accept some, how many are over the rate."""
    shares, exceeded, risks = [], [], risk_at(population.confidence["own"])
    for seed in range(1, splits + 1):
        accepted = Policy.fit(make(2 * seed), make(2 * seed + 1), guarantees).decide(population).accepted
        shares.append(accepted.float().mean())
        exceeded += [risks[accepted].mean() > RATE] if accepted.any() else []
    return torch.stack(shares), torch.stack(exceeded).float().mean()


@pytest.mark.parametrize(
    ("loss", "levels", "false_alarm"),
    [
        *((loss, None, None) for loss in LOSSES),
        ("wrong or not", 12, None),
        ("wrong or not", None, 0.2),
        ("wrong or not", 12, 0.2),
    ],
)
@pytest.mark.usefixtures("no_trade")
def test_the_accepted_answers_keep_their_mean_loss(loss, levels, false_alarm):
    shares, exceeded = accepted_and_exceeded(
        replace(ONLY_ERRORS, false_alarm=false_alarm),
        lambda seed: answers(1000, seed, loss, levels),
        answers(20_000, 0, loss, levels),
    )
    assert exceeded <= 1 - ASSURANCE
    # The most that could be accepted is 77% of the answers, or about half of them with the flag.
    assert (shares > 0).float().mean() > 0.95 and shares.mean() > (0.35 if false_alarm else 0.6)


@pytest.mark.parametrize("levels", [None, 12])
@pytest.mark.parametrize(
    ("risk", "least"),
    [
        (risk_at, 0.5),
        (lambda confidence: 0.105 + 0 * confidence, 0),
        (lambda confidence: torch.where(confidence > 0.8, 0.01, 0.5), 0.12),
        # The surest answers are the worst, so the rate crosses the limit twice.
        (lambda confidence: torch.where(confidence > 0.95, 0.3, risk_at(confidence)), 0.05),
    ],
    ids=["smooth", "just over", "surest fifth", "overconfident"],
)
@pytest.mark.filterwarnings("ignore:No answer will be accepted")
def test_a_small_tuning_split_keeps_the_rate_too(risk, least, levels):
    def make(size, seed):
        scores = answers(size, seed, levels=levels)
        return replace(
            scores, loss=torch.rand(size, generator=generator(10**6 + seed)) < risk(scores.confidence["own"])
        )

    population, shares, exceeded = make(20_000, 0).confidence["own"], [], 0
    for seed in range(1, 401):
        first, second = (
            Answers(each.confidence["own"], each.loss)
            for each in (make(24, 2 * seed), make(280, 2 * seed + 1))
        )
        accepted = AcceptRule("own", certified_threshold(first, second, RATE, ASSURANCE)).passes(population)
        shares.append(accepted.float().mean().item())
        exceeded += bool(risk(population)[accepted].mean() > RATE)
    assert exceeded / 400 <= 1 - ASSURANCE + 0.04 and sum(shares) / 400 >= least


@pytest.mark.usefixtures("no_trade")
def test_repeats_count_once_where_they_would_break_the_error_rate():
    def simulated(grouped):
        return accepted_and_exceeded(
            ONLY_ERRORS, lambda seed: repeated(answers(400, seed), 20, grouped), answers(20_000, 0), 100
        )

    shares, exceeded = simulated(True)
    assert exceeded <= 1 - ASSURANCE < simulated(False)[1]
    assert (shares > 0).float().mean() > 0.95 and shares.mean() > 0.55


def test_many_repeats_of_few_right_answers_certify_nothing():
    right = replace(answers(5, 0), loss=torch.zeros(5, dtype=torch.bool))
    assert Policy.fit(*[repeated(right, 100, grouped=False)] * 2, ONLY_ERRORS).decide(right).accepted.all()
    with pytest.warns(uq.UQWarning, match="No answer will be accepted"):
        assert not Policy.fit(*[repeated(right, 100)] * 2, ONLY_ERRORS).decide(right).accepted.any()


def test_a_float_loss_gets_the_bound_that_holds_for_any_and_not_the_binomial_test():
    def accepts(loss):
        # 14 errors in 200 have a binomial p-value of 0.093, and the Hoeffding-Bentkus bound is e times that.
        scores = Scores(uncertainty=torch.zeros(200), confidence={"own": torch.ones(200)}, loss=loss)
        return Policy.fit(scores, scores, ONLY_ERRORS).decide(scores).accepted.any()

    assert accepts(wrong := torch.arange(200) < 14)
    with pytest.warns(uq.UQWarning, match="No answer will be accepted"):
        assert not accepts(wrong.float())


@pytest.mark.parametrize("value", [-0.1, 1.5, torch.nan])
def test_a_loss_outside_its_range_is_refused(value):
    scores = answers(100, 0, "shares")
    scores.loss[3] = value
    with pytest.raises(uq.UQError, match="from 0 to 1"):
        Policy.fit(answers(100, 1, "shares"), scores, ONLY_ERRORS)


@pytest.mark.parametrize(
    ("size", "levels", "times", "least"),
    [(19, None, 1, 0.04), (399, None, 1, 0.047), (99, 6, 1, 0.02), (19, None, 9, 0.04)],
)
def test_false_alarms_are_as_many_as_asked_or_with_ties_fewer(size, levels, times, least):
    population, alarms = answers(20_000, 0, levels=levels), []
    for seed in range(1, SPLITS + 1):
        policy = Policy.fit(Scores(), repeated(answers(size, seed, levels=levels), times), ONLY_FLAG)
        alarms.append(policy.decide(population).is_ood.float().mean())
    alarms = torch.stack(alarms)
    assert least < alarms.mean() < 0.05 + 3 * alarms.std() / SPLITS**0.5


def test_too_few_groups_bound_no_flag_however_many_rows_they_have():
    with pytest.raises(uq.UQError, match="Too few"):
        Policy.fit(Scores(), repeated(answers(18, 0), 50), ONLY_FLAG)


def test_an_unusable_or_flagged_input_is_never_accepted():
    policy = Policy.fit(answers(1000, 0), answers(1000, 1), replace(ONLY_ERRORS, false_alarm=0.05))
    sure = Scores(
        uncertainty=torch.tensor([1.0, 1.0, 9.0]),
        confidence={"own": torch.ones(3)},
        usable=torch.tensor([True, False, True]),
    )
    decision = policy.decide(sure)
    assert decision.accepted.tolist() == [True, False, False]
    assert decision.is_ood.tolist() == [False, True, True]


def with_true_values(size, score, example, label=None):
    true = TrueLabels(score, example, label, None if label is None else torch.zeros_like(label).bool())
    return replace(answers(size, 0), nonconformity=true, targets=None if label is None else true)


def classes(size, seed, shares, levels=None):
    """The conformal scores of class k are uniform from 0 to k + 1, so the later classes are the harder ones."""
    label = torch.tensor(shares).multinomial(size, True, generator=(g := generator(seed)))
    score = torch.rand(size, generator=g) * (label + 1)
    return with_true_values(
        size, (score * levels).ceil() / levels if levels else score, torch.arange(size), label
    )


def coverage_by_class(guarantees, make, count):
    """[splits, classes]"""
    fitted = (
        Policy.fit(Scores(), make(seed), guarantees, class_names=range(count)).sets for seed in range(SPLITS)
    )
    thresholds = torch.tensor([sets.by_class or [sets.threshold] * count for sets in fitted])
    return (thresholds / torch.arange(1, count + 1)).clamp_max(1)


@pytest.mark.parametrize(
    ("size", "levels", "times", "most"),
    [(9, None, 1, 0.92), (299, None, 1, 0.904), (99, 7, 1, 1), (9, None, 9, 0.92)],
)
def test_sets_cover_as_much_as_asked_or_with_ties_more(size, levels, times, most):
    covered = coverage_by_class(
        ONLY_SETS, lambda seed: repeated(classes(size, seed, [1.0], levels), times), 1
    )
    assert 0.9 - 3 * covered.std() / SPLITS**0.5 < covered.mean() < most


def test_a_rare_class_is_covered_only_if_that_is_asked():
    def make(seed):
        return classes(600, seed, [0.8, 0.15, 0.05])

    with pytest.warns(uq.UQWarning, match="far less of some classes"):
        assert coverage_by_class(ONLY_SETS, make, 3)[:, 2].mean() < 0.6
    covered = coverage_by_class(replace(ONLY_SETS, per_class=True), make, 3).mean(0)
    assert (covered > 0.895).all() and (covered < 0.93).all()


def test_classes_that_are_too_rare_are_covered_as_a_group():
    with pytest.warns(uq.UQWarning, match="covered only as a group"):
        covered = coverage_by_class(
            replace(ONLY_SETS, per_class=True),
            lambda seed: classes(200, seed, [0.5, 0.41, 0.03, 0.03, 0.03]),
            5,
        )
    assert (covered[:, :2].mean(0) > 0.895).all() and 0.89 < covered[:, 2:].mean() < 0.97


def maps(size, seed):
    """An input's values are easy or hard together, and the easy inputs have far more of them."""
    hardness = torch.rand(size, generator=(g := generator(seed)))
    example = torch.repeat_interleave((2 + 60 * (1 - hardness) ** 2).long())
    return with_true_values(size, hardness[example] + 0.2 * torch.rand(len(example), generator=g), example)


@pytest.mark.parametrize("size", [9, 14, 100])
def test_the_sets_of_maps_hold_for_each_input_even_with_few(size):
    new, own, pooled = maps(2000, 0).nonconformity, [], []
    for seed in range(1, SPLITS + 1):
        scores = maps(size, seed)
        own.append(Policy.fit(Scores(), scores, ONLY_SETS).sets.threshold)
        pooled.append(scores.nonconformity.score.quantile(0.9))

    def missed(thresholds):
        over = (new.score[:, None] > torch.tensor(thresholds)).float().mean(1)
        return (new.example.bincount(over) / new.example.bincount()).mean()

    assert 0.1 - 1 / (size + 1) < missed(own) < 0.102 and missed(pooled) > 0.2


def test_an_input_counts_once_however_many_values_it_has():
    true = (scores := maps(30, 1)).nonconformity
    index = torch.repeat_interleave(torch.where(true.example < 10, 16, 1))
    larger = with_true_values(30, true.score[index], true.example[index])
    assert Policy.fit(Scores(), larger, ONLY_SETS).sets == Policy.fit(Scores(), scores, ONLY_SETS).sets
    with pytest.warns(uq.UQWarning, match="No prediction sets"):
        assert Policy.fit(Scores(), maps(8, 1), ONLY_SETS).sets is None


def test_a_policy_saves_as_json_and_tensors():
    scores = replace(classes(900, 1, [0.6, 0.4]), predicted=torch.arange(900) % 2)
    asked = Guarantees(max_error=RATE, assurance=ASSURANCE, per_class=True)
    policy = Policy.fit(answers(500, 2), scores, asked)
    loaded = Policy.from_json(json.loads(json.dumps(policy.to_json())), policy.tensors())
    assert (loaded.guarantees, loaded.sets, loaded.acceptance) == (asked, policy.sets, policy.acceptance)
    assert_close(loaded.decide(new := answers(300, 3)), decision := policy.decide(new))
    assert decision.accepted.any() and decision.is_ood.any()
    assert_close(loaded.reference, policy.reference)
