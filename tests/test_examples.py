import onnxruntime
import timm
from networks import filled

from examples import timm_classifier, training_loop


def test_timm_classifier(tmp_path):
    data = timm_classifier.draw_shapes(tmp_path / "shapes", 14)
    net = filled(timm.create_model("test_resnet", layers=(1, 1, 1, 1)))
    flagged = timm_classifier.ship(net, data, tmp_path, epochs=1)
    assert list(flagged) == ["test", "unfamiliar"] and flagged["test"] < 0.5
    assert "data:image/png" in (tmp_path / "report.html").read_text()
    assert onnxruntime.InferenceSession(tmp_path / "model.onnx").get_outputs()[0].shape[1] == 3


def test_training_loop(tmp_path):
    training_loop.train(tmp_path / "model.safetensors", 100)
    inside, between, _ = training_loop.predict(tmp_path / "model.safetensors").entropy
    assert between > 2 * inside
