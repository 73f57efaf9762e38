"""Networks as people really have them: convert, fine-tune, save and load each."""

import copy

import pytest
import torch
import transformers
from grids import pairs
from networks import TinyResNet, batch, filled, mlp
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torchvision import models

import uqconvert as uq
from uqconvert.engine.graph.inputs import Inputs, main_output

METHODS = ["abnn", "mc-dropout", "batch-ensemble", "tradi"]
TOKENS = {
    "input_ids": torch.arange(36).view(6, 6) % 20,
    "attention_mask": (torch.arange(6) <= torch.arange(6)[:, None]).long(),
}
VECTORS, IMAGES = batch((6,), 6), batch((3, 16, 16), 6)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.side, self.body = nn.Linear(2, 6), mlp()

    def forward(self, x, side, scale=None):
        return self.body(x + self.side(side) * (1 if scale is None else scale))


class Returning(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.body, self.auxiliary, self.form = mlp(), nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 4)), form

    def forward(self, x):
        return self.form(self.body(x), self.auxiliary(x) if self.training else x)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.LayerNorm(2), nn.Linear(6, 4)
        self.attention = nn.MultiheadAttention(2, 1, batch_first=True)

    def forward(self, x):
        x = self.norm(x.view(-1, 3, 2)) + x.view(-1, 3, 2)
        return self.head(self.attention(x, x, x, need_weights=False)[0].flatten(1))


def encoder():
    layer = nn.TransformerEncoderLayer(6, 2, 12, batch_first=True)
    return nn.Sequential(
        nn.Unflatten(1, (1, 6)), nn.TransformerEncoder(layer, 2), nn.Flatten(), nn.Linear(6, 4)
    )


def tied():
    net = nn.Sequential(nn.Linear(6, 32), nn.LayerNorm(32), nn.Linear(32, 32), *mlp()[1:])
    net[5].weight = net[2].weight
    return net


def normed(apply):
    net = filled(mlp())
    apply(net[3])
    return net


def hugging_face(name, **config):
    kind = "Sequence" if name == "DistilBert" else "Image"
    return getattr(transformers, f"{name}For{kind}Classification")(
        getattr(transformers, f"{name}Config")(num_labels=4, **config)
    )


NETWORKS = {
    "tuple of inputs": (TwoInputs, (VECTORS, VECTORS[:, :2])),
    "keyword inputs": (TwoInputs, {"side": VECTORS[:, :2], "x": VECTORS}),
    "tuple output": (lambda: Returning(lambda *both: both), VECTORS),
    "dict output": (lambda: Returning(lambda main, aux: {"aux": aux, "logits": main}), VECTORS),
    "MultiheadAttention": (Attention, VECTORS),
    "TransformerEncoder": (encoder, VECTORS),
    "tied weights": (tied, VECTORS),
    "weight norm": (lambda: normed(parametrizations.weight_norm), VECTORS),
    "old weight norm": (lambda: normed(nn.utils.weight_norm), VECTORS),
    "pruned": (lambda: normed(lambda layer: prune.l1_unstructured(layer, "weight", 0.3)), VECTORS),
    "DataParallel": (lambda: nn.DataParallel(mlp()).cpu(), VECTORS),
    "torch.compile": (lambda: torch.compile(mlp(), backend="eager"), VECTORS),
    "ViT": (
        lambda: hugging_face(
            "ViT",
            hidden_size=8,
            num_hidden_layers=2,
            num_attention_heads=2,
            intermediate_size=8,
            image_size=16,
            patch_size=8,
        ),
        {"pixel_values": IMAGES},
    ),
    "ResNet": (
        lambda: hugging_face("ResNet", embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1]),
        {"pixel_values": IMAGES},
    ),
    "DistilBert": (
        lambda: hugging_face("DistilBert", dim=8, n_layers=2, n_heads=2, hidden_dim=8, vocab_size=20),
        TOKENS,
    ),
}
BUILT_BY_NAME = ("ViT", "ResNet", "DistilBert")


def call(net, x):
    inputs = Inputs.of(x)
    return net(*inputs.args, **inputs.kwargs)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("name", "method"), pairs(NETWORKS, METHODS, whole=["tied weights"]))
def test_the_whole_way(name, method, tmp_path):
    make, x = NETWORKS[name]
    source = filled(make())
    expected = call(source, x)
    model = uq.convert(source, method, example_input=x, start="all")
    with model.noise_off():
        output = call(model, x)
    assert type(output) is type(expected)
    assert_close(main_output(output), main_output(expected), atol=1e-4, rtol=1e-4)
    uq.finetune(model, [(x, torch.arange(6) % 4)] * 3, epochs=2, progress=False)
    draws = model.sample(x)
    assert draws.std(0).max() > 0
    with_gradients = main_output(call(model, x))
    assert_close(with_gradients.softmax(1), model.predict(x).probs, atol=1e-4, rtol=1e-4)
    uq.save(model, tmp_path / "model.safetensors")
    loaded = uq.load(tmp_path / "model.safetensors", base=None if name in BUILT_BY_NAME else make())
    assert_close(loaded.sample(x), draws, atol=1e-4, rtol=1e-4)
    assert_close(main_output(call(source, x)), main_output(expected))


def test_in_train_mode_every_output_comes_from_the_draw():
    model = uq.convert(filled(NETWORKS["DistilBert"][0]()), "abnn").train()
    output = model(**TOKENS, labels=torch.arange(6) % 4)
    of_first_mode = model.sampler.class_weights[0]
    assert_close(output.loss, nn.functional.cross_entropy(output.logits, torch.arange(6) % 4, of_first_mode))
    output.loss.backward()
    assert model.sampler.variations[0].weight.grad.abs().sum() > 0


def test_a_torchvision_segmenter_loads_by_name_and_lists_its_auxiliary_head(tmp_path):
    net = filled(
        models.segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None, num_classes=3, aux_loss=True)
    )
    x = batch((3, 32, 32), 2)
    model = uq.convert(net, "abnn", task="segmentation", example_input=x, modes=1)
    assert [skip.path for skip in model.plan.skips] == ["aux_classifier.1"]
    uq.save(model, tmp_path / "model.safetensors")
    with torch.no_grad():
        assert_close(uq.load(tmp_path / "model.safetensors")(x)["out"].softmax(1), model.predict(x).probs)


@pytest.mark.parametrize(("method", "dtype"), pairs(METHODS, [torch.float16, torch.bfloat16, torch.float64]))
def test_other_precisions(method, dtype, tmp_path):
    source, x = filled(TinyResNet()), batch((3, 8, 8), 16)
    model = uq.convert(copy.deepcopy(source).to(dtype), method, example_input=x)
    uq.finetune(model, (x, source(x).argmax(1)), epochs=2, batch_size=4, progress=False)
    prediction = model.predict(x)
    assert model.dtype == dtype and prediction.epistemic.max() > 0
    assert_close(prediction.probs.float(), source(x).softmax(1), atol=0.3, rtol=0)
    uq.save(model, tmp_path / "model.safetensors")
    assert torch.equal(
        uq.load(tmp_path / "model.safetensors", base=TinyResNet()).predict(x).probs, prediction.probs
    )
