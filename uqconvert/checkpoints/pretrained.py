"""Published models: a timm or torchvision name, a hub repository, or a folder with a config.json or a PEFT adapter."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from uqconvert.checkpoints.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter
from uqconvert.checkpoints.architectures import describe_network, remember
from uqconvert.checkpoints.image_processors import own_data_config, reads_images
from uqconvert.checkpoints.libraries import revisions, torchvision_models, transformers_models
from uqconvert.checkpoints.libraries.purposes import refuse_unsupported
from uqconvert.errors import UQError, brief
from uqconvert.messages import listing, warn

_DOWNLOAD_REMEDY = "Check the name and the connection, or pass a checkpoint file."
_FOLDER_REMEDY = "Check that the folder is complete."


def from_timm(name: str) -> nn.Module:
    import timm

    if not timm.is_model_pretrained(name):
        raise UQError(
            f"timm has no pretrained weights for {name}.", f"Pass a checkpoint, with --arch {name}."
        )
    with _loading(name, _DOWNLOAD_REMEDY):
        return timm.create_model(name, pretrained=True)


def from_torchvision(name: str) -> nn.Module:
    from torchvision import models

    with _loading(f"torchvision:{name}", _DOWNLOAD_REMEDY):
        net = models.get_model(name, weights="DEFAULT")
    architecture = describe_network(net)
    remember(net, architecture, torchvision_models.data_config(name, architecture.options))
    return net


def from_hub(repository: str) -> nn.Module:
    """`repository` is owner/name, with an optional @revision."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    name, _, revision = repository.partition("@")
    with _loading(f"hf-hub:{repository}", _DOWNLOAD_REMEDY):
        try:
            path = Path(hf_hub_download(name, "config.json", revision=revision or None))
        except EntryNotFoundError:
            return _adapter_from_hub(name, revision or None)
        if _is_timm(config := _read_config(path)):
            return _timm_model(f"hf-hub:{repository}")
        # The cache names a revision's folder after its commit, which cannot move as a branch can.
        return _from_transformers(name, config, commit=path.parent.name)


def from_folder(folder: Path) -> nn.Module:
    if config_of(folder).name == ADAPTER_CONFIG:
        with _loading(
            str(folder), "Check that the folder is complete, and that its base model can be found."
        ):
            return _from_adapter(Adapter(folder))
    if not (folder / "config.json").is_file():
        raise UQError(
            f"{folder} is a folder with no config.json.",
            "Pass a checkpoint file, or a folder written by save_pretrained.",
        )
    with _loading(str(folder), _FOLDER_REMEDY):
        config = _read_config(folder / "config.json")
        if _is_timm(config):
            return _timm_model(f"local-dir:{folder}")
        return _from_transformers(str(folder), config)


def config_of(folder: Path) -> Path:
    """The file that says what the folder holds. As in transformers, an adapter comes first."""
    return folder / (ADAPTER_CONFIG if (folder / ADAPTER_CONFIG).is_file() else "config.json")


def is_weights_of_folder(path: Path) -> bool:
    """Whether `path` is the file that timm, transformers or peft would load from its folder."""
    if path.name in ADAPTER_WEIGHTS:
        return path.with_name(ADAPTER_CONFIG).is_file()
    present = [name for name in ("model.safetensors", "pytorch_model.bin") if path.with_name(name).is_file()]
    if present[:1] != [path.name]:
        return False
    try:
        config = _read_config(path.with_name("config.json"))
    except (OSError, ValueError):
        return False
    return "pretrained_cfg" in config or "model_type" in config


@contextmanager
def _loading(what: str, remedy: str) -> Iterator[None]:
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    except UQError:
        raise
    except Exception as error:  # The hub client, its HTTP library and each loader have their own kinds.
        raise UQError(f"{what} cannot be loaded: {brief(error)}.", remedy) from error


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"its config.json is not valid JSON ({error})") from error
    if not isinstance(config, dict):
        raise ValueError("its config.json is not a JSON object")
    return config


def _is_timm(config: dict[str, Any]) -> bool:
    return "architecture" in config and "model_type" not in config


def _timm_model(place: str) -> nn.Module:
    import timm

    return timm.create_model(place, pretrained=True)


def _from_transformers(source: str, config: dict[str, Any], commit: str | None = None) -> nn.Module:
    where = {"revision": commit} if commit else {"local_files_only": True}
    refuse_unsupported(cls := _transformers_class(source, config))
    with _quiet_transformers():
        net, report = _with_report(cls, source, **where)
        if commit:
            revisions.pin(net.config, commit)
        data = own_data_config(net, local=not commit) if reads_images(net) else None
    _check_report(source, net, report)
    for key in report["missing_keys"]:
        nn.init.zeros_(net.get_parameter(key))
    remember(net, describe_network(net), data)
    return net


