import pytest
import torch
from networks import TinyResNet, batch, filled, labelled, mlp
from timm import layers
from timm.layers.norm_act import FrozenBatchNormAct2d
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torchvision.ops import FrozenBatchNorm2d

import uqconvert as uq

ALPHA = 0.2


class OwnLayerNorm(nn.Module):
    """Of no class that the engine knows."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(4)), nn.Parameter(torch.zeros(4))

    def forward(self, x):
        centred = x - x.mean(1, keepdim=True)
        return (
            centred / (centred.square().mean(1, keepdim=True) + 1e-6).sqrt() * self.weight[:, None, None]
            + self.bias[:, None, None]
        )


# Every axis has size 4, so that a wrong channel axis gives wrong numbers and no error.
NORMS = {
    "BatchNorm1d": (lambda: nn.BatchNorm1d(4), 1, 1),
    "BatchNorm2d": (lambda: nn.BatchNorm2d(4, eps=0.1), 3, 1),
    "BatchNorm3d": (lambda: nn.BatchNorm3d(4), 4, 1),
    "no affine": (lambda: nn.BatchNorm2d(4, affine=False), 3, 1),
    "SyncBatchNorm": (lambda: nn.SyncBatchNorm(4), 3, 1),
    "FrozenBatchNorm2d": (lambda: FrozenBatchNorm2d(4), 3, 1),
    "LayerNorm": (lambda: nn.LayerNorm(4), 3, -1),
    "LayerNorm2d": (lambda: layers.LayerNorm2d(4), 3, 1),
    "GroupNorm": (lambda: nn.GroupNorm(2, 4), 3, 1),
    "InstanceNorm2d": (lambda: nn.InstanceNorm2d(4), 3, 1),
    "RMSNorm": (lambda: nn.RMSNorm(4), 2, -1),
    "RmsNorm2d": (lambda: layers.RmsNorm2d(4), 3, 1),
    "BatchNormAct2d": (lambda: layers.BatchNormAct2d(4, act_layer=nn.Tanh, inplace=False), 3, 1),
    "GroupNormAct": (lambda: layers.GroupNormAct(4, 2, act_layer=nn.Tanh, inplace=False), 3, 1),
    "LayerNormAct2d": (lambda: layers.LayerNormAct2d(4, act_layer=nn.Tanh, inplace=False), 3, 1),
    "FrozenBatchNormAct2d": (lambda: FrozenBatchNormAct2d(4, act_layer=nn.Tanh, inplace=False), 3, 1),
    "unknown class": (OwnLayerNorm, 3, 1),
}


@pytest.mark.parametrize("noise", ["channel", "element"])
@pytest.mark.parametrize("name", NORMS)
def test_the_layer_follows_the_equation(name, noise):
    """Solve y = act(gamma * xhat * (1 + alpha * eps) + beta) for eps, and see that it is standard normal."""
    make, rank, axis = NORMS[name]
    norm, x = filled(make()).double(), batch((4,) * rank, 2).double()
    model = uq.convert(nn.Sequential(norm, nn.Flatten()), "abnn", example_input=x, alpha=ALPHA, noise=noise)
    undo = torch.atanh if "Act" in name else torch.clone
    beta = getattr(norm, "bias", None)
    beta = 0 if beta is None else beta.detach().view(-1, *[1] * (rank - 1 if axis == 1 else 0))
    draws = undo(model.sample(x, samples=300).view(300, *x.shape))
    eps = ((draws - beta) / (undo(norm(x).detach()) - beta) - 1) / ALPHA
    assert abs(eps.mean()) < 0.1 and abs(eps.std() - 1) < 0.1
    assert_close(eps[:, 0], eps[:, 1], atol=1e-3, rtol=0)
    by_channel = eps[:, 0].movedim(axis, 1).reshape(300, 4, -1)
    shared_by_positions = (by_channel - by_channel[..., :1]).abs().max() < 1e-3
    assert shared_by_positions == (noise == "channel" or rank == 1)


@pytest.mark.parametrize("noise", ["channel", "element"])
def test_a_layer_used_twice_stays_shared(noise):
    norm = nn.LayerNorm(6)
    net = filled(nn.Sequential(norm, nn.Linear(6, 6), norm, nn.Linear(6, 4)))
    model = uq.convert(net, "abnn", noise=noise)
    assert len(model.plan.edits) == 1 and model.plan.added_parameters == 3 * 12
    assert model.sampler.net[0] is model.sampler.net[2]


def test_each_mode_tracks_its_own_statistics():
    net = filled(mlp())
    model, reference = uq.convert(net, "abnn", modes=2).train(), net[:2].train()
    start = reference[1].running_mean.clone()
    model(batch((6,)))
    reference(batch((6,)))
    assert_close(model.sampler.variations[0].running_mean, torch.stack([reference[1].running_mean, start]))


def test_the_loss_is_the_cross_entropy_under_each_modes_class_prior():
    net, (x, y) = filled(mlp()), (batch((6,), 8), torch.arange(8) % 4)
    model = uq.convert(net, "abnn", alpha=0, prior_weight=7)
    priors = model.sampler.class_weights
    assert ((priors == 7).sum(1) == 2).all()
    for weights in priors:
        expected = (weights[y] * F.cross_entropy(net(x), y, reduction="none")).sum() / weights[y].sum()
        assert_close(model.loss(x, y), expected)


def test_prediction_averages_probabilities():
    model, x = uq.convert(filled(mlp()), "abnn", alpha=0.5), batch((6,))
    probs, prediction = model.sample(x).double().softmax(2), model.predict(x)
    entropy = torch.special.entr(probs.mean(0)).sum(1)
    assert len(probs) == 9
    assert_close(prediction.probs, probs.mean(0).float())
    assert_close(prediction.epistemic, (entropy - torch.special.entr(probs).sum(2).mean(0)).float())


def test_without_noise_the_modes_differ_only_after_training():
    net = filled(TinyResNet())
    model = uq.convert(net, "abnn", alpha=0)
    with pytest.raises(uq.UQError, match="finetune"):
        model.predict(batch((3, 8, 8)))
    uq.finetune(model, labelled(net, (3, 8, 8)), epochs=1, progress=False)
    gains = model.sampler.variations[0].weight
    assert all(not torch.equal(gain, net.bn1.weight) for gain in gains)
    assert model.predict(batch((3, 8, 8))).epistemic.max() > 0


def test_a_network_without_norms_is_told_what_would_fit():
    with pytest.raises(uq.UQError, match="mc-dropout"):
        uq.convert(nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Linear(3, 2)), "abnn")


@pytest.mark.parametrize("noise", ["channel", "element"])
def test_the_transformer_fast_path_does_not_skip_the_noise(noise):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    net, x = (
        filled(nn.Sequential(nn.TransformerEncoder(layer, 2), nn.Flatten(), nn.Linear(24, 4))),
        batch((3, 8)),
    )
    model = uq.convert(net, "abnn", example_input=x, noise=noise, alpha=ALPHA)
    with_gradients = model.sample(x.clone().requires_grad_())
    assert with_gradients.std(0).min() > 0.01
    for fast in (True, False):
        assert_close(model.sample(x, fast=fast), with_gradients, atol=1e-5, rtol=1e-4)
