import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from uqconvert.checkpoints import keys

seeded = settings(derandomize=True, max_examples=40, deadline=None, database=None)
# Wrapper attributes and layer names overlap on purpose.
names = st.sampled_from(["model", "net", "backbone", "fc", "0", "1", "ema"])
wrappers = st.lists(st.one_of(names, st.sampled_from(["module", "_orig_mod"])), max_size=4)
layers = st.recursive(
    st.integers(1, 3), lambda inner: st.dictionaries(names, inner, min_size=1), max_leaves=5
)
trees = st.dictionaries(names, layers, min_size=2)


def network(tree):
    if isinstance(tree, int):
        return nn.Linear(tree, 2)
    return nn.ModuleDict({name: network(inner) for name, inner in tree.items()})


def wrapped(state, parts):
    return {".".join([*parts, key]): value for key, value in state.items()}


def assert_loads(saved, source, target):
    found = keys.match(saved, target)
    assert not found.faults, found.explain()
    keys.load_strictly(target, found)
    torch.testing.assert_close(list(target.state_dict().values()), list(source.state_dict().values()))


@seeded
@given(trees, wrappers, st.randoms(use_true_random=False))
def test_any_wrappers_in_any_order_give_the_same_weights(tree, parts, random):
    source = network(tree)
    items = list(wrapped(source.state_dict(), parts).items())
    random.shuffle(items)
    saved = {key.replace(".", ".module.", random.randint(0, 1)): value for key, value in items}
    assert_loads(saved, source, network(tree))


@seeded
@given(trees, wrappers, st.data())
def test_a_missing_weight_is_named(tree, parts, data):
    state = network(tree).state_dict()
    lost = data.draw(st.sampled_from(list(state)))
    del state[lost]
    assert keys.match(wrapped(state, parts), network(tree)).missing == [lost]


@seeded
@given(trees, wrappers, st.data())
def test_a_wrong_shape_is_named(tree, parts, data):
    state = network(tree).state_dict()
    changed = data.draw(st.sampled_from(list(state)))
    state[changed] = torch.zeros(7)
    assert f"{changed} is [7]" in keys.match(wrapped(state, parts), network(tree)).explain()


@seeded
@given(trees, wrappers, st.booleans())
def test_a_stray_layer_is_never_dropped(tree, parts, inside_the_prefix):
    stray = wrapped({"head.weight": torch.ones(2, 2)}, parts if inside_the_prefix else [])
    assert keys.match(wrapped(network(tree).state_dict(), parts) | stray, network(tree)).faults


def test_the_weights_of_a_loss_are_ignored_and_listed():
    saved = wrapped(nn.Linear(2, 2).state_dict(), ["net"]) | {"criterion.weight": torch.ones(2)}
    found = keys.match(saved, nn.Linear(2, 2))
    assert (found.faults, found.ignored, found.prefix) == (0, ["criterion.weight"], "net.")


@pytest.mark.parametrize("parts", [[], ["module"]])
def test_a_layer_really_named_module(parts):
    source, target = (nn.Linear(2, 2) for _ in range(2))
    source.module, target.module = nn.Linear(2, 2), nn.Linear(2, 2)
    assert_loads(wrapped(source.state_dict(), parts), source, target)


def test_a_tied_weight_may_be_stored_once():
    source, target = (nn.Sequential(*[nn.Linear(2, 2)] * 2) for _ in range(2))
    assert_loads({key: value for key, value in source.state_dict().items() if key[0] == "1"}, source, target)


def test_old_weight_norm_and_old_batch_norm():
    norm = nn.utils.parametrizations.weight_norm
    source, target = (nn.Sequential(norm(nn.Linear(2, 2)), nn.BatchNorm1d(2)) for _ in range(2))
    saved = source.state_dict()
    saved["0.weight_g"] = saved.pop("0.parametrizations.weight.original0")
    saved["0.weight_v"] = saved.pop("0.parametrizations.weight.original1")
    del saved["1.num_batches_tracked"]
    assert_loads(saved, source, target)


def test_quantised_weights_are_not_cast():
    saved = {"weight": torch.ones(2, 2, dtype=torch.int8), "bias": torch.ones(2)}
    assert "weight is torch.int8" in keys.match(saved, nn.Linear(2, 2)).explain()
