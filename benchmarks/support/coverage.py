"""Convert one architecture from each of timm's model files, and check each result.

Each model gets its own process, and finished ones are kept, so a stopped run goes on.
"""

import argparse
import gc
import multiprocessing
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
from torch import Tensor, nn

import uqconvert as uq
from benchmarks.harness.results import Results
from benchmarks.harness.tables import print_table
from uqconvert.calibration.detection import feature_sites
from uqconvert.engine.graph.inputs import main_output
from uqconvert.methods import method_class

METHODS: dict[str, dict[str, Any]] = {
    "abnn": {},
    "mc-dropout": {"start": "last"},
    "batch-ensemble": {"members": 2},
    "tradi": {"members": 2},
    "moments": {"start": "last"},
    # Lossless, so that noise off can be compared with the source.
    "packed": {"members": 2, "alpha": 2},
    "lora-ensemble": {"members": 2},
}
DETECTOR = "detector"
COLUMNS = (*METHODS, DETECTOR)
SIDES = (32, 42, 48, 64, 96, 128, 160, 192, 224)
OK, REFUSED, WRONG = "ok", "refused", "WRONG"


@torch.no_grad()
def smallest(name: str) -> tuple[nn.Module, Tensor]:
    """The network with 10 classes, and the smallest batch that it accepts. Most builders need no size."""
    if name.startswith("torchvision:"):
        net = torchvision.models.get_model(name.partition(":")[2], num_classes=10).eval()
        fixed, sides = False, (*SIDES, 299)
    else:
        config = timm.get_pretrained_cfg(name)
        fixed, sides = config.fixed_input_size, (*SIDES, config.input_size[1])
        net = None if fixed else timm.create_model(name, num_classes=10).eval()
    for side in sides:
        x = torch.randn(2, 3, side, side)
        try:
            net = timm.create_model(name, num_classes=10, img_size=side).eval() if fixed else net
            if main_output(net(x)).isfinite().all():
                return net, x
        except Exception:  # Each family rejects a size in its own way.
            continue
    return timm.create_model(name, num_classes=10).eval(), x


@torch.no_grad()
def fill(net: nn.Module, x: Tensor) -> None:
    """Untrained networks have zero layers, tiny layer scales and trivial norms, which would hide faults."""
    for name, parameter in net.named_parameters():
        if parameter.squeeze().ndim <= 1 and parameter.min() == parameter.max():
            is_shift = name.endswith(("bias", "beta"))
            parameter.copy_(
                0.1 * torch.randn_like(parameter) + (0 if is_shift else max(parameter.max(), 0.3))
            )
        elif parameter.ndim > 1 and parameter.flatten()[:64].abs().max() < 1e-4:
            parameter.normal_(0, parameter[0].numel() ** -0.5)

    # Some layers cache what they compute from their weights, until they next train.
    net.train().eval()

    def remember_scale(norm: Any, args: Any) -> None:
        # Statistics near the real ones keep the signal alive through a deep network.
        norm.running_var.uniform_(0.75, 1.25).mul_(args[0].square().mean() + 1e-6)
        norm.running_mean.normal_(0, 0.1).mul_(norm.running_var.sqrt())

    norms = [module for module in net.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    hooks = [norm.register_forward_pre_hook(remember_scale) for norm in norms]
    net(x)
    for hook in hooks:
        hook.remove()


def close(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).abs().max() <= 1e-3 * expected.abs().max())


def fault(net: nn.Module, x: Tensor, expected: Tensor, method: str, device: str) -> str | None:
    model = uq.convert(net, method, example_input=x, **METHODS[method]).to(device)
    plan = model.sampler.parts()[0].plan if model.sampler.parts() else model.plan
    heads = [
        path
        for path, module in net.named_modules()
        if getattr(module, "out_features", getattr(module, "out_channels", 0)) == 10
    ]
    if all(edit.path in heads for edit in plan.edits):
        raise uq.UQError("Only the head was converted, which does not count.")
    with torch.no_grad(), model.noise_off():
        if not close(main_output(model(x.to(device))).cpu(), expected):
            return "noise off is not the source"
    learning = [parameter for group in model.param_groups() for parameter in group["params"]]
    before = [parameter.flatten()[:256].clone() for parameter in learning]
    uq.finetune(model, [(x, torch.tensor([0, 1]))] * 2, epochs=1, progress=False)
    if all(torch.equal(old, new.flatten()[:256]) for old, new in zip(before, learning, strict=True)):
        return "training changed nothing"
    draws = model.sample(x, samples=2)
    if not draws.isfinite().all() or (draws[0] - draws[1]).abs().max() < 1e-5 * draws.abs().max():
        return "the draws do not differ"
    with tempfile.TemporaryDirectory() as folder:
        uq.save(model, path := Path(folder, "model.safetensors"))
        if not close(uq.load(path).to(device).sample(x, samples=2, fast=False), draws):
            return "the loaded model, on the plain path, gives other draws"
    return None


