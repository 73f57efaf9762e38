"""The code in the README and the worked example in the docs run as they are written."""

import ast
import inspect
import re
import shlex
import textwrap
from pathlib import Path

import pytest
import timm
import torch
import walkthrough
from commands import image_folders, run
from networks import filled

import uqconvert as uq
from examples import digits
from uqconvert.extend import Method

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """The README's folders, and a small network in place of ResNet-50."""
    monkeypatch.chdir(tmp_path)
    for folder in ("train", "val", "test", "photos"):
        image_folders(tmp_path / folder, count=10)
    (tmp_path / "photo.jpg").write_bytes(min(tmp_path.rglob("*.png")).read_bytes())
    return filled(
        timm.create_model("test_resnet", num_classes=4, pretrained_cfg_overlay={"input_size": (3, 32, 32)})
    )


def test_the_readmes_python(tiny, monkeypatch):
    monkeypatch.setattr(
        timm,
        "create_model",
        lambda *_, make=timm.create_model, **o: tiny if o.get("pretrained") else make(*_, **o),
    )
    # On arbitrary labels the temperature would shrink the mutual information to rounding error, so most of
    # the validation images get the class that this network favours.
    for number, image in enumerate(sorted(Path("val").glob("[bcd]/[0-6].png"))):
        image.rename(f"val/a/moved-{number}.png")
    names = {}
    exec("\n".join(blocks("README.md", "python")), names)
    model = names["model"]
    assert model.sample(model.preprocess("photo.jpg")[None]).std(0).min() > 1e-3
    assert names["p"].epistemic > 0 and names["p"].is_ood is not None
    assert uq.load("resnet50.abnn.safetensors").record["calibrated"]


def test_the_readmes_commands(tiny, capsys):
    torch.save(tiny.state_dict(), "test_resnet.pt")
    lines = [line for block in blocks("README.md", "sh") for line in block.splitlines()]
    commands = [shlex.split(line.replace("resnet50", "test_resnet"), comments=True) for line in lines]
    commands = [command[1:] for command in commands if command[0] == "uqconvert"]
    smaller = {
        "abnn": ["--input-size", 16, "--finetune", 1],
        "calibrate": ["--input-size", 32],
        "compare": ["--input-size", 32, "--method", "laplace"],
    }
    assert len(commands) > 4
    for command in commands:
        status, _, errors = run(capsys, *command, *smaller.get(command[0], []))
        assert status == 0, errors


def figures(line):
    """The last digit of a float32 may differ between processors. A share in percent may not."""
    return [
        pytest.approx(float(word), rel=2e-3) if re.fullmatch(r"\d+\.[\de-]+", word) else word
        for word in line.split()
    ]


def test_the_walkthrough(tmp_path, monkeypatch, capsys):
    page = "docs/walkthrough.md"
    setup, *commands = blocks(page, "sh")
    steps = walkthrough.STEP.findall((ROOT / page).read_text())
    assert setup == "python examples/digits.py digits\ncd digits\n" and len(steps) == len(commands)
    assert [shown for _, shown in steps if shown] == blocks(page, "text")
    digits.make(tmp_path)
    monkeypatch.chdir(tmp_path)
    for command, shown in steps:
        status, out, errors = run(capsys, *shlex.split(command)[1:])
        assert status == 0 and "Warning" not in errors, errors
        printed = [[getattr(each, "expected", each) for each in figures(line)] for line in out.splitlines()]
        for line in shown.splitlines():
            assert figures(line) in printed, f"Run `python tests/walkthrough.py`, for it prints:\n{out}"
    right, wrong, photo = (line.split() for line in blocks(page, "text")[1].splitlines()[2:])
    assert right[1] == "True" and right[3] in right[0] and wrong[1] == "False" and wrong[3] not in wrong[0]
    assert photo[2] == "True" and float(photo[5]) > 0.9
    names = {}
    exec("\n".join(blocks(page, "python")), names)
    p = uq.load("digits.source.safetensors").predict(torch.from_numpy(names["images"]))
    assert names["accepted"].tolist() == p.accepted.tolist() and names["is_ood"].tolist() == [False, True]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings
        ], anchor


@pytest.mark.parametrize("name", uq.__all__)
def test_a_public_name_has_its_parameters_and_an_example(name):
    public = getattr(uq, name)
    text = public.__doc__
    if inspect.isfunction(public):
        assert [each for each in inspect.signature(public).parameters if f"`{each}" not in text] == []
    elif isinstance(public, type) and issubclass(public, Method):
        assert [each for each in inspect.signature(public).parameters if f"{each}=" not in text] == []
    example = ast.parse(textwrap.dedent(text.rpartition("\n\n")[2].removeprefix("Example:")))
    calls = [node for node in ast.walk(example) if isinstance(node, ast.Call)]
    assert calls
    for call in calls:
        if (called := ast.unparse(call.func)).startswith("uq.") and "(" not in called:
            inspect.signature(eval(called)).bind(*call.args, **{each.arg: None for each in call.keywords})
