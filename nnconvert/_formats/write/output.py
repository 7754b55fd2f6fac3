"""Outputs appear whole or not at all: they are written in a hidden folder, then renamed into place together."""

import os
import re
import shutil
import warnings
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nnconvert._errors import OutputError, OutputWarning, blaming
from nnconvert._formats.recovery import (
    SCRATCH_PREFIX,
    holds_earlier_files,
    record_written,
    recovery,
    stopped_runs,
)

# On Windows, 0o700 gives an access list that the files would keep when they move out.
_SCRATCH_MODE = 0o777 if os.name == "nt" else 0o700
_TICK_NS = 100 if os.name == "nt" else 1
_SECOND_NS = 10**9


class Stage:
    """Files that are being written in or below a folder. They have their final names, so they can name each other."""

    def __init__(self, folder: Path, scratch: Path, force: bool, inputs: Iterable[Path]) -> None:
        self.folder, self._force = folder, force
        self._inputs = {_identity(path) for path in inputs if path.exists()}
        self._new, self._old = scratch / "new", scratch / "old"
        self._new.mkdir()
        self._old.mkdir()
        self._names: dict[str, None] = {}
        self._series: list[re.Pattern[str]] = []

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def path(self, name: str) -> Path:
        """Where to write `name`. If nothing is written there, an earlier file of that name is removed."""
        target = self.folder / name
        with blaming(target):
            if target.is_dir():
                raise OutputError("this is a folder. Name a file with -o.")
            if self.is_input(name):
                raise OutputError("this is an input, and an input is never replaced. Name another output with -o.")
            if target.exists() and not target.is_file():
                raise OutputError("this is not a regular file. Name another output with -o.")
            if os.path.lexists(target) and not self._force:
                raise OutputError("this file exists. Add --force to replace it, or name another output with -o.")
        self._names[name] = None
        (self._new / name).parent.mkdir(parents=True, exist_ok=True)
        return self._new / name

    def is_input(self, name: str) -> bool:
        return (self.folder / name).exists() and _identity(self.folder / name) in self._inputs

    def replace_series(self, series: re.Pattern[str], subfolder: str = ".") -> list[str]:
        """Removes the other files with such names that we wrote, and returns those that we cannot show to be ours."""
        self._series.append(series)
        names = [path.relative_to(self.folder).as_posix() for path in sorted((self.folder / subfolder).glob("*"))]
        others = [name for name in names if series.fullmatch(name) and name not in self._names]
        for name in others:
            if _time_past_mark(self.folder / name) == 0:
                self.path(name)
        return [name for name in others if name not in self._names]

    def commit(self) -> None:
        written = [name for name in self._names if self.path(name).exists()]  # checks again, as time has passed
        earlier = {name: (self.folder / name).stat() for name in self._names if (self.folder / name).exists()}
        for name in written:
            if any(series.fullmatch(name) for series in self._series):
                _mark(self._new / name)
            if earlier and (name in earlier or self._series):  # new shards are as private as what they replace
                _take_permissions(self._new / name, earlier.get(name) or next(iter(earlier.values())))
        subfolders = {self.folder / parent for name in written for parent in Path(name).parents}
        created = sorted(path for path in subfolders if not path.exists())
        if len(self._names) == len(written) == 1 and not created:
            self._publish(written[0])
            return
        if earlier:
            record_written(self._new.parent, written)
        try:
            for path in created:
                path.mkdir(exist_ok=True)
            for name in self._names if self._force else ():  # all go first, so that old and new files never mix
                (self._old / name).parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileNotFoundError):
                    (self.folder / name).replace(self._old / name)
            for name in written:
                self._publish(name)
        except BaseException:
            self._take_back(written, created)
            raise
        self._old.rename(self._old.with_name("replaced"))

    def _take_back(self, written: list[str], created: list[Path]) -> None:
        for name in written:
            with suppress(FileNotFoundError, NotADirectoryError):
                if not (self._new / name).exists() or (self._new / name).samefile(self.folder / name):
                    (self.folder / name).unlink()
        for name in self._names:
            if os.path.lexists(self._old / name):
                (self._old / name).replace(self.folder / name)
        for path in reversed(created):
            with suppress(OSError):
                path.rmdir()

    def _publish(self, name: str) -> None:
        new, target = self._new / name, self.folder / name
        if not self._force:
            with suppress(OSError):
                target.hardlink_to(new)  # unlike a rename, this fails if another job has just taken the name
                return
            self.path(name)  # if it has not, this file system has no links
        new.replace(target)


@contextmanager
def staged_folder(folder: Path, *, force: bool, inputs: Iterable[Path] = ()) -> Iterator[Stage]:
    """Commits when the block ends well. Otherwise, Ctrl-C included, the folder is left as it was found."""
    created, scratch = [], folder / f"{SCRATCH_PREFIX}{os.urandom(6).hex()}"
    try:
        created = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        for message in stopped_runs(folder):
            warnings.warn(message, OutputWarning, 1)
        scratch.mkdir(_SCRATCH_MODE)
        stage = Stage(folder, scratch, force, inputs)
        yield stage
        stage.commit()
        created = []
    except OSError as error:
        reason = "it is no folder" if isinstance(error, FileExistsError) else error.strerror or error
        state = recovery(scratch) if holds_earlier_files(scratch) else "Nothing was changed."
        raise OutputError(f"cannot write in {folder.absolute()}: {reason}. {state}") from error
    finally:
        if not holds_earlier_files(scratch):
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


def _take_permissions(path: Path, earlier: os.stat_result) -> None:
    mode = earlier.st_mode & 0o777
    if path.stat().st_gid != earlier.st_gid:
        try:
            shutil.chown(path, group=earlier.st_gid)
        except OSError:
            mode &= ~0o070  # those rights were meant for another group
    with suppress(OSError):  # some file systems have no modes
        path.chmod(mode)


def _mark(path: Path) -> None:
    """Puts a checksum of a file's name and size in its time, as the fraction of the second.

    An edit or a new name undoes it. A list of our files would get in the way of programs that read the whole folder.
    """
    status = path.stat()
    with suppress(OSError):
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns - _time_past_mark(path)))


def _time_past_mark(path: Path) -> int:
    status = path.lstat()
    checksum = zlib.crc32(os.fsencode(f"{path.name}/{status.st_size}"))
    return (status.st_mtime_ns - checksum * _TICK_NS) % _SECOND_NS
