"""The value of --arch: a library's name for a network, or the user's own factory."""

import difflib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from uqconvert.checkpoints.architectures import Architecture
from uqconvert.checkpoints.libraries import timm_models, torchvision_models
from uqconvert.checkpoints.libraries.purposes import unsupported
from uqconvert.errors import UQError, brief


def is_factory(arch: str) -> bool:
    return arch.endswith(".py") or ".py:" in arch


def named_architecture(arch: str) -> Architecture:
    from torchvision import models

    library, _, name = arch.rpartition(":")
    if library in ("", "timm") and timm_models.is_name(name):
        return Architecture("timm", name)
    if library in ("", "torchvision") and name in torchvision_models.names():
        return Architecture("torchvision", name)
    if library in ("", "torchvision") and name in models.list_models(models.detection):
        raise unsupported(name)
    raise UQError(
        f"No architecture is named {arch!r}.{did_you_mean(arch)}",
        "--arch takes a timm name, torchvision:NAME or file.py:factory.",
    )


def did_you_mean(name: str) -> str:
    import timm

    known = timm.list_pretrained() if "." in name else timm.list_models()
    if name.startswith("torchvision:"):
        known = [f"torchvision:{other}" for other in torchvision_models.names()]
    close = difflib.get_close_matches(name, known, cutoff=0.8)
    return f" Close names: {', '.join(close)}." if close else ""


def build_named(arch: str) -> nn.Module:
    """The untrained network for a timm name, `torchvision:NAME` or `file.py:factory`."""
    return _call_factory(arch) if is_factory(arch) else named_architecture(arch).build()


@contextmanager
def classes_in_main(net: nn.Module | None) -> Iterator[None]:
    """Lend `__main__` the classes of `net`: a module that a training script pickled looks for them there."""
    main = vars(sys.modules["__main__"])
    lent = {type(part).__name__: type(part) for part in (net.modules() if net is not None else ())}
    lent = {name: cls for name, cls in lent.items() if name not in main}
    main.update(lent)
    try:
        yield
    finally:
        for name in lent:
            del main[name]


def _call_factory(arch: str) -> nn.Module:
    file, _, name = arch.rpartition(":")
    if not file.endswith(".py") or not name:
        raise UQError(f"--arch {arch} names no factory.", "Write it as file.py:factory.")
    path = Path(file).expanduser()
    if not path.is_file():
        raise UQError(f"{path} does not exist.", "Check the path in --arch.")
    with _running_user_code(arch, path.resolve().parent):
        factory = getattr(_import_file(path.resolve()), name, None)
        if not callable(factory):
            raise UQError(f"{path} has no function or class named {name!r}.", "Check the name in --arch.")
        net = factory if isinstance(factory, nn.Module) else factory()
    if not isinstance(net, nn.Module):
        raise UQError(f"{arch} returned a {type(net).__name__}.", "It must return a torch.nn.Module.")
    return net


@contextmanager
def _running_user_code(arch: str, folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))  # The file may import its neighbours.
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    except UQError:
        raise
    except (Exception, SystemExit) as error:
        raise UQError(
            f"{arch} failed with {type(error).__name__}: {brief(error)}.",
            "The file must import cleanly, and the factory must take no arguments.",
        ) from error
    finally:
        sys.path.remove(str(folder))


def _import_file(path: Path) -> ModuleType:
    # A pickled module looks its class up under the file's own name, so that name is used where it is free.
    holder = sys.modules.get(path.stem)
    is_free = holder is None or getattr(holder, "__file__", None) == str(path)
    spec = importlib.util.spec_from_file_location(path.stem if is_free else f"_arch_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[spec.name]
        raise
    return module
