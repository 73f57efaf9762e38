"""How well a score tells unfamiliar inputs from familiar ones."""

import torch
from torch import Tensor

from uqconvert import metrics
from uqconvert.evaluation.results import Separation


def separation(known: Tensor, unfamiliar: Tensor) -> Separation:
    both, outside = together(known, unfamiliar)
    return Separation(
        auroc=metrics.auroc(both, outside),
        aupr_in=metrics.aupr(-both, ~outside),
        aupr_out=metrics.aupr(both, outside),
        fpr95_in_positive=metrics.fpr95(-both, ~outside),
        fpr95_out_positive=metrics.fpr95(both, outside),
    )


def together(known: Tensor, unfamiliar: Tensor) -> tuple[Tensor, Tensor]:
    """All the scores, and which are of unfamiliar inputs."""
    return torch.cat([known, unfamiliar]), torch.arange(len(known) + len(unfamiliar)) >= len(known)
