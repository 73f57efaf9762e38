"""A short trial on a little data, which drops a method that cannot catch the leader."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from uqconvert.calibration.noise import SHARES, losses_of, noise_unlimited
from uqconvert.data.base import Data
from uqconvert.engine.sampler import Sampler
from uqconvert.errors import UQError
from uqconvert.evaluation.verdicts import Entry
from uqconvert.model.loop import hold_draws, some_of
from uqconvert.model.predictor import Predictor
from uqconvert.model.uncertain import UncertainModel
from uqconvert.tasks.measures import rise
from uqconvert.training.finetuning import finetune
from uqconvert.training.guard import unguarded

_TRAINING_EXAMPLES, _SCORED_EXAMPLES, _DRAWS = 64, 96, 4
# What all the data, all the draws and tuning may gain over the trial, as a share of the source's NLL.
_LATER_GAIN = 0.1
# Where the source's NLL on the training data is lower by this share, it has already learnt that data.
_GAP_IF_LEARNT, _EXAMPLES_FOR_GAP = 0.5, 256


class _Family(NamedTuple):
    """Methods that gain in the same way. Once this many `trials` of theirs have failed, the others need none."""

    names: tuple[str, ...]
    trials: int = 1


_DROPOUT = _Family(("mc-dropout", "moments"))
_RETRAINING = _Family(
    (
        *("lora-ensemble", "abnn", "tradi", "vi", "swag", "sgmcmc", "hmc"),
        *("batch-ensemble", "snapshot", "lp-bnn", "packed", "ensemble", "mimo"),
    ),
    trials=2,
)


@dataclass(frozen=True)
class Screen:
    source: UncertainModel
    train: Data | None
    val: Data
    baseline: Entry
    # For each method that has come by, whether a trial showed it to be hopeless.
    is_hopeless: dict[str, bool] = field(default_factory=dict)

    def checked(
        self, name: str, fresh: Callable[[], UncertainModel], leader: Entry, **settings: Any
    ) -> UncertainModel:
        """A `fresh` model of the method `name`. It raises if that cannot catch the `leader`."""
        lead, allowance = self.baseline.nll - leader.nll, _LATER_GAIN * self._scale
        is_far = self.train is not None and lead > allowance and leader.beats(self.baseline)
        # A short trial would not show what there is to learn from all the data.
        if is_far and (name != "lora-ensemble" or self._has_learnt_train):
            if failed := self._failed_in_its_place(name):
                raise UQError(
                    f"It gains in the same way as {' and '.join(failed)}, which a short trial showed cannot catch {leader.name}."
                )
            gain = self._gain(fresh().to(self.source.device), **settings)
            if gain + allowance < lead:
                # A trial that went badly wrong says nothing of the method's family.
                if gain > -allowance:
                    self.is_hopeless[name] = True
                raise UQError(
                    f"A short trial gained {gain:+.3f} in NLL, and cannot catch the {lead:.3f} of {leader.name}."
                )
        model, self.is_hopeless[name] = fresh(), False
        return model

    def _failed_in_its_place(self, name: str) -> list[str]:
        for family in (_DROPOUT, _RETRAINING):
            tried = [each for each in family.names if each in self.is_hopeless]
            if name in family.names and len(tried) >= family.trials and all(map(self.is_hopeless.get, tried)):
                return tried if family is not _RETRAINING or self._has_learnt_train else []
        return []

    def _gain(self, model: UncertainModel, **settings: Any) -> float:
        """The trial is set beside the source, since that pair differs little by chance."""
        assert self.train is not None
        # Some methods need two batches.
        settings.update(epochs=1, batch_size=_TRAINING_EXAMPLES // 2, progress=False)
        try:
            with unguarded(), noise_unlimited():
                finetune(model, some_of(self.train, _TRAINING_EXAMPLES), **settings)
            return rise(self._losses(model), self._source_losses).mean
        except UQError:
            return math.inf  # It may only need more data.

    @property
    def _scale(self) -> float:
        """What shares of the NLL are shares of. A density's NLL moves with the targets' units, so there it is one nat."""
        return self.baseline.nll if "accuracy" in self.baseline.row.named else 1

    @cached_property
    def _has_learnt_train(self) -> bool:
        if self.train is None or not self.train.labelled:
            return False
        losses = losses_of(self.source.task, hold_draws(self.source, self.train, _EXAMPLES_FOR_GAP))
        return self.baseline.nll - losses.mean().item() > _GAP_IF_LEARNT * self._scale

    @cached_property
    def _source_losses(self) -> Tensor:
        return self._losses(self.source)

    def _losses(self, model: Predictor[Sampler]) -> Tensor:
        samples = min(_DRAWS, model.count())
        held = hold_draws(model, some_of(self.val, _SCORED_EXAMPLES), _SCORED_EXAMPLES, samples)
        # Narrowing the draws stands in for tuning the noise, and takes no pass through the network.
        tasks = (replace(model.task, spread_factor=share).calibrated(held, quiet=True) for share in SHARES)
        return min((losses_of(task, held) for task in tasks), key=Tensor.mean)
