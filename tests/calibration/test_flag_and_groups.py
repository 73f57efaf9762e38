"""Groups and copies that would make the flag more frequent than was promised."""

import pandas as pd
import pytest
import torch
from problems import Blobs

import uqconvert as uq

BLOBS = Blobs()


def visits(patients, seed):
    x, y = BLOBS.data(len(patients), seed)
    return pd.DataFrame(x.numpy()).add_prefix("x").assign(label=y.numpy(), patient=patients)


@pytest.mark.parametrize("without", [[], ["label"]])
def test_the_groups_of_train_are_left_out_of_val(without):
    train, val = visits(range(60), 1).drop(columns=without), visits(range(20, 160), 2)
    with pytest.warns(uq.UQWarning, match="40 of the 140 values of 'patient'"):
        model = uq.calibrate(BLOBS.source(), val, train, groups="patient", target="label")
    assert len(model.policy.reference["confidence"]) == 50


def test_train_needs_no_column_of_groups():
    train, val = visits(range(60), 1).drop(columns="patient"), visits(range(100), 2)
    model = uq.calibrate(BLOBS.source(), val, train, groups="patient", target="label")
    assert len(model.policy.reference["confidence"]) == 50


@pytest.mark.parametrize("is_odd", [True, False])
def test_a_common_input_that_is_flagged_each_time_is_reported(is_odd, recwarn):
    x, y = BLOBS.data(800, 1)
    common = torch.full_like(x[0], 30) if is_odd else x[y == 0].mean(0)
    x[:70], y[:70] = common, 0
    model = uq.calibrate(BLOBS.source(), (x, y))
    assert bool(model.predict(common[None]).is_ood) == is_odd
    assert any("inputs that repeat are flagged" in str(each.message) for each in recwarn) == is_odd
