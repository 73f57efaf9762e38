"""A decision is given only for the draws, the precision, the preprocessing and the weights that were certified."""

import copy
import json
from dataclasses import replace
from pathlib import Path

import onnxruntime
import pytest
import torch
from every_task import JOBS
from grids import FULL
from method_table import FIRST_CASE_OF_METHOD, fitted
from networks import TinyResNet, batch, filled, mlp, small_cnn
from problems import Blobs
from torch import nn
from torch.testing import assert_close

import uqconvert as uq

GUARANTEED = ("accepted", "is_ood", "prediction_set")
SHAPE, X = (3, 8, 8), batch((6,), 40, seed=3)
# It depends on the draws, and exports in a fraction of the default one's time.
ENTROPY = {"detector": "entropy"}


def val_for(net, shape, size=200):
    x = batch(shape, size, seed=7)
    with torch.no_grad():
        labels = net(x).argmax(1)
    labels[::10] = (labels[::10] + 1) % 4
    return x, labels


def calibrated(method="mc-dropout", **settings):
    return uq.calibrate(
        uq.convert(net := filled(mlp()), method), val_for(net, (6,)), max_error=0.6, **settings
    )


def guaranteed(prediction):
    return {name: value for name in GUARANTEED if (value := getattr(prediction, name)) is not None}


def run_export(path, x):
    if path.suffix == ".pt2":
        return torch.export.load(path).module()(x)
    session = onnxruntime.InferenceSession(path)
    values = map(torch.from_numpy, session.run(None, {"input": x.numpy()}))
    return dict(zip((each.name for each in session.get_outputs()), values, strict=True))


@pytest.mark.filterwarnings("error:There is no accepted")
@pytest.mark.parametrize("method", ["mc-dropout", "abnn", "moments"])
def test_the_calibrations_draws_are_the_default_everywhere(method, tmp_path):
    uq.save(calibrated(method, samples=3, **ENTROPY), tmp_path / "m.safetensors")
    model, test = uq.load(tmp_path / "m.safetensors", base=mlp()), val_for(filled(mlp()), (6,), 50)
    plain, named = model.predict(X), model.predict(X, samples=3)
    assert_close((plain.probs, guaranteed(plain)), (named.probs, guaranteed(named)), atol=0, rtol=0)
    assert len(guaranteed(plain)) == 3 and len(model.sample(X)) == 3
    assert_close(model(X).exp(), named.probs)
    assert uq.evaluate(model, test)["model"] == uq.evaluate(model, test, samples=3)["model"]
    if method != "abnn" or FULL:  # It takes its number of draws as dropout does.
        uq.export(model, tmp_path / "m.pt2", decisions=True)
        assert_close(run_export(tmp_path / "m.pt2", X)["probs"], named.probs, atol=1e-5, rtol=1e-4)


OTHER_DRAWS = {
    "seed 1": {"seed": 1},
    "with 5": {"samples": 5},
    "per_input": {"per_input": True},
    "bfloat16": {"precision": "bfloat16"},
}


@pytest.mark.parametrize(("job", "why"), list(zip(JOBS, [*OTHER_DRAWS] * 2, strict=True)))
def test_other_draws_get_no_guaranteed_field_and_a_warning_that_says_why(job, why):
    job = JOBS[job]
    model = uq.convert(job.net(), "mc-dropout", task=job.task, example_input=job.inputs())
    tolerance = 0.9 if model.task.tolerance_means else None
    uq.calibrate(model, job.data(90), max_error=0.95, tolerance=tolerance)
    assert len(guaranteed(model.predict(job.inputs()))) == 3
    with pytest.warns(uq.UQWarning, match=f"no accepted, is_ood or prediction_set.*{why}"):
        other = model.predict(job.inputs(), **OTHER_DRAWS[why])
    assert not guaranteed(other) and other.ood_score is not None


@pytest.mark.filterwarnings("error:There is no accepted")
def test_choices_that_change_no_draw_keep_the_decisions():
    source, noisy = calibrated("source"), calibrated()
    assert len(guaranteed(source.predict(X, samples=3, seed=4, per_input=True))) == 3
    assert len(guaranteed(noisy.predict(X, samples=16, precision="float32", fast=False))) == 3
    assert len(guaranteed(noisy.double().predict(X))) == 3


