"""Small networks that are trained to be well calibrated, with endless data for them."""

from functools import cache

import torch
from torch import nn
from torch.nn import functional as F


def blobs(count, seed):
    """Three classes, which the best classifier tells apart 93% of the time."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(3, (count,), generator=generator)
    return torch.randn(count, 4, generator=generator) + 2.5 * F.one_hot(y, 4), y


def line(count, seed):
    """A plane, with noise of standard deviation 1."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 4, generator=generator)
    return x, x @ torch.tensor([[3.0], [-2.0], [1.0], [0.0]]) + torch.randn(count, 1, generator=generator)


@cache
def trained(data=blobs, width=32):
    outputs, loss = (3, F.cross_entropy) if data is blobs else (1, F.mse_loss)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, outputs))
    optimizer = torch.optim.Adam(net.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)
    for step in range(200):
        x, y = data(128, 10_000 + step)
        optimizer.zero_grad()
        loss(net(x), y).backward()
        optimizer.step()
        schedule.step()
    return net.eval()


def nll(model, data):
    x, y = data
    prediction = model.predict(x)
    if prediction.log_probs is None:
        return -prediction.distribution.log_prob(y).mean().item()
    return F.nll_loss(prediction.log_probs, y).item()


@torch.no_grad()
def source_nll(net, data):
    return F.cross_entropy(net(data[0]), data[1]).item()
