"""Networks for `--arch`, as small as they can be: each layer slows an export."""

from torch import nn


def one_output():
    return nn.Sequential(nn.Linear(6, 1))


def two_outputs():
    return nn.Sequential(nn.Linear(6, 2))


def pixels():
    return nn.Sequential(nn.Conv2d(3, 3, 1))


def classifier():
    layers = (nn.Conv2d(3, 4, 8), nn.BatchNorm2d(4), nn.Flatten())
    return nn.Sequential(*layers, nn.Linear(4, 4))
