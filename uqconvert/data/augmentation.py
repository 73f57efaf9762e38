"""Random changes to a batch of images. Each image has its own row of dice, so its batch does not matter."""

import io

import numpy as np
import torch
from PIL import Image
from torch import Tensor

DICE = 10
_SHIFT_DIVISOR = 8
_COLOUR_RANGE, _JPEG_SHARE, _JPEG_QUALITIES, _ERASED_SHARE, _ERASED_SIDE = 0.3, 0.2, (50, 96), 0.5, 0.375


def shift_and_flip(batches: list[Tensor], dice: Tensor) -> list[Tensor]:
    """Shift each [C, H, W] example, mirroring at the edges, and flip half. All `batches` move alike."""
    count, _, height, width = batches[0].shape
    rows, columns = _shifted(height, dice[:, 0]), _shifted(width, dice[:, 1])
    columns = torch.where(dice[:, 2:3] < 0.5, columns.flip(1), columns)
    source = (rows[:, :, None] * width + columns[:, None, :]).view(count, 1, -1)
    return [
        each.flatten(2).gather(2, source.expand(-1, each.shape[1], -1)).view(each.shape) for each in batches
    ]


def _shifted(side: int, dice: Tensor) -> Tensor:
    reach = side // _SHIFT_DIVISOR
    positions = (torch.arange(side) + (dice[:, None] * (2 * reach + 1)).long() - reach).abs()
    return torch.minimum(positions, 2 * (side - 1) - positions)


def distort(pixels: Tensor, dice: Tensor) -> Tensor:
    """JPEG artefacts, other colours and an erased square. None of them moves a pixel, so masks stay right."""
    jpeg, colours, erasure = dice[:, 3], dice[:, 4:7], dice[:, 7:10]
    if pixels.is_floating_point() or pixels.shape[1] not in (1, 3):  # Measurements, which have no colours.
        return _erased(pixels.float(), erasure)
    return _erased(_recoloured(_compressed(pixels, jpeg).float(), colours), erasure).round().byte()


def _compressed(pixels: Tensor, dice: Tensor) -> Tensor:
    pixels, (worst, best) = pixels.clone(), _JPEG_QUALITIES
    for image, die in zip(pixels, dice.tolist(), strict=True):
        if die < _JPEG_SHARE:
            file, quality = io.BytesIO(), int(worst + (best - worst) * die / _JPEG_SHARE)
            Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy()).save(file, "JPEG", quality=quality)
            image.copy_(torch.from_numpy(np.atleast_3d(np.array(Image.open(file)))).permute(2, 0, 1))
    return pixels


def _recoloured(x: Tensor, dice: Tensor) -> Tensor:
    saturation, contrast, brightness = (_COLOUR_RANGE * (2 * dice - 1)).T[..., None, None, None]
    x = x.mean(1, keepdim=True).lerp(x, 1 + 2 * saturation)
    return (x.mean((1, 2, 3), keepdim=True).lerp(x, 1 + contrast) * (1 + brightness)).clamp(0, 255)


def _erased(x: Tensor, dice: Tensor) -> Tensor:
    rows, columns = (
        (torch.arange(side) / side - centre[:, None]).abs() < _ERASED_SIDE / 2
        for side, centre in zip(x.shape[2:], dice[:, 1:].T, strict=True)
    )
    square = rows[:, :, None] & columns[:, None, :] & (dice[:, :1, None] < _ERASED_SHARE)
    return torch.where(square[:, None], x.mean((1, 2, 3), keepdim=True), x)
