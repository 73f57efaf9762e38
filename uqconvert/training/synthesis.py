"""Inputs for a fine-tune without data: noise, optimised until it has the statistics that BatchNorm remembers."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from uqconvert.engine.graph.copying import scratch_copy
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.graph.layers import has_statistics
from uqconvert.errors import UQError
from uqconvert.hardware import differentiable
from uqconvert.messages import progress

_STEPS = 40
_LARGEST_SIDE = 128
# 16 inputs of 128 x 128 positions: about a minute for ResNet-50 on two cores.
_POSITIONS = 16 * 128 * 128
_FEWEST, _MOST = 16, 128


def can_synthesise(net: nn.Module, example: Inputs) -> bool:
    tensors = example.tensors()
    return len(tensors) == 1 and tensors[0].is_floating_point() and any(map(has_statistics, net.modules()))


def synthesise(
    net: nn.Module,
    example: Inputs,
    seed: int = 0,
    show_progress: bool = True,
    steps: int = _STEPS,
    count: int | None = None,
) -> Inputs:
    """Inputs in the network's own units. They may be smaller than `example`, unless `count` is given."""
    if not can_synthesise(net, example):
        raise UQError(
            "With no data, inputs are synthesised from BatchNorm statistics, and this model has no usable ones.",
            "Pass images or texts with --data (they need no labels), or use --finetune 0.",
        )
    net = scratch_copy(net)
    net.eval()
    x = _starting_noise(net, example, seed, count).requires_grad_()
    mismatches: list[Tensor] = []
    for module in filter(has_statistics, net.modules()):
        module.register_forward_pre_hook(lambda norm, args: mismatches.append(_mismatch(norm, args[0])))
    optimizer = torch.optim.Adam([x], lr=0.25, betas=(0.5, 0.9))
    with (
        progress("Synthesising inputs", steps, show_progress) as advance,
        torch.enable_grad(),
        differentiable(net.modules()),
    ):
        for _ in range(steps):
            mismatches.clear()
            example.map(lambda like: x.to(like.dtype)).call(net)
            loss = torch.stack(mismatches).mean()
            (x.grad,) = torch.autograd.grad(loss, x)
            optimizer.step()
            advance(f"mismatch {loss.item():.3f}")
    return example.map(lambda like: x.detach().contiguous().to(like.dtype))


def _starting_noise(net: nn.Module, example: Inputs, seed: int, wanted: int | None) -> Tensor:
    like = example.tensors()[0]
    smaller = (*like.shape[1:2], *(side if wanted else min(side, _LARGEST_SIDE) for side in like.shape[2:]))
    for shape, layout in (
        (smaller, torch.channels_last),
        (smaller, torch.contiguous_format),
        (like.shape[1:], torch.contiguous_format),
    ):
        count = wanted or min(max(_POSITIONS // math.prod(shape[1:]), _FEWEST), _MOST)
        x = torch.randn(count, *shape, generator=torch.Generator().manual_seed(seed)).to(like.device)
        if _accepts(net, example, x, layout):
            break
    return x.contiguous(memory_format=layout)


@torch.no_grad()
def _accepts(net: nn.Module, example: Inputs, x: Tensor, layout: torch.memory_format) -> bool:
    try:
        example.map(lambda like: x[:2].to(like.dtype).contiguous(memory_format=layout)).call(net)
    except (RuntimeError, AssertionError, ValueError):
        return False
    return True


def _mismatch(norm: Any, x: Tensor) -> Tensor:
    """The squared errors of each channel's mean and standard deviation, in units of the remembered one."""
    axes = [axis for axis in range(x.ndim) if axis != 1]
    x = x.float()
    mean = x.mean(axes)
    variance = (x.square().mean(axes) - mean.square()).clamp_min(0)
    # The floor keeps dead channels, whose variance is near zero, from ruling the sum.
    floor = 0.01 * norm.running_var.mean() + 1e-8
    spread = (norm.running_var + floor).sqrt()
    offset = mean - getattr(norm, "running_mean", mean)
    return (offset / spread).square().mean() + ((variance + floor).sqrt() / spread - 1).square().mean()
