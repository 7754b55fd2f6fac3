"""What a run leaves that is killed between two renames, and how to get the earlier files back."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from nnconvert._wording import listing

SCRATCH_PREFIX = ".nnconvert-"
_RECORD = "written.json"
_MOST_NAMES = 20


def record_written(scratch: Path, names: Iterable[str]) -> None:
    """Notes the new files, so that they can be told from earlier and later ones of the same names."""
    (scratch / _RECORD).write_text(json.dumps({name: _stamp(scratch / "new" / name) for name in names}, indent=0))


def holds_earlier_files(scratch: Path) -> bool:
    with suppress(OSError):
        return any(not path.is_dir() for path in (scratch / "old").rglob("*"))
    return False


def stopped_runs(folder: Path) -> list[str]:
    """A message for each run that did not finish replacing files in `folder`."""
    abandoned = filter(holds_earlier_files, sorted(folder.glob(f"{SCRATCH_PREFIX}*")))
    return [f"a run was stopped while it replaced files. {recovery(scratch)}" for scratch in abandoned]


def recovery(scratch: Path) -> str:
    """New files have to go first: a loader would take a new model.safetensors over restored shards."""
    published = _published(scratch)
    names = listing(published, _MOST_NAMES)
    if len(published) > _MOST_NAMES:
        names += f" (see {scratch / _RECORD})"
    new = f"the new {names}, and any later output there" if published else "any later output there"
    return (
        f"To get the earlier files back into {scratch.parent}, delete {new}. "
        f"Then move all in {scratch / 'old'} to {scratch.parent}, and delete {scratch}."
    )


def _published(scratch: Path) -> list[str]:
    with suppress(OSError, ValueError, AttributeError):  # a kill may cut the record off
        written = json.loads((scratch / _RECORD).read_bytes())
        return [name for name, stamp in written.items() if stamp and stamp == _stamp(scratch.parent / name)]
    return []


def _stamp(path: Path) -> str | None:
    with suppress(OSError):
        status = path.lstat()
        return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"
    return None
