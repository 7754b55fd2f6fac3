from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nnconvert._cli import options
from nnconvert._cli.terminal import print_code, print_lines, print_notes, progress_bar
from nnconvert._errors import SeveralModelsError, UnreadableError, UsageError, blaming
from nnconvert._wording import listing

if TYPE_CHECKING:
    from nnconvert._ops.inspect.several import Opener


def command(
    file: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...", help="A model file, folder or address. Several give a table.", show_default=False
        ),
    ],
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
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 unless the file is safe to load.")] = False,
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
    from nnconvert._ops.inspect.safety import require_safe, warning_of_danger

    if against and as_json:
        raise UsageError("--against prints a patch, which has no JSON form. Leave --json out.")
    source = source or against is not None
    needs_one_model = any([modules, params, stats, hashes, source, html, weights, graph, depth is not None])
    params = params or stats or hashes or bool(match)
    needs_modules = modules or as_json or depth is not None or not params
    open_file = partial(
        open_checkpoint, key=key, all_tensors=all_tensors, module=module, match=match, weights=weights, graph=graph
    )
    if len(file) > 1:
        if needs_one_model:
            raise UsageError("several FILEs give one table, and these flags are for one model. Name one FILE.")
        _print_table(file, open_file, as_json=as_json, strict=strict)
        return
    try:
        with warning_of_danger(file[0]):
            checkpoint = open_file(file[0])
    except SeveralModelsError as error:
        if needs_one_model or error.file != file[0]:
            raise
        _print_table(file, open_file, as_json=as_json, strict=strict)
        return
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
        with blaming(file[0]):
            _print_source(result.sources, against)
    else:
        from nnconvert._cli.inspect_view import report

        print_lines(report(result, modules=modules, params=params, depth=depth))
    if strict:
        require_safe(result.safety)


def _print_table(files: list[Path], open_file: "Opener", *, as_json: bool, strict: bool) -> None:
    from nnconvert._cli.inspect_table import table_report
    from nnconvert._cli.json_output import print_json
    from nnconvert._ops.inspect.safety import require_safe
    from nnconvert._ops.inspect.several import tabulate

    with progress_bar("Reading") as progress:
        result = tabulate(files, open_file, progress)
    print_notes(f"{row.file}: {' '.join(row.error.splitlines())}" for row in result.files if row.error)
    if as_json:
        print_json(result)
    else:
        print_lines(table_report(result))
    if strict:
        require_safe(result.safety)
    if unread := [row.file for row in result.files if row.format is None and row.file in files]:
        raise UnreadableError(f"could not read {listing(unread, 3)}.")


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
