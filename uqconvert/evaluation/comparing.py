"""The order in which the methods are tried, and what ends a try."""

import gc
import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from uqconvert import distributed
from uqconvert.conversion.converting import convert
from uqconvert.data.base import Augment
from uqconvert.engine.trunk_cache import keeping_trunks
from uqconvert.engine.views import keeping_views
from uqconvert.errors import FallbackError, UQError, brief
from uqconvert.evaluation.contest import Comparison, Contest
from uqconvert.evaluation.screening import Screen
from uqconvert.hardware import resolve_device
from uqconvert.messages import note
from uqconvert.methods import method_class
from uqconvert.model.opening import Columns
from uqconvert.model.uncertain import UncertainModel
from uqconvert.options import check_range

# Those that bring new information come first. Then the quickest to fit, so that a small budget still gives an answer.
ORDER = (
    "duo",
    "lora-ensemble",
    "mc-dropout",
    "laplace",
    "mcbn",
    "moments",
    "abnn",
    "tradi",
    "vi",
    "swag",
    "sgmcmc",
    "batch-ensemble",
    "snapshot",
    "lp-bnn",
    "hmc",
    "packed",
    "ensemble",
    "mimo",
)


@keeping_trunks()
@keeping_views()
def compare(
    net: nn.Module,
    train: Any,
    val: Any,
    ood: Mapping[str, Any] | None = None,
    *,
    budget: float | None = None,
    max_cost: float | None = None,
    methods: Sequence[str] = ORDER,
    views: bool = True,
    epochs: int | None = None,
    augment: Augment | None = None,
    target: Columns = (),
    seed: int = 0,
    device: str | torch.device = "auto",
    progress: bool = True,
    partner: str | nn.Module | None = None,
    groups: Any = None,
    **conversion: Any,
) -> Comparison:
    """Try the `methods` on `net`, and return their scores as a dict whose `.model` is the winner.

    Each is fitted on `train`. Half of `val` calibrates it, and NLL on the other half ranks it. Among models that tie,
    the cheapest wins. `ood` maps names to unfamiliar data, which is reported and never selects. Unless the methods are
    named, those that a short trial shows to be hopeless are dropped.

    - No method starts or trains after `budget` seconds. One that costs more than `max_cost` passes of the source cannot win.
    - With `views`, the best image model, or each that you name, is also tried with them. `partner` is the duo's.
    - `groups` is as for `calibrate`. Each group stays in one half of `val`, and is one piece of evidence.
    - With `num_classes`, the source is a linear probe on `net`, and `lora-ensemble` is the one method tried by default.
    - `epochs`, `augment`, `target`, `seed`, `device` and `progress` go to `finetune`, and `conversion` to `convert`.

        uq.save(uq.compare(net, "train/", "val/").model, "best.safetensors")
    """
    for name, value in (("budget", budget), ("max_cost", max_cost)):
        if value is not None:
            check_range(name, value, above=0)
    deadline, classes = (
        time.monotonic() + (budget or math.inf),
        [method_class(name) for name in methods if name != "source"],
    )
    source = convert(net, "source", seed=seed, **conversion).to(resolve_device(device))
    contest = Contest.open(source, train, val, ood or {}, target, groups, views, max_cost or math.inf)
    if source.fitted.untrained_head:
        contest.fit_probe(progress)
        classes = [method_class("lora-ensemble")] if methods is ORDER else classes
    contest.add_baselines()
    settings: dict[str, Any] = {"epochs": epochs, "augment": augment, "seed": seed, "progress": progress}
    settings |= {"target": target, "device": source.device}
    baseline = contest.entries[contest.baseline]
    screen = Screen(source, contest.train, contest.calibration, baseline) if methods is ORDER else None
    for cls in classes:
        try:
            if (left := distributed.agreed(deadline - time.monotonic())) <= 0:
                raise UQError("The time budget ran out before it started.")
            note(f"Trying {cls.name}.")
            options: dict[str, Any] = conversion | ({"partner": partner} if cls.name == "duo" else {})
            fresh = partial(_fresh, net, cls.name, seed=seed, **options)
            _try(contest, screen, cls.name, fresh, settings | {"budget": left})
        except FallbackError:
            raise
        except Exception as error:  # One method's failure must not cost the user all the others.
            contest.failures[cls.name] = (
                error.cause if isinstance(error, UQError) else f"{type(error).__name__}: {brief(error)}"
            )
    gc.collect()
    in_time = distributed.agreed(time.monotonic() < deadline)
    if screen is not None and in_time and (best := contest.best()) is not None and best.model is not None:
        contest.add_views(best.model)
    return contest.result(groups)


def _try(
    contest: Contest,
    screen: Screen | None,
    name: str,
    fresh: Callable[[], UncertainModel],
    settings: dict[str, Any],
) -> None:
    """Without a `screen`, the method is tried in full, and with views too."""
    model = fresh() if screen is None else screen.checked(name, fresh, contest.leader(), **settings)
    contest.add_method(model.to(contest.source.device), **settings)
    if screen is None:
        contest.add_views(model)


def _fresh(net: nn.Module, method: str, **options: Any) -> UncertainModel:
    # Graphs hold reference cycles, so the losers would otherwise stay in memory.
    gc.collect()
    return convert(net, method, **options)
