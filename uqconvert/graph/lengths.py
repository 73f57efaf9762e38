"""Inputs that are sequences of tokens, and the same inputs at another length."""

from collections.abc import Iterator

import torch

from uqconvert.graph.inputs import Inputs


def token_count(example: Inputs) -> int | None:
    """The length of the example's token ids or mask, which are whole numbers of shape [batch, length]."""
    rows = example.batch_size
    found = (t for t in example.tensors() if t.ndim == 2 and len(t) == rows and not t.is_floating_point())
    return next((tensor.shape[1] for tensor in found), None)


def with_length(example: Inputs, length: int) -> Inputs:
    """Each sequence cut or repeated to `length`. Its last token stays last, since some networks look for it."""
    old = token_count(example) or 0
    index = torch.cat([torch.arange(length - 1) % max(old - 1, 1), torch.tensor([old - 1])])
    return example.map(lambda t: t[:, index.to(t.device)] if t.shape[:2] == (example.batch_size, old) else t)


def other_lengths(example: Inputs) -> Iterator[Inputs]:
    """Longer and then shorter, in case the example is as long as the network allows."""
    if count := token_count(example):
        yield from (with_length(example, length) for length in (2 * count, count // 2 + 1) if length != count)
