"""Named features, against hooks on the source."""

import pytest
import torch
from grids import half
from method_table import FIRST_CASE_OF_METHOD, fitted
from networks import Branching, TinyResNet, batch, filled
from torch.testing import assert_close

import uqconvert as uq
from uqconvert.engine.features import Feature, Features
from uqconvert.engine.sampler import Request

X = batch((3, 8, 8))
WANTED = {"early": Feature("layer1.1.conv1"), "head": Feature("fc")}


def by_hooks(net, wanted, x):
    seen = {}
    for name, feature in wanted.items():
        net.get_submodule(feature.path).register_forward_pre_hook(
            lambda _, args, name=name: seen.update({name: args[0].clone()})
        )
    with torch.no_grad():
        net(x)
    return seen


@torch.no_grad()
def with_features(model, wanted, x, **choices):
    request = Request(features=Features(wanted), **choices)
    with model.sampler.serving(request):
        return model.task.likelihood.combine(model.draws(model.inputs(x), request)), request.features.values


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("views", [False, True])
@pytest.mark.parametrize("method", ["source", "abnn", "mc-dropout", "moments", "batch-ensemble", "vi"])
def test_features_are_the_sources_whatever_the_draws(method, views, plain):
    model = uq.convert(filled(TinyResNet()), method, example_input=X, views=views)
    for seed, samples in ((0, None), (3, 2)):
        prediction, found = with_features(model, WANTED, X, seed=seed, samples=samples, plain=plain)
        assert_close(found, by_hooks(filled(TinyResNet()), WANTED, X), atol=1e-4, rtol=1e-4)
        assert_close(prediction.probs, model.predict(X, samples, seed).probs, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("method", half(FIRST_CASE_OF_METHOD, 0, ("duo",)))
def test_every_method_gives_the_same_features_on_both_paths(method):
    model = fitted(FIRST_CASE_OF_METHOD[method], filled(TinyResNet()), (3, 8, 8))
    fast, plain = (with_features(model, WANTED, X, seed=plain, plain=bool(plain))[1] for plain in (0, 1))
    assert fast.keys() == WANTED.keys()
    assert_close(fast, plain, atol=1e-4, rtol=1e-4)


def test_the_trunk_runs_once_for_the_draws_and_the_features():
    model, calls = uq.convert(filled(TinyResNet()), "mc-dropout", start="layer2"), []
    model.sampler.net.conv1.register_forward_hook(lambda *_: calls.append(None))
    with_features(model, WANTED, X)
    calls.clear()
    with_features(model, WANTED, X)
    assert len(calls) == 1 and model.sampler.runner.paths() == {"fused"}


def test_features_are_found_inside_a_module_that_cannot_be_traced():
    wanted, x = {"head": Feature("body.6")}, batch((6,))
    found = with_features(uq.convert(filled(Branching()), "mc-dropout", example_input=x), wanted, x)[1]
    assert_close(found, by_hooks(filled(Branching()), wanted, x))
