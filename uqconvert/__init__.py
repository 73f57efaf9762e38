"""Turn a pretrained PyTorch network into one that knows when it is unsure."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from uqconvert.errors import UQError, UQWarning
from uqconvert.methods import METHODS

if TYPE_CHECKING:
    from uqconvert import metrics
    from uqconvert.comparison.contest import compare
    from uqconvert.comparison.with_source import evaluate
    from uqconvert.conversion import convert
    from uqconvert.evaluation.calibration import calibrate
    from uqconvert.exporting import export
    from uqconvert.files.saving import load, save
    from uqconvert.inference.model import UncertainModel
    from uqconvert.report import plots
    from uqconvert.report.page import write_report
    from uqconvert.tasks.prediction import Prediction
    from uqconvert.training.finetuning import finetune

__version__ = "0.1.0"
__all__ = [
    "Prediction",
    "UQError",
    "UQWarning",
    "UncertainModel",
    "calibrate",
    "compare",
    "convert",
    "evaluate",
    "export",
    "finetune",
    "load",
    "metrics",
    "plots",
    "save",
    "write_report",
]
__all__ += [entry.class_name for entry in METHODS.values()]

# Names load on first use, so that `uqconvert --help` does not wait for torch.
_MODULES = {
    "Prediction": "uqconvert.tasks.prediction",
    "UncertainModel": "uqconvert.inference.model",
    "calibrate": "uqconvert.evaluation.calibration",
    "convert": "uqconvert.conversion",
    "compare": "uqconvert.comparison.contest",
    "evaluate": "uqconvert.comparison.with_source",
    "export": "uqconvert.exporting",
    "write_report": "uqconvert.report.page",
    "finetune": "uqconvert.training.finetuning",
    "load": "uqconvert.files.saving",
    "save": "uqconvert.files.saving",
} | {entry.class_name: entry.module for entry in METHODS.values()}
_SUBMODULES = {"metrics": "uqconvert.metrics", "plots": "uqconvert.report.plots"}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(_SUBMODULES[name])
    if name not in _MODULES:
        raise AttributeError(f"module 'uqconvert' has no attribute '{name}'")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
