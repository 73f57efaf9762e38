"""Convert a timm classifier with ABNN, save it, and list the images that it is least sure about.

python examples/timm_classifier.py photos/
"""

import argparse
from pathlib import Path

import timm
import torch

import uqconvert as uq


def least_sure(net: torch.nn.Module, folder: Path, output: Path) -> list[tuple[float, str]]:
    model = uq.convert(net, "abnn")
    # The images need no labels: the modes learn to match the source on them.
    uq.finetune(model, folder, epochs=2)
    uq.save(model, output)

    model = uq.load(output)
    paths = sorted(path for path in folder.iterdir() if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    scores = [model.predict(model.preprocess(path)[None]).epistemic.item() for path in paths]
    return sorted(zip(scores, (path.name for path in paths), strict=True), reverse=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    net = timm.create_model("resnet18", pretrained=True)
    for score, name in least_sure(net, parser.parse_args().folder, Path("resnet18.abnn.safetensors"))[:10]:
        print(f"{score:.4f}  {name}")
