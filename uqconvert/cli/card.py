"""`uqconvert card`"""

import json
from pathlib import Path
from typing import Annotated

import typer

from uqconvert.atomic import check_writable, replacing
from uqconvert.checkpoints.hub import HubName
from uqconvert.cli import flags as shared
from uqconvert.cli.loading import load_converted
from uqconvert.errors import UQError, brief
from uqconvert.evaluation.results import Evaluation
from uqconvert.report.card import check_results, is_card, model_card

# The confusion matrix of 5,000 classes takes less.
_MAX_RESULT_BYTES = 2**27


def card(
    file: shared.File,
    results: Annotated[
        list[Path],
        typer.Option(metavar="FILE.json", help="What `evaluate --json` printed. Repeat it for several sets."),
    ],
    data_description: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="What the validation data was, and so what the promises hold for."),
    ] = None,
    base_model: Annotated[
        str | None, typer.Option(metavar="OWNER/NAME", help="The source's hub repository.")
    ] = None,
    license: Annotated[
        str | None, typer.Option(metavar="NAME", help="The licence, such as apache-2.0.")
    ] = None,
    arch: shared.Arch = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.md", help="Default: print the card.")
    ] = None,
) -> None:
    """Write a model card in Markdown: the source, the promises, the data that they hold for, and the limits.

    Example: uqconvert card resnet50.source.safetensors --results test.json -o README.md
    """
    if output is not None:
        if output.suffix.lower() != ".md":
            raise UQError(f"The card {output} is Markdown.", "Give it a name that ends in .md.")
        check_writable(output)
        _check_replaceable(output)
    read, model = list(map(_read, results)), load_converted(file, arch, "cpu")
    for path, result in zip(results, read, strict=True):
        check_results(model, result, str(path))
    model.policy.warn_if_it_holds_examples()
    name = hub.stem if (hub := HubName.of(file)) else file.stem
    text = model_card(
        model, read, name, base_model=base_model, license=license, data_description=data_description
    )
    if output is None:
        print(text, end="")
        return
    with replacing(output) as temporary:
        temporary.write_text(text, encoding="utf-8")
    print(f"Saved {output}")


def _check_replaceable(path: Path) -> None:
    """A card is usually called README.md, and so is the page of the project that it is written in."""
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if not is_card(file.read(100)):
                raise UQError(
                    f"{path} is not a card that uqconvert wrote, so it is not replaced.",
                    "Choose another file with -o, or move this one away first.",
                )


def _read(path: Path) -> Evaluation:
    remedy = "Save what `uqconvert evaluate FILE --data DIR --json` prints, and pass that."
    try:
        if path.stat().st_size > _MAX_RESULT_BYTES:
            raise UQError(f"{path} is over the limit of {_MAX_RESULT_BYTES:,} bytes.", remedy)
        # From bytes, json takes the UTF-16 that PowerShell redirects in.
        return Evaluation.model_validate(json.loads(path.read_bytes()))
    except OSError as error:
        raise UQError(f"{path} cannot be read: {error.strerror}.", "Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise UQError(f"{path} is not a result of evaluate: {brief(error)}.", remedy) from error
