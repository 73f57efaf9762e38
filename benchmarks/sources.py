"""Ordinary training, for the benchmarks whose source does not exist yet."""

from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uqconvert.data.base import Data
from uqconvert.hardware import has_native_bfloat16

IGNORED = 255


def one_cycle(
    net: nn.Module, batches: Iterable[tuple[Tensor, Tensor]], steps: int, lr: float
) -> dict[str, Tensor]:
    """The weights after AdamW on one cycle, for images."""
    optimizer = torch.optim.AdamW(net.train().parameters(), lr, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, steps)
    for x, y in batches:
        with torch.autocast("cpu", torch.bfloat16, enabled=has_native_bfloat16(x.device)):
            logits = net(x.contiguous(memory_format=torch.channels_last))
        optimizer.zero_grad()
        F.cross_entropy(logits.float(), y, ignore_index=IGNORED).backward()
        optimizer.step()
        schedule.step()
    return net.state_dict()


def trained(
    net: nn.Module, data: Callable[[], Data], path: Path, epochs: int, batch_size: int, lr: float
) -> nn.Module:
    """With shifts and flips. The weights are kept in `path`."""
    if not path.exists():
        examples = data()
        passes = (
            examples.batches(batch_size, shuffle=True, augment=True, seed=epoch) for epoch in range(epochs)
        )
        weights = one_cycle(net, chain.from_iterable(passes), epochs * examples.batch_count(batch_size), lr)
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(weights, path)
    net.load_state_dict(torch.load(path))
    return net.eval()
