"""Tensors that each member of an ensemble has its own copy of."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from uqconvert.engine.graph.layers import gain_shape, has_statistics, updates_statistics
from uqconvert.engine.graph.rewriting import first_weight, join, module_at, tensor_at
from uqconvert.engine.noise import Draw, Variation
from uqconvert.methods.base import Setup
from uqconvert.torch_internals import own_parameters

_STATISTICS = ("running_mean", "running_var")


def stacked(tensor: Tensor, members: int) -> Tensor:
    return tensor.detach().expand(members, *tensor.shape).clone(memory_format=torch.contiguous_format)


def mean_of(members: Tensor) -> Tensor:
    """Exact when all members are the same, which a plain mean is not."""
    return members[0] + (members - members[0]).mean(0)


def with_own_rate(
    groups: list[dict[str, Any]], modules: Sequence[nn.Module], lr: float
) -> list[dict[str, Any]]:
    """`groups` for an optimizer, with the parameters of `modules` moved to one that learns at `lr`."""
    chosen = {parameter for module in modules for parameter in module.parameters()}
    moved = [parameter for group in groups for parameter in group["params"] if parameter in chosen]
    groups = [group | {"params": [p for p in group["params"] if p not in chosen]} for group in groups]
    return [group for group in (*groups, {"params": moved, "lr": lr, "weight_decay": 0.0}) if group["params"]]


class MemberNorm(Variation):
    """A norm's gamma, beta and running statistics for each member, stacked on axis 0.

    A norm that was built without gamma and beta gets them, where its class can take them.
    """

    weight: nn.Parameter

    def __init__(self, net: nn.Module, path: str, members: int) -> None:
        super().__init__()
        norm, self.path = module_at(net, path), path
        like = first_weight(net)
        shape = gain_shape(norm) or ()
        self.attributes = (
            ["weight", "bias"]
            if isinstance(getattr(norm, "bias", None), Tensor) or "bias" in own_parameters(norm)
            else ["weight"]
        )
        for name, fill in zip(self.attributes, (1, 0), strict=False):
            own = getattr(norm, name)
            self.register_parameter(
                name, nn.Parameter(stacked(like.new_full(shape, fill) if own is None else own, members))
            )
        if has_statistics(norm):
            statistics = [name for name in _STATISTICS if isinstance(getattr(norm, name, None), Tensor)]
            for name in statistics:
                self.register_buffer(name, stacked(getattr(norm, name), members))
            self.attributes += statistics

    def names(self) -> Sequence[str]:
        return [join(self.path, name) for name in self.attributes]

    def tensors(self, net: nn.Module, draw: Draw) -> dict[str, Tensor]:
        # Each statistic is a view, so that train mode updates this member's row.
        return {join(self.path, name): draw.select(getattr(self, name)) for name in self.attributes}

    def centre(self, net: nn.Module) -> dict[str, Tensor]:
        return {join(self.path, name): mean_of(getattr(self, name)) for name in self.attributes}


class WeightSets(Variation):
    """Stored values of the named tensors, one set for each member, stacked on axis 0.

    Training draws, and all draws while nothing is stored, use the network's own values. So does the centre:
    a mean of distant weights is no good function.
    """

    def __init__(self, net: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        # In a tuple, so that the network does not become a child of its own variation.
        self._owner, self._names = (net,), list(names)
        for name in names:
            self.register_buffer(_buffer_name(name), tensor_at(net, name).detach().new_empty(0))

    @property
    def count(self) -> int:
        return len(self.stored(self._names[0])) if self._names else 0

    def names(self) -> Sequence[str]:
        return self._names

    def stored(self, name: str) -> Tensor:
        """Every set's value of one tensor, [count, ...]."""
        return getattr(self, _buffer_name(name))

    @torch.no_grad()
    def store(self, index: int, tensors: Mapping[str, Tensor] | None = None) -> None:
        """Keep `tensors`, or the network's present values, as set `index`. An index of `count` appends."""
        if not 0 <= index <= self.count:
            raise IndexError(f"Set {index} does not follow the {self.count} that are stored.")
        for name in self._names:
            sets = self.stored(name)
            value = (tensor_at(self._owner[0], name) if tensors is None else tensors[name]).to(sets)
            if index < len(sets):
                sets[index] = value
            else:
                setattr(self, _buffer_name(name), torch.cat([sets, value.contiguous()[None]]))

    def values(self, index: int) -> dict[str, Tensor]:
        return {name: self.stored(name)[index] for name in self._names}

    def own_values(self) -> dict[str, Tensor]:
        """A copy of the network's present values."""
        return {name: tensor_at(self._owner[0], name).detach().clone() for name in self._names}

    @torch.no_grad()
    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Make these the network's own values."""
        for name in self._names:
            tensor_at(self._owner[0], name).copy_(tensors[name])

    def clear(self) -> None:
        for name in self._names:
            setattr(self, _buffer_name(name), self.stored(name).new_empty(0))

    def tensors(self, net: nn.Module, draw: Draw) -> dict[str, Tensor]:
        if draw.seed is None or not self.count:
            return {}
        return {name: draw.select(self.stored(name)) for name in self._names}


def _buffer_name(name: str) -> str:
    return "sets/" + name.replace(".", "/")


def region_tensor_names(setup: Setup) -> list[str]:
    """The tensors that training the region changes, a new head's included. A tied one is named once."""
    head, frozen = setup.plan.head, setup.frozen()
    names: dict[int, str] = {}
    for path in (*setup.plan.region, *([head.path] if head else [])):
        module = module_at(setup.net, path)
        own: dict[str, Tensor] = dict(module.named_parameters(recurse=False))
        if updates_statistics(module):
            own |= {name: getattr(module, name) for name in _STATISTICS}
        for name, tensor in own.items():
            if tensor.is_floating_point() and tensor not in frozen:
                names.setdefault(id(tensor), join(path, name))
    return list(names.values())
