"""Keep a fine-tune's state after each epoch, so that an interrupted one can go on."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from uqconvert import distributed
from uqconvert.atomic import check_writable, replacing
from uqconvert.data.base import Data
from uqconvert.data.tensors import tensors_in
from uqconvert.engine.sampler import Sampler
from uqconvert.engine.weights import checksum, copy_of_state, restore_state
from uqconvert.errors import UQError, brief
from uqconvert.messages import note
from uqconvert.model.predictor import Predictor
from uqconvert.torch_internals import pytree

_BATCH_SIZE = 64


class RunCheckpoint:
    """Does nothing without a `path`. Only the run with this `identity` and this `data` can be resumed."""

    def __init__(
        self,
        model: Predictor[Sampler],
        path: Path | None,
        identity: str,
        data: Sequence[Data | None],
        resume: bool,
    ) -> None:
        self.model, self.path, self.identity = model, path, identity
        self.saved: dict[str, Any] | None = None
        if path is not None:
            check_writable(path)
            _check_is_not_other_data(path)
            self.data = [None if each is None else _checksum_of(each) for each in data]
        found = resume and path is not None and path.exists()
        if len(set(distributed.gathered(found))) > 1:
            raise UQError(f"Only some of the machines have {path}.", "Copy it to all of them.")
        if found and path is not None:
            self.saved = self._read(path)
            note(f"Resuming after epoch {self.saved['epoch']}.")
        elif resume:
            note("No epoch was finished before, so the fine-tune starts from the beginning.")

    def _read(self, path: Path) -> dict[str, Any]:
        remedy = "Repeat the interrupted command exactly, or leave out --resume to start again."
        try:
            saved = torch.load(path, map_location="cpu", weights_only=True)
            identity = saved["identity"]
        except Exception as error:  # A damaged pickle can fail in any way.
            raise UQError(f"{path} is damaged: {brief(error)}.", remedy) from error
        if identity != self.identity:
            raise UQError(f"{path} comes from a run with other settings, weights or data.", remedy)
        if saved.get("data", self.data) != self.data:
            raise UQError(f"{path} comes from a run on other training or validation data.", remedy)
        return saved

    def has_finished(self, stage: int) -> bool:
        if self.saved is None or stage >= self.saved["stage"]:
            return False
        # The method may look at what this stage produced before it starts the next.
        restore_state(self.model, self.saved["model"], resize=True)
        return True

    def restore(self, stage: int, followers: Mapping[str, Any]) -> int:
        """The first epoch of this stage that is still to do."""
        if self.saved is None or stage != self.saved["stage"]:
            return 0
        restore_state(self.model, self.saved["model"], resize=True)
        for module, steps in zip(self._counters(), self.saved["steps"], strict=True):
            module.steps = steps
        for name, follower in followers.items():
            follower.load_state_dict(self.saved[name])
        return self.saved["epoch"]

    def record(self, stage: int, epoch: int, followers: Mapping[str, Any]) -> None:
        if self.path is not None and distributed.rank() == 0:
            state = {name: follower.state_dict() for name, follower in followers.items()}
            state |= {
                "identity": self.identity,
                "data": self.data,
                "stage": stage,
                "epoch": epoch,
                "model": copy_of_state(self.model),
            }
            with replacing(self.path) as temporary:
                torch.save(state | {"steps": [module.steps for module in self._counters()]}, temporary)

    def _counters(self) -> list[Any]:
        return [module for module in self.model.modules() if isinstance(vars(module).get("steps"), int)]


def _checksum_of(data: Data) -> str:
    running = ""
    for x, y in data.batches(_BATCH_SIZE):
        # Boxes and reference texts come as lists, with more than tensors in them.
        leaves: list[Any] = pytree.tree_leaves(y) if isinstance(y, list) else []
        tensors = [*tensors_in((x, y)), *(each for each in leaves if isinstance(each, torch.Tensor))]
        texts = "".join(repr(each) for each in leaves if isinstance(each, str | int | float))
        running = checksum({str(index): tensor for index, tensor in enumerate(tensors)}, running + texts)
    return running


def _check_is_not_other_data(path: Path) -> None:
    if not path.exists() or path.suffix == ".resume" or not path.stat().st_size:
        return
    with suppress(Exception):  # Whatever cannot be read is not such a file.
        if {"identity", "stage"} <= torch.load(path, map_location="cpu", weights_only=True, mmap=True).keys():
            return
    raise UQError(
        f"{path} exists, and is not the state of an interrupted run.", "Give checkpoint= a new name."
    )
