import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
from networks import TinyResNet, batch, filled, labelled, mlp
from torch import nn
from torch.testing import assert_close

import uqconvert as uq
from benchmarks.harness.counting import counted
from uqconvert.engine import fused
from uqconvert.errors import FallbackError

X = batch((3, 8, 8))


def only_program(model):
    (built,) = model.sampler.runner.built.values()
    return built.program


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_byobnet"])
@pytest.mark.parametrize("samples", [3, 10])
def test_every_batch_norm_folds_and_the_draws_stay_the_same(name, samples):
    net, x = filled(timm.create_model(name, num_classes=4)), batch((3, 32, 32), 3)
    model = uq.convert(net, "abnn", example_input=x, alpha=0.2)
    assert_close(model.sample(x, samples), model.sample(x, samples, fast=False), atol=1e-4, rtol=1e-4)
    # The first norm stands alone, since the convolution before it runs once for all draws.
    assert len(only_program(model).refolded) >= sum(isinstance(m, nn.BatchNorm2d) for m in net.modules()) - 1


def test_draws_too_large_to_keep_folded_are_still_prepared_only_once(monkeypatch):
    model = uq.convert(filled(TinyResNet()), "abnn", example_input=X, alpha=0.2)
    weights = sum(each.weight.nbytes for each in model.modules() if isinstance(each, nn.Conv2d))

    def operators(room):
        monkeypatch.setattr("uqconvert.engine.runner.room_for_draws", lambda device: room)
        own = copy.deepcopy(model)
        for x in (X, X.repeat(40, 1, 1, 1)):  # The gain goes onto the output, and then into the weight.
            assert_close(own.sample(x), model.sample(x, fast=False), atol=1e-4, rtol=1e-4)
        return counted(lambda: own.sample(X), X.device).operators

    assert operators(2**30) < operators(4 * weights) < operators(0) / 2


def test_weights_are_packed_again_for_a_batch_size_that_lasts_and_not_for_one_that_passes(monkeypatch):
    model, packed = uq.convert(filled(TinyResNet()), "source", example_input=X), []
    x, pack = torch.randn(9, 3, 8, 8), fused.onednn_packed_weight
    model.predict(x)
    monkeypatch.setattr(fused, "onednn_packed_weight", lambda *a: packed.append(a[-1][0]) or pack(*a))
    for rows in (3, 9, 5, 9, *[4] * 12):
        assert_close(model.sample(x[:rows]), model.sample(x[:rows], fast=False), atol=1e-4, rtol=1e-4)
    assert set(packed) == ({4} if torch.backends.mkldnn.is_available() else set())


def in_place(model):
    with torch.no_grad():
        model.sampler.net.conv1.weight.mul_(1.5)


