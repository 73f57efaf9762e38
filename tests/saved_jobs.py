"""The files in tests/saved/jobs: library models, and calibrated models of each task. Run this to add a new one."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import timm
import torch
import torchvision
from networks import batch, filled, mlp, segmenter, small_cnn
from PIL import Image
from saved_files import FOLDER, SHAPE, add_checksums

import uqconvert as uq

JOBS_FOLDER, _SIDE, _COUNT = FOLDER / "jobs", 32, 12
_FIELDS = "probs label entropy mean variance aleatoric epistemic is_ood prediction_set"
_PREPROCESSING = {
    "input_size": (3, _SIDE, _SIDE),
    "crop_pct": 1.0,
    "mean": (0.4, 0.5, 0.6),
    "std": (0.2,) * 3,
}


def _scaled(shape, size, seed):
    """Inputs of many sizes, so that some are flagged and some sets are larger than others."""
    return batch(shape, size, seed) * torch.linspace(0.1, 4, size).view(-1, *[1] * len(shape))


def tensors(shape, size=_COUNT):
    return lambda model: _scaled(shape, size, 1)


def pictures(model, size=_COUNT, seed=1):
    """They have the model's own size, since resizing may differ between versions of Pillow."""
    blocks = np.random.RandomState(seed).randint(256, size=(size, 2, 2, 3), dtype=np.uint8)
    pixels = blocks.repeat(_SIDE // 2, 1).repeat(_SIDE // 2, 2)
    return torch.stack([model.preprocess(Image.fromarray(each)) for each in pixels])


def padded_text(model=None):
    mask = (torch.arange(7) < torch.tensor([7, 4, 2, 5])[:, None]).long()
    return {"input_ids": (torch.arange(28).view(4, 7) * 7 % 31 + 1) * mask, "attention_mask": mask}


def _table(x):
    return pd.DataFrame((x * torch.arange(1, 7) + 10).numpy(), columns=list("uvwxyz"))


def table(model):
    """The columns come in another order than they were fitted in."""
    return model.preprocess(_table(_scaled((6,), _COUNT, 1))[list("zyxwvu")])


def _data(model, x, task="classification"):
    """Labels that the model mostly agrees with."""
    with model.noise_off(), torch.no_grad():
        output = model(x)
    logits = getattr(output, "logits", output)
    logits = logits + 0.4 * logits.std() * batch(logits.shape[1:], len(x), seed=4)
    return x, (logits > 0).float() if task in ("binary", "multilabel") else logits.argmax(1)


def _finetuned(model, data, **settings):
    return uq.finetune(model, data, 1, progress=False, device="cpu", precision=None, **settings)


@torch.no_grad()
def _balanced(net, x):
    """A random network gives nearly the same answer to every input, which would pin little."""
    head = [module for module in net.modules() if isinstance(module, torch.nn.Linear | torch.nn.Conv2d)][-1]

    def logits():
        output = net(**x) if isinstance(x, dict) else net(x)
        return getattr(output, "logits", output).movedim(1, -1).flatten(0, -2)

    head.weight *= 2 / logits().std(0).mean()
    head.bias -= logits().mean(0)
    return net


@torch.no_grad()
def _library_net(net):
    """Its statistics are those of pictures. Its weights take few values, so that git can compress them."""
    for weight in filled(net).parameters():
        if weight.ndim > 1:
            weight.copy_(weight.sign() / weight[0].numel() ** 0.5)
    x = pictures(uq.convert(net, "mc-dropout", preprocessing=_PREPROCESSING), 64, seed=5)
    for norm in (module for module in net.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        norm.momentum = 1.0
    net.train()(x)
    return _balanced(net.eval(), x)


def _on_pictures(net, method, calibrated=False, **options):
    model = uq.convert(_library_net(net), method, preprocessing=_PREPROCESSING, class_names="abcd", **options)
    return (
        uq.calibrate(model, _data(model, pictures(model, 120, 3)), false_alarm=0.3) if calibrated else model
    )


def _timm():
    return _on_pictures(timm.create_model("test_efficientnet", num_classes=4), "abnn", True, modes=2)


def _torchvision():
    net = torchvision.models.shufflenet_v2_x0_5(num_classes=4)
    return _on_pictures(net, "mc-dropout", views=True, start="head")


def _vit():
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.ViTConfig(image_size=_SIDE, patch_size=8, num_labels=4, **sizes)
    return _on_pictures(transformers.ViTForImageClassification(config), "batch-ensemble", True, members=2)


def _bert():
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(vocab_size=32, max_position_embeddings=16, num_labels=3, **sizes)
    net = filled(transformers.BertForSequenceClassification(config))
    return uq.convert(net, "mc-dropout", example_input=padded_text())


def _calibrated(factory, shape, method, task="classification", **options):
    train, val = _scaled(shape, 48, 2), _scaled(shape, 120, 3)
    model = uq.convert(_balanced(filled(factory()), train), method, example_input=train, task=task, **options)
    train, val = _data(model, train, task), _data(model, val, task)
    return uq.calibrate(_finetuned(model, train), val, false_alarm=0.3)


def _regression():
    net = filled(mlp(1))

    def priced(x):
        with torch.no_grad():
            return _table(x).assign(price=(200 + 50 * net(x)[:, 0] + 5 * x[:, 0].sin()).numpy())

    model = uq.convert(net, "mc-dropout", task="regression", scaling="standard")
    _finetuned(model, priced(batch((6,), 48, 2)), target="price")
    return uq.calibrate(model, priced(batch((6,), 120, 3)))


def _joined():
    val = _scaled(SHAPE, 120, 5)
    parts = [_balanced(filled(small_cnn(), 1), val), _calibrated(small_cnn, SHAPE, "abnn", modes=2)]
    model = uq.convert(parts, "ensemble", example_input=val)
    return uq.calibrate(model, (val, model.predict(val + 0.3 * val.flip(0)).label), false_alarm=0.3)


@dataclass(frozen=True)
class Job:
    make: Callable
    inputs: Callable
    # None for a network that the file names.
    base: Callable | None = None


def _custom(factory, shape, *arguments, size=_COUNT):
    return Job(partial(_calibrated, factory, shape, *arguments), tensors(shape, size), factory)


JOBS = {
    "timm": Job(_timm, pictures),
    "torchvision": Job(_torchvision, pictures),
    "transformers-image": Job(_vit, pictures),
    "transformers-text": Job(_bert, padded_text),
    "binary": _custom(partial(mlp, 1), (6,), "mc-dropout", "binary"),
    "multilabel": _custom(partial(mlp, 3), (6,), "batch-ensemble", "multilabel"),
    "segmentation": _custom(segmenter, (3, 4, 4), "abnn", "segmentation", size=4),
    "regression-table": Job(_regression, table, partial(mlp, 1)),
    "laplace": _custom(small_cnn, SHAPE, "laplace", size=30),
    "moments": _custom(small_cnn, SHAPE, "moments", size=30),
    "joined": Job(_joined, tensors(SHAPE), small_cnn),
}


def figures(model, x):
    prediction = model.predict(x)
    values = {name: getattr(prediction, name) for name in _FIELDS.split()}
    if prediction.mean is not None:
        values["interval"] = prediction.interval(0.9)
    return {
        name: value if value is None or torch.is_tensor(value) else torch.stack(tuple(value))
        for name, value in values.items()
    }


if __name__ == "__main__":
    JOBS_FOLDER.mkdir(exist_ok=True)
    for name, job in JOBS.items():
        if not (path := JOBS_FOLDER / f"{name}.safetensors").exists():
            uq.save(model := job.make(), path)
            values = figures(model, job.inputs(model))
            expected = {
                "prediction": {
                    key: None if value is None else value.tolist() for key, value in values.items()
                },
                "record": model.record,
                "plan": str(model.plan),
            }
            path.with_suffix(".json").write_text(json.dumps(expected) + "\n")
    add_checksums()
