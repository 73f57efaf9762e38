"""From examples to the rows of `predict`, in batches that waste little on padding."""

import base64
import io
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from uqconvert.data.preprocessing import AudioPreprocessing, Preprocessing
from uqconvert.data.preprocessing.prompt import PromptPreprocessing
from uqconvert.decisions.results import for_json
from uqconvert.errors import UQError, brief
from uqconvert.evaluation.drifting import calibration_for_drift, scores_for_drift
from uqconvert.messages import note, warn
from uqconvert.model.deciding import Output
from uqconvert.model.loop import batch_size_for, each_batch
from uqconvert.model.uncertain import UncertainModel
from uqconvert.serving.reading import Input, collecting_messages
from uqconvert.serving.recent import RecentInputs
from uqconvert.tasks.prediction import Context, Record, maps_in, records_in

# One more call of the network costs about as much as this many tokens of padding. A call is dearer on an accelerator,
# and for a model that writes, which makes one for each token of its answer.
_TOKENS_A_CALL, _TOKENS_A_DEAR_CALL = 32, 1024
_failures = logging.getLogger("uvicorn.error")


class ModelFailure(UQError):
    """The model failed on an input that could be read, so the fault may not be the client's."""


@dataclass
class Job:
    """One input on its way. In the end it has a `record`, or its input has an `error`."""

    input: Input
    wants_maps: bool = False
    record: Record | None = None

    def row(self) -> Record:
        given = self.input
        found = {"error": str(given.error)} if self.record is None else self.record
        return {"input": given.name} | found | ({"warnings": given.warnings} if given.warnings else {})


@dataclass(frozen=True)
class _OneBatch:
    inputs: Any
    size: int

    def numbered(self, batch_size: int, turns: slice = slice(None)) -> Iterator[tuple[Sequence[int], Any]]:
        yield range(self.size), (self.inputs, None)

    def batch_count(self, batch_size: int) -> int:
        return 1


class Answerer:
    """It always uses the draws and the precision that were certified. `recent` is None if drift cannot be tested."""

    def __init__(self, model: UncertainModel, preprocessing: Preprocessing, drift_window: int) -> None:
        model.require_fitted()
        self.model, self.preprocessing, self.batch_size = model, preprocessing, batch_size_for(model)
        self._request = model.request()
        self._calibration = model.calibration_for(self._request)
        self._warned: set[str] = set()
        self.recent = None
        try:
            self.recent = RecentInputs(calibration_for_drift(model).policy, drift_window)
        except UQError as error:
            note(f"Drift is not reported. {error}")

    def answer(self, jobs: Sequence[Job]) -> None:
        with collecting_messages() as messages:
            for batch in self._batches([job for job in jobs if not job.input.error]):
                self._answer_or_halve(batch)
        # These are about the model, and would come with every batch.
        for text in set(messages) - self._warned:
            self._warned.add(text)
            warn(text)

    def _batches(self, jobs: Sequence[Job]) -> list[list[Job]]:
        known = self.preprocessing
        if isinstance(known, AudioPreprocessing):
            batches: list[list[Job]] = []
            for job in sorted(jobs, key=lambda job: job.input.seconds):
                last = batches[-1] if batches else []
                if 0 < len(last) < self.batch_size and known.shares_batch(
                    last[0].input.seconds, job.input.seconds
                ):
                    last.append(job)
                else:
                    batches.append([job])
            return batches
        ordered = sorted(jobs, key=lambda job: known.length(job.input.example))
        lengths = [
            0 if getattr(known, "fixed_length", False) else known.length(job.input.example) for job in ordered
        ]
        is_dear = self.model.device.type != "cpu" or isinstance(known, PromptPreprocessing)
        runs = cheapest_runs(lengths, self.batch_size, _TOKENS_A_DEAR_CALL if is_dear else _TOKENS_A_CALL)
        return [ordered[run] for run in runs]

    def _answer_or_halve(self, jobs: Sequence[Job]) -> None:
        """An input that the model fails on ends up alone."""
        try:
            self._answer(jobs)
            return
        except Exception as error:  # The network is the user's code.
            if len(jobs) == 1:
                jobs[0].input.error = _as_user_error(error)
                return
        # Outside the handler, whose traceback holds the tensors of a batch that may have filled the memory.
        self._answer_or_halve(jobs[: len(jobs) // 2])
        self._answer_or_halve(jobs[len(jobs) // 2 :])

    def _answer(self, jobs: Sequence[Job]) -> None:
        model, calibration, examples = self.model, self._calibration, [job.input.example for job in jobs]
        wants_maps = any(job.wants_maps for job in jobs)

        def read(output: Output) -> list[Record]:
            context = Context(
                calibration.task, model.class_names, model.preprocessing, output.batch, examples
            )
            output = output.kept() if self.recent else output
            prediction = model.answer(output, calibration)
            records = for_json(records_in(prediction, context))
            for job, record, maps in zip(
                jobs, records, maps_in(prediction) if wants_maps else (), strict=False
            ):
                record |= {"maps": _as_text(maps)} if job.wants_maps else {}
            if self.recent:
                self.recent.add(scores_for_drift(output, calibration, prediction.ood_score))
            return records

        batch = _OneBatch(self.preprocessing.batch(examples), len(jobs))
        pixel_site = calibration.pixel_site if wants_maps else None
        (records,) = each_batch(
            model, batch, read, self._request, sites=calibration.sites, pixel_site=pixel_site
        )
        for job, record in zip(jobs, records, strict=True):
            job.record = record


def cheapest_runs(lengths: Sequence[int], most: int, cost_of_call: int) -> list[slice]:
    """Cut rising `lengths` into runs of at most `most`. Each costs a call, and its longest length for every member."""
    # For each end: the least cost up to there, and where its last run starts.
    best = [(0, 0)]
    for end, longest in enumerate(lengths, 1):
        starts = range(max(end - most, 0), end)
        best.append(min((best[start][0] + cost_of_call + (end - start) * longest, start) for start in starts))
    runs, end = [], len(lengths)
    while end:
        runs.append(slice(best[end][1], end))
        end = best[end][1]
    return runs[::-1]


def _as_user_error(error: Exception) -> UQError:
    if isinstance(error, UQError):
        return UQError(error.cause, error.remedy)
    _failures.error("The model failed on an input.", exc_info=error)
    return ModelFailure(
        f"The model fails on this input: {brief(error)}.", "The server's log has the details."
    )


def _as_text(maps: dict[str, Any]) -> str:
    """The .npz file that `predict --maps` writes, in Base64."""
    np.savez_compressed(file := io.BytesIO(), **maps)
    return base64.b64encode(file.getvalue()).decode()
