"""Paired bootstrap intervals: both models are scored on the same resampled examples."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from uqconvert.evaluation.results import Gap

_RESAMPLES = 200
_LEVEL = 0.95
# Scores from how many times each example of each set is counted.
Scores = Callable[..., Mapping[str, float]]


def paired_differences(first: Scores, second: Scores, sizes: Sequence[int]) -> dict[str, Gap]:
    """first - second for each score, with a 95% interval. `sizes` counts the examples in each set."""
    generator = torch.Generator().manual_seed(0)

    def differences(counts: list[Tensor]) -> dict[str, float]:
        a, b = first(*counts), second(*counts)
        return {name: a[name] - b[name] for name in a}

    found = differences([torch.ones(size, dtype=torch.long) for size in sizes])
    samples = [
        differences(
            [torch.randint(size, (size,), generator=generator).bincount(minlength=size) for size in sizes]
        )
        for _ in range(_RESAMPLES)
    ]
    result = {}
    for name, value in found.items():
        values = torch.tensor([sample[name] for sample in samples])
        low, high = values.nanquantile(torch.tensor([1 - _LEVEL, 1 + _LEVEL]) / 2).tolist()
        result[name] = Gap(difference=value, low=low, high=high)
    return result
