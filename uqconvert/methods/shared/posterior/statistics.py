"""BatchNorm statistics for weights that the network was not trained with."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.graph.rewriting import join, module_at, substituted, tensor_at
from uqconvert.engine.noise import Draw, Variation
from uqconvert.engine.runner import Runner
from uqconvert.methods.shared.posterior.buffers import widened
from uqconvert.methods.shared.posterior.without_training import can_join, elements, join_batches

Tensors = dict[str, Tensor]
STATISTICS = ("running_mean", "running_var")
# A refresh reads this many examples, or this many numbers if that comes first.
_EXAMPLES, _ELEMENTS = 256, 2**23
# With fewer small examples than this, the errors of the ratios compound from layer to layer, up to overflow.
_FEWEST_EXAMPLES = 16


def statistic_names(norms: Sequence[str]) -> list[str]:
    return [join(path, name) for path in norms for name in STATISTICS]


def using_batch_statistics(norms: Iterable[nn.Module]) -> AbstractContextManager[None]:
    """The norms write each batch's statistics over copies of their running ones."""
    values: list[tuple[nn.Module, str, object]] = []
    for norm in norms:
        values += [(norm, "training", True), (norm, "momentum", 1.0)]
        values += [(norm, name, buffer.clone()) for name, buffer in norm.named_buffers(recurse=False)]
    return substituted(values)


class RefreshInputs:
    """The latest inputs, as many as a refresh needs."""

    def __init__(self) -> None:
        self.batches: deque[Inputs] = deque()

    @classmethod
    def first_of(cls, batches: Iterable[Inputs]) -> "RefreshInputs":
        kept = cls()
        for inputs in batches:
            kept.add(inputs)
            if _are_enough(kept.batches):
                break
        return kept

    def add(self, inputs: Inputs) -> None:
        self.batches.append(inputs.rows(slice(_EXAMPLES)).map(lambda tensor: tensor.detach().clone()))
        while _are_enough(list(self.batches)[1:]):
            self.batches.popleft()

    def usable(self, like: Tensor) -> list[Inputs]:
        """One example has no batch statistics."""
        batches = [inputs.to(like.device, like.dtype) for inputs in self.batches]
        batches = [join_batches(batches)] if can_join(batches) else batches
        return [inputs for inputs in batches if inputs.batch_size > 1]


def _are_enough(batches: Sequence[Inputs]) -> bool:
    return sum(each.batch_size for each in batches) >= _EXAMPLES or sum(map(elements, batches)) >= _ELEMENTS


class _Candidates(Variation):
    """Draw i runs under the i-th weights, and leaves its norms' batch statistics in `measured[i]`."""

    def __init__(
        self, weights: Sequence[Callable[[], Tensors]], names: list[str], statistics: list[str]
    ) -> None:
        super().__init__()
        self.weights, self.weight_names, self.statistics = weights, names, statistics
        self.measured: dict[int, Tensors] = {}

    def names(self) -> Sequence[str]:
        return self.weight_names + self.statistics

    def tensors(self, net: nn.Module, draw: Draw) -> Tensors:
        self.measured[draw.index] = {name: tensor_at(net, name).clone() for name in self.statistics}
        return self.weights[draw.index]() | self.measured[draw.index]


@torch.no_grad()
def matched_statistics(
    net: nn.Module,
    norms: Sequence[str],
    names: Sequence[str],
    weights: Sequence[Callable[[], Tensors]],
    batches: Sequence[Inputs],
) -> list[Tensors]:
    """For each of `weights`, running statistics that give every norm's output the mean and variance that
    it has under the network's own weights.

    Only the change between two sets of weights is measured, on the same inputs. So a few inputs are enough,
    and they need not be the training set's. With batch moments (m0, v0) for the network and (m, v) for the draw:

        running_var' = running_var v / v0;    running_mean' = m + (running_mean - m0) sqrt(v / v0)
    """
    rows = sum(inputs.batch_size for inputs in batches)
    if rows < _FEWEST_EXAMPLES and not _are_enough(batches):
        return [{name: tensor_at(net, name) for name in statistic_names(norms)} for _ in weights]
    candidates = _Candidates([dict, *weights], list(names), statistic_names(norms))
    runner, draws = Runner(net, net, [candidates]), [Draw(i, 0, 0) for i in range(len(weights) + 1)]
    totals: list[Tensors] = [{} for _ in draws]
    with using_batch_statistics(module_at(net, path) for path in norms):
        for inputs in batches:
            runner.train(inputs, draws)
            for index, total in enumerate(totals):
                for name, value in candidates.measured[index].items():
                    total[name] = total.get(name, 0) + widened(value) * (inputs.batch_size / rows)
    return [_carried_over(net, norms, totals[0], other) for other in totals[1:]]


def _carried_over(net: nn.Module, norms: Sequence[str], own: Mapping[str, Tensor], other: Tensors) -> Tensors:
    result = {}
    for path in norms:
        mean, variance = statistic_names([path])
        eps = getattr(module_at(net, path), "eps", 1e-5)
        ratio = (other[variance] + eps) / (own[variance] + eps)
        result[mean] = other[mean] + (tensor_at(net, mean) - own[mean]) * ratio.sqrt()
        result[variance] = tensor_at(net, variance) * ratio
    return result
