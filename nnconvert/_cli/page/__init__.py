"""The HTML view of `inspect`, for the command line and for Python. Its libraries load only when a page is asked for."""

from pathlib import Path

from nnconvert._errors import blaming
from nnconvert._formats.open import Model, PathLike, as_checkpoint
from nnconvert._ops.inspect import Inspection, describe
from nnconvert._progress import Progress


def inspect(
    source: Model,
    *,
    modules: bool = True,
    hashes: bool = False,
    stats: bool = False,
    class_source: bool = False,
    html: PathLike | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> Inspection:
    """Describes a model. Only `hashes` and `stats` read weights; `class_source` adds the code that old files store.

    Without `modules` it leaves that list empty, which saves time on a huge file.
    `html` also writes the page there, over an existing file only with `force`.
    """
    checkpoint, modules = as_checkpoint(source), modules or html is not None
    with blaming(checkpoint.path):
        inspection = describe(
            checkpoint, modules=modules, hashes=hashes, stats=stats, class_source=class_source, progress=progress
        )
        if html is not None:
            from nnconvert._cli.page.document import write_page

            write_page(checkpoint, inspection, Path(html), force=force, progress=progress)
    return inspection