def _with_report(cls: Any, source: str, **settings: Any) -> tuple[Any, dict[str, Any]]:
    """Mismatched sizes are let through only so that `_check_report` can name them."""
    return cls.from_pretrained(
        source,
        dtype=torch.float32,
        output_loading_info=True,
        use_kernels=False,
        ignore_mismatched_sizes=True,
        **settings,
    )


def _adapter_from_hub(name: str, revision: str | None) -> nn.Module:
    from huggingface_hub import snapshot_download

    folder = Path(
        snapshot_download(name, revision=revision, allow_patterns=["*.json", "*.txt", ADAPTER_WEIGHTS[0]])
    )
    if not (folder / ADAPTER_CONFIG).is_file():
        raise ValueError(f"it has neither a config.json nor an {ADAPTER_CONFIG}")
    return _from_adapter(Adapter(folder))


def _from_adapter(adapter: Adapter) -> nn.Module:
    """A config.json beside the adapter, which has the names of its classes, goes before its base's."""
    library, folder = transformers_models.library(), adapter.folder
    published = Path(library.utils.cached_file(adapter.base, "config.json", revision=adapter.revision))
    commit = None if Path(adapter.base).is_dir() else published.parent.name
    path = folder / "config.json" if (folder / "config.json").is_file() else published
    _refuse_kernels(adapter.base, settings := _read_config(path))
    config = library.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    adapter.fit_config(config)
    refuse_unsupported(cls := adapter.model_class(config))
    with _quiet_transformers():
        net, report = _with_report(cls, adapter.base, config=config, revision=commit)
    # The adapter's head replaces the base's. Whatever else the base lacks was random in training, and is lost.
    report["missing_keys"] = set(report["missing_keys"]) - adapter.keys
    report["mismatched_keys"] = [each for each in report["mismatched_keys"] if each[0] not in adapter.keys]
    _check_report(f"{adapter.base} with the adapter in {folder}", net, report, may_have_spares=True)
    net = adapter.merged_into(net)
    if any((folder / name).is_file() for name in ("tokenizer_config.json", "preprocessor_config.json")):
        net.config.name_or_path, commit = str(folder), None
    if commit:
        revisions.pin(net.config, commit)
    if path == published and settings.get("architectures") != [cls.__name__] and _classifies(cls):
        warn(
            f"The adapter in {folder} does not say what its outputs mean. Unless they are the classes of one choice, "
            "give --task, or put the trained model's config.json beside it."
        )
    remember(
        net, describe_network(net), own_data_config(net, local=not commit) if reads_images(net) else None
    )
    return net


def _classifies(cls: type) -> bool:
    return cls.__name__.endswith(("ForSequenceClassification", "ForImageClassification"))


def _refuse_kernels(source: str, config: dict[str, Any]) -> None:
    for key, value in transformers_models.settings(config):
        if transformers_models.names_a_kernel(key, value):
            raise UQError(
                f"The config of {source} sets {key} to {value!r:.60}, which could fetch code.",
                "Remove that setting, or load the model yourself and call uqconvert.convert.",
            )


def _transformers_class(source: str, config: dict[str, Any]) -> Any:
    _refuse_kernels(source, config)
    if not config.get("architectures"):
        raise UQError(
            f"The config of {source} names no model class.",
            "Load the model yourself and call uqconvert.convert.",
        )
    return transformers_models.model_class(config["architectures"][0])


def _check_report(source: str, net: nn.Module, report: dict[str, Any], may_have_spares: bool = False) -> None:
    class_name = type(net).__name__
    # A frozen norm has no use for its count of batches.
    unused = sorted(key for key in report["unexpected_keys"] if not key.endswith(".num_batches_tracked"))
    # A spare head or pooler changes no result. Spare weights among the blocks mean that the config is another model's.
    blocks = tuple(f"{path}." for path, part in net.named_modules() if isinstance(part, nn.ModuleList))
    faults = {
        "unexpected": [key for key in unused if key.startswith(blocks) and key.endswith(".weight")],
        # Many speech models are published without the one that only their training reads.
        "missing": [key for key in report["missing_keys"] if not key.endswith("masked_spec_embed")],
        "wrong shape": [key for key, *_ in report["mismatched_keys"]],
    }
    if found := "; ".join(f"{kind}: {listing(sorted(keys), 5)}" for kind, keys in faults.items() if keys):
        raise UQError(f"The weights of {source} do not fit {class_name}: {found}.", _FOLDER_REMEDY)
    if unused and not may_have_spares:
        warn(f"{source} holds weights that {class_name} does not use: {listing(unused, 5)}.")


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Its loading report would repeat ours at length."""
    logging = transformers_models.library().logging
    before = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(before)
