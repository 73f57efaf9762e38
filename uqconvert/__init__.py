"""Turn a pretrained PyTorch network into one that knows when it is unsure."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from uqconvert.errors import UQError, UQWarning
from uqconvert.methods import METHODS
from uqconvert.version import __version__ as __version__

if TYPE_CHECKING:
    from uqconvert import metrics
    from uqconvert.calibration.calibrating import calibrate
    from uqconvert.conversion.converting import convert
    from uqconvert.conversion.outputs import from_outputs
    from uqconvert.data.text import encoding
    from uqconvert.evaluation.comparing import compare
    from uqconvert.evaluation.drifting import drift
    from uqconvert.evaluation.evaluating import evaluate
    from uqconvert.evaluation.ranking import rank
    from uqconvert.files.export.writing import export
    from uqconvert.files.saving import load, save
    from uqconvert.model.uncertain import UncertainModel
    from uqconvert.report import plots
    from uqconvert.report.page import write_report
    from uqconvert.tasks.prediction import Prediction
    from uqconvert.training.finetuning import finetune

__all__ = [
    "Prediction",
    "UQError",
    "UQWarning",
    "UncertainModel",
    "calibrate",
    "compare",
    "convert",
    "drift",
    "encoding",
    "evaluate",
    "export",
    "finetune",
    "from_outputs",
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
    "UncertainModel": "uqconvert.model.uncertain",
    "calibrate": "uqconvert.calibration.calibrating",
    "convert": "uqconvert.conversion.converting",
    "from_outputs": "uqconvert.conversion.outputs",
    "encoding": "uqconvert.data.text",
    "compare": "uqconvert.evaluation.comparing",
    "evaluate": "uqconvert.evaluation.evaluating",
    "drift": "uqconvert.evaluation.drifting",
    "rank": "uqconvert.evaluation.ranking",
    "export": "uqconvert.files.export.writing",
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
