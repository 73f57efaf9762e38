"""Edits to weights are found, and looking for them costs a call one reading."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import uqconvert as uq
from benchmarks.harness.counting import counted
from uqconvert.engine import weights
from uqconvert.engine.weights import Fingerprint, weights_at_rest

X = torch.randn(60, 300, generator=torch.Generator().manual_seed(0))


@pytest.fixture(params=["processor", "accelerator"])
def place(request, monkeypatch):
    """An accelerator's way of reading works on any device."""
    monkeypatch.setattr(weights, "_is_on_host", lambda _: request.param == "processor")


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(weights, "_is_on_host", lambda _: False)


def is_found(fingerprint, tensors, tensor, where):
    """Whether an edit through `.data` shows, and stops showing once it is undone."""
    before = tensor[where].clone()
    tensor.data[where] = -before if tensor.is_floating_point() else before + 1
    found = not fingerprint.matches(tensors)
    tensor.data[where] = before
    return found and fingerprint.matches(tensors)


@pytest.mark.parametrize("shape", [(257, 256), (64, 1152), (1152, 64)])
@pytest.mark.parametrize("transposed", [False, True])
def test_an_edit_of_any_row_or_column_of_a_large_matrix_is_found(place, shape, transposed):
    matrix = torch.rand(shape) + 1
    tensors = [matrix := matrix.T if transposed else matrix]
    fingerprint = Fingerprint(tensors)
    assert all(is_found(fingerprint, tensors, matrix, row) for row in range(len(matrix)))
    assert all(is_found(fingerprint, tensors, matrix, (..., column)) for column in range(matrix.shape[1]))


def test_an_edit_of_one_value_is_found_in_all_but_large_live_matrices(place, monkeypatch):
    monkeypatch.setattr(weights, "_BYTES_SUMMED_AT_ONCE", 200_000)
    torch.manual_seed(0)
    shapes = [(), (5,), (40, 100), (32, 32, 3, 3), (300, 300)]
    dtypes = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.uint8]
    tensors = [(torch.rand(shape) * 9 + 1).to(dtype) for shape in shapes for dtype in dtypes]
    tensors.append((torch.rand(32, 16, 3, 3) + 1).contiguous(memory_format=torch.channels_last))
    watched = [torch.full([3], torch.nan), torch.empty(0), *tensors, tensors[7]]
    fingerprint = Fingerprint(watched, copied=tensors)
    for tensor in tensors:
        places = [[0] * tensor.ndim, [-1] * tensor.ndim, [int(torch.randint(n, ())) for n in tensor.shape]]
        assert all(is_found(fingerprint, watched, tensor, tuple(each)) for each in places)


def test_an_accelerator_gets_as_many_operators_for_many_tensors_as_for_few(accelerator):
    def operators(layers):
        net = nn.Sequential(
            *(each for _ in range(layers) for each in (nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32)))
        )
        fingerprint = Fingerprint.of(net)
        return counted(lambda: fingerprint.is_of(net), torch.device("cpu")).operators

    assert operators(2) == operators(40) < 20


def test_a_part_of_a_model_shares_the_reading_of_the_whole(accelerator):
    net = nn.Sequential(*(nn.Conv2d(32, 32, 3) for _ in range(3)))
    whole, part = Fingerprint.of(net), Fingerprint.of(net[1])
    with weights_at_rest():
        assert whole.is_of(net)
        found = []
        assert not counted(lambda: found.append(part.is_of(net[1])), torch.device("cpu")).operators
    assert found == [True]


@pytest.fixture(scope="module")
def calibrated():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(300, 300), nn.ReLU(), nn.Linear(300, 2))
    return uq.calibrate(uq.convert(net, "source"), (X, net(X).argmax(1)))


def test_a_call_lists_the_modules_and_reads_each_tensor_once(calibrated, monkeypatch):
    calibrated.predict(X)
    calls = []
    for owner, name in ((weights, "modules_of"), (weights.xxhash, "xxh3_64_intdigest")):
        own = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda each, own=own, name=name: calls.append(name) or own(each))
    assert calibrated.predict(X).is_ood is not None
    assert calls == ["modules_of", *["xxh3_64_intdigest"] * 4]


def test_no_reading_outlasts_its_call(calibrated):
    model = copy.deepcopy(calibrated)
    weight, expected = model.sampler.net[0].weight, model.predict(X).ood_score
    weight.data[7] *= 2
    with pytest.warns(uq.UQWarning, match="dropped"):
        assert model.predict(X).ood_score is None
    weight.data[7] /= 2
    assert_close(model.predict(X).ood_score, expected)


def test_a_hook_or_a_forward_method_that_a_layer_gains_later_is_run(calibrated):
    model = copy.deepcopy(calibrated)
    layer, before = model.sampler.net[0], model.sample(X)
    with layer.register_forward_hook(lambda *call: -call[-1]):
        hooked = model.sample(X)
    assert_close(model.sample(X), before)
    layer.forward = lambda x: -nn.Linear.forward(layer, x)
    assert_close(model.sample(X), hooked)
    assert not torch.allclose(hooked, before)
