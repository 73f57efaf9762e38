"""All that a method or a detector written outside the package imports. docs/extending.md has an example."""

from dataclasses import dataclass

from uqconvert import method
from uqconvert.data.base import Data
from uqconvert.decisions.detectors import Detector, Observation, register_detector
from uqconvert.evaluation.tuning import choose_noise
from uqconvert.extend.contract import check_method
from uqconvert.graph.plan import Edit, Plan, Skip
from uqconvert.graph.regions import Region
from uqconvert.graph.rewriting import Wrapper, module_at, replace_module, tensor_at
from uqconvert.graph.survey import Site, Survey
from uqconvert.inference.noise import Draw, NoiseLayer, Variation
from uqconvert.inference.predictor import Predictor
from uqconvert.inference.sampler import NetworkSampler, Sampler
from uqconvert.method import Handle, S, Setup, usable
from uqconvert.methods import register_method
from uqconvert.options import option
from uqconvert.training.loop import Recipe, Run

__all__ = [
    "Data",
    "Detector",
    "Draw",
    "Edit",
    "Handle",
    "Method",
    "NetworkSampler",
    "NoiseLayer",
    "Observation",
    "Plan",
    "Predictor",
    "Recipe",
    "Region",
    "Run",
    "Sampler",
    "Setup",
    "Site",
    "Skip",
    "Survey",
    "Variation",
    "Wrapper",
    "check_method",
    "choose_noise",
    "module_at",
    "option",
    "register_detector",
    "register_method",
    "replace_module",
    "tensor_at",
    "usable",
]


@dataclass(frozen=True, kw_only=True)
class Method(method.Method[S]):
    """The base of a method of your own. It needs `plan` and `build`, and is found by name after `register_method`."""

    needs_registering = True
