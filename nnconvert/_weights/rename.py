"""`--strip-prefix` and `--rename`."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial

from nnconvert._errors import UsageError
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.names import wrapper_prefix
from nnconvert._wording import quoted


def rename_weights(
    checkpoint: Checkpoint, strip_prefix: Iterable[str], rename: Mapping[str, str], notes: list[str]
) -> Checkpoint:
    names = new_names(checkpoint.tensors, strip_prefix, rename, notes)
    return checkpoint.with_tensors({names[name]: tensor for name, tensor in checkpoint.tensors.items()})


def new_names(
    names: Iterable[str], strip_prefix: Iterable[str], rename: Mapping[str, str], notes: list[str]
) -> dict[str, str]:
    """Each name's new name: prefixes go first, then the patterns apply in turn."""
    rules: dict[str, Callable[[str], str]] = {f"--strip-prefix {p}": partial(_strip, p) for p in strip_prefix}
    rules |= {f"--rename {pattern}={new}": partial(re.sub, pattern, new) for pattern, new in rename.items()}
    renamed = {name: name for name in names}
    for option, rule in rules.items():
        try:
            result = {old: rule(name) for old, name in renamed.items()}
        except (re.error, IndexError, OverflowError) as error:
            raise UsageError(f"{option} is not a valid regular expression: {error}.") from None
        if result == renamed:
            notes.append(f"{option} changed no name")
        renamed = result
    owners: dict[str, str] = {}
    for old, new in renamed.items():
        if owners.setdefault(new, old) != old:
            raise UsageError(f"{owners[new]} and {old} would both be named {new!r}. Change the renaming.")
        if old and not new:
            raise UsageError(f"{old} would be left with no name. Change the renaming.")
    return renamed


def leftover_prefix(names: Collection[str]) -> list[str]:
    """A note if a wrapper's prefix is still there: most loaders then load nothing, and do not complain."""
    if prefix := wrapper_prefix(names):
        return [f"every name starts with {prefix!r}; add --strip-prefix {prefix} if the model is not wrapped"]
    if any("_orig_mod." in name for name in names):
        rule = quoted(r"_orig_mod\.=")
        return [f"some names hold torch.compile's '_orig_mod.'; add --rename {rule} to remove it"]
    return []


def _strip(prefix: str, name: str) -> str:
    """A prefix typed without its dot means the whole step, so `module` leaves `modules.0` alone."""
    return name.removeprefix(f"{prefix}." if prefix[-1:].isalnum() else prefix)
