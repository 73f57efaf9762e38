"""`rank`: the inputs that most deserve a person's look."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import scipy
import torch
from torch import Tensor

from uqconvert.calibration.detection import feature_sites
from uqconvert.data.base import Data
from uqconvert.decisions.results import for_json
from uqconvert.engine.draws import LabelledDraws
from uqconvert.engine.graph.features import FeatureSite
from uqconvert.errors import UQError
from uqconvert.evaluation.evaluating import name_of_data
from uqconvert.evaluation.independent import one_of_each_group, open_in_groups
from uqconvert.evaluation.records import Record, Shortlist, as_records
from uqconvert.evaluation.results import Described, RankedInputs
from uqconvert.evaluation.sampling import audit_sample
from uqconvert.evaluation.streams import Streamed, stream_inputs, stream_labelled
from uqconvert.messages import listing, warn
from uqconvert.model.deciding import Output
from uqconvert.model.loop import each_batch, hold_draws
from uqconvert.model.opening import Columns
from uqconvert.model.overlap import was_trained_on
from uqconvert.model.state import Calibration
from uqconvert.model.uncertain import UncertainModel, require_converted
from uqconvert.options import check_range
from uqconvert.tasks.prediction import Prediction, present

ORDERS = ("label-error", "uncertain", "unfamiliar", "audit")
TOP = 50
# The columns of `predict` that say what the answer is.
_ANSWER = ("class", "classes", "mean", "text", "confidence")
_EXAMPLES_FOR_NOISE = 2048
_HIDES_ERRORS = (
    "A model learns wrong labels too, so it will miss many. Check them with a model that has not seen them."
)
# For each batch: the records of its inputs, and the features that tell near copies.
_Batches = Iterator[tuple[list[Record], Tensor | None]]
# From a batch to its columns, and any features.
_Read = Callable[[Output, Prediction], tuple[dict[str, list[Any]], Tensor | None]]


def rank(
    model: UncertainModel,
    data: Any,
    by: str,
    top: int | None = None,
    *,
    target: Columns = (),
    progress: bool = False,
    groups: Any = None,
) -> RankedInputs:
    """List the `top` inputs of `data`, by default 50, in the order that `by` names, as `model` sees them.

    Each is a dict with `index` (the position in `data`, from 0), `input` (the file, row or text) and `score`.

    - `by="label-error"` needs labels, and adds the `given` and the `suggested` one. `target` names a table's column.
    - `by="uncertain"` lists the inputs most worth labelling. It leaves out unfamiliar ones and near copies.
    - `by="unfamiliar"` lists those with the highest `ood_score`.
    - `by="audit"` draws a uniform random sample to label, which is what a new calibration needs. The list's `needed`
      is the size that the model's guarantees take, and the default of `top`. It has one input of each of the `groups`,
      which are as for `calibrate`, and by default what that was given.

    `progress` shows a bar.

        for row in uq.rank(model, "test/", by="label-error", top=10):
            print(row["input"], row["given"], row["suggested"])
    """
    require_converted(model, "rank")
    if top is not None:
        check_range("top", top, at_least=1)
    if by not in ORDERS:
        raise UQError(f"Inputs cannot be ranked by {by!r}.", f"Use one of {listing(ORDERS)}.")
    if groups is not None and by != "audit":
        raise UQError(f"groups is for an audit, and this ranks by {by}.", "Leave it out.")
    opened = open_to_rank(model, data, by, target, groups)
    about = Described(architecture=model.origin.architecture.describe(), data=name_of_data(data))
    if by == "audit":
        return audit_sample(
            model, one_of_each_group(model, opened, groups), top, about, "Sampling" * progress
        )
    ranker = {"label-error": _label_errors, "uncertain": _uncertain, "unfamiliar": _unfamiliar}[by]
    shortlist, examples = Shortlist(top or TOP), 0

    def stream(read: _Read, sites: Sequence[FeatureSite] = ()) -> _Batches:
        nonlocal examples
        calibration = model.calibration_for(model.request())
        if by == "label-error":
            task = calibration.task.for_label_errors(lambda: _draws_for_noise(model, opened))
            calibration = replace(calibration, task=task)

        def listed(output: Output) -> tuple[int, list[Record], Tensor | None]:
            columns, features = read(output, output.decided(calibration))
            places: dict[str, list[Any]] = {
                "index": list(output.positions),
                "input": list(map(opened.name_of, output.positions)),
            }
            return len(output.positions), as_records(places | columns), features

        where: dict[str, Any] = {"sites": sites or calibration.sites, "title": "Ranking" * progress}
        for count, records, features in each_batch(model, opened, listed, shared=True, **where):
            examples += count
            yield records, features

    for records, features in ranker(model, opened, stream):
        shortlist.add(records, features)
    return RankedInputs(for_json(shortlist.records()), by, examples, about)


def open_to_rank(model: UncertainModel, data: Any, by: str, target: Columns = (), groups: Any = None) -> Data:
    if by == "audit":
        return open_in_groups(model, data, groups)
    return stream_labelled(model, data, target) if by == "label-error" else stream_inputs(model, data)


def _draws_for_noise(model: UncertainModel, data: Data) -> list[LabelledDraws]:
    some = data.sample(_EXAMPLES_FOR_NOISE) if isinstance(data, Streamed) else data
    return hold_draws(model, some, _EXAMPLES_FOR_NOISE)


def _answers(model: UncertainModel, prediction: Prediction) -> dict[str, list[Any]]:
    columns = model.task.columns(prediction, model.class_names)
    return {name: columns[name] for name in _ANSWER if name in columns}


def _label_errors(model: UncertainModel, data: Data, stream: Callable[..., _Batches]) -> _Batches:
    task, names, errors, examples = model.task, data.class_names or model.class_names, 0, 0
    if trained := was_trained_on(model, data):
        warn(f"This model was fine-tuned on these examples. {_HIDES_ERRORS}")

    def read(output: Output, prediction: Prediction) -> tuple[dict[str, list[Any]], None]:
        given = list(map(data.example_at, output.positions))
        return task.label_errors_in(prediction, output.targets, names, output.batch, given), None

    for records, _ in stream(read):
        errors += sum(each.get("given") != each.get("suggested") for each in records)
        examples += len(records)
        yield records, None
    if not trained and task.tolerance_means is None:
        _warn_if_memorised(model, errors, examples)


def _warn_if_memorised(model: UncertainModel, errors: int, examples: int) -> None:
    """What the source trained on is not recorded, but it shows in far fewer errors than on the validation data."""
    wrong = model.policy.reference.get("wrong")
    if wrong is None or not wrong.any():
        return
    if scipy.stats.binom.cdf(errors, examples, (rate := wrong.double().mean().item()) / 2) < 0.001:
        warn(
            f"The model disagrees with {errors / examples:.1%} of these labels, and with {rate:.1%} of the validation "
            f"data's, so it was probably trained on them. {_HIDES_ERRORS}"
        )


def _uncertain(model: UncertainModel, data: Data, stream: Callable[..., _Batches]) -> _Batches:
    task, calibration = model.task, model.calibration or Calibration(model.task)
    if task.has_likelihood and not task.has_classes and not model.has_epistemic:
        raise UQError(
            "One draw of a regression does not show where more labels would help.",
            "Convert it with a method such as laplace, or rank by unfamiliar.",
        )
    if calibration.policy.detector is None:
        warn("This model has no detector, so junk may top the list. Calibrate it first.")

    def read(output: Output, prediction: Prediction) -> tuple[dict[str, list[Any]], Tensor | None]:
        scores, values = task.uncertainty(prediction), list(output.feature_values.values())
        kept = scores.isfinite() if prediction.is_ood is None else ~prediction.is_ood
        columns = {"score": scores.tolist(), "kept": kept.tolist()} | _answers(model, prediction)
        return columns, torch.cat(values, 1)[kept].cpu() if values else None

    for records, features in stream(read, calibration.sites or feature_sites(model)[0]):
        yield [each for each in records if each.pop("kept")], features


def _unfamiliar(model: UncertainModel, data: Data, stream: Callable[..., _Batches]) -> _Batches:
    if model.policy.detector is None:
        raise UQError(
            "This model has no flag for unfamiliar inputs.",
            "Calibrate it with uq.calibrate, or `uqconvert calibrate FILE --val DIR`.",
        )

    def read(output: Output, prediction: Prediction) -> tuple[dict[str, list[Any]], None]:
        found = {name: each.tolist() for name, each in present(prediction, "ood_score", "is_ood").items()}
        return {"score": found.pop("ood_score")} | found | _answers(model, prediction), None

    return stream(read)
