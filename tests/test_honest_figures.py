"""Cases in which a figure or a guarantee would look right and be wrong."""

import re
import warnings

import networks
import numpy as np
import pandas as pd
import pytest
import torch
from commands import image_folders, run
from networks import TinyResNet, batch, filled, labelled, mlp, segmenter
from PIL import Image

import uqconvert as uq


def test_thresholds_warn_on_other_draws():
    net, x = filled(mlp()), batch((6,))
    model = uq.calibrate(uq.convert(net, "mc-dropout", p=0.1), labelled(net, (6,), 80), samples=4)
    with warnings.catch_warnings(action="error"):
        model.predict(x, 4)
    for settings in ({}, {"samples": 4, "seed": 1}):
        with pytest.warns(uq.UQWarning, match="samples=4"):
            model.predict(x, **settings)


def test_overlap_is_noticed_without_training():
    data = labelled(net := filled(mlp()), (6,), 80)
    with pytest.warns(uq.UQWarning, match="training data"):
        uq.calibrate(uq.finetune(uq.convert(net, "mc-dropout"), data, 0), data)
    with pytest.warns(uq.UQWarning, match="training data"):
        uq.compare(net, data, data, methods=["mc-dropout"], progress=False)


def test_ignored_pixels_do_not_make_an_image_look_familiar():
    x = batch((3, 8, 8), 20)
    model = uq.convert(filled(segmenter()), "abnn", example_input=x, task="segmentation")
    entropy = model.predict(x).entropy
    result = uq.evaluate(model, (x, x.argmax(1).where(entropy < entropy.quantile(0.7), 255)), ood={"same": x})
    assert result["model"]["ood"]["same"]["entropy"]["auroc"] == pytest.approx(0.5)


def test_an_unfamiliar_table_needs_no_target():
    table = pd.DataFrame(batch((7,), 60).numpy(), columns=[*"abcdef", "y"])
    model = uq.calibrate(uq.convert(filled(mlp(1)), "mc-dropout", task="regression"), table, target="y")
    result = uq.evaluate(model, table, ood={"far": 20 * table.drop(columns="y")})
    assert result["model"]["ood"]["far"]["epistemic"]["auroc"] > 0.9


@pytest.mark.parametrize("method", ["hmc", "laplace", "mcbn"])
def test_fits_without_a_training_loop_keep_the_budget(method):
    with pytest.raises(uq.UQError, match="out of time"):
        uq.finetune(
            uq.convert(net := filled(mlp()), method), labelled(net, (6,), 200), budget=0, progress=False
        )


def test_the_target_column_of_an_image_list_is_used_and_kept(tmp_path, capsys):
    images = sorted(image_folders(tmp_path / "images", side=8).rglob("*.png"))
    rows = {"image": images, "label": [*"abcd"] * 6, "grade": sorted([*"wxyz"] * 6)}
    pd.DataFrame(rows).to_csv(table := tmp_path / "labels.csv", index=False)
    torch.save(filled(TinyResNet()).state_dict(), tmp_path / "net.pt")
    common, file = (
        ["--arch", f"{networks.__file__}:TinyResNet", "--data", table],
        tmp_path / "model.safetensors",
    )
    assert (
        run(capsys, "abnn", tmp_path / "net.pt", *common, "--input-size", 8, "--target", "grade", "-o", file)[
            0
        ]
        == 0
    )
    assert uq.load(file, base=TinyResNet()).class_names == tuple("wxyz")
    assert run(capsys, "evaluate", file, *common)[0] == 0


def test_one_channel_segmentation_reads_masks_of_0_and_1(tmp_path):
    for folder, array in (("images", np.zeros((8, 8, 3), np.uint8)), ("masks", np.eye(8, dtype=np.uint8))):
        (tmp_path / folder).mkdir()
        Image.fromarray(array).save(tmp_path / folder / "a.png")
    model = uq.convert(filled(segmenter(1)), "abnn", task="segmentation", preprocessing={"input_size": 8})
    assert uq.evaluate(model, tmp_path)["examples"] == 1


def test_a_model_whose_draws_overflow_is_not_saved(tmp_path):
    model = uq.convert(filled(mlp()), "abnn")
    for gain in model.sampler.variations:
        gain.alpha = 1e30
    with pytest.raises(uq.UQError, match="NaN or infinite"):
        uq.save(model, tmp_path / "model.safetensors")


def test_a_few_examples_leave_the_draws_the_running_statistics():
    net = filled(mlp())
    model = uq.finetune(uq.convert(net, "tradi", start="all"), labelled(net, (6,), 4), 2, progress=False)
    assert (model.sampler.gaussian.statistics.stored("1.running_var") == net[1].running_var).all()


@pytest.mark.parametrize("views", [False, True])
def test_no_command_gives_a_method_the_credit_for_its_views(tmp_path, capsys, views):
    val, file = image_folders(tmp_path / "val", count=10, side=8), tmp_path / "model.safetensors"
    torch.save(filled(TinyResNet()).state_dict(), net := tmp_path / "net.pt")
    for command in (
        ["mc-dropout", net, "--input-size", 8, "--val", val, "-o", file, *["--views"] * views],
        ["calibrate", file, "--val", val],
        ["evaluate", file, "--data", val, "--ood", val, "--report", tmp_path / "report.html"],
    ):
        status, out, _ = run(capsys, *command, "--arch", f"{networks.__file__}:TinyResNet")
        assert status == 0
        assert set(re.findall(r"mc-dropout( \+ views)?", out)) == {" + views" * views}
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert set(re.findall(r"mc-dropout( \+ views)?", page)) == {" + views" * views}
