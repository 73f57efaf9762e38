"""What turns inputs into draws. Most methods use `NetworkSampler`; the others subclass `Sampler`."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from uqconvert.engine.draws import Draws
from uqconvert.engine.features import Features
from uqconvert.engine.graph.features import FeatureSite
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.graph.layers import updates_statistics
from uqconvert.engine.network import Network
from uqconvert.engine.noise import Draw, Variation
from uqconvert.engine.runner import DrawPlan, Runner
from uqconvert.engine.view import View
from uqconvert.engine.weights import listed_modules
from uqconvert.errors import UQError
from uqconvert.options import check_range

_PARAMETERS_FOR_ONE_SEED, _MOST_SEEDS, _MOST_DRAWS = 2**16, 64, 64


@dataclass(frozen=True)
class Request:
    """All that one call chooses, so that none of it is kept on the model.

    `plain` asks for the network's own forward code, which is differentiable, and not the fast path.
    """

    samples: int | None = None
    seed: int = 0
    per_input: bool = False
    plain: bool = False
    # Only this one of the draws, or these. A sampler that gets all of them from one pass gives them all.
    only: int | range | None = None
    noise: bool = True
    # The modules keep their own modes, as a training step needs. Otherwise all are in eval mode.
    training: bool = False
    features: Features | None = None
    # From a calibration: the views that it chose, and the uncertainty up to which an input gets no more draws.
    views: tuple[View, ...] | None = None
    settled_below: float | None = None
    # The reduced precision to compute in. None is the weights' own.
    precision: torch.dtype | None = None

    def __post_init__(self) -> None:
        if self.samples is not None:
            check_range("samples", self.samples, at_least=1)

    @property
    def pending_features(self) -> Features | None:
        return self.features if self.features is not None and self.features.pending else None


class Criterion(Protocol):
    def __call__(
        self, outputs: Tensor, rows: Tensor | None = None, class_weights: Tensor | None = None
    ) -> Tensor:
        """The loss of one draw's outputs, which belong to `rows` of the batch (default: all, in order)."""


