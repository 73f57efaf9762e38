import copy

import pytest
import torch
from methods import linear_regression as blr
from networks import batch, filled, mlp
from torch.distributions import Normal, kl_divergence
from torch.nn import functional as F
from torch.testing import assert_close

import uqconvert as uq


def test_linear_regression_gives_the_best_factorised_fit():
    """That has the exact mean, and the inverse of the precision's diagonal as its variances."""
    exact = blr.problem()
    model = blr.converted(
        "vi", torch.tensor([0.5, -0.2, 0.1]), 30, prior_mean="zero", prior_std=blr.PRIOR_STD
    )
    blr.fit(model, exact, epochs=200, batch_size=20, lr=0.02)
    mean_error, covariance_error = blr.errors(
        blr.drawn_weights(model, 100), exact.mean, exact.precision.diag().reciprocal().diag()
    )
    assert mean_error < 0.1 and covariance_error < 0.15


def converted(net=None, **options):
    return uq.convert(net or filled(mlp()), "vi", example_input=batch((6,)), start="head", **options)


@pytest.mark.parametrize("size", [2, 16])
def test_the_loss_is_the_mean_nll_and_the_summed_kl_over_the_size_of_the_data(size):
    model = converted(dataset_size=700, prior_mean="zero", prior_std=0.3).train()
    x, y, head = batch((6,), size), torch.arange(size) % 4, model.sampler.net[6]
    variances = model.sampler.weights.weight_variances(model.sampler.net)
    kl = sum(
        kl_divergence(Normal(mean, variances[f"6.{name}"].sqrt()), Normal(0, 0.3)).sum()
        for name, mean in head.named_parameters()
    )
    torch.manual_seed(0)
    loss = model.loss(x, y)
    torch.manual_seed(0)
    assert_close(loss, F.cross_entropy(model(x), y) + kl / 700)


@pytest.mark.parametrize("prior_mean", ["source", "zero"])
def test_weights_that_are_zero_have_a_finite_kl_and_some_spread(prior_mean):
    net = filled(mlp())
    net[6].weight.data.zero_(), net[6].bias.data.zero_()
    model = converted(net, dataset_size=10, prior_mean=prior_mean).train()
    (loss := model.loss(batch((6,)), torch.arange(5) % 4)).backward()
    assert loss.isfinite() and all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)
    assert model.sample(batch((6,))).std(0).min() > 0


@pytest.mark.parametrize("style", ["plain", "closure", "scaled"])
def test_an_attached_optimizer_gets_the_kl_once_whoever_computes_the_loss(style):
    start, x, y = converted(dataset_size=20, prior_mean="zero").train(), batch((6,)), torch.arange(5) % 4

    def stepped(loss_of, attach):
        model = copy.deepcopy(start)
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.01, fused=True)
        scaler = torch.amp.GradScaler("cpu", enabled=style == "scaled")
        if attach:
            model.attach(optimizer)

        def backward():
            optimizer.zero_grad()
            scaler.scale(loss_of(model)).backward()

        torch.manual_seed(0)
        for _ in range(2):
            optimizer.step(backward) if style == "closure" else (
                backward(),
                scaler.step(optimizer),
                scaler.update(),
            )
        return list(model.parameters())

    expected = stepped(lambda model: model.loss(x, y), attach=False)
    assert_close(stepped(lambda model: model.loss(x, y), attach=True), expected)
    assert_close(stepped(lambda model: F.cross_entropy(model(x), y), attach=True), expected)


def test_the_loss_does_not_guess_the_size_of_the_data():
    with pytest.raises(uq.UQError, match="dataset_size"):
        converted().train().loss(batch((6,)), torch.arange(5) % 4)


def test_moments_takes_the_result():
    model, x = converted(), batch((6,))
    assert_close(
        uq.convert(model, "moments").sample(x, 4000).std(0), model.sample(x, 4000).std(0), rtol=0.1, atol=0
    )
