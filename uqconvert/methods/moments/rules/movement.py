"""Ops that only move, copy or select elements. They treat the variance as they treat the mean."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from uqconvert.methods.moments.gaussian import Gaussian, NoRule, Op, gaussians_in, rule


@rule("reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose", "t", "movedim")
@rule("moveaxis", "swapaxes", "swapdims", "contiguous", "clone", "detach", "getitem", "narrow", "select")
@rule("chunk", "split", "split_with_sizes", "tensor_split", "unbind", "roll", "flip", "rot90", "diagonal")
@rule("expand", "broadcast_to", "repeat", "tile", "repeat_interleave", "gather", "index_select", "unfold")
@rule("take_along_dim", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "tril", "triu")
def moved(op: Op, x: Gaussian, *args: Any, **kwargs: Any) -> Any:
    if gaussians_in((args, kwargs)):
        raise NoRule(f"{op.__name__} with variance in its index")
    mean, var = (op(moment, *args, **kwargs) for moment in x.moments)
    return Gaussian(mean, var) if isinstance(mean, Tensor) else tuple(map(Gaussian, mean, var))


@rule("view")
def viewed(op: Op, x: Gaussian, *shape: Any) -> Gaussian:
    """The two moments need not have the layout that the tensor would have had."""
    if isinstance(shape[0], torch.dtype):
        raise NoRule("view as another type")
    return moved(Tensor.reshape, x, *shape)


@rule("view_as", "reshape_as", "expand_as")
def shaped_as(op: Op, x: Gaussian | Tensor, other: Gaussian | Tensor) -> Any:
    return x.expand(other.shape) if op is Tensor.expand_as else x.reshape(other.shape)


@rule("zeros_like", "ones_like", "empty_like", "full_like")
def blank_like(op: Op, x: Gaussian, *args: Any, **kwargs: Any) -> Tensor:
    return op(x.mean_, *args, **kwargs)


@rule("to", "type", "type_as", "float", "half", "bfloat16", "double")
def cast(op: Op, x: Gaussian | Tensor, *args: Any, **kwargs: Any) -> Any:
    args = tuple(arg.mean_ if isinstance(arg, Gaussian) else arg for arg in args)
    if not isinstance(x, Gaussian):
        return op(x, *args, **kwargs)
    like = op(x.mean_.new_empty((0,) * x.ndim), *args, **kwargs)
    if not isinstance(like, Tensor) or not like.is_floating_point():
        raise NoRule("a cast to whole numbers")
    dtype = torch.promote_types(like.dtype, torch.float32)
    return Gaussian(*(moment.to(like.device, dtype) for moment in x.moments))


@rule("cat", "concat", "concatenate", "stack", "hstack", "vstack")
def joined(op: Op, tensors: Sequence[Gaussian | Tensor], *args: Any, **kwargs: Any) -> Gaussian:
    means, variances = zip(*(Gaussian.of(each).moments for each in tensors), strict=True)
    return Gaussian(op(means, *args, **kwargs), op(variances, *args, **kwargs))


@rule("pad")
def padded(op: Op, x: Gaussian, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Gaussian:
    return Gaussian(F.pad(x.mean_, pad, mode, value), F.pad(x.var_, pad, mode))


@rule("masked_fill")
def filled(op: Op, x: Gaussian, mask: Tensor, value: float) -> Gaussian:
    return Gaussian(x.mean_.masked_fill(mask, value), x.var_.masked_fill(mask, 0))


@rule("where")
def chosen(op: Op, first: Any, second: Any, other: Any) -> Gaussian:
    mask, x = (second, first) if op is Tensor.where else (first, second)
    moments = [each.moments if isinstance(each, Gaussian) else (each, 0.0) for each in (x, other)]
    (mean, var), (other_mean, other_var) = moments
    return Gaussian(torch.where(mask, mean, other_mean), torch.where(mask, var, other_var))


@rule("copy")
def copied(op: Op, target: Gaussian | Tensor, source: Gaussian | Tensor, *_: Any) -> Gaussian:
    return Gaussian.of(source).expand(target.shape)


@rule("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
def idle_dropout(op: Op, x: Gaussian, p: float = 0.5, training: bool = True) -> Gaussian:
    if training and p:
        raise NoRule("dropout that is on in eval mode and was not taken over")
    return x
