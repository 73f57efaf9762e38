"""Snapshot ensembles against a plain loop with PyTorch's warm restarts."""

import copy

import pytest
import torch
from networks import batch, filled, labelled, mlp
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import uqconvert as uq
from uqconvert.methods.snapshot import Cycles


def test_the_members_are_the_network_at_the_end_of_each_cycle():
    source = filled(nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4)))
    (x, y), test = labelled(source, (6,)), batch((6,))
    model = uq.convert(source, "snapshot", start="all", members=3)
    # The one batch is used three times in an epoch, once for each member.
    uq.finetune(model, (x, y), epochs=4, lr=0.1, batch_size=48, precision=None, progress=False)
    net, expected = copy.deepcopy(source), []
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9, nesterov=True)
    restarts = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 4)
    for _ in range(3):
        for _ in range(4):
            optimizer.zero_grad()
            F.cross_entropy(net(x), y).backward()
            optimizer.step()
            restarts.step()
        expected.append(net(test))
    assert_close(model.sample(test), torch.stack(expected))


@pytest.mark.parametrize(("count", "steps"), [(4, 4), (3, 10), (7, 313), (5, 49)])
def test_uneven_cycles_each_start_at_the_full_rate_and_fall(count, steps):
    rates = torch.tensor([Cycles(count, steps).rate(step / steps) for step in range(steps)])
    starts = (rates == 1).nonzero()[:, 0]
    lengths = starts.diff(append=torch.tensor([steps]))
    assert len(starts) == count and lengths.max() - lengths.min() <= 1
    assert ((rates.diff() < 0) | (rates[1:] == 1)).all()


def test_one_batch_is_enough_for_every_member_and_a_second_run_replaces_them():
    source, x = filled(mlp()), batch((6,))
    model, seen = uq.convert(source, "snapshot", members=5), []
    for _ in range(2):
        uq.finetune(model, labelled(source, (6,), 8), epochs=1, progress=False)
        assert len(model.sample(x)) == 5
        seen += model.sample(x).sum((1, 2)).tolist()
    assert len(set(seen)) == 10


def test_what_would_spoil_the_cycles_is_refused():
    source = filled(mlp())
    model, data = uq.convert(source, "snapshot"), labelled(source, (6,))
    with pytest.raises(uq.UQError, match="patience"):
        uq.finetune(model, data, val=data, patience=1, progress=False)
    with pytest.raises(uq.UQError, match="needs labels"):
        uq.finetune(model, data[0], progress=False)


def own_loop(schedule, steps, members):
    """The steps after which the members were taken."""
    source = filled(nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4)))
    (x, y), model = labelled(source, (6,)), uq.convert(source, "snapshot", start="all", members=members)
    model.train().attach(optimizer := torch.optim.SGD(model.parameters(), 0.1))
    scheduler, seen = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule), []
    for _ in range(steps):
        optimizer.zero_grad()
        model.loss(x, y).backward()
        optimizer.step()
        scheduler.step()
        seen.append(model(x).detach())
    gaps = torch.cdist(model.sample(x).flatten(1).double(), torch.stack(seen).flatten(1).double())
    assert gaps.min(1).values.max() < 1e-4
    return sorted((gaps.argmin(1) + 1).tolist())


@pytest.mark.parametrize(
    ("schedule", "steps", "expected"),
    [
        (lambda step: 1 - step % 10 / 10, 30, [10, 20, 30]),
        (lambda step: 1 - step % 10 / 10, 45, [30, 40, 45]),
        # A warm-up is no restart, and a rise over several steps is one.
        (lambda step: [0.2, 0.6, 1, 0.7, 0.4, 0.1][step % 6], 18, [6, 12, 18]),
        (lambda step: 1, 40, [31, 39, 40]),
        (lambda step: min(step + 1, 3) / 3 * (1 - step / 50), 40, [31, 39, 40]),
    ],
)
def test_a_loop_of_one_s_own_keeps_the_ends_of_its_cycles_or_else_late_steps(schedule, steps, expected):
    assert own_loop(schedule, steps, 3) == expected
