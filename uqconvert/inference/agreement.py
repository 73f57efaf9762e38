"""Whether two outputs are the same but for rounding."""

import torch
from torch import Tensor

from uqconvert.hardware import rounds_float32

# TensorFloat-32 moves a ResNet-50's output by a fifth of this.
ROUNDED_FLOAT32 = 1e-2
_TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 1e-1}


def agree(actual: Tensor, expected: Tensor, tolerance: float = 1e-3) -> bool:
    """As `within`, with more room where the device that computed them rounds its products."""
    return within(actual, expected, tolerance) or (
        within(actual, expected, ROUNDED_FLOAT32)
        and any(rounds_float32(t.device) for t in (actual, expected))
    )


def within(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """`tolerance` is a share of the largest expected value; half precision gets more."""
    if actual.shape != expected.shape:
        return False
    tolerance = max(tolerance, _TOLERANCES.get(actual.dtype, 0), _TOLERANCES.get(expected.dtype, 0))
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    scale = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0.0
    return torch.allclose(actual, expected, rtol=0, atol=tolerance * scale + 1e-12, equal_nan=True)
