"""The tasks with classes."""

from uqconvert.tasks.classes.tasks import Binary, Classification, ClassTask, Multilabel, Segmentation

__all__ = ["Binary", "ClassTask", "Classification", "Multilabel", "Segmentation"]
