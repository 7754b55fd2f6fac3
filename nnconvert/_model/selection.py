"""Takes the tensors that the user asked for, by default the model's, and names them."""

from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from nnconvert import _limits
from nnconvert._errors import UnsupportedError, UsageError
from nnconvert._model.candidates import TensorGroup, find_groups, find_model
from nnconvert._model.checkpoint import Checkpoint, Contents
from nnconvert._model.module import Module
from nnconvert._model.tensor import Tensor
from nnconvert._wording import listing, suggestion


def select(path: Path, contents: Contents, key: str | None, all_tensors: bool) -> Checkpoint:
    if key is not None and all_tensors:
        raise UsageError("--key and --all exclude each other. Give one of them.")
    top = find_groups(contents.root)
    skipped: list[TensorGroup] = []
    if all_tensors:
        chosen = top
    elif key is not None:
        chosen = _find(top, key)
    else:
        chosen, skipped = find_model(top, contents.has_state_dicts)
    value = chosen.location.value
    left = {g.location.key: count for g in [*_beside(top, chosen), *skipped] if (count := g.count_tensors())}
    tensors = _named_tensors(chosen, frozenset(skipped))
    module = value if isinstance(value, Module) else None
    return Checkpoint(path, contents, chosen.location.key or None, tensors, module, others=left)


def narrow(checkpoint: Checkpoint, module: str | None, match: str | None) -> Checkpoint:
    if module := (module or "").strip("."):
        modules = dict(checkpoint.named_modules())
        if module not in modules:
            hint = suggestion(module, modules) or f" The top ones are: {listing(list(checkpoint.module.children), 10)}."
            raise UsageError(f"there is no module {module!r}.{hint}")
        prefix = f"{module}."
        tensors = {n.removeprefix(prefix): tensor for n, tensor in checkpoint.tensors.items() if n.startswith(prefix)}
        stored = checkpoint.stored_module and modules[module]
        checkpoint = replace(checkpoint, tensors=tensors, stored_module=stored, part=module)
    if match is not None:
        tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if fnmatchcase(name, match)}
        if not tensors:
            names = listing(list(checkpoint.tensors), 3)
            raise UsageError(f"no tensor matches {match!r}. A glob must fit a whole name, such as: {names}.")
        checkpoint = replace(checkpoint, tensors=tensors)
    return checkpoint


def _find(top: TensorGroup, key: str) -> TensorGroup:
    for group in top.descendants():
        if group.location.key == key:
            return group
    keys = [g.location.key for g in top.descendants() if not g.is_tensor and g is not top]
    if not keys:
        raise UsageError(f"it has no key {key!r}: its weights are at the top. For a part, use --module or --match.")
    near = suggestion(key, keys[:1000])
    raise UsageError(
        f"it has no weights under {key!r}.{near} Its keys: {listing([g.location.key for g in top.inner], 8)}."
    )


def _beside(top: TensorGroup, chosen: TensorGroup) -> Iterator[TensorGroup]:
    """What branches off on the way from the top to `chosen`."""
    way, location = set(), chosen.location
    while location.parent:
        way.add(location)
        location = location.parent
    group = top
    while group is not chosen:
        yield from (g for g in group.inner if g.location not in way)
        group = next(g for g in group.inner if g.location in way)


def _named_tensors(chosen: TensorGroup, without: frozenset[TensorGroup]) -> dict[str, Tensor]:
    if chosen.is_tensor:
        return {chosen.location.step or "tensor": chosen.location.value}
    prefix = f"{chosen.location.key}." if chosen.location.key else ""
    tensors: dict[str, Tensor] = {}
    for key, tensor in chosen.tensors(without):
        if tensors.setdefault(key.removeprefix(prefix), tensor) is not tensor:
            raise UnsupportedError(f"two different tensors would both be named {key!r}. Take one part with --key.")
    _limits.TENSORS.check(len(tensors))
    return tensors
