from pathlib import Path
from typing import Annotated

import typer

from nnconvert._cli import options
from nnconvert._cli.json_output import print_json
from nnconvert._cli.terminal import print_lines, print_notes, progress_bar


def command(
    a: Annotated[Path, typer.Argument(metavar="A", help="The model before.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="The model after.")],
    rtol: Annotated[float, typer.Option(metavar="X", help="Ignore changes up to this share of a value.")] = 0.0,
    atol: Annotated[float, typer.Option(metavar="X", help="Ignore changes up to this size.")] = 0.0,
    depth: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Group by N steps of the names; 99 lists each tensor.")
    ] = None,
    rename: Annotated[list[str] | None, typer.Option(metavar="REGEX=NEW", help="Change A's names first.")] = None,
    as_json: options.Json = False,
    key: options.Key = None,
    key_a: Annotated[str | None, typer.Option(metavar="A.B", help="A's only.", rich_help_panel=options.WHICH)] = None,
    key_b: Annotated[str | None, typer.Option(metavar="A.B", help="B's only.", rich_help_panel=options.WHICH)] = None,
    module: options.SubModule = None,
    module_a: Annotated[
        str | None, typer.Option(metavar="NAME", help="A's only.", rich_help_panel=options.WHICH)
    ] = None,
    module_b: Annotated[
        str | None, typer.Option(metavar="NAME", help="B's only.", rich_help_panel=options.WHICH)
    ] = None,
    match: options.Match = None,
    all_tensors: options.All = False,
) -> None:
    """Show what changed between two models, by layer. Exits 1 if they differ.

    Example: nnconvert diff pretrained.safetensors tuned.pth
    """
    from nnconvert._cli.diff_view import render
    from nnconvert._ops.diff import diff

    first = options.open_and_report(a, key_a or key, all_tensors, module_a or module, match)
    second = options.open_and_report(b, key_b or key, all_tensors, module_b or module, match)
    with progress_bar("Comparing") as progress:
        report = diff(first, second, rtol=rtol, atol=atol, rename=options.parse_renames(rename), progress=progress)
    print_notes(report.notes)
    if as_json:
        print_json(report)
    else:
        print_lines(render(report, depth))
    raise typer.Exit(int(report.differs))
