"""Small random detectors of transformers and torchvision give the library's own boxes."""

import json
import re

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from PIL import Image
from torch.testing import assert_close
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.transforms.functional import to_tensor
from toy_detector import scenes

import uqconvert as uq
from uqconvert.checkpoints import keys
from uqconvert.checkpoints.architectures import describe_network
from uqconvert.checkpoints.libraries import torchvision_models
from uqconvert.checkpoints.libraries.skeleton import shapes_of
from uqconvert.checkpoints.sources import load_source

IMAGE = Image.fromarray(np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8)).resize(
    (90, 60)
)
SMALL = {
    "d_model": 16,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16,
}
SMALL |= {
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "num_queries": 6,
    "num_labels": 2,
    "init_std": 0.2,
}
EDGES = {"size": {"shortest_edge": 70, "longest_edge": 100}}


def of_transformers(name):
    torch.manual_seed(0)
    resnet = {"embedding_size": 8, "hidden_sizes": [8, 8], "depths": [1, 1], "out_features": ["stage2"]}
    settings = SMALL | {"backbone_config": transformers.ResNetConfig(**resnet)}
    if transformers.__version__.startswith("4."):
        settings |= {"backbone": None, "use_timm_backbone": False, "use_pretrained_backbone": False}
    if name == "Yolos":
        settings = {
            "hidden_size": 16,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "intermediate_size": 16,
        }
        settings |= {"image_size": [64, 64], "num_detection_tokens": 6, "num_labels": 2}
    net = getattr(transformers, f"{name}ForObjectDetection")(
        getattr(transformers, f"{name}Config")(**settings)
    )
    return net.eval(), getattr(transformers, f"{name}ImageProcessor")(**EDGES)


def assert_same_boxes(p, expected, tolerance):
    own, theirs = p.score[0].argsort(descending=True)[:5], expected["scores"].argsort(descending=True)[:5]
    inside = torch.minimum(expected["boxes"][theirs].clamp_min(0), torch.tensor(IMAGE.size * 2))
    assert len(theirs) == 5 and p.label[0, own].tolist() == expected["labels"][theirs].tolist()
    assert_close(p.score[0, own], expected["scores"][theirs], atol=tolerance, rtol=0)
    assert_close(p.corners[0, own], inside, atol=100 * tolerance, rtol=0)


@pytest.mark.parametrize("name", ["Detr", "ConditionalDetr", "Yolos"])
def test_transformers_detectors_give_their_own_boxes(name, tmp_path):
    net, processor = of_transformers(name)
    net.save_pretrained(tmp_path), processor.save_pretrained(tmp_path)
    uq.save(uq.convert(load_source(str(tmp_path)).net, "source"), tmp_path / "m.safetensors")
    model = uq.load(tmp_path / "m.safetensors")
    for size in ((90, 60), (61, 200), (70, 70), (333, 301)):
        theirs = processor(IMAGE.resize(size), return_tensors="pt")["pixel_values"]
        assert_close(model.preprocess(IMAGE.resize(size))[0], theirs, atol=0.04, rtol=0)
    x = model.preprocess(IMAGE)
    with torch.no_grad():
        (expected,) = processor.post_process_object_detection(net(x[0]), 0.0, [IMAGE.size[::-1]])
    assert_same_boxes(model.predict(x), expected, 1e-5)


def of_torchvision(name):
    torch.manual_seed(0)
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 32, 16, 16), torch.nn.ReLU())
    backbone.out_channels, sizes = [32] if name == "SSD" else 32, {"min_size": 64, "max_size": 96}
    anchors = AnchorGenerator(((16,),), ((1.0,),))
    if name == "SSD":
        return detection.ssd.SSD(backbone, DefaultBoxGenerator([[2]]), (64, 64), 3).eval()
    if name == "FasterRCNN":
        pool = detection.faster_rcnn.MultiScaleRoIAlign(["0"], 2, 2)
        sizes |= {"rpn_post_nms_top_n_test": 8, "box_batch_size_per_image": 8}
        return detection.FasterRCNN(
            backbone, 3, rpn_anchor_generator=anchors, box_roi_pool=pool, **sizes
        ).eval()
    return getattr(detection, name)(backbone, 3, anchor_generator=anchors, score_thresh=0.005, **sizes).eval()


@pytest.mark.filterwarnings("ignore::uqconvert.UQWarning")
@pytest.mark.parametrize(
    ("name", "method"),
    [("RetinaNet", "mc-dropout"), ("FCOS", "abnn"), ("SSD", "batch-ensemble"), ("FasterRCNN", "mc-dropout")],
)
def test_torchvisions_detectors_give_their_own_boxes_and_train(name, method):
    net = of_torchvision(name)
    model = uq.convert(net, method, **{"p": 0.1} if method == "mc-dropout" else {})
    with torch.no_grad():
        (expected,) = net([to_tensor(IMAGE)])
    p = uq.convert(net, "source").predict(model.preprocess(IMAGE))
    assert_same_boxes(p, expected, 1e-5)
    assert not any("backbone" in edit.path for edit in model.plan.edits)
    pairs = [
        (image, target | {"labels": [each + 1 for each in target["labels"]]})
        for image, target in scenes(12, 3)
    ]
    before = model.predict(model.preprocess(IMAGE), 2)
    uq.calibrate(
        uq.finetune(model, pairs[:4], 1, progress=False), pairs[4:], false_alarm=0.3, coverage=None, samples=2
    )
    after = model.predict(model.preprocess(IMAGE))
    assert after.epistemic > 0 and after.is_ood is not None and not torch.equal(before.score, after.score)


