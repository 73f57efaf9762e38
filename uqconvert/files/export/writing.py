"""Write a captured program, once it has given the model's own predictions in its runtime."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from uqconvert.atomic import check_writable, replacing
from uqconvert.decisions.policy import Policy
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.graph.rewriting import first_weight
from uqconvert.errors import UQError
from uqconvert.files.export.axes import OpenAxes, batch_only, with_open_length, with_open_size
from uqconvert.files.export.capturing import DECISIONS, captured, explaining, named_outputs, portable_copy
from uqconvert.files.export.checking import Runtime, check
from uqconvert.files.export.int8.comparing import Int8Report
from uqconvert.files.export.int8.refitting import Validation, quantise, uncalibrated
from uqconvert.messages import note, warn
from uqconvert.model.mismatch import on_device
from uqconvert.model.opening import Columns
from uqconvert.model.uncertain import UncertainModel
from uqconvert.options import require_extra
from uqconvert.version import __version__

METADATA_KEY = "uqconvert"
_SIZE_REMEDY = "Leave out dynamic_size. Noise for each element has one size; noise='channel' fits any."
_LENGTH_REMEDY = "If the model has noise for each token, as older files do, convert it again."


def export(
    model: UncertainModel,
    path: str | PathLike[str],
    example_input: Any = None,
    samples: int | None = None,
    seed: int = 0,
    decisions: bool = False,
    dynamic_size: bool = False,
    *,
    int8: bool = False,
    val: Any = None,
    train: Any = None,
    groups: Any = None,
    target: Columns = (),
    progress: bool = False,
) -> Int8Report | None:
    """Write `model` as ONNX or a torch.export program, as `path` ends in .onnx or .pt2, whole or not at all.

    It gives what `model.predict` does with these `samples` and this `seed`, for any batch size, any length of text and,
    with `dynamic_size`, any height and width of an image. The other sizes are those of `example_input`, or of the
    example that the model was converted with. `decisions` adds the outputs `ood_score`, `is_ood`, `accepted` and
    `prediction_set`, where `calibrate` has fitted them. They need the calibration's own draws, which are the default.

    `int8` quantises an ONNX graph, and calibrates it on the labelled data `val` for all that `model` promises. `train`,
    `groups`, `target` and `progress` are then as for `calibrate`, whose `train` must be given again. It returns the
    scores and the speed before and after, and writes nothing if the graph is clearly worse. `model` stays as it is.

        uq.export(model, "model.onnx", decisions=True)
    """
    path = Path(path)
    check_destination(path)
    check_int8(path, int8, seed, val, train, groups, target)
    _require_exportable(model, int8)
    model = portable_copy(model)
    example = on_device(model.probe_inputs() if example_input is None else example_input, first_weight(model))
    if not example.batch_size:
        raise UQError("example_input is an empty batch.", "Pass at least one input.")
    example = example.map(Tensor.detach).resized(2)
    if not int8:
        _export_in_float32(model, path, example, samples, seed, decisions, dynamic_size)
        return None
    if decisions and not model.policy.decides:
        raise _no_decisions()
    axes = _open_axes(uncalibrated(model), example, samples, seed, dynamic_size) or batch_only(example)
    quantised = quantise(model, axes, samples, Validation(val, train, groups, target, progress))
    names = _output_names(model, example, None, seed, decisions)
    with _writing(model, path, names, None, seed, axes, "int8") as runtime:
        return quantised.checked(runtime, names, decisions)


def _export_in_float32(
    model: UncertainModel,
    path: Path,
    example: Inputs,
    samples: int | None,
    seed: int,
    decisions: bool,
    dynamic_size: bool,
) -> None:
    _drop_uncertified(model, samples, seed, decisions)
    write = partial(
        _write, model, path, _output_names(model, example, samples, seed, decisions), samples, seed
    )
    if (axes := _open_axes(model, example, samples, seed, dynamic_size)) is None:
        write(batch_only(example))
        return
    try:
        write(axes)
    except UQError as error:
        if dynamic_size:
            raise UQError(f"The image size cannot be left open. {error.cause}", _SIZE_REMEDY) from error
        write(fixed := batch_only(example))
        warn(
            f"The export takes only inputs of {fixed.describe()}, since the length could not be left open. {error.cause} {_LENGTH_REMEDY}"
        )


def _open_axes(
    model: UncertainModel, example: Inputs, samples: int | None, seed: int, dynamic_size: bool
) -> OpenAxes | None:
    run = partial(model.predict, samples=samples, seed=seed)
    return with_open_size(example, run) if dynamic_size else with_open_length(example, run)


def _require_exportable(model: UncertainModel, int8: bool) -> None:
    if not isinstance(model, UncertainModel):
        raise UQError("Only a converted model can be exported.", "Pass what uq.convert or uq.load returns.")
    if model.origin.probe.whole:
        raise UQError(
            "A graph network cannot be exported, since its sizes would be fixed.",
            "Serve it with uq.load and predict.",
        )
    if not model.task.exported:
        raise UQError(
            f"A {model.task.name} model like this one does not export, since it is not one fixed graph.",
            "Serve it with uq.load and predict.",
        )
    if int8 and not model.task.has_likelihood:
        raise UQError(
            f"A {model.task.name} model cannot be quantised, since it runs its network in a way of its own.",
            "Leave out int8 (--int8).",
        )
    model.require_spread()


def _output_names(
    model: UncertainModel, example: Inputs, samples: int | None, seed: int, decisions: bool
) -> list[str]:
    decided = (DECISIONS + model.task.exported_decisions) * decisions
    expected = named_outputs(model.predict(example, samples, seed), model.task.exported + decided)
    if decisions and not (model.policy.decides and expected.keys() & decided):
        raise _no_decisions()
    if decisions:
        model.policy.warn_if_it_holds_examples()
    note(f"Exporting {', '.join(expected)}.")
    return list(expected)


def _no_decisions() -> UQError:
    return UQError(
        "This model has no decisions to export.",
        "Calibrate it first, with uq.calibrate or `uqconvert calibrate`.",
    )


def _drop_uncertified(portable: UncertainModel, samples: int | None, seed: int, decisions: bool) -> None:
    """Neither the outputs nor the metadata may offer thresholds that were certified for other draws."""
    if (calibration := portable.calibration) is None:
        return
    if calibration.policy.decides and (
        change := portable.uncertified(portable.request(samples, seed, "float32"))
    ):
        in_float32 = calibration.draws.precision == "float32" and calibration.draws.lost_by is None
        remedy = change.remedy if in_float32 else "An export computes in float32, so calibrate in float32."
        if decisions:
            raise UQError(f"The decisions cannot be exported. {change.cause}", remedy)
        warn(f"The export's metadata has no thresholds. {change.cause} {remedy}")
        calibration = replace(calibration, policy=Policy(), sites=(), pixel_site=None)
    portable.update(calibration=replace(calibration, draws=replace(calibration.draws, precision="float32")))


def _write(
    model: UncertainModel, path: Path, names: list[str], samples: int | None, seed: int, axes: OpenAxes
) -> None:
    with _writing(model, path, names, samples, seed, axes, "float32") as runtime:
        for inputs in axes.checked_on():
            with explaining():
                outputs = runtime(inputs.tensors())
            check(outputs, named_outputs(model.predict(inputs, samples, seed), names))


@contextmanager
def _writing(
    model: UncertainModel,
    path: Path,
    names: list[str],
    samples: int | None,
    seed: int,
    axes: OpenAxes,
    precision: str,
) -> Iterator[Runtime]:
    """Yield the new file in its runtime. It takes the place of `path` if the block raises nothing."""
    program = captured(model, axes, model.request(samples, seed), names, precision == "int8")
    metadata = json.dumps(_metadata(model, samples, seed) | {"precision": precision})
    with replacing(path) as temporary:
        if path.suffix.lower() == ".onnx":
            yield _write_onnx(model, program, temporary, axes, names, metadata)
        else:
            yield _write_program(program, temporary, metadata)
    note(f"The export takes inputs of {axes.describe()}.")


def check_int8(path: Path, int8: bool, seed: int, val: Any, train: Any, groups: Any, target: Columns) -> None:
    if not int8:
        if target or any(each is not None for each in (val, train, groups)):
            raise UQError(
                "val, train, groups and target are for an int8 export.",
                "Add int8=True (--int8), or leave them out.",
            )
    elif val is None:
        raise UQError(
            "An int8 export needs labelled data, to calibrate the quantised graph and to score it.",
            "Pass val (--val).",
        )
    elif path.suffix.lower() != ".onnx":
        raise UQError("An int8 export is for onnxruntime.", "Name a file that ends in .onnx.")
    elif seed:
        raise UQError("An int8 export is calibrated, and a calibration is for seed 0.", "Leave out the seed.")


def check_destination(path: Path) -> None:
    if path.suffix.lower() not in (".onnx", ".pt2"):
        raise UQError(f"The ending of {path} names no format.", "Use .onnx, or .pt2 for torch.export.")
    if path.suffix.lower() == ".onnx":
        require_extra("onnx", "Export to ONNX", "onnx", "onnxscript", "onnxruntime")
    check_writable(path)


def _metadata(model: UncertainModel, samples: int | None, seed: int) -> dict[str, Any]:
    return {
        "written_by": __version__,
        "method": model.method.name,
        "task": model.task.name,
        "samples": model.request(samples).samples,
        "seed": int(seed),
        "calibrated": model.calibration is not None,
        **model.policy.to_json(),
        "preprocessing": model.preprocessing and model.preprocessing.to_dict(),
        **{
            name: content.decode()
            for name, content in (model.preprocessing.assets() if model.preprocessing else {}).items()
        },
        "class_names": model.class_names,
    }


def _write_program(program: ExportedProgram, path: Path, metadata: str) -> Runtime:
    for part in program.graph_module.modules():
        for node in part.graph.nodes if isinstance(part, fx.GraphModule) else ():
            # Stack traces hold this machine's paths, and lines of the user's code.
            node.meta.pop("stack_trace", None)
    with path.open("wb") as file:
        torch.export.save(program, file, extra_files={f"{METADATA_KEY}.json": metadata})
    module = program.module()
    return lambda tensors: list(module(*(tensor.clone() for tensor in tensors)).values())


def _write_onnx(
    model: UncertainModel,
    program: ExportedProgram,
    path: Path,
    axes: OpenAxes,
    names: list[str],
    metadata: str,
) -> Runtime:
    import onnx_ir

    from uqconvert.files.export.editing import forget_open_sizes
    from uqconvert.files.export.int8.network import insert_int8_networks
    from uqconvert.files.export.skipping import skip_settled_rows
    from uqconvert.files.export.translating import Session, translated

    graph = translated(program, axes, names)
    is_int8 = insert_int8_networks(graph, model)
    if model.calibration is not None and model.calibration.draws.settled_below is not None:
        skip_settled_rows(graph)
    if is_int8:
        forget_open_sizes(graph.graph)
    graph.metadata_props[METADATA_KEY] = metadata
    onnx_ir.save(graph, path, format="protobuf")
    return Session(path)
