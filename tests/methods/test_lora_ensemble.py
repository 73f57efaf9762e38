import copy

import pytest
import timm
import torch
import transformers
from grids import pairs
from networks import TinyResNet, batch, filled, vit
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import uqconvert as uq
from uqconvert.methods.lora_ensemble import LowRankLayer, MemberHead
from uqconvert.training.probing import linear_probe


def strided():
    layers = (
        nn.Conv1d(3, 6, 3, stride=2, padding=2, dilation=2),
        nn.ReLU(),
        nn.Conv1d(6, 6, 3, padding="same"),
    )
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(24, 4))


@pytest.mark.parametrize(("make", "shape"), [(TinyResNet, (3, 8, 8)), (vit, (3, 32, 32)), (strided, (3, 8))])
def test_a_member_is_the_source_with_a_low_rank_change_of_each_weight(make, shape):
    net, x = filled(make()), batch(shape)
    model = uq.convert(net, "lora-ensemble", example_input=x, start="all", members=3, rank=2)
    layers = {
        path: each for path, each in model.sampler.net.named_modules() if isinstance(each, LowRankLayer)
    }
    with torch.no_grad():
        for layer in layers.values():
            layer.update.up.normal_(0, 0.05)
        for member, output in enumerate(model.sample(x)):
            dense = copy.deepcopy(net)
            for path, layer in layers.items():
                weight, update = dense.get_submodule(path).weight, layer.update
                weight += (update.up[member].flatten(1) @ update.down[member].flatten(1)).view_as(weight)
            assert_close(output, dense(x), atol=1e-4, rtol=1e-3)


def test_each_member_learns_its_own_head_and_the_backbone_stays():
    net, labels = filled(TinyResNet()), torch.arange(96) % 2
    x = batch((3, 8, 8), 96) + (2 * labels - 1).view(-1, 1, 1, 1)
    model = uq.convert(net, "lora-ensemble", example_input=x, num_classes=2, rank=2)
    uq.finetune(model, (x, labels), progress=False, precision=None)
    (heads,) = (each for each in model.modules() if isinstance(each, MemberHead))
    assert len(heads.weight.unique(dim=0)) == 4 and (model.predict(x).label == labels).float().mean() > 0.7
    kept = {name.replace(".inner", ""): value for name, value in model.sampler.net.state_dict().items()}
    assert all(torch.equal(kept[name], value) for name, value in net.state_dict().items() if "fc" not in name)


def separable(count, seed):
    x = batch((6,), count, seed)
    return x, (x[:, :3] + 0.3 * batch((3,), count, seed + 10)).argmax(1)


def new_task(**training):
    net = filled(nn.Sequential(nn.Linear(6, 16), nn.Linear(16, 4)))
    model = uq.convert(net, "lora-ensemble", example_input=batch((6,)), num_classes=3, start="all")
    x, y = separable(200, 1)
    probe = linear_probe(net[0](x).detach(), y, 3, model.task.likelihood)
    uq.finetune(model, (x, y), 1, progress=False, precision=None, **training)
    return model, lambda x: F.linear(net[0](x), *probe).detach()


def test_new_heads_start_from_the_linear_probe():
    (model, probe), (x, _) = new_task(lr=1e-9), separable(300, 2)
    assert (model.predict(x).label == probe(x).argmax(1)).float().mean() > 0.97


def test_calibration_goes_back_to_the_probe_where_training_did_harm_and_a_file_can_too(tmp_path):
    (model, probe), (x, y) = new_task(lr=1.0), separable(1000, 2)
    reference = F.cross_entropy(probe(x), y)
    assert F.nll_loss(model.predict(x).log_probs, y) > 1.5 * reference
    uq.save(model, tmp_path / "m.safetensors")
    loaded = uq.load(tmp_path / "m.safetensors", base=nn.Sequential(nn.Linear(6, 16), nn.Linear(16, 4)))
    uq.calibrate(loaded, separable(600, 3), coverage=None, false_alarm=None)
    assert loaded.record["update_share"] < 1
    assert F.nll_loss(loaded.predict(x).log_probs, y) < reference + 0.02


@pytest.mark.parametrize(("name", "classes"), pairs(["resnet18", "vit_tiny_patch16_224"], [None, 10]))
def test_it_adds_under_a_twentieth(name, classes):
    plan = uq.convert(timm.create_model(name), "lora-ensemble", num_classes=classes).plan
    assert 0.02 < plan.added_parameters / plan.source_parameters < 0.05


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_an_image_encoder_with_no_head_gets_one(library, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 28}
    bare = (
        timm.create_model("test_resnet", num_classes=0)
        if library == "timm"
        else transformers.Dinov2Model(transformers.Dinov2Config(**sizes))
    )
    x = batch((3, 28, 28), 8)
    model = uq.convert(filled(bare), "lora-ensemble", num_classes=3, example_input=x)
    uq.save(uq.finetune(model, (x, torch.arange(8) % 3), 2, progress=False), tmp_path / "m.safetensors")
    assert_close(uq.load(tmp_path / "m.safetensors").sample(x), model.sample(x))
    assert model.sample(x).shape == (4, 8, 3)
