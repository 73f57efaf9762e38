"""Paired bootstrap intervals: both models are scored on the same resampled examples."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from uqconvert.evaluation.scoring import Measures

_RESAMPLES = 200
_LEVEL = 0.95
# These columns have one row for each example, whatever the others have.
_BY_EXAMPLE = ("areas", "image_means")


def resampled(measures: Measures, counts: Tensor) -> Measures:
    """Each example `counts` times, with all of its pixels or labels."""
    rows = torch.repeat_interleave(counts[measures["example"]])
    examples = torch.repeat_interleave(counts)
    return {
        name: values[examples[examples < len(values)] if name in _BY_EXAMPLE else rows]
        for name, values in measures.items()
    }


def paired_differences(
    first: Sequence[Measures],
    second: Sequence[Measures],
    scores: Sequence[Callable[..., Mapping[str, float]]],
) -> dict[str, dict[str, float]]:
    """first - second for each score, with a 95% interval. Each side has measures of the same sets, and a
    function that scores them."""
    sizes = [int(measures["example"].max()) + 1 for measures in first]
    generator = torch.Generator().manual_seed(0)

    def differences(counts: list[Tensor]) -> dict[str, float]:
        a, b = (
            score(*map(resampled, side, counts)) for score, side in zip(scores, (first, second), strict=True)
        )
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
        result[name] = {"difference": value, "low": low, "high": high}
    return result
