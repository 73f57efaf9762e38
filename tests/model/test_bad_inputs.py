"""Values that are not numbers, and inputs of the wrong type, width or device."""

import pytest
import torch
from grids import half
from method_table import FIRST_CASE_OF_METHOD, fit, fitted
from networks import batch, filled, labelled, mlp, segmenter, small_cnn
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

import uqconvert as uq

pytestmark = pytest.mark.filterwarnings("ignore::uqconvert.UQWarning")
NET = filled(mlp())
X, Y = labelled(NET, (6,), 100)


class Stream(IterableDataset):
    def __init__(self, x, y):
        self.pairs = list(zip(x, y, strict=True))

    def __iter__(self):
        return iter(self.pairs)


CONTAINERS = {
    "tensors": lambda x, y: (x, y),
    "arrays": lambda x, y: (x.numpy(), y.numpy()),
    "tensor dataset": TensorDataset,
    "subset": lambda x, y: Subset(TensorDataset(x.flip(0), y.flip(0)), range(99, -1, -1)),
    "examples": lambda x, y: list(zip(x, y, strict=True)),
    "batches": lambda x, y: list(zip(x.split(16), y.split(16), strict=True)),
    "shuffling loader": lambda x, y: DataLoader(TensorDataset(x, y), 16, shuffle=True),
    "stream": Stream,
    "loader of a stream": lambda x, y: DataLoader(Stream(x, y), 16),
}
STEPS = {
    "training": lambda model, data: uq.finetune(model, data, epochs=1, progress=False),
    "validation": uq.calibrate,
    "test": uq.evaluate,
    "unfamiliar": lambda model, data: uq.evaluate(model, (X, Y), ood={"far": data}),
}


def spoilt(tensor, value=torch.nan):
    tensor = tensor.clone()
    tensor[57].view(-1)[-1] = value
    return tensor


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("container", CONTAINERS)
def test_the_example_is_named_by_its_place_in_the_users_data(container, step):
    value = -torch.inf if step == "test" else torch.nan
    with pytest.raises(uq.UQError, match=rf"Example 57 of the {step} data.* {value} in its input at \[5\]"):
        STEPS[step](uq.convert(NET, "mc-dropout"), CONTAINERS[container](spoilt(X, value), Y))


@pytest.mark.parametrize("container", ["tensors", "examples", "shuffling loader"])
def test_compare_names_the_example(container):
    bad, good = CONTAINERS[container](spoilt(X), Y), (X + 1, Y)
    for name, data in (("training", (bad, good)), ("validation", (good, bad))):
        with pytest.raises(uq.UQError, match=f"Example 57 of the {name} data"):
            uq.compare(NET, *data, methods=["laplace"], progress=False)


def test_calibrate_names_the_example_among_those_for_the_flag():
    model = uq.convert(NET, "abnn")
    with pytest.raises(uq.UQError, match="Example 57 of the training data"):
        uq.calibrate(model, (X + 1, Y), train=spoilt(X))
    with pytest.raises(uq.UQError, match="Example 57 of the unfamiliar data 'outliers'"):
        uq.calibrate(model, (X + 1, Y), outliers=spoilt(X))


def test_a_subset_that_leaves_the_example_out_is_accepted():
    data = Subset(TensorDataset(spoilt(X), Y), range(50))
    assert uq.evaluate(uq.convert(NET, "abnn"), data)["examples"] == 50


def test_an_infinite_target_is_named():
    with pytest.raises(uq.UQError, match=r"Example 57 .* in its target"):
        uq.evaluate(
            uq.convert(NET, "abnn", task="regression"), list(zip(X, spoilt(X[:, :4], torch.inf), strict=True))
        )


def test_a_table_names_its_file_and_row(tmp_path):
    (tmp_path / "rows.csv").write_text("a,b,y\n1,2,0\n3,inf,1\n")
    model = uq.convert(nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 2)), "mc-dropout")
    with pytest.raises(uq.UQError, match=r"rows\.csv, row 3, column 'b'"):
        uq.calibrate(model, tmp_path / "rows.csv", target="y")


WRONG = {
    "uint8": lambda x: x.to(torch.uint8),
    "int64": lambda x: x.long(),
    "bool": lambda x: x > 0,
    "complex": lambda x: x.to(torch.complex64),
    "narrow": lambda x: x[:, :2],
    "flat": lambda x: x.flatten(1)[:, 0],
    "meta": lambda x: x.to("meta"),
    "two": lambda x: (x, x),
    "keywords": lambda x: {"pixels": x, "voxels": x},
}