class Sampler(nn.Module, ABC):
    members: int = 1
    # Whether it has one draw, which is its centre.
    deterministic: bool = False
    # How many calls of `loss` it takes for every member to train.
    steps_per_round: int = 1
    # In train mode these norms use and track batch statistics, unless frozen. All others never do.
    adapting_norms: Sequence[nn.Module] = ()
    statistics_frozen: bool = False

    def __init__(self) -> None:
        super().__init__()
        self.lock = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"lock": threading.RLock()})

    @contextmanager
    def serving(self, request: Request) -> Iterator[None]:
        """A network reads its mode from its own modules, so they hold the request's mode, and other threads wait."""
        with self.lock:
            training = (
                [] if request.training else [module for module in listed_modules(self) if module.training]
            )
            for module in training:
                if module.training:  # Its parent's call has usually reached it.
                    module.train(False)
            try:
                yield
            finally:
                for module in training:
                    module.training = True

    @abstractmethod
    def count(self, samples: int | None) -> int:
        """How many draws a request for `samples` gives."""

    @abstractmethod
    def draws(self, inputs: Inputs, request: Request) -> Iterator[Draws]: ...

    @abstractmethod
    def centre(self, inputs: Inputs, plain: bool = True) -> Tensor:
        """The raw output with no noise and no spread between members."""

    @abstractmethod
    def training_draw(self, inputs: Inputs) -> Tensor: ...

    def sample(self, inputs: Inputs, request: Request) -> Tensor:
        return torch.cat([chunk.sampled() for chunk in self.draws(inputs, request)])

    def network(self, request: Request) -> Network:
        """The network and its draws on one batch, for outputs that are not one tensor."""
        raise UQError(
            "This method needs a task with a likelihood.", "Use source, or a method such as mc-dropout."
        )

    def loss(self, inputs: Inputs, criterion: Criterion) -> Tensor:
        return criterion(self.training_draw(inputs))

    def feature_net(self) -> nn.Module | None:
        """The network whose layers the paths of features name."""
        return self.parts()[0].sampler.feature_net() if self.parts() else None

    def partner(self) -> "Sampler | None":
        """A second network on its own, behind this sampler's inputs, to be scored beside it."""
        return None

    def partner_features(self) -> tuple[FeatureSite, ...]:
        """Features that it can record beside those of `feature_net`."""
        return ()

    def centre_and_features(self, inputs: Inputs, plain: bool, features: Features | None) -> Tensor:
        """`centre`, from a pass that also fills in `features`."""
        if features is not None:
            raise UQError(
                "This method's sampler gives no features.", "Use detector='entropy', which needs none."
            )
        return self.centre(inputs, plain)

    def source_net(self) -> nn.Module | None:
        """A network that computes what the source did, as long as its weights have not been trained."""
        return None

    def full_output(self, inputs: Inputs) -> Any:
        """All that the network returns, for those that return more than one tensor."""
        return self.centre(inputs)

    def drop_programs(self) -> None:
        """Forget what was compiled for weights that are gone, so that their memory is freed."""

    def copied_tensors(self) -> list[Tensor]:
        """The tensors of which its programs keep copies, in some form, between calls."""
        runners = (each.runner for each in self.modules() if isinstance(each, NetworkSampler))
        return [tensor for runner in runners for tensor in runner.copied()]

    def is_fitted(self) -> bool:
        """False while a method has not seen the data that it needs."""
        return True

    def warn_if_incomplete(self) -> None:
        """For a model that can predict, but should not be trusted yet."""

    def parts(self) -> Sequence[Any]:
        """The converted models that this one is made of."""
        return ()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        adapting = set() if self.statistics_frozen else set(self.adapting_norms)
        nested = {module for part in self.parts() for module in part.modules()}
        for module in self.modules():
            if updates_statistics(module) and module not in adapting and module not in nested:
                module.training = False
        return self

    @contextmanager
    def frozen_statistics(self) -> Iterator[None]:
        norms = [module for module in self.modules() if module.training and updates_statistics(module)]
        for norm in norms:
            norm.training = False
        try:
            yield
        finally:
            for norm in norms:
                norm.training = True


