"""The one training loop."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean
from typing import Any, Literal

import torch
from torch import Tensor

from uqconvert import distributed
from uqconvert.data.base import Augment, Batch, Data
from uqconvert.data.image_data import ImageData
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.noise import seeded_generator
from uqconvert.engine.sampler import Sampler
from uqconvert.engine.trunk_cache import active_cache, using
from uqconvert.errors import UQError
from uqconvert.hardware import checking_later, computing_in, generators_kept
from uqconvert.messages import note, progress
from uqconvert.model.predictor import Predictor
from uqconvert.training.parallel import align_generators, loss_function
from uqconvert.training.resuming import RunCheckpoint
from uqconvert.training.stopping import EarlyStopping, safe_factor, undone

_TRIAL_EXAMPLES = 64
# Lower than torch's, from which a short run would spend its first steps coming down.
_FIRST_LOSS_SCALE = 2.0**12


@dataclass(frozen=True)
class Recipe:
    """A method's defaults for the fine-tune.

    `distil` is the share of the loss that matches the source, where there are labels. It compares
    logits divided by `softening`, since a source's own are nearly one-hot on its training data. `data_free` says
    that the method can learn from synthesised inputs. One that `trains` nothing only needs to see the data.
    """

    optimizer: Literal["sgd", "adam"] = "sgd"
    lr: float = 0.005
    epochs: int = 5
    batch_size: int = 64
    distil: float = 0.0
    softening: float = 4.0
    augment: Augment = True
    max_gradient_norm: float | None = 5.0
    adapts_statistics: bool = True
    data_free: bool = False
    trains: bool = True
    # How many first steps long the trial step is. Momentum makes later steps longer than the first.
    trial_reach: float = 2.0
    # With little data, the default number of epochs grows until the run has this many steps.
    fewest_steps: int = 0


def cosine(done: float) -> float:
    return (1 + math.cos(math.pi * done)) / 2


@dataclass(kw_only=True)
class Run:
    """What a method's `fit` works with. `recipe` already holds the user's settings."""

    model: Predictor[Sampler]
    data: Data
    val: Data | None
    recipe: Recipe
    seed: int
    workers: int
    precision: torch.dtype | None
    patience: int | None
    teacher: Callable[[Inputs], Tensor] | None
    checkpoint: RunCheckpoint
    show_progress: bool
    # The method's hooks of these names.
    param_groups: Callable[[float], list[dict[str, Any]]]
    attach: Callable[[torch.optim.Optimizer], Any]
    deadline: float = math.inf
    stage: int = 0
    # Whether the rate is a default, which a trial step may lower.
    checks_rate: bool = False

    def batches(
        self, *key: object, data: Data | None = None, augment: bool = False, shared: bool = False
    ) -> Iterator[Batch]:
        """One shuffled pass, in an order that the seed and `key` decide."""
        batches = (data or self.data).batches(
            self.recipe.batch_size,
            shuffle=True,
            augment=augment and self.recipe.augment,
            seed=self._seed(*key),
            workers=self.workers,
            shared=shared,
        )
        for batch in batches:
            self.check_time()
            yield batch

    def check_time(self) -> None:
        if self.deadline < math.inf and distributed.agreed(time.monotonic() > self.deadline):
            raise UQError("The fine-tune ran out of time.", "Give it a larger budget, or fewer epochs.")

    def _seed(self, *key: object) -> int:
        return seeded_generator(self.seed, *key).initial_seed() % 2**31

    def steps_per_epoch(self, data: Data | None = None) -> int:
        data = data or self.data
        count = data.batch_count(self.recipe.batch_size) or sum(1 for _ in self.batches(data=data))
        return count * self._repeats(count)

    def _repeats(self, batches: int) -> int:
        """With very little data, each batch is used again until every member has had a step."""
        return math.ceil(self.model.sampler.steps_per_round / max(batches, 1))

    def optimizer(self, groups: list[dict[str, Any]] | None = None) -> torch.optim.Optimizer:
        groups = self.param_groups(self.recipe.lr) if groups is None else groups
        if not groups:
            raise UQError(
                "The model has no parameters to train.", "Convert a larger part of it, or use --finetune 0."
            )
        if self.recipe.optimizer == "adam":
            return torch.optim.AdamW(groups, fused=True)
        return torch.optim.SGD(groups, momentum=0.9, nesterov=True, fused=True)

    def train(
        self,
        *,
        data: Data | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        schedule: Callable[[float], float] = cosine,
        after_step: Callable[[int, int], None] | None = None,
        title: str = "Fine-tuning",
    ) -> bool:
        """Train for the recipe's epochs. `schedule` maps the share done to a factor on each rate, and
        `after_step` gets the steps done and the total. Each call is one stage, which a resumed run skips
        if it was finished, and returns False; so whatever a stage produces must be in the `state_dict`."""
        if optimizer is None:
            self.lower_rate_if_harmful(data or self.data)
        self.stage += 1
        if self.checkpoint.has_finished(self.stage):
            return False
        optimizer = optimizer or self.optimizer()
        handle = self.attach(optimizer)
        stage = _Stage(self, data or self.data, optimizer, schedule, after_step)
        stopping = EarlyStopping(self.model, self.val, self.patience)
        followers = {"optimizer": optimizer, "handle": handle, "stopping": stopping}
        if stage.scaler.is_enabled():
            followers["scaler"] = stage.scaler
        try:
            first = self.checkpoint.restore(self.stage, followers)
            with progress(title, stage.steps * (self.recipe.epochs - first), self.show_progress) as advance:
                for epoch in range(first, self.recipe.epochs):
                    stage.epoch(epoch, self._seed(self.stage, epoch, "noise"), advance)
                    if distributed.agreed(stopping.should_stop()):
                        break
                    self.checkpoint.record(self.stage, epoch + 1, followers)
            stopping.keep_best()
        finally:
            handle.detach()
            self.model.eval().zero_grad(set_to_none=True)
        return True

    def lower_rate_if_harmful(self, data: Data) -> None:
        """`train` calls it, and a method that makes its own optimizer must do so first.

        It runs before anything is restored, so a resumed run finds the same rate.
        """
        if self.stage or not self.checks_rate:
            return
        model, recipe, seed = self.model, self.recipe, self._seed("trial noise")
        wanted = 1 + math.ceil(_TRIAL_EXAMPLES / recipe.batch_size)
        batches = list(islice(self.batches("trial", data=data, augment=True), wanted))
        prepared = [(model.inputs(x), y) for x, y in batches]
        judged = [each for each in prepared[1:] if 2 * each[0].batch_size >= recipe.batch_size] or prepared[
            :1
        ]

        def loss() -> float:
            """The loss of the prediction with noise off, which is what a user would lose."""
            losses = []
            with generators_kept(model.device, seed), computing_in(self.precision, model.device):
                for inputs, y in judged:
                    if y is not None:
                        losses.append(model.loss_without_noise(inputs, y).item())
                    elif self.teacher is not None:
                        outputs = model.sampler.centre(inputs)
                        losses.append(model.task.likelihood.divergence(outputs, self.teacher(inputs)).item())
            return fmean(losses)

        optimizer = self.optimizer()
        with undone(model), generators_kept(model.device, seed), torch.enable_grad():
            # This step has no loss scaling.
            unscaled = replace(self, precision=None) if self.precision == torch.float16 else self
            unscaled.loss_on(*batches[0], model.loss).backward()
            self.clip_gradients(optimizer)
            examples = data.size or self.steps_per_epoch(data) * recipe.batch_size
            factor = distributed.agreed(
                safe_factor(optimizer, loss, recipe.trial_reach, examples * recipe.epochs)
            )
        if factor < 1:
            self.recipe = replace(recipe, lr=recipe.lr * factor)
            note(
                f"A trial step at the default learning rate of {recipe.lr:g} harms this network, so the rate is "
                f"{self.recipe.lr:.2g}. --lr (lr=) sets another."
            )

    def loss_on(self, x: Any, y: Tensor | None, loss: Callable[..., Tensor]) -> Tensor:
        softening = 1.0 if y is None else self.recipe.softening
        with computing_in(self.precision, self.model.device):
            teacher = self.teacher(self.model.inputs(x)) if self.teacher else None
            return loss(x, y, teacher=teacher, distil=self.recipe.distil, softening=softening)

    def clip_gradients(self, optimizer: torch.optim.Optimizer) -> None:
        if self.recipe.max_gradient_norm:
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            torch.nn.utils.clip_grad_norm_(parameters, self.recipe.max_gradient_norm)


class _Stage:
    def __init__(
        self,
        run: Run,
        data: Data,
        optimizer: torch.optim.Optimizer,
        schedule: Callable[[float], float],
        after_step: Callable[[int, int], None] | None,
    ) -> None:
        self.run, self.data, self.optimizer, self.schedule, self.after_step = (
            run,
            data,
            optimizer,
            schedule,
            after_step,
        )
        self.rates = [group["lr"] for group in optimizer.param_groups]
        self.steps = run.steps_per_epoch(data)
        self.repeats = run._repeats(data.batch_count(run.recipe.batch_size) or self.steps)
        self.device, self.loss = run.model.device, loss_function(run.model)
        # Small gradients underflow in float16.
        self.scaler = torch.GradScaler(
            self.device.type, _FIRST_LOSS_SCALE, enabled=run.precision == torch.float16
        )

    def epoch(self, epoch: int, seed: int, advance: Callable[[str], None]) -> None:
        run, done = self.run, epoch * self.steps
        run.model.train()
        # An augmented image never comes back.
        kept = None if run.recipe.augment and isinstance(self.data, ImageData) else active_cache()
        with generators_kept(self.device, seed), torch.enable_grad(), using(kept):
            for x, y in run.batches(run.stage, epoch, data=self.data, augment=True, shared=True):
                for _ in range(self.repeats):
                    loss = self._step(x, y, done)
                    done += 1
                    advance(f"epoch {epoch + 1} of {run.recipe.epochs}, loss {loss:.3f}")

    def _step(self, x: Any, y: Tensor | None, done: int) -> float:
        run, total = self.run, self.steps * self.run.recipe.epochs
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate * self.schedule(min(done / total, 1))
        self.optimizer.zero_grad(set_to_none=True)
        with checking_later():
            loss = run.loss_on(x, y, self.loss)
            self.scaler.scale(loss).backward()
        if not math.isfinite(value := distributed.mean_over_processes(loss).item()):
            raise diverged(f"The loss became {value} at step {done + 1}")
        align_generators(self.device)
        self.scaler.unscale_(self.optimizer)
        run.clip_gradients(self.optimizer)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.after_step:
            self.after_step(done + 1, total)
        return value


def diverged(what: str) -> UQError:
    return UQError(
        f"{what}, so the run was stopped and nothing was saved.",
        "Lower --lr, use --precision float32, or look for NaN in the data.",
    )
