"""An int8 export beside its float32 model: the scores, the speed, and whether it is clearly worse."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from uqconvert.decisions.policy import Policy
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.errors import UQError
from uqconvert.files.export.axes import OpenAxes
from uqconvert.files.export.capturing import named_outputs
from uqconvert.files.export.checking import Runtime, check_rounded
from uqconvert.messages import note, warn
from uqconvert.model.uncertain import UncertainModel
from uqconvert.tasks.measures import Measures, by_example, rise

# Clearly worse is by this many standard errors (99%, one-sided), and by more than a tolerance.
_ERRORS, _ACCURACY_TOLERANCE, _NLL_SHARE, _NLL_TOLERANCE = 2.33, 0.01, 0.1, 0.02
_TIMED_BATCHES, _TIMED_SECONDS = 2, 0.1
IN_FLOAT32 = "Leave out int8 (--int8)."


@dataclass(frozen=True)
class Int8Report:
    """The metrics of the model and of the file on the validation `examples`, each with its `inputs_per_second`.

    `guarantees` has those of the file's decisions, in a sentence each.
    """

    float32: dict[str, float]
    int8: dict[str, float]
    examples: int
    guarantees: list[str]


@dataclass(frozen=True)
class Quantised:
    """`model` runs int8 graphs, and `original` is as it was before. `batches` are some of the validation inputs."""

    model: UncertainModel
    original: UncertainModel
    axes: OpenAxes
    batches: list[Inputs]
    measures: tuple[Measures, Measures]

    def checked(self, runtime: Runtime, names: Sequence[str], decisions: bool) -> Int8Report:
        """The report on the file that `runtime` runs. It raises unless that gives what was calibrated."""
        unrounded = copy.copy(self.original)
        unrounded.update(calibration=(calibration := self.model.calibration))
        check_rounded(
            runtime,
            [*self.axes.checked_on(), self.batches[0]],
            lambda inputs: named_outputs(self.model.predict(inputs), names),
            lambda inputs: named_outputs(unrounded.predict(inputs), names),
        )
        batches = self.batches[:_TIMED_BATCHES]
        if calibration is not None and not decisions:
            # Like the file, it then makes no pass for the detector's features.
            unrounded.update(calibration=replace(calibration, policy=Policy(), sites=(), pixel_site=None))
        before = _speed(unrounded.predict, batches)
        if (after := _speed(lambda inputs: runtime(inputs.tensors()), batches)) < before:
            warn("On this machine the int8 graph is slower than the model in float32.")
        float32, int8 = (
            each.summary() | {"inputs_per_second": speed}
            for each, speed in zip(self.measures, (before, after), strict=True)
        )
        promised = self.model.policy.describe(self.model.class_names, self.model.task.error_unit)
        if promised and not decisions:
            note("The file has no outputs for the model's decisions. decisions (--decisions) adds them.")
        return Int8Report(float32, int8, self.measures[1].examples, promised if decisions else [])


def require_not_worse(before: Measures, after: Measures, has_classes: bool) -> None:
    """It warns of a loss past the tolerance that the data is too little to tell from chance."""
    old, new = (by_example([each], "nll") for each in (before, after))
    # A density's NLL moves with the targets' units, so there the share is of one nat.
    tolerance = max(_NLL_SHARE * (old.mean().item() if has_classes else 1), _NLL_TOLERANCE)
    changes = {f"its NLL is {new.mean():.3f}, up from {old.mean():.3f}": (rise(old, new), tolerance)}
    if has_classes:
        old, new = (by_example([each], "correct") for each in (before, after))
        text = f"its accuracy is {new.mean():.1%}, down from {old.mean():.1%}"
        # The errors may not double either: losing a rare class costs under a point.
        changes = {text: (rise(-old, -new), min(_ACCURACY_TOLERANCE, 1 - old.mean().item()))} | changes
    if not (losses := {text: found for text, (found, most) in changes.items() if found.mean > most}):
        return
    seen = f"on {len(new)} examples {', and '.join(losses)}."
    if any(each.mean > _ERRORS * each.error for each in losses.values()):
        raise UQError(f"Nothing was written, since the int8 graph is clearly worse: {seen}", IN_FLOAT32)
    warn(f"The int8 graph may be worse: {seen} That could be chance, and more validation data would tell.")


def _speed(run: Callable[[Inputs], object], batches: Sequence[Inputs]) -> float:
    """Inputs a second, after a call that warms up. Each batch's shortest time is least disturbed by other programs."""
    run(batches[0])
    shortest, end = [math.inf] * len(batches), time.perf_counter() + _TIMED_SECONDS
    while time.perf_counter() < end or math.inf in shortest:
        for at, inputs in enumerate(batches):
            started = time.perf_counter()
            run(inputs)
            shortest[at] = min(shortest[at], time.perf_counter() - started)
    return sum(each.batch_size for each in batches) / sum(shortest)
