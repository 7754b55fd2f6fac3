from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from nnconvert._cli import options
from nnconvert._cli.json_output import print_json
from nnconvert._cli.terminal import print_lines, print_notes, progress_bar
from nnconvert._errors import UsageError
from nnconvert._model.inputs import parse_sizes

if TYPE_CHECKING:
    from nnconvert._ops.copy.report import CopyReport

_PAIRING = "Pairing"


def command(
    src: Annotated[Path, typer.Argument(metavar="SRC", help="The model whose weights are taken.")],
    dst: Annotated[Path, typer.Argument(metavar="DST", help="The model that receives them. It is not changed.")],
    out: Annotated[
        str | None, typer.Option("--output", "-o", metavar="OUT", help="Where to write DST with SRC's weights.")
    ] = None,
    safetensors: options.AsSafetensors = False,
    pth: options.AsPth = False,
    partial: Annotated[bool, typer.Option("--partial", help="Keep DST's values where SRC has none.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show every pair, and write no model.")] = False,
    force: options.Force = False,
    as_json: options.Json = False,
    by: Annotated[
        Literal["auto", "name", "position"],
        typer.Option(case_sensitive=False, help="auto: names, then structure.", rich_help_panel=_PAIRING),
    ] = "auto",
    rename: Annotated[
        list[str] | None, typer.Option(metavar="REGEX=NEW", help="Change SRC's names first.", rich_help_panel=_PAIRING)
    ] = None,
    map_file: Annotated[
        Path | None, typer.Option("--map", metavar="FILE", help="Your own pairs.", rich_help_panel=_PAIRING)
    ] = None,
    save_map: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the plan as a map to edit.", rich_help_panel=_PAIRING)
    ] = None,
    transpose: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Transpose these matrices.", rich_help_panel=_PAIRING)
    ] = None,
    permute: Annotated[
        list[str] | None, typer.Option(metavar="GLOB=3,2,0,1", help="Reorder their axes.", rich_help_panel=_PAIRING)
    ] = None,
    key: options.Key = None,
    src_key: Annotated[
        str | None, typer.Option(metavar="A.B", help="SRC's only.", rich_help_panel=options.WHICH)
    ] = None,
    dst_key: Annotated[
        str | None, typer.Option(metavar="A.B", help="DST's only.", rich_help_panel=options.WHICH)
    ] = None,
    module: options.SubModule = None,
    src_module: Annotated[
        str | None, typer.Option(metavar="NAME", help="SRC's only.", rich_help_panel=options.WHICH)
    ] = None,
    dst_module: Annotated[
        str | None, typer.Option(metavar="NAME", help="DST's only.", rich_help_panel=options.WHICH)
    ] = None,
    match: Annotated[
        str | None, typer.Option(metavar="GLOB", help="Take only these tensors of SRC.", rich_help_panel=options.WHICH)
    ] = None,
    all_tensors: options.All = False,
    weights: options.Weights = None,
    graph: options.Graph = None,
) -> None:
    """Copy one model's parameters and running statistics into another.

    Example: nnconvert copy pretrained.safetensors mine.pth -o out.pth
    """
    from nnconvert._ops.copy import copy
    from nnconvert._ops.copy.report import CopyRefusedError

    to = options.weights_alone(safetensors, pth)
    if out is None and not (dry_run or save_map):
        raise UsageError("name the output with -o OUT, or add --dry-run to see the plan.")
    source = options.open_and_report(src, src_key or key, all_tensors, src_module or module, match, weights, graph)
    target = options.open_and_report(dst, dst_key or key, all_tensors, dst_module or module)
    try:
        with progress_bar("Copying") as progress:
            report = copy(
                source,
                target,
                None if dry_run else out,
                to=to,
                by=by,
                rename=options.parse_renames(rename),
                map=map_file,
                transpose=transpose or (),
                permute=dict(map(_parse_permutation, permute or ())),
                partial=partial,
                save_map=save_map,
                force=force,
                progress=progress,
            )
    except CopyRefusedError as refusal:
        _show(refusal.report, as_json, dry_run, save_map)
        raise
    _show(report, as_json, dry_run, save_map)


def _parse_permutation(text: str) -> tuple[str, tuple[int, ...]]:
    glob, _, axes = text.rpartition("=")
    if not glob:
        raise UsageError(f"--permute takes GLOB=AXES, such as '*.kernel=3,2,0,1', not {text!r}.")
    return glob, parse_sizes(axes, "--permute")


def _show(report: "CopyReport", as_json: bool, in_full: bool, saved_map: Path | None) -> None:
    from nnconvert._cli.copy_view import render

    print_notes([*report.notes, *([f"saved the map as {saved_map}"] if saved_map else [])])
    if as_json:
        print_json(report)
    else:
        print_lines(render(report, in_full))
