"""Fit the OOD detector on a model's features."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uqconvert.calibration.padding import without_padding
from uqconvert.data.base import Data
from uqconvert.data.tensors import NotFinite
from uqconvert.decisions.detectors.base import Detector, budget_for
from uqconvert.decisions.detectors.pooling import FEWEST_POOLED
from uqconvert.decisions.detectors.registry import FittedDetector, best_detector, detector_named
from uqconvert.decisions.scores import HEAD, Scores
from uqconvert.engine.graph.features import FeatureSite, choose_features
from uqconvert.engine.graph.survey import survey
from uqconvert.engine.sampler import Sampler
from uqconvert.engine.weights import unique_tensors
from uqconvert.errors import UQError
from uqconvert.messages import note, warn
from uqconvert.model.deciding import PIXELS
from uqconvert.model.loop import Replay, some_of
from uqconvert.model.opening import open_for, open_unlabelled
from uqconvert.model.predictor import Predictor
from uqconvert.tasks.measures import pixel_sample

# Without training data, this share of the tuning split is kept from the fit, to give the detector's p-values.
_REFERENCE_SHARE = 0.3
_FEWEST_TO_FIT, _FEWEST_FOR_REFERENCE = 7, 2
_PIXELS_PER_IMAGE = 256
# Choosing a detector holds the features of this many in-distribution examples and outliers in memory.
_MOST_COMPARED = 2048


class Detection(NamedTuple):
    """The OOD detector's name, its in-distribution data, and outliers to choose it by."""

    detector: str = "auto"
    train: Any = None
    outliers: Any = None

    def check(self, false_alarm: float | None) -> None:
        detector_named(self.detector)
        if false_alarm is None and (
            self.train is not None or self.outliers is not None or self.detector != "auto"
        ):
            raise UQError(
                "train, detector and outliers set up the OOD detector, but false_alarm=None switches it off.",
                "Leave out one or the other.",
            )
        if self.outliers is not None and self.detector != "auto":
            raise UQError(
                "Both outliers and detector were given, but outliers are only used to choose a detector.",
                "Leave out one or the other.",
            )

    def opened(self, model: Predictor[Sampler], ids: tuple[str, ...] = ()) -> "Detection":
        """With its data opened. The folders of `train` need not be the model's classes, and it may have the columns `ids`."""
        try:
            train = None if self.train is None else open_for(model, self.train, ids=ids)
        except NotFinite:
            raise
        except UQError as error:
            train = open_unlabelled(model, self.train, ids=ids)
            note(f"The detector learns without labels. {error.cause}")
        outliers = None if self.outliers is None else open_unlabelled(model, self.outliers, "outliers")
        return Detection(self.detector, train, outliers)

    def sites(self, model: Predictor[Sampler], data: Data | None = None) -> "Sites":
        """The features that its fit reads. Outliers may choose any detector, so they need all. `data` shows the padding."""
        detector = detector_named(self.detector)
        if self.outliers is None and not detector.reads([HEAD]):
            return (), None
        sites, pixel_site = feature_sites(model)
        sites = sites if data is None else without_padding(model, sites, data)
        return _read_by(detector, sites, pixel_site) if self.outliers is None else (sites, pixel_site)


Sites = tuple[tuple[FeatureSite, ...], FeatureSite | None]


def feature_sites(model: Predictor[Sampler]) -> Sites:
    """All the features that the network offers, and the one for a map of scores."""
    if model.task.has_own_features or (net := model.sampler.feature_net()) is None:
        return (), None
    with torch.no_grad(), model.evaluating():
        found = survey(net, model.probe_inputs())
        sites = choose_features(found) + model.sampler.partner_features()
        head = next((site for site in sites if site.name == HEAD and model.task.scores_pixels), None)
        shapes = {site.path: site.input_shape or () for site in found.sites if site.call is None}
        is_map = (
            head is not None and len(shapes[head.path]) == model.sampler.centre(model.probe_inputs()).ndim
        )
    return sites, head if is_map else None


