import warnings
from types import SimpleNamespace

import pytest
import torch
from methods import linear_regression as blr
from networks import TinyResNet, batch, filled, labelled, mlp
from torch import nn

import uqconvert as uq
from uqconvert.methods.hmc.chains import effective_sample_size, r_hat

pytestmark = pytest.mark.filterwarnings("ignore:The chains")
PRIOR = {"prior_mean": "zero", "prior_std": blr.PRIOR_STD}


class Doubled(nn.Module):
    """Its last layer's output is not its own, so the chain must run the whole network."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 5)

    def forward(self, x):
        return 2 * self.layer(x)


@pytest.mark.parametrize(
    ("proposal", "steps", "acceptance"), [("hamiltonian", 3, 0.85), ("random-walk", 8, 0.234)]
)
def test_linear_regression_gives_the_exact_posterior(proposal, steps, acceptance):
    exact = blr.problem()
    model = blr.converted(
        "hmc",
        torch.zeros(3),
        copies=3,
        members=300,
        draws=150,
        warmup=40,
        steps=steps,
        proposal=proposal,
        **PRIOR,
    )
    mean_error, covariance_error = blr.errors(
        blr.drawn_weights(blr.fit(model, exact)), exact.mean, exact.covariance
    )
    assert mean_error < 0.2 and covariance_error < 0.25
    diagnostics = model.record["diagnostics"]
    assert diagnostics["acceptance_rate"] == pytest.approx(acceptance, abs=0.12)
    assert diagnostics["r_hat"] < 1.2 and diagnostics["effective_sample_size"] > 12


def test_a_whole_network_gives_the_exact_posterior_too():
    exact = blr.problem()
    options = {
        "prior_mean": "zero",
        "prior_std": blr.PRIOR_STD / 2,
        "members": 160,
        "draws": 80,
        "warmup": 30,
    }
    model = uq.convert(
        filled(Doubled()), "hmc", example_input=exact.x, task="regression", tau=blr.TAU, steps=5, **options
    )
    mean_error, covariance_error = blr.errors(
        blr.drawn_weights(blr.fit(model, exact)), exact.mean, exact.covariance
    )
    assert mean_error < 0.2 and covariance_error < 0.25


def test_tempering_gives_the_posterior_of_that_much_less_data():
    """Each row four times, at the power of a quarter."""
    exact = blr.problem()
    options = {"members": 200, "draws": 100, "warmup": 30, "steps": 3, "tempering": 0.25}
    model = blr.converted("hmc", torch.zeros(3), copies=3, **options, **PRIOR)
    repeated = SimpleNamespace(x=exact.x.repeat(4, 1), y=exact.y.repeat(4, 1))
    mean_error, covariance_error = blr.errors(
        blr.drawn_weights(blr.fit(model, repeated)), exact.mean, exact.covariance
    )
    assert mean_error < 0.2 and covariance_error < 0.25


@pytest.mark.parametrize(
    ("examples", "shift", "options", "power"),
    [
        (4000, 0, {}, 0.25),
        (1500, 0, {}, 1),
        (4000, 1, {}, 1),
        (4000, 0, {"tempering": 1}, 1),
        (4000, 0, {"prior_std": 1.0}, 1),
    ],
    ids=["memorised", "little data", "data that teaches", "asked to be exact", "a prior of the user's"],
)
def test_the_fitted_tempering_widens_only_a_posterior_that_its_data_leaves_alone(
    examples, shift, options, power
):
    net, x = nn.Sequential(nn.Linear(4, 3)), batch((4,), examples)
    with torch.no_grad():
        # Small weights give a narrow prior, which only the whole weight of the data can overcome.
        for parameter in filled(net).parameters():
            parameter.mul_(0.05 if shift else 20)
        y = (net(x).argmax(1) + shift) % 3
    model = uq.convert(net, "hmc", members=4, chains=1, warmup=4, draws=4, steps=2, **options)
    with warnings.catch_warnings(action="ignore", category=uq.UQWarning):
        uq.finetune(model, (x, y), batch_size=1000, progress=False)
    assert model.record["diagnostics"]["tempering"] == power


def test_the_diagnostics_match_an_autoregressive_chain():
    values = torch.randn(4, 1500, 8, generator=torch.Generator().manual_seed(0))
    assert effective_sample_size(values).mean() == pytest.approx(6000, rel=0.1)
    for step in range(1, 1500):
        values[:, step] += 0.8 * values[:, step - 1]
    assert effective_sample_size(values).mean() == pytest.approx(6000 * 0.2 / 1.8, rel=0.15)
    assert r_hat(values).max() < 1.02
    assert r_hat(values + 2 * torch.arange(4)[:, None, None]).min() > 1.5
    assert r_hat(values + torch.linspace(0, 8, 1500)[:, None]).min() > 1.3
    assert 1e3 < r_hat(torch.arange(2.0)[:, None, None].expand(2, 8, 1)) < torch.inf


def test_chains_that_have_not_mixed_are_reported():
    model = uq.convert(
        filled(mlp()), "hmc", example_input=batch((6,)), start="all", warmup=8, draws=16, steps=2
    )
    with pytest.warns(uq.UQWarning, match="have not mixed"):
        uq.finetune(model, labelled(filled(mlp()), (6,)), progress=False)


def test_the_features_of_the_last_layer_are_computed_once():
    net, rows = filled(mlp()), []
    net[0].register_forward_hook(lambda module, args, output: rows.append(len(output)))
    model = uq.convert(net, "hmc", example_input=batch((6,)), warmup=8, draws=16, steps=2)
    data = labelled(net, (6,), 200)
    rows.clear()
    uq.finetune(model, data, progress=False)
    # The checks of the result read a few hundred more. The chains take over 50 steps.
    assert 200 <= sum(rows) < 700


def test_a_run_that_is_too_large_is_refused_with_an_estimate():
    net = filled(TinyResNet())
    model = uq.convert(net, "hmc", example_input=batch((3, 8, 8)), start="all", draws=10**6)
    with pytest.raises(uq.UQError, match=r"about 1,?\d\d\d TFLOP"):
        uq.finetune(model, labelled(net, (3, 8, 8)), progress=False)


def test_labels_are_needed():
    with pytest.raises(uq.UQError, match="labels"):
        uq.finetune(uq.convert(filled(mlp()), "hmc", example_input=batch((6,))), batch((6,)), progress=False)
