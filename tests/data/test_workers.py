"""Threads and worker processes give the batches of serial reading, whichever way the system starts processes."""

import multiprocessing
import pickle
import threading
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from commands import image_folders
from PIL import Image
from specs import data_spec
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import uqconvert as uq
from uqconvert.data import datasets, workers
from uqconvert.data.prefetching import map_ahead
from uqconvert.data.preprocessing import ImagePreprocessing
from uqconvert.data.sources import open_data
from uqconvert.model.opening import open_for

SPEC = data_spec("classification", 4, ImagePreprocessing((3, 8, 8)), None)
ON_ACCELERATOR = replace(SPEC, device=torch.device("mps"))
X = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))
# A spawned worker takes seconds to import torch, and cannot import this module.
forks = pytest.mark.skipif(multiprocessing.get_start_method() != "fork", reason="workers are not forked here")


class Opened(Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, row):
        assert threading.current_thread() is threading.main_thread()
        return Image.open(self.paths[row]), int(torch.randint(4, ()))


class Streamed(IterableDataset):
    def __init__(self, paths):
        self.paths = paths

    def __iter__(self):
        return ((path, 0) for path in self.paths)


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    root = tmp_path_factory.mktemp("forms")
    paths = sorted(image_folders(root / "images", count=3, side=12).rglob("*.png"))
    pixels = np.stack([np.asarray(Image.open(path)) for path in paths])
    for path, array in zip(paths, pixels, strict=True):
        (folder := root / "arrays" / path.parent.name).mkdir(parents=True, exist_ok=True)
        np.save(folder / path.stem, array)
    np.savez(root / "all.npz", x=pixels, y=np.arange(12) % 4)
    np.save(root / "all.npy", pixels)
    files = {name: root / name for name in ("images", "arrays", "all.npz", "all.npy")}
    return files | {
        "pairs": [(path, 1) for path in paths],
        "Dataset": Opened(paths),
        "stream": Streamed(paths),
    }


FILES = ["images", "arrays", "all.npz", "all.npy"]
FORMS = [*FILES, "pairs", "Dataset", "stream"]


def passes(data, **options):
    trained = list(data.batches(5, shuffle=True, augment="strong", seed=3, **options))
    return trained, [(list(positions), batch) for positions, batch in data.numbered(5, slice(1, None))]


@pytest.fixture
def decoders(monkeypatch):
    """The threads in which images are prepared."""
    seen, fitted = [], ImagePreprocessing.fitted
    monkeypatch.setattr(
        ImagePreprocessing, "fitted", lambda *given: seen.append(threading.current_thread()) or fitted(*given)
    )
    return seen


@pytest.mark.parametrize("form", FORMS)
def test_an_accelerator_gets_the_serial_batches_from_threads_and_the_cpu_starts_none(
    forms, form, decoders, monkeypatch
):
    monkeypatch.setattr(workers, "DataLoader", None)
    expected = passes(open_data(forms[form], SPEC))
    assert set(decoders) == {threading.main_thread()}
    data = open_data(forms[form], ON_ACCELERATOR)
    decoders.clear()
    assert_close(passes(data), expected, atol=0, rtol=0)
    assert decoders and threading.main_thread() not in decoders


@pytest.mark.parametrize("form", [*FILES, "pairs"])
def test_workers_for_files_are_threads_which_need_no_main_guard(forms, form, monkeypatch):
    monkeypatch.setattr(workers, "DataLoader", None)
    assert_close(
        passes(open_data(forms[form], SPEC), workers=2), passes(open_data(forms[form], SPEC)), atol=0, rtol=0
    )


@pytest.mark.parametrize("form", FILES)
def test_data_from_files_pickles(forms, form):
    data = open_data(forms[form], SPEC)
    copy = pickle.loads(pickle.dumps(data))
    assert_close(passes(copy), passes(data), atol=0, rtol=0)
    assert copy.name_of(3) == data.name_of(3)


def test_data_is_opened_for_the_device_of_the_model(forms):
    model = uq.convert(
        nn.Sequential(nn.Conv2d(3, 4, 8), nn.Flatten()), "source", preprocessing={"input_size": 8}
    )
    assert open_for(model.to("meta"), forms["images"])._device.type == "meta"


def test_unreadable_images_keep_their_positions_in_threads(tmp_path):
    paths = sorted(image_folders(tmp_path, count=2).rglob("*.png"))
    for row in (1, 2, 3):
        paths[row].write_bytes(b"no image")
    with pytest.warns(uq.UQWarning, match="3 of 8 images"):
        found = list((data := open_data(tmp_path, ON_ACCELERATOR)).numbered(2))
    assert [positions for positions, _ in found] == [[0], [], [4, 5], [6, 7]]
    assert pickle.loads(pickle.dumps(data)).size == 8


