"""Reads, and never runs, the project around a checkpoint, so that a refusal can name it."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nnconvert._errors import UsageError
from nnconvert._forward.project.files import Files
from nnconvert._forward.project.matching import find_candidates
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._runtime.project.source import CODE_SUFFIXES

_LEVELS = 5
_MOST_FILES = 2000  # a refusal must be quick
_TOP_MARKS = {".git", "setup.py", "pyproject.toml", "requirements.txt"}


class Nearby(NamedTuple):
    folder: str
    name: str  # "models/net.py:Net"


def nearby_class(checkpoint: Checkpoint) -> Nearby | None:
    """The widest folder around it that looks like one project and has a class with its top-level names."""
    for folder in reversed(list(_project_folders(checkpoint.path.resolve()))):
        with suppress(UsageError, OSError):  # too large
            files = Files(folder, checkpoint.path, _MOST_FILES)
            stored = checkpoint.module
            homes = files.class_homes.get(stored.type, []) if stored.framework == "pytorch" else []
            found = [(home, stored.type) for home in homes]
            found = found or [(c.path, c.node.name) for c in find_candidates(files, checkpoint.tensors) if c.is_likely]
            relative = os.path.relpath(folder)
            shown = str(folder) if checkpoint.path.is_absolute() and relative.startswith("..") else relative
            return Nearby(shown, f"{files.shown(found[0][0])}:{found[0][1]}") if found else None
    return None


def _project_folders(file: Path) -> Iterator[Path]:
    """Those with code or a README of their own, up to the first that is clearly a project's top."""
    has_begun = False
    for folder in file.parents[:_LEVELS]:
        if folder == Path.home() or len(folder.parts) <= 2 < len(file.parent.parts):
            return
        try:
            names = {entry.name for entry in folder.iterdir()}
        except OSError:
            return
        is_top = bool(names & _TOP_MARKS)
        if is_top or any(
            name.endswith(CODE_SUFFIXES) or name.startswith("README") or name in ("src", "models") for name in names
        ):
            has_begun = True
            yield folder
        elif has_begun:
            return
        if is_top:
            return
