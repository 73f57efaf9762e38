import pytest
import torch
from methods import linear_regression as blr
from networks import batch, filled, labelled, mlp

import uqconvert as uq
from uqconvert.methods.sgmcmc import SamplingCycles

PRIOR = {"prior_mean": "zero", "prior_std": blr.PRIOR_STD}


@pytest.mark.parametrize(
    ("options", "lr"), [({"dynamics": "sgld"}, 0.08), ({"friction": 0.3, "temperature": 0.25}, 0.04)], ids=str
)
def test_linear_regression_gives_the_tempered_posterior(options, lr):
    exact = blr.problem()
    model = blr.converted("sgmcmc", exact.mean + 0.1, copies=400, members=6, cycles=3, **PRIOR, **options)
    blr.fit(model, exact, epochs=240, lr=lr)
    covariance = exact.covariance * options.get("temperature", 1)
    mean_error, covariance_error = blr.errors(blr.drawn_weights(model), exact.mean, covariance)
    assert mean_error < 0.1 and covariance_error < 0.15


def test_with_no_data_a_narrow_prior_is_sampled_through_restarts_of_the_rate():
    net = filled(torch.nn.Linear(100, 50, bias=False))
    model = uq.convert(net, "sgmcmc", example_input=batch((100,)), prior_std=1e-3, dataset_size=10)
    (weight,) = model.parameters()
    optimizer = torch.optim.SGD([weight], 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 40)
    model.attach(optimizer)
    spreads = []
    for _ in range(160):
        weight.grad = torch.zeros_like(weight)
        optimizer.step()
        scheduler.step()
        spreads.append((weight - net.weight).std().item() / 1e-3)
    assert min(spreads[40:]) > 0.9 and max(spreads) < 1.1


def test_samples_come_from_the_small_steps_of_every_cycle():
    cycles = SamplingCycles(steps=100, count=4)
    assert [cycles.rate(step / 100) for step in (0, 25, 50, 75)] == [1, 1, 1, 1]
    steps = sorted(cycles.sampling_steps(8))
    assert steps[1::2] == [25, 50, 75, 100] and all(cycles.rate((step - 1) / 100) < 0.25 for step in steps)
    assert all(len(SamplingCycles(n, min(n, 4)).sampling_steps(8)) == min(n, 8) for n in range(2, 40))


@pytest.mark.parametrize("settings", [{"optimizer": "adam"}, {"batch_size": 64}], ids=str)
def test_a_run_that_cannot_sample_is_refused(settings):
    model = uq.convert(filled(mlp()), "sgmcmc", example_input=batch((6,)))
    with pytest.raises(uq.UQError, match="sgmcmc"):
        uq.finetune(model, labelled(filled(mlp()), (6,)), progress=False, **settings)


def test_only_sgd_can_be_attached():
    model = uq.convert(filled(mlp()), "sgmcmc", example_input=batch((6,)), dataset_size=10)
    with pytest.raises(uq.UQError, match="SGD"):
        model.attach(torch.optim.Adam(model.parameters()))
