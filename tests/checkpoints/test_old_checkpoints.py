"""PyTorch's tar format, and harmless objects that its safe reader does not know."""

import io
import pickle
import struct
import tarfile
from collections import OrderedDict, defaultdict, deque

import pytest
import torch
from torch.testing import assert_close

from uqconvert.checkpoints.reading import read_checkpoint
from uqconvert.errors import UQError

NUMBERS = torch.arange(20.0)
# Each tensor's storage, shape, strides and offset. Storage 2 is a view of storage 1.
TENSORS = {11: (1, (3, 2), (1, 3), 2), 12: (2, (4,), (1,), 1)}
EXPECTED = {"fc.weight": NUMBERS[2:8].view(2, 3).T, "fc.bias": NUMBERS[11:15]}


class Stored(int):
    pass


class OldParameter:
    def __init__(self, key):
        self.key = key

    def __reduce__(self):
        return torch.nn.Parameter, (Stored(self.key),), (Stored(self.key), None, None, True, False)


class Writer(pickle.Pickler):
    def persistent_id(self, value):
        return str(int(value)) if isinstance(value, Stored) else None


def dumps(*values):
    file = io.BytesIO()
    for value in values:
        Writer(file, 2).dump(value)
    return file.getvalue()


def tar_checkpoint(path, content, cut=0):
    storages = dumps(1, (1, "cpu", torch.FloatStorage)) + struct.pack("<q", 20) + NUMBERS.numpy().tobytes()
    tensors = dumps(len(TENSORS))
    for key, (storage, shape, strides, offset) in TENSORS.items():
        tensors += dumps((key, storage, torch.FloatTensor))
        tensors += struct.pack(f"<i4x{2 * len(shape) + 1}q", len(shape), *shape, *strides, offset)
    storages += dumps([(2, 1, 10, 6)])
    members = {
        "sys_info": dumps({}),
        "pickle": dumps(content),
        "tensors": tensors,
        "storages": storages[: -cut or None],
    }
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in members.items():
            (entry := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return path


@pytest.mark.filterwarnings("ignore")
def test_a_tar_checkpoint_reads_as_pytorchs_own_unsafe_reader_reads_it(tmp_path):
    path = tar_checkpoint(
        tmp_path / "old.pth", OrderedDict({"fc.weight": OldParameter(11), "fc.bias": Stored(12)})
    )
    assert_close(dict(torch.load(path, weights_only=False)), EXPECTED)
    assert_close(read_checkpoint(path).weights.tensors, EXPECTED)


def test_a_tar_checkpoint_runs_no_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(UQError, match="io.open.*--trust-pickle"):
        read_checkpoint(tar_checkpoint(tmp_path / "old.pth", {"fc.bias": Stored(12), "extra": Touch()}))
    assert not (tmp_path / "ran").exists()
    with pytest.raises(UQError, match="damaged"):
        read_checkpoint(tar_checkpoint(tmp_path / "old.pth", {"fc.bias": Stored(12)}, cut=40))


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    "extra",
    [
        torch.__version__,
        range(2, 9, 3),
        deque([0.5, 0.25], maxlen=4),
        *(defaultdict(kind, loss=[1.0], steps=range(3)) for kind in (None, list, dict, int, float, set, str)),
    ],
    ids=repr,
)
def test_harmless_objects_need_no_trust(tmp_path, extra, zipped):
    content = {
        "extra": extra,
        "model": defaultdict(list, EXPECTED),
        "args": {"arch": extra, "classes": extra},
    }
    torch.save(content, tmp_path / "net.pt", _use_new_zipfile_serialization=zipped)
    assert_close(read_checkpoint(tmp_path / "net.pt").weights.tensors, EXPECTED)