def test_evaluate_and_export_offer_no_decisions_for_other_draws(tmp_path):
    model, path = calibrated(), tmp_path / "m.onnx"
    with pytest.warns(uq.UQWarning, match="seed 2"):
        assert not any(uq.evaluate(model, val_for(filled(mlp()), (6,), 50), seed=2)["decisions"].values())
    with pytest.raises(uq.UQError, match="cannot be exported.*16 draws"):
        uq.export(model, path, samples=2, decisions=True)
    with pytest.warns(uq.UQWarning, match="no thresholds"):
        uq.export(model, path, samples=2)
    about = json.loads(onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map["uqconvert"])
    assert about["thresholds"]["set_bound"] is about["flag"] is about["acceptance"] is None


def test_a_lower_precision_can_be_certified_and_is_then_the_default(tmp_path):
    uq.save(calibrated(precision="bfloat16", device="cpu"), tmp_path / "m.safetensors")
    model = uq.load(tmp_path / "m.safetensors", base=mlp())
    plain = model.predict(X)
    assert len(guaranteed(plain)) == 3 and torch.equal(
        plain.probs, model.predict(X, precision="bfloat16").probs
    )
    with pytest.warns(uq.UQWarning, match="certified with bfloat16"):
        full = model.predict(X, precision="float32")
    assert not guaranteed(full) and not torch.equal(full.probs, plain.probs)
    with pytest.raises(uq.UQError, match="calibrate in float32"):
        uq.export(model, tmp_path / "m.pt2", decisions=True)


def test_the_callers_own_autocast_is_a_lower_precision_too():
    model = calibrated()
    with torch.autocast("cpu", torch.bfloat16), pytest.warns(uq.UQWarning, match="bfloat16"):
        assert not guaranteed(model.predict(X))


def test_weights_that_were_rounded_stay_uncertified_until_they_are_calibrated(tmp_path):
    uq.save(calibrated().half().float(), tmp_path / "m.safetensors")
    model = uq.load(tmp_path / "m.safetensors", base=mlp())
    with pytest.warns(uq.UQWarning, match="cast to another precision"):
        assert not guaranteed(model.predict(X))
    with pytest.raises(uq.UQError, match="cast to another precision"):
        uq.drift(model, X)
    assert len(guaranteed(uq.calibrate(model.half(), val_for(filled(mlp()), (6,))).predict(X))) == 2


@pytest.mark.parametrize(
    ("method", "options", "ending"),
    [
        ("mc-dropout", {}, "onnx"),
        ("source", {"views": True}, "pt2"),
        *[("moments", {"views": True}, "pt2")] * FULL,
    ],
)
def test_an_export_after_mean_draws_decides_as_the_model_does(method, options, ending, tmp_path):
    # An export takes its time for each operator of each draw.
    net = filled(nn.Sequential(nn.Flatten(), nn.Linear(192, 16), nn.ReLU(), nn.Linear(16, 4)))
    x, path = batch(SHAPE, 60, seed=11), tmp_path / f"m.{ending}"
    model = uq.convert(net, method, example_input=x, **options)
    uq.calibrate(model, val_for(net, SHAPE), max_error=0.6, samples=4, mean_draws=3, **ENTROPY)
    uq.export(model, path, decisions=True)
    found, expected = run_export(path, x), model.predict(x)
    assert set(expected.draws.tolist()) == {2, 4}
    assert_close({name: found[name] for name in GUARANTEED}, guaranteed(expected))
    assert_close(found["probs"], expected.probs, atol=1e-5, rtol=1e-4)


def test_a_pt2_export_names_no_folder(tmp_path):
    uq.export(calibrated(samples=2, **ENTROPY), tmp_path / "m.pt2", decisions=True)
    content = (tmp_path / "m.pt2").read_bytes()
    for folder in (
        Path(uq.__file__).parent,
        Path(torch.__file__).parent,
        Path(__file__).parents[1],
        tmp_path,
    ):
        assert folder.as_posix().encode() not in content


