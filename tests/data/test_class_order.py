import warnings

import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.datasets import ImageFolder

import uqconvert as uq

COLOURS = torch.randint(256, (12, 3), generator=torch.Generator().manual_seed(0))
NUMERIC = [str(number) for number in range(12)]


def converted(names, root, **options):
    """Output i is right on the folder `names[i]`: it is the nearest colour."""
    for name, colour in zip(names, COLOURS.tolist(), strict=True):
        (root / name).mkdir()
        for index in range(3):
            Image.new("RGB", (8, 8), tuple(colour)).save(root / name / f"{index}.png")
    net = nn.Sequential(nn.Conv2d(3, 12, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(12, 12))
    centres = COLOURS / 255
    net[0].weight.data, net[0].bias.data = 200 * centres[:, :, None, None], -100 * centres.square().sum(1)
    net[3].weight.data, net[3].bias.data = torch.eye(12), torch.zeros(12)
    preprocessing = {"input_size": 8, "mean": 0, "std": 1}
    return uq.convert(net, "mc-dropout", p=0.001, preprocessing=preprocessing, **options)


@pytest.mark.parametrize("first", [0, 1])
def test_a_source_trained_by_image_folder_gets_that_order(first, tmp_path):
    model = converted(sorted(str(first + number) for number in range(12)), tmp_path)
    with pytest.warns(uq.UQWarning, match="ImageFolder"):
        assert uq.evaluate(model, tmp_path)["source"]["accuracy"] == 1
    assert model.class_names is None
    with pytest.warns(uq.UQWarning, match="ImageFolder"):
        uq.finetune(model, tmp_path, epochs=1, progress=False)
    assert list(model.class_names) == ImageFolder(tmp_path).classes


@pytest.mark.parametrize(
    ("trained_on", "options"),
    [
        (NUMERIC, {}),
        (NUMERIC[::-1], {}),
        (sorted(NUMERIC), {"class_names": NUMERIC}),
        (sorted(NUMERIC), {"num_classes": 12}),
    ],
)
def test_otherwise_the_order_is_numeric(trained_on, options, tmp_path):
    model = converted(trained_on, tmp_path, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        uq.finetune(model, tmp_path, epochs=1, progress=False)
    assert list(model.class_names) == NUMERIC
    assert not any("ImageFolder" in str(each.message) for each in caught)
