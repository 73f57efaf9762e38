"""From a box's score and its neighbours to its confidence, its expected overlap and its margins, by small linear fits."""

from collections.abc import Callable
from typing import NamedTuple

import scipy
import torch
from torch import Tensor
from torch.nn import functional as F

from uqconvert.tasks.detection.adapters import Detections
from uqconvert.tasks.detection.matching import area, iou, shared_area, sides

Weights = tuple[float, ...]
CONFIDENCE_INPUTS, MARGIN_INPUTS = 13, 6
_EDGE = 1e-6
# The weight of the prior on all but the score, in boxes. Few images then give little more than Platt scaling.
_RIDGE, _MARGIN_RIDGE, _LIGHT_RIDGE = 10.0, 1.0, 0.01
# No step of an isotonic map rests on fewer boxes. With few that overlap an object, its steps would be too coarse to help.
_FEWEST_IN_STEP, _FEWEST_OVERLAPPING = 25, 250
# The margins are fitted for this share. Conformal prediction then scales them to the share that is asked for.
_MARGIN_LEVEL = 0.9


class Evidence(NamedTuple):
    """What the draws say of each box: its mean `score` in them, and the `spread` [batch, places, 2] of its x and y."""

    score: Tensor
    spread: Tensor


def log_odds(values: Tensor) -> Tensor:
    values = values.clamp(_EDGE, 1 - _EDGE)
    return values.log() - (1 - values).log()


def confidence_inputs(found: Detections, evidence: Evidence) -> Tensor:
    """[batch, places, CONFIDENCE_INPUTS]. The first is 1, and the second the score's log-odds."""
    boxes, score = found.boxes, found.score
    odds, overlaps = log_odds(score), iou(boxes, boxes)
    inside = shared_area(boxes, boxes) / area(boxes)[..., None].clamp_min(_EDGE)
    alike = found.label[:, :, None] == found.label[:, None]
    # A soft comparison, since a hard one would turn on rounding where two scores tie.
    places = torch.arange(score.shape[1], device=score.device)
    others = score[:, None] * (places[:, None] != places)
    stronger = others * (4 * (odds[:, None] - odds[:, :, None])).sigmoid()
    columns = [
        torch.ones_like(odds),
        odds,
        odds.clamp_min(0),
        odds.clamp_min(3),
        (found.rival / score.clamp_min(_EDGE)).clamp_max(1).sqrt(),
        area(boxes).clamp_min(1).log(),
        (overlaps * stronger * alike).amax(2),
        (overlaps * stronger * ~alike).amax(2),
        (inside * stronger * alike).amax(2),
        (overlaps * others * alike).sum(2).log1p(),
        (others * alike).sum(2).log1p(),
        evidence.score - score,
        (evidence.spread / sides(boxes).clamp_min(1)).mean(2),
    ]
    return torch.stack(columns, 2)


def margin_inputs(found: Detections, evidence: Evidence) -> Tensor:
    """[batch, places, 2, MARGIN_INPUTS], for x and for y. The first is 1, and the second the log of the side."""
    lengths = sides(found.boxes).clamp_min(1)
    odds = log_odds(found.score)[..., None].expand_as(lengths)
    columns = [torch.ones_like(odds), lengths.log(), lengths.flip(2).log(), odds, odds.clamp_min(3)]
    return torch.stack([*columns, evidence.spread / lengths], 3)


def linear(inputs: Tensor, weights: Weights) -> Tensor:
    """The weighted sum over the last axis. Autocast would round a product of matrices."""
    return (inputs * inputs.new_tensor(weights)).sum(-1)


def fit_probability(inputs: Tensor, targets: Tensor) -> Weights:
    """A logistic regression on [boxes, inputs], for `targets` from 0 to 1. Without evidence it gives the score back."""
    return _fitted(
        inputs,
        lambda found: F.binary_cross_entropy_with_logits(found, targets.double(), reduction="sum"),
        # A share says more than a yes or a no does.
        _RIDGE if targets.dtype == torch.bool else _RIDGE / 10,
    )


def fit_steps(estimates: Tensor, targets: Tensor) -> tuple[Weights, Weights]:
    """An isotonic regression of `targets` on `estimates`: the edges between its steps, and the steps' values."""
    if (targets > 0).sum() < _FEWEST_OVERLAPPING:
        return (), ()
    parts = estimates.argsort().tensor_split(len(estimates) // _FEWEST_IN_STEP)
    centres, means = ([each[part].mean().item() for part in parts] for each in (estimates, targets))
    found = scipy.optimize.isotonic_regression(means)
    edges = tuple((centres[at - 1] + centres[at]) / 2 for at in found.blocks[1:-1])
    return edges, tuple(found.x[found.blocks[:-1]].tolist())


def stepped(estimates: Tensor, edges: Weights, values: Weights) -> Tensor:
    return (
        estimates.new_tensor(values)[(estimates[..., None] > estimates.new_tensor(edges)).sum(-1)]
        if values
        else estimates
    )


def fit_margins(inputs: Tensor, errors: Tensor) -> Weights:
    """A quantile regression of the worst side's log error. `errors` is [boxes, 2], in pixels, and `inputs` [boxes, 2, inputs]."""

    def pinball(found: Tensor) -> Tensor:
        excess = (errors.double().clamp_min(0.1).log() - found).amax(1)
        return (F.softplus(excess, beta=10) - (1 - _MARGIN_LEVEL) * excess).sum()

    return _fitted(inputs, pinball, _MARGIN_RIDGE)


@torch.enable_grad()
def _fitted(inputs: Tensor, loss: Callable[[Tensor], Tensor], ridge: float) -> Weights:
    """The weights that minimise `loss`, drawn towards those that give the second input alone."""
    inputs = inputs.detach().cpu().double()
    prior, rows = torch.eye(inputs.shape[-1], dtype=torch.float64)[1], inputs.flatten(0, -2)
    if len(rows) < 2:
        return tuple(prior.tolist())
    centre, scale = rows.mean(0), rows.std(0).clamp_min(1e-3)
    centre[0], scale[0] = 0, 1
    standard, change = (inputs - centre) / scale, torch.zeros_like(prior, requires_grad=True)
    penalty = torch.full_like(prior, ridge).index_fill(0, torch.arange(2), _LIGHT_RIDGE)
    optimizer = torch.optim.LBFGS([change], max_iter=200, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        total = (loss(inputs[..., 1] + standard @ change) + (penalty * change.square()).sum() / 2) / len(rows)
        total.backward()
        return total

    optimizer.step(objective)
    weights = change.detach() / scale
    weights[0] -= weights @ centre
    return tuple((weights + prior).tolist())
