"""Draws from a packed network: one pass gives every member."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from uqconvert.engine.draws import Draws
from uqconvert.engine.features import Features
from uqconvert.engine.graph.inputs import Inputs, main_output
from uqconvert.engine.graph.layers import updates_statistics
from uqconvert.engine.noise import Draw
from uqconvert.engine.sampler import NetworkSampler, Request
from uqconvert.messages import warn
from uqconvert.methods.packed.network import PackedNetwork
from uqconvert.methods.shared.members import mean_of
from uqconvert.torch_internals import pytree

# Identical members would get identical gradients. This is the relative noise that sets them apart.
_SEPARATION = 0.2
# A cut that took only dead or redundant channels leaves the members this near, as a share of the outputs' own spread.
_ALIKE, _SEPARATION_AFTER_CUT = 0.002, 0.02


class PackedSampler(NetworkSampler):
    net: PackedNetwork
    trained: Tensor

    def __init__(self, net: PackedNetwork, exact: bool) -> None:
        super().__init__(net, members=net.blueprint.members)
        self.exact = exact
        self.identical = all((cut.outputs == cut.outputs[0]).all() for cut in net.blueprint.cuts.values())
        # True once `convert` has ended, and never after `load`.
        self.holds_source = False
        self.adapting_norms = [
            module
            for layer in net.packed_layers().values()
            for module in layer.modules()
            if updates_statistics(module)
        ]
        self.register_buffer("trained", torch.tensor(False, device=next(net.parameters()).device))
        self._form: Any = None

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.net(*args, **kwargs)

    def is_fitted(self) -> bool:
        return not self.identical or bool(self.trained)

    def source_net(self) -> nn.Module | None:
        return self.net.unpacked() if self.holds_source else None

    def warn_if_incomplete(self) -> None:
        if not self.exact and not self.trained:
            warn(
                "This packed model has had weights cut away and has not been fine-tuned, so it may be far "
                "less accurate than its source. Call uq.finetune, or pass --finetune."
            )

    def draws(self, inputs: Inputs, request: Request) -> Iterator[Draws]:
        yield Draws(self.without_noise(inputs, request.plain, request.pending_features))

    def centre_and_features(self, inputs: Inputs, plain: bool, features: Features | None) -> Tensor:
        return mean_of(self.without_noise(inputs, plain, features))

    def full_output(self, inputs: Inputs) -> Any:
        """The form of the source's output. Only the main one is packed, so the others are None."""
        if self._form is None:
            with torch.no_grad():
                output = self.net.unpacked()(*inputs.args, **inputs.kwargs)
            main = main_output(output)
            self._form = pytree.tree_map_only(Tensor, lambda t: torch.empty(0) if t is main else None, output)
        return pytree.tree_map(lambda leaf: leaf, self._form)

    def training_draws(self, inputs: Inputs, members: Sequence[int]) -> list[Tensor]:
        if torch.is_grad_enabled() and not self.trained:
            if self.identical:
                self._separate(_SEPARATION)
            self.trained.fill_(True)
        outputs = self.runner.train(inputs, [Draw(0, 0, None)])[0].unbind()
        return [outputs[member] for member in members]

    @torch.no_grad()
    def separate_if_alike(self, inputs: Inputs, generator: torch.Generator) -> None:
        """Training alone would keep such members alike, and they would report no uncertainty."""
        outputs = self.without_noise(inputs, plain=True, features=None).float()
        size = outputs.mean(0).var(0, correction=0).mean()
        if outputs.var(0).mean() <= _ALIKE**2 * size:
            self._separate(_SEPARATION_AFTER_CUT, generator)

    @torch.no_grad()
    def _separate(self, share: float, generator: torch.Generator | None = None) -> None:
        for layer in self.net.packed_layers().values():
            for weight in layer.parameters():
                if weight.ndim > 1:
                    weight.mul_(1 + share * torch.randn(weight.shape, generator=generator).to(weight))