def detector_fault(net: nn.Module, x: Tensor, device: str) -> str | None:
    """The familiar inputs are noise, and the unfamiliar ones are flat colours, four times as strong."""
    model = uq.convert(net, "source", example_input=x).to(device)
    if not (found := {site.name for site in feature_sites(model)[0]}) >= {"head", "stage1"}:
        return f"it found only the features {sorted(found)}"
    val = torch.randn(32, *x.shape[1:]), torch.arange(32) % 2
    # The detector reads no features unless it has 20 examples to learn from.
    uq.calibrate(model, val, torch.randn(24, *x.shape[1:]), coverage=None, false_alarm=0.1)
    # Not `x`: the norms' statistics were set on it, so it is unlike other noise.
    noise = torch.randn(4, *x.shape[1:])
    both = torch.cat([noise, 4 * noise[..., :1, :1].expand_as(noise)])
    scores = model.predict(both).ood_score
    if not scores.isfinite().all() or scores[4:].median() <= scores[:4].median():
        return f"flat colours are no less familiar: {scores.tolist()}"
    with tempfile.TemporaryDirectory() as folder:
        uq.save(model, path := Path(folder, "model.safetensors"))
        if not close(uq.load(path).to(device).predict(both).ood_score, scores):
            return "the loaded model gives other scores"
    return None


def check(name: str, methods: list[str], results: Results, device: str) -> None:
    # TF32 alone would put a GPU's outputs past the tolerance.
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    net, x = smallest(name)
    fill(net, x)
    with torch.no_grad():
        expected = main_output(net(x))
    for method in methods:
        gc.collect()
        started = time.process_time()
        try:
            why = (
                detector_fault(net, x, device)
                if method == DETECTOR
                else fault(net, x, expected, method, device)
            )
            status = WRONG if why else OK
        except uq.UQError as error:
            status, why = REFUSED, str(error)
        except Exception:
            status, why = WRONG, traceback.format_exc(limit=-4)
        results.add(
            f"{name} {method}",
            status=status,
            why=why,
            side=x.shape[-1],
            seconds=time.process_time() - started,
        )


def report(names: list[str], results: Results) -> None:
    done = results.read()
    cells = {name: [done.get(f"{name} {method}", {}) for method in COLUMNS] for name in names}
    counts = [
        Counter(row[column].get("status", "not run") for row in cells.values())
        for column in range(len(COLUMNS))
    ]
    print_table(
        ["", *COLUMNS],
        [(status, *(count[status] for count in counts)) for status in (OK, REFUSED, WRONG, "not run")],
    )
    print()
    print_table(
        ["Architecture", "Side", *COLUMNS],
        [
            (
                name,
                next((cell["side"] for cell in row if cell), ""),
                *(cell.get("status", "") for cell in row),
            )
            for name, row in cells.items()
        ],
    )
    for name, row in cells.items():
        for method, cell in zip(COLUMNS, row, strict=True):
            if cell.get("why"):
                print(f"- {name}, {method}: {cell['why']}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    families = Path(__file__).with_name("timm-families.txt").read_text().split()
    parser.add_argument("--models", nargs="*", default=families, help="timm names, or torchvision:NAME")
    parser.add_argument("--methods", nargs="*", default=list(COLUMNS), choices=list(COLUMNS))
    parser.add_argument(
        "--again", nargs="*", default=[], choices=[OK, REFUSED, WRONG], help="redo these cells"
    )
    parser.add_argument("--device", default="cpu", help="where the converted model runs, such as cuda")
    parser.add_argument("--results", type=Path, default=Path("results"))


def run(arguments: argparse.Namespace) -> None:
    results = Results(arguments.results / "coverage.jsonl")
    # Imported once, and not in each process.
    _ = uq.convert, uq.finetune, uq.calibrate, uq.save, *map(method_class, METHODS)
    gc.freeze()
    for name in arguments.models:
        done = {key: entry for key, entry in results.read().items() if entry["status"] not in arguments.again}
        if methods := [method for method in arguments.methods if f"{name} {method}" not in done]:
            # A fork starts with torch and timm already imported.
            process = multiprocessing.get_context("fork").Process(
                target=check, args=(name, methods, results, arguments.device)
            )
            process.start()
            process.join()
    report(arguments.models, results)
