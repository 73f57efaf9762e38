"""Tell the inputs from the target in one item of a user's data."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from uqconvert.data.names import listing
from uqconvert.errors import UQError

_LABEL_KEYS = ("labels", "label")
# A network with several inputs may have one of these among them.
_TARGET_KEYS = (*_LABEL_KEYS, "target", "targets", "y", "mask", "masks")
_INPUT_KEYS = ("image", "images", "img", "pixel_values", "input", "inputs", "x", "data")


def inputs_and_target(item: Any, argument: str | None = None) -> tuple[Any, Any]:
    """Split an example or a batch: x, (x,), (x, y), or a dict. `argument` is the name of a network's only input."""
    if isinstance(item, Mapping):
        renames = argument is not None and argument not in item
        key = next((key for key in (_TARGET_KEYS if renames else _LABEL_KEYS) if key in item), None)
        inputs = {name: value for name, value in item.items() if name != key}
        return only_input(inputs, argument), item[key] if key else None
    if not isinstance(item, tuple | list):
        return item, None
    if len(item) not in (1, 2):
        raise UQError(
            f"The data's items have {len(item)} parts, so it is unclear which are inputs.",
            "Give (input, target), with several inputs as ((first, second), target).",
        )
    return only_input(item[0], argument), item[1] if len(item) == 2 else None


def only_input(x: Any, argument: str | None) -> Any:
    """A dict that does not use the network's own name for its input holds that input under another, beside metadata."""
    if argument is None or not isinstance(x, Mapping) or argument in x:
        return x
    arrays = [key for key, value in x.items() if isinstance(value, Tensor | np.ndarray | Image.Image)]
    keys = [key for key in _INPUT_KEYS if key in x] or arrays
    if len(keys) != 1:
        raise UQError(
            f"The network takes one input, and it is unclear which of {listing(map(repr, x)) or 'nothing'} that is.",
            "Put it under 'image' or 'input', and the target under 'label'.",
        )
    return x[keys[0]]