def test_threads_work_ahead_of_the_caller_but_only_so_far():
    done = [threading.Event() for _ in range(9)]
    results = map_ahead(lambda number: done[number].set() or 1 / (5 - number), range(9), threads=2, ahead=3)
    assert next(results) == 1 / 5 and done[3].wait(10) and not done[4].is_set()
    assert [next(results) for _ in range(4)] == [1 / 4, 1 / 3, 1 / 2, 1]
    with pytest.raises(ZeroDivisionError):
        next(results)


@pytest.mark.parametrize("form", [*FILES, "pairs", "Dataset"])
def test_batches_for_cuda_are_pinned_off_the_callers_thread_and_on_their_own_gpu(forms, form, monkeypatch):
    entered, pinning = set(), set()
    monkeypatch.setattr(torch.cuda, "device", lambda device: nullcontext(entered.add(device.index)))
    monkeypatch.setattr(
        torch.Tensor, "pin_memory", lambda t: pinning.add(threading.current_thread()) or t * 0
    )
    trained, scored = passes(open_data(forms[form], replace(SPEC, device=torch.device("cuda:1"))))
    assert not any(x.any() for x, _ in [*trained, *(batch for _, batch in scored)])
    assert entered == {1} and threading.main_thread() not in pinning


class PerWorker(Dataset):
    """It has rows only where a worker has opened it, as one on an HDF5 file does."""

    rows = None

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        assert get_worker_info().dataset is self
        return self.rows[row], row % 2


def opener(rows):
    return lambda worker: setattr(get_worker_info().dataset, "rows", rows)


@forks
def test_a_loaders_worker_init_fn_runs_in_every_pass():
    loader = DataLoader(PerWorker(), 20, shuffle=True, num_workers=1, worker_init_fn=opener(X))
    data = open_data(loader, SPEC)
    rest, held = data.hold_out(0.5, seed=0)
    assert torch.equal(torch.cat([x for _, (x, _) in data.numbered(20)]), X)
    assert torch.equal(next(iter(data.at([7]).batches(1)))[0], X[[7]])
    assert len({float(row[0]) for part in (rest, held) for x, _ in part.batches(20) for row in x}) == len(X)


@forks
def test_a_bad_example_is_still_found_through_the_workers():
    rows = X.index_fill(0, torch.tensor([41]), torch.nan)
    loader = DataLoader(PerWorker(), 20, shuffle=True, num_workers=1, worker_init_fn=opener(rows))
    with pytest.raises(uq.UQError, match="Example 41 "):
        list(open_data(loader, SPEC).batches(20))


@forks
def test_an_error_in_a_worker_keeps_its_cause_and_remedy(forms, tmp_path):
    class Paths(Opened):
        def __getitem__(self, row):
            return self.paths[row], 0

    with pytest.raises(uq.UQError, match=r"^Cannot read the image \S+absent.png.*remove it\.$"):
        list(open_data(Paths([forms["pairs"][0][0], tmp_path / "absent.png"]), SPEC).batches(2, workers=1))


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_a_split_loader_keeps_its_settings_and_pins_without_changing_the_form_of_a_batch(monkeypatch):
    pinning = []
    for module in (datasets, workers):
        monkeypatch.setattr(
            module, "DataLoader", lambda *a, **k: pinning.append(k["pin_memory"]) or DataLoader(*a, **k)
        )
    data = open_data(DataLoader([((x, x), 0) for x in X], 20, pin_memory=True), SPEC)
    list(data.numbered(20)), list(data.hold_out(0.5, seed=0)[1].batches(20))
    assert pinning == [True, True]
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda t: t * 0)
    x, _ = torch.utils.data._utils.pin_memory.pin_memory(workers._Fetched(((X, X), None))).get()
    assert type(x) is tuple and not x[0].any()


@pytest.mark.filterwarnings("ignore:Got pickle error")
def test_a_spawned_worker_gives_the_same_batches_and_a_lambda_is_explained(monkeypatch):
    def split(**settings):
        loader = DataLoader(list(zip(X, [0, 1] * 30, strict=True))[:8], 4)
        data = open_data(loader, SPEC).take([5, 1, 2, 7, 3, 0])
        for name, value in settings.items():
            setattr(loader, name, value)
        return list(data.batches(4))

    spawned = {"num_workers": 1, "prefetch_factor": 2, "multiprocessing_context": "spawn"}
    assert_close(split(**spawned), split())
    with pytest.raises(uq.UQError, match="cannot be sent to worker processes.*0 workers"):
        split(**spawned, worker_init_fn=lambda worker: None)
