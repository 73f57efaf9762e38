"""Choose the channels that each member keeps."""

import math

import numpy as np
import torch
from torch import Tensor

from uqconvert.engine.graph.layers import is_plain_linear
from uqconvert.methods.packed.flow import Flow, Ports
from uqconvert.methods.packed.layers import Cut, groups_of, outputs_first, role_of

_NARROWEST_SUBGROUP = 8


def choose_cuts(flow: Flow, members: int, share: float, gamma: int, head: str) -> dict[str, Cut]:
    """A cut for each layer, which leaves each member about `share` of the channels that can be cut."""
    units = flow.ledger.units()
    importance = _importance(flow, units)
    while True:
        kept = np.ones((members, len(units)), dtype=bool)
        for pool in flow.ledger.pools(units, _free_units(flow, units)):
            # A half rounds down, so that the default share still cuts a layer of 8 channels.
            count = min(max(math.ceil(len(pool) * share / gamma - 0.5), 1) * gamma, len(pool))
            kept[:, pool] = deal(importance[pool], count, members)
        kept = kept[:, units]
        if not _protect_uneven_groups(flow, kept):
            break
    unsplit = {head} | _readers_of_sums(flow, units)
    return {path: _cut(ports, kept, 1 if path in unsplit else gamma) for path, ports in flow.ports.items()}


def deal(importance: np.ndarray, count: int, members: int) -> np.ndarray:
    """A mask [members, channels] with `count` in each row, by systematic sampling.

    The share of members that get a channel is its chance, to within one member.
    """
    order = torch.randperm(len(importance)).numpy()
    ends = np.cumsum(_chances(importance, count)[order])
    points = np.arange(count) + (torch.randperm(members).numpy()[:, None] + 0.5) / members
    mask = np.zeros((members, len(importance)), dtype=bool)
    np.put_along_axis(mask, order[np.searchsorted(ends, points)], True, axis=1)
    return mask


def _chances(importance: np.ndarray, count: int) -> np.ndarray:
    """In proportion to importance, at most 1, and `count` in all."""
    importance = importance + 1e-9 * (importance.max() or 1)
    chances = np.zeros(len(importance))
    while (open_ := chances < 1).any():
        chances[open_] = importance[open_] * (count - (~open_).sum()) / importance[open_].sum()
        if chances.max() <= 1:
            break
        chances = chances.clip(max=1)
    return chances


def _free_units(flow: Flow, units: np.ndarray) -> np.ndarray:
    """Those that a packed layer makes, and that no operation needs."""
    made = [ports.outputs for ports in flow.ports.values() if role_of(ports.layer) != "channelwise"]
    return np.setdiff1d(
        units[np.concatenate(made)], units[np.concatenate([[], *flow.ledger.needed.values()]).astype(int)]
    )


def _importance(flow: Flow, units: np.ndarray) -> np.ndarray:
    """The square of what a channel adds to the next layers: its own size times the weights that read it.

    Its size is its gain in the norms that it passes or, with none, the weights that make it.
    """
    gain, made, read = np.zeros((3, len(units)))
    for ports in flow.ports.values():
        role, weight = role_of(ports.layer), getattr(ports.layer, "weight", None)
        if role == "dense" and weight is not None:
            energy = outputs_first(ports.layer, weight.detach()).float().square()
            energy = energy.reshape(groups_of(ports.layer), -1, energy.shape[1], energy[0, 0].numel()).sum(3)
            np.add.at(made, units[ports.outputs], _relative(energy.sum(2)))
            np.add.at(read, units[ports.inputs], _relative(energy.sum(1)))
        elif hasattr(ports.layer, "eps") and role == "channelwise" and weight is not None:
            np.add.at(gain, units[ports.outputs], _relative(weight.detach().float().square()))
    return read * np.where(gain > 0, gain, made)


def _relative(energy: Tensor) -> np.ndarray:
    # Never zero, so that a gain of zero is not mistaken for the lack of a norm.
    return (energy / energy.mean().clamp_min(1e-30)).flatten().cpu().numpy() + 1e-12


def _protect_uneven_groups(flow: Flow, kept: np.ndarray) -> bool:
    """A grouped convolution needs as many channels in each group. Returns whether any lacked them."""
    found = False
    for path, ports in flow.ports.items():
        for ids in (ports.inputs, ports.outputs) if role_of(ports.layer) == "dense" else ():
            if np.ptp(kept[0, ids].reshape(groups_of(ports.layer), -1).sum(1)):
                flow.ledger.keep_whole(ids, f"groups in {path}")
                found = True
    return found


def _readers_of_sums(flow: Flow, units: np.ndarray) -> set[str]:
    """The layers that read what several others make, such as the first of a residual block."""
    makers = np.zeros(len(units), dtype=int)
    for ports in flow.ports.values():
        makers[units[ports.outputs]] += role_of(ports.layer) == "dense"
    return {path for path, ports in flow.ports.items() if makers[units[ports.inputs]].max() > 1}


def _cut(ports: Ports, kept: np.ndarray, gamma: int) -> Cut:
    inputs, outputs = kept[:, ports.inputs], kept[:, ports.outputs]
    width, role = int(inputs[0].sum()), role_of(ports.layer)
    if role != "dense":
        return Cut(inputs, outputs, width if role == "depthwise" else 1, first=False)
    groups = groups_of(ports.layer)
    if not ports.first and is_plain_linear(ports.layer):
        groups *= _subgroups(width // groups, int(outputs[0].sum()) // groups, gamma)
    return Cut(inputs, outputs, groups, ports.first)


def _subgroups(inputs: int, outputs: int, gamma: int) -> int:
    fitting = range(1, min(gamma, inputs // _NARROWEST_SUBGROUP) + 1)
    return max((count for count in fitting if inputs % count == outputs % count == 0), default=1)
