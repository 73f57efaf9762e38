"""The training loss, for any sampler and task."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from uqconvert.engine.graph.inputs import Inputs
from uqconvert.errors import UQError
from uqconvert.hardware import moved
from uqconvert.model.mismatch import beside, explaining
from uqconvert.model.requests import Requester
from uqconvert.model.stateful import S_co
from uqconvert.tasks.likelihood import criterion_for, mean_loss


class Learner(Requester[S_co]):
    def _statistics_for(self, inputs: Inputs) -> AbstractContextManager[None]:
        """One example has no batch statistics."""
        return self.sampler.frozen_statistics() if inputs.batch_size == 1 else nullcontext()

    def loss(
        self,
        x: Any,
        y: Any,
        *,
        teacher: Tensor | None = None,
        distil: float = 1.0,
        softening: float = 1.0,
        draws: list[tuple[Tensor, Tensor | None]] | None = None,
    ) -> Tensor:
        """The method's whole training loss on a batch. A share `distil` of it matches `teacher`'s raw outputs,
        with both sets of logits divided by `softening`. `draws` gains each draw's raw outputs, with their rows."""
        inputs, task, request = self.inputs(x), self._state.task, self.request(training=True)
        if task.has_likelihood:
            targets, teacher = (beside(inputs, name, each) for name, each in (("y", y), ("teacher", teacher)))
            inputs, (targets, teacher, mask) = self.pieces(inputs).with_targets(
                targets, teacher, self.mask(inputs)
            )
            criterion = criterion_for(task.likelihood, targets, teacher, mask, distil, softening, draws)
        elif y is None or teacher is not None:
            raise UQError(f"A {task.name} model learns from targets, and from no teacher.", "Pass y alone.")
        else:
            inputs, criterion = self.with_objective(inputs, y), mean_loss
        with explaining(self, inputs), self.sampler.serving(request), self._statistics_for(inputs):
            loss = (
                self.sampler.loss(inputs, criterion)
                if request.noise
                else criterion(self.sampler.centre(inputs))
            )
        if loss.requires_grad:
            self._note_training()
        return loss

    def _note_training(self) -> None:
        """A new head has now learnt, and the model may have seen real data."""
        if (fit := self.fitted).untrained_head or fit.data_free:
            self.update(
                fit=replace(fit, untrained_head=False, data_free=False if fit.data_free else fit.data_free)
            )

    def with_objective(self, inputs: Inputs, targets: Any) -> Inputs:
        """Inputs on which the network gives the task's own `training_loss`."""
        task = self._state.task
        return replace(inputs, objective=partial(task.training_loss, inputs=inputs, targets=targets))

    def loss_without_noise(self, inputs: Inputs, targets: Any) -> Tensor:
        """The mean loss on prepared `inputs`, with none of the method's own terms."""
        if not self._state.task.has_likelihood:
            return self.sampler.centre(self.with_objective(inputs, targets)).mean()
        return self.task.likelihood.loss(self.sampler.centre(inputs), moved(targets, self.device))
