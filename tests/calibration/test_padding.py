"""An input's OOD score does not depend on its padding, however its network learns where that is."""

import logging

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import uqconvert as uq

LONGEST = 12
pytestmark = pytest.mark.filterwarnings("ignore::uqconvert.UQWarning")


class Pooler(nn.Module):
    """`real` gives [batch, positions] from the arguments, and the network takes the mean over those."""

    def __init__(self, real, channels=0):
        super().__init__()
        torch.manual_seed(0)
        self.real, self.embedding = real, nn.Linear(channels, 8) if channels else nn.Embedding(30, 8)
        self.body, self.head = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)), nn.Linear(8, 3)

    def forward(self, values, extent=None):
        real = self.real(values, extent)[..., None]
        return self.head((self.body(self.embedding(values)) * real).sum(1) / real.sum(1))


def by_mask(ids, mask):
    return torch.ones_like(ids) if mask is None else mask


def by_lengths(values, lengths):
    return torch.arange(values.shape[1]) < lengths[:, None]


def wave(ids):
    return (ids[..., None] * torch.tensor([1.0, 2.0, 3.0])).sin()


# Each has a network, and its inputs from the ids, which end in zeros.
FORMS = {
    "no mask": (Pooler(lambda ids, _: ids != 0), lambda ids: ids),
    "mask": (Pooler(by_mask), lambda ids: (ids, (ids != 0).long())),
    "true for padding": (Pooler(lambda _, mask: ~mask), lambda ids: {"values": ids, "extent": ids == 0}),
    "on the left": (Pooler(lambda ids, _: ids != 29), lambda ids: ids.where(ids != 0, 29).flip(1)),
    "lengths": (Pooler(by_lengths, 3), lambda ids: (wave(ids), (ids != 0).sum(1))),
    "no sign in the values": (
        Pooler(by_lengths, 3),
        lambda ids: (wave(ids).where(ids[..., None] != 0, 0.123), (ids != 0).sum(1)),
    ),
}


def tokens(count, seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, LONGEST + 1, (count, 1), generator=generator)
    return torch.randint(1, 29, (count, LONGEST), generator=generator) * (torch.arange(LONGEST) < lengths)


def bare(ids):
    return ids[ids != 0][None]


def calibrated(net, form, one_at_a_time=False):
    ids = tokens(80, 0)
    batches = map(bare, ids) if one_at_a_time else ids.split(20)
    val = [(form(each), each[:, 0] % 3) for each in batches]
    return uq.calibrate(uq.convert(net, "source", example_input=form(ids[:2])), val)


def check(model, form):
    ids = tokens(6, 1)
    alone = torch.cat([model.predict(form(bare(each))).ood_score for each in ids])
    assert_close(model.predict(form(ids)).ood_score, alone, atol=1e-3, rtol=1e-3)
    assert alone.std() > 0.1


@pytest.mark.parametrize("name", FORMS)
def test_padding_changes_no_score(name, tmp_path, caplog):
    net, form = FORMS[name]
    with caplog.at_level(logging.INFO):
        uq.save(calibrated(net, form), tmp_path / "model.safetensors")
    model = uq.load(tmp_path / "model.safetensors", base=net)
    check(model, form)
    is_hidden = name == "no sign in the values"
    assert ("stage1" not in {site.name for site in model.calibration.sites}) == is_hidden
    assert ("cannot tell where the padding is" in caplog.text) == is_hidden


def test_validation_data_without_padding_serves_padded_inputs():
    net, form = FORMS["mask"]
    check(calibrated(net, form, one_at_a_time=True), form)


def test_the_mask_may_come_by_name_or_not_at_all_and_an_export_follows_it(tmp_path):
    (net, form), ids = FORMS["mask"], tokens(3, 1)
    model = calibrated(net, form)
    expected = model.predict(form(ids)).ood_score
    assert_close(model.predict({"extent": (ids != 0).long(), "values": ids}).ood_score, expected)
    assert_close(model.predict(bare(ids[0])).ood_score, expected[:1], atol=1e-3, rtol=1e-3)
    uq.export(model, tmp_path / "model.pt2", decisions=True)
    found = torch.export.load(tmp_path / "model.pt2").module()(*form(ids))
    assert_close(found["ood_score"], expected, atol=1e-3, rtol=1e-3)


def test_a_network_that_reads_every_position_keeps_its_features_whole():
    model = calibrated(Pooler(lambda ids, _: torch.ones_like(ids)), lambda ids: ids)
    assert {site.padding for site in model.calibration.sites} == {None} and len(model.calibration.sites) > 2
