"""Keep padding out of the features of a network that ignores it, whatever its mask is called.

Otherwise an input's OOD score would depend on the longest input in its batch.
"""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor, nn

from uqconvert.data.base import Data
from uqconvert.decisions.detectors.base import TOKEN_SHARE
from uqconvert.decisions.scores import INPUT, PARTNER
from uqconvert.engine.features import recording
from uqconvert.engine.graph.features import FeatureSite, Padding
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.sampler import Sampler
from uqconvert.hardware import agree
from uqconvert.messages import note
from uqconvert.model.deciding import features_for
from uqconvert.model.loop import inputs_of
from uqconvert.model.predictor import Predictor

_BATCHES_SEARCHED = 4
# A shorter run of equal values, as a share of the sequence, would hardly move a mean that does count it.
_LEAST_PADDING = 1 / 8
_FEATURE_TOLERANCE = 0.01


class _Trial(NamedTuple):
    """One example that seems to be padded to `length`, the positions to keep of it, and how the padding shows."""

    padded: Inputs
    length: int
    kept: slice
    padding: Padding | None

    def cut(self, values: Tensor) -> Tensor:
        return values[:, *(self.kept if size == self.length else slice(None) for size in values.shape[1:])]


def without_padding(
    model: Predictor[Sampler], sites: tuple[FeatureSite, ...], data: Data
) -> tuple[FeatureSite, ...]:
    """`sites`, told where the padding is. If the inputs do not show that, those that it changes are left out."""
    example, names, net = model.probe_inputs(), [site.name for site in sites], model.sampler.feature_net()
    is_known = INPUT in names or (TOKEN_SHARE in names and "attention_mask" in example.kwargs)
    if net is None or not sites or is_known or example.whole or not any(_sequences(net, example)):
        return sites
    own, moved = [site for site in sites if site.name != PARTNER], set[str]()
    batches = [inputs for inputs, _ in islice(inputs_of(model, data), _BATCHES_SEARCHED)]
    trials = [*(each for x in batches for each in _trials(net, x)), *_zero_filled(net, batches[0])]
    with torch.no_grad(), model.evaluating():
        for trial in trials:
            if not _is_ignored(net, trial):
                continue
            if not (moved := _moved(net, own, trial)):
                return sites
            told = [replace(site, padding=trial.padding) for site in own]
            if not _moved(net, told, trial):
                return (*told, *sites[len(own) :])
    if moved:
        note(
            "The detector leaves out the features that padding changes, since it cannot tell where the padding is. "
            "It catches more if you pass a mask of shape [batch, positions] to the network."
        )
    return tuple(site for site in sites if site.name not in moved)


def _sequences(net: nn.Module, inputs: Inputs) -> Iterator[tuple[int | None, str | None, Tensor]]:
    """The place, name and value of each argument that may have positions, last first: a mask follows its values."""
    parameters = inspect.signature(net.forward).parameters.values()
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    by_place = [(at, names[at] if at < len(names) else None, value) for at, value in enumerate(inputs.args)]
    by_name = [(names.index(key) if key in names else None, key, x) for key, x in inputs.kwargs.items()]
    for place, name, value in reversed([*by_place, *by_name]):
        if isinstance(value, Tensor) and value.ndim in (2, 3) and len(value) == inputs.batch_size:
            yield place, name, value


def _trials(net: nn.Module, inputs: Inputs) -> Iterator[_Trial]:
    """For each end of each axis of each argument, the example with the longest run of equal values there."""
    for place, name, values in _sequences(net, inputs):
        for axis, is_right in ((axis, end) for axis in range(1, values.ndim) for end in (True, False)):
            length = values.shape[axis]
            rows = values.movedim(axis, 1).reshape(len(values), length, -1)
            rows = rows.flip(1) if is_right else rows
            runs = (rows == rows[:, :1]).all(2).cumprod(1).sum(1) % length
            run, row = int(runs.max()), int(runs.argmax())
            if run >= max(2, _LEAST_PADDING * length):
                # Half of the run, since its innermost values may be real ones.
                kept = slice(length - run // 2) if is_right else slice(run // 2, None)
                # Any other number would be the example's own.
                fill = float(rows[row, 0, 0])
                padding = Padding(place, name, axis, int(fill)) if fill.is_integer() else None
                yield _Trial(inputs.rows(slice(row, row + 1)), length, kept, padding)


def _zero_filled(net: nn.Module, inputs: Inputs) -> Iterator[_Trial]:
    """For tokens that came without padding, as one at a time: later ones may be padded in the usual way."""
    for place, name, values in _sequences(net, inputs):
        if values.ndim == 2 and not values.is_floating_point() and (length := values.shape[1]) > 1:
            real = torch.arange(length, device=values.device) < length // 2
            row = inputs.rows(slice(1)).map(lambda t: t * real if t.shape[1:] == real.shape else t)  # noqa: B023
            yield _Trial(row, length, slice(length // 2), Padding(place, name, 1, 0))


def _is_ignored(net: nn.Module, trial: _Trial) -> bool:
    try:
        padded, bare = trial.padded.call(net), trial.padded.map(trial.cut).call(net)
    except Exception:  # The network is the user's code, and may take one length only.
        return False
    return agree(padded if padded.shape == bare.shape else trial.cut(padded), bare, net=net)


def _moved(net: nn.Module, sites: Sequence[FeatureSite], trial: _Trial) -> set[str]:
    """The names of the features that the trial's padding changes."""

    def values(inputs: Inputs) -> dict[str, Tensor]:
        with recording(features := features_for(inputs, sites, None), net):
            inputs.call(net)
        return {} if features is None else features.values

    padded, bare = values(trial.padded), values(trial.padded.map(trial.cut))
    return {name for name in padded.keys() & bare if not agree(padded[name], bare[name], _FEATURE_TOLERANCE)}
