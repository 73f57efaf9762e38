import math

import pytest
import torch
from networks import batch, filled
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close

import uqconvert as uq
from uqconvert.engine.noise import Draw


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def trained(steps, rank):
    net = filled(nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2)))
    model = uq.convert(net, "swag", example_input=batch((2,)), start="all", rank=rank, scale=1.0).train()
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    model.attach(optimizer)
    path = [flat(model.parameters())]
    for step in range(steps):
        optimizer.zero_grad()
        model.loss(batch((2,), 4, seed=step), torch.arange(4) % 2).backward()
        optimizer.step()
        path.append(flat(model.parameters()))
    return model.eval(), torch.stack(path)


def moments(path, power=8):
    """The mean and the variance, where iterate t has the weight (t + 1) ... (t + power)."""
    weights = torch.tensor([float(math.perm(t + power, power)) for t in range(len(path))])
    mean = (weights / weights.sum()) @ path
    return mean, (weights / weights.sum()) @ (path - mean).square()


def deviations(path):
    return torch.stack([path[step] - moments(path[: step + 1])[0] for step in range(1, len(path))])


@pytest.mark.parametrize("rank", [0, 8])
def test_draws_have_the_paper_s_covariance_across_layers_in_a_short_run(rank):
    model, path = trained(4, rank)
    gaussian, net, first = model.sampler.gaussian, model.sampler.net, Draw(0, 0, 0)
    draws = torch.stack(
        [flat(gaussian.tensors(net, Draw(i, 0, 0, blocks=first.blocks)).values()) for i in range(1200)]
    )
    diagonal, columns = moments(path)[1].diag(), deviations(path)
    expected = (diagonal + columns.T @ columns / 3) / 2 if rank else diagonal
    stds = expected.diag().sqrt()
    assert ((draws.mean(0) - moments(path)[0]) / stds).abs().max() < 0.1
    assert ((draws.T.cov() - expected) / stds / stds[:, None]).abs().max() < 0.15


def test_a_long_run_keeps_exact_moments_and_deviations_from_its_second_half():
    model, path = trained(100, 4)
    gaussian = model.sampler.gaussian
    assert_close((flat(gaussian.mean.all()), flat(gaussian.variance.all())), moments(path))
    kept = torch.cat([columns.flatten(1) for columns in gaussian.columns.all()], 1)
    gaps, steps = (kept[:, None] - deviations(path)).abs().amax(2).min(1)
    assert gaps.max() < 1e-5 and 45 < steps.min() < 65 and steps.max() > 80 and len(steps.unique()) == 4


@pytest.mark.parametrize(("new_head", "power"), [({}, 0), ({"num_classes": 2}, 8)])
def test_a_fine_tune_counts_its_early_steps_in_full_unless_its_head_is_new(new_head, power):
    net = filled(nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2)))
    model = uq.convert(net, "swag", example_input=batch((2,)), start="all", **new_head)
    path = [flat(model.parameters())]
    with register_optimizer_step_post_hook(lambda *_: path.append(flat(model.parameters()))):
        uq.finetune(model, (batch((2,), 40), torch.arange(40) % 2), lr=0.3, batch_size=4, progress=False)
    assert len(path) == 11
    assert_close(flat(model.sampler.gaussian.mean.all()), moments(torch.stack(path), power)[0])
