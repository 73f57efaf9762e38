"""An int8 export is calibrated as it ships."""

import copy
import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from commands import run
from networks import batch, filled, labelled, mlp, small_cnn
from text_models import backend, network, reviews, write_csv
from torch import nn
from torch.testing import assert_close

import uqconvert as uq
from uqconvert.decisions.policy import Policy
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.files.export.checking import check_rounded
from uqconvert.files.export.int8 import comparing
from uqconvert.files.export.int8 import network as int8_network
from uqconvert.files.export.int8.comparing import require_not_worse
from uqconvert.files.export.int8.refitting import _require_features_read
from uqconvert.tasks.classification.measures import ClassMeasures

SHAPE = (3, 8, 8)
pytestmark = pytest.mark.filterwarnings("ignore:.*(is slower|no example of|may be worse|barely better)")


def outputs(session, **inputs):
    values = session.run(None, {name: x.numpy() for name, x in inputs.items()})
    return {end.name: torch.from_numpy(v) for end, v in zip(session.get_outputs(), values, strict=True)}


def all_nodes(graph):
    return [*graph.node, *(inner for node in graph.node for each in node.attribute for inner in each.g.node)]


def metadata_of(session):
    return json.loads(session.get_modelmeta().custom_metadata_map["uqconvert"])


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """One export with every kind of guarantee, with what set its ranges and its bounds. Examples come in pairs."""
    net, x, groups = filled(small_cnn()), batch(SHAPE, 800, seed=2), torch.arange(800) // 2
    with torch.no_grad():
        net[-1].weight *= 20
        net[-1].bias -= net(x).mean(0)
        val = x, net(x).argmax(1)
    model = uq.convert(net, "abnn", example_input=x[:2], class_names=["3", "2", "1", "0"])
    limits = {"max_error": 0.2, "min_recall": {"3": 0.5}, "min_precision": {"0": 0.5}, "coverage": 0.8}
    uq.calibrate(model, val, detector="mahalanobis", samples=3, mean_draws=2.5, groups=groups, **limits)
    found = SimpleNamespace(model=model, before=copy.deepcopy(model.state_dict()), val=val)
    found.path = tmp_path_factory.mktemp("int8") / "model.onnx"
    fit, quantised = Policy.fit, int8_network.quantised

    def fitting(tuning, calibration, *rest):
        found.scores = calibration
        return fit(tuning, calibration, *rest)

    def quantising(graph, batches):
        found.ranges = torch.cat([torch.from_numpy(each) for (each,) in batches])
        return quantised(graph, batches)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Policy, "fit", fitting)
        # As in a large network, whose trunk a calibration keeps.
        patch.setattr("uqconvert.engine.trunk_cache._FEWEST_ACTIVATIONS", 1)
        patch.setattr(int8_network, "quantised", quantising)
        found.report = uq.export(model, found.path, decisions=True, int8=True, val=val, groups=groups)
    found.session = onnxruntime.InferenceSession(found.path)
    found.outputs = outputs(found.session, input=x)
    return found


def test_the_bounds_are_set_on_the_files_own_outputs_and_not_on_the_examples_for_its_ranges(shipped):
    x, fitted = shipped.val[0], torch.stack([shipped.scores.ood_score, shipped.scores.uncertainty], 1)

    def nearest(ood_score, entropy):
        return (torch.stack([ood_score, entropy], 1) - fitted[:, None]).abs().amax(2).min(1)

    gaps, rows = nearest(shipped.outputs["ood_score"], shipped.outputs["entropy"])
    unrounded = shipped.model.predict(x)
    assert gaps.max() < 1e-3 < nearest(unrounded.ood_score, unrounded.entropy).values.median()
    for_ranges = (x.flatten(1) == shipped.ranges.flatten(1)[:, None]).all(2).nonzero()[:, 1]
    groups = torch.cat([rows, for_ranges]) // 2
    assert len(for_ranges) == 16 and len(rows) > 200 and len(groups.unique()) == len(groups)


def test_it_keeps_every_guarantee_with_bounds_of_its_own(shipped):
    own, before = metadata_of(shipped.session), json.loads(json.dumps(shipped.model.policy.to_json()))
    assert own["precision"] == "int8" and own["samples"] == 3 and own["flag"]["detector"] == "mahalanobis"
    assert own["thresholds"]["coverage"] == 0.8 and own["thresholds"]["false_alarm"] == 0.05
    asked = [own["acceptance"][name] for name in ("max_error", "min_recall", "min_precision")]
    assert asked == [0.2, {"0": 0.5}, {"3": 0.5}]
    assert own["thresholds"]["set_bound"] != before["thresholds"]["set_bound"]
    assert own["flag"]["bound"] != before["flag"]["bound"]
    assert torch.equal(shipped.outputs["is_ood"], shipped.outputs["ood_score"] > own["flag"]["bound"])
    assert shipped.outputs["accepted"].any() and len(shipped.report.guarantees) == 5
    accuracy = (shipped.outputs["probs"].argmax(1) == shipped.val[1]).float().mean().item()
    assert (
        shipped.report.int8["accuracy"] == pytest.approx(accuracy, abs=0.04)
        and shipped.report.examples == 400
    )


