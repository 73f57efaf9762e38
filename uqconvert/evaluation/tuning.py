"""Keep a model's draws on validation data, and choose its amount of noise by them."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from uqconvert.data.base import IndexedData
from uqconvert.data.datasets import LoaderData
from uqconvert.data.sources import Data
from uqconvert.evaluation.harm import Rise, by_example, rise
from uqconvert.evaluation.scoring import draws_on
from uqconvert.inference.predictor import Predictor
from uqconvert.inference.sampler import Sampler
from uqconvert.messages import note
from uqconvert.tasks import Task
from uqconvert.tasks.classes import ClassTask
from uqconvert.tasks.prediction import LabelledDraws, joined

# Calibration keeps draws in memory, for a random part of the data if all of it would pass this many numbers.
_HELD_ELEMENTS = 2**26
# Differences in NLL under this, in nats, are within the noise of a validation set.
_NLL_MARGIN = 0.01
# What noise may cost before it is limited: in NLL, and without labels in the log of the confidence.
_MOST_NLL_COST, _MOST_CONFIDENCE_COST, _EXAMPLES_FOR_LIMIT = 0.03, 0.1, 64
# The levels of a noise that can be lowered, as shares of it.
SHARES = (0.01, 0.1, 0.25, 0.5, 0.75, 1.0)
_limiting = ContextVar("limiting_noise", default=True)


def hold_draws(
    model: Predictor[Sampler],
    val: Data,
    examples: float = math.inf,
    samples: int | None = None,
) -> list[LabelledDraws]:
    held, elements, scorer = [], 0, model.task.scorer
    if isinstance(val, LoaderData) and val.size > min(
        examples, _HELD_ELEMENTS / model.task.outputs / model.sampler.count(samples)
    ):
        # Only a part will be read, and a DataLoader's own order may be one class after another.
        val = val.take(torch.randperm(val.size, generator=torch.Generator().manual_seed(0)))
    for draws, targets in draws_on(model, val, model.request(samples), shuffle=True):
        assert targets is not None
        chunks, kept = scorer.subsample(draws, targets)
        held.append(LabelledDraws(list(joined(chunks)), kept))
        elements += sum(chunk.outputs.numel() for chunk in held[-1].draws)
        examples -= len(targets)
        if elements > _HELD_ELEMENTS or examples <= 0:
            break
    return held


def some_of(data: Data, examples: int) -> Data:
    """A random part, where that is cheap to take. Whoever reads a stream has to stop by itself."""
    if not isinstance(data, IndexedData | LoaderData) or data.size <= examples:
        return data
    return data.take(torch.randperm(data.size, generator=torch.Generator().manual_seed(0))[:examples])


def confidences(model: Predictor[Sampler], data: Data, examples: int) -> Tensor:
    """For about this many examples, in a task with classes. They need no labels."""
    batches = []
    for draws, _ in draws_on(model, data, model.request(None), shuffle=True):
        batches.append(model.task.measure(draws, None))
        if (examples := examples - batches[-1].examples) <= 0:
            break
    return by_example(batches, "confidence")


def held_nll(task: Task, held: Sequence[LabelledDraws]) -> float:
    return torch.cat([task.measure(draws, targets).losses for draws, targets in held]).mean().item()


@dataclass(frozen=True)
class NoiseLevels:
    """A method's amount of noise. `values` go from next to none to the most, and `apply` sets one of them."""

    name: str
    values: Sequence[float]
    apply: Callable[[float], None]
    default: float
    current: float

    def position(self, value: float) -> int:
        return min(range(len(self.values)), key=lambda index: abs(math.log(self.values[index] / value)))

    @property
    def start(self) -> int:
        """Where a search on validation data begins. What was found harmful before has to prove itself."""
        return min(self.position(self.default), self.position(self.current))


def losses_of(task: Task, held: Sequence[LabelledDraws]) -> Tensor:
    return by_example([task.measure(*batch) for batch in held], "nll")


def choose_noise(
    model: Predictor[Sampler],
    val: Data,
    name: str,
    values: Sequence[float],
    apply: Callable[[float], None],
    start: int = 0,
) -> float:
    """Apply the most noise whose calibrated NLL is as good as the best. `values` go from the least to the most.

    A temperature can stand in for noise, so the lowest NLL alone would choose almost none, and with it no
    sign of what the model does not know. It takes evidence to move from `values[start]`.
    """

    def losses(index: int) -> Tensor:
        apply(values[index])
        held = hold_draws(model, val)
        return losses_of(model.task.calibrated(held, quiet=True), held)

    index, nll = _most_noise(losses, len(values), start)
    apply(values[index])
    model.remember(**{name: values[index]})
    note(f"Chose {name} = {values[index]:g} by validation NLL ({nll:.4f}).")
    return values[index]


