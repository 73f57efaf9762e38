"""The files in tests/saved, which every later version must load. Run this to add those of a new method."""

import hashlib
import json
from pathlib import Path

from method_table import FIRST_CASE_OF_METHOD, fitted
from networks import batch, filled, small_cnn

import uqconvert as uq

FOLDER, SHAPE = Path(__file__).with_name("saved"), (3, 8, 8)
CHECKSUMS = FOLDER / "SHA256SUMS"


def checksums():
    paths = sorted(path for path in FOLDER.rglob("*") if path.suffix in (".safetensors", ".json"))
    return {p.relative_to(FOLDER).as_posix(): hashlib.sha256(p.read_bytes()).hexdigest() for p in paths}


def recorded_checksums():
    return {name: digest for digest, name in map(str.split, CHECKSUMS.read_text().splitlines())}


def add_checksums():
    """Only those of new files, so that one that was rewritten still fails its test."""
    digests = checksums() | recorded_checksums()
    CHECKSUMS.write_text("".join(f"{digest}  {name}\n" for name, digest in sorted(digests.items())))


def figures(model):
    x = batch(SHAPE, 2)
    prediction = model.predict(x)
    if model.task.name == "regression":
        return {"mean": prediction.mean.tolist(), "variance": prediction.variance.tolist()}
    names = ("ood_score", "accepted", "prediction_set") if prediction.epistemic is None else ("epistemic",)
    return {name: getattr(prediction, name).float().tolist() for name in ("probs", *names)}


def models():
    for name, case in FIRST_CASE_OF_METHOD.items():
        yield name, fitted(case, filled(small_cnn()), SHAPE)
    x = batch(SHAPE, 80)
    calibrated = uq.convert(filled(small_cnn()), "abnn", example_input=x, views=True, class_names="abcd")
    yield "calibrated", uq.calibrate(calibrated, (x, filled(small_cnn())(x + 0.3 * x.flip(0)).argmax(1)))
    source = uq.convert(filled(small_cnn()), "source", example_input=x)
    yield (
        "source",
        uq.calibrate(
            source, (x, filled(small_cnn())(x + 0.3 * x.flip(0)).argmax(1)), max_error=0.5, per_class=True
        ),
    )
    yield "joined", uq.convert([filled(small_cnn(), 1), calibrated], "ensemble", example_input=x)
    regression = uq.convert(
        filled(small_cnn()), "mc-dropout", example_input=x, task="regression", head="gaussian"
    )
    yield "regression", uq.finetune(regression, (x, x[:, 0, 0, :4]), 1, progress=False, precision=None)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, model in models():
        if not (path := FOLDER / f"{name}.safetensors").exists():
            uq.save(model, path)
            path.with_suffix(".json").write_text(json.dumps(figures(model)) + "\n")
    add_checksums()
