"""One training step over several processes, which gives what one process would on the whole batch."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from uqconvert import distributed
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.sampler import Sampler
from uqconvert.hardware import generator_states, set_generator_states
from uqconvert.model.predictor import Predictor


def loss_function(model: Predictor[Sampler]) -> Callable[..., Tensor]:
    """`model.loss`. With several processes, its backward pass averages their gradients."""
    if distributed.processes() == 1:
        return model.loss
    # A step may train only some members. Buffers need no broadcast, since all see the same statistics.
    return DistributedDataParallel(_SharedLoss(model), find_unused_parameters=True, broadcast_buffers=False)


def align_generators(device: torch.device) -> None:
    """A network's own dropout moves each process's generator by its rows, and SG-MCMC's noise must agree."""
    if distributed.processes() > 1:
        states = generator_states(device)
        dist.broadcast(joined := torch.cat(states).to(device), 0)
        set_generator_states([each.clone() for each in joined.cpu().split([*map(len, states)])], device)


class _SharedLoss(nn.Module):
    def __init__(self, model: Predictor[Sampler]) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Any, y: Tensor | None, **settings: Any) -> Tensor:
        with distributed.sharing_batch(Inputs.of(x).batch_size, self.model.device), _SharedStatistics():
            return self.model.loss(x, y, **settings)


class _SharedStatistics(TorchFunctionMode):
    """SyncBatchNorm for any class of BatchNorm, and on a CPU too. Passes without gradients stay local."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.batch_norm and kwargs["training"] and torch.is_grad_enabled():
            return _batch_norm(*args, **kwargs)
        return func(*args, **kwargs)


class _Stacked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor) -> Tensor:
        return distributed.stacked(own)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total[distributed.rank()]


def _statistics(x: Tensor, axes: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and variance over all processes, from each one's own. The mean square would lose digits."""
    variance, mean = torch.var_mean(x, axes, correction=0)
    own = torch.stack([torch.full_like(mean, x[:, 0].numel()), mean, variance])
    counts, means, variances = _Stacked.apply(own).unbind(1)
    count = counts.detach().sum(0)
    shares = counts.detach() / count
    mean = (shares * means).sum(0)
    return count, mean, (shares * (variances + (means - mean).square())).sum(0)


def _by_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 2))


def _batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    count, mean, variance = _statistics(wide, [0, *range(2, x.ndim)])
    if running_mean is not None and running_var is not None:
        running_mean.data.lerp_(mean.detach().to(running_mean), momentum)
        running_var.data.lerp_((variance.detach() * count / (count - 1)).to(running_var), momentum)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    y = (wide - _by_channel(mean, x)) * _by_channel(scale, x)
    return (y if bias is None else y + _by_channel(bias, x)).to(x.dtype)
