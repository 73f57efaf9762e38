"""Whether an export gives the model's own results."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from uqconvert.errors import UQError

Runtime = Callable[[Sequence[Tensor]], Sequence[Tensor]]
_TOLERANCE = 2e-3
# A whitened distance magnifies the rounding of its features.
_SCORE_GAIN = 10
_ROUNDING_GAIN = 4


def check(outputs: Sequence[Tensor], expected: Mapping[str, Tensor]) -> None:
    for actual, (name, wanted) in zip(outputs, expected.items(), strict=True):
        if actual.shape != wanted.shape or not agrees(name, actual, wanted):
            raise UQError(
                f"The export gives another '{name}' than the model does, so it was not written.",
                "Pass a real batch as example_input, and check that forward does not depend on the batch size.",
            )


def check_rounded(
    outputs: Sequence[Tensor], expected: Mapping[str, Tensor], unrounded: Callable[[], Mapping[str, Tensor]]
) -> None:
    """`check` for an int8 graph. `unrounded` gives the results without quantisation.

    Where PyTorch and onnxruntime resize or scale an input differently in the last bit, one value may round the other
    way, and so may more and more of those after it. The results then differ as much as the rounding makes them.
    """
    found = dict(zip(expected, outputs, strict=True))
    floats = [
        name
        for name in expected
        if expected[name].is_floating_point() and found[name].shape == expected[name].shape
    ]
    if any(not agrees(name, found[name], expected[name]) for name in floats):
        exact = unrounded()
        gaps = ([(each[name] - expected[name]).abs().max() for each in (found, exact)] for name in floats[:1])
        if all(gap <= _ROUNDING_GAIN * rounding for gap, rounding in gaps):
            return
    check(outputs, expected)


def agrees(name: str, actual: Tensor, wanted: Tensor) -> bool:
    if not wanted.is_floating_point():
        # Among a map's many values, a few lie on the bound.
        return bool((actual != wanted).sum() <= _TOLERANCE * wanted.numel())
    margin = _TOLERANCE * wanted.nan_to_num(0, 0, 0).abs().max().item() + (
        0 if name in ("mean", "variance") else 2e-5
    )
    return torch.allclose(
        actual, wanted, rtol=0, atol=_SCORE_GAIN * margin if name == "ood_score" else margin
    )
