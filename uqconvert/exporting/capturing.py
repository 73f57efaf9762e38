"""Capture a converted model's prediction as a torch.export program with some axes left open."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from uqconvert.exporting.axes import OpenAxes
from uqconvert.exporting.constants import FixedConstants
from uqconvert.graph.inputs import Inputs
from uqconvert.inference.sampler import NetworkSampler, Request
from uqconvert.inference.state import Calibration
from uqconvert.model import UncertainModel
from uqconvert.tasks.prediction import Prediction, present

DECISIONS = ("ood_score", "is_ood", "accepted", "prediction_set")


def named_outputs(prediction: Prediction, names: Sequence[str]) -> dict[str, Tensor]:
    """The ends of an interval share one output, on its last axis."""
    return {
        name: torch.stack(each, -1) if isinstance(each, tuple) else each
        for name, each in present(prediction, *names).items()
    }


def portable_copy(model: UncertainModel) -> UncertainModel:
    """On the CPU and in float32, which every runtime has."""
    portable = copy.deepcopy(model).eval().to("cpu", torch.float32).requires_grad_(False)
    for sampler in portable.modules():
        if isinstance(sampler, NetworkSampler):
            sampler.runner.portable = True
    return portable


class _Exported(nn.Module):
    def __init__(
        self, model: UncertainModel, example: Inputs, request: Request, names: Sequence[str]
    ) -> None:
        super().__init__()
        calibration = model.calibration if set(names) & set(DECISIONS) else None
        # Not a child, or the export would replace its weights by tensors without values.
        self.held = (model, calibration or Calibration(model.task), example, request, names)

    def predict(self, example: Inputs) -> dict[str, Tensor]:
        model, calibration, _, request, names = self.held
        return named_outputs(
            model.prediction(model.inputs(example), request, calibration, exporting=True), names
        )

    def forward(self, *tensors: Tensor) -> dict[str, Tensor]:
        given = iter(tensors)
        with FixedConstants():
            return self.predict(self.held[2].map(lambda _: next(given)))


@torch.no_grad()
def captured(
    model: UncertainModel, axes: OpenAxes, request: Request, names: Sequence[str]
) -> ExportedProgram:
    """`model` is a portable copy."""
    example = axes.example
    exported, tensors = (
        _Exported(model, example, request, names),
        tuple(tensor.clone() for tensor in example.tensors()),
    )
    # Programs are built on real values.
    exported.predict(example)
    dynamic = tuple(dict.fromkeys(each, Dim.DYNAMIC) or None for each in axes.names)
    program = torch.export.export(exported, tensors, dynamic_shapes=(dynamic,), strict=False)
    program.example_inputs = None
    return program
