"""What every detector promises, and what `auto` catches."""

import pickle
from dataclasses import dataclass, replace

import onnxruntime
import pytest
import safetensors.torch
import torch
from decisions.observations import BUDGET, fitted, in_batches, minus_log_p, observed, rows_of, scores
from torch import nn

from benchmarks.harness.counting import counted
from uqconvert.decisions.detectors import registry
from uqconvert.decisions.detectors.base import Detector
from uqconvert.decisions.detectors.p_values import fit_p_values
from uqconvert.decisions.detectors.registry import (
    FittedDetector,
    best_detector,
    detector_named,
    detector_names,
    holds_examples_unasked,
    register_detector,
)
from uqconvert.errors import UQError
from uqconvert.extend import Observation

NAMES = detector_names()


def caught(name, train, reference, familiar, unfamiliar):
    detector, state = fitted(name, train, reference)
    bound = detector.score(state, familiar).quantile(0.95)
    return (detector.score(state, unfamiliar) > bound).float().mean()


@pytest.mark.parametrize("name", NAMES)
def test_a_score_needs_only_the_saved_state_its_own_row_and_the_features_that_it_reads(name):
    detector, state = fitted(name, observed(200, 1), observed(60, 2))
    test = observed(9, 3)
    together = detector.score(state, test)
    assert together.shape == (9,) and together.dtype == torch.float32 and len(together.unique()) == 9
    read = {key: test.features[key] for key in detector.reads(list(test.features))}
    state = safetensors.torch.load(safetensors.torch.save(state))
    alone = detector.score(state, rows_of(replace(test, features=read, labels=None), slice(4, 5)))
    torch.testing.assert_close(alone, together[4:5], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("classes", [5, 150])
def test_the_state_keeps_within_its_budget(name, classes):
    train, reference = observed(20 * max(classes, 30), 1, 128, classes), observed(40, 2, 128, classes)
    for budget in (90_000, 30_000):
        if (name, classes, budget) == ("relative-mahalanobis", 150, 30_000):
            with pytest.raises(UQError, match="room to store"):
                fitted(name, train, reference, budget)
        else:
            assert sum(t.nbytes for t in fitted(name, train, reference, budget)[1].values()) <= budget


@pytest.mark.parametrize("examples", [20, 150])
def test_few_examples_wide_features_and_ten_classes_of_a_thousand(examples):
    def seen(rows, seed, shift=0.0):
        return replace(observed(rows, seed, 512, 10, head=1000, shift=shift), labels=None)

    assert caught("auto", seen(examples, 1), seen(10, 2), seen(200, 3), seen(200, 4, shift=2)) > 0.95


def test_far_inputs_do_not_tie():
    train, reference = observed(200, 1), observed(50, 2)
    far = scores("auto", train, observed(100, 3, shift=5), reference)
    assert len(far.unique()) == 100 and far.min() > scores("auto", train, reference, reference).max()


def test_a_collapsed_head_does_not_drown_the_other_parts():
    def seen(rows, seed, shift=0.0):
        return observed(rows, seed, 32, 2, shift=shift)

    def collapsed(rows, seed, shift=0.0):
        whole = seen(rows, seed, shift)
        return replace(whole, features={**whole.features, "head": seen(rows, seed).features["head"]})

    data = collapsed(400, 1), collapsed(200, 2), collapsed(400, 3), collapsed(400, 4, shift=0.25)
    detector, state = fitted("auto", *data[:2])
    whole = fitted("auto", observed(400, 1, 32, 20))[1]
    assert (
        state["head.weight"] < 0.2 * whole["head.weight"] and state["early.weight"] == whole["early.weight"]
    )
    equal = state | {key: each for key, each in whole.items() if key.endswith(".weight")}
    shares = [
        (detector.score(each, data[3]) > detector.score(each, data[2]).quantile(0.95)).float().mean()
        for each in (state, equal)
    ]
    assert shares[0] > shares[1] + 0.05


def with_features(observation, **features):
    return replace(observation, features=observation.features | features)


@pytest.mark.parametrize("name", ["stage1", "stage2", "head"])
@pytest.mark.parametrize("factor", [0.1, 10])
def test_a_feature_that_changes_only_in_size_is_caught(name, factor):
    other = observed(200, 4)
    other = with_features(other, **{name: factor * other.features[name]})
    assert caught("auto", observed(400, 1), observed(200, 2), observed(400, 3), other) > 0.95


def test_a_size_that_a_norm_layer_fixes_may_move_by_rounding():
    def normed(rows, seed, factor=1.0):
        seen = observed(rows, seed)
        return with_features(
            seen, **{k: factor * nn.functional.normalize(v) for k, v in seen.features.items()}
        )

    detector, state = fitted("auto", normed(400, 1), normed(200, 2))
    exact, rounded = (detector.score(state, normed(100, 3, factor)) for factor in (1, 1.004))
    assert (exact - rounded).abs().max() < 0.1 * exact.std()


def test_a_long_later_stage_does_not_hide_the_first():
    def seen(rows, seed, shift=0.0):
        plain = observed(rows, seed)
        first = observed(rows, seed, shift=shift).features["stage1"]
        return with_features(plain, stage1=first, stage2=100 * plain.features["stage2"])

    assert caught("early-features", seen(400, 1), None, seen(400, 2), seen(200, 3, shift=2)) > 0.9


def texts(rows, seed, tokens=(10, 60), shift=0.0):
    """Each feature is a mean over tokens, so it strays farther in a short text."""
    generator = torch.Generator().manual_seed(seed)
    shares, features = 1 / torch.randint(*tokens, (rows, 1), generator=generator), {}
    for name in ("stage1", "stage2", "head"):
        spread = (0.02 + shift + shares).sqrt()
        features[name] = 2 + spread * torch.randn(rows, 48, generator=generator)
    return Observation(features | {"token-share": shares}, None, torch.rand(rows, generator=generator))


def test_a_long_text_is_caught_though_it_lies_nearer_than_short_familiar_ones():
    data = texts(600, 1), texts(400, 2), texts(1000, 3)
    assert caught("auto", *data, texts(300, 5, (200, 500))) < 0.15
    long, short = texts(300, 6, (60, 100), shift=0.06), texts(300, 7, (4, 7))
    assert caught("early-features", *data, long) < 0.3 and caught("auto", *data, long) > 0.8
    assert caught("auto", *data, short) > 0.9


def test_one_text_takes_few_operators_and_no_wait_and_a_used_detector_can_be_pickled():
    def seen(rows, seed):
        return with_features(
            observed(rows, seed), **{"token-share": texts(rows, seed).features["token-share"]}
        )

    detector, one = FittedDetector("auto", fitted("auto", seen(200, 1), seen(100, 2))[1]), seen(1, 3)
    first, counts = detector.score(one), counted(lambda: detector.score(one), torch.device("cpu"))
    assert counts.operators <= 70 and not counts.waits
    assert torch.equal(pickle.loads(pickle.dumps(detector)).score(one), first)


def table(x):
    """A network without biases, whose features at unit length do not move along a ray."""
    weight = torch.randn(x.shape[1], 16, generator=torch.Generator().manual_seed(0))
    return Observation({"input": x, "head": (x @ weight).relu()}, None, torch.zeros(len(x)), x[:, 0])


def ring(rows, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 2, generator=generator)
    x = nn.functional.normalize(x) * (1 + 0.05 * torch.randn(rows, 1, generator=generator))
    return torch.cat([x, torch.zeros(rows, 1)], 1)


def test_regression_flags_rays_holes_and_a_constant_column_that_moved():
    train, reference, familiar, x = table(ring(400, 1)), table(ring(100, 2)), table(ring(200, 3)), ring(50, 4)
    for far in (2 * x, 0.2 * x, x + torch.tensor([0, 0, 1])):
        assert caught("auto", train, reference, familiar, table(far)) == 1
    ray = scores("auto", train, table(x[:1] * torch.logspace(0.3, 6, 20)[:, None]), reference)
    assert (ray.diff() > 0).all() and ray.isfinite().all()


def with_rare_categories(rows, seed, unit):
    """A sixth of the rows are in one of 16 categories."""
    generator = torch.Generator().manual_seed(seed)
    flags = torch.rand(rows, 16, generator=generator) < 0.01
    return torch.cat([torch.randn(rows, 4, generator=generator), unit * flags], 1)


@pytest.mark.parametrize("unit", [0.02, 1, 10, 3000])
def test_rare_categories_do_not_hide_a_shift_and_a_wild_value_in_one_is_caught(unit):
    def rows(x):
        return replace(table(x[:, :4]), features=table(x[:, :4]).features | {"input": x})

    known = [rows(with_rare_categories(count, seed, unit)) for seed, count in enumerate((1000, 200, 400))]
    x = with_rare_categories(100, 3, unit)
    for columns, by in ((slice(4), 3), (slice(4, 5), 100 * unit)):
        moved = x.clone()
        moved[:, columns] += by
        assert caught("auto", *known, rows(moved)) > 0.9


def test_pixels_have_only_the_head():
    def pixels(seed, shift=0.0):
        return replace(observed(2000, seed, shift=shift, names=("head",)), group=torch.arange(2000) // 4)

    # The made-up probabilities say nothing here, so the features alone must carry the sum, at their low weight.
    for shift, share in ((3, 0.7), (8, 0.95)):
        assert caught("auto", pixels(1), pixels(2), pixels(3), pixels(4, shift=shift)) > share
    assert {key.partition(".")[0] for key in fitted("auto", pixels(1))[1]} == {"gen", "head", "size"}


def test_a_network_without_features_is_scored_by_its_output():
    train, reference, test = (observed(100, seed, names=()) for seed in (1, 2, 3))
    assert scores("auto", train, test, reference).argmax() == scores("gen", train, test).argmax()
    assert best_detector(lambda: [train], [reference], [test], BUDGET)[0].name in ("auto", "entropy", "gen")


@pytest.mark.parametrize("distinct", [1, 19])
def test_copies_of_a_few_examples_are_not_stored_even_if_rounding_sets_them_apart(distinct):
    x = ring(distinct, 1).repeat(40, 1)
    few = table(x * (1 + 1e-7 * torch.randn(x.shape, generator=torch.Generator().manual_seed(0))))
    detector, state = fitted("auto", few, few)
    assert {key.partition(".")[0] for key in state} == {"entropy"}
    assert detector.score(state, few).isfinite().all()
    with pytest.raises(UQError, match=f"at least 20 distinct examples, and has {distinct}\\b"):
        fitted("early-features", few)


def test_a_class_of_pixels_needs_twenty_images_for_a_mean_of_its_own():
    pixels = observed(3000, 1, classes=3, names=("head",))
    images = torch.arange(3000) % 50
    assert len(fitted("mahalanobis", pixels)[1]["centres"]) == 3
    in_two_images = replace(pixels, group=images.where(pixels.labels > 0, images % 2))
    assert len(detector_named("mahalanobis").fit([in_two_images], BUDGET)["centres"]) == 2


def rows_spanned(state, rows):
    """How many of the rows lie almost wholly along one stored direction, or within a few of them together."""
    rows, directions = (rows - state["mean"]) / state["scale"], state["directions"].float()
    return int(((rows @ directions.T).norm(dim=1) > 0.98 * rows.norm(dim=1)).sum())


def test_the_directions_span_no_example_where_there_are_fewer_rows_than_columns():
    rows = torch.randn(60, 200, generator=torch.Generator().manual_seed(0))
    state = fitted("mahalanobis", Observation({"head": rows}, None, torch.zeros(60)))[1]
    assert len(state["directions"]) == 6 and not rows_spanned(state, nn.functional.normalize(rows))


@pytest.mark.parametrize("distance", [3, 1e4])
def test_a_far_row_gets_no_direction_and_does_not_show_in_the_mean(distance):
    rows = torch.randn(200, 400, generator=torch.Generator().manual_seed(0))
    rows[0] = distance * rows[0].sign()
    state = fitted("early-features", Observation({"input": rows}, None, torch.zeros(200)))[1]
    assert not rows_spanned(state, rows[:1]) and torch.cosine_similarity(state["mean"], rows[0], 0) < 0.5
    assert (state["directions"] @ nn.functional.normalize(rows[0], dim=0)).norm() < 0.5


def test_a_column_that_one_row_sets_does_not_give_that_row_back():
    """That column's covariance with each other one would be the row's value there."""
    rows = torch.randn(300, 8, generator=torch.Generator().manual_seed(0))
    rows[:, 0] = torch.arange(300) == 7
    state = fitted("early-features", Observation({"input": rows}, None, torch.zeros(300)))[1]
    covariance = state["directions"].T / (1 + state["gains"]).square() @ state["directions"]
    assert state["mean"][0] == 0 and covariance[0, 1:].abs().max() < 1e-4 * covariance.max()


def test_a_bank_in_an_old_state_still_counts_and_is_reported():
    train, reference, test = (table(ring(200, seed)) for seed in (1, 2, 3))
    detector, state = fitted("auto", train, reference)
    bank = fitted("knn", train)[1]
    p_values = fit_p_values(scores("knn", train, reference))
    old = state | {
        f"knn.{key}": each for key, each in (bank | p_values | {"weight": torch.tensor(2.0)}).items()
    }
    added = 2 * minus_log_p(p_values, scores("knn", train, test))
    torch.testing.assert_close(detector.score(old, test), detector.score(state, test) + added)
    unpooled = {key: each for key, each in state.items() if not key.endswith("pooled")}
    assert holds_examples_unasked("auto", old) and holds_examples_unasked("auto", unpooled)
    assert not holds_examples_unasked("auto", state) and not holds_examples_unasked("knn", bank)


@pytest.mark.parametrize(
    ("name", "names"),
    [
        ("auto", ("input", "late", "head")),
        ("auto", ("token-share", "stage1", "head")),
        ("relative-mahalanobis", ("input", "late", "head")),
    ],
)
def test_onnx_gives_the_same_scores_at_another_batch_size(name, names, tmp_path):
    def seen(rows, seed):
        found = observed(rows, seed, names=names)
        return with_features(found, **{k: v for k, v in texts(rows, seed).features.items() if k == names[0]})

    detector, state = fitted(name, seen(1100, 1), seen(60, 2))

    class Scoring(nn.Module):
        def forward(self, first, late, head, log_probs):
            features = dict(zip(names, (first, late, head), strict=True))
            return detector.score(state, Observation(features, log_probs, log_probs[:, 0]))

    example, test = ((*o.features.values(), o.log_probs) for o in (seen(n, n) for n in (3, 7)))
    shapes = [{0: torch.export.Dim.DYNAMIC}] * 4
    # Without the optimiser, as `uq.export` does it.
    settings = {"dynamic_shapes": shapes, "dynamo": True, "optimize": False}
    torch.onnx.export(Scoring().eval(), example, tmp_path / "m.onnx", **settings)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    (got,) = session.run(None, {i.name: t.numpy() for i, t in zip(session.get_inputs(), test, strict=True)})
    torch.testing.assert_close(torch.tensor(got), Scoring()(*test), atol=1e-3, rtol=1e-3)


def test_what_cannot_be_fitted_says_why():
    train, rows = observed(50, 1), table(ring(50, 1))
    broken = replace(train, features=train.features | {"head": train.features["head"].log()})
    for message, call in [
        ("at least 20", lambda: fitted("mahalanobis", observed(19, 1))),
        ("at least 2", lambda: detector_named("auto").fit([], BUDGET)),
        ("at least 2", lambda: detector_named("knn").fit([], BUDGET)),
        ("at least 2", lambda: fitted("auto", train, observed(0, 1))),
        ("NaN", lambda: fitted("auto", broken)),
        ("NaN", lambda: fitted("knn", broken)),
        ("NaN", lambda: fitted("auto", train, broken)),
        ("no p-values", lambda: scores("auto", train, train)),
        ("distribution over classes", lambda: scores("gen", rows, rows)),
        ("several classes", lambda: fitted("relative-mahalanobis", rows)),
        ("does not offer", lambda: fitted("mahalanobis", replace(train, features={}))),
        ("Use one of: auto", lambda: detector_named("energy")),
    ]:
        with pytest.raises(UQError, match=message):
            call()


@dataclass(frozen=True)
class Length(Detector):
    name = "length"

    def fit(self, batches, budget_bytes):
        return {"longest": max(seen.feature("late").norm(dim=1).max() for seen in batches)}

    def score(self, state, observation):
        return observation.feature("late").norm(dim=1) / state["longest"]


@pytest.fixture
def own_table(monkeypatch):
    monkeypatch.setattr(registry, "_DETECTORS", dict(registry._DETECTORS))


def test_registration_is_explicit_and_refuses_a_second_name(own_table):
    assert "length" not in detector_names()
    register_detector(Length)
    assert detector_named("length") == Length()
    for message, cls in (("already", Length), ("not a detector", int), ("not a detector", Detector)):
        with pytest.raises(UQError, match=message):
            register_detector(cls)


def test_outliers_choose_the_detector_that_sees_them(own_table):
    passes, reference, other = [], [observed(200, 2)], observed(200, 3)

    def train():
        passes.append(1)
        return in_batches(observed(300, 1))

    unsure = replace(other, uncertainty=other.uncertainty + 5)
    assert best_detector(train, reference, [unsure], BUDGET)[0].name == "entropy" and len(passes) == 1
    register_detector(Length)
    longer = replace(other, features=other.features | {"late": 3 * other.features["late"]})
    assert best_detector(train, reference, [longer], BUDGET)[0].name == "length"


def test_choosing_leaves_out_detectors_that_do_not_suit_the_task():
    train, reference, far = table(ring(300, 1)), table(ring(100, 2)), table(10 * ring(50, 3))
    assert best_detector(lambda: [train], [reference], [far], BUDGET)[0].name == "auto"


def test_outliers_never_choose_a_detector_that_stores_examples(own_table):
    @register_detector
    class Keeping(Length):
        name, keeps_examples = "keeping", True

    other = observed(200, 3)
    longer = replace(other, features=other.features | {"late": 3 * other.features["late"]})
    chosen = best_detector(lambda: [observed(300, 1)], [observed(200, 2)], [longer], BUDGET)[0]
    assert not chosen.keeps_examples and detector_named("knn").keeps_examples
