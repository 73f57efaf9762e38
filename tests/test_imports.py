"""Libraries that take seconds to import are left alone until a model needs them."""

import subprocess
import sys

import pytest
import timm.layers
import torchvision.ops

from uqconvert.engine.graph import layers

SLOW = {
    "timm",
    "torchvision",
    "transformers",
    "torch._dynamo",
    "sympy",
    "pandas",
    "pycocotools",
    "matplotlib",
}
PLAIN_NETWORK = """
import importlib, pkgutil, sys
import torch
from torch import nn
import uqconvert as uq

for module in pkgutil.walk_packages(uq.__path__, "uqconvert."):
    # The ONNX libraries import sympy. The export modules that a command needs at once come with that command.
    if not module.name.startswith(("uqconvert.__main__", "uqconvert.files.export.")):
        importlib.import_module(module.name)
print(*sys.modules)

net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3)).eval()
x = torch.randn(200, 4)
model = uq.convert(net, "mc-dropout", example_input=x[:2])
uq.calibrate(model, (x, net(x).argmax(1)))
uq.save(model, sys.argv[1])
uq.load(sys.argv[1], base=net).predict(x)
print(*sys.modules)
"""


def test_a_plain_network_needs_no_slow_library(tmp_path):
    command = [sys.executable, "-c", PLAIN_NETWORK, tmp_path / "model.uq"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    imported, used = (set(line.split()) for line in done.stdout.splitlines())
    assert "uqconvert.cli.predict" in imported
    assert not imported & (SLOW | {"scipy.stats", "scipy.optimize", "huggingface_hub"})
    assert not used & SLOW


@pytest.mark.parametrize(
    ("layer", "question"),
    [
        (torchvision.ops.FrozenBatchNorm2d(4), layers.is_plain_batch_norm),
        (timm.layers.norm_act.FrozenBatchNormAct2d(4), layers.is_plain_batch_norm),
        (timm.layers.BatchNormAct2d(4), layers.is_plain_batch_norm),
        (timm.layers.SyncBatchNormAct(4), layers.is_plain_batch_norm),
        (timm.layers.Linear(4, 4), layers.is_plain_linear),
        (timm.layers.Conv2dSame(4, 4, 3), layers.is_plain_linear),
        (timm.layers.StdConv2d(4, 4, 3), layers.is_standardised_conv),
        (timm.layers.EvoNorm2dB0(4), layers.kind_of),
        (timm.layers.FilterResponseNormTlu2d(4), layers.kind_of),
    ],
    ids=lambda value: getattr(value, "__name__", type(value).__name__),
)
def test_a_librarys_layers_are_still_where_their_names_say(layer, question):
    assert question(layer)
