"""Capture a converted model's prediction as a torch.export program with a dynamic batch."""

import copy

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from uqconvert.exporting.constants import FixedConstants
from uqconvert.graph.inputs import Inputs
from uqconvert.inference.sampler import NetworkSampler, Request
from uqconvert.model import UncertainModel
from uqconvert.tasks import Task
from uqconvert.tasks.prediction import Prediction, joined


def named_outputs(task: Task, prediction: Prediction) -> dict[str, Tensor]:
    return {name: getattr(prediction, name) for name in task.scorer.exported}


def portable_copy(model: UncertainModel) -> UncertainModel:
    """On the CPU and in float32, which every runtime has."""
    portable = copy.deepcopy(model).eval().to("cpu", torch.float32).requires_grad_(False)
    for sampler in portable.modules():
        if isinstance(sampler, NetworkSampler):
            sampler.runner.portable = True
    return portable


class _Exported(nn.Module):
    def __init__(self, model: UncertainModel, example: Inputs, request: Request) -> None:
        super().__init__()
        # Not a child, or the export would replace its weights by tensors without values.
        self.held = (model, model.task, example, request)

    def forward(self, *tensors: Tensor) -> dict[str, Tensor]:
        model, task, example, request = self.held
        given = iter(tensors)
        with FixedConstants():
            inputs = model.inputs(example.map(lambda _: next(given)))
            return named_outputs(
                task, task.likelihood.combine(joined(model.unchecked_draws(inputs, request)))
            )


@torch.no_grad()
def captured(model: UncertainModel, example: Inputs, request: Request) -> ExportedProgram:
    """`model` is a portable copy that has predicted on `example`, and so has built its programs."""
    tensors = tuple(tensor.clone() for tensor in example.tensors())
    batch = [{0: Dim.DYNAMIC} if tensor.shape[:1] == (example.batch_size,) else None for tensor in tensors]
    program = torch.export.export(
        _Exported(model, example, request), tensors, dynamic_shapes=(tuple(batch),), strict=False
    )
    program.example_inputs = None
    return program