class NetworkSampler(Sampler):
    """One network, which each draw changes through its noise layers and `variations`.

    Draw i uses member i mod `members`. `samples` is the default number of draws, or None for a fixed
    ensemble, which always gives its members. `limit` is the most that can be asked for.
    """

    def __init__(
        self,
        net: nn.Module,
        variations: Sequence[Variation] = (),
        *,
        members: int = 1,
        samples: int | None = None,
        limit: int | None = None,
    ) -> None:
        super().__init__()
        self.net = net
        self.variations = nn.ModuleList(variations)
        self.members, self.default_samples, self.limit = members, samples, limit
        # Training takes the members in turn: `turns` counts single draws, and `steps` calls of `loss`.
        self.steps = self.turns = 0
        self._runner: Runner | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_runner": None}

    @property
    def runner(self) -> Runner:
        if self._runner is None:
            self._runner = Runner(self, self.net, list(self.variations))  # type: ignore[arg-type]
        return self._runner

    def count(self, samples: int | None) -> int:
        if self.default_samples is None:
            return self.members
        if samples is not None and self.limit is not None and samples > self.limit:
            raise UQError(
                f"{samples} draws were asked for, but this model holds only {self.limit}.",
                f"Ask for at most {self.limit}, or convert and fit it again with more members.",
            )
        return samples or self.default_samples

    def drop_programs(self) -> None:
        if self._runner is not None:
            self._runner.built.clear()

    def _plan(self, request: Request) -> DrawPlan:
        if request.per_input and not self.runner.layers:
            raise UQError(
                "Each draw of this model is a set of weights, so its noise cannot differ between inputs.",
                "Leave out per_input, or use mc-dropout, or abnn with noise='element'.",
            )
        count = self.count(request.samples)
        return DrawPlan(
            count, self.members, request.seed, request.per_input, count <= self.count(None), request.only
        )

    def draws(self, inputs: Inputs, request: Request) -> Iterator[Draws]:
        plan = self._plan(request)
        plain = (self.runner.plain(inputs, plan.draw(index))[None] for index in plan.indices)
        chunks = plain if request.plain else self.runner.infer(inputs, plan, request.pending_features)
        return (Draws(_with_batch_axis(chunk, inputs, axis=1)) for chunk in chunks)

    def network(self, request: Request) -> Network:
        plan = self._plan(request) if request.noise and not self.deterministic else None
        return Network(self.runner, plan, request.features)

    def centre(self, inputs: Inputs, plain: bool = True) -> Tensor:
        return self.centre_and_features(inputs, plain, None)

    def centre_and_features(self, inputs: Inputs, plain: bool, features: Features | None) -> Tensor:
        return _with_batch_axis(self.without_noise(inputs, plain, features), inputs)

    def feature_net(self) -> nn.Module | None:
        return self.net

    def without_noise(self, inputs: Inputs, plain: bool, features: Features | None) -> Tensor:
        if plain:
            return self.runner.plain(inputs, None, features)
        return next(self.runner.infer(inputs, DrawPlan(1, 1, None), features))[0]

    def full_output(self, inputs: Inputs) -> Any:
        with self.runner.under(None):
            return self.net(*inputs.args, **inputs.kwargs)

    def training_draws(self, inputs: Inputs, members: Sequence[int]) -> list[Tensor]:
        draws = [Draw(member, member, None, per_input=True) for member in members]
        return [_with_batch_axis(output, inputs) for output in self.runner.train(inputs, draws)]

    def training_draw(self, inputs: Inputs) -> Tensor:
        member = self.turns % self.members
        self.turns += torch.is_grad_enabled()
        return self.training_draws(inputs, [member])[0]

    def loss(self, inputs: Inputs, criterion: Criterion) -> Tensor:
        """Every input meets every member."""
        losses = [criterion(outputs) for outputs in self.training_draws(inputs, range(self.members))]
        return losses[0] if len(losses) == 1 else torch.stack(losses).mean()

    def source_net(self) -> nn.Module | None:
        return self.net


class NoiselessSampler(NetworkSampler):
    """A network as it is. Any noise layers that it has stay off."""

    deterministic = True

    def draws(self, inputs: Inputs, request: Request) -> Iterator[Draws]:
        yield Draws(self.centre_and_features(inputs, request.plain, request.pending_features)[None])


def _with_batch_axis(output: Tensor, inputs: Inputs, axis: int = 0) -> Tensor:
    """A network that ends in a bare `squeeze()` loses it when the batch has one input."""
    if inputs.whole:
        return inputs.selected_of(output, axis)
    lost = inputs.batch_size == 1 and output.shape[axis : axis + 1] != (1,)
    return output.unsqueeze(axis) if lost else output


def differs(chunk: Draws, first: Tensor) -> Tensor:
    found = (chunk.outputs != first).any()
    return found if chunk.spread is None else found | chunk.spread.variance().any()


@torch.no_grad()
def draws_differ(sampler: Sampler, inputs: Inputs, method: str) -> bool:
    count, first = min(sampler.count(None), _MOST_DRAWS), None
    # At a low rate, one seed's draws may all drop nothing from a small network.
    size = sum(parameter.numel() for parameter in sampler.parameters())
    seeds = min(1 + _PARAMETERS_FOR_ONE_SEED // max(size, 1), _MOST_SEEDS)
    with sampler.serving(Request()):
        for seed in range(seeds):
            for chunk in sampler.draws(inputs, Request(count, seed, plain=True)):
                first = chunk.outputs[0] if first is None else first
                if not chunk.outputs.isfinite().all() and sampler.centre(inputs).isfinite().all():
                    raise UQError(
                        f"The draws of this {method} model are NaN or infinite.",
                        "Use less noise, a later start or more data.",
                    )
                if differs(chunk, first):
                    return True
    return False
