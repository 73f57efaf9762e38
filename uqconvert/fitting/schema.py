"""Learn what inputs and labels look like from the first data that a model is fitted on."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from uqconvert.data.base import Data
from uqconvert.data.preprocessing import TablePreprocessing, TextPreprocessing
from uqconvert.evaluation.opening import Columns, open_for, target_columns
from uqconvert.graph.inputs import Inputs
from uqconvert.inference.predictor import Predictor
from uqconvert.inference.sampler import Sampler
from uqconvert.inference.state import Schema


def learn_schema(model: Predictor[Sampler], data: Any, split: str = "train", target: Columns = ()) -> Data:
    """Open `data`, and give the model the class names, columns and scaling that it still lacks."""
    opened, columns = open_for(model, data, split, target), target_columns(model, target)
    known = model.preprocessing or opened.preprocessing
    if isinstance(known, TablePreprocessing) and not known.targets:
        known = replace(known, targets=columns)
    if isinstance(known, TextPreprocessing) and not known.columns:
        known = opened.preprocessing
    task, known = model.state.task.with_scaling(known, opened, partial(_point_estimate, model))
    model.update(
        task=task,
        schema=Schema(
            known, model.class_names or opened.class_names, columns if target else model.schema.target
        ),
    )
    return opened


@torch.no_grad()
def _point_estimate(model: Predictor[Sampler], x: Tensor) -> Tensor:
    with model.evaluating():
        outputs = model.sampler.centre(Inputs.of(x).to(model.device, model.dtype))
    return model.task.likelihood.point_estimate(outputs).cpu()
