import argparse
import os
import sys
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from uqconvert.checkpoints.sources import build_named, is_converted, load_source
from uqconvert.errors import UQError

FACTORY = """
from torch import nn

class Tiny(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 2))

def not_a_network():
    return 3

def broken():
    raise ValueError("no such layer")
"""


@pytest.fixture
def arch(tmp_path):
    (tmp_path / "tiny_network.py").write_text(FACTORY)
    yield f"{tmp_path}/tiny_network.py:Tiny"
    sys.modules.pop("tiny_network", None)


@pytest.fixture
def state(arch):
    # Eighths are exact in half precision.
    own = build_named(arch).state_dict()
    return {key: (torch.randint(1, 9, value.shape) / 8).to(value.dtype) for key, value in own.items()}


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def doubled(state):
    return {key: value * 2 for key, value in state.items()}


def assert_holds(source, state):
    torch.testing.assert_close(source.net.state_dict(), state, rtol=0, atol=0)
    assert not source.net.training


def refusal(path, **options):
    with pytest.raises(UQError) as caught:
        load_source(str(path), **options)
    assert caught.value.remedy
    return str(caught.value)


LAYOUTS = {
    "bare": lambda s: s,
    "nested": lambda s: {"epoch": 3, "best": torch.ones(3), "checkpoint": {"model_state_dict": s}},
    "unusual name": lambda s: {"classifier": s, "optimizer": {"state": {"exp_avg": torch.ones(9)}}},
    "tuple": lambda s: (s, 12),
    "scalars among the weights": lambda s: s | {"epoch": 3},
    "lightning": lambda s: {"state_dict": under("net._orig_mod.module.", s) | {"loss.weight": torch.ones(2)}},
    "half": lambda s: {k: v.half() if v.is_floating_point() else v for k, v in s.items()},
    "objects": lambda s: {
        "model": s,
        "args": argparse.Namespace(out=Path("runs"), data=PureWindowsPath("C:/data")),
        "scores": [np.float64(0.9), np.int32(3), np.arange(3)],
    },
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_model(tmp_path, arch, state, layout, zipped):
    torch.save(LAYOUTS[layout](state), tmp_path / "x.pt", _use_new_zipfile_serialization=zipped)
    assert_holds(load_source(str(tmp_path / "x.pt"), arch=arch), state)


@pytest.mark.parametrize("save", [torch.save, save_file])
@pytest.mark.parametrize("ending", [".pth", ".th", ".bin", ".ckpt", ".pth.tar", ".safetensors", ".PT", ""])
def test_the_content_decides_the_format(tmp_path, arch, state, save, ending):
    path = tmp_path / f"réseau{ending}"
    save(state, tmp_path / "saved")
    (tmp_path / "saved").rename(path)
    source = load_source(str(path), arch=arch)
    assert_holds(source, state)
    assert (source.stem, source.path) == ("réseau", path)


def test_a_file_from_a_gpu(tmp_path, arch, state, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save(state, tmp_path / "x.pt")
    assert b"cuda:3" in (tmp_path / "x.pt").read_bytes()
    assert_holds(load_source(str(tmp_path / "x.pt"), arch=arch), state)


@pytest.mark.parametrize(
    "layout",
    [
        lambda raw, ema: {"state_dict": raw, "state_dict_ema": ema},
        lambda raw, ema: {"model": raw, "model_ema": under("module.", ema) | {"n_averaged": torch.tensor(4)}},
        lambda raw, ema: {"state_dict": under("model.", raw) | under("model_ema.module.", ema)},
        lambda raw, ema: {"state_dict": ema, "current_model_state": raw},
    ],
)
def test_ema_is_taken_and_the_raw_weights_offered(tmp_path, arch, state, layout):
    torch.save(layout(state, doubled(state)), tmp_path / "x.pt")
    ema, raw = (load_source(str(tmp_path / "x.pt"), arch=arch, weights=kind) for kind in ("auto", "raw"))
    assert_holds(ema, doubled(state))
    assert_holds(raw, state)
    assert "took the EMA weights (--weights raw" in ema.how
    assert "took the raw weights (--weights ema" in raw.how


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (lambda s: s, {"weights": "ema"}, "no EMA weights"),
        (lambda s: {"teacher": s, "student": doubled(s)}, {}, "'teacher', 'student'"),
        (lambda s: {"epoch": 3}, {}, "holds no weights"),
        (lambda s: {k: v for k, v in s.items() if k != "1.running_var"}, {}, "missing: 1.running_var"),
        (lambda s: s | {"4.weight": torch.ones(2)}, {}, "unexpected: 4.weight"),
        (lambda s: s | {"3.bias": torch.ones(5)}, {}, "3.bias is [5], not [2]"),
        (lambda s: s | {"3.bias": torch.full((2,), torch.nan)}, {}, "NaN or infinite weights: 3.bias"),
    ],
)
def test_weights_that_do_not_fit_are_explained(tmp_path, arch, state, content, options, message):
    torch.save(content(state), tmp_path / "x.pt")
    assert message in refusal(tmp_path / "x.pt", arch=arch, **options)


