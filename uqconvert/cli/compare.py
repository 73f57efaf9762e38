"""`uqconvert compare`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from uqconvert.cli import flags as shared
from uqconvert.cli.flags import SourceFlags, augment_setting, given, parameters_for, with_flags
from uqconvert.cli.loading import (
    check_no_rule_is_lost,
    check_output,
    check_report,
    conversion_settings,
    load_sources,
    named_sets,
    without_group_column,
)
from uqconvert.cli.output import print_result
from uqconvert.cli.processes import is_first_process
from uqconvert.evaluation import comparing
from uqconvert.files.saving import save
from uqconvert.messages import note
from uqconvert.model.opening import open_for
from uqconvert.report.page import write_report


def compare(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A checkpoint, a timm name or hf-hub:NAME.")],
    data: Annotated[Path, typer.Option(metavar="DIR", help="Training data.")],
    val: Annotated[Path, typer.Option(metavar="DIR", help="Validation data: half calibrates, half selects.")],
    ood: shared.Ood = None,
    budget: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Start and train nothing after this long.")
    ] = None,
    max_cost: Annotated[
        float | None, typer.Option(help="The most that the winner may cost, in passes of the source.")
    ] = None,
    method: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Try only this method. Repeat it for several.")
    ] = None,
    partner: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The partner for duo. Default: its own choice.")
    ] = None,
    groups: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN|folder|rows",
            help="Which examples of --val belong together. Default: exact copies.",
        ),
    ] = None,
    views: Annotated[bool, typer.Option(help="Also try flipped and shifted views of images.")] = True,
    finetune: Annotated[
        int | None, typer.Option(metavar="EPOCHS", help="Default: each method's own.")
    ] = None,
    augment: shared.Augment = None,
    arch: shared.Arch = None,
    output: shared.Output = None,
    report: shared.Report = None,
    as_json: shared.Json = False,
    seed: shared.Seed = 0,
    device: shared.Device = "auto",
    **flags: Any,
) -> None:
    """Try the methods that fit a model, rank them beside a plain temperature, and save the best.

    Example: uqconvert compare resnet50.pt --data train/ --val val/ --budget 600
    """
    source_flags = SourceFlags(**given(SourceFlags, flags))
    (source,) = load_sources([model], arch, source_flags)
    output = output or Path(f"{source.stem}.best.safetensors")
    check_output(output, [source.path])
    check_no_rule_is_lost(output)
    check_report(report)
    options = shared.task_options(flags)
    result = comparing.compare(
        source.net,
        data,
        val,
        named_sets(ood),
        budget=budget,
        max_cost=max_cost,
        methods=method or comparing.ORDER,
        partner=partner,
        groups=groups,
        views=views,
        epochs=finetune,
        augment=augment_setting(augment),
        target=source_flags.target,
        seed=seed,
        device=device,
        **conversion_settings(without_group_column(source_flags, val, groups), source.net, data),
        **options,
    )
    if not is_first_process():
        return
    result |= {"file": model, "data": str(val)}
    if result.model is not None:
        save(result.model, output)
        note(f"Saved {result['winner']} as {output}")
    if report:
        write_report(result, report, result.model, result.model and open_for(result.model, val, "val"))
        note(f"Saved {report}")
    print_result(result, as_json)


with_flags(compare, [*parameters_for(SourceFlags), *shared.task_parameters()])
