from pathlib import Path
from typing import Annotated

import typer

from nnconvert._cli import options
from nnconvert._cli.json_output import print_json
from nnconvert._cli.terminal import Styled, print_lines, print_notes, progress_bar, wrote
from nnconvert._wording import listing, plural


def command(
    base: Annotated[Path, typer.Argument(metavar="BASE", help="The model that gets new weights. It is not changed.")],
    others: Annotated[
        list[Path], typer.Argument(metavar="OTHER...", help="LoRA adapters to add in, or models to average with.")
    ],
    out: Annotated[str, typer.Option("--output", "-o", metavar="OUT", help="Where to write BASE with new weights.")],
    ratio: Annotated[
        list[float] | None, typer.Option(metavar="X", help="Once for each adapter; or for each model, BASE first.")
    ] = None,
    safetensors: options.AsSafetensors = False,
    pth: options.AsPth = False,
    rename: Annotated[list[str] | None, typer.Option(metavar="REGEX=NEW", help="Change OTHER's names first.")] = None,
    force: options.Force = False,
    as_json: options.Json = False,
    key: options.Key = None,
    module: Annotated[
        str | None, typer.Option(metavar="NAME", help="Merge into this part of BASE.", rich_help_panel=options.WHICH)
    ] = None,
    match: Annotated[
        str | None, typer.Option(metavar="GLOB", help="Merge only these tensors.", rich_help_panel=options.WHICH)
    ] = None,
    all_tensors: options.All = False,
) -> None:
    """Add LoRA adapters into a model, or average checkpoints.

    Example: nnconvert merge base/ adapter/ -o merged/
    """
    from nnconvert._ops.merge import merge

    to = options.weights_alone(safetensors, pth)
    target = options.open_and_report(base, key, all_tensors, module)
    models = [options.open_and_report(other, key, all_tensors) for other in others]
    with progress_bar("Merging") as progress:
        report = merge(
            target,
            models,
            out,
            ratio=ratio,
            to=to,
            rename=options.parse_renames(rename),
            match=match,
            force=force,
            progress=progress,
        )
    print_notes(report.notes)
    if as_json:
        print_json(report)
        return
    ratios = listing([f"{number:.4g}" for number in report.ratios], 8)
    if report.kind == "lora":
        done = f"added {plural(len(others), 'adapter')}, times {ratios}"
    else:
        done = f"averaged {plural(len(report.ratios), 'model')}, weighed {ratios}"
    count = f"{len(report.changed):,} of {plural(len(target.tensors), 'tensor')} changed"
    print_lines([[Styled(count, "bold"), f": {done}"], wrote(report.files)])
