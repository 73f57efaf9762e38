"""Hooks that follow the steps of any `torch.optim` optimizer."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from uqconvert.engine.weights import copy_of_state, restore_state
from uqconvert.errors import UQError
from uqconvert.methods.base import Handle
from uqconvert.torch_internals import step_post_hooks

_PROGRESS = "uqconvert"


class Follower(Handle):
    """All that it learns goes into `state`, a part of the model. Attaching again replaces the old hooks.

    The attributes that `progress` names go into the optimizer's `state_dict`, so any trainer's checkpoint holds them.
    """

    progress: tuple[str, ...] = ()

    def __init__(self, state: nn.Module, weights: Sequence[Tensor], optimizer: torch.optim.Optimizer) -> None:
        self.state, self.weights, self.optimizer = state, list(weights), optimizer
        if not self.groups():
            raise UQError(
                "The optimizer holds none of the weights that the posterior covers.",
                "Build it from model.param_groups(lr) or model.parameters().",
            )
        for hook in step_post_hooks(optimizer):
            if isinstance(earlier := getattr(hook, "__self__", None), Follower) and earlier.state is state:
                earlier.detach()
        self._stepping = False
        self._hooks = [
            optimizer.register_step_pre_hook(self._before),
            optimizer.register_step_post_hook(self._after),
        ]
        if self.progress:
            self._hooks += [
                optimizer.register_state_dict_post_hook(self._save_progress),
                optimizer.register_load_state_dict_pre_hook(self._load_progress),
            ]

    def groups(self) -> dict[int, dict[str, Any]]:
        """The parameter group of each of `weights` that the optimizer holds now, by its position."""
        held = {id(weight): group for group in self.optimizer.param_groups for weight in group["params"]}
        return {index: held[id(weight)] for index, weight in enumerate(self.weights) if id(weight) in held}

    def gradient_scale(self) -> Tensor | float:
        """A fused optimizer gets gradients that still carry a GradScaler's factor."""
        scale = getattr(self.optimizer, "grad_scale", None)
        return 1.0 if scale is None else scale

    def before_step(self) -> None:
        return None

    def adjust_gradients(self) -> None:
        """Runs when the gradients are complete: before the step, or after its closure."""

    def after_step(self) -> None:
        return None

    def _before(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # After an overflow a GradScaler skips the call, but leaves it to a fused optimizer to do nothing.
        # And hooks run twice in a subclass that calls its parent's step.
        if getattr(self.optimizer, "found_inf", False) or self._stepping:
            return None
        self._stepping = True
        with torch.no_grad():
            self.before_step()
            closure = args[1] if len(args) > 1 else kwargs.get("closure")
            if not callable(closure):
                return self.adjust_gradients()
        adjusting = partial(self._run_closure, closure)
        return (
            ((args[0], adjusting, *args[2:]), kwargs)
            if len(args) > 1
            else (args, kwargs | {"closure": adjusting})
        )

    def _run_closure(self, closure: Callable[[], Any]) -> Any:
        try:
            loss = closure()
        except BaseException:
            self._stepping = False
            raise
        with torch.no_grad():
            self.adjust_gradients()
        return loss

    def _after(self, *_: Any) -> None:
        if self._stepping:
            self._stepping = False
            self._check_mode()
            with torch.no_grad():
                self.after_step()

    def _check_mode(self) -> None:
        """In eval mode the draws stand in for the covered weights, so only the others would learn."""
        if self.state.training or any(weight.grad is not None for weight in self.weights):
            return
        if any(each.grad is not None for group in self.optimizer.param_groups for each in group["params"]):
            raise UQError(
                "The model is in eval mode, and none of the weights that it follows got a gradient.",
                "Call model.train() before training on its outputs.",
            )

    def _progress(self) -> dict[str, Any]:
        return {name: copy(getattr(self, name)) for name in self.progress}

    def _resume(self, progress: Mapping[str, Any]) -> None:
        vars(self).update({name: copy(progress[name]) for name in self.progress if name in progress})

    def _save_progress(self, _: Any, state: dict[str, Any]) -> None:
        state[_PROGRESS] = self._progress()

    def _load_progress(self, _: Any, state: dict[str, Any]) -> None:
        self._resume(state.get(_PROGRESS, {}))

    def detach(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def state_dict(self) -> dict[str, Any]:
        state = copy_of_state(self.state)
        return self._progress() | {"sets": state} if self.progress else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        restore_state(self.state, state["sets"] if self.progress else state, resize=True)
        self._resume(state)


def next_snapshot(step: int, kept: int) -> int:
    """For a run of unknown length: gaps that grow so that the last `kept` snapshots span its second half."""
    return max(step + 1, round(step * 2 ** (1 / kept)))
