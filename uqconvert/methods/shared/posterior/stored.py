"""A posterior that is a set of samples."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from torch import Tensor, nn

from uqconvert.errors import UQError
from uqconvert.graph.inputs import Inputs
from uqconvert.inference.sampler import Criterion, NetworkSampler
from uqconvert.methods.shared.members import WeightSets


class Samples(WeightSets):
    """Takes the size of what it loads, so that a user's own checkpoint loads into a new conversion."""

    def _load_from_state_dict(self, state: Mapping[str, Tensor], prefix: str, *rest: Any) -> None:
        for name, buffer in list(self.named_buffers()):
            if prefix + name in state:
                setattr(self, name, buffer.new_empty(state[prefix + name].shape))
        super()._load_from_state_dict(state, prefix, *rest)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Flat, since `to(memory_format=torch.channels_last)` fails on a stack of kernels.
        return super()._apply(lambda sets: fn(sets.flatten()).view(sets.shape), recurse)


class StoredSampler(NetworkSampler):
    """Each draw is one stored set. Training runs on the network's own weights."""

    def __init__(self, net: nn.Module, names: Sequence[str], members: int) -> None:
        super().__init__(net, [Samples(net, names)], members=members)

    @property
    def sets(self) -> Samples:
        sets = self.variations[0]
        assert isinstance(sets, Samples)
        return sets

    def is_fitted(self) -> bool:
        return self.sets.count > 1

    def count(self, samples: int | None) -> int:
        held = self.sets.count or self.members
        if samples is not None and samples > held:
            raise UQError(
                f"{samples} draws were asked for, but this model holds only {held}.",
                f"Ask for at most {held}, or convert and fit it again with more members.",
            )
        return samples or held

    def loss(self, inputs: Inputs, criterion: Criterion) -> Tensor:
        return criterion(self.training_draw(inputs))
