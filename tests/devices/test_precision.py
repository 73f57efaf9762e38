"""Other precisions, and what can be known of accelerators without one."""

import copy

import pytest
import torch
from grids import FULL, half
from method_table import FIRST_CASE_OF_METHOD, fit, fitted
from networks import TinyResNet, batch, filled, labelled, mlp, small_cnn
from tensor_float import TensorFloat32
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import uqconvert as uq
from uqconvert import distributed
from uqconvert.hardware import resolve_device

SHAPE, NETWORK = (3, 8, 8), TinyResNet if FULL else small_cnn


@pytest.fixture(scope="module", params=FIRST_CASE_OF_METHOD)
def model(request):
    return fitted(FIRST_CASE_OF_METHOD[request.param], filled(NETWORK()), SHAPE)


def test_half_precision_after_conversion(model):
    expected = model.predict(batch(SHAPE))
    prediction = copy.deepcopy(model).half().predict(batch(SHAPE))
    assert prediction.epistemic.max() > 0
    assert_close(prediction.probs, expected.probs, atol=0.02, rtol=0)


def test_bfloat16_keeps_the_prediction(model):
    x = batch(SHAPE)
    assert_close(model.predict(x, precision="bfloat16").probs, model.predict(x).probs, atol=0.05, rtol=0)


class HostReads(TorchFunctionMode):
    """Counts the calls for which the host would wait for an accelerator."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        waiting = {"item", "tolist", "__bool__", "__int__", "__float__", "equal", "cpu", "numpy", "nonzero"}
        self.count += getattr(func, "__name__", "") in waiting
        return func(*args, **(kwargs or {}))


def test_more_draws_do_not_make_the_host_wait_more(model):
    counts = []
    for samples in (2, 3):
        model.predict(batch(SHAPE), samples)
        with HostReads() as reads:
            model.predict(batch(SHAPE), samples)
        counts.append(reads.count)
    assert counts[0] == counts[1] > 0


def tiny_gradients():
    """The head's weights are so small that float16 rounds the first layer's gradients to nothing."""
    net = filled(nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4)))
    net[0].bias.data.zero_()
    net[2].weight.data *= 1e-6
    net[2].requires_grad_(False)
    return uq.convert(net, "source", start="all"), (batch((6,), 256), torch.arange(256) % 2)


def test_float16_training_scales_its_loss():
    moves = {}
    for precision in ("float32", "float16"):
        model, data = tiny_gradients()
        uq.finetune(model, data, 1, lr=1.0, batch_size=256, precision=precision, device="cpu", progress=False)
        moves[precision] = model.sampler.net[0].bias.detach()
    assert_close(moves["float16"], moves["float32"], atol=0.1 * moves["float32"].abs().max(), rtol=0)


@pytest.mark.parametrize("method", ["abnn", "sgmcmc", "tradi"])
@pytest.mark.parametrize("weights", [torch.float32, torch.float16])
def test_a_fine_tune_in_float16_ends_near_one_in_float32(method, weights, tmp_path):
    net, case = filled(mlp()), FIRST_CASE_OF_METHOD[method]
    settings = {"epochs": 2, "batch_size": 12, "progress": False, "device": "cpu"}
    models = [uq.convert(net, method, **case.options).to(dtype) for dtype in (torch.float32, weights)]
    for model, precision in zip(models, ("float32", "float16"), strict=True):
        uq.finetune(
            model, labelled(net, (6,)), precision=precision, checkpoint=tmp_path / "run.resume", **settings
        )
    assert models[1].dtype == weights
    assert_close(*(model.predict(batch((6,))).probs for model in models), atol=0.03, rtol=0)


@pytest.mark.parametrize("method", half(FIRST_CASE_OF_METHOD, 0, ("moments",)))
def test_every_self_check_allows_for_tensor_float_32(method, tmp_path):
    net, case, x = filled(NETWORK()), FIRST_CASE_OF_METHOD[method], batch(SHAPE)
    exact = uq.convert(net, method, example_input=x, **case.options_for(net))
    with TensorFloat32():
        model = uq.convert(net, method, example_input=x, **case.options_for(net))
        assert (model.source_net() is None) == (exact.source_net() is None)
        held, fresh = exact.source_net() is not None, copy.deepcopy(model)
        uq.save(fit(model, labelled(net, SHAPE)), tmp_path / "model.safetensors")
        probs = model.predict(x).probs
    assert held == (exact.source_net() is not None) == (fresh.source_net() is not None)
    assert_close(
        uq.load(tmp_path / "model.safetensors", NETWORK()).predict(x).probs, probs, atol=0.01, rtol=0
    )


def test_rounding_keeps_the_source_and_a_change_as_small_does_not():
    net = filled(TinyResNet())
    model = uq.convert(net, "mc-dropout", example_input=(x := batch(SHAPE)))
    with TensorFloat32():
        rounded = net(x)
        assert "source" in uq.evaluate(model, labelled(net, SHAPE))
        model.sampler.source_net().conv1.weight.data *= 1.002
        assert model.source_net() is None
    assert (rounded - net(x)).abs().max() > 1e-4 * rounded.abs().max()


@pytest.mark.parametrize(("processes", "gpus", "backend"), [(4, 2, "cpu:gloo,cuda:nccl"), (2, 1, "nccl")])
def test_more_processes_than_gpus_are_explained(monkeypatch, processes, gpus, backend):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
    monkeypatch.setattr(distributed, "processes", lambda: processes)
    monkeypatch.setattr(torch.distributed, "get_backend", lambda: backend)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    with pytest.raises(
        uq.UQError, match=f"{processes} processes and has {gpus} GPU.*--nproc-per-node {gpus}"
    ):
        resolve_device("auto")
    assert resolve_device("cpu").type == "cpu"


@pytest.mark.parametrize(
    ("head", "shape"),
    [([nn.Linear(8, 1), nn.Flatten(0)], (3,)), ([nn.Conv2d(8, 1, 1), nn.Upsample(8)], (3, 4, 4))],
)
def test_bfloat16_does_not_round_a_head_behind_a_reshape(head, shape):
    first = (
        [nn.Linear(3, 8), nn.BatchNorm1d(8)] if len(shape) == 1 else [nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8)]
    )
    net, x = filled(nn.Sequential(*first, *head)), batch(shape)
    nn.init.constant_(head[0].bias, 300)
    model = uq.convert(net, "abnn", example_input=x, task="regression", tau=1.0, alpha=0.1)
    assert_close(model.sample(x, precision="bfloat16"), model.sample(x), atol=0.1, rtol=0)
