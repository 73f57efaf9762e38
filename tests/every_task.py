"""A small network for each task, with inputs and targets for it."""

from dataclasses import dataclass
from typing import Any

import torch
from networks import batch, filled, mlp, segmenter, small_cnn
from torch import nn


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.mix, self.norm = nn.Embedding(9, 8), nn.Linear(8, 8), nn.LayerNorm(8)
        self.head = nn.Linear(8, 3)

    def forward(self, ids):
        return self.head(self.norm(self.mix(self.embedding(ids)).relu()))


@dataclass(frozen=True)
class Job:
    """`rows` is the shape of one input's uncertainty."""

    task: str
    make: Any
    shape: tuple
    targets_of: Any
    rows: tuple = ()

    def net(self):
        return filled(self.make())

    def inputs(self, size=5, seed=1):
        x = batch(self.shape, size, seed)
        return (4 * x).long() % 9 if self.task == "tokens" else x

    def data(self, size=48, seed=2):
        return (x := self.inputs(size, seed)), self.targets_of(x)

    def is_for(self, case):
        return self.task in ("classification", *case.tasks) and not (
            case.method == "duo" and len(self.rows) > 1
        )


JOBS = {
    "classification": Job("classification", small_cnn, (3, 8, 8), lambda x: x.mean((2, 3)).argmax(1)),
    "binary": Job("binary", lambda: mlp(1), (6,), lambda x: (x[:, 0] > 0).double()),
    "multilabel": Job("multilabel", mlp, (6,), lambda x: (x[:, :4] > 0).double(), (4,)),
    "segmentation": Job("segmentation", segmenter, (3, 4, 4), lambda x: x.argmax(1), (4, 4)),
    "overlapping masks": Job("multilabel", segmenter, (3, 4, 4), lambda x: x > 0.5, (3, 4, 4)),
    "regression": Job("regression", lambda: mlp(2), (6,), lambda x: x[:, :2].double() / 2, (2,)),
    "sparse maps": Job(
        "regression", segmenter, (3, 4, 4), lambda x: x.where(x.flip(3) > 0, torch.nan), (3, 4, 4)
    ),
    "tokens": Job("tokens", Tagger, (5,), lambda x: x % 3, (5,)),
}