CHANGES = {
    "in place": in_place,
    "through .data": lambda model: model.sampler.net.layer1[0].conv2.weight.data.mul_(1.5),
    "a new tensor": lambda model: setattr(
        model.sampler.net.conv1, "weight", nn.Parameter(torch.randn(8, 3, 3, 3))
    ),
    "a new layer": lambda model: setattr(model.sampler.net, "fc", nn.Linear(16, 4).eval()),
    "a mode's gain": lambda model: model.sampler.variations[0].weight.data[1].add_(1),
    "norm statistics": lambda model: model.train()(X * 3),
    "load_state_dict": lambda model: model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_program_is_rebuilt_when_weights_change(change):
    model = uq.convert(filled(TinyResNet()), "abnn", start="layer2")
    before = model.sample(X)
    CHANGES[change](model)
    assert not torch.allclose(model.sample(X), before)
    assert_close(model.sample(X), model.sample(X, fast=False), atol=1e-4, rtol=1e-4)


def test_the_trunk_runs_once_and_the_tail_once_a_draw():
    model = uq.convert(filled(TinyResNet()), "mc-dropout", start="layer2")
    calls = []
    for layer in (model.sampler.net.conv1, model.sampler.net.layer2[0].conv1):
        layer.register_forward_hook(lambda module, *_: calls.append(module.out_channels))
    model.predict(X, samples=7)
    calls.clear()
    model.predict(X, samples=7)
    assert calls == [8] + [16] * 7


@pytest.mark.parametrize("method", ["abnn", "mc-dropout"])
def test_batched_draws_equal_looped_ones_and_a_longer_run_extends_a_shorter(method):
    model, x = uq.convert(filled(mlp()), method), batch((6,))
    many = model.sample(x, samples=300)
    assert all(built.batches_draws for built in model.sampler.runner.built.values())
    assert_close(many, model.sample(x, samples=300, fast=False))
    assert_close(many[:5], model.sample(x, samples=5))
    assert not torch.allclose(many[:5], model.sample(x, samples=5, seed=1))


@pytest.mark.filterwarnings("ignore::uqconvert.UQWarning")
@pytest.mark.parametrize("method", ["batch-ensemble", "lp-bnn", "lora-ensemble", "snapshot"])
def test_many_members_are_batched_and_equal_looped_ones(method):
    net, x = filled(mlp()), batch((6,))
    model = uq.convert(net, method, members=16)
    uq.finetune(model, labelled(net, (6,)), batch_size=2, progress=False)
    draws = model.sample(x)
    assert all(built.batches_draws for built in model.sampler.runner.built.values())
    assert_close(draws, model.sample(x, fast=False))


def test_noise_for_each_input_is_opt_in():
    model, twins = uq.convert(filled(mlp()), "mc-dropout", p=0.3), batch((6,), 1).repeat(2, 1)
    shared, own = model.sample(twins), model.sample(twins, per_input=True)
    assert_close(shared[:, 0], shared[:, 1])
    assert not torch.allclose(own[:, 0], own[:, 1])


def test_bfloat16_stays_near_float32():
    model = uq.convert(filled(TinyResNet()), "abnn")
    exact, rounded = model.predict(X), model.predict(X, precision="bfloat16")
    assert rounded.probs.dtype == torch.float32 and not torch.equal(rounded.probs, exact.probs)
    assert_close(rounded.probs, exact.probs, atol=0.03, rtol=0)
    assert torch.equal(model.predict(X).probs, exact.probs)


def test_threads_do_not_mix_their_draws():
    model = uq.convert(filled(TinyResNet()), "abnn", noise="element")
    expected = [copy.deepcopy(model).sample(X, seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(lambda seed: model.sample(X, seed=seed), range(4))), expected)


def test_predictions_are_differentiable_in_the_input():
    model, x = uq.convert(filled(TinyResNet()), "abnn"), X.clone().requires_grad_()
    model.predict(x).entropy.sum().backward()
    assert x.grad.abs().sum() > 0


def test_inference_mode_is_no_obstacle():
    with torch.inference_mode():
        model = uq.convert(filled(TinyResNet()), "abnn")
        inside = model.predict(X.clone())
    assert torch.equal(inside.probs, model.predict(X).probs)
    model.train().loss(X, torch.zeros(5).long()).backward()


def test_a_wrong_shape_is_explained():
    with pytest.raises(uq.UQError, match="first axis is the batch"):
        uq.convert(filled(TinyResNet()), "abnn").predict(X[0])


class Residuals(nn.Module):
    """`skip` is read again after the first sum, so it must not be added to in place."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)
        self.middle, self.norm, self.head = nn.Conv2d(8, 8, 1), nn.BatchNorm2d(3), nn.Linear(8, 4)

    def forward(self, x):
        skip = self.first(self.norm(x))
        summed = self.second(self.middle(skip).relu()) + skip
        return self.head(((self.third(summed.tanh()) + summed) * skip).mean((2, 3)))


def test_a_residual_is_overwritten_only_where_nothing_reads_it_again():
    model = uq.convert(filled(Residuals()), "abnn", example_input=X)
    assert_close(model.sample(X), model.sample(X, fast=False), atol=1e-4, rtol=1e-4)
    owners = [step.conv for step in only_program(model).fused if step.owns_residual]
    assert model.sampler.net.second not in owners
    model = uq.convert(filled(timm.create_model("test_resnet")), "abnn")
    model.predict(batch((3, 32, 32)))
    assert any(step.owns_residual for step in only_program(model).fused)


def test_kept_noise_follows_the_seed_and_the_count():
    model, x = uq.convert(filled(mlp()), "mc-dropout", p=0.3), batch((6,))
    for samples, seed in ((200, 0), (200, 1), (300, 1), (200, 0)):
        assert_close(
            model.sample(x, samples, seed), model.sample(x, samples, seed, fast=False), atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize(
    ("broken", "path"), [("passes.fuse_convolutions", "unfused"), ("program.random_nodes", "plain")]
)
def test_a_fast_path_that_fails_warns_once_and_is_an_error_in_strict_mode(broken, path, monkeypatch):
    model = uq.convert(filled(TinyResNet()), "abnn")
    monkeypatch.setattr(f"uqconvert.engine.{broken}", None)
    with pytest.raises(FallbackError, match="TypeError"):
        model.sample(X)
    monkeypatch.delenv("UQCONVERT_STRICT")
    with pytest.warns(uq.UQWarning, match="slower path") as seen:
        for x in (X, X[:1]):
            assert_close(model.sample(x), model.sample(x, fast=False), atol=1e-4, rtol=1e-4)
    assert len(seen) == 1 and model.sampler.runner.paths() == {path}
