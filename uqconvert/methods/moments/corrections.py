"""Factors on the variance, wherever the rules took correlated values for independent ones."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx, nn

from uqconvert.errors import UQError
from uqconvert.messages import warn
from uqconvert.methods.moments.gaussian import Gaussian
from uqconvert.methods.moments.propagation import Visitor, module_of
from uqconvert.torch_internals import pytree

# A factor is fitted on about this many elements of its site.
_ELEMENTS_KEPT = 2**15
# Runs one pass of the tail under a visitor.
Pass = Callable[[Visitor], Any]
# A node, and a place among its outputs.
Output = tuple[fx.Node, int]


class Corrections(nn.Module):
    """`sites` holds a hash of each site's module path and its number there: node names change with versions."""

    sites: Tensor
    factors: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("sites", torch.empty(0, dtype=torch.int64))
        self.register_buffer("factors", torch.empty(0))

    def visitor(self) -> Visitor:
        known = dict(zip(self.sites.tolist(), self.factors.tolist(), strict=True))

        def factor(site: int, output: Output, value: Gaussian) -> float:
            if site not in known:
                warn(
                    f"These inputs take a path through '{module_of(output[0])}' that the corrections were not "
                    "fitted on, so the variance may be off. Call uq.calibrate on inputs of this size."
                )
            return known.get(site, 1.0)

        return correcting(factor)

    def fit(self, moment_pass: Pass, sampled_passes: Iterable[Pass]) -> float:
        """Match the mean variance of the draws at each site in turn, with all earlier factors applied.

        No factor repairs a wrong mean, so it returns the output's distance from the draws', in their spread.
        """
        (sampled, draws), fitted = _sampled(outputs_to_correct(moment_pass), sampled_passes), {}

        def factor(site: int, output: Output, value: Gaussian) -> float:
            exact = 0 if value.fresh is None else _some_of(value.fresh).cpu().double().mean()
            ratio = (sampled[output] - exact) / (_some_of(value.var_).cpu().double().mean() - exact)
            fitted[site] = ratio.item() if 0 < ratio < torch.inf else 1.0
            return fitted[site]

        result = moment_pass(correcting(factor))
        if not result.var_.isfinite().all():
            raise UQError(
                "The propagated variance is not finite.", "Lower the noise, or start later in the network."
            )
        self.sites = self.sites.new_tensor(list(fitted))
        self.factors = self.factors.new_tensor(list(fitted.values()))
        if not draws:
            return 0.0
        variance, mean = torch.var_mean(torch.stack(draws).float(), 0)
        return ((_some_of(result.mean_) - mean).square().mean() / variance.mean()).sqrt().item()


def correcting(factor: Callable[[int, Output, Gaussian], float]) -> Visitor:
    """A visitor for one pass, which multiplies the variance at each site by its `factor`."""
    counts: Counter[str] = Counter()

    def visit(node: fx.Node, value: Any) -> None:
        for place, leaf in enumerate(_leaves(value)):
            if isinstance(leaf, Gaussian) and leaf.assumed:
                path = module_of(node)
                counts[path] += 1
                _correct(leaf, factor(_hash(f"{path}#{counts[path]}"), (node, place), leaf))

    return visit


def _correct(value: Gaussian, factor: float) -> None:
    if value.fresh is not None:
        value.var_ = value.fresh + (value.var_ - value.fresh).clamp_min(0) * factor
    elif value.owns_var and not value.var_.requires_grad:
        value.var_.mul_(factor)
    else:
        value.var_ = value.var_ * factor
    value.assumed = False


def outputs_to_correct(moment_pass: Pass) -> set[Output]:
    found: set[Output] = set()
    moment_pass(correcting(lambda site, output, value: found.add(output) or 1.0))  # type: ignore[func-returns-value]
    return found


def _sampled(outputs: set[Output], passes: Iterable[Pass]) -> tuple[dict[Output, Tensor], list[Tensor]]:
    """The mean variance at each of `outputs`, and some of each pass's result."""
    seen: dict[Output, list[Tensor]] = defaultdict(list)

    def keep(node: fx.Node, value: Any) -> None:
        for place, leaf in enumerate(_leaves(value)):
            if (node, place) in outputs:
                seen[node, place].append(_some_of(leaf).clone())

    results = [_some_of(run(keep)) for run in passes] if outputs else []
    return {output: torch.stack(each).cpu().double().var(0).mean() for output, each in seen.items()}, results


def _leaves(value: Any) -> list[Any]:
    return [value] if isinstance(value, Gaussian | Tensor) else pytree.tree_leaves(value)


def _some_of(values: Tensor) -> Tensor:
    """The same seeded choice for any tensor of this shape. A stride could miss whole channels."""
    if values.numel() <= _ELEMENTS_KEPT:
        return values
    chosen = torch.randint(values.numel(), (_ELEMENTS_KEPT,), generator=torch.Generator().manual_seed(0))
    return values.flatten()[chosen.to(values.device)]


def _hash(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest())
