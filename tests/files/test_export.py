import json
import sys
from dataclasses import replace

import networks
import onnx
import onnxruntime
import pytest
import torch
from commands import run
from grids import FULL, half
from method_table import CASES, FIRST_CASE_OF_METHOD, fitted
from networks import Branching, TinyResNet, batch, filled, mlp, segmenter, small_cnn, vit
from torch import nn
from torch.testing import assert_close

import uqconvert as uq

CLOSE = {"atol": 3e-5, "rtol": 1e-3}
CLASS_OUTPUTS = ["probs", "entropy", "aleatoric", "epistemic"]


def in_onnxruntime(path, **inputs):
    session = onnxruntime.InferenceSession(path)
    values = session.run(None, {name: x.numpy() for name, x in inputs.items()})
    return {each.name: torch.from_numpy(v) for each, v in zip(session.get_outputs(), values, strict=True)}


def check(model, path, shape, names=CLASS_OUTPUTS, **settings):
    uq.export(model, path, **settings)
    program = None if path.suffix == ".onnx" else torch.export.load(path).module()
    for size in (1, 7):
        x = batch(shape, size, seed=size)
        outputs = in_onnxruntime(path, input=x) if program is None else program(x)
        expected = model.predict(x, **settings)
        assert list(outputs) == names and (size == 1 or outputs[names[-1]].max() > 1e-6)
        assert_close(outputs, {name: getattr(expected, name) for name in names}, **CLOSE)


# ONNX is translated from the same captured graph, so only methods with operators of their own need it too.
WITH_OWN_OPERATORS = ("abnn-element", "batch-ensemble", "laplace", "moments", "packed")


@pytest.mark.parametrize("name", half([*FIRST_CASE_OF_METHOD, "abnn-element"], 0, WITH_OWN_OPERATORS))
def test_every_method_matches_its_export(name, tmp_path):
    case, ending = CASES[name], "onnx" if FULL or name in WITH_OWN_OPERATORS else "pt2"
    model = fitted(case, filled(small_cnn()), (3, 8, 8))
    if case.method == "mimo":  # Its members hardly part in so few steps.
        with torch.no_grad():
            for values in model.sampler.variations[0].values:
                values[1:] *= 1.5
    model.task = replace(model.task, temperature=1.7)
    check(model, tmp_path / f"model.{ending}", (3, 8, 8), samples=2, seed=4)


def test_a_torch_export_program_of_a_residual_network_matches(tmp_path):
    model = fitted(CASES["moments"], filled(TinyResNet()), (3, 8, 8))
    check(model, tmp_path / "model.pt2", (3, 8, 8), samples=2)


@pytest.mark.parametrize(
    ("make", "shape", "options"),
    [
        (lambda: mlp(1), (6,), {"task": "binary"}),
        (mlp, (6,), {"task": "multilabel"}),
        (segmenter, (3, 8, 8), {"task": "segmentation", "views": True}),
        (vit, (3, 32, 32), {}),
    ],
)
def test_other_tasks_and_networks(make, shape, options, tmp_path):
    model = uq.convert(filled(make()), "mc-dropout", example_input=batch(shape), p=0.3, **options)
    check(model, tmp_path / "model.onnx", shape, samples=2)


@pytest.mark.parametrize(("method", "head"), [("mc-dropout", "gaussian"), ("moments", "none")])
def test_regression_is_in_original_units(method, head, tmp_path):
    x = 10 + 5 * batch((6,), 64)
    model = uq.convert(filled(mlp(2)), method, task="regression", scaling="standard", head=head)
    uq.finetune(model, (x, 100 * x[:, :2]), epochs=1, progress=False)
    check(model, tmp_path / "model.onnx", (6,), ["mean", "variance"], samples=3)


def test_a_joined_ensemble(tmp_path):
    nets = [filled(mlp(), 0), uq.convert(filled(mlp(), 1), "mc-dropout")]
    check(uq.convert(nets, "ensemble"), tmp_path / "model.onnx", (6,), samples=4)


