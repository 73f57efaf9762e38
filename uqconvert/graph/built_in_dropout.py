"""Dropout that happens inside one of torch's kernels, where no layer or call can be put in its place."""

from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from uqconvert.graph.copying import scratch_copy
from uqconvert.graph.dropout_calls import DROPOUT_FUNCTIONS, Callers
from uqconvert.graph.layers import kind_of
from uqconvert.graph.survey import Survey
from uqconvert.hardware import generators_kept


def built_in_dropout(survey: Survey) -> dict[str, str]:
    """What each module drops in training that is not among the survey's dropout sites, by its path."""
    found = {}
    for path, module in survey.net.named_modules():
        if isinstance(module, nn.RNNBase) and module.dropout and module.num_layers > 1:
            found[path] = f"its dropout of {module.dropout:g} between layers is built into {module.mode}"
        elif isinstance(module, nn.MultiheadAttention) and module.dropout:
            found[path] = f"its dropout of {module.dropout:g} is built into the attention"
    return _in_train_mode(survey) | found


@torch.no_grad()
def _in_train_mode(survey: Survey) -> dict[str, str]:
    """Attention code usually passes a rate of zero in eval mode, so only train mode shows the true one."""
    net = scratch_copy(survey.net)
    # The network is the user's code, and may need targets in train mode.
    with suppress(Exception), generators_kept(survey.example.device), (seen := _Rates()):
        net.train()
        survey.example.call(net)
    surveyed = survey.layers("dropout")
    found = {}
    for path, module in net.named_modules():
        # The rate may be that of a dropout layer of its own, which is a site.
        idle = {s.rate for s in surveyed if s.use == "unused" and s.path.rpartition(".")[0] == path}
        if (rate := seen.attention.get(module)) and rate not in idle:
            found[path] = f"its dropout of {rate:g} is built into the attention"
        elif (
            (rate := seen.calls.get(module)) and not kind_of(module) and all(s.path != path for s in surveyed)
        ):
            found[path] = f"its dropout of {rate:g} is called in train mode only"
    return found


class _Rates(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.attention: dict[nn.Module | None, float] = {}
        self.calls: dict[nn.Module | None, float] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            if rate := args[4] if len(args) > 4 else kwargs.get("dropout_p"):
                self.attention[Callers().current(rate)[0]] = rate
        elif func in DROPOUT_FUNCTIONS and (rate := kwargs.get("p", 0.5)):
            self.calls[Callers().current(rate)[0]] = rate
        return func(*args, **kwargs)
