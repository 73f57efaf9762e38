"""Fit the power of the likelihood, for data that the source may have memorised.

Such data agrees with the source almost everywhere, so the exact posterior on it is narrow, and says nothing of the
errors on new inputs. Training data cannot show that it was memorised. So the posterior is made as wide as it can be
while its draws still fit the data: data that has something to teach the head resists that.
"""

import torch
from torch import Tensor

from uqconvert.engine.noise import seeded_generator
from uqconvert.methods.hmc.targets import HeadTarget
from uqconvert.training.probing import minimise

# What a draw may lose, in nats for each example, beside the exact posterior's mode.
_MOST_COST = 0.03
# With fewer examples than this the posterior is near the prior anyway.
_FEWEST_EXAMPLES = 1000
_PAIRS_OF_DRAWS, _STEPS_TO_MODE = 4, 20


def fit_tempering(target: HeadTarget, examples: int, seed: int) -> None:
    """Halve the power for as long as draws of the posterior's Laplace approximation lose little on the data."""
    target.temper(power := 1.0)
    if examples < 2 * _FEWEST_EXAMPLES:
        return
    best, generator = _mean_nll(target, _mode(target)), seeded_generator(seed, "tempering")
    noise = [target.start(generator) for _ in range(_PAIRS_OF_DRAWS)]
    while examples * power >= 2 * _FEWEST_EXAMPLES:
        target.temper(power / 2)
        mode = _mode(target)
        losses = [_mean_nll(target, mode + sign * each) for each in noise for sign in (-1, 1)]
        if not sum(losses) / len(losses) <= best + _MOST_COST:
            break
        power /= 2
    target.temper(power)


def _mode(target: HeadTarget) -> Tensor:
    z = torch.zeros_like(target.widths.flatten(), requires_grad=True)

    def loss() -> Tensor:
        """The energy, with the gradient that was summed piece by piece."""
        energy, gradient = target.energy(z, True)
        return energy + (z - z.detach()) @ gradient

    minimise(loss, z, steps=_STEPS_TO_MODE)
    return z.detach()


def _mean_nll(target: HeadTarget, z: Tensor) -> float:
    weights, likelihood = target.weights(z), target.task.likelihood
    total = sum(likelihood.total_nll(target.outputs(weights, x), y).item() for x, y in target.parts)
    return total / target.rows
