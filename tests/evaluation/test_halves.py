"""No group of `compare`'s validation data is in both of its halves."""

import networks
import numpy as np
import pandas as pd
import pytest
import torch
from commands import run
from networks import batch, filled, mlp
from torch.utils.data import DataLoader, TensorDataset

import uqconvert as uq
from uqconvert.evaluation.contest import Contest

NET = filled(mlp())
# The first column of an example is its group, of which there are 40.
IDS = torch.arange(120) % 40
X, Y = torch.cat([IDS[:, None], batch((5,), 120)], 1), IDS % 4
FORMS = {
    "tensors": lambda x, y: (x, y),
    "a loader": lambda x, y: DataLoader(TensorDataset(x, y), 16, shuffle=True),
    "batches": lambda x, y: list(zip(x.split(32), y.split(32), strict=True)),
}


def opened(val, groups=None, train=None):
    contest = Contest.open(uq.convert(NET, "source"), train, val, {}, (), groups, False, 1)
    halves = (contest.calibration, contest.selection)
    return contest, *(torch.cat([x[:, 0] for x, _ in each.batches(64)]).long().tolist() for each in halves)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("x", "groups"), [(X[IDS], None), (X, IDS)], ids=["copies", "ids"])
def test_a_group_stays_in_one_half(form, x, groups):
    contest, first, second = opened(FORMS[form](x, Y), groups)
    assert sorted(first + second) == sorted(IDS.tolist()) and len(set(first) ^ set(second)) == 40
    assert len(contest.groups.names) == 20
    if form == "tensors":
        assert (np.bincount(np.array(second) % 4) == 15).all()
        assert len(set(zip(contest.groups.ids, second, strict=True))) == 20


def test_ids_still_fit_once_training_examples_are_left_out():
    with pytest.warns(uq.UQWarning, match="30 are in the training data"):
        _, first, second = opened((X, Y), IDS, train=(X[:30], Y[:30]))
    assert len(first + second) == 90 and not set(first) & set(second)


@pytest.mark.usefixtures("all_resamples")
def test_copies_do_not_narrow_the_interval():
    def width(**groups):
        val = X[:60].repeat(9, 1), Y[:60].repeat(9)
        gap = uq.compare(NET, None, val, methods=["mc-dropout"], progress=False, **groups)["difference"][
            "nll"
        ]
        return gap["high"] - gap["low"]

    assert width() > 2 * width(groups="rows")


def test_too_few_groups_are_refused():
    with pytest.raises(uq.UQError, match=r"4 distinct inputs.*--groups rows"):
        opened((X[IDS % 4], Y))


def test_the_winner_remembers_that_it_had_groups():
    found = uq.compare(NET, None, (X, Y), methods=["mc-dropout"], groups=IDS, progress=False)
    assert found.model.calibration.groups == found.best_method.calibration.groups == "(ids)"


def test_the_command_takes_a_column_and_leaves_out_the_groups_of_the_training_data(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    torch.save(NET.state_dict(), "net.pt")

    def compared(training_ids):
        for name, x, ids in (("train", batch((6,), 120, 3), training_ids), ("val", X, IDS)):
            table = pd.DataFrame(x.numpy(), columns=list("abcdef"))
            table.assign(patient=[f"p{each}" for each in ids.tolist()], label=Y).to_csv(
                f"{name}.csv", index=False
            )
        data = ("--data", "train.csv", "--val", "val.csv", "--target", "label", "--groups", "patient")
        model = ("net.pt", "--arch", f"{networks.__file__}:mlp")
        return run(capsys, "compare", *model, *data, "--method", "source", "-o", "best.safetensors")

    status, _, err = compared(IDS + 30)
    assert status == 0 and "their 30 examples were left out" in err and "are 30 groups" in err
    assert uq.load("best.safetensors", filled(mlp())).calibration.groups == "patient"
    status, _, err = compared(IDS)
    assert status != 0 and "40 of the 40 values of 'patient'" in err
