"""The detector knows the groups of `train`, so they must not set its bound."""

import pandas as pd
import pytest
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
