"""Defaults that adapt to the network, the tuning of each method's noise, and the guard."""

import copy
import logging
import warnings
from contextlib import contextmanager

import pytest
import small_tasks
import torch
from commands import run
from small_tasks import blobs, line, nll, source_nll, trained
from torch import nn

import uqconvert as uq

QUIET = {"progress": False, "precision": None, "device": "cpu"}
NO_BOUNDS = {"coverage": None, "false_alarm": None}
TEST = blobs(2000, 1)


@contextmanager
def verdicts():
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found += [str(each.message) for each in caught if "worse than its source" in str(each.message)]


def fragile(scale=30.0):
    """The same function, from features with a large offset: small steps and a little noise now do harm."""
    net = copy.deepcopy(trained())
    head = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 3))
    with torch.no_grad():
        head[0].weight.copy_(torch.eye(32))
        head[0].bias.fill_(scale)
        head[1].weight.copy_(net[3].weight)
        head[1].bias.copy_(net[3].bias - scale * net[3].weight.sum(1))
    return nn.Sequential(*net[:3], *head).eval()


def wide():
    """Far more features and classes than examples, as a head for ImageNet has."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(200, 100)).eval()
        net[0].weight.data.normal_(std=0.6)
        x = torch.randn(1400, 200)
        return net, x, torch.multinomial(net(x).softmax(1), 1)[:, 0]


@pytest.mark.parametrize("method", ["snapshot", "ensemble", "batch-ensemble", "sgmcmc"])
def test_a_default_rate_that_would_do_harm_is_lowered_and_a_given_one_is_not(method, caplog):
    net, options = fragile(), {"spread": 1e-4} if method == "batch-ensemble" else {}
    default, given = (uq.convert(net, method, start="all", **options) for _ in range(2))
    with caplog.at_level(logging.INFO, "uqconvert"), verdicts() as found:
        uq.finetune(default, blobs(150, 2), **QUIET)
    assert "trial step" in caplog.text and not found
    assert nll(default, TEST) < 1.15 * source_nll(net, TEST)
    with verdicts():
        uq.finetune(given, blobs(150, 2), lr=given.method.recipe.lr, **QUIET)
    assert nll(given, TEST) > 1.2 * source_nll(net, TEST)


@pytest.mark.parametrize("method", ["abnn", "swag", "packed", "vi", "sgmcmc"])
def test_a_trial_step_that_finds_no_harm_leaves_no_trace(method):
    default, given = (uq.convert(trained(), method) for _ in range(2))
    uq.finetune(default, blobs(1200, 2), **QUIET)
    uq.finetune(given, blobs(1200, 2), lr=given.method.recipe.lr, **QUIET)
    assert torch.equal(default.sample(TEST[0][:9]), given.sample(TEST[0][:9]))


def test_a_resumed_run_has_the_lowered_rate(tmp_path):
    settings = {"checkpoint": tmp_path / "run.resume", **QUIET}
    whole, resumed = (uq.convert(fragile(), "ensemble", start="all") for _ in range(2))
    uq.finetune(whole, blobs(150, 2), 2, **settings)
    state = torch.load(settings["checkpoint"])
    torch.save(state | {"epoch": 1}, settings["checkpoint"])
    uq.finetune(resumed, blobs(150, 2), 2, resume=True, **settings)
    assert nll(resumed, TEST) == pytest.approx(nll(whole, TEST), rel=0.05)


@pytest.mark.parametrize(
    ("method", "labelled"),
    [
        *((name, True) for name in ("mc-dropout", "moments", "swag", "tradi", "vi")),
        ("mc-dropout", False),
        ("vi", False),
    ],
)
def test_noise_that_would_do_harm_is_lowered_without_validation_data(method, labelled):
    net, (x, y) = fragile(12.0), blobs(150, 2)
    model = uq.convert(net, method, start="4")
    uq.finetune(model, (x, y) if labelled else x, 0 if method in ("mc-dropout", "moments") else 1, **QUIET)
    levels = model.method.noise_levels(model, None)
    assert levels.current < 0.99 * levels.default
    assert nll(model, TEST) < source_nll(net, TEST) + 0.1


@pytest.mark.parametrize(("delta", "lowered"), [(0.2, False), (3.0, True)])
def test_vi_does_not_start_to_learn_under_a_crushing_noise(monkeypatch, delta, lowered):
    model, at_the_start = uq.convert(trained(), "vi", delta=delta, start="all"), []
    before = nll(model, TEST)
    monkeypatch.setattr("uqconvert.training.loop.Run.train", lambda _: at_the_start.append(nll(model, TEST)))
    with verdicts():
        uq.finetune(model, blobs(600, 2), **QUIET)
    assert (at_the_start != [before]) == lowered
    assert at_the_start[0] < source_nll(trained(), TEST) + 0.2


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("structure", ["kronecker", "diagonal"])
def test_laplace_keeps_its_confidence_with_fewer_examples_than_features(structure, labelled):
    net, x, y = wide()
    train, test = (x[:150], y[:150]) if labelled else x[:150], (x[400:], y[400:])
    model = uq.finetune(uq.convert(net, "laplace", structure=structure), train, **QUIET)
    assert nll(model, test) < 1.15 * source_nll(net, test)
    likeliest = model.record["likeliest_prior_precision"]
    fixed = uq.convert(net, "laplace", structure=structure, prior_precision=likeliest)
    with verdicts() as found:
        uq.finetune(fixed, train, **QUIET)
    assert nll(fixed, test) > 1.5 * source_nll(net, test)
    assert torch.allclose(
        *(each.sampler.posterior.curvature for each in (model, fixed)), rtol=0.01, atol=1e-3
    )
    assert len(found) == 1 and ("NLL" if labelled else "confidence has collapsed") in found[0]


def test_calibrate_narrows_a_laplace_prior_that_is_too_wide():
    net, x, y = wide()
    model = uq.convert(net, "laplace")
    with verdicts():
        uq.finetune(model, (x[:15], y[:15]), **QUIET)
    model.sampler.posterior.prior_precision.fill_(model.record["likeliest_prior_precision"])
    test = x[400:], y[400:]
    assert nll(model, test) > 2 * source_nll(net, test)
    assert nll(uq.calibrate(model, (x[100:400], y[100:400]), **NO_BOUNDS), test) < 1.08 * source_nll(
        net, test
    )


def with_own_dropout():
    return nn.Sequential(*trained()[:3], nn.Dropout(0.95), trained()[3]).eval()


TOO_NOISY = {
    "abnn": (trained, {"alpha": 3.0}, None),
    "batch-ensemble": (trained, {"spread": 1.0, "members": 32, "start": "head"}, None),
    "mc-dropout": (with_own_dropout, {}, None),
    "moments": (with_own_dropout, {}, None),
    "vi": (trained, {"delta": 3.0, "start": "all"}, None),
    "mcbn": (trained, {"start": "all"}, lambda x, y: (x * 0.2 + 3, y)),
    "hmc": (trained, {"members": 8, "warmup": 10, "draws": 8, "steps": 4}, lambda x, y: (x, (y + 1) % 3)),
}


@pytest.mark.parametrize("method", TOO_NOISY)
def test_calibrate_lowers_the_noise_of_each_kind_of_method_and_the_file_keeps_it(method, tmp_path):
    build, options, spoil = TOO_NOISY[method]
    net = build()
    model = uq.convert(net, method, **options)
    if spoil:
        with verdicts():
            uq.finetune(model, spoil(*blobs(150, 2)), **QUIET)
    assert nll(model, TEST) > 1.3 * source_nll(net, TEST)
    uq.calibrate(model, blobs(1000, 3), **NO_BOUNDS)
    calibrated = nll(model, TEST)
    # The mean of abnn's few draws of so much noise is not the source.
    assert calibrated < (1.15 if method != "abnn" else 2) * source_nll(net, TEST)
    uq.save(model, tmp_path / "model.safetensors")
    assert nll(uq.load(tmp_path / "model.safetensors", base=net), TEST) == pytest.approx(calibrated, abs=1e-6)


def test_a_narrowed_spread_is_exported_and_goes_with_the_calibration(tmp_path):
    model = uq.convert(trained(), "batch-ensemble", spread=3.0, start="head")
    before, x = nll(model, TEST), TEST[0][:7]
    assert uq.calibrate(model, blobs(1000, 3), **NO_BOUNDS).task.spread_factor < 1
    uq.export(model, tmp_path / "model.pt2")
    torch.testing.assert_close(
        torch.export.load(tmp_path / "model.pt2").module()(x)["probs"], model.predict(x).probs
    )
    model.task = model.task.uncalibrated()
    assert nll(model, TEST) == before


def test_noise_that_the_user_chose_stays_and_the_guard_says_what_it_costs():
    model = uq.convert(trained(), "mc-dropout", p=0.95)
    before = model.sample(TEST[0][:5])
    with verdicts() as found:
        uq.calibrate(model, blobs(600, 3))
    assert torch.equal(model.sample(TEST[0][:5]), before) and model.task.spread_factor == 1
    assert len(found) == 1 and "source + temperature" in found[0] and "Try " in found[0]


@pytest.mark.parametrize("method", ["snapshot", "swag", "batch-ensemble", "mimo", "abnn"])
def test_the_guard_still_knows_the_source_after_a_fine_tune(method):
    x, y = blobs(300, 2)
    model = uq.convert(trained(), method)
    labels_alone = {"distil": 0.0} if method == "mimo" else {}
    with verdicts() as found:
        uq.finetune(model, (x, y.roll(1)), 6, val=blobs(200, 4), lr=0.3, **labels_alone, **QUIET)
    assert len(found) == 1 and "accuracy" in found[0]
    draws = model.sample(x[:5]) if method in ("snapshot", "mimo") else None
    with verdicts() as found:
        uq.calibrate(model, blobs(200, 3), **NO_BOUNDS)
    assert (
        len(found) == 1
        and f"down from {(trained()(blobs(200, 3)[0]).argmax(1) == blobs(200, 3)[1]).float().mean():.1%}"
        in found[0]
    )
    assert draws is None or torch.equal(model.sample(x[:5]), draws)


def test_the_guard_judges_a_regression():
    x, y = line(300, 2)
    model = uq.convert(trained(line), "snapshot", task="regression")
    with verdicts() as found:
        uq.finetune(model, (x, y + 3), 4, val=line(200, 3), lr=0.05, **QUIET)
    assert len(found) == 1


def test_the_guard_seldom_warns_of_a_harmless_model():
    with verdicts() as found:
        for split in range(20):
            model = uq.convert(trained(), "batch-ensemble", seed=split)
            uq.calibrate(model, blobs(100, 100 + split), false_alarm=None)
    assert len(found) <= 1


def test_a_command_warns_once(tmp_path, capsys):
    torch.save(trained().state_dict(), tmp_path / "net.pt")
    for name, seed in (("train", 2), ("val", 3)):
        x, y = blobs(300, seed)
        rows = (",".join(map(str, [*row.tolist(), int(label)])) for row, label in zip(x, y, strict=True))
        (tmp_path / f"{name}.csv").write_text("a,b,c,d,y\n" + "\n".join(rows))
    architecture = f"{small_tasks.__file__}:trained"
    common = [
        "mc-dropout",
        tmp_path / "net.pt",
        "--arch",
        architecture,
        "--target",
        "y",
        "--p",
        0.95,
    ]
    for data in (["--val", tmp_path / "val.csv"], ["--finetune", 1, "--data", tmp_path / "train.csv"]):
        status, _, errors = run(capsys, *common, *data, "-o", tmp_path / "out.safetensors")
        assert status == 0 and errors.count("worse than its source") == 1, errors
    status, _, errors = run(
        capsys,
        "calibrate",
        tmp_path / "out.safetensors",
        "--arch",
        architecture,
        "--val",
        tmp_path / "val.csv",
    )
    assert status == 0 and "does not hold its source" in errors


def test_the_refusal_of_a_wide_head_gives_its_size():
    with pytest.raises(uq.UQError, match=r"250,000 outputs they would take 250\.0 GB"):
        uq.convert(nn.Sequential(nn.Linear(4, 250_000)), "laplace")
