"""A model's state: tied to its weights, safe among threads, and changed whole or not at all."""

import copy
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import FrozenInstanceError, replace

import pandas as pd
import pytest
import torch
from grids import half, pairs
from method_table import FIRST_CASE_OF_METHOD, fit, fitted
from networks import batch, filled, labelled, mlp
from safetensors.torch import load, save
from torch import nn
from torch.testing import assert_close

import uqconvert as uq
from uqconvert.model.opening import open_for
from uqconvert.model.state import State

NET, X = filled(mlp()), batch((6,), 8)
TRAIN = labelled(NET, (6,))
VAL = -batch((6,), 120, seed=5), NET(-batch((6,), 120, seed=5) + batch((6,), 120, seed=6)).argmax(1)
VAL[1][:4] = torch.arange(4)
STALE = "not those that it was calibrated with"


def calibrated(method="abnn", **options):
    return uq.calibrate(uq.convert(NET, method, **options), VAL)


def figures(model):
    return {name: value for name, value in vars(model.predict(X)).items() if isinstance(value, torch.Tensor)}


def one_step(model):
    optimizer = torch.optim.SGD(model.param_groups(0.1), fused=True)
    model.train().loss(*TRAIN).backward()
    optimizer.step()
    model.eval()


CHANGES = {
    "a loop of one's own": one_step,
    "load_state_dict": lambda model: model.load_state_dict(uq.convert(filled(mlp(), 1), "abnn").state_dict()),
    "through .data": lambda model: model.sampler.net[6].bias.data.add_(1),
    "a new layer": lambda model: model.sampler.net.add_module("6", nn.Linear(32, 4)),
    "norm statistics": lambda model: model.train()(3 * X),
    "other options": lambda model: setattr(model, "method", replace(model.method, alpha=0.5)),
}


@pytest.mark.parametrize(("change", "first_use"), pairs(CHANGES, ["predict", "save", "copy", "move"], 2))
def test_a_calibration_is_dropped_with_a_warning_when_the_weights_change(change, first_use, tmp_path):
    model, path = calibrated(), tmp_path / "model.safetensors"
    CHANGES[change](model)
    with pytest.warns(uq.UQWarning, match=STALE) as seen:
        if first_use == "save":
            uq.save(model, path)
            model = uq.load(path, base=mlp())
        model = {"copy": copy.deepcopy, "move": uq.UncertainModel.double}.get(first_use, lambda same: same)(
            model
        )
        prediction, _ = model.predict(X), model.predict(X)
    assert len(seen) == 1 and not model.record.get("calibrated") and model.task.temperature == 1
    assert prediction.is_ood is None and prediction.prediction_set is None


@pytest.mark.filterwarnings("error::uqconvert.UQWarning")
def test_a_calibration_survives_all_that_keeps_the_weights():
    model = calibrated()
    expected = figures(model)
    model.load_state_dict(
        {name: t.clone() for name, t in model.state_dict().items() if name.startswith("sampler")}
    )
    for same in (
        model.train().eval(),
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        model.double().float(),
    ):
        assert_close(figures(same), expected)
    with pytest.warns(uq.UQWarning, match="cast to another precision"):
        assert model.half().predict(X).ood_score is not None


@pytest.mark.filterwarnings("error::uqconvert.UQWarning")
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_state_dict_carries_the_calibration_into_a_fresh_conversion(task):
    val = VAL if task == "classification" else (VAL[0], 10 + 5 * VAL[0][:, :4])
    options = {"task": task} | ({"scaling": "standard"} if task == "regression" else {})
    model = uq.convert(NET, "mc-dropout", **options)
    uq.calibrate(model, val)
    holder = nn.ModuleDict({"inner": uq.convert(NET, "mc-dropout", **options)})
    holder.load_state_dict(load(save(nn.ModuleDict({"inner": model}).state_dict())))
    assert_close(figures(holder["inner"]), figures(model))
    assert holder["inner"].record == model.record


def test_a_state_dict_that_was_altered_or_meets_other_options_says_so():
    state = calibrated().state_dict()
    with pytest.warns(uq.UQWarning, match="altered"):
        uq.convert(NET, "abnn").load_state_dict({name: 2 * tensor for name, tensor in state.items()})
    (other := uq.convert(NET, "abnn", alpha=0.3)).load_state_dict(state)
    with pytest.warns(uq.UQWarning, match=STALE):
        assert other.predict(X).is_ood is None


def test_the_values_are_frozen_and_the_record_is_a_copy(tmp_path):
    model = calibrated()
    for value, name in ((model.task, "temperature"), (model.schema, "target"), (model.calibration, "task")):
        with pytest.raises(FrozenInstanceError):
            setattr(value, name, None)
    model.record["lost"] = True
    model.remember(owner="lab 3")
    model.remember(shift=2)
    uq.save(model, tmp_path / "model.safetensors")
    expected = {"untrained_head": False, "calibrated": True, "owner": "lab 3", "shift": 2}
    assert json.loads(json.dumps(uq.load(tmp_path / "model.safetensors", base=mlp()).record)) == expected


