"""A fine-tune is resumed only on the data that it began with, whatever form its targets have."""

import pytest
import torch
from torch import nn

from uqconvert import UQError
from uqconvert.data.base import DataSpec
from uqconvert.data.sources import open_data
from uqconvert.data.targets import Objects
from uqconvert.training.resuming import RunCheckpoint


@pytest.mark.parametrize(
    ("first", "other"),
    [
        (("yes", "indeed"), ("yes", "no")),
        ({"boxes": torch.zeros(1, 4), "labels": [1]}, {"boxes": torch.ones(1, 4), "labels": [1]}),
        ({"boxes": torch.zeros(1, 4), "labels": [1]}, {"boxes": torch.zeros(1, 4), "labels": [2]}),
    ],
)
def test_a_changed_target_is_noticed(tmp_path, first, other):
    def checkpoint(last, resume):
        data = open_data((torch.zeros(2, 3), [first, last]), DataSpec(Objects(0), None, None))
        return RunCheckpoint(nn.Identity(), tmp_path / "run.resume", "a run", [data], resume)

    checkpoint(first, resume=False).record(1, 1, {})
    assert checkpoint(first, resume=True).restore(1, {}) == 1
    with pytest.raises(UQError, match="other training or validation data"):
        checkpoint(other, resume=True)
