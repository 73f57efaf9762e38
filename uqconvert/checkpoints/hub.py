"""Converted models in hub repositories, which are named as `hf-hub:OWNER/NAME[/FILE][@REVISION]`.

Only safetensors files are fetched, and the paths given out are in the hub's cache, so nothing may be written to them.
"""

import re
from os import PathLike
from pathlib import Path, PurePath, PurePosixPath
from typing import NamedTuple

from uqconvert.checkpoints.formats import is_converted
from uqconvert.errors import UQError, brief
from uqconvert.messages import listing, note

_NAME = re.compile(r"hf[-_]hub:([^/@]*(?:/[^/@]+)?)(?:/([^@]+))?(?:@(.*))?")
_ENDING = ".safetensors"
_SHARD = re.compile(r"-\d+-of-\d+\.safetensors$")
# Each of a repository's files costs a request.
_MOST_FILES = 64
_REMEDY = "Check the name and the connection. A private repository needs `hf auth login`."


class HubName(NamedTuple):
    repository: str
    file: str | None
    revision: str | None

    @classmethod
    def of(cls, name: str | PathLike[str]) -> "HubName | None":
        """None for a local path."""
        found = _NAME.fullmatch(name.as_posix() if isinstance(name, PurePath) else str(name))
        return cls(found[1], found[2], found[3] or None) if found and not Path(name).exists() else None

    def __str__(self) -> str:
        return f"hf-hub:{self.repository}{f'/{self.file}' * bool(self.file)}{f'@{self.revision}' * bool(self.revision)}"

    @property
    def stem(self) -> str:
        """Names a default output. Many repositories call their file model.safetensors, so that will not do."""
        own = PurePosixPath(self.file or "").name.removesuffix(_ENDING)
        return self.repository.rpartition("/")[2] if own in ("", "model") else own


def local_file(name: str | PathLike[str]) -> Path:
    """The path as it is, or the converted model that a hub name stands for."""
    if (hub := HubName.of(name)) is None:
        return Path(name)
    if (path := _converted_in(hub)) is None:
        raise UQError(
            f"{hub} holds no converted model.",
            f"If it is a plain network, run `uqconvert calibrate {hub} --val DIR` first.",
        )
    return path


def converted_file(name: str) -> Path | None:
    """For an argument that may be a plain network too: the converted model that it names, if it names one.

    A repository with a config.json stands for its plain network, unless the name has a file.
    """
    if (hub := HubName.of(name)) is None:
        return Path(name) if is_converted(name) else None
    return None if hub.file is None and _has_config(hub) else _converted_in(hub)


def _has_config(hub: HubName) -> bool:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    for config in ("config.json", "adapter_config.json"):
        try:
            return bool(hf_hub_download(hub.repository, config, revision=hub.revision))
        except EntryNotFoundError:
            continue
        except Exception as error:  # The hub client and its HTTP library each have their own kinds.
            raise _unreadable(hub, error) from error
    return False


def _converted_in(hub: HubName) -> Path | None:
    from huggingface_hub import hf_hub_download

    if hub.file is not None and not hub.file.endswith(_ENDING):
        raise UQError(f"{hub} names no converted model.", f"Name the repository, or a {_ENDING} file in it.")
    try:
        files = {hub.file: None} if hub.file else _converted_files(hub)
        if len(files) > 1:
            raise UQError(
                f"{hub} holds several converted models: {listing(files)}.",
                f"Name one, as in {hub._replace(file=next(iter(files)))}.",
            )
        if not files:
            return None
        ((file, cached),) = files.items()
        path = cached or Path(hf_hub_download(hub.repository, file, revision=hub.revision))
    except UQError:
        raise
    except Exception as error:  # The hub client and its HTTP library each have their own kinds.
        raise _unreadable(hub, error) from error
    if not is_converted(path):
        raise UQError(
            f"{hub} was not written by uqconvert.", "For a plain network, name the repository alone."
        )
    return path


def _converted_files(hub: HubName) -> dict[str, Path | None]:
    """Found by their headers, so that no other weights are downloaded. Without the hub, the cached ones with their paths."""
    from huggingface_hub import HfApi

    api = HfApi()
    try:
        names = api.list_repo_files(hub.repository, revision=hub.revision)
    except Exception as error:  # As the hub client does, whatever kept it from the hub.
        if not (cached := _cached_files(hub)):
            raise
        note(f"The hub did not list {hub} ({brief(error, 80)}), so the cache is used.")
        return {**cached}
    names = sorted(name for name in names if name.endswith(_ENDING) and not _SHARD.search(name))
    if len(names) > _MOST_FILES:
        raise UQError(
            f"{hub} has {len(names)} safetensors files, and at most {_MOST_FILES} are searched.",
            f"Name one, as in {hub._replace(file=names[0])}.",
        )
    headers = (
        api.parse_safetensors_file_metadata(hub.repository, each, revision=hub.revision) for each in names
    )
    return {name: None for name, header in zip(names, headers, strict=True) if "uqconvert" in header.metadata}


def _cached_files(hub: HubName) -> dict[str, Path]:
    from huggingface_hub import constants, try_to_load_from_cache

    snapshots = Path(constants.HF_HUB_CACHE, f"models--{hub.repository.replace('/', '--')}", "snapshots")
    names = {"/".join(path.relative_to(snapshots).parts[1:]) for path in snapshots.rglob(f"*{_ENDING}")}
    paths = {
        name: try_to_load_from_cache(hub.repository, name, revision=hub.revision) for name in sorted(names)
    }
    return {name: Path(path) for name, path in paths.items() if isinstance(path, str) and is_converted(path)}


def _unreadable(hub: HubName, error: Exception) -> UQError:
    from huggingface_hub import errors

    causes = {
        errors.GatedRepoError: "the repository is gated, and you have no access",
        errors.RepositoryNotFoundError: "there is no such repository, or it is private",
        errors.RevisionNotFoundError: "the repository has no such revision",
        errors.OfflineModeIsEnabled: "it is not in the cache, and HF_HUB_OFFLINE is set",
        errors.LocalEntryNotFoundError: "it is not in the cache, and the hub cannot be reached",
        errors.EntryNotFoundError: "the repository has no such file",
    }
    cause = next((text for kind, text in causes.items() if isinstance(error, kind)), brief(error))
    return UQError(f"{hub} cannot be loaded: {cause}.", _REMEDY)
