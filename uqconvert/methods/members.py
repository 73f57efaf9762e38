"""Tensors that each member of an ensemble has its own copy of."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from uqconvert.graph.layers import gain_shape, has_statistics
from uqconvert.graph.rewriting import join, module_at
from uqconvert.inference.noise import Draw, Variation


def stacked(tensor: Tensor, members: int) -> Tensor:
    return tensor.detach().expand(members, *tensor.shape).clone(memory_format=torch.contiguous_format)


def mean_of(members: Tensor) -> Tensor:
    """Exact when all members are the same, which a plain mean is not."""
    return members[0] + (members - members[0]).mean(0)


class MemberNorm(Variation):
    """A norm's gamma, beta and running statistics for each member, stacked on axis 0.

    A norm that was built without gamma and beta gets them, where its class can take them.
    """

    weight: nn.Parameter

    def __init__(self, net: nn.Module, path: str, members: int) -> None:
        super().__init__()
        norm, self.path = module_at(net, path), path
        like = next((t for t in (*net.parameters(), *net.buffers()) if t.is_floating_point()), torch.empty(0))
        shape = gain_shape(norm) or ()
        self.attributes = (
            ["weight", "bias"]
            if isinstance(getattr(norm, "bias", None), Tensor) or "bias" in norm._parameters
            else ["weight"]
        )
        for name, fill in zip(self.attributes, (1, 0), strict=False):
            own = getattr(norm, name)
            self.register_parameter(
                name, nn.Parameter(stacked(like.new_full(shape, fill) if own is None else own, members))
            )
        if has_statistics(norm):
            statistics = [
                name
                for name in ("running_mean", "running_var")
                if isinstance(getattr(norm, name, None), Tensor)
            ]
            for name in statistics:
                self.register_buffer(name, stacked(getattr(norm, name), members))
            self.attributes += statistics

    def names(self) -> Sequence[str]:
        return [join(self.path, name) for name in self.attributes]

    def tensors(self, net: nn.Module, draw: Draw) -> dict[str, Tensor]:
        # Each statistic is a view, so that train mode updates this member's row.
        return {join(self.path, name): getattr(self, name)[draw.member] for name in self.attributes}

    def centre(self, net: nn.Module) -> dict[str, Tensor]:
        return {join(self.path, name): mean_of(getattr(self, name)) for name in self.attributes}
