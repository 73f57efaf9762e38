"""Each short cut for a single request gives what the general path does."""

import json
from dataclasses import replace

import numpy as np
import pytest
import text_models
import torch
from commands import run
from networks import mlp
from torch.testing import assert_close

import uqconvert as uq
from uqconvert.engine import runner
from uqconvert.engine.draws import Draws
from uqconvert.tasks.classification.likelihood import Bernoulli, Categorical, SingleBernoulli


@pytest.mark.parametrize(
    ("likelihood", "shape"),
    [
        (Categorical("classification", 1.7, offsets=(0.1, 0, -2)), (3,)),
        (Categorical("segmentation", 0.5), (3, 4, 4)),
        (Categorical("tokens", class_axis=-1), (5, 3)),
        (Bernoulli("multilabel", 2.0), (3,)),
        (SingleBernoulli("binary"), (1,)),
    ],
)
def test_one_draw_is_combined_as_two_equal_ones_are(likelihood, shape):
    outputs = 5 * torch.randn(1, 6, *shape, generator=torch.Generator().manual_seed(0))
    outputs[0, 0], outputs[0, 1, 0] = torch.nan, -200
    one, two = (vars(likelihood.combine([Draws(outputs)] * count)) for count in (1, 2))
    assert_close(one, two, equal_nan=True, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("pairs", [False, True])
def test_a_text_alone_is_prepared_as_its_tokenizer_does_it(side, fixed, pairs, text_model):
    tokenizer, texts = text_models.tokenizer(), [row[0] for row in text_models.reviews(4, 0)]
    texts = list(zip(texts, texts[::-1], strict=True)) if pairs else texts
    prepare = replace(text_model.preprocessing, padding_side=side, fixed_length=fixed, columns=())
    how = {"padding": "max_length" if fixed else True, "max_length": prepare.max_length, "truncation": True}
    for batch in (texts, texts[:1]):
        expected = tokenizer(batch, padding_side=side, return_tensors="pt", **how)
        assert_close(prepare(batch), {name: expected[name] for name in prepare.inputs})


@pytest.fixture(scope="module")
def text_model():
    return uq.convert(text_models.network(), "source", tokenizer=text_models.tokenizer())


def test_predict_builds_a_program_only_for_enough_inputs(tmp_path, capsys, monkeypatch):
    net, x = mlp().eval(), torch.randn(60, 6, generator=torch.Generator().manual_seed(0))
    model = uq.calibrate(uq.convert(net, "source", preprocessing={"shape": (6,)}), (x, net(x).argmax(1)))
    uq.save(model, file := tmp_path / "model.safetensors")
    monkeypatch.setattr("uqconvert.cli.loading._load", lambda *_: uq.load(file, base=net))
    built, program = [], runner.Program
    monkeypatch.setattr(runner, "Program", lambda *a, **k: built.append(1) or program(*a, **k))
    rows = []
    for count in (2, 17):
        (folder := tmp_path / str(count)).mkdir()
        for at in range(count):
            np.save(folder / f"{at:02}.npy", x[at].numpy())
        printed = run(capsys, "predict", file, folder, "--json")[1]
        rows.append([json.loads(line) for line in printed.splitlines()[:2]])
        assert bool(built) == (count == 17)
    for name in ("confidence", "ood_score", "is_ood"):
        assert [row[name] for row in rows[0]] == pytest.approx([row[name] for row in rows[1]], rel=1e-3)