@pytest.mark.parametrize("name", torchvision_models.detectors.names())
def test_each_torchvision_detector_is_known_by_its_shapes_and_settings(name):
    frozen = {} if name.startswith("ssd") or name.endswith("v2") else {"frozen_norm_eps": 1e-5}
    net = torchvision_models.skeleton(name, options := {"num_classes": 5, "nms_thresh": 0.25} | frozen)
    found = describe_network(net)
    assert found.library == "torchvision" and shapes_of(found.skeleton()) == shapes_of(net)
    assert options.items() <= found.options.items()
    getattr(net, "rpn", net).anchor_generator.aspect_ratios = ((3.0,),)
    assert describe_network(net).library == "custom"


@pytest.mark.parametrize("name", ["retinanet_resnet50_fpn", "fasterrcnn_resnet50_fpn"])
def test_the_keys_of_the_published_files_fit(name):
    """They are from before torchvision 0.13 wrapped these convolutions."""
    net, old = torchvision_models.skeleton(name, {"frozen_norm_eps": 0.0}), {}
    for key, tensor in net.state_dict().items():
        key = re.sub(r"(_blocks\.\d)\.0\.", r"\1.", key.replace("rpn.head.conv.0.0", "rpn.head.conv"))
        old[re.sub(r"(_head\.conv)\.(\d)\.0\.", lambda m: f"{m[1]}.{2 * int(m[2])}.", key)] = tensor
    found = keys.match(old, net)
    assert old.keys() != net.state_dict().keys() and not found.faults
    assert list(found.tensors) == list(net.state_dict())


def test_a_torchvision_checkpoint_is_recognised_and_saved(tmp_path):
    net = detection.ssdlite320_mobilenet_v3_large(weights_backbone=None).eval()
    torch.save(net.state_dict(), tmp_path / "ssdlite320_mobilenet_v3_large.pth")
    model = uq.convert(load_source(str(tmp_path / "ssdlite320_mobilenet_v3_large.pth")).net, "source")
    uq.save(model, tmp_path / "m.safetensors")
    assert uq.load(tmp_path / "m.safetensors").class_names[:2] == ("__background__", "person")
    with pytest.raises(uq.UQError, match="done twice"):
        uq.convert(net, "source", preprocessing={"mean": 0.5})
    with pytest.raises(uq.UQError, match="is an object detector"):
        uq.convert(net, "source", task="segmentation")
    with pytest.raises(uq.UQError, match="does not export"):
        uq.export(model, tmp_path / "m.onnx")


@pytest.mark.filterwarnings("ignore::uqconvert.UQWarning")
@pytest.mark.parametrize("method", ["mc-dropout", "abnn", "batch-ensemble"])
def test_detr_converts_from_its_decoder_and_trains(method):
    net, processor = of_transformers("Detr")
    model = uq.convert(net, method, preprocessing=processor)
    assert model.plan.start == "net.model.decoder.layers.0"
    before = model.predict(model.preprocess(IMAGE), 2)
    after = uq.finetune(model, scenes(4, 3), 1, progress=False).predict(model.preprocess(IMAGE), 2)
    assert after.epistemic > 0 and not torch.equal(before.score, after.score)


def test_detr_exports_with_its_decisions_at_any_size(tmp_path):
    net, processor = of_transformers("Detr")
    model = uq.convert(net, "source", preprocessing=processor, resizing="none", min_score=0)
    pairs = [
        (image, {"boxes": [[0.99 * each for each in row["box"]]], "labels": [row["class"]]})
        for image, _ in scenes(40, 0)
        for row in model.predict(model.preprocess(image)).boxes[0][:1]
    ]
    uq.calibrate(model, pairs, min_precision=0.3, false_alarm=0.2, detector="entropy")
    uq.export(model, tmp_path / "m.onnx", decisions=True, dynamic_size=True)
    session, x = onnxruntime.InferenceSession(tmp_path / "m.onnx"), model.preprocess(IMAGE)
    names, p = [each.name for each in session.get_outputs()], model.predict(x)
    assert {"box_accepted", "listed", "inner", "outer", "is_ood"} < set(names)
    for name, found in zip(names, session.run(None, {"input": x[0].numpy()}), strict=True):
        assert_close(torch.from_numpy(found), getattr(p, name), atol=2e-3, rtol=1e-3)
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["uqconvert"])
    assert metadata["boxes"]["accept"]["*"] == model.policy.boxes.accept["*"] is not None
