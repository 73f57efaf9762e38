"""`compare`: try the methods on one network, and say which, if any, beats a temperature."""

import gc
import math
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from uqconvert import distributed
from uqconvert.conversion import convert
from uqconvert.data.base import Augment, Data
from uqconvert.errors import FallbackError, UQError, brief
from uqconvert.evaluation.opening import Columns, open_unlabelled, require_labels
from uqconvert.evaluation.results import Gap, Ranking, Scores
from uqconvert.evaluation.scored import Scored, score
from uqconvert.fitting.calibrating import calibrate_task
from uqconvert.fitting.overlap import remember_training_data, warn_if_trained_on
from uqconvert.fitting.pipeline import fit
from uqconvert.fitting.schema import learn_schema
from uqconvert.hardware import resolve_device
from uqconvert.inference.sampler import Request
from uqconvert.inference.views import has_views
from uqconvert.inference.weights import unique_tensors
from uqconvert.messages import note
from uqconvert.methods import method_class
from uqconvert.model import UncertainModel
from uqconvert.options import check_range

# The quickest to fit come first, so that a small budget still gives some answer.
ORDER = (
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
_TIMED_BATCH, _TIMINGS = 8, 3


class Comparison(dict[str, Any]):
    """The JSON that the command prints. `model` is the winner, which is the source if nothing beats it.

    `best_method` is the best converted model, for those who need its epistemic uncertainty.
    """

    model: UncertainModel | None = None
    best_method: UncertainModel | None = None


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
    **conversion: Any,
) -> Comparison:
    """Half of `val` calibrates each model, and NLL on the other half ranks them. `ood` never selects.

    No method starts or trains after `budget` seconds. One that costs more than `max_cost` passes of the
    source cannot win. With `views`, image models are also tried with them. `conversion` goes to `convert`.
    """
    for name, value in (("budget", budget), ("max_cost", max_cost)):
        if value is not None:
            check_range(name, value, above=0)
    deadline, classes = (
        time.monotonic() + (budget or math.inf),
        [method_class(name) for name in methods if name != "source"],
    )
    source = convert(net, "source", seed=seed, **conversion).to(resolve_device(device))
    if source.fitted.untrained_head:
        raise UQError(
            "compare needs a source that is trained for these classes.", "Fine-tune its new head first."
        )
    contest = _Contest.open(source, train, val, ood or {}, target, views, max_cost or math.inf)
    contest.warn_of_overlap()
    contest.add_baselines()
    settings: dict[str, Any] = {"epochs": epochs, "augment": augment, "seed": seed, "progress": progress}
    for cls in classes:
        try:
            if (left := distributed.agreed(deadline - time.monotonic())) <= 0:
                raise UQError("The time budget ran out before it started.")
            note(f"Trying {cls.name}.")
            contest.add_method(
                convert(net, cls.name, seed=seed, **conversion).to(source.device),
                target=target,
                device=source.device,
                budget=left,
                **settings,
            )
        except FallbackError:
            raise
        except Exception as error:  # One method's failure must not cost the user all the others.
            contest.failures[cls.name] = (
                error.cause if isinstance(error, UQError) else f"{type(error).__name__}: {brief(error)}"
            )
        # Graphs hold reference cycles, so the losers would otherwise stay in memory.
        gc.collect()
    return contest.result()