@pytest.mark.parametrize("share", [0.1, 0.5, 0.99])
@pytest.mark.parametrize(
    "save", [torch.save, save_file, lambda s, p: torch.save(s, p, _use_new_zipfile_serialization=False)]
)
def test_a_truncated_file(tmp_path, arch, state, save, share):
    save(state, path := tmp_path / "x.pt")
    os.truncate(path, int(path.stat().st_size * share))
    assert "truncated or damaged" in refusal(path, arch=arch)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
        (b"\x08\x0a\x12\x07pytorch\x1a\x062.14.1", "ONNX"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"some notes", "not a PyTorch or safetensors checkpoint"),
    ],
)
def test_other_files_are_recognised(tmp_path, content, message):
    (tmp_path / "x.pt").write_bytes(content)
    assert message in refusal(tmp_path / "x.pt")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("trust_pickle", [False, True])
def test_torchscript_is_recognised(tmp_path, trust_pickle):
    torch.jit.trace(nn.Linear(2, 2), torch.ones(2)).save(tmp_path / "x.pt")
    assert "TorchScript" in refusal(tmp_path / "x.pt", trust_pickle=trust_pickle)


def test_a_converted_file_is_recognised(tmp_path, state):
    save_file(state, tmp_path / "converted", {"uqconvert": "{}"})
    save_file(state, tmp_path / "plain")
    assert [is_converted(tmp_path / name) for name in ("converted", "plain", "absent")] == [
        True,
        False,
        False,
    ]
    assert "already a converted model" in refusal(tmp_path / "converted")


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_runs_only_when_trusted(tmp_path, arch, state, protocol, zipped, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    path, marker = tmp_path / "x.pt", tmp_path / "ran"
    content = {"model": state, "extra": MakesAFolder(marker)}
    torch.save(content, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert "--trust-pickle" in refusal(path, arch=arch)
    assert not marker.exists()
    assert_holds(load_source(str(path), arch=arch, trust_pickle=True), state)
    assert marker.exists()


def test_a_whole_module(tmp_path, arch, state):
    net, path = build_named(arch), tmp_path / "x.pt"
    net.load_state_dict(state)
    torch.save(nn.DataParallel(net).half(), path)
    assert "--trust-pickle" in refusal(path)
    assert_holds(load_source(str(path), trust_pickle=True), state)
    del sys.modules["tiny_network"]
    assert "cannot be imported" in refusal(path, trust_pickle=True)
    assert_holds(load_source(str(path), arch=arch, trust_pickle=True), state)


def test_a_whole_module_from_a_training_script(tmp_path, arch, state, monkeypatch):
    net = build_named(arch)
    net.load_state_dict(state)
    with monkeypatch.context() as patch:
        patch.setattr(type(net), "__module__", "__main__")
        patch.setattr(sys.modules["__main__"], "Tiny", type(net), raising=False)
        torch.save(net, tmp_path / "x.pt")
    assert "--arch file.py:factory" in refusal(tmp_path / "x.pt", trust_pickle=True)
    assert_holds(load_source(str(tmp_path / "x.pt"), arch=arch, trust_pickle=True), state)


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        (":absent", "no function or class named 'absent'"),
        (":not_a_network", "torch.nn.Module"),
        (":broken", "ValueError: no such layer"),
        ("", "names no factory"),
    ],
)
def test_a_bad_factory(arch, ending, message):
    with pytest.raises(UQError, match=message):
        build_named(arch.removesuffix(":Tiny") + ending)


def test_a_model_that_does_not_exist(tmp_path):
    assert "does not exist" in refusal(tmp_path / "resnet50.pt")
    assert "Close names: resnet50" in refusal("resnet_50")
    assert "hf-hub:owner/name" in refusal("owner/name")
    assert "no config.json" in refusal(tmp_path)
