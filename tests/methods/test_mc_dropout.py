import pytest
import timm
import torch
from networks import TinyResNet, batch, filled, labelled, mlp
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import uqconvert as uq


class Functional(nn.Module):
    def __init__(self, always=False):
        super().__init__()
        self.a, self.b, self.always = nn.Linear(6, 16), nn.Linear(16, 4), always

    def forward(self, x):
        return self.b(F.dropout(self.a(x), 0.3, self.always or self.training))


class Untraceable(Functional):
    def forward(self, x):
        return super().forward(x if x.sum() < 1e9 else -x)


def plain():
    return nn.Sequential(nn.Linear(6, 16), nn.Linear(16, 4))


def with_module():
    return nn.Sequential(nn.Linear(6, 16), nn.Dropout(0.3), nn.Linear(16, 4))


@pytest.mark.parametrize("start", [None, "all", "head"])
@pytest.mark.parametrize(
    ("make", "p"),
    [
        (plain, 0.3),
        (with_module, None),
        (Functional, None),
        (lambda: Functional(True), None),
        (Untraceable, None),
    ],
)
def test_one_layer_of_dropout_gives_the_textbook_moments(make, p, start):
    net, x = filled(make()), batch((6,), 3)
    first, head = (module for module in net.modules() if isinstance(module, nn.Linear))
    model = uq.convert(net, "mc-dropout", p=p, start=start)
    draws = model.sample(x, samples=1500)
    variance = first(x).square() @ head.weight.square().T * 0.3 / 0.7
    assert len(model.plan.edits) == 1
    assert_close(draws.var(0), variance, rtol=0.15, atol=0)
    assert_close(draws.mean(0), head(first(x)), atol=4 * (variance.max().item() / 1500) ** 0.5, rtol=0)


@pytest.mark.parametrize(
    ("options", "places"),
    [
        ({}, ["layer2.0", "fc"]),
        ({"start": "head"}, ["fc"]),
        ({"start": "all"}, ["layer1.0", "layer1.1", "layer2.0", "fc"]),
        ({"include": "layer1.*"}, ["layer1.0", "layer1.1"]),
        ({"include": "*.conv2", "start": "layer1.1"}, ["layer1.1.conv2", "layer2.0.conv2"]),
        ({"start": "layer2.0.conv2", "drop_inputs": True}, ["conv1", "layer2.0.conv2", "fc"]),
    ],
)
def test_placement(options, places):
    assert [
        edit.path for edit in uq.convert(filled(TinyResNet()), "mc-dropout", **options).plan.edits
    ] == places


def test_timms_functional_dropout_is_taken_over():
    model = uq.convert(filled(timm.create_model("test_resnet", drop_rate=0.25)), "mc-dropout")
    assert [(edit.path, edit.settings["rate"]) for edit in model.plan.edits] == [("", 0.25)]


def test_attention_dropout_that_eval_mode_skips_is_listed():
    net = filled(timm.create_model("test_vit", img_size=32, attn_drop_rate=0.1, drop_rate=0.1))
    model = uq.convert(net, "mc-dropout")
    assert [edit.path for edit in model.plan.edits] == ["head_drop"]
    assert "blocks.0.attn.attn_drop" in [skip.path for skip in model.plan.skips]


def test_whole_channels_are_dropped():
    identity = nn.Conv2d(4, 4, 1, bias=False)
    nn.init.dirac_(identity.weight)
    net, x = nn.Sequential(nn.Conv2d(3, 4, 1), identity), batch((3, 4, 4))
    dropped = (
        uq.convert(net, "mc-dropout", example_input=x, task="segmentation", noise="channel", p=0.5).sample(
            x, 40
        )
        == 0
    )
    assert torch.equal(dropped, dropped[:, :1, :, :1, :1].expand_as(dropped))
    assert 0.35 < dropped.float().mean() < 0.65


def test_the_batch_may_lie_on_another_axis_inside_the_network():
    class SequenceFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.head = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2), nn.Linear(8, 4)

        def forward(self, x):
            return self.head(self.layer(x.transpose(0, 1)).mean(0))

    x = batch((2, 8))
    model = uq.convert(filled(SequenceFirst()), "mc-dropout", example_input=x)
    assert_close(model.sample(x)[:, 3:4], model.sample(x[3:4]), atol=1e-5, rtol=1e-4)


def test_batch_norm_stays_in_eval_mode():
    model = uq.convert(filled(mlp()), "mc-dropout", start="all").train()
    assert not any(module.training for module in model.modules() if isinstance(module, nn.BatchNorm1d))


def test_validation_data_chooses_the_rate_unless_it_was_given():
    net, x = filled(mlp()), batch((6,), 400)
    net[6].weight.data.mul_(10)
    easy = x, torch.multinomial(net(x).softmax(1), 1, generator=torch.Generator().manual_seed(0))[:, 0]
    free, fixed = uq.convert(net, "mc-dropout"), uq.convert(net, "mc-dropout", p=0.4)
    for model in (free, fixed):
        uq.calibrate(model, easy)
    assert free.record["p"] < 0.3 and "p" not in fixed.record
    assert uq.evaluate(free, easy)["model"]["nll"] < uq.evaluate(fixed, easy)["model"]["nll"]
    assert uq.calibrate(free, labelled(net, (6,))).record["calibrated"]


def test_blocks_that_take_a_list_get_dropout_inside():
    net = filled(timm.models.DenseNet(growth_rate=4, block_config=(1, 2), num_classes=4))
    model = uq.convert(net, "mc-dropout", example_input=batch((3, 32, 32)))
    assert any("denseblock2.denselayer2." in edit.path for edit in model.plan.edits)
