"""Networks that end in probabilities. The reference is always the same network without its ending."""

import warnings
from dataclasses import dataclass

import pytest
import torch
from grids import half
from method_table import FIRST_CASE_OF_METHOD, fit
from networks import batch, filled, labelled, mlp, segmenter
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import uqconvert as uq

X = batch((6,))


class Ended(nn.Module):
    def __init__(self, body, end, in_training=None):
        super().__init__()
        self.body, self.end, self.in_training = body, end, in_training or end

    def forward(self, x):
        return (self.in_training if self.training else self.end)(self.body(x))


class Untraceable(Ended):
    def forward(self, x):
        return super().forward(x if x.abs().max() < 1e6 else -x)


def same(z):
    return z


def by_hand(z):
    return z.exp() / z.exp().sum(1, keepdim=True)


def in_place(z):
    z.sigmoid_()
    return z


ENDINGS = {
    "softmax layer": ("classification", nn.Softmax(1)),
    "softmax function": ("classification", lambda z: F.softmax(z, dim=-1)),
    "softmax by keyword": ("classification", lambda z: torch.softmax(input=z, dim=1)),
    "reshaped softmax": ("classification", lambda z: z[:, :, None].softmax(1).view(z.size(0), -1).float()),
    "log-softmax layer": ("classification", nn.LogSoftmax(1)),
    "exp of log-softmax": ("classification", lambda z: z.log_softmax(1).exp()),
    "log of softmax": ("classification", lambda z: torch.log(z.softmax(1) + 1e-9)),
    "probabilities first": ("classification", lambda z: (z.softmax(1), z)),
    "probabilities second": ("classification", lambda z: [z, z.softmax(1)]),
    "by hand beside logits": ("classification", lambda z: (by_hand(z), z)),
    "in a dict": ("classification", lambda z: {"probs": z.softmax(1), "logits": z}),
    "sigmoid layer": ("multilabel", nn.Sigmoid()),
    "sigmoid in place": ("multilabel", in_place),
    "log-sigmoid": ("multilabel", F.logsigmoid),
    "clamped sigmoid": ("multilabel", lambda z: torch.sigmoid(z).clamp(0.3, max=0.6)),
    "squeezed sigmoid": ("binary", lambda z: z.sigmoid().squeeze(1)),
}


@pytest.mark.parametrize("wrapper", [Ended, Untraceable])
@pytest.mark.parametrize("name", ENDINGS)
def test_every_ending_gives_the_model_of_its_logits_and_stays_a_drop_in(name, wrapper, tmp_path):
    task, end = ENDINGS[name]
    body = filled(mlp(1 if task == "binary" else 4))
    source, bare = wrapper(body, end).eval(), (lambda z: z.squeeze(1)) if task == "binary" else same
    model, reference = (
        uq.convert(net, "mc-dropout", task=task, example_input=X, p=0.3)
        for net in (source, wrapper(body, bare))
    )
    uq.save(model, tmp_path / "model.safetensors")
    loaded = uq.load(tmp_path / "model.safetensors", base=wrapper(mlp(body[-1].out_features), end))
    assert loaded.plan.ending == model.plan.ending and model.plan.ending.describe() in str(loaded.plan)
    expected = reference.predict(X)
    for each in (model, loaded):
        assert_close(each.sample(X), reference.sample(X))
        assert_close(each.predict(X).energy, expected.energy)
        with torch.no_grad():
            mean_logits = reference(X)
            assert_close(each(X), end(mean_logits[:, None] if task == "binary" else mean_logits))
            with each.noise_off():
                assert_close(each(X), source(X))


@pytest.mark.filterwarnings("ignore::uqconvert.UQWarning")
@pytest.mark.parametrize("method", half(FIRST_CASE_OF_METHOD, 1))
def test_every_method_fits_saves_and_scores_a_network_that_ends_in_softmax(method, tmp_path):
    body, shape = filled(mlp()), (6,)
    options = FIRST_CASE_OF_METHOD[method].options_for(Ended(body, same))
    x, data = batch(shape), labelled(body, shape)
    sources = [Ended(body, end).eval() for end in (nn.Softmax(1), same)]
    model, reference = (fit(uq.convert(net, method, example_input=x, **options), data) for net in sources)
    uq.save(model, tmp_path / "model.safetensors")
    bases = [Ended(mlp(), end) for end in (nn.Softmax(1), same)[: 1 + (method == "duo")]]
    loaded = uq.load(tmp_path / "model.safetensors", base=bases)
    expected = reference.predict(x)
    assert_close(loaded.predict(x).energy, expected.energy, atol=1e-4, rtol=1e-4)
    assert_close(loaded(x), expected.probs, atol=1e-4, rtol=1e-4)
    nll = uq.evaluate(loaded, data, source=sources[0])["source"]["nll"]
    assert nll == pytest.approx(F.cross_entropy(body(data[0]), data[1]).item(), rel=1e-4)


@pytest.mark.parametrize("end", [lambda z: z.softmax(1), nn.Softmax(1), lambda z: F.log_softmax(z, 1)])
def test_moments_reaches_the_logits_in_code_that_cannot_be_traced(end):
    class Hooked(Ended):
        def __init__(self, *args):
            super().__init__(*args)
            self.register_forward_pre_hook(lambda module, args: None)

    body = filled(mlp())
    model, reference = (uq.convert(Hooked(body, each), "moments", example_input=X) for each in (end, same))
    assert_close(model.predict(X).probs, reference.predict(X).probs)


