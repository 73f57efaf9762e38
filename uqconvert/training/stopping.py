"""Stop a fine-tune once the validation loss stops falling."""

import math
from typing import Any

import torch

from uqconvert.data.sources import Data
from uqconvert.hardware import moved
from uqconvert.inference.predictor import Predictor
from uqconvert.inference.sampler import Sampler
from uqconvert.inference.weights import copy_of_state, restore_state

_BATCH_SIZE = 256


class EarlyStopping:
    """Judges by the loss with noise off, which costs one pass. Does nothing without `patience`."""

    def __init__(self, model: Predictor[Sampler], val: Data | None, patience: int | None) -> None:
        self.model, self.val, self.patience = model, val, patience
        self.best: dict[str, Any] = {"loss": math.inf, "epochs_since": 0, "weights": None}

    def should_stop(self) -> bool:
        if self.patience is None or self.val is None:
            return False
        self.best["epochs_since"] += 1
        if (loss := self._loss(self.val)) < self.best["loss"]:
            self.best = {"loss": loss, "epochs_since": 0, "weights": copy_of_state(self.model)}
        return self.best["epochs_since"] >= self.patience

    @torch.no_grad()
    def _loss(self, val: Data) -> float:
        model, total = self.model, 0.0
        with model.evaluating():
            for x, y in val.batches(_BATCH_SIZE):
                assert y is not None
                total += model.task.likelihood.loss(
                    model.sampler.centre(model.inputs(x)), moved(y, model.device)
                ).item() * len(y)
        return total

    def keep_best(self) -> None:
        if self.best["weights"] is not None:
            restore_state(self.model, self.best["weights"], resize=True)

    def state_dict(self) -> dict[str, Any]:
        return self.best

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best = state
