"""Notice validation data that the model was fine-tuned on, by content and not by path."""

import zlib
from dataclasses import replace
from typing import Any

import torch

from uqconvert.data.sources import Data
from uqconvert.graph.inputs import Inputs
from uqconvert.inference.predictor import Predictor
from uqconvert.inference.sampler import Sampler
from uqconvert.messages import warn

_HASHES_KEPT, _MOST_EXAMPLES, _BATCH_SIZE = 256, 20_000, 64
# Tables have some duplicate rows by nature.
_TOLERATED_SHARE = 0.3


def _hashes(data: Data) -> set[int]:
    hashes: set[int] = set()
    seen = 0
    for x, _ in data.batches(_BATCH_SIZE):
        inputs = Inputs.of(x)
        rows: Any = inputs.tensors()[0].detach().to("cpu", torch.float32).to_dense().contiguous().numpy()
        if inputs.selected is not None:
            graph = zlib.crc32(rows.tobytes())
            rows = torch.stack([torch.full_like(inputs.selected, graph), inputs.selected], 1).numpy()
        mask = x.get("attention_mask") if isinstance(x, dict) else None
        if mask is not None and mask.shape == rows.shape:
            # A text is padded differently beside other texts.
            rows = [row[real] for row, real in zip(rows, (mask != 0).cpu().numpy(), strict=True)]
        hashes.update(zlib.crc32(row.tobytes()) for row in rows)
        if (seen := seen + len(rows)) >= _MOST_EXAMPLES:
            break
    return hashes


def remember_training_data(model: Predictor[Sampler], data: Data) -> None:
    """The smallest hashes are a random sample that any other set's smallest can be compared with."""
    model.update(fit=replace(model.fitted, training_hashes=tuple(sorted(_hashes(data))[:_HASHES_KEPT])))


def warn_if_shared(train: Data, val: Data) -> None:
    if _overlaps(set(sorted(_hashes(train))[:_HASHES_KEPT]), val):
        warn(
            "The validation data is, in whole or in part, the data that the detector is fitted on, so the flag "
            "will raise more false alarms than it promises. Keep the two apart, or leave out train (--train)."
        )


def _overlaps(known: set[int], val: Data) -> bool:
    if not known:
        return False
    highest = max(known) if len(known) == _HASHES_KEPT else 2**32
    comparable = {value for value in _hashes(val) if value <= highest}
    return len(comparable & known) > _TOLERATED_SHARE * len(comparable)


def was_trained_on(model: Predictor[Sampler], data: Data) -> bool:
    return _overlaps(set(model.fitted.training_hashes or ()), data)


def warn_if_trained_on(model: Predictor[Sampler], val: Data) -> None:
    if was_trained_on(model, val):
        warn(
            "The validation data is, in whole or in part, the training data. The model will look better than it "
            "is, and no guarantee holds. Use examples that it has not seen."
        )
