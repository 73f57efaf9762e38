"""What every detector promises, and what `auto` catches."""

from dataclasses import dataclass, replace

import onnxruntime
import pytest
import safetensors.torch
import torch
from decisions.observations import BUDGET, fitted, in_batches, observed, rows_of, scores
from torch import nn

from uqconvert.decisions.detectors import (
    Detector,
    Observation,
    best_detector,
    detector_named,
    detector_names,
    register_detector,
    registry,
)
from uqconvert.errors import UQError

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
    train, reference = observed(600, 1, 128, classes), observed(40, 2, 128, classes)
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
    assert state["head.weight"] < 0.2 * state["late.weight"]
    whole = fitted("auto", observed(400, 1, 32, 20))[1]
    assert whole["head.weight"] + whole["neighbours.weight"] == state["late.weight"]
    equal = state | {"head.weight": torch.tensor(1.0), "gen.weight": torch.tensor(1.5)}
    shares = [
        (detector.score(each, data[3]) > detector.score(each, data[2]).quantile(0.95)).float().mean()
        for each in (state, equal)
    ]
    assert shares[0] > shares[1] + 0.05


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


def test_pixels_have_only_the_head():
    def pixels(seed, shift=0.0):
        return observed(2000, seed, shift=shift, names=("head",))

    # The made-up probabilities say nothing here, so the distance alone must carry the sum.
    assert caught("auto", pixels(1), pixels(2), pixels(3), pixels(4, shift=3)) > 0.95
    assert {key.partition(".")[0] for key in fitted("auto", pixels(1))[1]} == {"gen", "head"}


def test_a_network_without_features_is_scored_by_its_output():
    train, reference, test = (observed(100, seed, names=()) for seed in (1, 2, 3))
    assert scores("auto", train, test, reference).argmax() == scores("gen", train, test).argmax()
    assert best_detector(lambda: [train], [reference], [test], BUDGET)[0].name in ("auto", "entropy", "gen")


def test_constant_features_give_finite_scores():
    same = Observation({"input": torch.ones(30, 4), "head": torch.zeros(30, 4)}, None, torch.zeros(30))
    moved = replace(same, features={"input": torch.zeros(30, 4), "head": torch.ones(30, 4)})
    known, other = (scores("auto", same, each, same) for each in (same, moved))
    assert (known == 0).all() and (other > 0).all() and other.isfinite().all()


@pytest.mark.parametrize("name", ["auto", "relative-mahalanobis"])
def test_onnx_gives_the_same_scores_at_another_batch_size(name, tmp_path):
    names = ("input", "late", "head")
    detector, state = fitted(name, observed(1100, 1, names=names), observed(60, 2, names=names))

    class Scoring(nn.Module):
        def forward(self, first, late, head, log_probs):
            features = dict(zip(names, (first, late, head), strict=True))
            return detector.score(state, Observation(features, log_probs, log_probs[:, 0]))

    example, test = (
        (*o.features.values(), o.log_probs) for o in (observed(n, n, names=names) for n in (3, 7))
    )
    shapes = [{0: torch.export.Dim.DYNAMIC}] * 4
    torch.onnx.export(Scoring().eval(), example, tmp_path / "m.onnx", dynamic_shapes=shapes, dynamo=True)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    (got,) = session.run(None, {i.name: t.numpy() for i, t in zip(session.get_inputs(), test, strict=True)})
    torch.testing.assert_close(torch.tensor(got), Scoring()(*test), atol=1e-3, rtol=1e-3)


def test_what_cannot_be_fitted_says_why():
    train, rows = observed(50, 1), table(ring(50, 1))
    broken = replace(train, features=train.features | {"head": train.features["head"].log()})
    for message, call in [
        ("at least 2", lambda: fitted("auto", observed(1, 1))),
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
