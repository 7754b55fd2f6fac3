"""Outputs appear whole or not at all: they are written in a hidden folder, then renamed into place together."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nnconvert._errors import OutputError, blaming


class Stage:
    """Files that are being written for one folder. They have their final names, so they can name each other."""

    def __init__(self, folder: Path, scratch: Path, force: bool, inputs: Iterable[Path]) -> None:
        self._folder, self._force = folder, force
        self._inputs = {_identity(path) for path in inputs if path.exists()}
        self._new, self._old = scratch / "new", scratch / "old"
        self._new.mkdir()
        self._old.mkdir()
        self._names: dict[str, None] = {}

    def path(self, name: str) -> Path:
        """Where to write `name`. If nothing is written there, an earlier file of that name is removed."""
        target = self._folder / name
        with blaming(target):
            if target.is_dir():
                raise OutputError("this is a folder. Name a file with -o.")
            if target.exists() and _identity(target) in self._inputs:
                raise OutputError("this is an input, and an input is never replaced. Name another output with -o.")
            if target.exists() and not target.is_file():
                raise OutputError("this is not a regular file. Name another output with -o.")
            if (target.exists() or target.is_symlink()) and not self._force:
                raise OutputError("this file exists. Add --force to replace it, or name another output with -o.")
        self._names[name] = None
        return self._new / name

    def commit(self) -> None:
        written = [name for name in self._names if (self._new / name).exists()]
        if len(self._names) == len(written) == 1:
            (self._new / written[0]).replace(self._folder / written[0])
            return
        try:
            for name in self._names:
                with suppress(FileNotFoundError):
                    (self._folder / name).replace(self._old / name)
            for name in written:
                (self._new / name).replace(self._folder / name)
        except BaseException:
            for name in written:
                if not (self._new / name).exists():
                    (self._folder / name).unlink()
            for earlier in self._old.iterdir():
                earlier.replace(self._folder / earlier.name)
            raise


@contextmanager
def staged_folder(folder: Path, *, force: bool, inputs: Iterable[Path] = ()) -> Iterator[Stage]:
    """Commits when the block ends well. Otherwise, Ctrl-C included, the folder is left as it was found."""
    created, scratch = [], None
    try:
        created = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".nnconvert-", dir=folder))
        stage = Stage(folder, scratch, force, inputs)
        yield stage
        stage.commit()
        created = []
    except OSError as error:
        reason = "it is no folder" if isinstance(error, FileExistsError) else error.strerror or error
        raise OutputError(f"cannot write in {folder.absolute()}: {reason}. Nothing was changed.") from error
    finally:
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)
        for path in created:
            with suppress(OSError):
                path.rmdir()


@contextmanager
def staged_file(path: Path, *, force: bool, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """The place to write one output."""
    with staged_folder(path.parent, force=force, inputs=inputs) as stage:
        yield stage.path(path.name)


def names_a_folder(out: str | os.PathLike[str]) -> bool:
    """A name that the system rejects names none, and is reported when it is written."""
    with suppress(OSError):
        return os.fspath(out).endswith(("/", os.sep)) or Path(out).is_dir()
    return False


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
