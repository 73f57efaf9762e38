"""A model card in Markdown, from a converted model and the results of `evaluate`."""

import re
from collections.abc import Iterator, Sequence
from pathlib import PureWindowsPath
from typing import Any

import yaml

from uqconvert.decisions.detectors.registry import detector_named
from uqconvert.decisions.results import as_percent
from uqconvert.errors import UQError, printable
from uqconvert.evaluation.results import Evaluation
from uqconvert.messages import listing
from uqconvert.model.groups import FOLDER, IDS, ROWS
from uqconvert.model.identity import identity_of
from uqconvert.model.outputs import OutputsModel
from uqconvert.model.uncertain import UncertainModel
from uqconvert.report.findings import broken_promises, findings_of, headline_of
from uqconvert.report.tables import scores_table, verdict_of

# What starts markup, HTML, a formula or a link of its own in the middle of a line.
_MARKUP = re.compile(r"[\\`*_\[\]<>|&#$~@]|:(?=\S)|(?<=www)\.", re.IGNORECASE)
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_LIBRARY = "uqconvert"
_UNGROUPED = {
    None: "Exact copies of an input counted once.",
    ROWS: "Every example was taken to be independent.",
}
_GROUPS = {FOLDER: "in one folder", IDS: "with the same id"}


def model_card(
    model: UncertainModel,
    results: Sequence[Evaluation],
    name: str,
    *,
    base_model: str | None = None,
    license: str | None = None,
    data_description: str | None = None,
) -> str:
    """The card of the model called `name`. The `results` must have passed `check_results`."""
    if base_model is not None and not _REPOSITORY.fullmatch(base_model := base_model.removeprefix("hf-hub:")):
        raise UQError(f"{base_model} is not the name of a hub repository.", "Give --base-model OWNER/NAME.")
    facts = {
        "library_name": _LIBRARY,
        "license": license,
        "base_model": base_model,
        "tags": ["uncertainty", "uqconvert", model.task.name, model.plan.method],
    }
    front = yaml.safe_dump({key: value for key, value in facts.items() if value}, sort_keys=False)
    blocks = [
        f"---\n{front}---",
        f"# {_text(name)}",
        *_source(model, base_model),
        *_promises(model),
        *_data(model, data_description),
        *(block for result in results for block in _results(_without_paths(result))),
        "## Limits",
        _bullets(_limits(model, results, data_description)),
    ]
    return "\n\n".join(blocks) + "\n"


def is_card(start: bytes) -> bool:
    """Whether a file that begins so was written by `model_card`."""
    return start.split()[:3] == [b"---", b"library_name:", _LIBRARY.encode()]


def check_results(model: UncertainModel, result: Evaluation, name: str) -> None:
    """Raise unless the `result`, which is called `name`, shows what a user of `model` gets."""
    again = "Run `uqconvert evaluate FILE --data DIR --json` on this file"
    if result.checksum is None:
        raise UQError(f"{name} does not say which model it scores.", f"{again}.")
    if result.checksum != identity_of(model):
        raise UQError(f"{name} scores another model, or this one under another calibration.", f"{again}.")
    if model.policy.decides and headline_of(result) is None:
        raise UQError(
            f"{name} does not test the promises, since it was scored with other draws than were calibrated.",
            f"{again}, without --samples, --seed and --precision.",
        )


def _text(value: Any) -> str:
    """As text on one line, whatever it holds. It must not start the line."""
    return _MARKUP.sub(lambda found: "\\" + found[0], printable(" ".join(str(value).split())))


