"""Keep the source's values of the tensors that a fine-tune changes, so that a later calibration can be checked.

They stay in main memory for as long as the model does. Neither a file nor a copy of the model has them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from uqconvert.inference.predictor import Predictor
from uqconvert.inference.sampler import Sampler
from uqconvert.inference.weights import clear_caches, unique_tensors

_kept: WeakKeyDictionary[Predictor[Sampler], dict[str, Tensor]] = WeakKeyDictionary()


@contextmanager
def keeping_source(model: Predictor[Sampler]) -> Iterator[None]:
    net = None if model.origin.output is None else model.sampler.source_net()
    before = {
        name: tensor.detach().to("cpu", copy=True)
        for name, tensor in ({} if net is None else unique_tensors(net)).items()
        if tensor.requires_grad or not isinstance(tensor, nn.Parameter)
    }
    yield
    if net is not None:
        live = unique_tensors(net)
        changed = {name: old for name, old in before.items() if not torch.equal(old, live[name].cpu())}
        _kept[model] = changed | _kept.get(model, {})


def source_of(model: Predictor[Sampler]) -> Predictor[Sampler] | None:
    """As `source_model`, also after a fine-tune in this process."""
    if not (kept := _kept.get(model)) or (net := model.sampler.source_net()) is None:
        return model.source_model()
    with model.sampler.lock:
        live = unique_tensors(net)
        trained = {name: live[name].data for name in kept}
        try:
            for name, old in kept.items():
                live[name].data = old.to(trained[name])
            return model.source_model()
        finally:
            for name, values in trained.items():
                live[name].data = values
            clear_caches(net)
