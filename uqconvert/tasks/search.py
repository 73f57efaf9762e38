"""Minimise a function of one positive number."""

import math
from collections.abc import Callable

_GOLDEN = (math.sqrt(5) - 1) / 2


def minimise_positive(function: Callable[[float], float], low: float, high: float, steps: int = 18) -> float:
    """Golden-section search on a log scale, for a function with one minimum between `low` and `high`."""
    a, b = math.log(low), math.log(high)
    c, d = b - _GOLDEN * (b - a), a + _GOLDEN * (b - a)
    at_c, at_d = function(math.exp(c)), function(math.exp(d))
    for _ in range(steps):
        if at_c < at_d:
            b, d, at_d = d, c, at_c
            c = b - _GOLDEN * (b - a)
            at_c = function(math.exp(c))
        else:
            a, c, at_c = c, d, at_d
            d = a + _GOLDEN * (b - a)
            at_d = function(math.exp(d))
    return math.exp((a + b) / 2)