def _bullets(lines: Iterator[str] | Sequence[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(map(_text, row))} |" for row in (header, *rows))
    return "\n".join([head, "|" + "---|" * len(header), *body])


def _source(model: UncertainModel, base_model: str | None) -> Iterator[str]:
    architecture, preprocessing, names = model.origin.architecture, model.preprocessing, model.class_names
    facts = {
        "Source": base_model,
        "Architecture": f"{architecture.library} {architecture.name}",
        "Task": model.task.name,
        "Method": f"{model.title}, with {model.count(model.request().samples)} draws"
        if model.has_epistemic
        else model.title,
        "Inputs": preprocessing and preprocessing.describe(),
        "Classes": names and ", ".join(names[:30]) + f" and {len(names) - 30:,} more" * (len(names) > 30),
    }
    yield "## Source"
    yield _bullets([f"**{name}:** {_text(value)}" for name, value in facts.items() if value])
    is_custom = architecture.library == "custom"
    yield "uqconvert wrote this model. With the name of the repository that holds it:"
    yield f"```sh\nuqconvert predict hf-hub:OWNER/NAME INPUT{' --arch FILE.py:FACTORY' * is_custom}\n```"


def _promises(model: UncertainModel) -> Iterator[str]:
    yield "## Promises"
    if lines := model.policy.describe(model.class_names, model.task.error_unit):
        yield "On data like the validation data:"
        yield _bullets(list(map(_text, lines)))
        if terms := " ".join(_terms(model.task, model.policy.guarantees.tolerance)):
            yield _text(terms)
    else:
        yield "It makes none: it has no rule to accept or defer, no flag for unfamiliar inputs, and no prediction sets."


def _terms(task: Any, tolerance: Any) -> Iterator[str]:
    """What counts as wrong, where that is a setting."""
    if task.has_boxes:
        yield f"A box is right if it is the surest of its class to overlap an object by an IoU of {task.min_iou:g}."
    if task.has_words:
        yield f"The judge '{task.judge}' scores each answer against its nearest reference."
    if tolerance is not None and task.tolerance_means:
        yield f"The tolerance is {tolerance}, which is {task.tolerance_means}."


def _data(model: UncertainModel, description: str | None) -> Iterator[str]:
    if (calibration := model.calibration) is None and not description:
        return
    yield "## The data that it was calibrated on"
    if description:
        yield f"**Validation data:** {_text(description)}"
    if calibration is not None and (count := len(model.policy.reference.get("confidence", ()))):
        which = (
            _GROUPS.get(calibration.groups or "")
            or f"with one value in the column '{_text(calibration.groups)}'"
        )
        groups = _UNGROUPED.get(calibration.groups) or (
            f"Examples {which} counted once, so the promises are for a random example of a new group. "
            "A large group weighs no more in them than a small one."
        )
        yield f"The thresholds were set on at least {count:,} validation examples that tuned nothing else. {groups}"


def _last_part(path: str) -> str:
    return PureWindowsPath(path).name


def _without_paths(result: Evaluation) -> Evaluation:
    """The sets of unfamiliar inputs are named by their whole paths where their own names are the same."""
    if (flag := result.decisions.flag) is None:
        return result
    short = [_last_part(name) for name in flag.ood]
    names = {
        name: own if own and short.count(own) == 1 else f"{own} ({number})"
        for number, (name, own) in enumerate(zip(flag.ood, short, strict=True), 1)
    }
    flag = flag.with_(ood={names[name]: each for name, each in flag.ood.items()})
    keys = {f"caught of {name}": f"caught of {own}" for name, own in names.items()}
    intervals = {keys.get(key, key): ends for key, ends in result.intervals.items()}
    return result.with_(decisions=result.decisions.with_(flag=flag), intervals=intervals)


def _title(result: Evaluation) -> str:
    return _text(_last_part(result.data or "") or "the test data")


def _results(result: Evaluation) -> Iterator[str]:
    yield f"## Results on {_title(result)}"
    outcome = "" if (headline := headline_of(result)) is None else headline.text
    yield _text(f"The test had {result.examples:,} examples, and was run on {result.date}. {outcome}")
    if rows := [(each.figure, each.interval, each.title, each.detail) for each in findings_of(result)]:
        yield _table(["Figure", "95% interval", "Meaning", "Remarks"], rows)
    header, cells, _ = scores_table({row.name: row.named for row in result.rows}, "")
    yield _table(["Model", *header[1:]], cells)
    if result.difference is not None and len(result.rows) > 1:
        yield f"**Beside the source:** {_text(verdict_of(result).text.replace('`', ''))}"


def _limits(model: UncertainModel, results: Sequence[Evaluation], description: str | None) -> Iterator[str]:
    policy, asked = model.policy, model.policy.guarantees
    for result in results:
        if (headline := headline_of(result)) is not None and headline.tone != "good":
            outcome = (
                "Do not rely on the model" if headline.tone == "bad" else "Not every promise is confirmed"
            )
            yield f"**{outcome} on data like {_title(result)}.** Its results say why."
        if short := [name for name, each in (result.by or {}).items() if broken_promises(each)]:
            yield f"**Some subgroups of {_title(result)} fall short of a promise:** {_text(listing(short, 30))}."
    if not policy.decides:
        yield "The figures describe the test data alone. `uqconvert calibrate` gives promises for your own data."
    else:
        yield (
            "The promises hold only for inputs that are drawn as the validation data was. "
            "Test yours with `uqconvert drift`, and calibrate on a random sample of them if they differ."
        )
        yield (
            "They are rates over many inputs. They say nothing of one input, of a subgroup that they do not name, "
            "or of a kind of input that the validation data lacked."
        )
        precision = model.precision_of(model.request())
        yield f"They hold in {precision} with the default draws and seed, and end when the weights change."
        if not description:
            yield "This card does not say what the validation data was."
    if asked.accepts:
        yield f"A limit may be missed through an unlucky validation sample, with a chance of at most {as_percent(1 - asked.assurance)}."
    if policy.detector is not None:
        tested = any(each.decisions.flag and each.decisions.flag.ood for each in results)
        yield "No share of unfamiliar inputs is promised to be caught" + (
            ". Other kinds than those tested may pass." if tested else ", and none were tested."
        )
        if isinstance(model, OutputsModel):
            yield "The flag sees only another model's outputs, so it misses unfamiliar inputs that get a sure answer."
    if not model.has_epistemic:
        yield "The model has one draw, so it gives no epistemic uncertainty."
    if model.fitted.data_free:
        yield "It was fine-tuned on synthesised inputs, and on no real data."
    if policy.detector is not None and detector_named(policy.detector.name).keeps_examples:
        yield "**The file holds the features of single examples,** which its detector compares inputs with."
    if policy.holds_examples_unasked:
        yield "**The file may give single examples back,** since an earlier release fitted its detector."
    yield "The source's own limits and licence apply too."