def test_opening_or_scoring_data_changes_nothing():
    model, table = uq.convert(NET, "abnn"), pd.DataFrame(VAL[0].numpy(), columns=list("uvwxyz"))
    before = model.state
    data = open_for(model, table.assign(kind=list("abcd") * 30), target="kind")
    uq.evaluate(model, data)
    assert data.class_names == tuple("abcd") and model.state == before


def test_noise_off_holds_in_its_own_thread_only():
    model, inside, leave = calibrated(), threading.Barrier(3), threading.Event()
    expected = figures(model)

    def hold():
        with model.noise_off():
            inside.wait(10), leave.wait(10)
            return model.predict(X).epistemic.max()

    with ThreadPoolExecutor(2) as pool:
        held = [pool.submit(hold) for _ in range(2)]
        inside.wait(10)
        during = figures(model)
        leave.set()
    assert_close((during, figures(model)), (expected, expected))
    assert [each.result() for each in held] == [0, 0]


@pytest.fixture(scope="module", params=half(FIRST_CASE_OF_METHOD, 1, ("ensemble", "packed")))
def each_method(request):
    """Calibrated, and shared: a test takes a copy."""
    return uq.calibrate(fitted(FIRST_CASE_OF_METHOD[request.param], NET, (6,)), VAL)


@pytest.mark.parametrize("training", [False, True])
def test_threads_get_the_single_threaded_result_and_change_nothing(each_method, training):
    model = copy.deepcopy(each_method).train(training)
    state, modes = copy.deepcopy(model.state_dict()), [module.training for module in model.modules()]

    def job(number):
        assert model.training == training
        if number % 3:
            return model.predict(X[number % 5 :], fast=number % 2 == 0).probs
        with model.noise_off():
            return model.predict(X[number % 5 :]).probs

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(job, range(12)))
    assert_close(together, list(map(job, range(12))), atol=0, rtol=0)
    assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert modes == [module.training for module in model.modules()]


def test_a_step_that_fails_at_its_very_end_leaves_nothing_behind(each_method, monkeypatch):
    model = copy.deepcopy(each_method).train()
    before, other = copy.deepcopy(model), (2 * VAL[0] + 1, (VAL[1] + VAL[0][:, 0].gt(1)) % 4)

    def interrupt(*_):
        raise KeyboardInterrupt

    for step in (fit, uq.calibrate):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("uqconvert.training.finetuning.remember", interrupt)
            patch.setattr("uqconvert.decisions.policy.Policy.fit", interrupt)
            step(model, other)
        assert (model.record, model.plan, model.training) == (before.record, before.plan, True)
        assert_close(model.state_dict(), before.state_dict(), atol=0, rtol=0)
        assert_close(figures(model), figures(before), atol=0, rtol=0)
    assert_close(fit(model, TRAIN).state_dict(), fit(before, TRAIN).state_dict(), atol=0, rtol=0)


def test_a_failed_finetune_learns_no_columns():
    model = uq.convert(filled(mlp(1)), "mc-dropout", task="regression")
    before = model.state
    with pytest.raises(uq.UQError, match="patience"):
        uq.finetune(
            model, pd.DataFrame(batch((7,), 100).numpy(), columns=list("abcdefy")), 1, target="y", patience=2
        )
    assert model.state == before


@pytest.mark.parametrize("altered", ["a late input", "a late label", "a validation label"])
def test_a_run_resumes_only_on_its_own_data(altered, tmp_path):
    (x, y), (xv, yv) = copy.deepcopy((TRAIN, VAL))
    settings = {"epochs": 1, "val": (xv, yv), "checkpoint": tmp_path / "run.resume", "progress": False}
    uq.finetune(uq.convert(NET, "abnn"), (x, y), **settings)
    uq.finetune(uq.convert(NET, "abnn"), (x, y), resume=True, **settings)
    tensor = {"a late input": x, "a late label": y, "a validation label": yv}[altered]
    tensor[-1] = (tensor[-1] + 1) % 4
    with pytest.raises(uq.UQError, match="other training or validation data"):
        uq.finetune(uq.convert(NET, "abnn"), (x, y), resume=True, **settings)


def test_an_earlier_calibration_on_an_accelerators_noise_gives_no_guarantee():
    model = calibrated()
    raw = model.state.to_json()
    del raw["draws"]
    raw["thresholds"]["device"] = "cuda"
    raw["flag"]["sites"] = raw["sites"]
    model.update(calibration=State.from_json(raw, {}, model.state.tensors()).calibration)
    with pytest.warns(uq.UQWarning, match="drawn on an accelerator"):
        prediction = model.predict(X)
    assert prediction.is_ood is None and prediction.prediction_set is None