@pytest.mark.parametrize("wrapper", [Ended, Untraceable])
@pytest.mark.parametrize("in_training", [same, nn.LogSoftmax(1), nn.Softmax(1)])
def test_train_mode_ends_as_the_source_does_there(in_training, wrapper):
    body = filled(nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 4)))
    model = uq.convert(wrapper(body, lambda z: (z.softmax(1), z), in_training), "mc-dropout", example_input=X)
    y = torch.arange(5) % 4
    with model.train().noise_off():
        assert_close(model(X), in_training(body(X)))
        assert_close(model.loss(X, y), F.cross_entropy(body(X), y))


def test_a_sigmoid_that_also_gates_is_taken_off_only_at_the_end():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.out, self.sigmoid = nn.Linear(6, 6), nn.Linear(6, 3), nn.Sigmoid()

        def logits(self, x):
            return self.out(F.dropout(x * self.sigmoid(self.gate(x)), 0.2, self.training))

        def forward(self, x):
            return self.sigmoid(self.logits(x))

    source = Gated().eval()
    model = uq.convert(source, "mc-dropout", task="multilabel")
    assert model.predict(X).epistemic.max() > 0
    with model.noise_off():
        assert_close(model.sample(X)[0], source.logits(X))


@dataclass
class Result:
    logits: torch.Tensor
    probabilities: torch.Tensor


def test_probabilities_in_an_object_follow_the_prediction():
    model = uq.convert(Ended(filled(mlp()), lambda z: Result(z, z.softmax(1))), "abnn", example_input=X)
    assert_close(model(X).probabilities, model.predict(X).probs)


@pytest.mark.parametrize(("classes", "end"), [(3, nn.Softmax2d()), (1, nn.Sigmoid())])
def test_segmentation(classes, end):
    body, x = filled(segmenter(classes)), batch((3, 8, 8))
    model = uq.convert(nn.Sequential(*body, end), "abnn", task="segmentation", example_input=x)
    assert_close(model.sample(x), uq.convert(body, "abnn", task="segmentation", example_input=x).sample(x))


def test_regression_keeps_its_sigmoid():
    source = nn.Sequential(*filled(mlp(1)), nn.Sigmoid()).eval()
    model = uq.convert(source, "mc-dropout", task="regression")
    with model.noise_off():
        assert_close(model.sample(X)[0], source(X))


def test_joined_networks_may_end_differently():
    bodies = [filled(mlp(), seed) for seed in (0, 1)]
    model = uq.convert([nn.Sequential(*bodies[0], nn.Softmax(1)), bodies[1]], "ensemble")
    assert_close(model(X), (bodies[0](X).softmax(1) + bodies[1](X).softmax(1)) / 2)


def test_an_export_gives_the_probabilities_of_the_logits(tmp_path):
    body = filled(mlp())
    uq.export(
        uq.convert(Ended(body, nn.Softmax(1)), "abnn", example_input=X), tmp_path / "model.pt2", samples=2
    )
    exported = torch.export.load(tmp_path / "model.pt2").module()(X)
    expected = uq.convert(Ended(body, same), "abnn", example_input=X).predict(X, 2).probs
    assert_close(exported["probs"], expected)


@pytest.mark.parametrize(
    ("task", "end"),
    [
        ("classification", by_hand),
        ("classification", lambda z: (z.softmax(1) + (2 * z).softmax(1)) / 2),
        ("multilabel", lambda z: 1 / (1 + torch.exp(-z))),
        ("multilabel", lambda z: 0.9 * z.sigmoid() + 0.05),
        ("binary", lambda z: z.softmax(1)[:, 1]),
    ],
)
def test_probabilities_without_logits_are_refused(task, end):
    with pytest.raises(uq.UQError, match="logits cannot be reached"):
        uq.convert(Ended(filled(mlp()), end), "mc-dropout", task=task, example_input=X)


def test_logits_that_lie_between_zero_and_one_by_chance_convert():
    net = filled(mlp(1))
    net[-1].weight.data *= 0.01
    net[-1].bias.data.fill_(0.5)
    with warnings.catch_warnings(action="error"):
        assert uq.convert(net, "mc-dropout", task="binary").plan.ending is None


def test_log_probabilities_without_logits_warn_of_the_energy():
    with pytest.warns(uq.UQWarning, match="energy"):
        uq.convert(Ended(mlp(), lambda z: z - z.logsumexp(1, keepdim=True)), "abnn", example_input=X)


@pytest.mark.parametrize(
    ("end", "task", "other"),
    [(nn.Sigmoid(), "classification", "multilabel"), (nn.Softmax(1), "multilabel", "classification")],
)
def test_a_task_that_would_change_the_ending_is_refused(end, task, other):
    with pytest.raises(uq.UQError, match=f"to '{other}'"):
        uq.convert(nn.Sequential(*mlp(), end), "abnn", task=task)


def test_a_base_without_the_ending_is_refused(tmp_path):
    uq.save(uq.convert(nn.Sequential(*mlp(), nn.Softmax(1)), "abnn"), tmp_path / "model.safetensors")
    with pytest.raises(uq.UQError, match="should come from a softmax"):
        uq.load(tmp_path / "model.safetensors", base=mlp())
