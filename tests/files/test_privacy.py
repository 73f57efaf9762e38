"""Plant rows, texts and paths, and search saved files and exports for them."""

import json
import zipfile
from dataclasses import dataclass

import onnx
import pytest
import text_models
import timm
import torch
from commands import image_folders, run
from every_task import JOBS
from method_table import FIRST_CASE_OF_METHOD, Case, fit
from networks import filled
from problems import generator
from safetensors import safe_open
from torch import nn
from torch.nn import functional as F

import uqconvert as uq

pytestmark = pytest.mark.filterwarnings("ignore::uqconvert.UQWarning")
METHODS = {"source": Case("source"), **FIRST_CASE_OF_METHOD}
TASKS = ("classification", "binary", "multilabel", "segmentation", "regression", "tokens")
SHORTEST = 5


@dataclass
class Shipped:
    """All of a file's arrays, among them the lists of numbers in its JSON, and its bytes."""

    arrays: list
    content: bytes

    @classmethod
    def of(cls, path):
        content = path.read_bytes()
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                arrays, text = list(map(file.get_tensor, file.keys())), file.metadata()["uqconvert"]
        elif path.suffix == ".onnx":
            model = onnx.load(path)
            constants = [each.t for node in model.graph.node for each in node.attribute if each.HasField("t")]
            arrays = [
                torch.tensor(onnx.numpy_helper.to_array(t)) for t in (*model.graph.initializer, *constants)
            ]
            text = model.metadata_props[-1].value
        else:
            program = torch.export.load(path, extra_files=(extra := {"uqconvert.json": ""}))
            arrays, text = (
                [*program.constants.values(), *program.state_dict.values()],
                extra["uqconvert.json"],
            )
            with zipfile.ZipFile(path) as archive:
                content = b"".join(map(archive.read, archive.namelist()))
        return cls([*arrays, *lists_in(json.loads(text))], content)

    def vectors(self, width):
        """Along any axis that has this length."""
        found = [
            array.detach().double().movedim(axis, -1).reshape(-1, width)
            for array in self.arrays
            for axis in range(array.ndim)
            if array.shape[axis] == width
        ]
        return torch.cat([torch.zeros(1, width, dtype=torch.float64), *found]).nan_to_num(0, 0, 0)

    def count(self, rows):
        """How many of the rows it holds, at any length and in half precision or better: raw, centred or standardised."""
        rows = rows.double().flatten(1)
        rows = rows[rows.count_nonzero(1) >= SHORTEST]
        stored, held = F.normalize(self.vectors(rows.shape[1])), torch.zeros(len(rows), dtype=torch.bool)
        for each in (rows, F.normalize(rows)):
            centred = each - each.mean(0)
            for form in (each, centred, centred / each.std(0).clamp_min(1e-9)):
                held |= (F.normalize(form) @ stored.T).abs().amax(1) > 1 - 2e-6
        return int(held.sum())

    def count_in_order(self, rows):
        """How many of the rows of whole numbers it holds somewhere in an array."""
        flat = torch.cat([array.flatten().double() for array in self.arrays])
        windows = flat[flat == flat.round()].unfold(0, rows.shape[1], 1).unique(dim=0)
        return int((windows[:, None] == rows).all(2).any(0).sum())

    def count_of_values(self, values):
        stored = torch.cat([array.flatten().float() for array in self.arrays])
        return int(torch.isin(values.float().unique(), stored).sum())


def lists_in(value):
    if isinstance(value, list) and value and all(isinstance(each, int | float) for each in value):
        yield torch.tensor(value, dtype=torch.float64)
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from lists_in(each)


def shipped(model, path):
    uq.save(model, path) if path.suffix == ".safetensors" else uq.export(model, path, decisions=True)
    return Shipped.of(path)


@torch.no_grad()
def features_of(net, x):
    """The input and the output of each layer, with an image or a text also as its mean."""
    seen = []
    layers = [each for each in net.modules() if not list(each.children())]
    hooks = [each.register_forward_hook(lambda _, args, out: seen.extend([args[0], out])) for each in layers]
    net(x)
    for hook in hooks:
        hook.remove()
    means = [each.mean((2, 3) if each.ndim == 4 else 1) for each in seen if each.ndim > 2]
    return [each for each in seen + means if each.is_floating_point() and each[0].numel() >= SHORTEST]


def pairs():
    """Each method with one task, and each task with several methods."""
    for number, (name, case) in enumerate(METHODS.items()):
        tasks = [task for task in TASKS if JOBS[task].is_for(case) and (task, name) != ("tokens", "mcbn")]
        tasks = [task for task in tasks if (task, name) != ("tokens", "mimo")]
        yield name, tasks[number % len(tasks)]


