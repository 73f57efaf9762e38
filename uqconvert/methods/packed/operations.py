"""Which weight-free operations leave each channel to itself, and where they move the channel axis."""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from uqconvert.graph.tracing import Trace
from uqconvert.torch_internals import has_hooks

# As `name_of` spells them: one name stands for the module, the function and the method.
ELEMENTWISE = {
    *("add", "sub", "rsub", "mul", "div", "truediv", "neg", "abs", "pow", "square", "sqrt", "rsqrt", "exp"),
    *("log", "sin", "cos", "erf", "clamp", "clip", "clampmin", "clampmax", "maximum", "minimum", "addcmul"),
    *("relu", "relu6", "leakyrelu", "elu", "selu", "celu", "gelu", "silu", "mish", "softplus", "softsign"),
    *("sigmoid", "logsigmoid", "tanh", "hardtanh", "hardsigmoid", "hardswish"),
    *("identity", "contiguous", "clone", "detach", "float", "to", "expandas"),
    *("dropout", "alphadropout", "stochasticdepth", "zeroslike", "oneslike", "randlike", "randnlike"),
}
RESHAPES = {"view", "reshape", "flatten"}
CONCATENATIONS = {"cat", "concat", "concatenate"}
# These take only a type and a device from their tensor.
FACTORIES = {"newempty", "newzeros", "newones", "newfull"}
_MOVES = {"permute", "transpose", "movedim", "squeeze", "unsqueeze", "getitem", "mean", "sum", "amax", "amin"}
_RESIZES = {"interpolate", "upsample", "upsamplingnearest2d", "upsamplingbilinear2d"}
_SPATIAL = re.compile(
    r"(?:(?:adaptive)?(?:avg|max|lp)pool|(?:zero|constant|reflection|replication)pad|dropout)(\d)d"
)


def name_of(trace: Trace, node: fx.Node) -> str:
    """Empty for a module whose code is not torch's own."""
    module = trace.module(node)
    if module is None:
        name = getattr(node.target, "__name__", str(node.target))
    elif type(module).__module__.startswith("torch.nn") and not has_hooks(module):
        name = type(module).__name__
    else:
        name = ""
    return name.lower().replace("_", "")


def describe(trace: Trace, node: fx.Node) -> str:
    module = trace.module(node)
    name = getattr(node.target, "__name__", node.target) if module is None else type(module).__name__
    return f"{name} in {node.meta['module'] or 'the forward method'}"


def argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if len(node.args) > position else node.kwargs.get(name, default)


def moved_axis(name: str, node: fx.Node, source: fx.Node, axis: int) -> int | None:
    """Where `axis` of `source` is in the result, if the operation treats each index along it alone."""
    before, after = source.meta["shape"], node.meta["shape"]
    if name in _MOVES:
        return _marked_axis(name, node, source, axis)
    spatial = _SPATIAL.fullmatch(name)
    per_channel = name in _RESIZES or (spatial is not None and len(before) == int(spatial[1]) + 2)
    return 1 if per_channel and axis == 1 and after[1] == before[1] else None


def _marked_axis(name: str, node: fx.Node, source: fx.Node, axis: int) -> int | None:
    """Give the axis a size that no other has, run the operation, and look for that size."""
    bare_squeeze = name == "squeeze" and len(node.args) + len(node.kwargs) == 1
    if bare_squeeze or (name != "getitem" and len(node.all_input_nodes) > 1):
        return None
    shape = list(source.meta["shape"])
    shape[axis] = mark = max(shape) + 1
    marked = torch.zeros(()).expand(shape)
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda given: marked if given is source else 1)
    function: Any = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
    try:
        sizes = list(function(*args, **kwargs).shape)
    except (IndexError, TypeError, RuntimeError):
        return None
    return sizes.index(mark) if sizes.count(mark) == 1 else None


def reshaped_axis(before: Sequence[int], after: Sequence[int], axis: int) -> int | None:
    """The axis of the result that holds the channels, each as one run, if there is such an axis."""
    leading = math.prod(before[:axis])
    fits = (
        index
        for index, size in enumerate(after)
        if math.prod(after[:index]) == leading and size % before[axis] == 0
    )
    return next(fits, None) if before[axis] > 1 else None
