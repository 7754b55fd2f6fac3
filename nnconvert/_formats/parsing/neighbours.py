"""Files that a model file names: shards, external data."""

from pathlib import Path, PureWindowsPath

from nnconvert._errors import UnreadableError


def neighbour(folder: Path, name: str) -> Path:
    """The path of `name` inside `folder`. It need not exist."""
    spelt = PureWindowsPath(name)  # knows both separators and drive letters
    path = folder.joinpath(*spelt.parts)
    if spelt.anchor or ".." in spelt.parts or "\0" in name or not _stays_inside(path, folder):
        raise UnreadableError(
            f"it names {name!r}, which is outside the model's folder and was not read. "
            "Put that file beside the model and correct the name."
        )
    return path


def _stays_inside(path: Path, folder: Path) -> bool:
    """Links may not lead out either, but for a Hugging Face cache's, from snapshots/<commit>/ to blobs/."""
    try:
        target, home = path.resolve(), folder.resolve()
    except RuntimeError:  # a loop of links
        return False
    blobs = [parent.with_name("blobs").resolve() for parent in home.parents if parent.name == "snapshots"]
    return target.is_relative_to(home) or target.parent in blobs
