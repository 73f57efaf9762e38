"""Whether an export gives the model's own results."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

import torch
from torch import Tensor

from uqconvert.engine.graph.inputs import Inputs
from uqconvert.errors import UQError
from uqconvert.files.export.capturing import explaining

Runtime = Callable[[Sequence[Tensor]], Sequence[Tensor]]
Predict = Callable[[Inputs], Mapping[str, Tensor]]
_TOLERANCE = 2e-3
# A whitened distance magnifies the rounding of its features.
_SCORE_GAIN = 10
_ROUNDING_GAIN = 4


def check(outputs: Sequence[Tensor], expected: Mapping[str, Tensor]) -> None:
    for actual, (name, wanted) in zip(outputs, expected.items(), strict=True):
        if actual.shape != wanted.shape or not _agrees(name, actual, wanted):
            raise UQError(
                f"The export gives another '{name}' than the model does, so it was not written.",
                "Pass a real batch as example_input, and check that forward does not depend on the batch size.",
            )


def check_rounded(
    run: Runtime, batches: Sequence[Inputs], predict: Predict, without_rounding: Predict
) -> None:
    """`check` for an int8 graph, on several `batches`.

    Where PyTorch and onnxruntime resize or scale an input differently in the last bit, one value may round the other
    way, and so may more and more of those after it. The results may then differ about as much as the rounding moves them.
    """
    expected = [*map(predict, batches)]

    @cache
    def rounding() -> dict[str, Tensor]:
        pairs = [*zip(expected, map(without_rounding, batches), strict=True)]
        floats = (name for name, each in expected[0].items() if each.is_floating_point())
        return {
            name: torch.stack([(a[name] - b[name]).abs().max() for a, b in pairs]).max() for name in floats
        }

    for inputs, wanted in zip(batches, expected, strict=True):
        with explaining():
            outputs = run(inputs.tensors())
        gaps = {
            name: (actual - own).abs().max()
            for actual, (name, own) in zip(outputs, wanted.items(), strict=True)
            if own.is_floating_point() and actual.shape == own.shape and not _agrees(name, actual, own)
        }
        if not gaps or not all(gap <= _ROUNDING_GAIN * rounding()[name] for name, gap in gaps.items()):
            check(outputs, wanted)


def _agrees(name: str, actual: Tensor, wanted: Tensor) -> bool:
    if not wanted.is_floating_point():
        # Among a map's many values, a few lie on the bound.
        return bool((actual != wanted).sum() <= _TOLERANCE * wanted.numel())
    margin = _TOLERANCE * wanted.nan_to_num(0, 0, 0).abs().max().item() + (
        0 if name in ("mean", "variance") else 2e-5
    )
    return torch.allclose(
        actual, wanted, rtol=0, atol=_SCORE_GAIN * margin if name == "ood_score" else margin
    )
