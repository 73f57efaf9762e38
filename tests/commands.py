"""Run the command line in this process, on files that a test makes."""

import numpy as np
from PIL import Image

from uqconvert.cli.main import main


def run(capsys, *arguments):
    """The exit status, standard output and standard error."""
    try:
        main(list(map(str, arguments)))
        status = 0
    except SystemExit as stop:
        status = stop.code
    return status, *capsys.readouterr()


def image_folders(root, classes=("a", "b", "c", "d"), count=6, side=32):
    generator = np.random.default_rng(len(str(root.name)))
    for name in classes:
        (root / name).mkdir(parents=True)
        for number in range(count):
            Image.fromarray(generator.integers(256, size=(side, side, 3), dtype=np.uint8)).save(
                root / name / f"{number}.png"
            )
    return root
