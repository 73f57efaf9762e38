"""Made-up observations of a classifier, whose features lie around one point for each class."""

import torch

from uqconvert.decisions.detectors.p_values import fisher_sum
from uqconvert.decisions.detectors.registry import detector_named
from uqconvert.extend import Observation

BUDGET = 10_000_000


def observed(
    rows, seed, width=12, classes=6, head=None, shift=0.0, names=("stage1", "stage2", "late", "head")
):
    """`head` is the number of outputs, of which the data shows the first `classes`."""
    world, noise = torch.Generator().manual_seed(0), torch.Generator().manual_seed(seed)
    labels = torch.randperm(rows, generator=noise) % classes
    features = {}
    for name in names:
        centres, spread = 2 * torch.randn(classes, width, generator=world), torch.linspace(0.2, 1, width)
        away = shift * torch.randn(rows, width, generator=noise)
        features[name] = 1 + centres[labels] + spread * torch.randn(rows, width, generator=noise) + away
    logits = torch.randn(rows, head or classes, generator=noise)
    logits[torch.arange(rows), labels] += 8
    log_probs = logits.log_softmax(1)
    return Observation(features, log_probs, -(log_probs.exp() * log_probs).sum(1), labels)


def rows_of(observation, index):
    features = {name: rows[index] for name, rows in observation.features.items()}
    others = (observation.log_probs, observation.uncertainty, observation.labels, observation.group)
    return Observation(features, *(None if each is None else each[index] for each in others))


def in_batches(observation, size=32):
    """An iterator, so a second reading would find nothing."""
    return (rows_of(observation, slice(i, i + size)) for i in range(0, len(observation.uncertainty), size))


def fitted(name, train, reference=None, budget=BUDGET):
    detector = detector_named(name)
    state = detector.fit(in_batches(train), budget)
    return detector, state if reference is None else detector.standardised(state, in_batches(reference))


def scores(name, train, test, reference=None, budget=BUDGET):
    detector, state = fitted(name, train, reference, budget)
    return detector.score(state, test)


def minus_log_p(state, values):
    return fisher_sum([state | {"weight": 1}])(values[:, None])
