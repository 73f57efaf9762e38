"""Fit and score the models that `compare` ranks."""

import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from uqconvert import distributed
from uqconvert.calibration.pipeline import fit
from uqconvert.calibration.temperature import calibrate_task
from uqconvert.data.base import Data
from uqconvert.engine.sampler import Sampler
from uqconvert.engine.trunk_cache import using
from uqconvert.engine.view import View
from uqconvert.engine.views import has_views
from uqconvert.engine.weights import unique_tensors
from uqconvert.errors import UQError
from uqconvert.evaluation.halves import halves_of
from uqconvert.evaluation.results import Ranking
from uqconvert.evaluation.scored import score
from uqconvert.evaluation.verdicts import Entry, verdict_on, winner_among
from uqconvert.messages import note
from uqconvert.model.groups import Groups, as_recorded, columns_named, without_groups_of
from uqconvert.model.loop import inputs_of, some_of
from uqconvert.model.opening import Columns, learn_schema, open_unlabelled, require_labels
from uqconvert.model.overlap import remember, seen_by
from uqconvert.model.predictor import Predictor
from uqconvert.model.state import CHOSEN_ON
from uqconvert.model.uncertain import UncertainModel
from uqconvert.training.probing import EXAMPLES_FOR_PROBE, classifies_whole_inputs, fit_head

_TIMED_BATCH, _TIMINGS = 8, 3


class Comparison(dict[str, Any]):
    """The JSON that the command prints. `model` is the winner, which is the source if nothing beats it.

    `best_method` is the best converted model, for those who need its epistemic uncertainty.
    """

    model: UncertainModel | None = None
    best_method: UncertainModel | None = None


@dataclass
class Contest:
    source: UncertainModel
    train: Data | None
    calibration: Data
    selection: Data
    groups: Groups | None
    ood: Mapping[str, Data]
    views: bool
    max_cost: float
    entries: dict[str, Entry] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    # They are chosen once, on the source.
    chosen_views: tuple[View, ...] | None = None

    @classmethod
    def open(
        cls,
        source: UncertainModel,
        train: Any,
        val: Any,
        ood: Mapping[str, Any],
        target: Columns,
        groups: Any,
        views: bool,
        max_cost: float,
    ) -> "Contest":
        ids = columns_named(groups)
        data = None if train is None else learn_schema(source, train, "train", target, ids)
        val = require_labels(learn_schema(source, val, "val", target, ids), "Comparing")
        halves = halves_of(without_groups_of(data, val, groups), groups, seen_by(source, trained_on=data))
        if data is not None:
            remember(source, data)
        others = {name: open_unlabelled(source, each, name) for name, each in ood.items()}
        return cls(source, data, *halves, others, views and has_views(source.probe_inputs()), max_cost)

    @property
    def baseline(self) -> str:
        return f"source + {self.source.task.calibration}"

    def fit_probe(self, progress: bool) -> None:
        """A backbone has no classes of its own, so a linear probe stands for the source."""
        source, remedy = self.source, "Run lora-ensemble by itself, which trains the head."
        if not classifies_whole_inputs(source):
            raise UQError(f"compare cannot fit a new head for {source.task.name}.", remedy)
        if self.train is None:
            raise UQError("A new head can only learn from labels.", "Pass labelled training data.")
        data = some_of(require_labels(self.train, "A new head"), EXAMPLES_FOR_PROBE)
        note("The classes are new, so the source is a linear probe on the network's frozen features.")
        fit_head(source, inputs_of(source, data, "Reading the features" * progress), remedy)
        source.update(fit=replace(source.fitted, untrained_head=False))

    def add_baselines(self) -> None:
        self._add("source", self.source, can_win=False)
        calibrate_task(self.source, self.calibration)
        self._add(self.baseline, self.source)
        self.add_views(self.source)

    def add_method(self, model: UncertainModel, **settings: Any) -> None:
        started = time.monotonic()
        fit(model, self.train, self.calibration, **settings)
        self._add(model.title, model, time.monotonic() - started)
        if (partner := model.partner_model()) is not None:
            self._add(partner.title, partner)

    def add_views(self, model: UncertainModel) -> None:
        if not self.views or not model.task.has_likelihood:
            return
        calibrate_task(form := model.with_views(True), self.calibration, views=self.chosen_views)
        self.chosen_views = form.request().views
        name = f"{form.title} + {form.task.calibration}" if model is self.source else form.title
        self._add(name, form, self.entries[model.title].row.named["fine_tune_seconds"])

    def _add(self, name: str, model: Predictor[Sampler], seconds: float = 0.0, can_win: bool = True) -> None:
        scored, cost = score(model, self.selection, self.ood, groups=self.groups), self._cost(model)
        size = sum(tensor.nbytes for tensor in unique_tensors(model).values())
        row = scored.metrics(
            name=name, views=model.views, fine_tune_seconds=seconds, cost=cost, megabytes=size / 1e6
        )
        row = row if model.has_epistemic else row.without_epistemic()
        can_win = can_win and (cost <= self.max_cost or name == self.baseline)
        self.entries[name] = Entry(
            row, scored, model if can_win and isinstance(model, UncertainModel) else None
        )
        # One that is both worse and dearer than another would only take memory.
        methods = self._methods()
        for each in methods:
            if any(other.nll < each.nll and other.cost <= each.cost for other in methods):
                each.model = None

    def _methods(self) -> list[Entry]:
        return [each for each in self.entries.values() if each.model is not None and not each.row.is_baseline]

    def best(self) -> Entry | None:
        return min(self._methods(), key=lambda each: each.nll, default=None)

    def leader(self) -> Entry:
        """Without views, which any method could still add."""
        plain = (each for each in self.entries.values() if each.model is not None and not each.row.views)
        return min(plain, key=lambda each: each.nll)

    @torch.no_grad()
    @using(None)
    def _cost(self, model: Predictor[Sampler]) -> float:
        """The time of a prediction, in eager passes of the source."""
        source = self.source
        inputs = replace(source.probe_inputs().resized(_TIMED_BATCH), preprocessing=source.preprocessing)
        ratios = []
        for _ in range(_TIMINGS + 1):
            times = [time.perf_counter()]
            for run in (
                lambda: (
                    source.sampler.centre(inputs)
                    if source.task.has_likelihood
                    else source.task.uncertainty(source.predict(inputs))
                ),
                lambda: model.task.combine(model.draws(inputs, model.request())).epistemic,
            ):
                run().cpu()
                times.append(time.perf_counter())
            ratios.append((times[2] - times[1]) / (times[1] - times[0]))
        return distributed.agreed(statistics.median(ratios[1:]))

    def result(self, groups: Any) -> Comparison:
        """The models that it holds record `groups`, so that a later calibration keeps them."""
        entries, baseline, best = list(self.entries.values()), self.entries[self.baseline], self.best()
        winner = winner_among(entries, baseline)
        ranking = Ranking(
            architecture=self.source.origin.architecture.describe(),
            task=self.source.task.name,
            examples=self.selection.size,
            rows=[each.row for each in sorted(entries, key=lambda each: each.nll)],
            failed=self.failures,
            winner=winner.name,
            best_method=None if best is None else best.name,
            difference=None if best is None else best.minus(baseline),
            verdict=verdict_on(best, winner, baseline, entries),
        )
        result = Comparison(ranking.to_json())
        result.model, result.best_method = winner.model, None if best is None else best.model
        for model in {result.model, result.best_method}:
            if model is not None:
                remember(model, self.selection, CHOSEN_ON)
                if (calibration := model.calibration) is not None:
                    model.update(calibration=replace(calibration, groups=as_recorded(groups)))
        return result
