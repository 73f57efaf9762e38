"""Detectors by name: their table, a fitted one, and the choice among them by outliers."""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from uqconvert.decisions.detectors.base import Detector, Scorer, State, StreamingDetector
from uqconvert.decisions.detectors.fusion import Auto
from uqconvert.decisions.detectors.mahalanobis import EarlyFeatures, Mahalanobis, RelativeMahalanobis
from uqconvert.decisions.detectors.neighbours import NearestNeighbours
from uqconvert.decisions.detectors.outputs import Entropy, Gen
from uqconvert.decisions.scores import Scores
from uqconvert.errors import UQError
from uqconvert.messages import note
from uqconvert.metrics import auroc

_Class = TypeVar("_Class", bound=type[Detector])

_BUILT_IN = (Auto, Entropy, Gen, Mahalanobis, RelativeMahalanobis, NearestNeighbours, EarlyFeatures)
_DETECTORS: dict[str, type[Detector]] = {cls.name: cls for cls in _BUILT_IN}
Batches = Callable[[], Iterable[Scores]]


def detector_names() -> tuple[str, ...]:
    return tuple(_DETECTORS)


def detector_named(name: str) -> Detector:
    if not isinstance(name, str) or name not in _DETECTORS:
        raise UQError(
            f"There is no detector {name!r}.",
            f"Use one of: {', '.join(_DETECTORS)}. For one of your own, call register_detector first.",
        )
    return _DETECTORS[name]()


def holds_examples_unasked(name: str, state: State) -> bool:
    """Whether a state from a file of format 2 may give single examples back, though its detector is not `knn`.

    That is so of a bank in `auto`, and of Gaussians that were fitted with no limit on how few examples they pool.
    """
    if detector_named(name).keeps_examples or name not in (cls.name for cls in _BUILT_IN):
        return False
    return any(
        key.endswith("bank")
        or (key.endswith("directions") and key.replace("directions", "pooled") not in state)
        for key in state
    )


def register_detector(cls: _Class) -> _Class:
    """Make a detector known by its `name`, to `calibrate` and to `load`. It can decorate the class."""
    if not (isinstance(cls, type) and issubclass(cls, Detector)) or inspect.isabstract(cls):
        raise UQError(f"{cls!r} is not a detector class.", "Subclass Detector, and give it a score method.")
    name = getattr(cls, "name", None)
    if not isinstance(name, str) or not name:
        raise UQError(f"The detector {cls.__name__} has no name.", "Give the class one, as name = 'mine'.")
    if name in _DETECTORS:
        raise UQError(f"There is already a detector '{name}'.", f"Give {cls.__name__} another name.")
    try:
        inspect.signature(cls).bind()
    except TypeError as error:
        raise UQError(
            f"The detector '{name}' cannot be built from its name alone.", "Give each field a default."
        ) from error
    _DETECTORS[name] = cls
    return cls


@dataclass(frozen=True, eq=False)
class FittedDetector:
    """`pixel_state` is for a segmentation's map of scores."""

    name: str
    state: State = field(default_factory=dict)
    pixel_state: State = field(default_factory=dict)
    # Each holds its state on a device, widened from the half precision that keeps the file small.
    _scorers: dict[tuple[bool, torch.device], Scorer] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        detector_named(self.name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_scorers": {}}

    def score(self, scores: Scores, by_pixel: bool = False) -> Tensor:
        """The OOD score of each row. It is infinite where it cannot be computed."""
        device = scores.uncertainty.device
        with torch.autocast(device.type, enabled=False):
            if (by_pixel, device) not in self._scorers:
                with torch.inference_mode(False):
                    state = {
                        name: t.to(device, torch.float32 if t.is_floating_point() else None)
                        for name, t in (self.pixel_state if by_pixel else self.state).items()
                    }
                    self._scorers[by_pixel, device] = detector_named(self.name).scorer(state)
            found = self._scorers[by_pixel, device](scores).float()
        return found.masked_fill(found.isnan(), math.inf)


def best_detector(
    train: Batches,
    reference: Sequence[Scores],
    outliers: Sequence[Scores],
    budget_bytes: int,
    false_alarm: float = 0.05,
) -> tuple[Detector, State]:
    """Fit every detector that suits the task and stores no examples, and return the one that catches most outliers.

    The built-in detectors share one call of `train`. `reference` is other familiar data, which must not set
    the bound afterwards. The AUROC breaks a tie, and `auto` wins one that remains.
    """
    for name, batches in (("familiar examples", reference), ("outliers", outliers)):
        if not any(len(observation.uncertainty) for observation in batches):
            raise UQError(f"There are no {name} to choose a detector with.", "Pass some.")
    detectors = [each for each in map(detector_named, detector_names()) if not each.keeps_examples]
    fitters = {d.name: d.fitter(budget_bytes) for d in detectors if isinstance(d, StreamingDetector)}
    if not reference[0].features:
        detectors, fitters = [d for d in detectors if d.name not in fitters], {}
    for observation in train():
        for fitter in fitters.values():
            fitter.add(observation)
    fitted = []
    for detector in detectors:
        try:
            name = detector.name
            state = (
                fitters.pop(name).state()
                if name in fitters
                else detector.fit(_when_read(train), budget_bytes)
            )
            state = detector.standardised(state, reference)
            familiar, unfamiliar = (_scores(detector, state, each) for each in (reference, outliers))
        except UQError as error:
            if name == "auto":
                raise
            note(f"Left out: {error.cause}")
            continue
        fitted.append((_merit(familiar, unfamiliar, false_alarm), detector, state))
    (caught, _), detector, state = max(fitted, key=lambda each: each[0])
    note(f"Chose the detector '{detector.name}', which catches {caught:.0%} of the given outliers.")
    return detector, state


def _when_read(batches: Batches) -> Iterable[Scores]:
    """A detector that learns nothing starts no pass."""
    yield from batches()


def _scores(detector: Detector, state: State, batches: Sequence[Scores]) -> Tensor:
    state = {key: tensor.to(batches[0].uncertainty.device) for key, tensor in state.items()}
    scores = torch.cat(list(map(detector.scorer(state), batches))).cpu()
    return scores.nan_to_num(torch.finfo(scores.dtype).max)


def _merit(familiar: Tensor, unfamiliar: Tensor, false_alarm: float) -> tuple[float, float]:
    bound = familiar.kthvalue(len(familiar) - int(false_alarm * len(familiar))).values
    is_outlier = torch.arange(len(familiar) + len(unfamiliar)) >= len(familiar)
    return (unfamiliar > bound).double().mean().item(), auroc(torch.cat([familiar, unfamiliar]), is_outlier)
