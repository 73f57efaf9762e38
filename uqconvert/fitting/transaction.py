"""Change a model whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy

from uqconvert.errors import UQError
from uqconvert.inference.mismatch import explaining_batches
from uqconvert.inference.trunk_cache import keeping_trunks
from uqconvert.inference.weights import clear_caches
from uqconvert.model import UncertainModel
from uqconvert.torch_internals import MODULE_TABLES


@contextmanager
def transaction(model: UncertainModel, purpose: str) -> Iterator[None]:
    """If the block fails, every module gets back its attributes and its tensors, whatever changed them.

    Other threads wait, so they see the model as it was before or as it is after. Within it, a trunk runs once on an example.
    """
    if not isinstance(model, UncertainModel):
        raise UQError(
            f"A {type(model).__name__} cannot be {purpose}.", "Pass the model that uq.convert returns."
        )
    with model.sampler.lock:
        attributes = {
            each: vars(each) | {name: copy(vars(each)[name]) for name in MODULE_TABLES}
            for each in model.modules()
        }
        tensors = [
            (t, t.device, t.detach().to("cpu", copy=True)) for t in (*model.parameters(), *model.buffers())
        ]
        try:
            with explaining_batches(model), keeping_trunks():
                yield
        except BaseException:
            for tensor, device, value in tensors:
                tensor.data = value.to(device)
            clear_caches(model)
            for module, own in attributes.items():
                vars(module).update(own)
                for name in vars(module).keys() - own.keys():
                    del vars(module)[name]
            raise
