from pathlib import Path
from typing import Annotated

import typer

from nnconvert._cli import options
from nnconvert._cli.terminal import print_code, print_lines, print_notes, progress_bar
from nnconvert._errors import UsageError, blaming
from nnconvert._wording import listing


def command(
    file: options.File,
    modules: Annotated[bool, typer.Option("--modules", help="List every module, unfolded.")] = False,
    params: Annotated[bool, typer.Option("--params", help="List every tensor.")] = False,
    depth: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Levels of the tree. By default, as many as fit a screen.")
    ] = None,
    stats: Annotated[bool, typer.Option("--stats", help="List every tensor with its statistics.")] = False,
    hashes: Annotated[bool, typer.Option("--hash", help="List every tensor with its SHA-256.")] = False,
    source: Annotated[bool, typer.Option("--source", help="Print the class source that old files store.")] = False,
    against: Annotated[
        Path | None, typer.Option(metavar="FILE.py", help="Print a patch that restores the stored source in this file.")
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="OUT", help="Also write one self-contained page.")] = None,
    force: options.Force = False,
    as_json: options.Json = False,
    key: options.Key = None,
    all_tensors: options.All = False,
    module: options.SubModule = None,
    match: options.Match = None,
    weights: options.Weights = None,
    graph: options.Graph = None,
) -> None:
    """Show what a model file holds, without running its code.

    Example: nnconvert inspect model.pth
    """
    from nnconvert._cli.page import inspect
    from nnconvert._formats.open import open_checkpoint

    if against and as_json:
        raise UsageError("--against prints a patch, which has no JSON form. Leave --json out.")
    source = source or against is not None
    params = params or stats or hashes or bool(match)
    needs_modules = modules or as_json or depth is not None or not params
    checkpoint = open_checkpoint(
        file, key=key, all_tensors=all_tensors, module=module, match=match, weights=weights, graph=graph
    )
    with progress_bar("Reading") as progress:
        result = inspect(
            checkpoint,
            modules=needs_modules,
            hashes=hashes,
            stats=stats,
            class_source=source,
            html=html,
            force=force,
            progress=progress,
        )
    print_notes([*result.notes, *([f"wrote {html}"] if html else [])])
    if as_json:
        from nnconvert._cli.json_output import print_json

        print_json(result)
    elif source:
        with blaming(file):
            _print_source(result.sources, against)
    else:
        from nnconvert._cli.inspect_view import report

        print_lines(report(result, modules=modules, params=params, depth=depth))


def _print_source(sources: dict[str, str], against: Path | None) -> None:
    from nnconvert._ops.inspect.class_source import own_classes, restoring_patch

    sources = own_classes(sources)
    if against is None:
        texts = (f"# {name}\n{text.rstrip()}\n" for name, text in sources.items())
        print_code("\n\n".join(texts), exact=False)
        return
    patch, absent = restoring_patch(sources, against)
    print_code(patch, exact=True)
    if absent:
        print_notes([f"{against} does not define {listing(absent)}"])
    if not patch:
        print_notes([f"the classes in {against} are as the file stores them"])
