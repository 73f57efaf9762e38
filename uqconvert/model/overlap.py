"""Keep the examples that a model has learnt from out of its calibration. They are told by content, and not by path."""

import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import scipy
import torch

from uqconvert.data.base import Data
from uqconvert.data.preprocessing.text import MASK, TYPES
from uqconvert.decisions.seen import SeenExamples
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.sampler import Sampler
from uqconvert.errors import UQError
from uqconvert.messages import note, warn
from uqconvert.model.predictor import Predictor
from uqconvert.model.state import CHOSEN_ON, TRAINED_ON

_USES = {
    TRAINED_ON: "in the training data",
    CHOSEN_ON: "in the data that stopped the training early or chose the model",
    "detector": "in the training data that the detector is fitted on",
}
_BATCH_SIZE = 64
# So many matches by chance, or by the data's own repeats, would be seen this seldom.
_BY_CHANCE = 0.001
_hashed: WeakKeyDictionary[Data, tuple[np.ndarray, np.ndarray]] = WeakKeyDictionary()


def examples_of(data: Data) -> SeenExamples:
    return SeenExamples.of(positions_and_hashes(data)[1])


def remember(model: Predictor[Sampler], data: Data, use: str = TRAINED_ON) -> None:
    """Add `data` to the examples that the model has put to this `use`."""
    seen = model.fitted.seen
    joined = seen.get(use, SeenExamples()).joined(examples_of(data))
    model.update(fit=replace(model.fitted, seen={**seen, use: joined}))


def seen_by(
    model: Predictor[Sampler], uses: Collection[str] = (TRAINED_ON, CHOSEN_ON), **more: Data | None
) -> dict[str, SeenExamples]:
    """The examples of each use, with those of the models that it is made of. `more` gives further data by its use."""
    found = {use: each for use, each in model.fitted.seen.items() if use in uses}
    given = {use: examples_of(data) for use, data in more.items() if data is not None}
    for others in (*(seen_by(part, uses) for part in model.sampler.parts()), given):
        found |= {use: found.get(use, SeenExamples()).joined(each) for use, each in others.items()}
    return found


def was_trained_on(model: Predictor[Sampler], data: Data) -> bool:
    if (seen := seen_by(model, [TRAINED_ON]).get(TRAINED_ON)) is None:
        return False
    hashes = positions_and_hashes(data)[1]
    return _are_too_many(seen.matches(hashes), seen.chance + _recurrence(seen, hashes))


def without_seen(val: Data, seen: Mapping[str, SeenExamples]) -> Data:
    """`val` without the examples that are among `seen`, which a warning counts. It raises if none is left."""
    if not seen:
        return val
    positions, hashes = positions_and_hashes(val)
    left_out, counts = np.zeros(len(hashes), bool), []
    for use, each in seen.items():
        found, recurrence = each.matches(hashes), _recurrence(each, hashes)
        is_overlap = _are_too_many(found, each.chance + recurrence)
        if recurrence and not is_overlap:
            # Leaving out the common inputs would make the rest unlike the data that the model will meet.
            note(
                f"{found.sum()} validation examples are {_USES[use]}. They are kept, since inputs recur this often within that data too."
            )
            continue
        if is_overlap and each.is_sample:
            raise UQError(
                f"{found.sum()} validation examples are {_USES[use]}. An earlier release fitted this model and kept "
                "only a sample of that data, so the rest of the overlap cannot be found and left out.",
                "Calibrate on examples that it has not seen, or convert it again.",
            )
        if is_overlap and (found & ~left_out).any():
            by_chance = round(each.chance * (len(found) - found.sum()))
            of_which = f" (about {by_chance} of them match only by chance)" * (by_chance > 0)
            counts.append(f"{(found & ~left_out).sum()} are {_USES[use]}{of_which}")
        left_out |= found
    if left_out.all():
        raise UQError(
            f"All {len(hashes)} validation examples have been used before: {'; '.join(counts) or 'they match'}.",
            "A model looks better on those than it is. Give examples that it has not seen.",
        )
    if counts:
        warn(
            f"{left_out.sum()} of the {len(hashes)} validation examples were left out, since a model looks better "
            f"on what it has seen: {'; '.join(counts)}."
        )
    elif left_out.any():
        note(
            f"{left_out.sum()} validation examples were left out: they match the training data, most likely by chance."
        )
    return val.only_at(np.sort(positions[~left_out]).tolist()) if left_out.any() else val


def _are_too_many(matches: np.ndarray, rate: float) -> bool:
    return (
        bool(matches.any())
        and rate < 1
        and scipy.stats.binom.sf(matches.sum() - 1, len(matches), rate) < _BY_CHANCE
    )


def _recurrence(seen: SeenExamples, hashes: np.ndarray) -> float:
    """The share of new examples that would match because inputs recur, as the rows of a table of categories do.

    It is the share of the seen examples that have a copy among them (Good, 1953). Oversampling makes copies too, so
    it counts only as far as inputs also recur among `hashes`.
    """
    counts = np.unique(hashes, return_counts=True)[1]
    collisions = float((counts * (counts - 1)).sum() / max(len(hashes) * (len(hashes) - 1), 1))
    return min(seen.repeats, 2 * collisions * seen.count)


def positions_and_hashes(data: Data) -> tuple[np.ndarray, np.ndarray]:
    if data not in _hashed:
        positions: list[int] = []
        hashes: list[int] = []
        for own, (x, _) in data.numbered(_BATCH_SIZE):
            positions += own
            hashes += _hashes_of(Inputs.of(x)) if own else ()
        _hashed[data] = np.array(positions, np.int64), np.array(hashes, np.uint32)
    return _hashed[data]


def _hashes_of(inputs: Inputs) -> Iterator[int]:
    """One CRC-32 for each example, of all its inputs in float32."""
    mask = inputs.kwargs.get(MASK)
    content = Inputs(inputs.args, {k: v for k, v in inputs.kwargs.items() if k not in (MASK, TYPES)})
    arrays: list[Any] = [
        tensor.detach().to("cpu", torch.float32).to_dense().contiguous().numpy()
        for tensor in (content.tensors()[:1] if inputs.whole else content.tensors())
        if inputs.whole or tensor.shape[:1] == (inputs.batch_size,)
    ]
    if inputs.selected is not None:
        graph = torch.full_like(inputs.selected, zlib.crc32(arrays[0].tobytes()))
        arrays = [torch.stack([graph, inputs.selected], 1).numpy()]
    if isinstance(mask, torch.Tensor):
        # A text is padded differently beside other texts.
        real = (mask != 0).cpu().numpy()
        arrays = [
            [row[own] for row, own in zip(each, real, strict=True)] if each.shape[:2] == real.shape else each
            for each in arrays
        ]
    return (zlib.crc32(b"".join(row.tobytes() for row in rows)) for rows in zip(*arrays, strict=True))
