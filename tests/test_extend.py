"""Methods written outside the package."""

import ast
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from commands import run
from grids import half
from method_table import FIRST_CASE_OF_METHOD
from networks import TinyResNet, batch, filled, small_cnn

import uqconvert as uq
from uqconvert import extend, methods, tasks

EXAMPLE, *_, TASK = re.findall(
    r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/extending.md").read_text(), re.DOTALL
)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """The docs' example as an installed package, which nothing has imported."""
    (tmp_path / "drop_connect.py").write_text(EXAMPLE)
    (about := tmp_path / "drop_connect-1.0.dist-info").mkdir()
    (about / "METADATA").write_text("Name: drop-connect\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text("[uqconvert.methods]\ndrop-connect = drop_connect:DropConnect\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(methods, "_REGISTERED", {})
    yield
    sys.modules.pop("drop_connect", None)


def test_the_example_needs_only_the_public_module():
    modules = {node.module for node in ast.walk(ast.parse(EXAMPLE)) if isinstance(node, ast.ImportFrom)}
    assert {name for name in modules if name.startswith("uqconvert")} == {"uqconvert.extend"}


def test_the_example_of_a_task_calibrates(monkeypatch):
    class Both(torch.nn.Linear):
        def forward(self, x):
            return dict(zip(("start", "end"), super().forward(x).chunk(2, 1), strict=True))

    monkeypatch.setattr(tasks, "TASKS", dict(tasks.TASKS))
    exec(TASK, {"__name__": __name__})
    model, x = (
        uq.convert(filled(Both(6, 8)), "source", task="ends", example_input=batch((6,))),
        batch((6,), 300),
    )
    targets = [tuple(each) for each in model.predict(x).label.tolist()]
    assert uq.calibrate(model, (x, targets), max_error=0.05).predict(x).accepted.float().mean() > 0.8


def test_an_installed_method_has_a_command_and_its_files_load(installed, tmp_path, capsys):
    assert "drop-connect" in run(capsys, "--help")[1] and "drop_connect" not in sys.modules
    torch.save(filled(TinyResNet()).state_dict(), checkpoint := tmp_path / "net.pt")
    arch, output = f"{Path(__file__).with_name('networks.py')}:TinyResNet", tmp_path / "out.safetensors"
    status, _, errors = run(
        capsys, "drop-connect", checkpoint, "--arch", arch, "--p", 0.2, "--finetune", 0, "-o", output
    )
    assert status == 0, errors
    loaded = uq.load(output, base=TinyResNet())
    assert loaded.method.p == 0.2 and loaded.predict(batch((3, 8, 8))).epistemic.min() > 0
    uq.export(loaded, tmp_path / "model.pt2", batch((3, 8, 8)), samples=2)
    extend.check_method("drop-connect")


@pytest.mark.parametrize("taken", ["abnn", "source", "drop-connect"])
def test_a_name_that_is_taken_is_refused(installed, taken):
    class Other(methods.method_class("drop-connect")):
        name = taken

    with pytest.raises(uq.UQError, match="already"):
        extend.register_method(Other)
    assert methods.method_class(taken) is not Other


def test_a_method_that_is_not_registered_is_not_found_or_saved(installed, tmp_path):
    class Unknown(methods.method_class("drop-connect")):
        name = "unknown"

    model = uq.convert(filled(TinyResNet()), Unknown())
    with pytest.raises(uq.UQError, match="not saved.*register_method"):
        uq.save(model, tmp_path / "model.safetensors")


@pytest.mark.parametrize("method", half(FIRST_CASE_OF_METHOD, 1))
def test_the_packages_own_methods_keep_the_contract(method):
    options = FIRST_CASE_OF_METHOD[method].options_for(net := filled(small_cnn()))
    given = (net, batch((3, 8, 8), 48)) if "partner" in options else ()
    extend.check_method(methods.method_class(method)(**options), *given)


class Faulty(extend.NoiseLayer):
    def __init__(self, fault):
        super().__init__("input")
        self.fault, self.size = fault, 0.1
        self.register_buffer("passes", torch.zeros(()))

    def forward(self, x):
        if self.draw is None:
            return x
        noise = self.draw.normal_like(self.next_site(), x, [0]) * self.size
        if self.fault == "changes no tensor":
            self.passes += 1
        if self.fault == "torch's generator":
            torch.rand(())
        return x + noise * (len(x) if self.fault == "its batch" else 1)


@pytest.mark.parametrize(
    "fault", ["torch's generator", "changes no tensor", "its batch", "plan or the state dict"]
)
def test_the_contract_names_the_rule_that_is_broken(fault, monkeypatch):
    monkeypatch.setattr(methods, "_REGISTERED", {})

    @extend.register_method
    @dataclass(frozen=True, kw_only=True)
    class Broken(extend.Method):
        name = "broken"

        def plan(self, survey, region):
            return extend.Plan((extend.Edit("", "noise on its output"),))

        def build(self, setup):
            setup.train_region()
            setup.net.add_module("noise", Faulty(fault))
            return extend.NetworkSampler(setup.net, samples=4)

        def tune(self, model, val):
            model.sampler.net.noise.size = 0.5

    with pytest.raises(uq.UQError, match=fault):
        extend.check_method("broken")
