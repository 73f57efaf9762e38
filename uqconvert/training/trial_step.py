"""Find out by one trial step whether a learning rate is too high for this network and this much data."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from uqconvert.inference.weights import copy_of_state, restore_state
from uqconvert.torch_internals import foreach_lerp_

_FACTORS = (1.0, 0.3, 0.1, 0.03, 0.01, 0.003)
# A step may raise the loss by the root of the examples that the run will see, over this: a long run recovers.
_RECOVERY = 250
_COUNTERS = ("steps", "turns")


@contextmanager
def undone(model: nn.Module) -> Iterator[None]:
    """Train mode for a while. Afterwards nothing shows what happened in it."""
    state = copy_of_state(model)
    counters = [
        (module, name, value)
        for module in model.modules()
        for name in _COUNTERS
        if isinstance(value := vars(module).get(name), int)
    ]
    try:
        model.train()
        yield
    finally:
        restore_state(model.eval(), state, resize=True)
        model.zero_grad(set_to_none=True)
        for module, name, value in counters:
            setattr(module, name, value)


@torch.no_grad()
def safe_factor(
    optimizer: torch.optim.Optimizer, loss: Callable[[], float], reach: float, examples_seen: int
) -> float:
    """The largest factor on the rate at which `reach` times the next step does not harm `loss`."""
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    highest = loss() + math.sqrt(examples_seen) / _RECOVERY
    if not math.isfinite(highest):
        return 1.0
    starts = [each.clone() for each in parameters]
    optimizer.step()
    stride = 1.0
    for factor in _FACTORS:
        foreach_lerp_(parameters, starts, 1 - reach * factor / stride)
        stride = reach * factor
        if loss() <= highest:
            break
    return factor
