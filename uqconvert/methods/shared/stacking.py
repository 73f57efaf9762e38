"""How the members of an ensemble combine: by their mean, or by weights fitted on validation data."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

import torch
from torch import Tensor

from uqconvert.data.sources import Data
from uqconvert.evaluation.scoring import batch_size_for
from uqconvert.evaluation.tuning import hold_draws
from uqconvert.graph.inputs import Inputs
from uqconvert.hardware import moved
from uqconvert.inference.predictor import Predictor
from uqconvert.inference.sampler import Request, Sampler
from uqconvert.messages import note, warn
from uqconvert.method import Method
from uqconvert.options import option
from uqconvert.tasks import Task
from uqconvert.tasks.prediction import Draws
from uqconvert.training.loop import Run

NEEDS_VALIDATION = (
    "Stacking needs validation data (--val, or uq.calibrate); until then, members count the same."
)
_EM_STEPS = 500
M = TypeVar("M", bound="MemberSampler")


class MemberSampler(Sampler):
    """`shares` holds each member's weight in the prediction. While it is empty, they count the same."""

    shares: Tensor

    @abstractmethod
    def member_draws(self, inputs: Inputs, request: Request) -> Iterator[list[Draws]]:
        """The draws of each member in turn."""

    def shares_for(self, request: Request, shares: list[float]) -> list[float]:
        """Those of the members that `member_draws` gives for this request."""
        return shares

    def draws(self, inputs: Inputs, request: Request) -> Iterator[Draws]:
        shares = (self.shares * self.members).tolist() if self.shares.numel() else [1.0] * self.members
        shares = self.shares_for(request, shares)
        for share, chunks in zip(shares, self.member_draws(inputs, request), strict=True):
            total = sum(chunk.weight * len(chunk.outputs) for chunk in chunks)
            yield from (replace(chunk, weight=chunk.weight * share / total) for chunk in chunks)


def stacking_weights(log_likelihoods: Tensor) -> Tensor:
    """The w that maximises sum_n log sum_m w_m p_mn + sum_m log w_m, from log p as [members, examples].

    The second sum is a prior of one example for each member. It keeps all of them in the ensemble.
    """
    log_likelihoods = log_likelihoods.double()
    weights = log_likelihoods.new_full([len(log_likelihoods)], 1 / len(log_likelihoods))
    for _ in range(_EM_STEPS):
        counts = (log_likelihoods + weights.log()[:, None]).softmax(0).sum(1) + 1
        weights = counts / counts.sum()
    return weights


@dataclass(frozen=True, kw_only=True)
class CombinedMembers(Method[M]):
    """A method whose sampler is a `MemberSampler`."""

    combine: Literal["mean", "stacking"] = option(
        "mean", "Average the members, or weight them by their fit to --val."
    )

    def forget_shares(self, model: Predictor[M], run: Run) -> None:
        """For the start of a fine-tune, after which they would describe other members."""
        _set_shares(model, torch.empty(0))
        if self.combine == "stacking" and run.val is None:
            warn(NEEDS_VALIDATION)

    def tune(self, model: Predictor[M], val: Data) -> None:
        if self.combine != "stacking":
            return
        _set_shares(model, torch.empty(0))
        # Overconfident members would be judged by their few worst errors.
        task = model.task.calibrated(hold_draws(model, val), quiet=True)
        weights = stacking_weights(_log_likelihoods(model, task, val))
        _set_shares(model, weights)
        note(f"Stacking weights: {', '.join(f'{weight:.3f}' for weight in weights.tolist())}.")


def _set_shares(model: Predictor[MemberSampler], shares: Tensor) -> None:
    model.sampler.shares = shares.to(model.device, model.dtype)


@torch.no_grad()
def _log_likelihoods(model: Predictor[MemberSampler], task: Task, val: Data) -> Tensor:
    sampler, columns = model.sampler, []
    with model.evaluating():
        for x, y in val.batches(batch_size_for(model)):
            assert y is not None
            members = sampler.member_draws(model.inputs(x), Request())
            losses = [task.measure(draws, moved(y, model.device)).losses for draws in members]
            columns.append(-torch.stack(losses).cpu())
    return torch.cat(columns, 1)