@dataclass
class _Contest:
    source: UncertainModel
    train: Data | None
    calibration: Data
    selection: Data
    ood: Mapping[str, Data]
    views: bool
    max_cost: float
    rows: list[Scores] = field(default_factory=list)
    scored: dict[str, Scored] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    sources: list[tuple[Scores, UncertainModel]] = field(default_factory=list)
    best: tuple[Scores, UncertainModel] | None = None

    @classmethod
    def open(
        cls,
        source: UncertainModel,
        train: Any,
        val: Any,
        ood: Mapping[str, Any],
        target: Columns,
        views: bool,
        max_cost: float,
    ) -> "_Contest":
        data = None if train is None else learn_schema(source, train, target=target)
        halves = require_labels(learn_schema(source, val, "val", target), "Comparing").hold_out(0.5, seed=0)
        others = {name: open_unlabelled(source, each, name) for name, each in ood.items()}
        return cls(source, data, *halves, others, views and has_views(source.probe_inputs()), max_cost)

    @property
    def baseline(self) -> str:
        return f"source + {self.source.task.calibration}"

    def warn_of_overlap(self) -> None:
        if self.train is not None:
            remember_training_data(self.source, self.train)
            warn_if_trained_on(self.source, self.calibration)

    def add_baselines(self) -> None:
        self._add("source", self.source, 0.0)
        calibrate_task(self.source, self.calibration)
        for form in self._forms(self.source):
            self.sources.append((self._add(f"{form.title} + {form.task.calibration}", form, 0.0), form))

    def add_method(self, model: UncertainModel, **settings: Any) -> None:
        started = time.monotonic()
        fit(model, self.train, self.calibration, **settings)
        seconds = time.monotonic() - started
        for form in self._forms(model):
            row = self._add(form.title, form, seconds)
            if row.named["cost"] <= self.max_cost and _nll(row) < (
                _nll(self.best[0]) if self.best else math.inf
            ):
                self.best = row, form

    def _forms(self, model: UncertainModel) -> Iterator[UncertainModel]:
        """The calibrated model, and then the same with views."""
        yield model
        if self.views:
            calibrate_task(form := model.with_views(True), self.calibration)
            yield form

    def _add(self, name: str, model: UncertainModel, seconds: float) -> Scores:
        self.scored[name] = score(model, self.selection, self.ood)
        size = sum(tensor.nbytes for tensor in unique_tensors(model).values())
        costs = {"fine_tune_seconds": seconds, "cost": self._cost(model), "megabytes": size / 1e6}
        self.rows.append(self.scored[name].scores(name=name, views=model.views, **costs))
        return self.rows[-1]

    @torch.no_grad()
    def _cost(self, model: UncertainModel) -> float:
        """The time of a prediction, in eager passes of the source."""
        inputs = self.source.probe_inputs().resized(_TIMED_BATCH)
        ratios = []
        for _ in range(_TIMINGS + 1):
            times = [time.perf_counter()]
            for run in (
                lambda: self.source.sampler.centre(inputs),
                lambda: model.task.likelihood.combine(model.draws(inputs, Request())).epistemic,
            ):
                run().cpu()
                times.append(time.perf_counter())
            ratios.append((times[2] - times[1]) / (times[1] - times[0]))
        return distributed.agreed(statistics.median(ratios[1:]))

    def result(self) -> Comparison:
        row, model = self._winner()
        found: dict[str, Any] = {"best_method": None, "verdict": "No method could be used within the limits."}
        if self.best is not None:
            best = self.best[0]
            difference = self.scored[best.name].minus(self.scored[self.baseline])
            found = {
                "best_method": best.name,
                "difference": difference,
                "verdict": self._verdict(best, difference.named["nll"]),
            }
        if row.is_baseline:
            found["verdict"] += f" The winner is {row.name}."
        ranking = Ranking(
            architecture=self.source.origin.architecture.describe(),
            task=self.source.task.name,
            examples=self.selection.size,
            rows=sorted(self.rows, key=_nll),
            failed=self.failures,
            winner=row.name,
            **found,
        )
        result = Comparison(ranking.to_json())
        result.model, result.best_method = model, None if self.best is None else self.best[1]
        return result

    def _winner(self) -> tuple[Scores, UncertainModel]:
        """The calibrated source, unless the best method, or else the source with views, clearly beats it."""
        rivals = [*([self.best] if self.best else []), *self.sources[1:]]
        better = (
            each
            for each in rivals
            if each[0].named["cost"] <= self.max_cost and self._beats(each[0], self.baseline)
        )
        return next(better, self.sources[0])

    def _beats(self, row: Scores, other: str) -> bool:
        return self.scored[row.name].minus(self.scored[other]).named["nll"].high < 0

    def _verdict(self, row: Scores, gap: Gap) -> str:
        figures = f"NLL {gap.difference:+.3f}, 95% interval {gap.low:+.3f} to {gap.high:+.3f}"
        if not gap.high < 0:
            better = [
                each.name for each in self.rows if _nll(each) < _nll(row) and self._beats(each, self.baseline)
            ]
            if better:
                return (
                    f"No method within the cost limit beats {self.baseline}; the best is {row.name} ({figures}). "
                    f"These rows do, but cost more or convert nothing: {'; '.join(better)}."
                )
            return (
                f"Nothing beats {self.baseline}. The best method is {row.name} ({figures}). "
                "Use it only if you need its epistemic uncertainty."
            )
        verdict = f"{row.name} beats {self.baseline} ({figures}), at {row.named['cost']:.1f} times the cost."
        plain_views = f"source + views + {self.source.task.calibration}"
        if row.views and not self._beats(row, plain_views):
            verdict += f" The gain is that of the views: it does not beat {plain_views}."
        return verdict


def _nll(row: Scores) -> float:
    return row.named["nll"] if math.isfinite(row.named["nll"]) else math.inf
