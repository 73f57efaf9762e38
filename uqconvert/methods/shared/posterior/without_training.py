"""The base of the methods that take no optimizer steps."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from uqconvert.errors import UQError
from uqconvert.inference.predictor import Predictor
from uqconvert.method import Handle, Method, S


@dataclass(frozen=True, kw_only=True)
class MethodWithoutTraining(Method[S]):
    fits_new_head: ClassVar[bool] = False
    how_to_fit = "Call uq.finetune(model, data), or pass --data. It reads the data, and trains nothing."

    def prepare(self, model: Predictor[S]) -> None:
        if model.plan.head is not None and not self.fits_new_head:
            raise UQError(
                f"{self.name} trains nothing, so the new outputs of the head would stay as they start.",
                "Leave out num_classes and head, or use a method that trains, such as vi or swag.",
            )

    def param_groups(self, model: Predictor[S], lr: float) -> list[dict[str, Any]]:
        return []

    def attach(self, model: Predictor[S], optimizer: torch.optim.Optimizer) -> Handle:
        raise UQError(f"{self.name} learns nothing from an optimizer's steps.", self.how_to_fit)


def require_finite(*tensors: Tensor) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise UQError(
            "The network gives NaN or infinite values on the training data, so nothing was fitted.",
            "Look for NaN in the data, and check its preprocessing.",
        )
