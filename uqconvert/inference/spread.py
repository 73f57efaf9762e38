"""Whether a sampler's draws differ. Identical ones would report that the model is sure."""

import torch
from torch import Tensor

from uqconvert.errors import UQError
from uqconvert.graph.inputs import Inputs
from uqconvert.inference.sampler import Request, Sampler
from uqconvert.tasks.prediction import Draws

_PARAMETERS_FOR_ONE_SEED, _MOST_SEEDS, _MOST_DRAWS = 2**16, 64, 64


def differs(chunk: Draws, first: Tensor) -> Tensor:
    found = (chunk.outputs != first).any()
    return found if chunk.spread is None else found | chunk.spread.variance().any()


@torch.no_grad()
def draws_differ(sampler: Sampler, inputs: Inputs, method: str) -> bool:
    count, first = min(sampler.count(None), _MOST_DRAWS), None
    # At a low rate, one seed's draws may all drop nothing from a small network.
    size = sum(parameter.numel() for parameter in sampler.parameters())
    seeds = min(1 + _PARAMETERS_FOR_ONE_SEED // max(size, 1), _MOST_SEEDS)
    with sampler.serving(Request()):
        for seed in range(seeds):
            for chunk in sampler.draws(inputs, Request(count, seed, plain=True)):
                first = chunk.outputs[0] if first is None else first
                if not chunk.outputs.isfinite().all() and sampler.centre(inputs).isfinite().all():
                    raise UQError(
                        f"The draws of this {method} model are NaN or infinite.",
                        "Use less noise, a later start or more data.",
                    )
                if differs(chunk, first):
                    return True
    return False
