"""Choose the layers whose inputs describe an example, and pool each input into one row for each example."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from uqconvert.decisions.detectors.base import TOKEN_SHARE
from uqconvert.decisions.scores import HEAD, INPUT, LATE, STAGE
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.graph.regions import blocks
from uqconvert.engine.graph.rewriting import is_within
from uqconvert.engine.graph.survey import Site, Survey

# A covariance costs the square of a feature's width in memory, and the cube in time.
_WIDEST, _WIDEST_STAGE = 4096, 1024
# A network with no layers may pass its input through a module of this name, to offer that as a feature.
GIVEN_VALUES = "given_values"


@dataclass(frozen=True)
class Padding:
    """A position on `axis` is padding where an argument, given by its `place` or its `name`, holds only `value`."""

    place: int | None
    name: str | None
    axis: int
    value: int

    def mask(self, inputs: Inputs) -> Tensor | None:
        """[batch, positions], and false for padding. An input that has no padding may come without its mask."""
        by_place = self.place is not None and self.place < len(inputs.args)
        values = inputs.args[self.place or 0] if by_place else inputs.kwargs.get(self.name or "")
        if values is None:
            return None
        kept = values != self.value
        return kept if kept.ndim == 2 else kept.any(3 - self.axis)


@dataclass(frozen=True)
class FeatureSite:
    """What enters the layer at `path` in its first call, and how to pool it. Two sites may share a path.

    A row holds each channel's mean over positions and, with `with_std`, its standard deviation too.
    Where that would be too wide, the statistics of each `group` neighbouring channels are averaged.
    The site named `token-share` gives one over the number of tokens instead. Without `padding`, the mask is
    the network's `attention_mask`, if it has one.
    """

    name: str
    path: str
    channel_axis: int = -1
    batch_axis: int = 0
    with_std: bool = False
    group: int = 1
    padding: Padding | None = None

    def pooled(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """[batch, width] in float32. `mask` is [batch, tokens], and zero where a token is padding."""
        x = self._channels_last(x)
        if x.ndim == 2:
            # A copy, since the network may write to its own tensor later.
            return self._grouped(x.clone())
        is_masked = mask is not None and x.ndim == 3 and mask.ndim == 2 and mask.shape[1] == x.shape[1]
        if self.name == TOKEN_SHARE:
            tokens = (mask != 0).float() if mask is not None and is_masked else x.new_ones(x.shape[:2])
            return tokens.sum(1, keepdim=True).clamp_min(1).reciprocal()
        if mask is not None and is_masked:
            kept = (mask != 0).unsqueeze(2)
            x, count = torch.where(kept, x, 0.0), kept.sum(1).clamp_min(1)
            mean = x.sum(1) / count
            square = x.square().sum(1) / count if self.with_std else None
        else:
            positions = tuple(range(1, x.ndim - 1))
            mean = x.mean(positions)
            square = x.square().mean(positions) if self.with_std else None
        if square is None:
            return self._grouped(mean)
        # Tensor.std is several times slower on a processor.
        std = (square - mean.square()).clamp_min(0).sqrt()
        return torch.cat([self._grouped(mean), self._grouped(std)], 1)

    def by_pixel(self, x: Tensor) -> Tensor:
        """[batch, *positions, width] in float32, at the layer's own resolution, for a map of scores."""
        return self._grouped(self._channels_last(x).clone())

    def _channels_last(self, x: Tensor) -> Tensor:
        if (self.batch_axis, self.channel_axis) == (0, -1):
            return x.float()
        return x.float().movedim((self.batch_axis, self.channel_axis), (0, -1))

    def _grouped(self, x: Tensor) -> Tensor:
        if self.group == 1:
            return x
        return F.pad(x, (0, -x.shape[-1] % self.group)).unflatten(-1, (-1, self.group)).mean(-1)


