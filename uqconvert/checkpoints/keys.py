"""Matching a checkpoint's keys to a network's, through the prefixes that wrappers add."""

import re
from collections import OrderedDict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from torch import Tensor, nn

from uqconvert.errors import UQError, brief
from uqconvert.messages import listing
from uqconvert.torch_internals import layer_versions, set_layer_versions

_WRAPPERS = frozenset({"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
# What training code keeps beside the network. Any other stray tensor may be part of the function.
_BOOKKEEPING = re.compile(
    r"(\w+_)?(loss(es)?|criterion|metrics?|acc\d?|accuracy)(_\w+)?|n_averaged|initted|(global_)?step|epoch"
)
_OLD_DENSE_LAYER = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12])\.")


@dataclass(frozen=True)
class Match:
    """How a checkpoint's tensors line up with a network."""

    tensors: dict[str, Tensor]  # Under the network's names.
    prefix: str
    missing: list[str]
    unexpected: list[str]
    misshapen: list[str]
    ignored: list[str]

    @property
    def faults(self) -> int:
        return len(self.missing) + len(self.unexpected) + len(self.misshapen)

    def explain(self) -> str:
        kinds = {"missing": self.missing, "unexpected": self.unexpected, "wrong shape": self.misshapen}
        return "; ".join(f"{kind}: {listing(keys, 5)}" for kind, keys in kinds.items() if keys)


def plain(key: str) -> str:
    """A key without the parts that DataParallel, torch.compile and the like insert at any level."""
    *path, leaf = _OLD_DENSE_LAYER.sub(r"\1\2.", key).split(".")
    return ".".join([*(part for part in path if part not in _WRAPPERS), leaf])


def is_bookkeeping(key: str) -> bool:
    return bool(_BOOKKEEPING.fullmatch(plain(key).partition(".")[0]))


def prefixes(keys: Collection[str]) -> list[str]:
    """Each prefix that all the weights share, shortest first: "", "model.", "model.net."."""
    weights = [key for key in keys if not is_bookkeeping(key)] or keys
    paths = [plain(key).split(".")[:-1] for key in weights]
    found = [""]
    for parts in zip(*paths, strict=False):
        if len(set(parts)) > 1:
            break
        found.append(f"{found[-1]}{parts[0]}.")
    return found


def match(tensors: Mapping[str, Tensor], net: nn.Module) -> Match:
    """Line `tensors` up with `net`, under the prefix that leaves the fewest faults."""
    wanted = net.state_dict(keep_vars=True)
    matches = (_compare(_renamed(tensors, wanted, prefix), net, prefix) for prefix in prefixes(tensors))
    return min(matches, key=lambda found: found.faults)


def load_strictly(net: nn.Module, found: Match) -> None:
    """Copy a faultless match into `net`."""
    own = net.state_dict()
    state = OrderedDict(found.tensors)
    # Layers read their version here, and some convert or refuse weights that state none.
    set_layer_versions(state, layer_versions(own))
    try:
        net.load_state_dict(state, strict=False)  # `match` has already accounted for every key.
    except RuntimeError as error:
        detail = brief(RuntimeError(str(error).split("\n", 1)[-1]))
        raise UQError(f"The weights cannot be loaded: {detail}.", "Save them as dense tensors.") from error


def _renamed(tensors: Mapping[str, Tensor], wanted: Collection[str], prefix: str) -> dict[str, Tensor]:
    if _collide(tensors.keys()) or _collide(wanted):  # The network has a layer of its own named "module".
        return _without_outer_wrapper(tensors, wanted)
    own = {plain(key): key for key in wanted}
    renamed = {}
    for key, tensor in tensors.items():
        name = plain(key).removeprefix(prefix)
        name = name if name in own else _wrapped(_parametrized(name, own), own)
        if plain(key).startswith(prefix):
            renamed[own.get(name, name)] = tensor
        elif name not in own:  # Bookkeeping outside the prefix never stands in for a weight.
            renamed[name] = tensor
    return renamed


def _collide(keys: Collection[str]) -> bool:
    return len(set(map(plain, keys))) < len(keys)


def _without_outer_wrapper(tensors: Mapping[str, Tensor], wanted: Collection[str]) -> dict[str, Tensor]:
    state = dict(tensors)
    while state.keys() != set(wanted) and len({key.partition(".")[0] for key in state}) == 1:
        if not all("." in key for key in state):
            break
        state = {key.partition(".")[2]: tensor for key, tensor in state.items()}
    return state


def _parametrized(name: str, own: Collection[str]) -> str:
    """The present name of a tensor that the old `weight_norm` saved, if the network has it."""
    new = re.sub(r"(\w+)_([gv])$", lambda m: f"parametrizations.{m[1]}.original{'gv'.index(m[2])}", name)
    return new if new in own else name


def _wrapped(name: str, own: Collection[str]) -> str:
    """The present name of a convolution of a detector from before torchvision 0.13, as the published ones are."""
    new = re.sub(r"(fpn\.\w+_blocks\.\d)\.", r"\1.0.", name).replace("rpn.head.conv.", "rpn.head.conv.0.0.")
    new = re.sub(r"(_head\.conv)\.([0246])\.", lambda m: f"{m[1]}.{int(m[2]) // 2}.0.", new)
    return new if new in own else name


def _compare(tensors: dict[str, Tensor], net: nn.Module, prefix: str) -> Match:
    wanted = net.state_dict(keep_vars=True)
    shared = {key: tensors[key] for key in wanted if key in tensors}
    filled = {id(wanted[key]) for key in shared}  # safetensors stores a tied weight under one name only.
    missing = [key for key, own in wanted.items() if id(own) not in filled and not _is_counter(key)]
    misshapen = [f"{key} is {fault}" for key in shared if (fault := _misfit(shared[key], wanted[key]))]
    return _with_extras(Match(tensors, prefix, missing, [], misshapen, []), net, wanted)


def _misfit(given: Tensor, own: object) -> str | None:
    if not isinstance(own, Tensor) or nn.parameter.is_lazy(own):
        return None
    if given.shape != own.shape:
        return f"{list(given.shape)}, not {list(own.shape)}"
    if isinstance(own, nn.Parameter) and own.is_floating_point() and not given.is_floating_point():
        return f"{given.dtype}, not floating point"  # Quantised values mean nothing without their scales.
    return None


def _with_extras(found: Match, net: nn.Module, wanted: Collection[str]) -> Match:
    # Older releases of a network saved buffers that it now computes.
    computed = {key for key, _ in net.named_buffers(remove_duplicate=False)}
    extras = [key for key in found.tensors if key not in wanted and key not in computed]
    names = [key for key in extras if not _is_counter(key)]
    ignored = [key for key in names if is_bookkeeping(key)]
    return replace(found, ignored=ignored, unexpected=[key for key in names if not is_bookkeeping(key)])


def _is_counter(key: str) -> bool:
    """BatchNorm's step count does not affect its output, and old files lack it."""
    return key.endswith("num_batches_tracked")