def test_new_preprocessing_drops_the_calibration():
    model = uq.convert(net := filled(small_cnn()), "source", preprocessing={"input_size": SHAPE})
    uq.calibrate(model, val_for(net, SHAPE))
    model.preprocessing = replace(model.preprocessing)
    assert model.record["calibrated"]
    with pytest.warns(uq.UQWarning, match="preprocessing is not that"):
        model.preprocessing = replace(model.preprocessing, mean=(0.1, 0.2, 0.3))
    assert not guaranteed(model.predict(batch(SHAPE))) and model.task.temperature == 1


def wide_cnn():
    blocks = (
        layer for width in (3, 32) for layer in (nn.Conv2d(width, 32, 3), nn.BatchNorm2d(32), nn.ReLU())
    )
    return filled(nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4)))


@pytest.mark.parametrize("method", ["source", *FIRST_CASE_OF_METHOD])
def test_no_edit_of_one_value_of_a_kernel_leaves_predict_on_old_weights(method):
    x = batch(SHAPE)
    model = (
        uq.convert(wide_cnn(), method, example_input=x)
        if method == "source"
        else fitted(FIRST_CASE_OF_METHOD[method], wide_cnn(), SHAPE)
    )
    model.predict(x)
    for kernel in [each for each in model.parameters() if each.ndim >= 4][:3]:
        kernel.data[..., 0, 0, -1, 0] += 30
        assert_close(model.predict(x).probs, copy.deepcopy(model).predict(x).probs, atol=1e-5, rtol=1e-4)


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9001, 12), nn.Linear(12, 4)

    def forward(self, ids):
        return self.head(self.embedding(ids).mean(1))


@pytest.fixture
def bag():
    ids = torch.randint(9001, (100, 5), generator=torch.Generator().manual_seed(0))
    return uq.calibrate(uq.convert(filled(Bag()), "source", example_input=ids), (ids, ids[:, 0] % 4)), ids


def test_an_edit_of_any_row_or_column_of_an_embedding_drops_the_calibration(bag):
    model, _ = bag
    weight = model.sampler.net.embedding.weight.data
    for part in (*weight[::450], weight[-1], *weight.T):
        kept = part.clone()
        part += 1
        with pytest.warns(uq.UQWarning, match="dropped"):
            assert model.calibration is None
        part.copy_(kept)
        assert model.calibration is not None


@pytest.mark.parametrize("use", ["save", "export", "move"])
def test_saving_exporting_and_moving_read_every_weight(bag, use, tmp_path):
    model, ids = bag
    model.sampler.net.embedding.weight.data[0, 1] += 1
    assert model.calibration is not None, "The edit should be one that the quick check misses."
    with pytest.warns(uq.UQWarning, match="dropped"):
        if use == "save":
            uq.save(model, tmp_path / "m.safetensors")
            assert uq.load(tmp_path / "m.safetensors", base=Bag()).calibration is None
        elif use == "move":
            assert model.double().calibration is None
        else:
            with pytest.raises(uq.UQError, match="no decisions"):
                uq.export(model, tmp_path / "m.pt2", ids, decisions=True)


def test_a_loaded_model_does_not_depend_on_its_file(tmp_path):
    model = uq.convert(net := filled(TinyResNet()), "source", example_input=batch(SHAPE))
    uq.save(uq.calibrate(model, val_for(net, SHAPE)), path := tmp_path / "m.safetensors")
    loaded = uq.load(path, base=TinyResNet())
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_close(loaded.state_dict(), model.state_dict())
    assert_close(loaded.predict(batch(SHAPE)).ood_score, model.predict(batch(SHAPE)).ood_score)


def test_errors_a_little_over_the_limit_are_never_called_held():
    model = uq.calibrate(Blobs().source(), Blobs().data(2000, 1), max_error=0.03)
    x, y = Blobs().data(1500, 2)
    p = model.predict(x)
    x, y = x[p.accepted][:1000], p.label[p.accepted][:1000]
    for errors, status in ((30, "held"), (31, "unclear"), (36, "unclear"), (60, "broken")):
        labels = torch.cat([(y[:errors] + 1) % 4, y[errors:]])
        assert uq.evaluate(model, (x, labels))["decisions"]["acceptance"]["promise"]["status"] == status
