"""The plan names the dropout and the heads that a conversion leaves as they are."""

import pytest
import torch
from method_table import FIRST_CASE_OF_METHOD
from networks import batch, filled, mlp
from torch import nn
from torch.nn import functional as F

import uqconvert as uq


class Sequence(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.embed, self.layer, self.call, self.out = nn.Linear(4, 8), layer, call, nn.Linear(8, 2)

    def forward(self, x):
        return self.out(self.call(self.layer, self.embed(x))[:, -1])


class FusedAttention(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate

    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=self.rate if self.training else 0.0)


class InTrainingOnly(FusedAttention):
    def forward(self, x):
        return F.dropout(x, self.rate) if self.training else x


LAYERS = {
    "lstm": (lambda p: nn.LSTM(8, 8, 2, dropout=p, batch_first=True), lambda layer, x: layer(x)[0]),
    "gru": (lambda p: nn.GRU(8, 8, 2, dropout=p, batch_first=True), lambda layer, x: layer(x)[0]),
    "rnn": (lambda p: nn.RNN(8, 8, 2, dropout=p, batch_first=True), lambda layer, x: layer(x)[0]),
    "attention": (
        lambda p: nn.MultiheadAttention(8, 2, p, batch_first=True),
        lambda layer, x: layer(x, x, x)[0],
    ),
    "encoder": (
        lambda p: nn.TransformerEncoderLayer(8, 2, 8, p, batch_first=True),
        lambda layer, x: layer(x),
    ),
    "fused": (FusedAttention, lambda layer, x: layer(x)),
    "guarded": (InTrainingOnly, lambda layer, x: layer(x)),
}


@pytest.mark.parametrize("rate", [0.0, 0.25])
@pytest.mark.parametrize("name", LAYERS)
def test_built_in_dropout_is_listed_as_skipped(name, rate):
    build, call = LAYERS[name]
    plan = uq.convert(Sequence(build(rate), call), "mc-dropout", example_input=torch.randn(2, 5, 4)).plan
    expected = ["layer.self_attn" if name == "encoder" else "layer"] if rate else []
    assert [skip.path for skip in plan.skips] == expected
    assert all("0.25" in skip.reason for skip in plan.skips)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.kind, self.age = mlp(16), nn.Linear(16, 4), nn.Linear(16, 1)

    def forward(self, x):
        features = self.body(x).relu()
        return {"logits": self.kind(features), "years": self.age(features)}


@pytest.mark.parametrize("method", FIRST_CASE_OF_METHOD)
def test_the_plan_names_a_second_head(method):
    options = FIRST_CASE_OF_METHOD[method].options_for
    model = uq.convert(
        net := filled(TwoHeads()), method, example_input=batch((6,)), start="all", **options(net)
    )
    summary = model.plan.summary()
    assert "'years'" in summary and "second head is left unconverted: age." in summary
    assert "main output" not in uq.convert(filled(mlp()), method, **options(mlp())).plan.summary()
