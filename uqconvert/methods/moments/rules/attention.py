"""Softmax and fused attention, to first order in the scores."""

import math
from typing import Any

import torch
from torch import Tensor

from uqconvert.methods.moments.gaussian import Gaussian, NoRule, Op, rule
from uqconvert.methods.moments.rules.linear import mean_of


def _variance_of_log(probs: Tensor, var: Tensor, dim: int) -> Tensor:
    return (var * (1 - 2 * probs) + (probs.square() * var).sum(dim, keepdim=True)).clamp_min(0)


@rule("softmax", sums=True)
def softmax(op: Op, x: Gaussian, dim: int, *_: Any, **__: Any) -> Gaussian:
    probs = x.mean_.softmax(dim)
    # No value between 0 and 1 can have more variance than p (1 - p).
    return Gaussian(
        probs, (probs.square() * _variance_of_log(probs, x.var_, dim)).minimum(probs * (1 - probs))
    )


@rule("log_softmax", sums=True)
def log_softmax(op: Op, x: Gaussian, dim: int, *_: Any, **__: Any) -> Gaussian:
    log_probs = x.mean_.log_softmax(dim)
    return Gaussian(log_probs, _variance_of_log(log_probs.exp(), x.var_, dim))


@rule("scaled_dot_product_attention", sums=True)
def attention(
    op: Op,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Gaussian:
    if dropout_p:
        raise NoRule("attention with its own dropout on")
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scores = (query * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)) @ key.transpose(-2, -1)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is not None:
        is_flag = attn_mask.dtype == torch.bool
        scores = scores.masked_fill(~attn_mask, -math.inf) if is_flag else scores + attn_mask
    # A query that may see no key gets zeros, as it does from the fused op.
    probs = mean_of(scores).softmax(-1).nan_to_num(0)
    return _attended(probs, scores.var_ if isinstance(scores, Gaussian) else None, Gaussian.of(value))


def _attended(probs: Tensor, score_var: Tensor | None, value: Gaussian) -> Gaussian:
    """A change of score j moves the output by p_j (v_j - output), since the probabilities sum to one."""
    mean, squared = probs @ value.mean_, probs.square()
    var = squared @ value.var_
    if score_var is not None:
        weights, origin = (squared * score_var).minimum(probs), value.mean_.mean(-2, keepdim=True)
        values, output = value.mean_ - origin, mean - origin
        var = var + weights @ values.square()
        var = var + output * (output * weights.sum(-1, keepdim=True) - 2 * (weights @ values))
    return Gaussian(mean, var.clamp_min(0))
