"""Give the network the last layer that the user or the task asks for."""

from functools import partial

from uqconvert.conversion.tokenizing import check_token_axis
from uqconvert.conversion.verification import check_main_output, check_source
from uqconvert.engine.graph.plan import Edit
from uqconvert.engine.graph.rewriting import resize_head
from uqconvert.engine.graph.survey import Survey, survey
from uqconvert.errors import UQError
from uqconvert.options import check_range
from uqconvert.tasks import Task


def with_resized_head(found: Survey, task: Task, num_classes: int | None) -> tuple[Survey, Task, Edit | None]:
    """Resize the last layer if the user or the task asks for it."""
    edit = None
    if num_classes is not None:
        check_range("num_classes", num_classes, at_least=1, at_most=1e6)
        edit = _head_edit(found, "a new head", num_classes)
        resize_head(found.net, edit)
        found = _resurveyed(found, num_classes, task.output_axis)
    check_source(found)
    if task.has_likelihood:
        check_main_output(found)
    check_token_axis(found, task)
    task = task.for_output(found.output).for_network(found.net, found.example)
    if wider := task.wider_head:
        edit = _head_edit(found, "a wider head", wider.width)
        old, new = resize_head(found.net, edit)
        wider.start(old, new)
        found = _resurveyed(found, wider.width)
        wider.check(new, partial(found.example.call, found.net))
    return found, task, edit


def _head_edit(found: Survey, action: str, outputs: int) -> Edit:
    head = found.head()
    if head is None:
        raise UQError(
            "The network has no linear layer or convolution to use as its head.", "Add one before converting."
        )
    return Edit(head.path, action, {"outputs": outputs})


def _resurveyed(found: Survey, outputs: int, axis: int = 1) -> Survey:
    remedy = "Replace the head yourself before converting; for a timm model, call reset_classifier."
    try:
        found = survey(found.net, found.example)
    except UQError as error:
        raise UQError("The network fails once its last layer is resized.", remedy) from error
    if (found.output.shape[axis] if found.output.ndim > 1 else 1) != outputs:
        raise UQError("The last layer does not set the size of the output.", remedy)
    return found
