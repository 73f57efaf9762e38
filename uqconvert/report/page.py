"""Self-contained HTML pages for the results of `evaluate`, `compare`, `drift` and `rank`."""

from collections.abc import Iterator, Mapping
from datetime import date
from os import PathLike
from typing import Any, NamedTuple

from pydantic import ValidationError

from uqconvert.decisions.results import Audit
from uqconvert.evaluation.ranking import open_to_rank
from uqconvert.evaluation.results import Drift, Evaluation, RankedInputs, Ranking, Result, read_result
from uqconvert.model.opening import open_for, open_inputs
from uqconvert.model.uncertain import UncertainModel
from uqconvert.report import decision_plots, plots, require_report
from uqconvert.report.decision_tables import decision_tables
from uqconvert.report.findings import Headline, findings_of, findings_of_drift, headline_of
from uqconvert.report.gallery import cards_of, most_uncertain
from uqconvert.report.rendering import write_page
from uqconvert.report.tables import tables_of, verdict_of
from uqconvert.report.words import doubtful_answers
from uqconvert.tasks.prediction import DOUBTFUL

_LISTS = {
    "label-error": (
        "Likely label errors",
        "The model finds these labels least likely. Some are its own mistakes, so look before you change one.",
    ),
    "uncertain": (
        "Inputs most worth labelling",
        "The model is least sure of these. Unfamiliar inputs and near copies are left out.",
    ),
    "unfamiliar": ("The most unfamiliar inputs", "These are least like the data that the model knows."),
    "audit": ("A random sample to label", "Label every one of these, and calibrate on them."),
}


class _Plot(NamedTuple):
    title: str
    explanation: str
    figure: Any


def write_report(
    result: Mapping[str, Any] | RankedInputs,
    path: str | PathLike[str],
    model: UncertainModel | None = None,
    data: Any = None,
) -> None:
    """Write the `result` of `evaluate`, `compare`, `drift` or `rank` as one web page at `path`.

    With the `model` and the `data` that gave the result, the page shows pictures of the inputs too.

        uq.write_report(uq.evaluate(model, "test/"), "report.html", model, "test/")
    """
    require_report()
    model = None if data is None else model
    if isinstance(result, RankedInputs):
        return _write_list(result, path, model, data)
    try:
        drift = Drift.model_validate(result)
    except ValidationError:
        return _write_scores(read_result(result), path, model, data)
    listed = [each.model_dump() for each in drift.most_unfamiliar]
    write_page(
        "drift.html",
        path,
        about=drift,
        date=date.today(),
        examples=drift.examples,
        headline=Headline(drift.sentence, "bad" if drift.drifted else "good"),
        findings=findings_of_drift(drift),
        plots=list(_drift_plots(drift)),
        cards=cards_of(listed, model, None if model is None else open_inputs(model, data)),
    )


def _write_list(
    result: RankedInputs, path: str | PathLike[str], model: UncertainModel | None, data: Any
) -> None:
    opened = None if model is None else open_to_rank(model, data, result.by)
    title, explanation = _LISTS[result.by]
    write_page(
        "list.html",
        path,
        title=title,
        about=result.about,
        date=date.today(),
        examples=result.examples,
        headline=Headline(f"{explanation} {result.advice}".strip(), "neutral"),
        cards=cards_of(result, model, opened),
        unit="random number" if result.by == "audit" else "score",
    )


def _write_scores(result: Result, path: str | PathLike[str], model: UncertainModel | None, data: Any) -> None:
    opened = None if model is None else open_for(model, data, "test")
    cards, searched = most_uncertain(model, opened) if model is not None and opened else ([], 0)
    answers, answered = doubtful_answers(model, opened) if model is not None and opened else ([], 0)
    write_page(
        "page.html",
        path,
        about=result,
        date=(isinstance(result, Evaluation) and result.date) or date.today(),
        examples=result.examples,
        headline=headline_of(result),
        findings=findings_of(result),
        decision_plots=list(_decision_plots(result.decisions)) if isinstance(result, Evaluation) else [],
        verdict=verdict_of(result),
        tables=tables_of(result),
        decision_tables=decision_tables(result),
        baselines=[row.name for row in result.rows if row.is_baseline],
        plots=list(_score_plots(result)),
        cards=cards,
        searched=searched,
        unit="uncertainty" if model is not None and model.task.has_boxes else "nats:",
        answers=answers,
        answered=answered,
        doubtful=DOUBTFUL,
    )


def _decision_plots(found: Audit) -> Iterator[_Plot]:
    if found.acceptance is not None and found.acceptance.curve.risk:
        explanation = "Answering more inputs brings more errors. The dot is this model's rule, and it should lie under the line."
        yield _Plot("Errors against the share answered", explanation, decision_plots.errors(found.acceptance))
    if found.flag is not None and found.flag.ood:
        explanation = (
            "Catching more unfamiliar inputs brings more false alarms. The dots are this model's flag."
        )
        yield _Plot("Unfamiliar inputs caught", explanation, decision_plots.caught(found.flag))
    if found.sets is not None and len(found.sets.classes) > 1:
        explanation = "How often the set holds the true class, for the classes where that is least often."
        yield _Plot("Coverage of each class", explanation, decision_plots.class_coverage(found.sets))


def _score_plots(result: Result) -> Iterator[_Plot]:
    rows, decided = result.rows, isinstance(result, Evaluation) and result.decisions.acceptance is not None
    has_classes, own = (
        rows[0].curves.reliability is not None,
        next((r for r in rows if r.name == result.subject), rows[0]),
    )
    compares = isinstance(result, Ranking) and any(not row.is_baseline for row in rows)
    shown = [
        (
            "Reliability",
            "On the dotted line, the model is right as often as it says.",
            plots.reliability,
            has_classes,
        ),
        (
            "Uncertainty on familiar and unfamiliar inputs",
            "The less the shapes overlap, the better uncertainty alone tells them apart.",
            plots.ood_histograms,
            own.curves.histogram is not None and bool(own.curves.histogram.ood),
        ),
        (
            "Risk against coverage",
            "A lower curve makes fewer errors for the same share answered.",
            plots.risk_coverage,
            has_classes and not decided,
        ),
        (
            "Quality against cost",
            "The best choices are low and to the left.",
            plots.quality_against_cost,
            compares,
        ),
        (
            "Diversity against accuracy",
            "Draws that disagree more show more of what the model does not know.",
            plots.diversity_against_accuracy,
            has_classes and compares,
        ),
    ]
    yield from (
        _Plot(title, explanation, plot(result)) for title, explanation, plot, applies in shown if applies
    )


def _drift_plots(drift: Drift) -> Iterator[_Plot]:
    ends = {
        "ood_score": ("Familiarity", "most familiar", "least familiar"),
        "confidence": ("Confidence", "least sure", "most sure"),
    }
    for name, shares in drift.histograms.items():
        if max(shares) < 1 or drift.drifted:
            explanation = "Each bar would hold the same share of the validation data, so without drift all are near the line."
            yield _Plot(ends[name][0], explanation, decision_plots.against_reference(shares, *ends[name][1:]))
