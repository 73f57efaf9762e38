"""The converted model, which is a predictor with its method, and how it is changed whole or not at all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import torch

from uqconvert.engine.graph.plan import Plan
from uqconvert.engine.trunk_cache import keeping_trunks
from uqconvert.engine.weights import clear_caches
from uqconvert.errors import UQError
from uqconvert.model.mismatch import explaining_batches
from uqconvert.model.state import Origin, State
from uqconvert.model.trainers import FittedBy, Trainable, unwrapped_optimizer
from uqconvert.torch_internals import MODULE_TABLES

if TYPE_CHECKING:
    from uqconvert.methods.base import Method


class UncertainModel(Trainable):
    """What `convert` and `load` return. Make one with those, and not by calling this class.

    In eval mode it is a drop-in for the source, whose output gives the predictive probabilities (or mean).
    In train mode it gives one differentiable draw of raw outputs. `predict` gives a `Prediction`, and `sample` the draws.

        p = model.predict(model.preprocess("photo.jpg")[None])
    """

    def __init__(self, sampler: Any, method: "Method[Any]", plan: Plan, origin: Origin, state: State) -> None:
        super().__init__(sampler, plan, origin, state, method.views)
        self._method, self.how_to_fit = method, method.how_to_fit

    @property
    def method(self) -> "Method[Any]":
        return self._method

    @method.setter
    def method(self, method: "Method[Any]") -> None:
        self._method, self.views, self._compared = method, method.views, None

    def with_views(self, views: bool) -> Self:
        other = super().with_views(views)
        other.method = replace(self.method, views=views)
        return other

    def _options(self) -> str:
        return repr(self.method)

    @property
    def fitted_by(self) -> FittedBy:
        return self.method.fitted_by(self)

    def param_groups(self, lr: float | None = None) -> list[dict[str, Any]]:
        """Groups for a `torch.optim` optimizer, holding the parameters that this method trains."""
        return self.method.param_groups(self, self.method.recipe_for(self).lr if lr is None else lr)

    def attach(self, optimizer: torch.optim.Optimizer) -> Any:
        """Let the method follow an optimizer's steps. Returns a handle with `detach` and `state_dict`."""
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if not any(id(parameter) in held for parameter in self.parameters()):
            raise UQError(
                "The optimizer holds none of this model's parameters: convert made a copy of the network.",
                "Build it after converting, from model.param_groups(lr) or model.parameters().",
            )
        handle = self.method.attach(self, optimizer := unwrapped_optimizer(optimizer))
        self._note_attached(optimizer)
        return handle


def require_converted(model: Any, job: str) -> None:
    if not isinstance(model, UncertainModel):
        raise UQError(
            f"{job} needs a converted model, and this is a {type(model).__name__}.",
            "Pass uq.convert(net, 'source'), or what uq.load gives.",
        )


@contextmanager
def transaction(
    model: UncertainModel, purpose: str, changes_weights: Callable[[], bool] = lambda: True
) -> Iterator[None]:
    """If the block fails, every module gets back its attributes and its tensors, whatever changed them.

    Other threads wait, so they see the model as it was before or as it is after.
    A block that `changes_weights` keeps a copy of them. It also reads its data many times, so it keeps the trunk's outputs.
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
            (t, t.device, t.detach().to("cpu", copy=True) if changes_weights() else t.data)
            for t in (*model.parameters(), *model.buffers())
        ]
        try:
            with explaining_batches(model), keeping_trunks() if changes_weights() else nullcontext():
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
