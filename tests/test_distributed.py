"""Two real processes on loopback, against one."""

import json
import os
import socket
import subprocess
import sys

import distributed_jobs
import networks
import pytest
import torch
from commands import image_folders, run
from networks import filled, small_cnn
from torch.testing import assert_close

import uqconvert as uq

ARCH = ("--arch", f"{networks.__file__}:small_cnn")
SAME_AS_ONE_PROCESS = (
    *distributed_jobs.METHODS,
    "adapting_statistics",
    "ignored_pixels",
    "regression",
    "images",
)


def torchrun(*arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    command = [sys.executable, *launcher, "--master-port", port, *arguments]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=environment, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return image_folders(tmp_path_factory.mktemp("images"), count=7, side=8)


@pytest.fixture(scope="module")
def launched(folder, tmp_path_factory):
    """Starting the processes takes longer than their work, so one launch runs the jobs and the commands."""
    output = tmp_path_factory.mktemp("ranks")
    # At this size a batch holds 8 images, so both processes get several.
    model = uq.convert(filled(small_cnn()), "source", preprocessing={"input_size": 128})
    images = image_folders(output / "images", count=11, side=8)
    uq.save(uq.calibrate(model, images), file := output / "m.safetensors")
    (images / "b" / "3.png").write_text("no image")
    commands = {
        "predict": [file, images],
        "rank": [file, images, "--by", "uncertain"],
        "drift": [file, images],
        "evaluate": [file, "--data", folder],
    }
    commands = {name: [name, *map(str, rest), *ARCH, "--json"] for name, rest in commands.items()}
    torchrun(distributed_jobs.__file__, folder, output, json.dumps(commands))
    return commands, [torch.load(output / f"{rank}.pt") for rank in (0, 1)]


@pytest.fixture(scope="module")
def ranks(launched):
    return launched[1]


@pytest.fixture(scope="module")
def alone(folder):
    return distributed_jobs.results(folder)


@pytest.mark.parametrize("job", SAME_AS_ONE_PROCESS)
def test_the_result_is_that_of_one_process(job, ranks, alone):
    assert_close(ranks[0]["states"][job], alone["states"][job], atol=1e-5, rtol=2e-3)


def test_the_ranks_agree_on_every_tensor_trackers_included(ranks):
    assert_close(ranks[0]["states"], ranks[1]["states"], atol=0, rtol=0)
    assert any("variance" in name and tensor.any() for name, tensor in ranks[0]["states"]["tradi"].items())


@pytest.mark.parametrize(("job", "name"), [("abnn", "variations.0.weight"), ("batch-ensemble", "r_offset")])
def test_every_mode_and_member_trains(job, name, ranks):
    key = next(key for key in ranks[0]["before"][job] if key.endswith(name))
    assert (ranks[0]["states"][job][key] != ranks[0]["before"][job][key]).any(1).all()


def test_statistics_did_adapt(ranks):
    means = ranks[0]["states"]["adapting_statistics"]["sampler.variations.0.running_mean"]
    assert not torch.equal(means[0], means[1])


@pytest.mark.parametrize(("source", "count"), [("tensors", 21), ("loader", 21), ("one", 1)])
def test_each_example_is_scored_once_and_in_order(source, count, ranks, alone):
    for rank in ranks:
        assert rank["scores"][source]["example"].tolist() == list(range(count))
        assert_close(rank["scores"][source]["nll"], alone["scores"][source]["nll"], atol=1e-4, rtol=1e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="it lists threads through /proc")
@pytest.mark.skipif(torch.__version__ < "2.9", reason="its threads have no names")
def test_no_thread_of_the_group_is_left_to_abort_the_exit(ranks):
    for rank in ranks:
        assert rank["threads during"] and not rank["threads after"]


@pytest.mark.parametrize("command", ["predict", "rank", "drift"])
def test_a_command_shares_its_work_and_prints_once(command, launched, capsys):
    commands, ranks = launched
    first, second = (rank["commands"][command] for rank in ranks)
    assert first["out"] == run(capsys, *commands[command])[1] != "" and not second["out"]
    assert first["inputs"] + second["inputs"] == 43 and min(first["inputs"], second["inputs"]) > 43 / 3


def test_an_unreadable_file_is_named_whichever_process_met_it(ranks):
    assert "3.png" in "".join(rank["commands"]["predict"]["errors"] for rank in ranks)


def test_evaluate_gives_the_figures_of_one_process(launched, capsys):
    commands, ranks = launched
    first, second = (rank["commands"]["evaluate"]["out"] for rank in ranks)
    two, one = json.loads(first), json.loads(run(capsys, *commands["evaluate"])[1])
    assert two["model"]["nll"] == pytest.approx(one["model"]["nll"], rel=1e-4) and not second


def test_the_command_prints_and_writes_once(folder, tmp_path, capsys):
    torch.save(filled(small_cnn()).state_dict(), tmp_path / "net.pt")
    files = [tmp_path / f"{n}.safetensors" for n in "12"]
    command = ["abnn", tmp_path / "net.pt", *ARCH, "--data", folder, "--input-size", 8, "--batch-size", 8]
    command += ["--precision", "float32", "--device", "cpu", "-o"]
    done = torchrun("-m", "uqconvert", *command, files[1])
    assert done.stdout.count("Saved") == 1 and done.stderr.count("Architecture:") == 1
    assert run(capsys, *command, files[0])[0] == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1.safetensors", "2.safetensors", "net.pt"]
    assert_close(*(uq.load(file, base=small_cnn()).state_dict() for file in files), atol=1e-5, rtol=1e-3)
