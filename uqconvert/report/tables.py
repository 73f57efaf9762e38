"""A result in words and tables, for the terminal and for the page alike."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from uqconvert.methods.base import title_of

_COLUMNS = {
    "miou": ("mIoU", "{:.2%}"),
    "accuracy": ("Accuracy", "{:.2%}"),
    "rmse": ("RMSE", "{:.4g}"),
    "nll": ("NLL", "{:.4f}"),
    "brier": ("Brier", "{:.4f}"),
    "ece": ("ECE", "{:.4f}"),
    "aurc": ("AURC", "{:.4f}"),
    "coverage": ("Coverage", "{:.1%}"),
    "width": ("Width", "{:.4g}"),
    "mutual_information": ("Mutual information", "{:.5f}"),
    "epistemic": ("Epistemic variance", "{:.4g}"),
    "disagreement": ("Disagreement", "{:.1%}"),
    "fine_tune_seconds": ("Fine-tune (s)", "{:.0f}"),
    "cost": ("Cost", "{:.1f}x"),
    "megabytes": ("Size (MB)", "{:.1f}"),
}
_OOD_COLUMNS = {
    "auroc": "AUROC",
    "aupr_in": "AUPR-in",
    "aupr_out": "AUPR-out",
    "fpr95_in_positive": "FPR95 (in positive)",
    "fpr95_out_positive": "FPR95 (out positive)",
}
Rows = Mapping[str, Mapping[str, Any]]


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    title: str


def model_name(evaluation: Mapping[str, Any]) -> str:
    return title_of(evaluation["method"], evaluation["views"])


def rows_of(result: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The named scores in a result of `compare` or of `evaluate`."""
    if "rows" in result:
        return list(result["rows"])
    source = [{"name": "source", **result["source"]}] if "source" in result else []
    return [*source, {"name": model_name(result), "views": result["views"], **result["model"]}]


def _cell(form: str, value: float | None) -> str:
    return "-" if value is None or math.isnan(value) else form.format(value)


def scores_table(rows: Rows, title: str) -> Table:
    shown = [name for name in _COLUMNS if any(name in scores for scores in rows.values())]
    cells = [
        [row, *(_cell(_COLUMNS[name][1], scores.get(name)) for name in shown)] for row, scores in rows.items()
    ]
    return Table(["", *(_COLUMNS[name][0] for name in shown)], cells, title)


def _ood_table(rows: Rows, every_score: bool) -> Table:
    cells = [
        [name, row, score.replace("_", " "), *(_cell("{:.2%}", figures[key]) for key in _OOD_COLUMNS)]
        for name in next(iter(rows.values()))["ood"]
        for row, scores in rows.items()
        for score, figures in scores["ood"][name].items()
        if isinstance(figures, Mapping) and (every_score or score in ("entropy", "epistemic"))
    ]
    return Table(
        ["Set", "Model", "Score", *_OOD_COLUMNS.values()],
        cells,
        "Telling unfamiliar inputs from familiar ones",
    )


def _difference_table(difference: Mapping[str, Any], title: str) -> Table:
    gaps = {_COLUMNS[name][0]: gap for name, gap in difference.items() if name != "ood"}
    gaps |= {f"AUROC on {name}": gap["auroc"] for name, gap in difference["ood"].items()}
    cells = [
        [name, *(_cell("{:+.4f}", gap[key]) for key in ("difference", "low", "high"))]
        for name, gap in gaps.items()
    ]
    return Table(["", "Difference", "95% from", "to"], cells, title)


def tables_of(result: Mapping[str, Any]) -> list[Table]:
    compared, rows = "rows" in result, {row["name"]: row for row in rows_of(result)}
    if compared:
        title = f"Ranked by NLL on {result['examples']} validation examples that calibration did not see"
        versus = f"{result['winner']} minus the calibrated source"
    else:
        title, versus = f"On {result['examples']} examples", f"{model_name(result)} minus the source"
    tables = [scores_table(rows, title), _ood_table(rows, every_score=not compared)]
    if "difference" in result:
        tables.append(_difference_table(result["difference"], versus))
    tables.append(Table(["Method", "Why"], list(result.get("failed", {}).items()), "Left out"))
    return [table for table in tables if table.rows]


def verdict_of(result: Mapping[str, Any]) -> str:
    if "verdict" in result:
        return result["verdict"]
    gap, name = result.get("difference", {}).get("nll", {}), model_name(result)
    if "source" not in result:
        return (
            f"This does not show whether {name} helps: the model no longer holds a source for this task. "
            "If there is one, pass it as --source."
        )
    if gap.get("high") is None:
        return f"There is no likelihood of the source to compare {name} with."
    how = (
        "better than" if gap["high"] < 0 else "worse than" if gap["low"] > 0 else "not clearly different from"
    )
    rival = "The source with views and a temperature" if result["views"] else "One fitted temperature"
    caveat = f" {rival} may give as much; `uqconvert compare` tests that." * (gap["high"] < 0)
    return f"By NLL, {name} is {how} the uncalibrated source ({gap['difference']:+.3f}).{caveat}"
