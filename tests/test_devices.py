"""Other precisions and devices, after conversion. The CUDA cases skip where there is no GPU."""

import copy

import pytest
import torch
from method_table import FIRST_CASE_OF_METHOD, fitted
from networks import TinyResNet, batch, filled, labelled
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import uqconvert as uq

SHAPE = (3, 8, 8)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture(scope="module", params=FIRST_CASE_OF_METHOD)
def model(request):
    return fitted(FIRST_CASE_OF_METHOD[request.param], filled(TinyResNet()), SHAPE)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_half_precision_after_conversion(model, device):
    expected = copy.deepcopy(model).to(device).predict(batch(SHAPE))
    prediction = copy.deepcopy(model).to(device).half().predict(batch(SHAPE))
    assert prediction.probs.device.type == device and prediction.epistemic.max() > 0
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


@needs_gpu
def test_the_centre_is_the_same_on_a_gpu(model):
    moved = copy.deepcopy(model).cuda()
    with model.noise_off(), moved.noise_off():
        assert_close(
            moved.predict(batch(SHAPE)).probs.cpu(), model.predict(batch(SHAPE)).probs, atol=0.01, rtol=0
        )


@needs_gpu
@pytest.mark.parametrize("method", FIRST_CASE_OF_METHOD)
def test_fitting_on_a_gpu(method, tmp_path):
    net = filled(TinyResNet())
    model = uq.convert(
        net.cuda(), method, example_input=batch(SHAPE), **FIRST_CASE_OF_METHOD[method].options_for(net)
    )
    data = labelled(net.cpu(), SHAPE)
    uq.calibrate(uq.finetune(model, data, epochs=2, batch_size=12, progress=False), data)
    uq.save(model, tmp_path / "model.safetensors")
    assert model.device.type == "cuda" and uq.evaluate(model, data)["model"]["mutual_information"] > 0
    assert uq.load(tmp_path / "model.safetensors", base=TinyResNet()).has_spread()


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