def calls(model, x, y, folder):
    yield lambda: model.predict(x)
    yield lambda: model.sample(x)
    yield lambda: model.eval()(x)
    yield lambda: model.train()(x)
    yield lambda: model.loss(x, y)
    yield lambda: fit(model, (x, y))
    yield lambda: uq.calibrate(model, (x, y))
    yield lambda: uq.evaluate(model, (x, y))
    yield lambda: uq.export(model, folder / "model.pt2", x)


@pytest.mark.parametrize("method", half(FIRST_CASE_OF_METHOD))
def test_no_wrong_input_ends_in_a_raw_error(method, tmp_path):
    model = fitted(FIRST_CASE_OF_METHOD[method], NET, (6,))
    for wrong in WRONG.values():
        for call in calls(model, wrong(X), Y, tmp_path):
            with pytest.raises(uq.UQError, match=r"inputs of shape|meta device|unclear which"):
                call()
    # One batch among others, where the first gives no hint.
    late = [(X[:48], Y[:48]), (X[48:96, :2], Y[48:96])]
    for step in (fit, uq.calibrate, uq.evaluate):
        with pytest.raises(uq.UQError, match="shape"):
            step(model, late)


TASKS = {
    "classification": (small_cnn, (3, 8, 8), torch.zeros(60).long()),
    "binary": (lambda: mlp(1), (6,), torch.zeros(60)),
    "multilabel": (mlp, (6,), torch.zeros(60, 4)),
    "segmentation": (segmenter, (3, 8, 8), torch.zeros(60, 8, 8).long()),
    "regression": (mlp, (6,), torch.zeros(60, 4)),
}


@pytest.mark.parametrize("task", TASKS)
def test_every_task_refuses_wrong_inputs_targets_and_teachers(task, tmp_path):
    build, shape, y = TASKS[task]
    x = batch(shape, 60)
    model = uq.convert(filled(build()), "abnn", task=task, example_input=x)
    wrong_targets = [y[:7], torch.zeros(60, 7), torch.zeros(60, 3, 5, 2, 2), y.to("meta")]
    attempts = [call for wrong in WRONG.values() for call in calls(model, wrong(x), y, tmp_path)]
    attempts += [call for wrong in wrong_targets for call in list(calls(model, x, wrong, tmp_path))[4:-1]]
    attempts += [lambda wrong=wrong: model.loss(x, None, teacher=wrong) for wrong in wrong_targets]
    attempts += [lambda: model.loss(x, ["cat"] * 60), lambda: uq.evaluate(model, (x, y), source=mlp(7))]
    for attempt in attempts:
        with pytest.raises(uq.UQError):
            attempt()


def test_raw_pixels_are_sent_to_the_preprocessing():
    with pytest.raises(uq.UQError, match=r"uint8.*model\.preprocess"):
        uq.convert(small_cnn(), "abnn").predict(torch.zeros(2, 3, 16, 16, dtype=torch.uint8))


def test_a_token_that_the_network_lacks():
    net, tokens = nn.Sequential(nn.EmbeddingBag(9, 6), *mlp()), torch.arange(8).view(2, 4)
    with pytest.raises(uq.UQError, match="every index"):
        uq.convert(net, "abnn", example_input=tokens).predict(tokens + 5)


def test_a_scaled_table_is_not_broadcast_from_one_column():
    model = uq.convert(NET, "abnn", preprocessing={"columns": list("abcdef"), "mean": 1, "std": 2})
    with pytest.raises(uq.UQError, match="rows of 6 numbers"):
        model.predict(X[:, :1])


def test_a_network_that_casts_its_input_takes_any_type():
    class Casting(nn.Sequential):
        def forward(self, x):
            return super().forward(x.float())

    model = uq.convert(Casting(*NET), "abnn", example_input=X)
    assert uq.evaluate(model, (X.long(), Y))["model"] == uq.evaluate(model, (X.long().float(), Y))["model"]


def test_a_fault_that_is_not_the_inputs_is_not_blamed_on_it(monkeypatch):
    model = uq.convert(NET, "abnn")
    monkeypatch.setattr(model.sampler, "draws", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.predict(X)
