"""Finding the weights inside a checkpoint."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from uqconvert.checkpoints import formats
from uqconvert.checkpoints.hints import Hints, find_hints
from uqconvert.checkpoints.keys import is_bookkeeping, plain
from uqconvert.errors import UQError
from uqconvert.messages import listing
from uqconvert.torch_internals import layer_versions

_USUAL_NAMES = re.compile(
    r"(model_|net_|ema_)?(state_?dict|state)(_ema)?|model|net(work)?|module|weights|params"
)
_AVERAGED = re.compile(r"(^|[\W_])(ema|swa|averaged)|EMA", re.ASCII)
_TRAINING_STATE = re.compile(r"optim|sched|scaler|rng|random|loops|hyper_param|^(args|opt|config|cfg)$")
_MAX_DEPTH = 4


@dataclass(frozen=True)
class Weights:
    """One set of weights in a checkpoint."""

    where: str
    tensors: dict[str, Tensor]
    is_ema: bool
    layers: frozenset[str] = field(default_factory=frozenset)  # Module paths, which torch saves unasked.
    module: nn.Module | None = None


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    weights: Weights
    hints: Hints
    remarks: list[str]


def read_checkpoint(path: Path, weights: str = "auto", trust_pickle: bool = False) -> Checkpoint:
    """Read `path` and take its EMA or raw weights; "auto" prefers EMA, as timm does."""
    content, metadata = formats.read(path, trust_pickle)
    sets = _weight_sets(content)
    if not sets:
        raise UQError(
            f"{path} holds no weights: no dictionary of named tensors was found in it.",
            "Save them with torch.save(model.state_dict(), FILE).",
        )
    chosen = _choose(path, sets, weights)
    return Checkpoint(path, chosen, find_hints(content, metadata), _remarks(chosen, sets))


def _weight_sets(content: Any) -> list[Weights]:
    sets = list(_search(content, ()))
    if len(sets) > 1:  # Loose tensors beside a real state dict are scores and class weights.
        sets = [found for found in sets if found.where or any("." in key for key in found.tensors)]
    if any(found.where == "current_model_state" for found in sets):  # Lightning's weight averaging.
        return [replace(found, is_ema=found.where != "current_model_state") for found in sets]
    return [part for found in sets for part in _split_off_ema(found)]


def _search(value: Any, path: tuple[str, ...]) -> Iterator[Weights]:
    module = value if isinstance(value, nn.Module) else None
    if module is not None:
        value = module.state_dict()
    elif isinstance(value, list | tuple) and not path:
        value = {str(index): item for index, item in enumerate(value)}
    if not isinstance(value, Mapping) or len(path) > _MAX_DEPTH:
        return
    named = {key: item for key, item in value.items() if isinstance(key, str)}
    tensors = {key: item for key, item in named.items() if isinstance(item, Tensor)}
    if any(tensor.ndim for tensor in tensors.values()):
        where, layers = ".".join(path), frozenset(map(str, layer_versions(value) or ()))
        yield Weights(where, tensors, bool(_AVERAGED.search(where)), layers, module)
    for key, item in named.items():
        if not _TRAINING_STATE.search(key) and ("model" in key or not is_bookkeeping(key)):
            yield from _search(item, (*path, key))


def _split_off_ema(found: Weights) -> list[Weights]:
    """Separate an EMA copy that shares a state dict with its network, as in a Lightning module."""
    tops = {key: plain(key).partition(".")[0] for key in found.tensors}
    averaged = {key: found.tensors[key] for key, top in tops.items() if _AVERAGED.search(top)}
    raw = {key: tensor for key, tensor in found.tensors.items() if key not in averaged}
    # An attention layer can be called "ema" too, but only a copy has the shapes of all the rest.
    if found.module is not None or not averaged or _shape_counts(averaged) != _shape_counts(raw):
        return [found]
    top = tops[next(iter(averaged))]
    averaged = {plain(key).removeprefix(f"{top}."): tensor for key, tensor in averaged.items()}
    where = f"{found.where}.{top}".lstrip(".")
    return [replace(found, tensors=raw, is_ema=False), Weights(where, averaged, True, found.layers)]


def _shape_counts(tensors: dict[str, Tensor]) -> Counter[tuple[int, ...]]:
    return Counter(tuple(t.shape) for key, t in tensors.items() if t.ndim > 1 and not is_bookkeeping(key))


def _choose(path: Path, sets: list[Weights], weights: str) -> Weights:
    ema = any(found.is_ema for found in sets) if weights == "auto" else weights == "ema"
    kind = [found for found in sets if found.is_ema == ema]
    if not kind:
        raise UQError(f"{path} holds no {'EMA' if ema else 'raw'} weights.", "Leave --weights out.")
    usual = [found for found in kind if _USUAL_NAMES.fullmatch(found.where.rpartition(".")[2])]
    best, *others = usual or kind
    if not all(_same(best, other) for other in others):
        raise UQError(
            f"{path} holds several sets of weights: {listing(map(_label, kind), 5)}.",
            "Save the one to convert in a file of its own: torch.save(checkpoint[NAME], FILE).",
        )
    return best


def _same(first: Weights, second: Weights) -> bool:
    return first.tensors.keys() == second.tensors.keys() and all(
        tensor.equal(second.tensors[key]) for key, tensor in first.tensors.items()
    )


def _remarks(chosen: Weights, sets: list[Weights]) -> list[str]:
    remarks = []
    if any(found.is_ema != chosen.is_ema for found in sets):
        taken, other = ("EMA", "raw") if chosen.is_ema else ("raw", "ema")
        remarks.append(f"took the {taken} weights (--weights {other} takes the others)")
    if unused := [_label(found) for found in sets if found is not chosen and found.is_ema == chosen.is_ema]:
        remarks.append(f"took {_label(chosen)} and left {listing(unused, 5)}")
    return remarks


def _label(found: Weights) -> str:
    return repr(found.where) if found.where else "the top level"
