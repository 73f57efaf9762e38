"""A model that is given by name or by folder is saved with its own parts, and loads again."""

import json

import pytest
import timm
import torch
import transformers
from commands import image_folders, run
from safetensors import safe_open
from text_models import VOCABULARY, folder, network, read_offline, reviews, write_csv

import uqconvert as uq
from uqconvert.checkpoints.sources import load_source

OLD, NEW = "a" * 40, "b" * 40


def edit_json(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def manifest_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()["uqconvert"]


@pytest.mark.parametrize(
    "extra",
    [
        {"_num_labels": 2, "_trained_by": "secret", "_notes": {"run": "secret"}},
        {"auto_map": {"AutoModel": "secret.Model"}, "custom_pipelines": {"x": {"impl": "secret.Pipe"}}},
        {"trust_remote_code": True, "task_specific_params": {"_private": "secret"}},
        {"teacher": "/home/secret/bert", "cache_dir": "secret", "data": {"train": ["C:\\secret\\a.csv"]}},
    ],
    ids=["private", "unused code", "nested", "paths"],
)
def test_what_a_config_says_of_its_origin_is_left_out(tmp_path, capsys, extra):
    source, file = folder(tmp_path / "secret", network()), tmp_path / "m.safetensors"
    edit_json(source / "config.json", lambda config: config | extra)
    val = write_csv(tmp_path / "val.csv", reviews(40))
    assert run(capsys, "calibrate", source, "--val", val, "-o", file)[0] == 0
    assert "secret" not in manifest_of(file)
    model = uq.load(file)
    x = model.preprocess(["a good film"])
    torch.testing.assert_close(model.sample(x)[0], network()(**x).logits)


def test_labels_that_look_like_paths_or_private_keys_are_kept(tmp_path):
    net = network(labels=("/people/artist", "_other"), label2id={"/people/artist": 0, "_other": 1})
    uq.save(uq.convert(net, "source"), tmp_path / "m.safetensors")
    config = uq.load(tmp_path / "m.safetensors").origin.architecture.options["config"]
    assert config["id2label"] == {"0": "/people/artist", "1": "_other"}
    assert config["label2id"] == {"/people/artist": 0, "_other": 1}


def test_a_private_flag_that_the_model_reads_is_kept(tmp_path):
    net = network("OPTForSequenceClassification", ffn_dim=16, _remove_final_layer_norm=True)
    model = uq.convert(load_source(str(folder(tmp_path / "opt", net))).net, "source")
    uq.save(model, tmp_path / "m.safetensors")
    x = model.preprocess(["a good film"])
    torch.testing.assert_close(uq.load(tmp_path / "m.safetensors").sample(x)[0], net(**x).logits)


@pytest.mark.parametrize(
    ("arguments", "loads"),
    [({"depth": 2}, False), ({"act_layer": "relu"}, False), ({"proj_drop_rate": 0.1}, True)],
    ids=["other weights", "another function", "harmless"],
)
def test_a_folder_is_refused_unless_its_file_would_load(tmp_path, capsys, arguments, loads):
    arguments, file = arguments | {"img_size": 32}, tmp_path / "m.safetensors"
    net = timm.create_model("test_vit", num_classes=4, **arguments)
    for weight in net.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    timm.models._hub.save_for_hf(net, tmp_path / "vit", model_args=arguments, safe_serialization=True)
    val = image_folders(tmp_path / "val")
    status, out, err = run(capsys, "calibrate", tmp_path / "vit", "--val", val, "-o", file)
    assert (status, "Saved" in out, file.exists()) == (0 if loads else 2, loads, loads)
    if loads:
        assert run(capsys, "predict", file, val)[0] == 0
    else:
        assert "could not be loaded again" in err and "--arch file.py:factory" in err


def test_a_config_with_fewer_layers_than_its_weights_is_refused(tmp_path):
    edit_json(folder(tmp_path, network()) / "config.json", lambda config: config | {"num_hidden_layers": 1})
    with pytest.raises(uq.UQError, match=r"unexpected: bert\.encoder\.layer\.1"):
        load_source(str(tmp_path))


@pytest.fixture
def snapshots(tmp_path, monkeypatch):
    """The folders of the tag v1 and of main, in a cache that is read offline."""
    read_offline(monkeypatch, tmp_path)
    (refs := tmp_path / "models--owner--name" / "refs").mkdir(parents=True)
    (refs / "v1").write_text(OLD)
    (refs / "main").write_text(NEW)
    return [refs.with_name("snapshots") / commit for commit in (OLD, NEW)]


def with_swapped_words(path):
    def swap(content):
        words = content["model"]["vocab"]
        words["good"], words["bad"] = words["bad"], words["good"]
        return content

    edit_json(path / "tokenizer.json", swap)


def word_read(model):
    return VOCABULARY[model.preprocess(["good"])["input_ids"][0, 1]]


def in_python(revision):
    return transformers.BertForSequenceClassification.from_pretrained("owner/name", revision=revision)


def test_a_named_revision_brings_its_own_tokenizer(snapshots):
    folder(snapshots[0], network())
    with_swapped_words(folder(snapshots[1], network()))
    for name, word in (("hf-hub:owner/name@v1", "good"), ("hf-hub:owner/name", "bad")):
        assert word_read(uq.convert(load_source(name).net, "source")) == word
        assert word_read(uq.convert(network(), "source", tokenizer=name)) == word


def test_an_encoder_keeps_its_revision_under_a_new_head(snapshots):
    folder(snapshots[0], network("BertForMaskedLM"))
    with_swapped_words(folder(snapshots[1], network("BertForMaskedLM")))
    assert word_read(uq.convert(load_source("hf-hub:owner/name@v1").net, "source", num_classes=3)) == "good"


def test_in_python_the_weights_tell_the_revision(snapshots):
    folder(snapshots[0], network())
    with_swapped_words(folder(snapshots[1], network(initializer_range=0.2)))
    assert [word_read(uq.convert(in_python(each), "source")) for each in ("v1", "main")] == ["good", "bad"]


def test_an_unknown_revision_matters_only_if_the_tokenizers_differ(snapshots):
    for path in snapshots:
        folder(path, network())
    (net := in_python("v1")).config._commit_hash = None
    assert word_read(uq.convert(net, "source")) == "good"
    with_swapped_words(snapshots[1])
    with pytest.raises(uq.UQError, match="2 cached revisions of owner/name.*tokenizer="):
        uq.convert(net, "source")
    for path in snapshots:
        (path / "model.safetensors").unlink()
    with pytest.warns(uq.UQWarning, match="does not say which revision"):
        assert word_read(uq.convert(net, "source")) == "bad"


def test_a_revision_brings_its_own_image_processor(snapshots):
    for path, mean in zip(snapshots, (0.1, 0.4), strict=True):
        network("ViTForImageClassification", image_size=32, initializer_range=mean).save_pretrained(path)
        transformers.ViTImageProcessor(size=32, image_mean=[mean] * 3).save_pretrained(path)
    own = transformers.ViTForImageClassification.from_pretrained("owner/name", revision="v1")
    for net in (load_source("hf-hub:owner/name@v1").net, own):
        assert uq.convert(net, "source").preprocessing.mean == pytest.approx((0.1,) * 3, abs=1e-5)


def test_a_timm_revision_brings_its_own_weights_and_preprocessing(snapshots):
    nets = [
        timm.create_model("test_resnet", pretrained_cfg_overlay={"crop_pct": crop}) for crop in (0.5, 0.9)
    ]
    for net, path in zip(nets, snapshots, strict=True):
        timm.models._hub.save_for_hf(net, path, safe_serialization=True)
    net = load_source("hf-hub:owner/name@v1").net
    torch.testing.assert_close(net.state_dict(), nets[0].state_dict())
    assert uq.convert(net, "source").preprocessing.crop_pct == 0.5