def test_the_model_is_not_changed(shipped):
    assert_close(shipped.model.state_dict(), shipped.before, rtol=0, atol=0)


def test_an_answer_does_not_depend_on_its_batch(shipped):
    x = shipped.val[0]
    for row in range(12):
        others = torch.cat([x[row : row + 1], 100 * x[20:22], torch.full_like(x[:1], torch.nan)])
        for found in (outputs(shipped.session, input=each) for each in (others[:1], others)):
            expected = {name: each[row] for name, each in shipped.outputs.items()}
            assert_close({name: each[0] for name, each in found.items()}, expected, atol=1e-3, rtol=1e-3)
    assert found["probs"][-1].isnan().all() and found["is_ood"][-1] and not found["accepted"][-1]


def test_draws_share_the_integers_and_the_head_stays_in_float32(shipped):
    graph = onnx.load(shipped.path).graph
    convolutions = [node for node in all_nodes(graph) if node.op_type == "QLinearConv"]
    # The detector's features take a pass without noise, and the third draw stands in the branch.
    assert len(convolutions) == 2 * 4 and len({node.input[3] for node in convolutions}) == 2
    assert sum(node.op_type == "QLinearConv" for node in graph.node) == 2 * 3
    head = shipped.model.sampler.net[-1].weight.detach().numpy()
    heads = {
        each.name for each in graph.initializer if np.array_equal(onnx.numpy_helper.to_array(each), head)
    }
    assert sum(node.op_type == "Gemm" and node.input[1] in heads for node in all_nodes(graph)) == 3


def test_no_cast_is_left_that_onnxruntime_would_warn_of(shipped):
    assert "CastLike" not in {node.op_type for node in all_nodes(onnx.load(shipped.path).graph)}


def test_the_command_on_text_whose_answers_do_not_depend_on_padding(tmp_path, capsys):
    model = uq.convert(network(num_hidden_layers=1), "source", tokenizer=backend())
    uq.save(model, file := tmp_path / "model.safetensors")
    write_csv(val := tmp_path / "val.csv", reviews(40))
    status, printed, _ = run(capsys, "export", file, "-o", tmp_path / "m.onnx", "--int8", "--val", val)
    assert status == 0 and all(
        each in printed for each in ("Accuracy", "Inputs a second", "float32,", "int8,")
    )
    assert "MatMulIntegerToFloat" in {node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node}
    session, texts = (
        onnxruntime.InferenceSession(tmp_path / "m.onnx"),
        ["fine", "the story was very dull " * 4],
    )
    alone, padded = (outputs(session, **model.preprocess(each))["probs"] for each in (texts[:1], texts))
    assert_close(alone[0], padded[0], atol=1e-6, rtol=0)


def test_a_graph_that_is_clearly_worse_leaves_the_old_file_alone(tmp_path):
    """The class is in a channel that is too small beside its neighbour to survive the rounding."""
    net = nn.Sequential(nn.Conv1d(2, 2, 1, bias=False), nn.Flatten(), nn.Linear(2, 2, bias=False))
    net[0].weight.data, net[2].weight.data = torch.eye(2)[..., None], torch.tensor([[0.0, -9], [0, 9]])
    x = batch((2, 1), 60) * torch.tensor([[1e4], [1]])
    (path := tmp_path / "model.onnx").write_text("old")
    with pytest.raises(uq.UQError, match=r"clearly worse.*accuracy is .*down from 100"):
        uq.export(
            uq.convert(net, "source", example_input=x), path, int8=True, val=(x, (x[:, 1, 0] > 0).long())
        )
    assert [*tmp_path.iterdir()] == [path] and path.read_text() == "old"


