"""Score every detector, ours and pytorch-ood's, on features from one shared pass of the network."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import uqconvert as uq
from benchmarks.cases.camvid import CLASSES, SIZE
from benchmarks.cases.training import IGNORED
from benchmarks.harness.optional import installed
from benchmarks.quality.ood.sets import Case
from uqconvert.calibration.detection import feature_sites
from uqconvert.data.base import held_out
from uqconvert.decisions.detectors.base import budget_for
from uqconvert.decisions.detectors.registry import detector_named, detector_names
from uqconvert.decisions.scores import HEAD
from uqconvert.extend import Scores
from uqconvert.model.deciding import PIXELS, Output
from uqconvert.model.loop import each_batch
from uqconvert.model.opening import open_for

# The segmenter's head works at a quarter of the image's size. Its pixels are the ones that are scored.
GRID, UNSEEN = (SIZE[0] // 4, SIZE[1] // 4), "unseen pixels"
PEER = "pytorch-ood "
Scorers = Iterator[tuple[str, Callable[[Scores], Tensor]]]


def pixel_sets(name: str, pixels: Scores, masks: Tensor, first_image: int) -> dict[str, Scores]:
    """Every 23rd familiar pixel of a batch and, in the test set, all unseen ones."""
    labels = F.interpolate(masks[:, None].float(), GRID, mode="nearest-exact").flatten().long()
    pixels = replace(pixels, labels=labels, group=pixels.group + first_image)
    sets = {name: pixels.rows((labels < CLASSES).nonzero()[::23, 0])}
    if name == "test":
        sets[UNSEEN] = pixels.rows(((labels >= CLASSES) & (labels != IGNORED)).nonzero()[:, 0])
    return sets


def extracted(case: Case) -> dict[str, Any]:
    """What a detector sees of each set after a temperature, the head's weights, and the model's size in bytes."""
    model = uq.calibrate(case.model, case.sets["val"], coverage=None, false_alarm=None)
    (sites, pixel_site), task, parts = feature_sites(model), model.task, dict[str, list[Scores]]()

    def seen(output: Output) -> Scores:
        prediction = output.predicted(task)
        if pixel_site is not None:
            return task.pixel_scores(prediction, output.feature_values[PIXELS], None)
        found = output.scores(task, prediction)
        return Scores(found.features, found.log_probs, found.uncertainty, found.labels)

    for name, data in case.sets.items():
        if pixel_site is None:
            parts[name] = list(each_batch(model, open_for(model, data), seen, sites=sites))
            continue
        # The masks hold classes that the model lacks, so it is given the images alone.
        for number, (x, masks) in enumerate(data):
            (pixels,) = each_batch(model, open_for(model, [x]), seen, pixel_site=pixel_site)
            for key, each in pixel_sets(name, pixels, masks, number * len(data[0][0])).items():
                parts.setdefault(key, []).append(each)
    head = model.sampler.feature_net().get_submodule(next(site.path for site in sites if site.name == HEAD))
    return {
        "sets": {name: vars(Scores.joined(each)) for name, each in parts.items()},
        "head": (head.weight.detach().flatten(1), head.bias.detach()),
        "bytes": sum(tensor.nbytes for tensor in model.state_dict().values()),
    }


def our_scorers(train: Scores, val: Scores, model_bytes: int) -> Scorers:
    """Each detector that can be fitted. As in `calibrate`, half of the validation examples give the p-values."""
    examples = torch.arange(len(val)) if val.group is None else val.group
    reference = val.rows((~held_out(int(examples.max()) + 1, 1 / 2, seed=0))[examples].nonzero()[:, 0])
    budget = budget_for(model_bytes) // (1 if val.group is None else 2)
    for detector in map(detector_named, detector_names()):
        try:
            score = detector.scorer(detector.standardised(detector.fit([train], budget), [reference]))
            score(reference)
        except uq.UQError:
            continue
        yield detector.name, score


def peer_scorers(train: Scores, weight: Tensor, bias: Tensor) -> Scorers:
    """At their defaults, on the head's input. ViM has none for its dimension, and gets half of the width."""
    if train.log_probs is None or (peers := installed("pytorch_ood.detector")) is None:
        return
    features, labels = train.features[HEAD], train.classes().unique(return_inverse=True)[1]
    if labels.bincount().max() == 1:  # Mahalanobis would have a covariance of zero.
        labels = torch.zeros_like(labels)
    for name, detector in {
        "Mahalanobis": peers.Mahalanobis(None),
        "kNN": peers.KNN(None),
        "ViM": peers.ViM(None, features.shape[1] // 2, weight, bias),
    }.items():
        detector.fit_features(features, labels)
        yield PEER + name, lambda seen, d=detector: d.predict_features(seen.features[HEAD])
    yield PEER + "GEN", lambda seen: peers.GEN(None).predict_logits(seen.log_probs)
