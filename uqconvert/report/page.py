"""One self-contained HTML page. The template escapes all text, and the plots are pictures."""

from collections.abc import Iterator, Mapping
from os import PathLike
from typing import Any

from uqconvert.evaluation.opening import open_for
from uqconvert.evaluation.results import Ranking, Result, read_result
from uqconvert.model import UncertainModel
from uqconvert.report import plots, require_extra
from uqconvert.report.gallery import most_uncertain
from uqconvert.report.rendering import write_page
from uqconvert.report.tables import tables_of, verdict_of


def write_report(
    result: Mapping[str, Any],
    path: str | PathLike[str],
    model: UncertainModel | None = None,
    data: Any = None,
) -> None:
    """`result` is from `evaluate` or `compare`. With `model` and `data`, the most uncertain inputs are shown."""
    require_extra()
    found = read_result(result)
    cards, searched = (
        ([], 0) if model is None or data is None else most_uncertain(model, open_for(model, data, "test"))
    )
    write_page(
        "page.html",
        path,
        verdict=verdict_of(found),
        tables=tables_of(found),
        baselines=[row.name for row in found.rows if row.is_baseline],
        figures=list(_figures(found)),
        cards=cards,
        searched=searched,
    )


def _figures(result: Result) -> Iterator[tuple[str, Any]]:
    rows = result.rows
    has_classes = rows[0].curves.reliability is not None
    shown = [
        ("Reliability: on the dotted line, confidence is honest", plots.reliability, has_classes),
        ("Uncertainty on familiar and unfamiliar inputs", plots.ood_histograms, True),
        ("Risk against coverage: lower is better", plots.risk_coverage, has_classes),
        ("Quality against cost", plots.quality_against_cost, isinstance(result, Ranking)),
        ("Diversity against accuracy", plots.diversity_against_accuracy, has_classes and len(rows) > 1),
    ]
    for caption, plot, applies in shown:
        if applies:
            yield caption, plot(result)
