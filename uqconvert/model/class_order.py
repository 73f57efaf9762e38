"""Find out whether a model counts class folders that are numbers in numeric order, or in that of their texts."""

import math

import torch

from uqconvert.data.base import Data
from uqconvert.data.classes import are_numbers
from uqconvert.engine.sampler import Sampler
from uqconvert.messages import listing, warn
from uqconvert.model.loop import inputs_of
from uqconvert.model.predictor import Predictor

_EXAMPLES = 256
# Far better is by this share of the examples, and by this many standard deviations of a sign test.
_LEAST_GAIN, _LEAST_DEVIATIONS = 0.1, 3


def text_order_if_it_fits(model: Predictor[Sampler], data: Data) -> tuple[str, ...] | None:
    """The class names in torchvision's ImageFolder's order, if the model gets far more of `data` right in it."""
    names = data.class_names
    if model.class_names or model.fitted.untrained_head or not names or not are_numbers(names):
        return None
    in_text_order = tuple(sorted(names))
    if in_text_order == names:
        return None
    predicted, labels = _predicted_and_true(model, data)
    moved = torch.tensor([in_text_order.index(name) for name in names])[labels]
    by_number, by_text = predicted == labels, predicted == moved
    gain, differing = int(by_text.sum() - by_number.sum()), int((by_text != by_number).sum())
    if gain <= max(_LEAST_GAIN * len(labels), _LEAST_DEVIATIONS * math.sqrt(differing)):
        return None
    warn(
        f"The class folders are taken in the order of torchvision's ImageFolder ({listing(in_text_order, 6)}): "
        f"the source gets {by_text.float().mean():.0%} of {len(labels)} images right in that order, and "
        f"{by_number.float().mean():.0%} in numeric order. --classes FILE (class_names=) sets the order."
    )
    return in_text_order


@torch.no_grad()
def _predicted_and_true(model: Predictor[Sampler], data: Data) -> tuple[torch.Tensor, torch.Tensor]:
    if data.size is not None and data.size > _EXAMPLES:
        data = data.hold_out(_EXAMPLES / data.size, seed=0)[1]
    predicted, labels = [], []
    with model.evaluating():
        for inputs, y in inputs_of(model, data):
            assert y is not None
            logits = model.sampler.centre(inputs).reshape(len(y), -1).cpu()
            predicted.append(logits.argmax(1) if logits.shape[1] > 1 else (logits[:, 0] > 0).long())
            labels.append(y.argmax(1) if y.ndim > 1 else y.long())
    return torch.cat(predicted), torch.cat(labels).cpu()
