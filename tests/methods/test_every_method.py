"""Every method on small networks that each hold a trap, and on other tasks."""

import copy
from types import SimpleNamespace

import pytest
import torch
from every_task import JOBS
from grids import FULL, pairs
from method_table import CASES, FIRST_CASE_OF_METHOD, fit
from networks import NETWORKS, batch, filled, labelled
from torch.testing import assert_close

import uqconvert as uq
from uqconvert.extend import check_method
from uqconvert.methods import METHODS

REFUSALS = [(name, net) for name, case in CASES.items() for net in case.refuses]
CLOSE = {"atol": 2e-4, "rtol": 1e-3}


def runs_on(name, network):
    return network in CASES[name].networks and network not in CASES[name].refuses


def changed(module, before):
    return {name for name, tensor in module.state_dict().items() if not torch.equal(tensor, before[name])}


@pytest.fixture(scope="module", params=pairs(CASES, NETWORKS, 1, runs_on), ids="/".join)
def run(request):
    case, (make, shape) = CASES[request.param[0]], NETWORKS[request.param[1]]
    source, x = filled(make()), batch(shape)
    fresh = uq.convert(source, case.method, example_input=x, **case.options_for(source))
    model = fit(copy.deepcopy(fresh), labelled(source, shape))
    return SimpleNamespace(**locals())


def test_every_method_is_in_the_table():
    assert {case.method for case in CASES.values()} == set(METHODS) - {"source"}


@pytest.mark.parametrize(("name", "network"), REFUSALS)
def test_a_network_that_does_not_fit_is_refused(name, network):
    make, shape = NETWORKS[network]
    with pytest.raises(uq.UQError):
        uq.convert(filled(make()), CASES[name].method, example_input=batch(shape), **CASES[name].options)


@pytest.mark.parametrize(
    ("name", "network"), pairs(CASES if FULL else FIRST_CASE_OF_METHOD, NETWORKS, 1, runs_on, start=2)
)
def test_the_rules_for_a_method_hold(name, network):
    case, (make, shape) = CASES[name], NETWORKS[network]
    source = filled(make())
    method = getattr(uq, METHODS[case.method].class_name)(**case.options_for(source))
    check_method(method, source, batch(shape, 48))
    assert all(parameter.requires_grad and parameter.grad is None for parameter in source.parameters())


def test_noise_off_equals_the_source(run):
    with torch.no_grad(), run.fresh.noise_off():
        prediction = run.fresh.predict(run.x)
        assert prediction.epistemic.max() == 0
        if run.case.method == "duo":
            partner = run.case.options_for(run.source)["partner"]
            assert_close(run.fresh(run.x), (run.source(run.x) + partner(run.x)) / 2, **CLOSE)
        elif run.fresh.plan.exact:
            assert_close(run.fresh(run.x), run.source(run.x), **CLOSE)
            assert_close(prediction.probs, run.source(run.x).softmax(1), **CLOSE)


def test_there_is_spread_or_an_error_before_the_fine_tune(run, tmp_path):
    if run.case.fitted_at_start:
        assert run.fresh.sample(run.x).std(0).max() > 0
        return
    with pytest.raises(uq.UQError, match="finetune"):
        run.fresh.predict(run.x)
    with pytest.raises(uq.UQError, match="finetune"):
        uq.save(run.fresh, tmp_path / "model.safetensors")


def test_draws_differ_and_are_the_same_in_train_mode(run):
    draws = run.model.sample(run.x, seed=3)
    assert draws.shape[1:] == (5, 4) and draws.std(0).max() > 1e-5
    assert torch.equal(draws, run.model.train().sample(run.x, seed=3))
    assert run.model.training
    run.model.eval()


def test_the_fast_path_agrees_with_the_plain_one(run):
    assert_close(run.model.sample(run.x, seed=1), run.model.sample(run.x, seed=1, fast=False), **CLOSE)
    if run.case.method == "moments":
        assert any(fast for _, fast, *_ in run.model.sampler.programs.built)
    else:
        assert all(
            part.sampler.runner.paths() == {"fused"} for part in run.model.sampler.parts() or [run.model]
        )


def test_the_model_is_a_drop_in(run):
    prediction = run.model.predict(run.x)
    assert_close(run.model(run.x).softmax(1), prediction.probs, **CLOSE)
    assert_close(prediction.entropy, prediction.aleatoric + prediction.epistemic)


def test_only_the_declared_parameters_train(run):
    declared = {id(parameter) for group in run.model.param_groups(0.1) for parameter in group["params"]}
    moved = changed(run.model, run.fresh.state_dict())
    frozen = {name for name, parameter in run.model.named_parameters() if id(parameter) not in declared}
    assert moved and not moved & frozen


def test_any_batch_size_trains(run):
    model = copy.deepcopy(run.fresh).train()
    for size in (1, 3, 29) if run.case.trains else ():
        x = batch(run.shape, size)
        model.zero_grad()
        model.loss(x, torch.arange(size) % 4).backward()
        assert any(p.grad is not None and p.grad.abs().sum() > 0 for p in model.parameters())
        assert model(x).shape == (size, 4)


def test_save_and_load_round_trip(run, tmp_path):
    uq.save(run.model, tmp_path / "model.safetensors")
    loaded = uq.load(tmp_path / "model.safetensors", base=run.make())
    assert torch.equal(loaded.sample(run.x, seed=2), run.model.sample(run.x, seed=2))
    assert loaded.plan == run.model.plan


TASKS = [name for name in JOBS if name not in ("classification", "tokens")]
# The closed forms have code for each task, and a duo refuses most. The other two meet more tasks than the rest.
SERVED = sorted(
    {
        *pairs(FIRST_CASE_OF_METHOD, TASKS, 1, whole=("duo", "laplace", "moments")),
        *pairs(("ensemble", "hmc"), TASKS, 3),
    }
)


@pytest.mark.parametrize(("method", "name"), SERVED)
def test_every_method_serves_other_tasks(method, name, tmp_path):
    job, case = JOBS[name], FIRST_CASE_OF_METHOD[method]
    x, net = job.inputs(), job.net()
    options = {"example_input": x, "task": job.task, **case.options_for(net)}
    if not job.is_for(case):
        with pytest.raises(uq.UQError, match=job.task):
            uq.convert(net, method, **options)
        return
    model = fit(uq.convert(net, method, **options), job.data())
    assert model.predict(x).epistemic.max() > 0
    uq.calibrate(model, job.data(seed=3))
    uq.save(model, tmp_path / "model.safetensors")
    epistemic = uq.load(tmp_path / "model.safetensors", base=job.make()).predict(x).epistemic
    assert epistemic.shape == (5, *job.rows) and epistemic.min() >= 0
    assert_close(epistemic, model.predict(x).epistemic)
    assert uq.evaluate(model, job.data())["model"]["nll"] is not None
