"""Peak memory of a segmentation against the number of draws, each in a new process."""

import argparse
import multiprocessing
import resource

import torch
from common import print_table
from torch import nn

import uqconvert as uq

CLASSES, SIDE = 21, 256


def peak_megabytes(method: str, samples: int) -> float:
    """The network is small and its maps are large, so keeping 100 draws would take 550 MB."""
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, CLASSES, 1)]
    x = torch.randn(1, 3, SIDE, SIDE)
    uq.convert(nn.Sequential(*layers), method, example_input=x, task="segmentation").predict(x, samples)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = []
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for method in ("abnn", "mc-dropout"):
            few, many = (pool.apply(peak_megabytes, (method, samples)) for samples in (10, 100))
            rows.append((method, f"{few:.0f}", f"{many:.0f}", f"{many / few:.2f}"))
    print_table(["Method", "10 draws (MB)", "100 draws (MB)", "Ratio"], rows)


if __name__ == "__main__":
    main()