def choose_features(survey: Survey) -> tuple[FeatureSite, ...]:
    """The features of a network, in execution order. A small network lacks some of them.

    - `input` is the row of a table, where the first layer sees no positions.
    - `stage1` to `stage3` enter the blocks at one third and two thirds of the depth, and the last block.
    - `token-share` is one over a text's number of tokens.
    - `late` enters the last layer before the head that still sees positions; on a table, a middle layer.
    - `head` enters the last linear layer or convolution.
    """
    if survey.example.whole:
        last = survey.head()
        has_rows = last is not None and (last.input_shape or ())[:-1] == survey.output.shape[:1]
        return (_feature(HEAD, last, False, _WIDEST),) if last and has_rows and last.use == "called" else ()
    layers = _poolable_layers(survey)
    if not layers:
        given = [site for site in survey.sites if site.path == GIVEN_VALUES and site.input_shape]
        return (FeatureSite(INPUT, GIVEN_VALUES),) if given else ()
    head = next((site for site in reversed(layers) if site.kind != "norm"), layers[-1])
    body = [site for site in layers if site.order < head.order]
    spatial = [site for site in body if _positions(site)]
    if spatial:
        stages = _stages(survey, spatial)
        earlier = [_stage(f"{STAGE}{number}", site) for number, site in enumerate(stages, 1)]
        if _positions(stages[0]) in _token_counts(survey):
            earlier.insert(0, replace(earlier[0], name=TOKEN_SHARE))
        earlier += [_stage(LATE, spatial[-1])] if spatial[-1] not in stages else []
    elif not _positions(layers[0]):
        hidden = [site for site in body if site.kind != "norm"][1:]
        earlier = [_feature(INPUT, layers[0], False, _WIDEST)]
        earlier += [_stage(LATE, hidden[len(hidden) // 2])] if hidden else []
    else:
        earlier = []
    return (*earlier, _feature(HEAD, head, False, _WIDEST))


def _poolable_layers(survey: Survey) -> list[Site]:
    """The layers that are called on a tensor with one entry for each example along one axis."""
    layers = [
        site
        for site in survey.layers("linear", "conv", "norm")
        if site.use == "called" and site.takes_floats and _batch_axis(site) is not None
    ]
    # A mask of tokens fits no layer that sees a longer or shorter sequence, so padding would count there.
    lengths = _token_counts(survey)
    if any(_positions(site) in lengths for site in layers):
        return [site for site in layers if _positions(site) in (*lengths, ())]
    return layers


def _token_counts(survey: Survey) -> set[tuple[int, ...]]:
    return {(t.shape[1],) for t in survey.example.tensors() if t.ndim == 2 and not t.is_floating_point()}


def _batch_axis(site: Site) -> int | None:
    """None where the input is the same for all examples, or has windows or tokens folded into the batch."""
    shape = site.input_shape or ()
    if len(shape) < 2 or site.channel_axis is None:
        return None
    # A network that runs at one batch size only shows no axis that grows.
    axes = site.batch_axes.get(str(len(shape)), [0])
    if len(axes) != 1 or shape[axes[0]] != 2 or axes[0] == site.channel_axis % len(shape):
        return None
    return axes[0]


def _positions(site: Site) -> tuple[int, ...]:
    """The sizes of the axes that pooling removes, or nothing where they are all 1."""
    assert site.input_shape is not None and site.channel_axis is not None
    kept = (_batch_axis(site), site.channel_axis % len(site.input_shape))
    sizes = tuple(size for axis, size in enumerate(site.input_shape) if axis not in kept)
    return sizes if math.prod(sizes) > 1 else ()


def _stages(survey: Survey, spatial: list[Site]) -> list[Site]:
    """A block's first layer sees the whole residual stream, where its others see one branch."""
    firsts = (next((s for s in spatial if is_within(s.path, block.path)), None) for block in blocks(survey))
    entries = [site for site in firsts if site is not None]
    if len(entries) < 3:
        entries = [site for site in spatial if site.kind != "norm"] or spatial
    last = len(entries) - 1
    depths = {min(math.ceil(len(entries) * third / 3), last) for third in (1, 2, 3)}
    return [entries[depth] for depth in sorted(depths)]


def _stage(name: str, site: Site) -> FeatureSite:
    # The spread over pixels tells textures apart. The spread over tokens mostly tells a text's length.
    positions = _positions(site)
    with_std = len(positions) > 1 or (len(positions) == 1 and site.channel_axis == 1)
    return _feature(name, site, with_std, _WIDEST_STAGE)


def _feature(name: str, site: Site, with_std: bool, widest: int) -> FeatureSite:
    assert site.input_shape is not None and site.channel_axis is not None
    group = math.ceil(site.input_shape[site.channel_axis] * (1 + with_std) / widest)
    return FeatureSite(name, site.path, site.channel_axis, _batch_axis(site) or 0, with_std, group)
