"""A whole pickled model on the project's classes."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnconvert._forward.project.factories import Factory
from nnconvert._forward.project.project import Project
from nnconvert._model.module import Module
from nnconvert._runtime.foreign_code import CodeError, guarded
from nnconvert._runtime.load_weights import has_source
from nnconvert._runtime.project.importer import DEFINITION_SECONDS
from nnconvert._runtime.project.restore import Restorer
from nnconvert._runtime.project.trial import is_module_class, trying

if TYPE_CHECKING:
    from torch import nn

_MOST_HOMES = 12


def stored_classes(project: Project, stored: Module) -> list[Factory]:
    """The project's classes that may be the top one of `stored`. Several, if the pickle names only `__main__`."""
    top = stored.children.get("module", stored) if stored.class_name.endswith("DataParallel") else stored
    found = [Factory(top.type, path, kind, "", {}) for path, kind in _classes(project, top.class_name, None)]
    unchanged = [factory for factory in found if top.source and has_source(factory.make, top.source)]
    saving = [f for f in found if f.path and project.files.names_checkpoint(project.files.text(f.path))]
    return unchanged or saving or found


def restored(project: Project, stored: Module, top: Factory | None) -> "nn.Module":
    """Raises UnsupportedError if a class is neither the project's nor torch.nn's."""

    @cache
    def find_class(name: str) -> Any:
        if top and name.rpartition(".")[2] == top.name and not name.startswith("torch."):
            return top.make
        return next((kind for _, kind in _classes(project, name, top.path if top else None)), None)

    with guarded("restoring the stored model"):
        return Restorer(find_class, project.importer.stored).module(stored, "").eval()


def _classes(project: Project, full_name: str, near: Path | None) -> Iterator[tuple[Path, Any]]:
    """A stored name only picks among the classes that the project's text defines. It is never imported."""
    if full_name.startswith(("torch.", "torchvision.")) and not project.root.name.startswith("torchvision"):
        return
    steps = full_name.split(".")
    homes = project.files.class_homes.get(steps[-1], [])

    def shared_steps(path: Path) -> int:
        own = [*path.with_suffix("").parts]
        return len(set(own).intersection(steps[:-1])) + (path.stem in steps[-3:-1])

    best = max(map(shared_steps, homes), default=0)
    homes = sorted((path for path in homes if shared_steps(path) == best), key=lambda path: path != near)
    for path in homes[:_MOST_HOMES]:
        module = project.importer.module_at(path, project.files.tree(path))
        outer = [step for step in steps[-2:-1] if path in project.files.class_homes.get(step, ())]
        for way in (
            [*outer, steps[-1]],
            *([name, steps[-1]] for name, paths in project.files.class_homes.items() if path in paths),
        ):
            with suppress(CodeError), trying("defining a class", project.root, DEFINITION_SECONDS):
                found: Any = module
                for step in way:
                    found = getattr(found, step)
                kind = found if is_module_class(found) else None
                break
        else:
            continue
        if kind:
            yield path, kind
