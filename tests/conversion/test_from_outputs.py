"""A model whose inputs are another model's outputs."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import uqconvert as uq

NAMES = np.array(["dog", "cat", "bird"])


def scores(count=1500, seed=0, classes=3):
    """Logits that are twice too sharp, their probabilities, and labels."""
    generator = torch.Generator().manual_seed(seed)
    logits = 3 * torch.randn(count, classes, generator=generator)
    y = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
    return (2 * logits).numpy(), (2 * logits).softmax(1).numpy(), y.numpy()


def frame(values, y, columns=NAMES):
    return pd.DataFrame(values, columns=columns).assign(label=NAMES[y])


def answers(model, x):
    return np.array(model.class_names)[model.predict(x).label]


def test_logits_and_their_probabilities_get_the_same_temperature():
    logits, probs, y = scores()
    first = uq.calibrate(uq.from_outputs("logits"), (logits, y))
    second = uq.calibrate(uq.from_outputs("probabilities"), (probs, y))
    assert first.task.temperature == pytest.approx(2, rel=0.2)
    assert torch.allclose(first.predict(logits).probs, second.predict(probs).probs, atol=1e-3)


def test_the_whole_workflow(tmp_path):
    (_, probs, y), (_, new, truth) = scores(), scores(seed=1)
    model = uq.calibrate(uq.from_outputs("probabilities"), frame(probs, y), max_error=0.1)
    uq.save(model, tmp_path / "m.safetensors")
    loaded, test = uq.load(tmp_path / "m.safetensors"), frame(new, truth)
    p = loaded.predict(test[["bird", "dog", "cat"]])
    assert torch.equal(p.accepted, model.predict(new.tolist()).accepted)
    assert p.accepted.float().mean() > 0.4 and (p.label.numpy() != truth)[p.accepted].mean() < 0.1
    result = uq.evaluate(loaded, test)
    assert result["model"]["accuracy"] == pytest.approx((new.argmax(1) == truth).mean())
    uq.write_report(result, tmp_path / "r.html", loaded, test)
    assert "outputs probabilities" in (tmp_path / "r.html").read_text()
    assert not uq.drift(loaded, new, significance=0.001)["drifted"]
    assert uq.drift(loaded, (new + 1) / 4)["drifted"]
    worst = uq.rank(loaded, test, "label-error", top=1)[0]
    assert worst["index"] == p.probs[np.arange(len(new)), truth].argmin()


@pytest.mark.parametrize(("suffix", "columns"), [("pt2", slice(None)), ("onnx", slice(None)), ("onnx", 0)])
def test_an_export_takes_probabilities_with_zeros(tmp_path, suffix, columns):
    _, probs, y = scores()
    x = probs.round(2)[:, columns]
    model = uq.calibrate(uq.from_outputs("probabilities"), (x, y if x.ndim > 1 else y == 0), max_error=0.1)
    uq.export(model, path := tmp_path / f"m.{suffix}", decisions=True)
    rows = model.preprocess(x[:50])
    if suffix == "pt2":
        found = torch.export.load(path).module()(rows)["probs"].numpy()
    else:
        import onnxruntime

        (found,) = onnxruntime.InferenceSession(path).run(["probs"], {"input": rows.numpy()})
    assert (rows == 0).any() and np.allclose(found, model.predict(rows).probs, atol=1e-5)


@pytest.mark.parametrize("form", ["lists", "names", "npz", "csv", "loader", "frames", "from one"])
def test_every_form_of_data_gives_the_same_fit(form, tmp_path):
    logits, _, y = scores(400)
    np.savez(tmp_path / "a.npz", logits=logits, labels=NAMES[y])
    frame(logits, y).assign(id=range(400)).to_csv(tmp_path / "a.csv", index=False)
    data, names = {
        "lists": ((logits.tolist(), y.tolist()), None),
        "names": ((torch.tensor(logits), list(NAMES[y])), NAMES),
        "npz": (tmp_path / "a.npz", NAMES),
        "csv": (tmp_path / "a.csv", None),
        "loader": (DataLoader(TensorDataset(torch.tensor(logits), torch.tensor(y)), 64), None),
        "frames": ((pd.DataFrame(logits, columns=NAMES), pd.Series(NAMES[y])), None),
        "from one": ((logits, y + 1), [1, 2, 3]),
    }[form]
    model = uq.calibrate(uq.from_outputs("logits", class_names=names), data)
    expected = uq.calibrate(uq.from_outputs("logits"), (logits, y))
    assert torch.allclose(model.predict(logits).probs, expected.predict(logits).probs, atol=1e-4)


@pytest.mark.parametrize("pattern", ["{}", "p_{}", "{} score", "P({})"])
@pytest.mark.parametrize("names", [None, ["bird", "cat", "dog"]])
def test_columns_are_matched_to_classes_by_name(pattern, names):
    logits, _, y = scores(300)
    table = frame(logits + 50, y, [pattern.format(name) for name in NAMES]).assign(file="a.png")
    model = uq.calibrate(uq.from_outputs("logits", class_names=names), table)
    assert model.preprocessing.mean is None
    assert (answers(model, table.iloc[:, ::-1]) == NAMES[logits.argmax(1)]).all()


@pytest.mark.parametrize("names", [["x", "y", "z"], ["target", "decoy", "other"]])
@pytest.mark.parametrize("given", [False, True])
def test_a_class_may_have_a_usual_name_of_the_labels(names, given):
    _, probs, y = scores(300)
    table = pd.DataFrame(probs, columns=names).assign(label=np.array(names)[y])
    model = uq.calibrate(uq.from_outputs("probabilities", class_names=names if given else None), table)
    assert answers(model, table[names]).tolist() == np.array(names)[probs.argmax(1)].tolist()
    assert uq.evaluate(model, table)["examples"] == 300
    assert uq.rank(model, table[names], by="audit")


def test_beside_one_output_a_column_y_holds_the_labels():
    _, probs, y = scores(300, classes=2)
    table = pd.DataFrame({"score": probs[:, 1], "y": np.array(["n", "y"])[y]})
    assert tuple(uq.calibrate(uq.from_outputs("probabilities"), table).class_names) == ("n", "y")


def test_a_state_dict_brings_its_width():
    logits, _, y = scores(300)
    model, fresh = uq.calibrate(uq.from_outputs("logits"), (logits, y)), uq.from_outputs("logits")
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(fresh.predict(fresh.probe_inputs()).probs, model.predict(model.probe_inputs()).probs)


def test_numbered_columns_are_matched_to_indices():
    logits, _, y = scores(300)
    table = pd.DataFrame(logits, columns=["p0", "p1", "p2"]).assign(label=y)[["p2", "label", "p0", "p1"]]
    model = uq.calibrate(uq.from_outputs("logits"), table)
    assert (model.predict(table).label.numpy() == logits.argmax(1)).all()


def test_a_binary_model_takes_the_column_of_class_one():
    model = uq.from_outputs("probabilities", "binary")
    assert model.predict({"p_0": [0.9], "p_1": [0.1]}).probs.item() == pytest.approx(0.1)


def test_a_stray_column_is_not_taken_for_a_class():
    logits, _, y = scores(300)
    table = frame(logits, y).assign(age=np.linspace(0, 80, 300))
    with pytest.raises(uq.UQError, match="'age' is the largest"):
        uq.calibrate(uq.from_outputs("logits"), table)
    assert uq.calibrate(uq.from_outputs("logits", class_names=NAMES), table).task.outputs == 3


def test_a_model_that_was_fitted_on_arrays_reads_a_table_by_its_class_names():
    logits, _, y = scores(300)
    model = uq.calibrate(uq.from_outputs("logits", class_names=NAMES), (logits, y))
    assert (answers(model, frame(logits, y).iloc[:, ::-1]) == NAMES[logits.argmax(1)]).all()
    with pytest.raises(uq.UQError, match="no column for 'bird'"):
        model.predict(frame(logits, y, ["cat", "dog", "fish"]))


def test_one_column_is_a_binary_model_of_the_class_that_it_names():
    _, probs, y = scores(600, classes=2)
    table = pd.DataFrame({"p_cat": probs[:, 1], "label": NAMES[y]})
    model = uq.calibrate(uq.from_outputs("probabilities"), table)
    assert model.task.name == "binary" and model.class_names == ("dog", "cat")
    assert answers(model, [0.0, 0.1, 1.0]).tolist() == ["dog", "dog", "cat"]
    with pytest.raises(uq.UQError, match="other order"):
        uq.calibrate(uq.from_outputs("probabilities", class_names=["cat", "dog"]), table)


def test_multilabel_columns_follow_their_targets():
    logits = 3 * torch.randn(600, 2, generator=torch.Generator().manual_seed(0))
    y = torch.bernoulli(logits.sigmoid(), generator=torch.Generator().manual_seed(1))
    table = pd.DataFrame(torch.cat([logits.sigmoid(), y], 1), columns=["p_a", "p_b", "y_a", "y_b"])
    model = uq.calibrate(uq.from_outputs("probabilities", "multilabel"), table, target=["y_b", "y_a"])
    assert torch.allclose(model.predict(table).probs, logits.sigmoid().flip(1), atol=0.08)


def test_values_keep_their_units_and_get_intervals(tmp_path):
    generator = np.random.default_rng(0)
    values = generator.normal(1000, 100, 2000)
    table = pd.DataFrame({"forecast": values, "price": values + generator.normal(0, 5, 2000)})
    uq.save(uq.calibrate(uq.from_outputs("values"), table, target="price"), tmp_path / "m.safetensors")
    p = (model := uq.load(tmp_path / "m.safetensors")).predict(values)
    assert np.allclose(p.mean, values) and p.variance.sqrt().mean() == pytest.approx(5, rel=0.15)
    assert p.is_ood.float().mean() < 0.08 and model.predict([0, 2000]).is_ood.all()
    assert uq.drift(model, values + 200)["drifted"] and uq.evaluate(model, table)["model"]["rmse"] < 6
    uq.export(model, tmp_path / "m.pt2", decisions=True)


def test_a_zero_for_the_true_class_does_not_wreck_the_temperature():
    logits, _, y = scores(3000)
    generator = np.random.default_rng(0)
    votes = generator.multinomial(20, torch.tensor(logits / 2).double().softmax(1).numpy()) / 20
    assert (votes[np.arange(3000), y] == 0).sum() > 20
    model = uq.calibrate(uq.from_outputs("probabilities"), (votes, y))
    best = nn.functional.cross_entropy(torch.tensor(logits / 2), torch.tensor(y))
    assert model.task.temperature < 1.4 and uq.evaluate(model, (votes, y))["model"]["nll"] < best + 0.06


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("probabilities", lambda logits, probs: logits, "no probability"),
        ("probabilities", lambda logits, probs: probs[:, :2], "sum to"),
        ("logits", lambda logits, probs: probs.round(3), "as probabilities do"),
        ("logits", lambda logits, probs: probs[:, 0], "as probabilities do"),
        ("logits", lambda logits, probs: np.where(logits > 9, np.nan, logits), "holds nan"),
        ("logits", lambda logits, probs: logits[:, :, None], "have shape"),
    ],
)
def test_outputs_of_another_kind_are_refused_and_leave_the_width_open(kind, change, message):
    (logits, probs, y), model = scores(200), uq.from_outputs(kind)
    with pytest.raises(uq.UQError, match=message):
        uq.calibrate(model, (change(logits, probs), y % 2))
    assert model.predict(scores(10, classes=5)[kind != "logits"]).probs.shape == (10, 5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: uq.from_outputs("scores"), "no outputs of the kind"),
        (lambda: uq.from_outputs("values", "binary"), "does not fit"),
        (lambda: uq.from_outputs("logits", class_names=["a", "a"]), "different names"),
        (lambda: uq.from_outputs("logits", class_names=["a", "b"]).predict(scores(9)[0]), "2 class names"),
        (lambda: uq.from_outputs("probabilities", "binary").predict([0.5, 1.5]), "no probability"),
        (lambda: uq.finetune(uq.from_outputs("logits"), scores(9)[::2]), "needs a network's weights"),
        (lambda: uq.convert(uq.from_outputs("logits"), "moments"), "needs a network's weights"),
        (lambda: uq.compare(uq.from_outputs("logits"), *[scores(99)[::2]] * 2), "needs a network's weights"),
        (lambda: uq.convert(lambda x: x, "source"), "from_outputs"),
        (lambda: uq.convert("resnet50.pt", "source"), "load its weights"),
    ],
)
def test_errors_say_what_to_do(call, message):
    with pytest.raises(uq.UQError, match=message):
        call()
