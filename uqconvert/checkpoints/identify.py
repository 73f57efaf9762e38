"""Which architecture a checkpoint belongs to: from its hints, then its name, then its keys and shapes."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from torch import nn

from uqconvert.checkpoints import keys
from uqconvert.checkpoints.architectures import Architecture
from uqconvert.checkpoints.libraries import timm_models, torchvision_models
from uqconvert.checkpoints.libraries.skeleton import AbandonedError, shapes_of, stop_unless_like
from uqconvert.checkpoints.reading import Checkpoint
from uqconvert.errors import UQError
from uqconvert.messages import listing

_MAX_LISTED = 30
_NAME_IT = "Name the architecture with --arch NAME, --arch torchvision:NAME or --arch file.py:factory."


@dataclass(frozen=True)
class Fit:
    """An architecture, adapted to a checkpoint's shapes, and how well it then fits."""

    architecture: Architecture
    match: keys.Match
    same_layers: bool  # Whether the file also lists its layers that have no weights.

    @property
    def flag(self) -> str:
        library, name = self.architecture.library, self.architecture.name
        return name if library == "timm" else f"{library}:{name}"


def identify(checkpoint: Checkpoint) -> tuple[Fit, list[str]]:
    """The architecture that fits, and remarks for the user; the first says what decided it."""
    misfits: list[Fit] = []
    for evidence, candidates in _suggestions(checkpoint):
        tried = [fit(candidate, checkpoint) for candidate in candidates]
        if exact := [found for found in tried if not found.match.faults]:
            return _settle(exact, evidence, misfits)
        misfits += tried
    tried = list(_search(checkpoint))
    exact = _most_likely([found for found in tried if not found.match.faults])
    if not exact:
        raise _nothing_fits(checkpoint, misfits, tried)
    if len({found.architecture.name for found in exact}) > 1:
        raise UQError(
            f"The keys and shapes of {checkpoint.path} fit several architectures, which may compute or "
            f"preprocess differently: {listing((found.flag for found in exact), _MAX_LISTED)}.",
            "Choose one with --arch NAME.",
        )
    return _settle(exact, "its keys and shapes", misfits)


def fit(candidate: Architecture, checkpoint: Checkpoint, give_up_early: bool = False) -> Fit:
    tensors = checkpoint.weights.tensors
    net = candidate.skeleton(stop_unless_like(shapes_of(tensors)) if give_up_early else None)
    found = keys.match(tensors, net)
    if options := _options(candidate, net, found, checkpoint):
        adapted = replace(candidate, options=options)
        try:
            net, candidate = adapted.skeleton(), adapted
        except UQError:
            if not found.faults:
                raise  # The file's own settings are at fault; ignoring them would change the function.
        found = keys.match(tensors, net)
    return Fit(candidate, found, _has_layers_of(net, checkpoint))


def mismatch(checkpoint: Checkpoint, what: str, found: keys.Match) -> UQError:
    other = " Or take the other weights with --weights raw." if checkpoint.weights.is_ema else ""
    return UQError(
        f"{checkpoint.path} does not fit {what}: {found.explain()}.",
        f"Check that the file is complete. {_NAME_IT}{other}",
    )


def _options(candidate: Architecture, net: nn.Module, found: keys.Match, checkpoint: Checkpoint) -> dict:
    shapes = shapes_of(found.tensors)
    if candidate.library == "torchvision":
        return torchvision_models.options_for(candidate.name, net, shapes)
    options = timm_models.options_for(net, shapes) | checkpoint.hints.timm_options
    default = getattr(net, "pretrained_cfg", {})
    size = checkpoint.hints.data.get("input_size")
    if size and default.get("fixed_input_size") and size != tuple(default["input_size"][1:]):
        options["img_size"] = list(size)
    return options


def _has_layers_of(net: nn.Module, checkpoint: Checkpoint) -> bool:
    saved = {layer.rpartition(".")[2] for layer in checkpoint.weights.layers}
    return all(path.rpartition(".")[2] in saved for path, _ in net.named_modules() if path)


def _suggestions(checkpoint: Checkpoint) -> Iterator[tuple[str, list[Architecture]]]:
    for hint in checkpoint.hints.names:
        yield "the hints in the file", _named(hint.removeprefix("hf-hub:").removeprefix("timm/"))
    file_name = checkpoint.path.name
    if published := torchvision_models.published_as(file_name):
        yield "the file name", [Architecture("torchvision", published[0])]
    if re.search(r"-[0-9a-f]{8}\.", file_name) and (tagged := timm_models.published_as(file_name)):
        yield "the file name", [Architecture("timm", tagged)]
    for name in _names_within(file_name):
        yield "the file name", _named(name)


def _named(name: str) -> list[Architecture]:
    name = name.lower()
    known = {"timm": timm_models.is_name(name), "torchvision": name in torchvision_models.names()}
    return [Architecture(library, name) for library in known if known[library]]


def _names_within(file_name: str) -> list[str]:
    """The architecture names that are a run of whole words of `file_name`, longest first."""
    import timm

    words = re.findall(r"[a-z0-9]+", file_name.lower())
    runs = {"".join(words[start:end]) for end in range(len(words) + 1) for start in range(end)}
    names = dict.fromkeys([*timm.list_models(), *timm.list_pretrained(), *torchvision_models.names()])
    return sorted((name for name in names if re.sub(r"[\W_]", "", name) in runs), key=len, reverse=True)


def _search(checkpoint: Checkpoint) -> Iterator[Fit]:
    tensors = checkpoint.weights.tensors
    names = {keys.plain(key).removeprefix(prefix) for prefix in keys.prefixes(tensors) for key in tensors}
    candidates = [Architecture("timm", name) for name in timm_models.names_with_stem_among(names)]
    for candidate in [*candidates, *(Architecture("torchvision", n) for n in torchvision_models.names())]:
        try:
            yield fit(candidate, checkpoint, give_up_early=True)
        except (AbandonedError, UQError):
            continue


def _most_likely(fits: list[Fit]) -> list[Fit]:
    """Prefer the library whose layers the file lists, then architectures at their own image size."""
    libraries = {found.architecture.library for found in fits if found.same_layers}
    fits = [found for found in fits if found.architecture.library in libraries] or fits
    return [found for found in fits if "img_size" not in found.architecture.options] or fits


def _settle(exact: list[Fit], evidence: str, misfits: list[Fit]) -> tuple[Fit, list[str]]:
    """Choose between timm's and torchvision's network of one name."""
    chosen, *twins = _most_likely(exact)
    remarks = [f"from {evidence}" + (" and the layers it lists" if len(exact) > 1 and not twins else "")]
    for twin in twins:
        remarks.append(
            f"torchvision's has the same keys but other preprocessing (--arch {twin.flag} takes it)"
        )
    if misfits:
        remarks.append(f"the file suggests {misfits[0].flag}, which does not fit")
    return chosen, remarks


def _nothing_fits(checkpoint: Checkpoint, suggested: list[Fit], searched: Iterable[Fit]) -> UQError:
    near = [found for found in searched if found.match.faults <= len(checkpoint.weights.tensors) // 10 + 1]
    if suggested or near:
        best = min(suggested or near, key=lambda found: found.match.faults)
        role = "which its name or hints suggest" if suggested else "the nearest known architecture"
        return mismatch(checkpoint, f"{best.architecture.describe()}, {role}", best.match)
    return UQError(
        f"No timm or torchvision architecture has the keys and shapes of {checkpoint.path} "
        f"({listing(checkpoint.weights.tensors, 3)}).",
        f"{_NAME_IT} For a transformers model, pass the folder that holds its config.json.",
    )
