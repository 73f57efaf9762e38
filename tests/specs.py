"""What a model of some task expects of its data."""

from uqconvert.data.base import DataSpec
from uqconvert.tasks import task_class


def data_spec(task, outputs, preprocessing, names, target=(), **options):
    return DataSpec(task_class(task)(outputs=outputs, **options).reader, preprocessing, names, target)
