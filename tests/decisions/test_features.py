"""Which layers give the features of a network, and how their inputs are pooled."""

import dataclasses
import json

import numpy as np
import pytest
import timm
import torch
import transformers
from networks import NETWORKS, batch, filled, mlp, segmenter
from torch import nn

from uqconvert.engine.graph.features import FeatureSite, choose_features
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.graph.survey import survey


def chosen(net, x):
    return choose_features(survey(net.eval(), Inputs.of(x)))


def paths(net, x):
    return {site.name: site.path for site in chosen(net, x)}


@torch.no_grad()
def features(net, sites, x, mask=None):
    found = {}

    def tap(site):
        def hook(module, args):
            found.setdefault(site.name, site.pooled(args[0], mask))

        return net.get_submodule(site.path).register_forward_pre_hook(hook)

    hooks = [tap(site) for site in sites]
    Inputs.of(x).call(net)
    for hook in hooks:
        hook.remove()
    return found


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.second(self.first(x.transpose(0, 1)).relu()).mean(0))


class ConstantBranch(nn.Module):
    """Its last layer, and its first, see the same input for every example."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(2, 4))
        self.before, self.body, self.after = nn.Linear(4, 4), mlp(), nn.Linear(4, 4)

    def forward(self, x):
        return self.before(self.table).sum(0) + self.body(x) + self.after(self.table).sum(0)


def swin():
    sizes = {"embed_dim": 8, "depths": (2, 2), "num_heads": (1, 1), "window_size": 2}
    return timm.create_model("swin_tiny_patch4_window7_224", img_size=32, num_classes=4, **sizes)


EVERY_KIND = NETWORKS | {
    "segmenter": (segmenter, (3, 8, 8)),
    "one-linear": (lambda: nn.Linear(6, 2), (6,)),
    "one-conv": (lambda: nn.Conv2d(3, 2, 1), (3, 4, 4)),
    "time-first": (TimeFirst, (5, 6)),
    "constant-branch": (ConstantBranch, (6,)),
    "windows": (swin, (3, 32, 32)),
}


@pytest.mark.parametrize("name", EVERY_KIND)
def test_each_example_gets_its_own_row_on_any_network(name):
    build, shape = EVERY_KIND[name]
    net, x = filled(build()), batch(shape, 7)
    sites = chosen(net, x)
    assert sites[-1].name == "head"
    assert tuple(FeatureSite(**json.loads(json.dumps(dataclasses.asdict(s)))) for s in sites) == sites
    together, alone = features(net, sites, x), features(net, sites, x[4:5])
    assert list(together) == [site.name for site in sites]
    for key, rows in together.items():
        assert rows.ndim == 2 and len(rows) == 7 and not torch.allclose(rows[0], rows[1])
        torch.testing.assert_close(rows[4:5], alone[key], atol=1e-4, rtol=1e-4)


def test_a_resnet_gives_the_inputs_of_blocks():
    assert paths(timm.create_model("resnet18"), batch((3, 64, 64))) == {
        "stage1": "layer2.0.conv1",
        "stage2": "layer3.1.conv1",
        "stage3": "layer4.1.conv1",
        "late": "layer4.1.bn2",
        "head": "fc",
    }


def test_a_table_gives_its_rows():
    net, x = filled(mlp()), batch((6,))
    assert paths(net, x) == {"input": "0", "late": "3", "head": "6"}
    assert torch.equal(features(net, chosen(net, x), x)["input"], x)


def test_a_network_without_layers_has_no_features():
    assert chosen(nn.Flatten(), batch((2, 3))) == ()


def test_padding_changes_nothing():
    config = transformers.DistilBertConfig(vocab_size=30, dim=16, n_layers=3, n_heads=2, hidden_dim=32)
    net = filled(transformers.DistilBertForSequenceClassification(config))
    tokens, mask = torch.arange(1, 17).view(2, 8), (torch.arange(8) < torch.tensor([[8], [3]])).long()
    padded = {"input_ids": tokens, "attention_mask": mask}
    sites = chosen(net, padded)
    assert [site.name for site in sites] == ["token-share", "stage1", "stage2", "late", "head"]
    assert features(net, sites, padded, mask)["token-share"].tolist() == [[1 / 8], [pytest.approx(1 / 3)]]
    bare = features(net, sites, {"input_ids": tokens[1:, :3]})
    for name, rows in features(net, sites, padded, mask).items():
        torch.testing.assert_close(rows[1:], bare[name], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pooling_gives_each_channel_its_mean_and_deviation(layout, dtype):
    x = (batch((6, 4, 3)) + 1).to(dtype).contiguous(memory_format=layout)
    values = x.double().numpy()
    expected = np.concatenate([values.mean((2, 3)), values.std((2, 3))], 1)
    rows = FeatureSite("stage1", "", 1, with_std=True).pooled(x, None)
    assert rows.dtype == torch.float32
    np.testing.assert_allclose(rows, expected, atol=1e-5)
    grouped = FeatureSite("stage1", "", 1, with_std=True, group=2).pooled(x, None)
    np.testing.assert_allclose(grouped, expected.reshape(5, 6, 2).mean(2), atol=1e-5)


def test_a_mask_follows_the_batch_axis_and_hides_any_value():
    x, mask = batch((4, 3), 2), torch.tensor([[0, 1, 1, 1], [1, 1, 0, 0]])
    expected = torch.stack([torch.cat([t.mean(0), t.std(0, correction=0)]) for t in (x[0, 1:], x[1, :2])])
    x[mask == 0] = torch.nan
    site = FeatureSite("late", "", -1, batch_axis=1, with_std=True)
    torch.testing.assert_close(site.pooled(x.transpose(0, 1), mask), expected)


def test_a_very_wide_input_is_narrowed():
    net, x = nn.Sequential(nn.Flatten(), nn.Linear(9001, 2)), batch((9001,))
    assert features(net, chosen(net, x), x)["head"].shape == (5, 3001)


def test_the_head_is_offered_by_pixel():
    x = batch((16, 4, 6))
    pixels = chosen(segmenter(), batch((3, 8, 8)))[-1].by_pixel(x)
    assert pixels.shape == (5, 4, 6, 16) and torch.equal(pixels[2, 1, 3], x[2, :, 1, 3])


def test_pooling_exports_with_any_batch_and_length():
    class Pooling(nn.Module):
        def forward(self, x, mask):
            return FeatureSite("late", "", with_std=True, group=2).pooled(x, mask)

    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens")}
    program = torch.export.export(
        Pooling(), (batch((4, 7), 3), torch.ones(3, 4)), dynamic_shapes=(sizes, sizes)
    )
    x, mask = batch((9, 7), 6), (batch((9,), 6) > 0).float()
    torch.testing.assert_close(program.module()(x, mask), Pooling()(x, mask))
