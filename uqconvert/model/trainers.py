"""What other libraries' training loops ask of a model: named inputs, a loss for `labels`, and a checkpoint that resumes."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from types import MethodType
from typing import Any, Literal

import torch
from torch import Tensor, nn

from uqconvert.engine.graph.endings import as_the_source_returns
from uqconvert.engine.graph.inputs import Inputs, main_output
from uqconvert.engine.weights import weights_at_rest
from uqconvert.errors import UQError
from uqconvert.messages import warn
from uqconvert.model.mismatch import beside
from uqconvert.model.predictor import Predictor
from uqconvert.torch_internals import own_modules, storage_id

# What fits a method in a loop of the user's: its gradients alone, or `attach` too. Otherwise only `finetune` does.
FittedBy = Literal["gradients", "attach", "finetune"]
_LABELS, _TURNS, _TRAINED_HEAD = "labels", "_turns", "_trained_head"
# The samplers' counts of training passes, which decide whose turn it is among the members.
_COUNTERS = ("steps", "turns")


class LossAndLogits(dict[str, Tensor]):
    """Read by key, attribute or position, as transformers' outputs are."""

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]

    loss = property(lambda self: self["loss"])
    logits = property(lambda self: self["logits"])


class _NamingInputs:
    """A `forward` whose signature lists the network's own inputs, since `Trainer` drops the columns that it does not."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self.forward = forward

    def __get__(self, model: "Trainable | None", owner: type | None = None) -> Callable[..., Any]:
        if model is None:
            return self.forward
        if torch.compiler.is_compiling():
            return MethodType(self.forward, model)
        named = _with_names(self.forward, type(model.source_network).forward, *model.origin.probe.kwargs)
        return MethodType(named, model)


@lru_cache(maxsize=256)
def _with_names(forward: Callable[..., Any], of_network: Any, *known: str) -> Callable[..., Any]:
    def named(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    own, args, labels, kwargs = inspect.signature(forward).parameters.values()
    parameters = list(inspect.signature(of_network).parameters.values())[1:]
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    names += filter(str.isidentifier, known)
    inputs = {name: labels.replace(name=name) for name in (*names, _LABELS)}
    listed = [each for name, each in inputs.items() if name not in (own.name, args.name, kwargs.name)]
    named.__signature__ = inspect.Signature([own, args, *listed, kwargs])  # type: ignore[attr-defined]
    return named


class Trainable(Predictor[Any]):
    """A predictor that Lightning and transformers' `Trainer` can train, validate and resume."""

    # The loss is a mean over the batch, so `Trainer` must itself divide it when it accumulates gradients.
    accepts_loss_kwargs = False
    is_attached = False

    @property
    def fitted_by(self) -> FittedBy:
        return "gradients"

    @property
    def source_network(self) -> nn.Module:
        """The converted network, behind any wrappers of ours."""
        net = self.sampler.feature_net()
        while type(net).__module__.startswith("uqconvert.") and "inner" in own_modules(net):
            net = net.inner
        return self.sampler if net is None else net

    @_NamingInputs
    def forward(self, *args: Any, labels: Any = None, **kwargs: Any) -> Any:
        """The network's own call. With `labels` it gives the `loss` and the `logits`."""
        if labels is not None and self.training:
            self._check_it_can_learn()
        if labels is not None and not self._takes_labels_itself():
            x = args[0] if len(args) == 1 and not kwargs and not self._takes_one_collection() else None
            x = Inputs(args, kwargs) if x is None else x
            if self.training:
                return self._training_step(x, labels)
            return self._validating(lambda: self._validation_step(x, labels))
        call, given = super().forward, kwargs if labels is None else kwargs | {_LABELS: labels}
        return self._validating(lambda: call(*args, **given))

    def gradient_checkpointing_enable(self, *_: Any, **__: Any) -> None:
        raise UQError(
            "A converted model cannot use gradient checkpointing, which would rerun a layer outside its draw.",
            "Leave out gradient_checkpointing. Use smaller batches with gradient_accumulation_steps.",
        )

    # Its name from transformers 6 on.
    activation_checkpointing_enable = gradient_checkpointing_enable

    def _takes_labels_itself(self) -> bool:
        """A task without a likelihood leaves the loss to its network, and some networks have labels as an input."""
        is_input = _LABELS in self.origin.probe.kwargs and not hasattr(self.source_network, "config")
        return is_input or not self._state.task.has_likelihood

    def _check_it_can_learn(self) -> None:
        if self.fitted_by == "finetune":
            raise UQError(
                f"A training loop of your own cannot fit {self.plan.method}.",
                "Train the plain network there, and convert it afterwards. Then call uq.finetune(model, data).",
            )
        self._warn_unless_attached()

    def _warn_unless_attached(self) -> None:
        if self.fitted_by == "attach" and not self.is_attached:
            warn(
                f"{self.plan.method} learns its spread from the optimizer's steps, and follows none. "
                "Call model.attach(optimizer), or with transformers model.attach(trainer.create_optimizer())."
            )

    def _training_step(self, x: Any, labels: Any) -> LossAndLogits:
        draws: list[tuple[Tensor, Tensor | None]] = []
        loss = self.loss(x, labels, draws=draws)
        outputs, rows = draws[-1]
        if rows is not None:
            outputs = outputs.new_zeros(int(rows.max()) + 1, *outputs.shape[1:]).index_put((rows,), outputs)
        if windows := self.windows(self.inputs(x)):
            outputs = windows.joined(outputs)
        return LossAndLogits(loss=loss, logits=as_the_source_returns(self.plan.ending, outputs, True))

    def _validation_step(self, x: Any, labels: Any) -> LossAndLogits:
        with self.sampler.lock, weights_at_rest():
            outputs = main_output(self.pieces(inputs := self.inputs(x)).returned(self._returned))
        likelihood, targets = self._state.task.likelihood, beside(inputs, _LABELS, labels)
        assert targets is not None
        if (mask := self.mask(inputs)) is not None:
            targets = likelihood.masked(targets, mask)
        loss = likelihood.validation_loss(outputs, targets)
        return LossAndLogits(loss=loss, logits=as_the_source_returns(self.plan.ending, outputs, False))

    def _validating(self, run: Callable[[], Any]) -> Any:
        """Trainers validate before the first step, when a model that training will give a spread is just its network."""
        try:
            return run()
        except UQError as error:
            if self.training or self.fitted_by == "finetune" or self._has_spread_yet():
                raise
            if torch.is_grad_enabled():
                remedy = f"{error.remedy} To train on its outputs, call model.train() first."
                raise UQError(error.cause, remedy) from error.__cause__
        self._warn_unless_attached()
        with self.noise_off():
            return run()

    def _has_spread_yet(self) -> bool:
        return self.sampler.is_fitted() and (self.deterministic or self.has_spread())

    def _note_attached(self, optimizer: torch.optim.Optimizer) -> None:
        self.is_attached = True
        if self.fitted.untrained_head or self.fitted.data_free:
            optimizer.register_step_post_hook(lambda *_: self._note_training())

    def _counters(self) -> list[str]:
        return [name for name in _COUNTERS if name in vars(self.sampler) and self.sampler.members > 1]

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """With `keep_vars` it has only live tensors. Otherwise it is a checkpoint, with the state of the training."""
        state, prefix = super().state_dict(*args, **kwargs), kwargs.get("prefix", "")
        if kwargs.get("keep_vars"):
            return state
        if counters := self._counters():
            state[prefix + _TURNS] = torch.tensor([getattr(self.sampler, name) for name in counters])
        if self.plan.head is not None and not self.fitted.untrained_head:
            state[prefix + _TRAINED_HEAD] = torch.tensor(True)
        if hasattr(self.source_network, "tie_weights"):
            _untie(state, prefix)
        return state

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if (counts := state_dict.pop(prefix + _TURNS, None)) is not None:
            vars(self.sampler).update(zip(self._counters(), counts.long().tolist(), strict=False))
        if state_dict.pop(prefix + _TRAINED_HEAD, None) is not None:
            self.update(fit=replace(self.fitted, untrained_head=False))
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _untie(state: dict[str, Any], prefix: str) -> None:
    """`Trainer` writes with safetensors, which refuses tied weights in any model that is not one of transformers'."""
    seen = set()
    for name, tensor in state.items():
        if name.startswith(prefix) and isinstance(tensor, Tensor):
            state[name] = tensor.clone() if storage_id(tensor) in seen else tensor
            seen.add(storage_id(tensor))


def unwrapped_optimizer(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """accelerate and Lightning hand out wrappers, whose steps are those of the optimizer inside."""
    inner = getattr(optimizer, "optimizer", None)
    return unwrapped_optimizer(inner) if isinstance(inner, torch.optim.Optimizer) else optimizer
