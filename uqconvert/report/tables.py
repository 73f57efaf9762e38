"""A result in words and tables, for the terminal and for the page alike."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from uqconvert.evaluation.results import ANOMALOUS_PIXELS, Difference, Ranking, Result
from uqconvert.report.findings import Headline

_COLUMNS = {
    "miou": ("mIoU", "{:.2%}"),
    "wer": ("WER", "{:.2%}"),
    "pooled_wer": ("Pooled WER", "{:.2%}"),
    "ap": ("AP", "{:.2%}"),
    "ap50": ("AP50", "{:.2%}"),
    "accuracy": ("Accuracy", "{:.2%}"),
    "rmse": ("RMSE", "{:.4g}"),
    "loss": ("Loss", "{:.4f}"),
    "nll": ("NLL", "{:.4f}"),
    "brier": ("Brier", "{:.4f}"),
    "ece": ("ECE", "{:.4f}"),
    "laece": ("LaECE", "{:.4f}"),
    "box_auroc": ("Box AUROC", "{:.4f}"),
    "aurc": ("AURC", "{:.4f}"),
    "confidence_auroc": ("Error AUROC", "{:.3f}"),
    "word_auroc": ("Word AUROC", "{:.3f}"),
    "word_ece": ("Word ECE", "{:.4f}"),
    "cut": ("Cut", "{:.1%}"),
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
_MEANINGS = {
    "mIoU": "The overlap between predicted and true regions, averaged over the classes.",
    "AP": "COCO's average precision, over the overlaps from 0.5 to 0.95. AP50 is that at 0.5.",
    "LaECE": "The gap between the overlap that a box expects with its object and the one that it has. Lower is better.",
    "Box AUROC": "How often a right box has a higher confidence than a wrong one. Guessing gives 0.5.",
    "Accuracy": "The share of answers that are right.",
    "WER": "The word error rate of a segment, up to 100%, on average. Accuracy is the share of segments at 10% or less.",
    "Pooled WER": "All the word errors, as a share of all the words that were spoken.",
    "RMSE": "The typical error, in the target's own units.",
    "NLL": "How surprised the model is by the truth. Lower is better, and confident errors cost most.",
    "Brier": "The squared error of the probabilities. Lower is better.",
    "ECE": "The gap between how sure the model is and how often it is right. Lower is better.",
    "AURC": "The error rate, averaged over every share that could be answered. Lower is better.",
    "Error AUROC": "How often a right answer gets more confidence than a wrong one. Guessing gives 0.5.",
    "Word AUROC": "The same for single words, as Word ECE is the ECE of their confidences.",
    "Cut": "The share of answers that reached the length limit. They are always deferred.",
    "Coverage": "The share of true values inside the model's own 95% interval.",
    "Width": "The mean width of that interval.",
    "Mutual information": "The part of the uncertainty that comes from the draws disagreeing.",
    "Epistemic variance": "The part of the variance that comes from the draws disagreeing.",
    "Disagreement": "How often two draws name different classes.",
    "Cost": "The time of a prediction, in passes of the source.",
    "Score": "Only a calibrated model's detector raises the flag. The other scores read the prediction alone.",
    "AUROC": "How often an unfamiliar input scores above a familiar one. Guessing gives 50%.",
    "AUPR-in": "The mean precision in finding the familiar inputs, and AUPR-out in finding the unfamiliar ones.",
    "FPR95 (in positive)": "The unfamiliar inputs that pass when 95% of familiar ones do. Lower is better.",
    "FPR95 (out positive)": "The false alarms when 95% of unfamiliar inputs are caught. Lower is better.",
    "Recall": "The share of the class that is predicted as it. With deferred, those that a person sees count too.",
    "Precision": "The share of the answers of that class that are right.",
    "More labels": "About how many more validation examples it would take to accept any answer at that rate.",
    "Difference": "It is clear only where the two ends of its 95% interval have the same sign.",
}
Rows = Mapping[str, Mapping[str, Any]]


class TextTable(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    title: str

    @property
    def meanings(self) -> dict[str, str]:
        return {name: _MEANINGS[name] for name in self.header if name in _MEANINGS}


def _cell(form: str, value: float | None) -> str:
    return "-" if value is None or math.isnan(value) else form.format(value)


def scores_table(rows: Rows, title: str) -> TextTable:
    shown = [
        name for name in _COLUMNS if any(_cell("{}", scores.get(name)) != "-" for scores in rows.values())
    ]
    cells = [
        [row, *(_cell(_COLUMNS[name][1], scores.get(name)) for name in shown)] for row, scores in rows.items()
    ]
    return TextTable(["", *(_COLUMNS[name][0] for name in shown)], cells, title)


def _ood_table(result: Result) -> TextTable:
    """The stored detector comes first, since it alone decides what is flagged."""
    every_score = not isinstance(result, Ranking)
    rows = [
        (name, row.name, score.replace("_", " "), figures)
        for name in result.rows[0].ood
        for row in result.rows
        for score, figures in row.ood[name].named.items()
        if (every_score or score in ("entropy", "epistemic")) and not math.isnan(figures.auroc)
    ]
    title = "Telling unfamiliar inputs from familiar ones by uncertainty alone"
    if not isinstance(result, Ranking) and (flag := result.decisions.flag) is not None:
        stored = {name: each.ood_score for name, each in flag.ood.items()}
        stored |= {} if flag.ood_map is None else {ANOMALOUS_PIXELS: flag.ood_map}
        rows[:0] = [
            (name, result.subject, f"detector {flag.detector}", each) for name, each in stored.items()
        ]
        title = "Telling unfamiliar inputs from familiar ones: the stored detector, then uncertainty alone"
    cells = [
        [*names, *(_cell("{:.2%}", getattr(figures, key)) for key in _OOD_COLUMNS)]
        for *names, figures in rows
    ]
    return TextTable(["Set", "Model", "Score", *_OOD_COLUMNS.values()], cells, title)


def _difference_table(difference: Difference, title: str) -> TextTable:
    gaps = {_COLUMNS[name][0]: gap for name, gap in difference.named.items()}
    gaps |= {f"AUROC on {name}": gap["auroc"] for name, gap in difference.ood.items()}
    cells = [
        [name, *(_cell("{:+.4f}", each) for each in (gap.difference, gap.low, gap.high))]
        for name, gap in gaps.items()
    ]
    return TextTable(["", "Difference", "95% from", "to"], cells, title)


def tables_of(result: Result) -> list[TextTable]:
    if isinstance(result, Ranking):
        title = f"Ranked by NLL on {result.examples} validation examples that calibration did not see"
        versus, failed = f"{result.best_method or result.winner} minus the calibrated source", result.failed
    else:
        title, versus, failed = f"On {result.examples} examples", f"{result.subject} minus the source", {}
    tables = [
        scores_table({row.name: row.named for row in result.rows}, title),
        _ood_table(result),
        *(
            []
            if result.difference is None or len(result.rows) < 2
            else [_difference_table(result.difference, versus)]
        ),
        TextTable(["Method", "Why"], list(failed.items()), "Left out"),
    ]
    return [table for table in tables if table.rows]


def verdict_of(result: Result) -> Headline:
    """Whether the conversion helps."""
    if isinstance(result, Ranking):
        return Headline(result.verdict, "neutral" if result.subject.startswith("source") else "good")
    name = result.subject
    if name == "source":
        return Headline("This is the source as it came. `uqconvert calibrate` fits its decisions.", "neutral")
    if result.difference is None:
        return Headline(
            f"This does not show whether {name} helps: the model no longer holds a source for this task. "
            "If there is one, pass it as --source.",
            "neutral",
        )
    if (gap := result.difference.named.get("nll")) is None or math.isnan(gap.high):
        return Headline(f"There is no likelihood of the source to compare {name} with.", "neutral")
    how = "better than" if gap.high < 0 else "worse than" if gap.low > 0 else "not clearly different from"
    text = f"By NLL, {name} is {how} the uncalibrated source ({gap.difference:+.3f})."
    if result.partner and result.source and result.partner.named["nll"] < result.source.named["nll"]:
        text += " The partner alone has a lower NLL than the source."
    if gap.low > 0:
        return Headline(f"{text} Its probabilities deserve less trust than the source's on this data.", "bad")
    rival = "The source with views and a temperature" if result.views else "One fitted temperature"
    caveat = f" {rival} may give as much; `uqconvert compare` tests that." * (
        gap.high < 0 and result.method != "source"
    )
    return Headline(text + caveat, "good" if gap.high < 0 else "neutral")
