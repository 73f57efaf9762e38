"""Networks and data on which a method's fit would come to nothing."""

import pytest
import torch
from networks import batch, filled, labelled, mlp
from torch import nn

import uqconvert as uq

pytestmark = pytest.mark.filterwarnings("ignore::uqconvert.UQWarning")


def regressor():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1)).eval()


def test_packed_members_differ_where_the_cut_takes_only_dead_channels():
    net, x = regressor(), batch((6,), 64)
    with torch.no_grad():
        for layer, reader in ((net[0], net[2]), (net[2], net[4])):
            layer.weight[:8], layer.bias[:8], reader.weight[:, :8] = 0, -1, 0
    model = uq.convert(net, "packed", task="regression", example_input=x)
    with torch.no_grad():
        assert model.sampler.net(x).std(0).max() < 1e-6
    y = net(x).detach() + 0.1 * batch((1,), 64, seed=2)
    draws = uq.finetune(model, (x, y), progress=False).sample(x)
    assert 0.002 < draws.std(0).mean() / net(x).std() < 0.3


def test_mimo_refuses_batches_with_nothing_to_mix():
    model = uq.convert(net := filled(mlp()), "mimo", example_input=batch((6,)))
    with pytest.raises(uq.UQError, match="no batch has two that differ.*batch size"):
        uq.finetune(model, labelled(net, (6,), 8), batch_size=1, progress=False)


@pytest.mark.parametrize(
    ("method", "mean", "std", "error"),
    [("lora-ensemble", 5000, 300, 0.5), ("lora-ensemble", 0, 1, 0.5), ("source", 0, 1e-3, 1.1)],
)
def test_a_new_head_learns_targets_of_any_scale(method, mean, std, error):
    x = batch((6,), 400)
    y = mean + std * x[:, :1]
    model = uq.convert(regressor(), method, task="regression", num_classes=1, example_input=x)
    uq.finetune(model, (x[:300], y[:300]), epochs=1, progress=False)
    assert (model.predict(x[300:]).mean - y[300:]).square().mean().sqrt() < error * std
    assert bool(model.task.target_std) == (std != 1)


def test_a_probe_on_copies_of_one_input_stays_finite():
    x = batch((6,), 1).repeat(100, 1)
    model = uq.convert(filled(mlp()), "lora-ensemble", num_classes=4, example_input=batch((6,)))
    uq.finetune(model, (x, torch.arange(100) % 2), epochs=1, progress=False)
    assert model.sample(batch((6,))).abs().max() < 100