def _read_by(detector: Detector, offered: Sequence[FeatureSite], pixel_site: FeatureSite | None) -> Sites:
    names = detector.reads([site.name for site in offered])
    return tuple(site for site in offered if site.name in names), pixel_site if HEAD in names else None


def fit_detector(detection: Detection, tuning: Replay, false_alarm: float) -> tuple[FittedDetector, Sites]:
    """The detector, and the features that it reads. It learns from `detection.train`, or else from a part of `tuning`."""
    model, size, detector = tuning.model, tuning.data.size or 0, detector_named(detection.detector)
    learns_from, fitted_on, kept_from_fit = tuning, None, None
    if detection.train is not None:
        # The classes that a fit needs cost one pass without noise, whatever the method.
        request, title = replace(tuning.request, noise=False), "Fitting the detector" * bool(tuning.title)
        learns_from = Replay(model, detection.train, request, tuning.sites, tuning.pixel_site, title, room=0)
    elif size >= _FEWEST_TO_FIT:
        fitted_on = ~(kept_from_fit := tuning.data.held_out(_reference_share(size), seed=0))
    train, reference = partial(_scores_of, learns_from, fitted_on), partial(_scores_of, tuning, kept_from_fit)
    budget = budget_for(sum(tensor.nbytes for tensor in unique_tensors(model.sampler).values()))
    budget //= 1 if tuning.pixel_site is None else 2
    if detection.outliers is None:
        state = detector.standardised(detector.fit(train(), budget), reference())
    else:
        every = torch.ones(size, dtype=torch.bool) if kept_from_fit is None else kept_from_fit
        few = every & (
            torch.rand(size, generator=torch.Generator().manual_seed(0)) * every.sum() < _MOST_COMPARED
        )
        outliers = Replay(
            model, some_of(detection.outliers, _MOST_COMPARED), tuning.request, tuning.sites, room=0
        )
        detector, state = best_detector(
            train, list(_scores_of(tuning, few)), list(_scores_of(outliers)), budget, false_alarm
        )
    has_features = tuning.sites or model.task.has_own_features
    if detector.name == "auto" and has_features and not any(key.endswith(".centres") for key in state):
        warn(
            f"The flag reads only the prediction, since the detector has under {FEWEST_POOLED} distinct examples to learn "
            "from, and statistics of so few would show them. Pass more as train (--train); they need no labels."
        )
    sites = _read_by(detector, tuning.sites, tuning.pixel_site)
    pixels = (
        {} if sites[1] is None else detector.standardised(detector.fit(train(True), budget), reference(True))
    )
    return FittedDetector(detector.name, state, pixels), sites


def _reference_share(examples: int) -> float:
    """Less than usual, where that leaves the fit just enough examples to pool."""
    spare = examples - FEWEST_POOLED
    return min(_REFERENCE_SHARE, spare / examples) if spare >= _FEWEST_FOR_REFERENCE else _REFERENCE_SHARE


def _scores_of(outputs: Replay, wanted: Tensor | None = None, by_pixel: bool = False) -> Iterator[Scores]:
    """The scores of the examples at the `wanted` positions, by default all, or those of a sample of their pixels."""
    task = outputs.model.task
    for output in outputs:
        rows = (
            torch.ones(len(output.positions)) if wanted is None else wanted[list(output.positions)]
        ).nonzero()[:, 0]
        if not len(rows):
            continue
        prediction = output.predicted(task)
        if not by_pixel:
            yield output.scores(task, prediction).rows(rows)
            continue
        pixels = task.pixel_scores(prediction, output.feature_values[PIXELS], output.targets)
        assert pixels.group is not None
        own = torch.isin(pixels.group.cpu(), rows).nonzero()[:, 0]
        yield pixels.rows(own[pixel_sample(len(own), _PIXELS_PER_IMAGE * len(rows))])
