"""The CIFAR-10 results as Markdown, and the quality floor."""

from statistics import fmean, stdev
from typing import Any

from benchmarks.harness.tables import print_table

WITH_VIEWS = "source + views + temperature"
HEADER = [
    "Model",
    "Accuracy",
    "NLL",
    "NLL + T",
    "ECE + T",
    "MI",
    "Error AUROC",
    "OOD AUROC: entropy",
    "OOD AUROC: MI",
    "Disagreement",
    "Fine-tune (s)",
    "Cost",
    "Floor",
]


def missed(result: dict[str, Any], source: dict[str, Any]) -> str:
    raw, calibrated = result["raw"], result["calibrated"]
    floor = {
        "accuracy": calibrated["accuracy"] >= source["raw"]["accuracy"] - 0.005 - 1e-9,
        "NLL": raw["nll"] < source["raw"]["nll"],
        "NLL + T": calibrated["nll"] <= source["calibrated"]["nll"] + 0.02,
        "MI": calibrated["mutual_information"] >= 0.005,
        "error AUROC": calibrated["error_auroc"] >= 0.85,
    }
    failed = [name for name, met in floor.items() if not met]
    return f"misses {', '.join(failed)}" if failed else "met"


def percent(share: float | None) -> str:
    return "" if share is None else f"{100 * share:.1f}"


def cells(name: str, result: dict[str, Any], source: dict[str, Any]) -> list[str]:
    raw, calibrated, ood = result["raw"], result["calibrated"], result.get("ood", {})
    entropy, information = (
        percent(ood.get(score, {}).get("auroc")) for score in ("entropy", "mutual_information")
    )
    accuracy, nll, ece = (
        f"{100 * calibrated['accuracy']:.2f}",
        f"{calibrated['nll']:.3f}",
        f"{calibrated['ece']:.3f}",
    )
    if name == "source":
        return [name, f"{100 * raw['accuracy']:.2f}", f"{raw['nll']:.3f}", *[""] * 8, "1.0", ""]
    if name in ("source + temperature", WITH_VIEWS):
        return [
            name,
            accuracy,
            "",
            nll,
            ece,
            "",
            "",
            entropy,
            "",
            "",
            "",
            "" if name == WITH_VIEWS else "1.0",
            "",
        ]
    spread = [
        f"{calibrated['mutual_information']:.4f}",
        percent(calibrated["error_auroc"]),
        entropy,
        information,
        percent(calibrated["disagreement"]),
    ]
    return [
        name,
        accuracy,
        f"{raw['nll']:.3f}",
        nll,
        ece,
        *spread,
        f"{result['seconds']:.0f}",
        f"{result['cost']:.1f}",
        missed(result, source),
    ]


def print_methods(rows: dict[str, dict[str, Any]]) -> None:
    print_table(HEADER, (cells(name, result, rows["source"]) for name, result in rows.items()))


def _figures(result: dict[str, Any]) -> list[float]:
    calibrated = result["calibrated"]
    return [100 * calibrated["accuracy"], calibrated["nll"], 100 * result["ood"]["entropy"]["auroc"]]


def _source_row(source: dict[str, Any]) -> list[str]:
    return ["source", f"{100 * source['raw']['accuracy']:.2f}", f"{source['raw']['nll']:.3f}", ""]


def print_shifted(rows: dict[str, dict[str, Any]]) -> None:
    def row(name: str) -> list[str]:
        figures = (*_figures(rows[name]), rows[name]["jpeg"]["nll"])
        return [name, *(f"{value:.{digits}f}" for value, digits in zip(figures, (2, 3, 1, 3), strict=True))]

    names = [name for name, result in rows.items() if "jpeg" in result and name != "source"]
    print()
    print_table(
        ["Model", "Accuracy", "NLL", "OOD AUROC", "NLL on JPEG"],
        [[*_source_row(rows["source"]), ""], *map(row, names)],
    )


def print_seeds(runs: dict[str, list[dict[str, Any]]], source: dict[str, Any]) -> None:
    def row(name: str, results: list[dict[str, Any]]) -> list[str]:
        columns = zip(zip(*map(_figures, results), strict=True), (2, 3, 1), strict=True)
        return [
            name,
            *(f"{fmean(v):.{n}f}" + (f" ± {stdev(v):.{n}f}" if len(v) > 1 else "") for v, n in columns),
        ]

    rows = [row(name, results) for name, results in ({"source + temperature": [source]} | runs).items()]
    print()
    print_table(["Model", "Accuracy", "NLL", "OOD AUROC"], [_source_row(source), *rows])