def with_chosen_spread(task: Task, held: Sequence[LabelledDraws]) -> Task:
    """`choose_noise` for any draws, by drawing them towards their mean. It takes no pass through the network."""
    tasks = [replace(task, spread_factor=factor) for factor in SHARES]
    index, nll = _most_noise(
        lambda i: losses_of(tasks[i].calibrated(held, quiet=True), held), len(tasks), len(tasks) - 1
    )
    if SHARES[index] < 1:
        note(f"Chose to keep {SHARES[index]:g} of the spread between draws, by validation NLL ({nll:.4f}).")
    return tasks[index]


def _most_noise(losses: Callable[[int], Tensor], count: int, start: int) -> tuple[int, float]:
    tried: dict[int, Tensor] = {0: losses(0)}

    def above_best(index: int) -> Rise:
        """Beside the best of the others, so that a level that wins by luck shows its error."""
        best = min(tried.values(), key=lambda each: each.mean().nan_to_num(math.inf).item())
        tried[index] = losses(index)
        return rise(best, tried[index])

    def harms(index: int) -> bool:
        found = above_best(index)
        return not found.mean <= max(_NLL_MARGIN, found.error)

    def surely_harmless(index: int) -> bool:
        found = above_best(index)
        is_resolved = found.mean <= _NLL_MARGIN and max(found.mean, 0) + 2 * found.error <= 2 * _NLL_MARGIN
        return is_resolved or found.mean + 3 * found.error < 0

    chosen = start
    if start and harms(start):
        chosen = _last_harmless(harms, start)
    else:
        while chosen + 1 < count and surely_harmless(chosen + 1):
            chosen += 1
        # Harm grows as the square of the noise, so the level under a steep rise passed by luck.
        if start < chosen < count - 1 and rise(tried[chosen], tried[chosen + 1]).mean > 4 * _NLL_MARGIN:
            chosen -= 1
    return chosen, tried[chosen].mean().item()


def _last_harmless(harms: Callable[[int], bool], harmful: int) -> int:
    """By bisection below the position `harmful`. Position 0 is taken without a trial."""
    return bisect_left(range(1, harmful), True, key=harms)


@contextmanager
def noise_unlimited() -> Iterator[None]:
    """For a trial whose model is thrown away. The search for a limit can cost more than the fit."""
    token = _limiting.set(False)
    try:
        yield
    finally:
        _limiting.reset(token)


def limit_noise(model: Predictor[Sampler], data: Data, levels: NoiseLevels, leeway: float = 1.0) -> None:
    """Without validation data: lower the noise until it costs little on some of `data`, beside no noise at all.

    That finds only gross harm, so training data serves. Without labels, the cost is the confidence lost.
    `leeway` is a factor on the cost that is allowed.
    """
    data, start = some_of(data, _EXAMPLES_FOR_LIMIT), levels.position(levels.current)
    can_score = data.labelled or isinstance(model.task, ClassTask)
    if not (_limiting.get() and start and can_score and model.has_spread()):
        return

    def losses() -> Tensor:
        if not data.labelled:
            return -confidences(model, data, _EXAMPLES_FOR_LIMIT).log()
        held = hold_draws(model, data, _EXAMPLES_FOR_LIMIT)
        return losses_of(model.task.with_known_noise(held), held)

    with model.noise_off():
        without = losses()

    def harms(index: int | None) -> bool:
        if index is not None:
            levels.apply(levels.values[index])
        found = rise(without, losses())
        allowed = leeway * (_MOST_NLL_COST if data.labelled else _MOST_CONFIDENCE_COST)
        return not found.mean <= max(allowed, found.error)

    if harms(None):
        levels.apply(chosen := levels.values[_last_harmless(harms, start)])
        model.remember(**{levels.name: chosen})
        note(
            f"With {levels.name} = {levels.current:.3g} the noise harms the predictions, so it is {chosen:.3g}. "
            "Validation data (--val, or uq.calibrate) chooses better."
        )