@pytest.mark.filterwarnings("ignore:The weights of a duo")
def test_a_duos_partner_runs_only_in_the_branch_for_unsettled_inputs(tmp_path):
    model = uq.convert(net := filled(mlp()), "duo", partner=filled(mlp(), 5))
    x, y = networks.labelled(net, (6,))
    uq.calibrate(model, (x, y), coverage=None, false_alarm=None, mean_draws=1.5)
    uq.export(model, path := tmp_path / "model.onnx")
    nodes, expected = onnx.load(path).graph.node, model.predict(x)
    (branch,) = (each.g.node for node in nodes for each in node.attribute if each.name == "then_branch")
    assert [sum(node.op_type == "Gemm" for node in each) for each in (nodes, branch)] == [3, 3]
    for rows in (expected.draws == 1, expected.draws == 2, expected.draws > 0):
        found = in_onnxruntime(path, input=x[rows])
        assert rows.any()
        assert_close(found, {name: getattr(expected, name)[rows] for name in CLASS_OUTPUTS}, **CLOSE)


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.body = nn.Embedding(9, 6), mlp()

    def forward(self, tokens, mask):
        return {"logits": self.body((self.embedding(tokens) * mask[..., None]).sum(1))}


def test_keyword_inputs_keep_their_names(tmp_path):
    x = {"tokens": torch.arange(15).view(5, 3) % 9, "mask": torch.ones(5, 3, dtype=torch.int64)}
    model = uq.convert(filled(Keywords()), "abnn", example_input=x)
    uq.export(model, tmp_path / "model.onnx", samples=2)
    assert_close(in_onnxruntime(tmp_path / "model.onnx", **x)["probs"], model.predict(x, 2).probs, **CLOSE)


@pytest.mark.parametrize("method", ["abnn", "batch-ensemble", "mc-dropout"])
def test_shared_weights_are_stored_once(method, tmp_path):
    net = nn.Sequential(
        *(nn.Conv2d(3, 256, 1), nn.ReLU(), nn.Conv2d(256, 256, 3), nn.BatchNorm2d(256)),
        *(nn.Flatten(), nn.Linear(256, 4)),
    )
    model = uq.convert(filled(net), method, example_input=batch((3, 3, 3)), start="all")
    uq.export(model, tmp_path / "model.onnx", samples=2)
    assert (tmp_path / "model.onnx").stat().st_size < 1.1 * sum(p.nbytes for p in net.parameters())


def test_the_command_writes_metadata_and_a_graph_with_no_randomness(tmp_path, capsys):
    options = {"class_names": list("abcd"), "preprocessing": {"input_size": 8}}
    model = uq.convert(filled(small_cnn()), "mc-dropout", **options)
    uq.calibrate(model, (batch((3, 8, 8), 80), torch.arange(80) % 4), samples=2)
    uq.save(model, tmp_path / "model.safetensors")
    arguments = ["-o", tmp_path / "model.onnx", "--arch", f"{networks.__file__}:small_cnn"]
    assert run(capsys, "export", tmp_path / "model.safetensors", *arguments)[0] == 0
    file = onnx.load(tmp_path / "model.onnx")
    metadata = json.loads({each.key: each.value for each in file.metadata_props}["uqconvert"])
    assert metadata["class_names"] == list("abcd") and metadata["preprocessing"]["input_size"] == [3, 8, 8]
    assert metadata["flag"] == {"detector": "auto", "bound": model.policy.ood_threshold}
    assert metadata["samples"] == 2 and "ood_bound" not in metadata["thresholds"]
    assert file.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    assert not [node for node in file.graph.node if node.op_type.startswith(("Random", "Bernoulli"))]
    assert sys.prefix.encode() not in (tmp_path / "model.onnx").read_bytes()


def test_refusals_leave_no_file(tmp_path, monkeypatch):
    with pytest.raises(uq.UQError, match="finetune"):
        uq.export(uq.convert(mlp(), "tradi"), tmp_path / "model.onnx")
    with pytest.raises(uq.UQError, match="names no format"):
        uq.export(uq.convert(mlp(), "abnn"), tmp_path / "model.pt")
    with pytest.raises(uq.UQError, match="branch on values"):
        uq.export(uq.convert(Branching(), "abnn", example_input=batch((6,))), tmp_path / "model.onnx")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(uq.UQError, match="pip install onnxscript"):
        uq.export(uq.convert(mlp(), "abnn"), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
