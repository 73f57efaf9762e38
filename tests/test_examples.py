import timm
from commands import image_folders
from networks import filled

from examples.timm_classifier import least_sure


def test_timm_classifier(tmp_path):
    net = filled(timm.create_model("test_resnet", pretrained_cfg_overlay={"input_size": (3, 32, 32)}))
    ranked = least_sure(net, image_folders(tmp_path, "a") / "a", tmp_path / "model.safetensors")
    assert len(ranked) == 6 and ranked[0][0] > ranked[-1][0] > 0