@pytest.mark.parametrize(("method", "task"), pairs())
def test_a_file_holds_no_example_and_no_features_of_one(method, task, tmp_path):
    job, case = JOBS[task], METHODS[method]
    net, train, val = job.net(), job.data(48, 2), job.data(60, 3)
    model = uq.convert(net, method, example_input=train[0][:2], task=job.task, **case.options_for(net))
    uq.calibrate(model if method == "source" else fit(model, train), val, train=train[0])
    file, x = shipped(model, tmp_path / "m.safetensors"), torch.cat([train[0], val[0]])
    if task == "tokens":
        assert not file.count_in_order(x[:2])
    for rows in (x[:48], x[48:]):
        assert not any(file.count(each) for each in features_of(net, rows))
    assert file.count_of_values(model.predict(val[0]).ood_score) <= 1


def salaries(count, seed):
    """Twelve columns of very different sizes, in three clusters, and one person who earns far more than the rest."""
    x = torch.randn(count, 12, generator=generator(seed)) + 4 * (torch.arange(count) % 3)[:, None]
    x[0] *= 1000
    return x * torch.logspace(-2, 2, 12), torch.arange(count) % 3


def table_model(train, **settings):
    net = filled(nn.Sequential(nn.Linear(12, 40), nn.ReLU(), nn.Linear(40, 30), nn.ReLU(), nn.Linear(30, 3)))
    model = uq.convert(net, "source", example_input=train[:1])
    return net, uq.calibrate(model, salaries(120, 2), train=train, **settings)


@pytest.mark.parametrize("suffix", [".safetensors", ".onnx", ".pt2"])
def test_a_table_s_rows_are_shipped_only_with_knn(suffix, tmp_path):
    train = salaries(300, 1)[0]
    net, model = table_model(train)
    file = shipped(model, tmp_path / f"auto{suffix}")
    assert not any(file.count(each) for each in features_of(net, train))
    assert suffix == ".pt2" or str(tmp_path).encode() not in file.content
    file = shipped(table_model(train[1:], detector="knn")[1], tmp_path / f"knn{suffix}")
    assert file.count(train[1:]) == 299


def test_outliers_do_not_bring_a_bank_back(tmp_path):
    train = salaries(300, 1)[0][1:]
    between = train[:60].lerp(train[1:61], 0.5)
    assert not shipped(table_model(train, outliers=between)[1], tmp_path / "m.safetensors").count(train)


@pytest.mark.parametrize("detector", ["auto", "knn"])
def test_an_image_s_features_are_shipped_only_with_knn(detector, tmp_path):
    job = JOBS["classification"]
    net, train = job.net(), job.inputs(60, 2)
    model = uq.calibrate(
        uq.convert(net, "source", example_input=train), job.data(seed=3), train, detector=detector
    )
    file = shipped(model, tmp_path / "m.safetensors")
    assert (max(file.count(each) for each in features_of(net, train)) > 50) == (detector == "knn")


def test_too_few_examples_to_pool_leave_the_flag_on_the_prediction(tmp_path):
    with pytest.warns(uq.UQWarning, match="reads only the prediction"):
        _, model = table_model(salaries(19, 1)[0])
    assert all(key.startswith("gen.") for key in model.policy.detector.state)
    with pytest.raises(uq.UQError, match="at least 20 distinct examples"):
        table_model(salaries(19, 1)[0], detector="mahalanobis")


@pytest.mark.parametrize("public", [False, True])
def test_texts_are_not_shipped(public, tmp_path):
    (folder := tmp_path / "ward-seven").mkdir()
    reviews = [(text, label) for text, label in text_models.reviews(200) if len(text.split()) > 8]
    texts, tokenizer = [text for text, _ in reviews], text_models.tokenizer()
    example = dict(tokenizer(texts[:2], padding=True, return_tensors="pt"))
    net = text_models.network(num_hidden_layers=1)
    model = uq.convert(net, "source", example_input=example, tokenizer=tokenizer, public_example=public)
    uq.calibrate(model, text_models.write_csv(folder / "notes.csv", reviews))
    for suffix in (".safetensors",) if public else (".safetensors", ".pt2"):
        file = shipped(model, tmp_path / f"m{suffix}")
        assert file.count_in_order(example["input_ids"][:, 1:9]) == 2 * public
        assert not any(each.encode() in file.content for each in (*texts, "ward-seven", "notes.csv"))


def test_the_paths_of_a_checkpoint_and_of_the_data_are_not_saved(tmp_path, capsys):
    (folder := tmp_path / "ward-seven").mkdir()
    torch.save(filled(timm.create_model("test_resnet", num_classes=4)).state_dict(), folder / "patients.pt")
    data, file = image_folders(folder / "scans", count=12, side=16), tmp_path / "m.safetensors"
    command = ["source", folder / "patients.pt", "--arch", "test_resnet", "--input-size", 16]
    assert run(capsys, *command, "--val", data, "--output", file)[0] == 0
    assert not any(word in file.read_bytes() for word in (b"ward-seven", b"patients", b"scans", b".png"))
