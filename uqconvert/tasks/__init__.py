"""What outputs and targets mean, and how predictions are scored. Methods never branch on the task."""

from uqconvert.errors import UQError
from uqconvert.tasks.base import Task
from uqconvert.tasks.classes import Binary, Classification, Multilabel, Segmentation
from uqconvert.tasks.regression import Regression
from uqconvert.tasks.tokens import Tokens

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Classification, Binary, Multilabel, Regression, Segmentation, Tokens)
}


def task_class(name: str) -> type[Task]:
    if name not in TASKS:
        raise UQError(f"There is no task '{name}'.", f"Use one of: {', '.join(TASKS)}.")
    return TASKS[name]
