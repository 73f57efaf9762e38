"""The weights that a source has frozen. They say something only beside others that it trains."""

from torch import Tensor, nn

from uqconvert.graph.regions import region
from uqconvert.graph.rewriting import module_at
from uqconvert.graph.survey import Survey


def settle_frozen(net: nn.Module, train_frozen: bool) -> None:
    """After this, a weight of `net` that requires no gradient is one that must stay as it is."""
    weights = [parameter for parameter in net.parameters() if parameter.is_floating_point()]
    if train_frozen or not any(weight.requires_grad for weight in weights):
        for weight in weights:
            weight.requires_grad_(True)


def is_frozen(parameter: Tensor) -> bool:
    return parameter.is_floating_point() and not parameter.requires_grad


def frozen_names(net: nn.Module) -> tuple[str, ...]:
    return tuple(name for name, parameter in net.named_parameters() if is_frozen(parameter))


def is_wholly_frozen(module: nn.Module) -> bool:
    """Whether it has weights of its own, and all are frozen."""
    own = list(module.parameters(recurse=False))
    return any(map(is_frozen, own)) and not any(parameter.requires_grad for parameter in own)


def start_for_trainable(survey: Survey, usual: str) -> str:
    """Adapters lie all over a network. They are all taken if they are no more than the usual part's weights,
    or if that part has nothing to train."""
    if not frozen_names(survey.net):
        return usual
    in_part, in_all = (_weights_from(survey, start) for start in (usual, "all"))
    few = sum(p.numel() for p in in_all if p.requires_grad) <= sum(p.numel() for p in in_part)
    return "all" if few or not any(p.requires_grad for p in in_part) else usual


def _weights_from(survey: Survey, start: str) -> list[Tensor]:
    chosen = region(survey, start)
    sites = (site for site in survey.sites if site.call is None and site.use != "unused" and site in chosen)
    return [p for site in sites for p in module_at(survey.net, site.path).parameters(recurse=False)]
