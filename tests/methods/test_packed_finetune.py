"""What happens to a packed model between the cut and its use."""

import copy
import warnings

import numpy as np
import pytest
import torch
from networks import TinyResNet, batch, filled, labelled, mlp
from torch import nn
from torch.testing import assert_close

import uqconvert as uq
from uqconvert.methods.packed.layers import Cut
from uqconvert.methods.packed.repair import refitted, repair

IMAGE = (3, 8, 8)
QUIET = {"progress": False, "device": "cpu", "precision": None}


def convert(source, shape=(6,), **options):
    return uq.convert(source, "packed", example_input=batch(shape), **{"start": "all"} | options)


@torch.no_grad()
def with_true_statistics(net, x):
    for module in net.modules():
        module.momentum = 1.0
    net.train()(x)
    return net.eval()


def members(model, x):
    with torch.no_grad():
        return model.sampler.net(x)


def test_a_refit_is_the_least_squares_fit_to_the_whole_layer():
    layer = filled(nn.Conv1d(8, 4, 1, groups=2, bias=False))
    x = batch((8,), 400) @ batch((8,), 8, seed=3)
    inputs = np.array([[1, 0, 1, 0, 0, 1, 1, 0]], dtype=bool)
    cut = Cut(inputs, np.ones((1, 4), dtype=bool), groups=2, first=False)
    with torch.no_grad():
        blocks, wanted = refitted(layer, cut, (x.T @ x / 400).double(), 10**9), layer(x[..., None])[..., 0]
    for block, kept, outputs in zip(blocks, ([0, 2], [5, 6]), wanted.chunk(2, 1), strict=True):
        assert_close(block[..., 0], torch.linalg.lstsq(x[:, kept], outputs).solution.T, atol=0.01, rtol=0.01)


def test_repair_brings_members_near_the_source_and_refreshes_the_statistics():
    x = batch((6,), 1000)
    source = with_true_statistics(filled(mlp()), x)
    model = convert(source)
    before = (members(model, x) - source(x)).square().mean()
    repair(model.sampler.net, [model.inputs(x)])
    assert (members(model, x) - source(x)).square().mean() < before / 2
    net = model.sampler.net.inner
    seen = net[:4](x)
    assert_close(net[4].running_mean, seen.mean(0), atol=2e-3, rtol=1e-2)
    assert_close(net[4].running_var, seen.var(0), atol=2e-3, rtol=1e-2)


def test_odd_inputs_do_not_move_statistics_that_the_cut_left_alone():
    source = filled(mlp())
    model = convert(source)
    before = copy.deepcopy(model.sampler.net.inner[1])
    repair(model.sampler.net, [model.inputs(batch((6,), 16) * 5 + 3)])
    assert_close(model.sampler.net.inner[1].state_dict(), before.state_dict(), atol=1e-4, rtol=1e-3)


def test_a_cut_model_warns_until_it_is_fine_tuned(tmp_path):
    source, x, path = filled(mlp()), batch((6,)), tmp_path / "model.safetensors"
    with warnings.catch_warnings(action="error", category=uq.UQWarning):
        model = convert(source)
    for use in (model.predict, model.sample, model, lambda x: uq.save(model, path)):
        with pytest.warns(uq.UQWarning, match="has not been fine-tuned"):
            use(x)
    loaded = uq.load(path, base=mlp())
    with pytest.warns(uq.UQWarning, match="has not been fine-tuned"):
        loaded.predict(x)
    with pytest.raises(uq.UQError, match="no source"):
        uq.finetune(loaded, batch((6,), 48), **QUIET)
    with pytest.warns(uq.UQWarning, match="labels alone"):
        uq.finetune(loaded, labelled(source, (6,)), **QUIET)
    with warnings.catch_warnings(action="error", category=uq.UQWarning):
        uq.save(loaded, path)
        uq.load(path, base=mlp()).predict(x)


def test_the_source_is_at_hand_after_training_but_is_not_saved(tmp_path):
    source, x = filled(TinyResNet()), batch(IMAGE)
    model = convert(source, IMAGE, start="layer2", members=2, alpha=0.5)
    uq.finetune(model, labelled(source, IMAGE), **QUIET)
    assert_close(model.source_net()(x), source(x))
    assert sum(t.numel() for t in model.state_dict().values()) < sum(p.numel() for p in source.parameters())
    uq.save(model, tmp_path / "model.safetensors")
    assert uq.load(tmp_path / "model.safetensors", base=TinyResNet()).source_net() is None


def test_a_fine_tune_without_data_repairs_a_cut():
    x = batch((6,), 1000)
    source = with_true_statistics(filled(mlp()), x)
    model = convert(source)
    before = (members(model, x) - source(x)).square().mean()
    uq.finetune(model, None, **QUIET)
    assert (members(model, x) - source(x)).square().mean() < before / 2 and model.record["data_free"]


@pytest.mark.parametrize("loop", ["labels", "no data", "own"])
def test_whole_copies_are_exact_and_any_training_parts_them(loop):
    source, (x, y) = filled(mlp()), labelled(filled(mlp()), (6,))
    model = convert(source, members=3, alpha=3)
    assert model.plan.exact and not model.sampler.is_fitted()
    assert_close(members(model, x), source(x).expand(3, -1, -1))
    if loop == "own":
        optimizer = torch.optim.SGD(model.param_groups())
        model.train().loss(x, y).backward()
        optimizer.step()
    else:
        uq.finetune(model, (x, y) if loop == "labels" else None, **QUIET)
    assert torch.pdist(model.sample(x).flatten(1)).min() > 0.05 * source(x).norm()


def test_a_new_head_is_packed_and_learns_faster():
    model = convert(filled(mlp()), num_classes=3)
    x = batch((6,), 48)
    uq.finetune(model, (x, torch.arange(48) % 3), **QUIET)
    slow, fast = model.param_groups(0.1)
    assert model.sample(x).shape == (4, 48, 3) and fast["lr"] > slow["lr"]
    assert fast["params"][0] is model.sampler.net.inner[6].weight
