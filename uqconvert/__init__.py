"""Turn a pretrained PyTorch network into one that knows when it is unsure."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from uqconvert.errors import UQError, UQWarning
from uqconvert.methods import METHODS
from uqconvert.version import __version__ as __version__

if TYPE_CHECKING:
    from uqconvert import metrics
    from uqconvert.comparison import compare
    from uqconvert.conversion import convert
    from uqconvert.evaluation.evaluating import evaluate
    from uqconvert.exporting import export
    from uqconvert.files.saving import load, save
    from uqconvert.fitting.calibrating import calibrate
    from uqconvert.fitting.finetuning import finetune
    from uqconvert.model import UncertainModel
    from uqconvert.monitoring.drifting import drift
    from uqconvert.monitoring.ranking import rank
    from uqconvert.report import plots
    from uqconvert.report.page import write_report
    from uqconvert.tasks.prediction import Prediction

__all__ = [
    "Prediction",
    "UQError",
    "UQWarning",
    "UncertainModel",
    "calibrate",
    "compare",
    "convert",
    "drift",
    "evaluate",
    "export",
    "finetune",
    "load",
    "metrics",
    "plots",
    "rank",
    "save",
    "write_report",
]
__all__ += [entry.class_name for entry in METHODS.values()]

# Names load on first use, so that `uqconvert --help` does not wait for torch.
_MODULES = {
    "Prediction": "uqconvert.tasks.prediction",
    "UncertainModel": "uqconvert.model",
    "calibrate": "uqconvert.fitting.calibrating",
    "convert": "uqconvert.conversion",
    "compare": "uqconvert.comparison",
    "evaluate": "uqconvert.evaluation.evaluating",
    "drift": "uqconvert.monitoring.drifting",
    "rank": "uqconvert.monitoring.ranking",
    "export": "uqconvert.exporting",
    "write_report": "uqconvert.report.page",
    "finetune": "uqconvert.fitting.finetuning",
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