def test_what_cannot_be_quantised_is_refused_before_any_capture(shipped, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.export, "export", None)
    net, path = filled(small_cnn()), tmp_path / "model.onnx"
    source, (x, y) = uq.convert(net, "source", example_input=batch(SHAPE)), labelled(net, SHAPE)
    moments = uq.convert(filled(mlp()), "moments")
    for model, settings, cause in [
        (source, {"val": None}, "needs labelled data"),
        (source, {"int8": False}, "for an int8 export"),
        (source, {"path": path.with_suffix(".pt2")}, "for onnxruntime"),
        (source, {"seed": 1}, "seed 0"),
        (source, {"decisions": True}, "no decisions"),
        (source, {"val": x}, "needs labels"),
        (source, {"val": (x[:5], y[:5])}, "Only 5"),
        (source, {"val": (batch((3, 9, 9), 48), y)}, "validation data has others"),
        (moments, {}, "moments model cannot be quantised"),
        (shipped.model, {"val": shipped.val}, "ids are not stored"),
        (shipped.model, {"val": (x[:20], y[:20]), "groups": "rows"}, "cannot keep the model's promises"),
    ]:
        with pytest.raises(uq.UQError, match=cause):
            uq.export(model, **{"path": path, "int8": True, "val": (x, y)} | settings)
    assert not [*tmp_path.iterdir()]


def test_a_detector_that_learnt_from_train_needs_it_again(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.export, "export", None)
    net = filled(small_cnn())
    model, val = uq.convert(net, "source", example_input=batch(SHAPE)), labelled(net, SHAPE)
    uq.calibrate(model, val, train=batch(SHAPE, 64, seed=7))
    uq.save(model, file := tmp_path / "model.safetensors")
    model = uq.load(file, net)
    with pytest.raises(uq.UQError, match=r"was calibrated with train.*--train"):
        uq.export(model, tmp_path / "model.onnx", int8=True, val=val)
    model.update(calibration=replace(model.calibration, had_train=None))
    with pytest.raises(uq.UQError, match="does not say"):
        uq.export(model, tmp_path / "model.onnx", int8=True, val=val)


def test_too_little_data_for_the_detectors_features_is_refused():
    def policy(*keys):
        return SimpleNamespace(detector=SimpleNamespace(state=dict.fromkeys(keys)))

    _require_features_read(policy("head.centres"), policy("head.centres"))
    with pytest.raises(uq.UQError, match="would read only the prediction"):
        _require_features_read(policy("head.centres"), policy("gen.mean"))


def test_float32_is_timed_on_the_work_that_the_file_does(tmp_path, monkeypatch):
    net, timed = filled(small_cnn()), []
    model, val = uq.convert(net, "abnn", example_input=batch(SHAPE)), labelled(net, SHAPE)
    uq.calibrate(model, val, detector="entropy")
    monkeypatch.setattr(comparing, "_speed", lambda run, batches: timed.append((run, run(batches[0]))) or 1.0)
    report = uq.export(model, tmp_path / "model.onnx", samples=2, int8=True, val=val)
    (predict, in_float32), (_, (probs, *_)) = timed
    assert predict.__self__.request().samples == 2 and in_float32.ood_score is None and not report.guarantees
    assert_close(in_float32.probs, probs, atol=0.02, rtol=0)


def test_a_loss_that_may_be_chance_is_a_warning():
    def scored(wrong, count=100):
        columns = dict.fromkeys(
            ("epistemic", "confidence", "error_probability", "entropy", "disagreement", "energy")
        )
        correct = torch.arange(count) >= wrong
        return ClassMeasures(example=torch.arange(count), nll=torch.ones(count), correct=correct, **columns)

    with pytest.warns(uq.UQWarning, match="may be worse.*97.0%, down from 100.0%"):
        require_not_worse(scored(0), scored(3), has_classes=True)
    with pytest.raises(uq.UQError, match="clearly worse"):
        require_not_worse(scored(0), scored(6), has_classes=True)
    # A class of one in 200 is lost.
    with pytest.raises(uq.UQError, match="clearly worse"):
        require_not_worse(scored(2, 4000), scored(22, 4000), has_classes=True)
    require_not_worse(scored(200, 4000), scored(220, 4000), has_classes=True)


def test_a_file_may_differ_from_its_calibration_by_rounding_alone():
    def checked(gap):
        gives = {"probs": torch.ones(3), "ood_score": torch.ones(3)}
        unrounded = {name: each + 0.1 for name, each in gives.items()}
        found = [gives["probs"], gives["ood_score"] + gap]
        check_rounded(lambda _: found, [Inputs.of(torch.ones(3))], lambda _: gives, lambda _: unrounded)

    checked(0.2)
    with pytest.raises(uq.UQError, match="another 'ood_score'"):
        checked(1.0)


def test_a_task_that_runs_the_network_itself_is_refused(tmp_path):
    model = uq.convert(
        network("BertForQuestionAnswering", num_hidden_layers=1), "source", tokenizer=backend()
    )
    with pytest.raises(uq.UQError, match="span model cannot be quantised"):
        uq.export(model, tmp_path / "model.onnx", int8=True, val="unread.jsonl")
