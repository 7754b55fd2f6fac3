"""What a PyTorch state dict holds besides its tensors."""

from collections.abc import Mapping
from typing import Any

from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.module import join
from nnconvert._model.record import StateDict
from nnconvert._model.traverse import walk
from nnconvert._wording import listing


def module_versions(checkpoint: Checkpoint, new_names: Mapping[str, str]) -> dict[str, int]:
    """Each module's version, under the name that it has once the tensors have `new_names`.

    torch keeps them in a state dict's `_metadata`, and a module such as MNASNet refuses to load without.
    """
    stored = {
        join(location.key, path): entry["version"]
        for location in walk(checkpoint.contents.root)
        if isinstance(location.value, StateDict) and isinstance(location.value.versions, dict)
        for path, entry in location.value.versions.items()
        if isinstance(path, str) and isinstance(entry, dict) and _is_version(entry.get("version"))
    }
    top = join(checkpoint.key or "", checkpoint.part or "")
    versions: dict[str, int] = {}
    for name, new_name in new_names.items() if stored else ():
        old, new = name.split(".")[:-1], new_name.split(".")[:-1]
        for steps in range(min(len(old), len(new)) + 1):  # upwards, from the module that owns the tensor
            if (path := join(top, ".".join(old[: len(old) - steps]))) in stored:
                versions.setdefault(".".join(new[: len(new) - steps]), stored[path])
    return versions


def _is_version(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 31


def extra_state_notes(checkpoint: Checkpoint) -> list[str]:
    """A note on what modules saved through `get_extra_state`, unless that is a tensor."""
    chosen = next((x.value for x in walk(checkpoint.contents.root) if x.key == (checkpoint.key or "")), None)
    prefix = f"{checkpoint.part}." if checkpoint.part else ""
    saved = checkpoint.unnarrowed or checkpoint.tensors
    left = [
        name
        for name in (chosen if isinstance(chosen, dict) else ())
        if isinstance(name, str) and name.startswith(prefix) and name.endswith("_extra_state") and name not in saved
    ]
    return [f"only tensors are written, so load_state_dict will miss {listing(left, 3)}"] if left else []
