"""The layers that make variance."""

import torch
from torch import Tensor

from uqconvert.methods.abnn import ElementNoise
from uqconvert.methods.mc_dropout import Dropout
from uqconvert.methods.moments.gaussian import Gaussian, rule


def _scaled_by_noise(x: Gaussian | Tensor, var: Tensor | float, shift: Tensor | None = None) -> Gaussian:
    """shift + (x - shift) * noise, where the noise has mean 1 and variance `var`."""
    mean = x.mean_ if isinstance(x, Gaussian) else x
    scaled = mean if shift is None else mean - shift
    if not isinstance(x, Gaussian):
        result = Gaussian.of(mean, fresh := scaled.square() * var)
    else:
        fresh = torch.addcmul(x.var_, scaled, scaled).mul_(var)
        result = Gaussian(mean, x.var_ + fresh)
    result.fresh = fresh if x.ndim == 2 else None
    return result


@rule(Dropout)
def dropout(layer: Dropout, x: Gaussian | Tensor) -> Gaussian:
    rate = layer.rate.float()
    result = _scaled_by_noise(x, rate / (1 - rate))
    if layer.channel_axis is not None and x.ndim > len(layer.axes_of_batch(x.ndim)) + 1:
        result.independent = False
    if x.ndim == 2:
        result.drop_rate = rate.clone()
    return result


@rule(ElementNoise)
def element_noise(layer: ElementNoise, x: Gaussian | Tensor, shift: Tensor | None = None) -> Gaussian:
    return _scaled_by_noise(x, layer.alpha**2, shift)
