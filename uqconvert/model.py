"""The converted model: a predictor, with the method that made it."""

from dataclasses import replace
from typing import Any, Self

import torch

from uqconvert.errors import UQError
from uqconvert.graph.plan import Plan
from uqconvert.inference.predictor import Predictor
from uqconvert.inference.state import Origin, State
from uqconvert.method import Method


class UncertainModel(Predictor[Any]):
    """What `convert` and `load` return. Make one with those, and not by calling this class.

    In eval mode it is a drop-in for the source, whose output gives the predictive probabilities (or mean).
    In train mode it gives one differentiable draw of raw outputs. `predict` gives a `Prediction`, and `sample` the draws.

        p = model.predict(model.preprocess("photo.jpg")[None])
    """

    def __init__(self, sampler: Any, method: Method[Any], plan: Plan, origin: Origin, state: State) -> None:
        super().__init__(sampler, plan, origin, state, method.views)
        self._method, self.how_to_fit = method, method.how_to_fit

    @property
    def method(self) -> Method[Any]:
        return self._method

    @method.setter
    def method(self, method: Method[Any]) -> None:
        self._method, self.views, self._compared = method, method.views, None

    def with_views(self, views: bool) -> Self:
        other = super().with_views(views)
        other.method = replace(self.method, views=views)
        return other

    def _options(self) -> str:
        return repr(self.method)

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
        return self.method.attach(self, optimizer)
