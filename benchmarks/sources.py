"""Ordinary training, for the benchmarks whose source does not exist yet."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

from uqconvert.data.base import Data
from uqconvert.hardware import has_native_bfloat16

IGNORED = 255


def trained(
    net: nn.Module, data: Callable[[], Data], path: Path, epochs: int, batch_size: int, lr: float
) -> nn.Module:
    """AdamW on one cycle, with shifts and flips. The weights are kept in `path`."""
    if not path.exists():
        examples, optimizer = data(), torch.optim.AdamW(net.train().parameters(), lr, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, lr, epochs * examples.batch_count(batch_size)
        )
        for epoch in range(epochs):
            for x, y in examples.batches(batch_size, shuffle=True, augment=True, seed=epoch):
                with torch.autocast("cpu", torch.bfloat16, enabled=has_native_bfloat16(x.device)):
                    logits = net(x.contiguous(memory_format=torch.channels_last))
                optimizer.zero_grad()
                F.cross_entropy(logits.float(), y, ignore_index=IGNORED).backward()
                optimizer.step()
                schedule.step()
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(net.state_dict(), path)
    net.load_state_dict(torch.load(path))
    return net.eval()
