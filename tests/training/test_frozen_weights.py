import pytest
import torch
from grids import half
from method_table import CASES, fit
from networks import TinyResNet, batch, filled, labelled, mlp
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import uqconvert as uq
from uqconvert.engine.graph.rewriting import tensor_at
from uqconvert.methods.shared.posterior.coverage import covered_names

pytestmark = pytest.mark.filterwarnings("ignore::uqconvert.UQWarning")
SHAPE = (3, 8, 8)


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Conv2d(base.in_channels, 2, 1, base.stride, bias=False)
        self.up = nn.Conv2d(2, base.out_channels, 1, bias=False)

    def forward(self, x):
        return self.base(x) + 0.1 * self.up(self.down(x))


def adapted():
    """Frozen but for an adapter in each block, the head, and one norm's bias."""
    net = TinyResNet().requires_grad_(False)
    for block in (*net.layer1, *net.layer2):
        block.conv2 = LoRA(block.conv2)
    net.fc.requires_grad_(True)
    net.layer2[0].bn2.bias.requires_grad_(True)
    return filled(net)


def changed(model, source):
    net = model.sampler.source_net()
    return {
        name for name, value in source.state_dict().items() if not torch.equal(tensor_at(net, name), value)
    }


def frozen(source):
    return {name for name, parameter in source.named_parameters() if not parameter.requires_grad}


ON_ADAPTERS = [name for name, case in CASES.items() if case.method not in ("packed", "duo")]


@pytest.mark.parametrize("name", half(ON_ADAPTERS, 0, ("abnn-element", "batch-ensemble-norms", "mcbn")))
def test_no_method_changes_a_frozen_weight_or_its_statistics(name, tmp_path, monkeypatch):
    monkeypatch.setattr("uqconvert.training.finetuning.should_freeze", lambda *_: False)
    source, case = adapted(), CASES[name]
    model = uq.convert(source, case.method, example_input=batch(SHAPE), **case.options_for(source))
    assert set(model.plan.frozen) == frozen(source) and "frozen in the source" in str(model.plan)
    uq.save(fit(model, labelled(source, SHAPE)), tmp_path / "model.safetensors")
    model = fit(
        uq.load(tmp_path / "model.safetensors", base=adapted().requires_grad_(True)), labelled(source, SHAPE)
    )
    statistics = {name for name, _ in source.named_buffers() if not name.startswith("layer2.0.bn2")}
    assert not changed(model, source) & (frozen(source) | statistics)
    assert model.predict(batch(SHAPE)).epistemic.max() > 0


@pytest.mark.parametrize("method", ["vi", "swag", "tradi", "sgmcmc"])
def test_a_posterior_covers_every_adapter_and_nothing_frozen(method):
    source = adapted()
    trainable = {name for name, p in source.named_parameters() if p.requires_grad and "bn" not in name}
    assert set(covered_names(uq.convert(source, method, example_input=batch(SHAPE)).plan)) == trainable


def test_a_few_frozen_weights_do_not_widen_the_converted_part():
    source = filled(nn.Sequential(*mlp(32), *mlp()[3:], nn.Linear(4, 4)))
    usual = uq.convert(source, "vi").plan
    source[0].bias.requires_grad_(False)
    assert uq.convert(source, "vi").plan.edits == usual.edits


def test_hmc_leaves_a_frozen_head_for_the_trainable_weights():
    source = filled(mlp()).requires_grad_(False)
    source[3].requires_grad_(True)
    assert covered_names(uq.convert(source, "hmc").plan) == ["3.weight", "3.bias"]


@pytest.mark.parametrize("ask", [False, True])
def test_frozen_weights_train_if_asked_or_if_all_are_frozen(ask):
    source = adapted() if ask else adapted().requires_grad_(False)
    model = uq.convert(source, "mc-dropout", example_input=batch(SHAPE), start="all", train_frozen=ask)
    assert "frozen" not in str(model.plan)
    assert changed(fit(model, labelled(source, SHAPE)), source) >= frozen(source)


def test_a_new_head_does_not_make_a_wholly_frozen_network_partly_so():
    assert not uq.convert(filled(mlp()).requires_grad_(False), "vi", num_classes=3).plan.frozen


def test_packed_replaces_frozen_layers_only_if_asked():
    source = filled(TinyResNet())
    source.layer1.requires_grad_(False)
    assert uq.convert(source, "packed", example_input=batch(SHAPE)).plan.frozen
    source.layer2.requires_grad_(False)
    with pytest.raises(uq.UQError, match="train_frozen"):
        uq.convert(source, "packed", example_input=batch(SHAPE))
    assert uq.convert(source, "packed", example_input=batch(SHAPE), train_frozen=True).plan.edits


@pytest.mark.parametrize("ask", [False, True])
def test_joined_networks_keep_their_frozen_weights_unless_asked(ask):
    sources = [filled(adapted(), seed) for seed in (0, 1)]
    model = uq.convert(sources, "ensemble", example_input=batch(SHAPE), train_frozen=ask)
    assert ("frozen in the source" in str(model.plan)) != ask
    fit(model, labelled(sources[0], SHAPE))
    for part, source in zip(model.sampler.parts(), sources, strict=True):
        assert bool(changed(part, source) & frozen(source)) == ask


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reparametrise", [weight_norm, nn.utils.weight_norm, nn.utils.spectral_norm])
def test_a_weight_that_is_computed_from_frozen_ones_is_frozen(reparametrise):
    source = nn.Sequential(reparametrise(nn.Linear(6, 8)).requires_grad_(False), nn.ReLU(), nn.Linear(8, 3))
    assert set(uq.convert(source, "vi").plan.frozen) == {"0.weight", "0.bias"}
    assert not uq.convert(source.requires_grad_(False), "vi").plan.frozen
