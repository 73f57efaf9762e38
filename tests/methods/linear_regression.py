"""Bayesian linear regression, whose posterior is known exactly. The features are correlated and off centre.

A network with several outputs solves that many copies of the problem, which gives more draws for each step.
"""

from types import SimpleNamespace

import torch
from torch import nn

import uqconvert as uq

TAU, PRIOR_STD = 4.0, 0.5


def problem(examples=40):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(examples, 2, generator=generator) @ torch.tensor([[1.0, 0.5], [0.0, 0.8]]) + 0.4
    y = x @ torch.tensor([[1.0], [-0.7]]) + 0.3 + torch.randn(examples, 1, generator=generator) / TAU**0.5
    design = torch.cat([x, torch.ones(examples, 1)], 1)
    precision = TAU * design.T @ design + torch.eye(3) / PRIOR_STD**2
    covariance = precision.inverse()
    mean = covariance @ (TAU * design.T @ y)[:, 0]
    return SimpleNamespace(x=x, y=y, mean=mean, precision=precision, covariance=covariance)


def converted(method, start_at, copies=1, **options):
    net = nn.Linear(2, copies)
    net.weight.data, net.bias.data = start_at[:2].repeat(copies, 1), start_at[2:].repeat(copies)
    return uq.convert(net, method, example_input=torch.ones(2, 2), task="regression", tau=TAU, **options)


def fit(model, exact, **settings):
    data = exact.x, exact.y.repeat(1, model.task.outputs)
    return uq.finetune(model, data, progress=False, device="cpu", precision=None, **settings)


def drawn_weights(model, samples=None):
    """[draws, 3], read off the outputs at the two unit vectors and at zero."""
    outputs = model.sample(torch.eye(3, 2), samples).transpose(1, 2).flatten(0, 1)
    return torch.cat([outputs[:, :2] - outputs[:, 2:], outputs[:, 2:]], 1)


def errors(weights, mean, covariance):
    """The largest error of the mean and of the covariance, in units of the exact posterior's spread."""
    whitened = torch.linalg.solve(torch.linalg.cholesky(covariance), (weights - mean).T)
    return whitened.mean(1).abs().max().item(), (whitened.cov() - torch.eye(3)).abs().max().item()
