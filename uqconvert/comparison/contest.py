"""`compare`: try the methods on one network, and say which, if any, beats a temperature."""

import gc
import math
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from uqconvert import distributed
from uqconvert.conversion import convert
from uqconvert.data.base import Augment, Data
from uqconvert.errors import UQError, brief
from uqconvert.evaluation.calibration import fit_task
from uqconvert.evaluation.opening import Columns, open_training_data, open_unlabelled, require_labels
from uqconvert.evaluation.overlap import remember_training_data, warn_if_trained_on
from uqconvert.evaluation.results import Scored, score, without_nan
from uqconvert.hardware import resolve_device
from uqconvert.inference.model import UncertainModel
from uqconvert.inference.sampler import Request
from uqconvert.inference.state import unique_tensors
from uqconvert.inference.views import has_views
from uqconvert.messages import note
from uqconvert.methods import method_class
from uqconvert.options import check_range
from uqconvert.training.finetuning import finetune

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
    """The JSON that the command prints. `model` is the winner, or None if no method could be used."""

    model: UncertainModel | None = None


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
    deadline, classes = time.monotonic() + (budget or math.inf), [method_class(name) for name in methods]
    source = convert(net, "source", seed=seed, **conversion).to(resolve_device(device))
    if source.record.get("untrained_head"):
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
                target,
                settings | {"device": source.device, "budget": left},
            )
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
    rows: list[dict[str, Any]] = field(default_factory=list)
    scores: dict[str, Scored] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    best: tuple[dict[str, Any], UncertainModel] | None = None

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
        data = None if train is None else open_training_data(source, train, target=target)
        halves = require_labels(open_training_data(source, val, "val", target), "Comparing").hold_out(
            0.5, seed=0
        )
        others = {name: open_unlabelled(source, each) for name, each in ood.items()}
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
        for name in self._calibrated_forms(self.source):
            self._add(f"{name} + {self.source.task.calibration}", self.source, 0.0)
        self.source.method = replace(self.source.method, views=False)

    def add_method(self, model: UncertainModel, target: Columns, settings: dict[str, Any]) -> None:
        open_training_data(model, self.train or self.calibration, target=target)
        started, recipe = time.monotonic(), model.method.recipe_for(model)
        if recipe.epochs or settings["epochs"] or not recipe.trains:
            finetune(model, self.train, **settings)
        model.method.tune(model, self.calibration)
        seconds = time.monotonic() - started
        for name in self._calibrated_forms(model):
            row = self._add(name, model, seconds)
            if row["cost"] <= self.max_cost and row["nll"] < (self.best[0]["nll"] if self.best else math.inf):
                self.best = row, model

    def _calibrated_forms(self, model: UncertainModel) -> Iterator[str]:
        for views in (False, True) if self.views else (False,):
            model.method = replace(model.method, views=views)
            fit_task(model, self.calibration)
            yield model.method.title

    def _add(self, name: str, model: UncertainModel, seconds: float) -> dict[str, Any]:
        self.scores[name] = score(model, self.selection, self.ood)
        size = sum(tensor.nbytes for tensor in unique_tensors(model).values())
        facts = {
            "fine_tune_seconds": seconds,
            "cost": self._cost(model),
            "megabytes": size / 1e6,
            "views": model.method.views,
        }
        self.rows.append({"name": name, **facts, **self.scores[name].to_json()})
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
                lambda: model.task.combine(model.draws(inputs, Request())).epistemic,
            ):
                run().cpu()
                times.append(time.perf_counter())
            ratios.append((times[2] - times[1]) / (times[1] - times[0]))
        return distributed.agreed(statistics.median(ratios[1:]))

    def result(self) -> Comparison:
        ranked = sorted(self.rows, key=lambda row: row["nll"] if math.isfinite(row["nll"]) else math.inf)
        result = Comparison(
            task=self.source.task.name,
            examples=self.selection.size,
            rows=ranked,
            failed=self.failures,
            winner=None,
        )
        verdict = "No method could be used within the limits."
        if self.best is not None:
            row, model = self.best
            model.method = replace(model.method, views=row["views"])
            fit_task(model, self.calibration)
            result.model, result["winner"] = model, row["name"]
            result["difference"] = self.scores[row["name"]].minus(self.scores[self.baseline])
            verdict = self._verdict(row, result["difference"]["nll"])
        result.update(without_nan({**result, "verdict": verdict}))
        return result

    def _beats_baseline(self, row: dict[str, Any]) -> bool:
        return self.scores[row["name"]].minus(self.scores[self.baseline])["nll"]["high"] < 0

    def _verdict(self, row: dict[str, Any], gap: dict[str, float]) -> str:
        figures = f"NLL {gap['difference']:+.3f}, 95% interval {gap['low']:+.3f} to {gap['high']:+.3f}"
        if not gap["high"] < 0:
            better = [
                each["name"] for each in self.rows if each["nll"] < row["nll"] and self._beats_baseline(each)
            ]
            if better:
                return (
                    f"No method within the cost limit beats {self.baseline}; the best is {row['name']} ({figures}). "
                    f"These rows do, but cost more or convert nothing: {'; '.join(better)}."
                )
            return (
                f"Nothing beats {self.baseline}. The best method is {row['name']} ({figures}). "
                "Ship it only if you need its epistemic uncertainty."
            )
        verdict = f"{row['name']} beats {self.baseline} ({figures}), at {row['cost']:.1f} times the cost."
        plain_views = f"source + views + {self.source.task.calibration}"
        if row["views"] and not self.scores[row["name"]].minus(self.scores[plain_views])["nll"]["high"] < 0:
            verdict += f" The gain is that of the views: it does not beat {plain_views}."
        return verdict
