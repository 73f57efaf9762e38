"""Take texts that are longer than the network through it in windows, and give one output for each text."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from uqconvert.data.preprocessing.windows import Windows
from uqconvert.engine.draws import Draws, Spread
from uqconvert.engine.graph.inputs import Inputs, main_output, with_main_output
from uqconvert.model.adaptive import single_draws
from uqconvert.model.deciding import Output

_WINDOWS_AT_ONCE = 32


def in_windows(windows: Windows, inputs: Inputs) -> Inputs:
    return replace(inputs, kwargs=windows.inputs(inputs.kwargs))


@dataclass(frozen=True)
class Whole:
    """Inputs that the network takes as they are. Each method gives what `run` makes of them."""

    inputs: Inputs

    def returned(self, run: Callable[[Inputs], Any]) -> Any:
        """All that the network returns."""
        return run(self.inputs)

    def samples(self, run: Callable[[Inputs], Tensor]) -> Tensor:
        """[draws, batch, ...]"""
        return run(self.inputs)

    def output(self, run: Callable[[Inputs], Output], mask: Callable[[Inputs], Tensor | None]) -> Output:
        return run(self.inputs)

    def with_targets(self, *targets: Any) -> tuple[Inputs, Sequence[Any]]:
        """One batch to train on."""
        return self.inputs, targets


@dataclass(frozen=True)
class InWindows(Whole):
    """`run` gets the windows, and its results are joined. A draw is the same function in every window."""

    windows: Windows

    def returned(self, run: Callable[[Inputs], Any]) -> Any:
        output = run(in_windows(self.windows, self.inputs))
        return with_main_output(output, self.windows.joined(main_output(output)))

    def samples(self, run: Callable[[Inputs], Tensor]) -> Tensor:
        return self.windows.joined(torch.cat([*map(run, self._batches())], 1), 1)

    def output(self, run: Callable[[Inputs], Output], mask: Callable[[Inputs], Tensor | None]) -> Output:
        """A text's features are the mean of its windows'."""
        outputs, counted = [run(batch).kept() for batch in self._batches()], mask(self.inputs)
        if (features := outputs[0].features) is not None:
            values = {
                name: self.windows.mean(torch.cat([each.feature_values[name] for each in outputs]))
                for name in features.values
            }
            features = replace(features, values=values)
        draws = zip(*(single_draws(each.draws) for each in outputs), strict=True)
        return Output((_joined_draw(self.windows, parts, counted) for parts in draws), features, True)

    def with_targets(self, *targets: Any) -> tuple[Inputs, Sequence[Any]]:
        return in_windows(self.windows, self.inputs), [self.windows.targets(each, 0) for each in targets]

    def _batches(self) -> Iterator[Inputs]:
        """Their size does not grow with the texts."""
        cut = in_windows(self.windows, self.inputs)
        return (
            cut.rows(slice(at, at + _WINDOWS_AT_ONCE)) for at in range(0, cut.batch_size, _WINDOWS_AT_ONCE)
        )


def _joined_draw(windows: Windows, parts: Sequence[Draws], mask: Tensor | None) -> Draws:
    spreads = [each.spread for each in parts if each.spread is not None]
    taken = [each.taken for each in parts if each.taken is not None]
    return Draws(
        windows.joined(torch.cat([each.outputs for each in parts], 1), 1),
        parts[0].weight,
        _JoinedSpread(windows, spreads) if spreads else None,
        mask,
        windows.most(torch.cat(taken)) if taken else None,
    )


@dataclass(frozen=True)
class _JoinedSpread(Spread):
    windows: Windows
    parts: Sequence[Spread]

    def variance(self) -> Tensor:
        return self.windows.joined(torch.cat([each.variance() for each in self.parts]))

    def deviations(self) -> Tensor:
        return self.windows.joined(torch.cat([each.deviations() for each in self.parts], 1), 1)

    def mean_logits(self, logits: Tensor, temperature: float) -> Tensor | None:
        pairs = zip(self.parts, self.windows.cut(logits).split(_WINDOWS_AT_ONCE), strict=True)
        found = [mean for each, own in pairs if (mean := each.mean_logits(own, temperature)) is not None]
        return self.windows.joined(torch.cat(found)) if found else None
