"""Each function takes what `evaluate` or `compare` returned, and gives a matplotlib Figure."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from uqconvert.errors import UQError
from uqconvert.report import require_extra

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = [
    "diversity_against_accuracy",
    "ood_histograms",
    "quality_against_cost",
    "reliability",
    "risk_coverage",
]
Result = Mapping[str, Any]


def rows_of(result: Result) -> list[dict[str, Any]]:
    if "rows" in result:
        return list(result["rows"])
    names = {"source": "source", "model": result["method"]}
    return [{"name": name, **result[key]} for key, name in names.items() if key in result]


def _leading_rows(result: Result, curve: str) -> list[dict[str, Any]]:
    """The winner and the baselines: more lines could not be told apart."""
    rows = [
        row
        for row in rows_of(result)
        if "rows" not in result or row["name"] == result["winner"] or row["name"].startswith("source")
    ]
    if curve not in rows[0]["curves"]:
        raise UQError(f"A {result['task']} result has no {curve} curve.", "It needs a task with classes.")
    return rows


def _axes(x: str, y: str) -> tuple["Figure", Any]:
    require_extra()
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.2, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _legend(axes: Any, names: list[str], handles: list[Any]) -> None:
    """Names are shown as they are: matplotlib would hide one that starts with _, and typeset one with $."""
    for text, name in zip(
        axes.legend(handles, ["name"] * len(names), frameon=False, fontsize="small").get_texts(),
        names,
        strict=True,
    ):
        text.set(text=name, parse_math=False)


def reliability(result: Result) -> "Figure":
    figure, axes = _axes("Confidence", "Accuracy")
    rows = _leading_rows(result, "reliability")
    curves = [row["curves"]["reliability"] for row in rows]
    lowest = min(min(curve["confidence"] + curve["accuracy"]) for curve in curves)
    axes.plot([lowest, 1], [lowest, 1], ":", color="grey")
    lines = [axes.plot(curve["confidence"], curve["accuracy"], ".-")[0] for curve in curves]
    _legend(axes, [row["name"] for row in rows], lines)
    return figure


def risk_coverage(result: Result) -> "Figure":
    figure, axes = _axes("Share of inputs answered, the most confident first", "Error rate among them")
    rows = _leading_rows(result, "risk_coverage")
    curves = [row["curves"]["risk_coverage"] for row in rows]
    _legend(
        axes,
        [row["name"] for row in rows],
        [axes.plot(curve["coverage"], curve["risk"])[0] for curve in curves],
    )
    return figure


def ood_histograms(result: Result) -> "Figure":
    """Of the converted model, or the winner."""
    name = result.get("winner") or result.get("method") or "source"
    histogram = next(row for row in rows_of(result) if row["name"] == name)["curves"]["histogram"]
    figure, axes = _axes(f"{histogram['score'].capitalize()} of {name}", "Share of inputs")
    sets = [("familiar data", histogram["known"]), *histogram["ood"].items()]
    edges = np.linspace(0, histogram["top"], len(histogram["known"]) + 1)
    _legend(
        axes,
        [label for label, _ in sets],
        [axes.stairs(shares, edges, fill=True, alpha=0.5) for _, shares in sets],
    )
    return figure


def _scatter(result: Result, x: tuple[str, str], y: tuple[str, str]) -> tuple["Figure", Any]:
    rows = [row for row in rows_of(result) if row.get(x[0]) is not None and row.get(y[0]) is not None]
    if not rows:
        raise UQError(
            f"This result has no {x[0]} and {y[0]}.", "Pass what uq.compare returns for a classifier."
        )
    figure, axes = _axes(x[1], y[1])
    for row in rows:
        point = row[x[0]], row[y[0]]
        axes.plot(
            *point, "s" if row["name"].startswith("source") else "o", color="C1" if row.get("views") else "C0"
        )
        axes.annotate(
            row["name"],
            point,
            xytext=(4, 3),
            textcoords="offset points",
            fontsize="x-small",
            parse_math=False,
            in_layout=False,
        )
    axes.margins(0.2)
    return figure, axes


def quality_against_cost(result: Result) -> "Figure":
    figure, axes = _scatter(
        result, ("cost", "Cost of a prediction, in passes of the source"), ("nll", "NLL (lower is better)")
    )
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    return figure


def diversity_against_accuracy(result: Result) -> "Figure":
    return _scatter(result, ("disagreement", "Disagreement between draws"), ("accuracy", "Accuracy"))[0]
