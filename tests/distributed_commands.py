"""Run several commands in each process that torchrun starts, and count the inputs that it predicts."""

import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path

from uqconvert import UncertainModel, distributed
from uqconvert.cli.main import main

if __name__ == "__main__":
    sizes, prediction = [], UncertainModel.prediction

    def counted(model, inputs, *arguments, **options):
        sizes.append(inputs.batch_size)
        return prediction(model, inputs, *arguments, **options)

    UncertainModel.prediction = counted
    with distributed.joined():
        distributed.joined = nullcontext
        for command in json.loads(sys.argv[1]):
            main(command)
    Path(sys.argv[2], f"{os.environ['RANK']}.txt").write_text(str(sum(sizes)))
