"""`uqconvert predict`"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from uqconvert.cli import flags as shared
from uqconvert.cli.coco_results import CocoResults
from uqconvert.cli.loading import load_converted
from uqconvert.cli.maps import MapWriter
from uqconvert.cli.processes import is_first_process
from uqconvert.cli.rows import row_printer
from uqconvert.data.base import Data
from uqconvert.data.images import find_images, is_array_name
from uqconvert.data.preprocessing import AudioPreprocessing
from uqconvert.data.preprocessing.base import StreamedFiles, in_file_order
from uqconvert.evaluation.records import Record, records_of
from uqconvert.model.deciding import Output
from uqconvert.model.loop import each_batch
from uqconvert.model.opening import open_for, open_inputs
from uqconvert.model.uncertain import UncertainModel

# Building and checking a program takes about ten passes, and it saves a third of each later one.
_TOO_FEW_FOR_A_PROGRAM = 16


def predict(
    file: shared.File,
    inputs: shared.InputPaths,
    text: shared.Text = None,
    arch: shared.Arch = None,
    as_json: shared.Json = False,
    as_csv: shared.Csv = False,
    maps: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write each image's maps, or a picture of its boxes, here."),
    ] = None,
    coco: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For detection: write a COCO results file too.")
    ] = None,
    samples: shared.Samples = None,
    seed: shared.Seed = 0,
    device: shared.Device = "auto",
    precision: shared.CertifiedPrecision = None,
) -> None:
    """Print each input's decision, its class and confidence, and its uncertainty in nats.

    With --json, each input is one line. Example: uqconvert predict resnet50.abnn.safetensors photos/
    """
    show = row_printer(as_json, as_csv)
    model = load_converted(file, arch, device, text)
    writer = None if maps is None else MapWriter(model, maps)
    results = None if coco is None else CocoResults(model, coco, inputs)
    request, files = model.request(samples, seed, precision), _are_files_of_inputs(model, inputs)
    calibration = model.calibration_for(request)
    data = _opened(model, inputs) if files else StreamedFiles(model.require_preprocessing(), inputs)
    if isinstance(data, Data) and data.size and not model.has_epistemic and request.precision is None:
        request = replace(request, plain=data.size <= _TOO_FEW_FOR_A_PROGRAM)

    def read(output: Output) -> dict[int, tuple[Record, Any, Any]]:
        """Each position's record, with its maps and its COCO boxes if they are to be written."""
        named = (
            data.named[at] if isinstance(data, StreamedFiles) else (data.name_of(at), None)
            for at in output.positions
        )
        (names, examples), prediction = zip(*named, strict=True), model.answer(output, calibration)
        records = records_of(model, prediction, output.batch, examples)
        arrays = writer.maps_of(prediction) if writer else [None] * len(names)
        boxes = results.boxes_of(prediction) if results else [None] * len(names)
        rows = zip(output.positions, names, records, arrays, boxes, strict=True)
        return {at: ({"input": name} | record, maps, own) for at, name, record, maps, own in rows}

    pixel_site = calibration.pixel_site if writer else None
    batches = each_batch(
        model, data, read, request, sites=calibration.sites, pixel_site=pixel_site, shared=True
    )
    for found in (each.values() for each in batches) if files else in_file_order(batches):
        if is_first_process():
            show([r | {"maps": writer.write(r["input"], arrays)} if writer else r for r, arrays, _ in found])
            for record, _, boxes in found if results else ():
                results.add(record["input"], boxes)  # type: ignore[union-attr]
    if results and is_first_process():
        results.write()


def _opened(model: UncertainModel, paths: list[Path]) -> Data:
    """A folder of recordings may have any subfolders, which need name no class."""
    is_audio = isinstance(model.preprocessing, AudioPreprocessing)
    return open_inputs(model, paths) if is_audio else open_for(model, paths, "test")


def _are_files_of_inputs(model: UncertainModel, paths: list[Path]) -> bool:
    """Whether the inputs are images or arrays, and not tables or texts, which are streamed from their files."""
    if model.preprocessing is None:
        return is_array_name(find_images(paths[:1])[0].name)
    return not model.preprocessing.reads_files or is_array_name(paths[0].name)
