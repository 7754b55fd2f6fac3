"""The HTML view of `inspect`, for the command line and for Python. Its libraries load only when a page is asked for."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from nnconvert._errors import UsageError, blaming
from nnconvert._formats.open import Model, PathLike, as_checkpoint, open_checkpoint
from nnconvert._ops.inspect import Inspection, describe
from nnconvert._ops.inspect.safety import require_safe, warning_of_danger
from nnconvert._progress import Progress

if TYPE_CHECKING:
    from nnconvert._ops.inspect.several import InspectionTable


@overload
def inspect(
    source: Model,
    *,
    modules: bool = ...,
    hashes: bool = ...,
    stats: bool = ...,
    class_source: bool = ...,
    html: PathLike | None = ...,
    force: bool = ...,
    strict: bool = ...,
    progress: Progress | None = ...,
) -> Inspection: ...
@overload
def inspect(
    source: list[Any] | tuple[Model, ...], *, strict: bool = ..., progress: Progress | None = ...
) -> "InspectionTable": ...
def inspect(
    source: Model | list[Any] | tuple[Model, ...],
    *,
    modules: bool = True,
    hashes: bool = False,
    stats: bool = False,
    class_source: bool = False,
    html: PathLike | None = None,
    force: bool = False,
    strict: bool = False,
    progress: Progress | None = None,
) -> "Inspection | InspectionTable":
    """Describes a model. Only `hashes` and `stats` read weights; `class_source` adds the code that old files store.

    Without `modules` it leaves that list empty, which saves time on a huge file.
    `html` also writes the page there, over an existing file only with `force`.
    A list of models, or of folders of them, gives one row for each. `strict` raises a MismatchError unless all is safe.
    """
    if isinstance(source, list | tuple):
        from nnconvert._ops.inspect.several import tabulate

        if hashes or stats or class_source or html is not None:
            raise UsageError("hashes, stats, class_source and html describe one model. Give one in place of the list.")
        table = tabulate(source, open_checkpoint, progress)
        if strict:
            require_safe(table.safety)
        return table
    with warning_of_danger(source):
        checkpoint, modules = as_checkpoint(source), modules or html is not None
    with blaming(checkpoint.path):
        inspection = describe(
            checkpoint, modules=modules, hashes=hashes, stats=stats, class_source=class_source, progress=progress
        )
        if html is not None:
            from nnconvert._cli.page.document import write_page

            write_page(checkpoint, inspection, Path(html), force=force, progress=progress)
        if strict:
            require_safe(inspection.safety)
    return inspection
